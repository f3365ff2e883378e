"""train.py on several GPUs or machines. It takes the same flags and writes the same run folder.

    torchrun --standalone --nproc-per-node 4 extras/distributed.py --hours 2

Every process holds the whole model and deals the same batches, but works on only its share of each
update's. DistributedDataParallel averages their gradients, so all make the same update. The first
process, the leader, alone evaluates, prints and saves.
"""

import contextlib
import math
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import train
from transformer_translator.checkpoint import Saver
from transformer_translator.commands import UserError, run_command
from transformer_translator.flags import parse_flags
from transformer_translator.guards import Guard
from transformer_translator.launch import launch
from transformer_translator.log import say
from transformer_translator.planning import make_settings
from transformer_translator.scoring import Scorer
from transformer_translator.settings import Settings


def from_leader(value: Any) -> Any:
    """Every process must call this; all get the leader's value."""
    box = [value]
    dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


class Loss(nn.Module):
    """DistributedDataParallel must see all the work in one forward(), so here is one."""

    def __init__(self, run: train.Run) -> None:
        super().__init__()
        self.model, self.loss = run.model, run.loss

    def forward(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return self.loss(self.model, source, target)


class SharedGuard(Guard):
    patience = 0  # one process cannot skip a step alone: the others would wait for it for ever

    def should_stop(self) -> bool:
        """Clocks differ, and a signal may reach only one process. All must decide alike."""
        state = self.run.state
        news = torch.tensor([state.seconds, max(self.signals, default=0)], dtype=torch.float64)
        dist.all_reduce(news, dist.ReduceOp.MAX)
        state.seconds = news[0].item()
        self.signals += [int(news[1])] if news[1] else []
        return bool(news[1])


class LeadersScorer(Scorer):
    def validate(self) -> dict[str, float]:
        state, scores = self.run.state, super().validate() if dist.get_rank() == 0 else {}
        scores, state.next_evaluation = from_leader((scores, state.next_evaluation))
        return scores

    def test(self) -> None:
        if dist.get_rank() == 0:
            super().test()


class LeadersSaver(Saver):
    def save(self, name: str, **contents: Any) -> None:
        if dist.get_rank() == 0:
            super().save(name, **contents)


def share_folder(folder: Path) -> None:
    """The others get a copy of the leader's run folder, so machines need not share a disk."""
    for name in "resume.pt", "model.pt", "log.jsonl":
        path = folder / name
        contents = from_leader(path.read_bytes() if path.exists() else None)
        if contents is not None and dist.get_rank() > 0:
            path.write_bytes(contents)


class Worker(train.Run):
    def __init__(self, s: Settings) -> None:
        self.rank, self.processes = dist.get_rank(), dist.get_world_size()
        share_folder(Path(s.out))
        super().__init__(s)
        self.guard, self.scorer = SharedGuard(self), LeadersScorer(self)
        changes, self.saver = self.saver.changes, LeadersSaver(self)
        self.saver.changes = changes
        if self.corpus.facts["digest"] != from_leader(self.corpus.facts["digest"]):
            raise UserError(f"this machine's copy of {s.data} differs from the first machine's")
        self.parallel = nn.parallel.DistributedDataParallel(Loss(self))

    def backward(self, batches: list[Tensor]) -> Tensor:
        torch.manual_seed(torch.initial_seed() + (self.rank << 24))  # each its own dropout
        pairs, mine = self.corpus.pairs, batches[self.rank % len(batches) :: self.processes]
        tokens = sum(int(pairs.lengths[rows, 1].sum()) for rows in batches)
        totals = torch.zeros(2, device=self.device)
        for rows in mine:  # gradients are exchanged once, during the last backward pass
            with contextlib.nullcontext() if rows is mine[-1] else self.parallel.no_sync():
                with self.autocast():
                    losses = self.parallel(*pairs.batch(rows, self.device))
                self.scaler.scale(losses[0] * self.processes / tokens).backward()  # sum, not mean
            totals += torch.stack(losses).detach()
        dist.all_reduce(totals)
        return torch.cat([totals, totals.new_tensor([tokens])])


def main() -> None:
    flags = parse_flags()
    if "LOCAL_RANK" not in os.environ:
        raise UserError("start it with: torchrun --standalone --nproc-per-node N " + sys.argv[0])
    # Not pick_device(), which would have every process try the first GPU.
    cuda = flags.get("device") == "cuda" or (
        flags.get("device", "auto") == "auto" and torch.cuda.is_available()
    )
    if cuda and not dist.is_nccl_available():
        raise UserError("this torch has no NCCL, which several GPUs need; on Windows, use WSL")
    if cuda and int(os.environ["LOCAL_RANK"]) >= torch.cuda.device_count():
        raise UserError(f"too few GPUs here; use --nproc-per-node {torch.cuda.device_count()}")
    if cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if cuda else "gloo")  # MPS has no backend
    s = from_leader(make_settings(flags | {"device": "cuda" if cuda else "cpu"}))
    processes = dist.get_world_size()
    s = replace(s, accumulate=math.ceil(s.accumulate / processes) * processes)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(dist.destroy_process_group)
        if dist.get_rank() > 0:
            s = replace(s, out=scratch, wandb=False)
            stack.enter_context(contextlib.redirect_stdout(open(os.devnull, "w", encoding="utf-8")))
        say(f"{processes} processes share the {s.accumulate} batches of each update")
        launch(s, Worker, train.train)


if __name__ == "__main__":
    run_command(main)
