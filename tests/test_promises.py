"""What was stored with a release, or written against one, goes on working."""

import importlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import train
import translate
from tests.helpers import ROOT, SPECK, read_log
from transformer_translator.flags import parse_flags

TRAIN = """Settings PRESETS CHOICES BUDGETS MAY_BE_ZERO FIXED EXAMPLES parse_flags
    make_settings say Texts CACHE_VERSION load_splits cache_folder spread texts
    train_tokenizer habits write_cache Pairs load_corpus SAVE_EVERY BLEU_TOKENS
    OUT_OF_MEMORY NOT_FINITE save score State Run train announce start_wandb
    catch_signals command main"""
TRANSLATE = """FORMAT MODEL_FACTS STARTER BEAM MAX_LINE SPECIAL_TOKENS TAGS TO_TARGET TO_SOURCE
    Habits ABBREVIATIONS NOT_ABBREVIATED SEPARATORS LOOP plain load_tokenizer load_file
    Translator conform tidy read_lines newest_model run_command command main"""
PREPARE = """Pair Row MAX_LINE SEPARATORS NOT_TEXT QUOTED LANGUAGES CODES read_lines read_aligned
    read_rows column_name find_header pick_separator pick_columns read_table write_split
    write_corpus find_splits command main"""
RUN = """patience settings folder device splits pairs facts tokenizer model optimizers precision
    scaler state batches totals bad_steps at_start at_log at_save figures signals wandb open_folder
    make_model make_optimizers step should_stop set_learning_rates deal next_batch autocast loss
    backward update rehearse log report translator directions validation_loss evaluate
    plan_evaluation test save checkpoint"""
FLAGS = """--source de --target en --both-directions --data x --out y --preset tiny --device cpu
    --no-wandb --hours 1 --max-pairs 1 --max-length 1 --eval-sentences 1 --batch-tokens 1
    --accumulate 1 --optimizer adam --lr 1 --muon-lr 1 --momentum 0.5 --weight-decay 0 --warmup 1
    --decay 1 --noam-warmup 0 --no-zero-init --label-smoothing 0 --clip 0 --seed 0 --vocab-size 1
    --d-model 1 --d-ff 1 --heads 1 --kv-heads 0 --encoder-layers 1 --decoder-layers 1 --no-pre-norm
    --dropout 0"""


def test_a_run_of_format_1_goes_on_to_the_end_that_its_release_reached(run_main, monkeypatch):
    monkeypatch.setattr(train, "pick_precision", lambda device: torch.float32)
    shutil.copytree(ROOT / "tests/runs/format-1", "run")
    before = read_log()
    assert translate.Translator.load("run").translate(["The dog is red."]) != [""]
    assert "Resuming run at step 20" in run_main(train, "--out", "run", "--device", "cpu")
    assert read_log()[: len(before)] == before
    last = read_log(kind="validation")[-1]
    assert (last["step"], last["validation_loss"]) == (40, pytest.approx(4.0821, abs=2e-3))
    assert translate.Translator.load("run").translate(["The dog is red."])[0].startswith("Lososo")


def test_a_run_of_format_1_keeps_its_own_filters_recipe_and_parts():
    shutil.copytree(ROOT / "tests/runs/format-1", "run")
    s = train.make_settings({"out": "run", "preset": "smoke"})
    assert not (s.drop_repeats or s.drop_copies or s.min_count or s.dropout_rise or s.max_epochs)
    assert (s.max_ratio, s.validation, s.positions) == (2, "validation", "sinusoidal")


def test_every_name_and_flag_is_where_it_was():
    run = train.Run(train.make_settings(train.parse_flags([*SPECK, "--out", "run"])))
    prepare = importlib.import_module("extras.prepare")
    for owner, names in (prepare, PREPARE), (train, TRAIN), (translate, TRANSLATE), (run, RUN):
        assert [name for name in names.split() if not hasattr(owner, name)] == []
    assert len(parse_flags(FLAGS.split())) == FLAGS.count("--")
    run.step()
    assert run.totals[2] > 0 and len(run.deal(1)) == len(run.batches)


def test_a_subclass_of_run_still_has_its_say():
    called = set()

    def override(name):
        def method(self, *args, **kwargs):
            called.add(name)
            return getattr(train.Run, name)(self, *args, **kwargs)

        return method

    names = RUN[RUN.index("open_folder") :].split()
    kind = type("Mine", (train.Run,), {name: override(name) for name in names} | {"patience": 0})
    settings = train.make_settings(train.parse_flags([*SPECK, "--out", "run", "--steps", "2"]))
    Path("run").mkdir()
    train.train(run := kind(settings))
    assert called == set(names) and run.guard.patience == 0


def test_the_wheels_three_commands_work_outside_the_checkout(monkeypatch):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory="dist", versions=["standard"])
    zipfile.ZipFile(wheel).extractall("installed")
    monkeypatch.setenv("PYTHONPATH", str(Path("installed").resolve()))

    def command(name, *arguments):
        """What pip's launcher does; but blind to the checkout, which may be installed too."""
        launcher = f"""if True:
            import importlib.metadata, os, sys
            sys.path = [entry for entry in sys.path if entry != {str(ROOT)!r}]
            (wheel,) = importlib.metadata.distributions(path=[os.environ["PYTHONPATH"]])
            wheel.entry_points["transformer-{name}"].load()()"""
        line = [sys.executable, "-c", launcher, *arguments]
        done = subprocess.run(line, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        return done.stdout

    Path("pairs.tsv").write_text("".join(f"house {n}\tcasa {n}\n" for n in range(50)))
    assert "train: 50 pairs" in command("prepare", "pairs.tsv", "--out", "corpus")
    assert "Starting run" in command("train", *SPECK, "--data=corpus", "--out=run", "--steps=2")
    assert command("translate", "The house is big.") == "La casa es grande.\n"


def test_translating_never_loads_datasets():
    code = "import sys, translate; sys.exit('datasets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
