"""What keeps a run alive and whole while its owner sleeps."""

import contextlib
import copy
import re
import signal
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from transformer import Transformer

from .clock import seconds_awake
from .commands import UserError, say

OUT_OF_MEMORY = re.compile("out of memory|Invalid buffer size|allocate memory|not enough memory")
NOT_FINITE = "the loss is no longer finite; the last good files are kept. Lower --lr and --muon-lr"


def catch_signals(signals: list[int]) -> None:
    """From now on Ctrl-C, `kill` and a closed terminal only add to this list. nohup still works."""
    for number in signal.Signals if threading.current_thread() is threading.main_thread() else []:
        hangup = number.name == "SIGHUP" and signal.getsignal(number) != signal.SIG_IGN
        if hangup or number.name in ("SIGINT", "SIGTERM", "SIGBREAK"):
            signal.signal(number, lambda number, _: signals.append(number))


class Guard:
    patience = 4  # so many of any 100 steps may run out of memory

    def __init__(self, run: Any) -> None:
        self.run = run
        self.bad_steps = torch.zeros((), device=run.device)  # non-finite ones in a row
        self.discards = torch.zeros(2, device=run.device)  # all of them, and the longest row
        self.signals: list[int] = []  # see catch_signals()
        self.stopping = False
        self.counted: float | None = None  # when count_time() last looked at the clock

    def rehearse(self) -> None:
        """Try a full batch of the longest pair, beside as much memory as the optimizers take."""
        run, lengths = self.run, self.run.corpus.pairs.lengths
        pair = lengths.sum(dim=1).argmax()
        rows = max(1, run.settings.batch_tokens // int(lengths[pair].max()))
        _ballast = [torch.zeros(2, *p.shape, device=run.device) for p in run.model.parameters()]
        run.backward([pair.repeat(rows)])
        run.model.zero_grad()
        if run.device.type != "cpu":
            self.compare_with_cpu()

    def compare_with_cpu(self) -> None:
        """Some GPUs give wrong numbers without an error, in some releases of torch."""
        run, results = self.run, []
        model = Transformer(replace(run.model.config, dropout=0))  # zeroed matrices hide faults
        for device in torch.device("cpu"), run.device:
            batch = run.corpus.pairs.batch(torch.arange(len(run.corpus.pairs.lengths))[:4], device)
            loss = run.loss(twin := copy.deepcopy(model).to(device), *batch)[0]
            gradients = torch.autograd.grad(loss, list(twin.parameters()), materialize_grads=True)
            results.append([loss.detach().cpu(), parameters_to_vector(gradients).cpu()])
        if not all((a - b).norm() <= 0.02 * a.norm() for a, b in zip(*results, strict=True)):
            way_out = "try another release of torch, or --device cpu"
            raise UserError(f"{run.device} and the CPU disagree on a small batch; {way_out}")

    def excuse_lack_of_memory(self, error: RuntimeError) -> None:
        """Let a step pass if it ran out of memory, and that is rare. Else raise the error."""
        state = self.run.state
        recent = sum(step > state.steps - 100 for step in state.out_of_memory)
        if recent >= self.patience or not OUT_OF_MEMORY.search(str(error)):
            raise error
        state.out_of_memory.append(state.steps)
        self.run.logbook.write("discarded", count=1, cause="out of memory")
        say(f"Out of memory: skipped a batch ({len(state.out_of_memory)} so far)")

    def discard_unless_finite(self, norm: Tensor, totals: Tensor) -> Tensor:
        """If a step's gradient or loss is not finite, zero the gradients and the totals."""
        bad = ~(norm + totals[0]).isfinite()  # an `if bad` would wait for the GPU at every step
        if not bad.is_cpu or bad:
            grads = [p.grad for p in self.run.model.parameters() if p.grad is not None]
            flat = parameters_to_vector(grads).masked_fill_(bad, 0)  # one launch, not hundreds
            parts = zip(flat.split([grad.numel() for grad in grads]), grads, strict=True)
            torch._foreach_copy_(grads, [part.view_as(grad) for part, grad in parts])
        self.bad_steps = (self.bad_steps + 1) * bad
        self.discards = torch.stack([self.discards[0] + bad, self.discards[1].max(self.bad_steps)])
        return totals.masked_fill(bad, 0)

    def stop_if_diverged(self) -> None:
        self.check_recent_steps()  # subclasses know it by this name

    def check_recent_steps(self) -> None:
        """Tell of the steps discarded since the last call. A few are normal at first in fp16."""
        count, longest = map(int, self.discards.tolist())
        self.discards = torch.zeros_like(self.discards)
        if count:
            self.run.logbook.write("discarded", count=count, cause="not finite")
            say(f"Discarded {count} step{'s' * (count > 1)} whose loss or gradient was not finite")
        if longest >= 20:
            raise UserError(NOT_FINITE)

    def check_outcome(self) -> None:
        """Rates that are too high can also leave the loss finite, but worse than it began."""
        rows = self.run.logbook.rows()
        training = [row["loss"] for row in rows if row["kind"] == "train"]
        losses = [row["validation_loss"] for row in rows if row["kind"] == "validation"]
        directions = 1 + self.run.settings.both_directions  # an evaluation writes a row for each
        checks = [sum(losses[i : i + directions]) for i in range(0, len(losses), directions)]
        if not (training and checks and training[-1] > training[0] and checks[-1] > checks[0]):
            return
        cause = f"the loss ended at {training[-1]:.2f}, above the {training[0]:.2f} where it began"
        if min(checks[1:]) > checks[0] and training[-1] > 1.2 * training[0]:
            raise UserError(f"{cause}, and nothing was learned; lower --lr and --muon-lr")
        say(f"warning: {cause}; model.pt holds the best model seen. Lower --lr and --muon-lr.")

    @contextlib.contextmanager
    def surviving_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:  # it may have room again next time
            say(f"warning: {error} Training goes on.")

    def should_stop(self) -> bool:
        return bool(self.signals)

    def count_time(self) -> None:
        """Add the time since the last call to the run's, and note whether it is to stop."""
        now = seconds_awake()
        self.run.state.seconds += now - (now if self.counted is None else self.counted)
        self.counted = now
        self.stopping = self.should_stop()

    def save_and_exit(self) -> NoReturn:
        self.run.saver.checkpoint()
        say(f"Stopped at step {self.run.state.steps} and saved. The same command again goes on.")
        sys.exit(128 + self.signals[0] if self.signals else 0)

    def release_ctrl_c(self) -> None:
        """Once all is saved, the signals that we caught may just quit."""
        for number in signal.Signals:
            if getattr(signal.getsignal(number), "__module__", "") == __name__:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
