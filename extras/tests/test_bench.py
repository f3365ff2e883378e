"""The benchmarks run, and compare like with like. Nothing here depends on speed."""

import re

import pytest
import torch

from extras import bench
from extras.baseline import Baseline
from tests.helpers import SPECK, read_log
from transformer import Config

CONFIG = Config(vocab_size=50, d_model=16, d_ff=16, heads=2, encoder_layers=1, decoder_layers=2)
FIGURE = r"\| [\d,]+ \([\d,]+ to [\d,]+\) "


def test_the_baseline_is_unchanged_by_its_conversion_to_our_layers():
    torch.manual_seed(0)
    baseline = Baseline(CONFIG).eval()
    for parameter in baseline.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    source, prefix = torch.tensor([[5, 6, 2], [7, 2, 0]]), torch.tensor([[1, 8, 9], [1, 4, 3]])
    torch.testing.assert_close(
        baseline.converted().eval()(source, prefix), baseline(source, prefix)
    )


def test_steps_times_both_models(run_main):
    printed = run_main(bench, "steps", "--rounds", "2", "--updates", "1", *SPECK)
    assert re.search(f"ours {FIGURE}", printed)
    assert re.search(f"nn.Transformer with AdamW {FIGURE}", printed)


def test_a_trial_of_the_baseline_reports_its_last_scores(tmp_path):
    pytest.importorskip("sacrebleu")
    result = bench.trial("extras/baseline.py", SPECK, 0.01, tmp_path)
    (log,) = tmp_path.glob("*/log.jsonl")
    first, *_, last = (row["validation_loss"] for row in read_log(log.parent, "validation"))
    assert result["validation loss"] == round(last, 3) != round(first, 3)
    assert any(name.startswith("stack.") for name in torch.load(log.parent / "model.pt")["weights"])


def test_the_race_gives_the_baseline_its_best_rate(run_main, monkeypatch):
    pytest.importorskip("sacrebleu")

    def trial(script, flags, minutes, folder):
        assert ("--warmup" in flags) == ("baseline" in script)
        return {"minutes": minutes, "validation loss": 1 if "5e-3" in flags else 2}

    monkeypatch.setattr(bench, "trial", trial)
    assert "| baseline, best lr (5e-3) | 10 | 1 |" in run_main(bench, "race")


def test_every_decoder_makes_the_same_number_of_tokens(run_main, monkeypatch):
    pytest.importorskip("transformers")
    pytest.importorskip("ctranslate2")
    monkeypatch.setattr(bench, "PAPER_BASE", CONFIG)
    printed = run_main(bench, "decode", "--rounds", "1", "--device", "cpu")  # it counts them itself
    for name in "ours, float32", "Hugging Face, float32", "CTranslate2, int8":
        assert re.search(f"{name} ({FIGURE}){{4}}", printed)


def test_the_cache_is_timed_against_the_plain_loop(run_main, monkeypatch):
    monkeypatch.setattr(bench, "PAPER_BASE", CONFIG)
    printed = run_main(bench, "cache", "--rounds", "1", "--sentences", "2")
    assert re.search(f"2, greedy ({FIGURE}){{2}}", printed)
