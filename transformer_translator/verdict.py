"""The closing lines: which model a run has left, and whether it is of any use."""

from pathlib import Path
from typing import Any

from . import scoring
from .commands import say
from .model_file import load_model
from .settings import Settings
from .translator import Translator

USEFUL_BLEU, USEFUL_LOSS = 10, 3  # short of these, even the gist is mostly lost
FEW_PAIRS = 500


def give_verdict(run: Any) -> None:
    s, model = run.settings, Path(run.settings.out, "model.pt")
    if not (kept := model.exists() and load_model(model).get("validation")):
        return  # an earlier release wrote it, or another process did
    bleu = f"greedy BLEU {kept['bleu']:.1f} and " if "bleu" in kept else ""
    step = f"step {kept['step']} of {run.state.steps}"
    say(f"{model} holds {step}, the best on validation: {bleu}loss {kept['loss']:.2f}.")
    if "bleu" in kept and s.data == Settings.data and {s.source, s.target} == {"en", "es"}:
        starter, ways = (
            Translator.load("starter", "cpu"),
            run.scorer.directions(run.scorer.sample()),
        )
        bleus = [scoring.score(starter, pairs, to, beam=1)[1]["bleu"] for _, to, pairs in ways]
        say(f"On the same sentences, the starter has {sum(bleus) / len(bleus):.1f}.")
    pairs = len(run.corpus.splits["train"])
    is_useful = kept["bleu"] >= USEFUL_BLEU if "bleu" in kept else kept["loss"] <= USEFUL_LOSS
    if s.init and pairs < FEW_PAIRS:
        say(f"So few pairs ({pairs}) taught it little. Give it a thousand or more whole sentences.")
    elif not is_useful:
        smaller = "--preset tiny for a short one, " * (
            s.preset not in ("smoke", "tiny") and not s.init
        )
        say(f"That is of no use yet as a translator. Try a longer budget, {smaller}or more pairs.")
