"""A learner changes train.py, and the plumbing stays out of the way."""

import inspect
import signal
from pathlib import Path

import pytest
import torch

import train
from tests.helpers import SPECK, read_log
from transformer_translator import corpus
from transformer_translator.model_file import load_file
from transformer_translator.planning import make_settings
from transformer_translator.vocabulary import train_tokenizer

FLAGS = [*SPECK, "--out", "run"]


def test_a_method_added_to_run_is_there_and_replaces_nothing():
    names, script = ["log", "evaluate", "save", "test"], {"__name__": "edited"}
    added = "".join(f"    def {name}(self):\n        return 'mine'\n\n" for name in names)
    exec(inspect.getsource(train).replace("    def step(", added + "    def step("), script)
    script["main"]([*FLAGS, "--steps", "2"])
    assert [getattr(script["Run"], name)(None) for name in names] == ["mine"] * 4
    assert read_log(kind="train") and Path("run/model.pt").exists()


def test_a_slip_in_the_loss_keeps_its_traceback():
    class Slip(train.Run):
        def loss(self, model, source, target):
            return torch.nn.functional.cross_entropy(torch.zeros(2, 9), target.flatten())

    with pytest.raises(ValueError, match="batch_size"):  # and no SystemExit
        train.main(Slip, FLAGS)


def test_early_stopping_saves_the_run_and_its_best_model(capsys):
    class Early(train.Run):
        def should_stop(self):
            return self.state.steps == 3

    train.main(Early, FLAGS)
    assert "Stopped at step 3 and saved" in capsys.readouterr().out
    assert load_file(Path("run/resume.pt"))["state"]["steps"] == 3
    assert read_log(kind="validation")[-1]["step"] == 3


def test_a_notebook_can_train_and_has_its_signals_back(monkeypatch):
    monkeypatch.setattr("sys.argv", ["kernel", "-f", "kernel.json"])
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    train.main([*FLAGS, "--steps", "2"])
    assert load_file(Path("run/resume.pt"))["state"]["finished"]
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


def test_a_changed_tokenizer_reaches_a_new_run_but_not_a_stored_one(fit, monkeypatch):
    def size(folder):
        return load_file(Path(folder, "model.pt"))["config"]["vocab_size"]

    fit("--steps", "2")
    monkeypatch.setattr(corpus, "train_tokenizer", lambda text, *_: train_tokenizer(text, 270))
    fit("--steps", "2", "--out", "new")
    monkeypatch.setattr(corpus, "CACHE_VERSION", 99)
    Path("run/model.pt").unlink()
    assert "Resuming run at step 2" in fit("--steps", "4")
    assert size("new") == 270 < size("run")


def test_under_the_papers_schedule_a_lower_rate_is_lower():
    def rates(**flags):
        run = train.Run(make_settings(train.parse_flags(FLAGS) | dict(noam_warmup=1, **flags)))
        run.set_learning_rates()
        return [optimizer.param_groups[0]["lr"] for optimizer in run.optimizers]

    assert rates() == pytest.approx([16**-0.5, 16**-0.5 * 0.01 / 6e-3])  # the equation's own
    assert rates(lr=6e-4) == pytest.approx([6e-4, 0.01])
    assert rates(lr=6e-4, muon_lr=1e-3) == pytest.approx([6e-4, 1e-3])


def test_each_step_has_its_own_dropout():
    run = train.Run(make_settings(train.parse_flags(FLAGS)))
    seeds = {(run.step(), torch.initial_seed())[1] for _ in range(3)}
    assert len(seeds) == 3


def test_a_wide_model_starts_with_a_fainter_table():
    run = train.Run(make_settings(train.parse_flags(FLAGS) | {"d_model": 256}))
    assert run.model.embedding.table.std().item() == pytest.approx(0.5 / 16, rel=0.05)
