"""Starting from what is stored: a run's own settings, and another run's model."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import train
from tests.helpers import ROOT, contents, make_corpus, read_log
from transformer_translator.corpus import load_corpus
from transformer_translator.model_file import STARTER, load_file
from transformer_translator.planning import make_settings
from transformer_translator.settings import PRESETS
from transformer_translator.state import State
from transformer_translator.translator import Translator

PAIRS = [(f"Open valve {n}.", f"Abra la válvula {n}.") for n in range(40)]


@pytest.fixture
def interrupted(fit, monkeypatch):
    """A run on its own data and with its own rate, stopped at step 3 of 6."""
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr("transformer_translator.launch.catch_signals", lambda got: got.append(2))
        patch.setattr(train.guards.Guard, "should_stop", lambda self: self.run.state.steps == 3)
        fit("--data", make_corpus("data", train=PAIRS), "--steps", "6", "--lr", "0.002")


def test_the_folder_alone_goes_on_from_anywhere_whatever_the_presets_say_now(
    interrupted, run_main, monkeypatch
):
    before, out = load_file(Path("run/resume.pt"))["settings"], Path("run").resolve()
    monkeypatch.setitem(PRESETS, "smoke", PRESETS["tiny"])
    os.chdir("data")
    printed = run_main(train, "--out", out, "--device", "cpu")
    after = load_file(out / "resume.pt")
    assert after["settings"] == before and after["state"]["steps"] == 6 and "Changed" not in printed
    assert os.fsencode(out.parent.name) not in (out / "model.pt").read_bytes()


def test_a_flag_changes_only_itself_and_the_change_is_printed(interrupted, fit):
    before = load_file(Path("run/resume.pt"))["settings"]
    assert "Changed: clip from 1.0 to 0.5\n" in fit("--clip", "0.5")
    assert load_file(Path("run/resume.pt"))["settings"] == before | {"clip": 0.5}


def test_a_corpus_that_has_gone_is_asked_for(interrupted, fit):
    os.rename("data", "moved")
    with pytest.raises(SystemExit, match="cannot find .*data, which run was trained on.*--data"):
        fit()


def test_a_finished_trial_grows_into_a_night_that_ends_after_40_passes(fit, run_main):
    fit("--preset", "tiny", "--data", make_corpus("data", train=PAIRS[:4]), "--steps", "2")
    assert "or after 40 passes" in run_main(train, "--out", "run")
    rows = read_log(kind="train")
    assert rows[-1]["epochs"] == 40 and rows[-1]["lr"] < 0.1 * max(row["lr"] for row in rows)
    assert "has finished" in run_main(train, "--out", "run")
    assert make_settings({"out": "run", "hours": 8}).max_epochs == 0


def test_a_budget_that_nobody_gave_is_not_called_ignored(fit, run_main):
    fit("--preset", "tiny", "--data", make_corpus("data", train=PAIRS[:4]), "--epochs", "41")
    printed = run_main(train, "--out", "run")
    assert "has finished" in printed and "Not changed" not in printed


def test_the_schedule_follows_the_nearer_limit():
    state = State()
    state.set_budget(make_settings({}))
    state.seconds, state.epochs = 2 * 3600, 4
    assert state.progress() == 0.25
    state.epochs = 20
    assert (state.progress(), state.span()) == (0.5, 4 * 3600)


def test_a_deleted_model_is_made_again_and_a_model_is_no_resume_file(fit):
    fit("--steps", "3")
    os.remove("run/model.pt")
    assert "lost its model.pt" in fit("--steps", "3") and Translator.load("run").targets == ["es"]
    shutil.copy("run/model.pt", "run/resume.pt")
    before = contents()
    with pytest.raises(SystemExit, match="copy of a model.pt.*--init"):
        fit()
    assert contents() == before


def test_a_model_that_is_deleted_during_its_run_is_made_again(fit, monkeypatch):
    def step(run):
        run.state.steps, run.state.best = 3, {"bleu": 101, "loss": 0}
        os.remove("run/model.pt")

    monkeypatch.setattr(train.Run, "step", step)
    assert "holds step 3 of 3" in fit("--steps", "3")


@pytest.fixture
def tune(run_main):
    Path("pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS), encoding="utf-8")
    return lambda *flags: run_main(train, "--data", "pairs.tsv", "--device", "cpu", *flags)


def test_fine_tuning_begins_as_the_model_was_learns_and_then_stands_alone(tune, starter):
    shutil.copy(STARTER, "first.pt")
    rates = "--lr", "2e-3", "--muon-lr", "4e-3"  # the starter's own are too gentle for ten steps
    tune("--init", "first.pt", *rates, "--steps", "6", "--out", "tuned")
    os.remove("first.pt")
    assert "Resuming" in tune("--out", "tuned", "--steps", "10")
    first, *_, last = (r for r in read_log("tuned", "validation") if r["direction"] == "en-es")
    sources, outputs = zip(*first["samples"], strict=True)
    assert first["step"] == 0 and starter.translate_sentences(sources, beam=1) == list(outputs)
    assert last["validation_loss"] < first["validation_loss"] / 2
    tuned = Translator.load("tuned")
    assert tuned.tokenizer.to_str() == starter.tokenizer.to_str()
    assert (tuned.habits, tuned.max_length) == (starter.habits, starter.max_length)
    assert load_file(Path("tuned/model.pt"))["settings"]["init"] == "first.pt"


def test_a_large_corpus_teaches_a_fine_tuning_its_own_habits(monkeypatch):
    monkeypatch.setattr("transformer_translator.corpus.SAMPLE_SIZE", len(PAIRS))
    data = make_corpus("data", train=PAIRS, validation=[("a", "b")])
    habits = load_corpus(make_settings(dict(init="starter", data=data))).facts["habits"]
    assert habits["es"]["spellings"] == {"valvula": "válvula"}


def test_a_two_way_model_is_tuned_with_either_language_first(run_main):
    Path("pairs.tsv").write_text("".join(f"{b}\t{a}\n" for a, b in PAIRS), encoding="utf-8")
    flags = "--init starter --source es --target en --data pairs.tsv --steps 1 --device cpu"
    printed = run_main(train, *flags.split())
    tuned = Translator.load("runs/es-en-both-tuned")
    assert tuned.translate(["La casa es grande."]) == ["The house is big."]
    assert tuned.translate(["The house is big."], to="es") == ["La casa es grande."]
    assert "So few pairs (40) taught it little" in printed and "holds step" in printed


def test_a_model_that_has_trained_for_hours_is_tuned_more_gently(fit):
    fit("--steps", "1")
    weak, strong = (make_settings({"init": name}) for name in ("run", "starter"))
    assert make_settings({"init": str(STARTER.parent)}).muon_lr == strong.muon_lr
    assert [s.muon_lr * s.d_model for s in (weak, strong)] == pytest.approx([1, 0.14])


def test_general_pairs_are_mixed_into_the_training_split_of_a_fine_tuning(fit):
    data = make_corpus("data", train=PAIRS, validation=[("a", "b")])
    flags = dict(init="starter", data=data, out="tuned")
    mixed, alone = (load_corpus(make_settings(flags | more)) for more in ({}, {"general": 0}))
    assert len(mixed.pairs.lengths) == 2 * len(alone.pairs.lengths) == 160
    with pytest.raises(SystemExit, match="only for English and Spanish"):
        fit("--general", "1", "--target", "fr")


def test_general_pairs_are_not_counted_as_the_users_own(capsys):
    data = make_corpus("data", train=[("a " * 200, "b " * 200), *PAIRS[:3]], validation=PAIRS[3:])
    flags = dict(init="starter", data=data, out="tuned")
    load_corpus(make_settings(flags))
    printed = capsys.readouterr().out
    assert "\n3 training pairs; dropped: 1 too long\n" in printed and "Mixed in: 4 every" in printed
    with pytest.raises(ValueError, match="no training pair is left"):
        load_corpus(make_settings(flags | {"max_pairs": 1}))


def test_a_fine_tuning_that_only_harms_keeps_the_model_as_it_came(tune):
    with pytest.raises(SystemExit, match="above the .* where it began, and nothing was learned"):
        tune("--init", "starter", "--steps", "3", "--lr", "3", "--muon-lr", "3", "--out", "run")
    kept, first = (load_file(path)["weights"] for path in (Path("run/model.pt"), STARTER))
    torch.testing.assert_close(kept, first, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("pair", [["en", "es"], ["es", "en"]])  # either may be the easier one
def test_harm_is_noticed_in_a_run_of_both_directions(pair, fit):
    flags = "--both-directions", "--source", pair[0], "--target", pair[1]
    with pytest.raises(SystemExit, match="nothing was learned"):
        fit(*flags, "--steps", "3", "--lr", "30", "--muon-lr", "30")


def test_a_run_folder_gives_its_shape_and_languages(fit, tune):
    fit("--source", "es", "--target", "en", "--both-directions", "--steps", "1", "--norm", "rms")
    s = make_settings({"init": "run"})
    assert (s.source, s.target, s.both_directions, s.norm) == ("es", "en", True, "rms")
    assert (s.out, s.hours, s.max_epochs, s.steps) == ("runs/es-en-both-tuned", 8, 40, 0)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--d-model 64", "d_model of --init's model is .*not 64; leave out --d-model"),
        ("--target fr", "translates only en to es and back; train this pair without --init"),
        ("--preset paper", "leave out --preset"),
        ("--out run", "holds a run whose"),
        ("--init nowhere", "no model at nowhere"),
        ("--init run/resume.pt", "not a whole model"),
    ],
)
def test_what_conflicts_with_the_first_model_is_refused(flags, message, tune):
    shutil.copytree(ROOT / "tests/runs/format-1", "run")
    with pytest.raises(SystemExit, match=message):
        tune("--init", "starter", *flags.split())
