"""What was stored with a release, or written against one, goes on working."""

import ast
import functools
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import train
import transformer_translator
import translate
from tests.helpers import ROOT, SPECK, read_log
from tests.signatures import parameters
from transformer_translator import compat
from transformer_translator.flags import parse_flags

RUN = """patience settings folder device splits pairs facts tokenizer model optimizers precision
    scaler state batches totals bad_steps at_start at_log at_save figures signals wandb open_folder
    make_model make_optimizers step should_stop set_learning_rates deal next_batch autocast loss
    backward update rehearse log report translator directions validation_loss evaluate
    plan_evaluation test save checkpoint"""
# What released scripts, which users copy, take from the package.
TAKEN = """batches.Feed checkpoint.Saver commands.advise corpus.load_corpus guards.Guard log.say
    launch.launch model_file.model_path pasted_text.MAX_LINE pasted_text.visible text_files.Pair
    pasted_text.conform pasted_text.read_lines scoring.Scorer stand_ins.disguise tables.Reading
    stand_ins.take_apart translator.BEAM compat.restore_names"""
FLAGS = """--source de --target en --both-directions --data x --out y --preset tiny --device cpu
    --no-wandb --hours 1 --max-pairs 1 --max-length 1 --eval-sentences 1 --batch-tokens 1
    --accumulate 1 --optimizer adam --lr 1 --muon-lr 1 --momentum 0.5 --weight-decay 0 --warmup 1
    --decay 1 --noam-warmup 0 --no-zero-init --label-smoothing 0 --clip 0 --seed 0 --vocab-size 1
    --d-model 1 --d-ff 1 --heads 1 --kv-heads 0 --encoder-layers 1 --decoder-layers 1 --no-pre-norm
    --dropout 0 --init x --max-epochs 1 --max-ratio 1 --drop-repeats --drop-copies --min-count 1
    --validation x --dropout-rise 0 --attention single --positions none --norm rms
    --feed-forward relu --rotary-base 1"""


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


@pytest.mark.parametrize("version, to, loss", [(2, "en", 2.4202), (3, "es", 3.0968)])
def test_a_later_run_goes_on_with_its_own_tokenizer_and_rates(
    version, to, loss, run_main, monkeypatch
):
    monkeypatch.setattr(train, "pick_precision", lambda device: torch.float32)
    monkeypatch.setattr("transformer_translator.corpus.train_tokenizer", None)
    shutil.copytree(ROOT / f"tests/runs/format-{version}", "run")
    assert translate.Translator.load("run").translate(["el perro"], to=to) != [""]
    assert "Resuming run at step 20" in run_main(train, "--out", "run", "--device", "cpu")
    last = read_log(kind="validation")[-1]
    assert (last["step"], last["validation_loss"]) == (40, pytest.approx(loss, abs=5e-3))


def test_a_run_of_format_1_keeps_its_own_filters_recipe_and_parts():
    shutil.copytree(ROOT / "tests/runs/format-1", "run")
    s = train.make_settings({"out": "run", "preset": "smoke"})
    assert not (s.drop_repeats or s.drop_copies or s.min_count or s.dropout_rise or s.max_epochs)
    assert (s.max_ratio, s.validation, s.positions) == (2, "validation", "sinusoidal")


@pytest.mark.parametrize(
    "release", sorted((ROOT / "tests/releases").glob("*.json")), ids=lambda p: p.stem
)
def test_every_call_that_a_release_took_still_fits(release):
    for path, signature in json.loads(release.read_text()).items():
        module, *names = path.split(":")
        new = parameters(functools.reduce(getattr, names, importlib.import_module(module)))
        if (release.stem, path) == ("96d65db", "train:State") or not signature:
            continue  # cc11b91 put two fields into its middle, and its order is the one we keep
        old = signature.split()
        in_order = [[p.rstrip("=") for p in ps if p[0] not in "*."] for ps in (old, new)]
        assert in_order[1][: len(in_order[0])] == in_order[0], path
        assert all(p in new or f"{p}=" in new or "..." in new for p in old), path
        assert all(p in old or p[-1] in "=." for p in new), path  # nothing new is required


def test_every_name_and_flag_is_where_it_was():
    run = train.Run(train.make_settings(train.parse_flags([*SPECK, "--out", "run"])))
    assert [name for name in RUN.split() if not hasattr(run, name)] == []
    for module, name in (taken.split(".") for taken in TAKEN.split()):
        assert hasattr(importlib.import_module(f"transformer_translator.{module}"), name), name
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


def test_an_older_copy_of_the_script_gets_the_old_names_and_keeps_its_best_model():
    members = {name: x for name, x in vars(train.Run).items() if callable(x)}
    copied = type("Run", (), members | {"test": "its own"})
    mine = type("Mine", (copied,), {"should_stop": lambda self: True})  # above the compat line
    compat.restore_names("train", vars(train) | {"Run": copied})
    run = mine(train.make_settings(train.parse_flags([*SPECK, "--out", "run"])))
    Path("run").mkdir()
    run.evaluate()
    assert Path("run/model.pt").exists() and run.facts["tokens"] and run.guard.should_stop()
    assert run.test == "its own"


def test_a_guard_that_overrides_check_recent_steps_still_has_its_say(fit, monkeypatch):
    monkeypatch.setattr(train.guards.Guard, "check_recent_steps", lambda _: sys.exit("asked"))
    with pytest.raises(SystemExit, match="asked"):
        fit("--steps=1")


@pytest.mark.parametrize("is_touched", [False, True])
def test_a_run_of_format_2_goes_on_if_only_the_reading_of_its_table_changed(is_touched, fit):
    Path("a.tsv").write_text("".join(f"house {n}\tcasa {n}\n" for n in range(50)))
    os.utime("a.tsv", (1e9, 1e9))
    fit("--data=a.tsv", "--steps=1")
    saved = torch.load("run/resume.pt") | {"format": 2, "digest": "of another reading"}
    del saved["inherited"]
    torch.save(saved, "run/resume.pt")
    if is_touched:
        Path("a.tsv").touch()
        with pytest.raises(SystemExit, match="a run on other data"):
            fit("--data=a.tsv", "--steps=2")
    else:
        assert "a little otherwise" in fit("--data=a.tsv", "--steps=2")


def test_a_scorer_that_overrides_evaluate_still_has_its_say():
    steps = []

    class Scorer(train.scoring.Scorer):
        def evaluate(self):
            steps.append(self.run.state.steps)
            super().evaluate()

    run = train.Run(train.make_settings(train.parse_flags([*SPECK, "--out=run", "--steps=2"])))
    run.scorer = Scorer(run)
    Path("run").mkdir()
    train.train(run)
    assert steps == [0, 2] == [row["step"] for row in read_log(kind="validation")]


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


def test_imports_run_one_way():
    """A module imports only those after it in the package's map, and never a script."""
    order = re.findall(r"\w+", transformer_translator.__doc__.partition("\ntraining ")[2])
    modules = {path.stem: path for path in ROOT.glob("transformer_translator/[!_]*.py")}
    assert sorted(set(order) - {"data", "text", "shared"}) == sorted(modules)
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", None)
                for other in [module] if module else [alias.name for alias in node.names]:
                    assert other.split(".")[0] not in ("train", "translate", "extras"), name
                    if getattr(node, "level", 0):
                        assert order.index(other) > order.index(name), f"{name} imports {other}"


def test_translating_never_loads_datasets():
    code = "import sys, translate; sys.exit('datasets' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
