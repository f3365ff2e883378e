"""Watching a run: the terminal, log.jsonl, and Weights & Biases."""

import contextlib
import copy
import json
import math
import shutil
import sys
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .commands import UserError, printing, say
from .model_file import read_log


class Logbook:
    def __init__(self, run: Any) -> None:
        self.run = run
        # Loss, unsmoothed loss and tokens since the last row. They stay on the device, since
        # reading a number makes the host wait for a GPU.
        self.totals = torch.zeros(3, device=run.device)
        self.at_start = self.at_log = copy.copy(run.state)
        self.figures = ""  # the last row, for people
        self.bar: tqdm | None = None
        self.wandb: Any = None

    def write(self, kind: str, **figures: Any) -> None:
        """Add a row to log.jsonl, in place of what a crash or a full disk left at its end."""
        state, path = self.run.state, Path(self.run.settings.out, "log.jsonl")
        row = dict(kind=kind, step=state.steps, epochs=state.epochs, seconds=state.seconds)
        line = (json.dumps(row | figures) + "\n").encode()
        with contextlib.suppress(OSError):  # if the disk is full, the next save will say so
            with open(path, "ab") as file:
                size = file.truncate(min(state.log_size, path.stat().st_size))
                file.write(line)
            state.log_size = size + len(line)
        if self.wandb:
            if "samples" in figures:
                figures["samples"] = self.wandb.Table(["source", "output"], figures["samples"])
            panel = f"{kind} {figures.pop('direction', '')}".strip()
            self.wandb.log(row | {f"{panel}/{name}": value for name, value in figures.items()})

    def rows(self) -> list[dict[str, Any]]:
        """What log.jsonl holds; nothing if it was deleted or spoilt, which must not end a run."""
        with contextlib.suppress(OSError, UserError):
            return read_log(Path(self.run.settings.out))
        return []

    def is_due(self) -> bool:
        """Whether report() will write a row: the first, then every 1% of the budget or 30 s."""
        state, last = self.run.state, self.at_log
        is_further = state.progress() >= min(1, last.progress() + 0.01)
        return last is self.at_start or is_further or state.seconds - last.seconds >= 30

    def report(self) -> None:
        """Move the progress bar, and now and then log new figures."""
        state, done, is_due = self.run.state, self.run.state.progress(), self.is_due()
        if is_due:
            self.write_training_row()
        line = f"{self.figures}  {self.time_left()} left"
        if sys.stdout.isatty():
            with printing, contextlib.suppress(OSError):  # as in say()
                self.show_bar(done, line)
        elif is_due:
            say(f"{done:4.0%}  step {state.steps}  {line}")

    def write_training_row(self) -> None:
        seconds = self.run.state.seconds - self.at_log.seconds
        loss, unsmoothed, tokens = self.totals.tolist()
        self.totals, self.at_log = torch.zeros_like(self.totals), copy.copy(self.run.state)
        if tokens:
            loss, ppl = loss / tokens, math.exp(min(unsmoothed / tokens, 50))
            lr, speed = self.run.optimizers[-1].param_groups[0]["lr"], tokens / max(seconds, 1e-3)
            self.write("train", loss=loss, perplexity=ppl, lr=lr, tokens_per_second=speed)
            self.figures = f"loss {loss:.2f}  ppl {ppl:.1f}  lr {lr:.1e}  {speed:.0f} tokens/s"

    def time_left(self) -> timedelta:
        """At the pace since this command started."""
        now, then = self.run.state, self.at_start
        pace = (now.seconds - then.seconds) / max(now.progress() - then.progress(), 1e-9)
        return timedelta(seconds=round(min(pace * (1 - now.progress()), 1e9)))

    def show_bar(self, done: float, line: str) -> None:
        if self.bar is None:
            look = "[{bar:10}] {percentage:.0f}% {desc}"
            self.bar = tqdm(total=1, file=sys.stdout, bar_format=look, nrows=2, leave=False)
        self.bar.n, self.bar.ncols = done, shutil.get_terminal_size().columns - 1
        self.bar.set_description_str(line)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


def start_wandb(run: Any) -> None:
    try:
        import wandb

        name = Path(run.settings.out).name
        about: Any = {"config": asdict(run.settings), "name": name, "id": run.state.id}
        wandb.init(project="transformer-translator", resume="allow", **about)
    except Exception as error:
        raise UserError(f'--wandb needs pip install ".[wandb]" and wandb login: {error}') from None
    wandb.define_metric("*", step_metric="step")
    run.logbook.wandb = wandb
