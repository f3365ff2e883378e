"""Around a training: lock its folder, say what is about to happen, and explain how it ended."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import TypeVar

import datasets
import filelock
import torch

from . import scoring
from .guards import OUT_OF_MEMORY, catch_signals
from .log import say, start_wandb
from .run import AnyRun
from .settings import Settings

R = TypeVar("R", bound=AnyRun)


def announce(run: AnyRun) -> None:
    """Say what is about to happen, and get a Mac ready for the night."""
    s, state = run.settings, run.state
    size = sum(parameter.numel() for parameter in run.model.parameters())
    say(f"Preset {s.preset}: {size:,} parameters, on {run.device} in {str(run.precision)[6:]}")
    end = f"when {state.unit} = {state.end:g}; see the time left below"
    if state.unit == "seconds":
        end = f"{datetime.now() + timedelta(seconds=state.end - state.seconds):on %A at %H:%M}"
    say(f"{'Resuming' if state.steps else 'Starting'} {s.out} at step {state.steps}; it ends {end}")
    if not scoring.sacrebleu:
        say("Without sacrebleu (pip install sacrebleu), validation loss picks the best model.")
    if run.device.type == "mps":
        torch.mps.set_per_process_memory_fraction(1.0)  # raise an error rather than swap
    if sys.platform == "darwin":
        subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])
        say("Idle sleep is held off: plug in and leave the lid open.")


def launch(s: Settings, kind: Callable[[Settings], R], train: Callable[[R], None]) -> None:
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    Path(s.out).mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(Path(s.out, ".lock"), timeout=0):  # the system frees it if we die
            run = kind(s)
            if run.state.finished:
                say(f"{s.out} has finished. To train it further, give it a larger budget.")
            else:
                announce(run)
                if s.wandb:
                    start_wandb(run)
                catch_signals(run.guard.signals)
                with contextlib.closing(run.logbook):
                    train(run)
    except filelock.Timeout:
        raise ValueError(f"another trainer is using {s.out}; stop it or change --out") from None
    except RuntimeError as error:
        if not OUT_OF_MEMORY.search(str(error)):
            raise
        flags = f"--batch-tokens {s.batch_tokens // 2} --accumulate {s.accumulate * 2}"
        raise ValueError(f"out of memory; try again with {flags}") from error
    say(f'Next: python translate.py --model "{s.out}" "The house is big."')
