"""Which model a run leaves, and what it says of it."""

import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import train
from tests.helpers import SPECK, make_corpus, read_log
from transformer_translator import log, scoring
from transformer_translator.model_file import load_file

pytest.importorskip("sacrebleu")
PAIRS = [(f"The house is big {n}.", f"La casa es grande {n}.") for n in range(50)]


def test_the_highest_bleu_is_kept_scored_and_named_whatever_the_loss(fit, monkeypatch):
    bleus, tables = iter([30.0, 5.0, 0.0]), []

    def score(translator, pairs, *_, **__):
        tables.append(translator.model.embedding.table.detach().clone())
        return pairs, dict(bleu=next(bleus), chrf=0, signature="")

    monkeypatch.setattr(scoring, "score", score)
    printed = fit("--steps", "4")
    first, last = (row["validation_loss"] for row in read_log(kind="validation"))
    kept = load_file(Path("run/model.pt"))
    assert last < first and kept["validation"] == dict(step=0, bleu=30, loss=first)
    assert torch.equal(tables[2], tables[0]) and not torch.equal(tables[2], tables[1])
    assert "holds step 0 of 4, the best on validation: greedy BLEU 30.0" in printed
    assert "no use" not in printed


@pytest.mark.parametrize(
    "bleu, loss, wins",
    [(36.3, 1.59, True), (35.9, 1.59, False), (36.7, 1.62, False), (36.9, 1.62, True)],
)
def test_a_lower_loss_outweighs_a_wobble_of_bleu(bleu, loss, wins):
    state = train.State(best=dict(bleu=36.8, loss=-1.61))
    assert state.is_best(dict(bleu=bleu, loss=-loss)) == wins


def test_a_useless_model_is_called_so_and_references_are_shown_once(fit, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    printed = fit("--steps", "2", "--preset", "small", "--data", make_corpus("c", train=PAIRS))
    assert "no use yet as a translator. Try a longer budget, --preset tiny for a short" in printed
    assert printed.count("reference: 'La casa es grande") == 3 < printed.count(" -> ")
    assert "0/3 [" in printed and "starter" not in printed  # the final score's progress bar


def test_on_the_default_corpus_the_starter_is_the_yardstick(fit):
    pair = "The house is big.", "La casa es grande."
    printed = fit(
        "--steps=1", "--data", make_corpus("Helsinki-NLP/opus-100", train=PAIRS, validation=[pair])
    )
    assert "On the same sentences, the starter has 100.0." in printed


def test_kill_is_obeyed_during_the_final_scores(monkeypatch):
    monkeypatch.setattr(scoring.Scorer, "test", lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train.main([*SPECK, "--out=run", "--steps=1"])


def test_an_untrained_models_perplexity_is_printed_without_an_exponent(fit, monkeypatch):
    monkeypatch.setattr(log, "math", SimpleNamespace(exp=lambda _: 12_250.0))
    assert " ppl 12250.0 " in fit("--steps=1")
