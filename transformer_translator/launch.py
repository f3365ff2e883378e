"""Around a training: lock its folder, say what is about to happen, and explain how it ended."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import datasets
import filelock

from . import scoring
from .commands import UserError, say
from .guards import OUT_OF_MEMORY, catch_signals
from .log import start_wandb
from .model_file import load_model
from .planning import NO_BUDGET
from .settings import Settings
from .splits import keep_pipe
from .state import State
from .translator import Translator

# Raise an error rather than swap, and free cached memory before it comes to that.
MPS_MEMORY = dict(PYTORCH_MPS_HIGH_WATERMARK_RATIO="1.0", PYTORCH_MPS_LOW_WATERMARK_RATIO="0.8")
USEFUL_BLEU, USEFUL_LOSS = 10, 3  # short of these, even the gist is mostly lost
FEW_PAIRS = 500


def planned_end(state: State) -> str:
    left = state.end - state.seconds
    if state.unit == "seconds" and left < 6 * 86_400:
        end = f"{datetime.now() + timedelta(seconds=left):on %A at %H:%M}"
    elif state.unit == "seconds":
        end = f"in {left / 86_400:,.0f} days"
    else:
        end = f"when {state.unit} = {state.end:g}"
    sooner = f", or after {state.last_epoch:g} passes if that is sooner" if state.last_epoch else ""
    return end + sooner


def announce(run: Any) -> None:
    """Say what is about to happen, and get the machine ready for the night."""
    s, state = run.settings, run.state
    size = sum(parameter.numel() for parameter in run.model.parameters())
    name = f"Fine-tuning {s.init}" if s.init else f"Preset {s.preset}"
    say(f"{name}: {size:,} parameters, on {run.device} in {str(run.precision)[6:]}")
    if run.saver.changes:
        say(f"Changed: {', '.join(run.saver.changes)}")
    verb = "Resuming" if state.steps else "Starting"
    say(f"{verb} {s.out} at step {state.steps}, on {s.data}; it ends {planned_end(state)}")
    if not scoring.sacrebleu:
        say("Without sacrebleu (pip install sacrebleu), validation loss picks the best model.")
    if run.device.type != "cpu" and s.preset in ("tiny", "small") and not s.init:
        say(f"warning: preset {s.preset} is sized for a CPU; a new --out can use --preset base.")
    if s.device == "auto" and run.device.type == "cpu" and shutil.which("nvidia-smi"):
        way_out = "pytorch.org/get-started/locally has the install command for it"
        say(f"warning: this torch cannot use the NVIDIA card that seems to be here; {way_out}.")
    if sys.platform == "darwin":
        subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())])
        say("Idle sleep is held off: plug in and leave the lid open.")
    if sys.platform == "win32":  # many laptops sleep with their display, so hold both awake
        ctypes.windll.kernel32.SetThreadExecutionState(ctypes.c_uint(0x80000003))
        say("Idle sleep is held off, and the screen stays on: plug in and leave the lid open.")


def give_verdict(run: Any) -> None:
    """Say which model the run has left, and whether it is of any use."""
    s, model = run.settings, Path(run.settings.out, "model.pt")
    if not (kept := model.exists() and load_model(model).get("validation")):
        return  # an earlier release wrote it, or another process did
    bleu = f"greedy BLEU {kept['bleu']:.1f} and " if "bleu" in kept else ""
    step = f"step {kept['step']} of {run.state.steps}"
    say(f"{model} holds {step}, the best on validation: {bleu}loss {kept['loss']:.2f}.")
    if bleu and s.data == Settings.data and {s.source, s.target} == {"en", "es"}:
        starter = Translator.load("starter", "cpu")
        ways = run.scorer.directions(run.scorer.sample())
        bleus = [scoring.score(starter, pairs, to, beam=1)[1]["bleu"] for _, to, pairs in ways]
        say(f"On the same sentences, the starter has {sum(bleus) / len(bleus):.1f}.")
    is_useful = kept["bleu"] >= USEFUL_BLEU if bleu else kept["loss"] <= USEFUL_LOSS
    if s.init and (count := len(run.corpus.splits["train"])) < FEW_PAIRS:
        say(f"So few pairs ({count}) taught it little. Give it a thousand or more whole sentences.")
    elif not is_useful:
        tiny = "" if s.init or s.preset in ("smoke", "tiny") else "--preset tiny for a short one, "
        say(f"That is of no use yet as a translator. Try a longer budget, {tiny}or more pairs.")


def launch(s: Settings, kind: Callable[[Settings], Any], train: Callable[[Any], None]) -> None:
    if not MPS_MEMORY.keys() & os.environ.keys():  # torch reads them at its first use of MPS
        os.environ.update(MPS_MEMORY)
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    Path(s.out).mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(Path(s.out, ".lock"), timeout=0):  # the system frees it if we die
            run = kind(replace(s, data=keep_pipe(s.data)))
            if run.state.finished:
                say(f"{s.out} has finished. To train it further, give it a larger budget.")
                if ignored := [c for c in run.saver.changes if c.split()[0] not in NO_BUDGET]:
                    say(f"Not changed: {', '.join(ignored)}. A new run needs a new --out.")
            else:
                announce(run)
                if s.wandb:
                    start_wandb(run)
                catch_signals(run.guard.signals)
                with contextlib.closing(run.logbook):
                    train(run)
                run.guard.check_outcome()
                if not run.state.finished:
                    say(f"Stopped at step {run.state.steps} and saved.")
                give_verdict(run)
    except filelock.Timeout:
        raise UserError(f"another trainer is using {s.out}; stop it or change --out") from None
    except RuntimeError as error:
        if not OUT_OF_MEMORY.search(str(error)):
            raise
        flags = f"--batch-tokens {s.batch_tokens // 2} --accumulate {s.accumulate * 2}"
        raise UserError(f"out of memory; try again with {flags}") from error
    # Even the toy corpus has these words.
    text = '"The house is red."' if s.source == "en" else f"< text.{s.source}"
    say(f'Next: python translate.py --model "{s.out}" {text}')
