"""Fixtures and helpers, for the tests here and those of extras/."""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import datasets
import pytest
import torch

import train
from transformer_translator.model_file import STARTER
from transformer_translator.own_corpus import write_corpus
from transformer_translator.translator import Translator

ROOT = Path(__file__).parents[1]
# The smallest model that still has every part; its steps take a few milliseconds.
SPECK = """--preset smoke --device cpu --d-model 16 --d-ff 16 --encoder-layers 1 --decoder-layers 1
    --eval-sentences 5 --batch-tokens 256 --max-pairs 200""".split()
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that share a core spend their time waiting
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def offline_in_an_empty_folder(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in ("HF_HUB_OFFLINE", "1"), ("HF_DATASETS_CACHE", str(cache)):
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(datasets.config, name, value)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("WANDB_MODE", "offline")


def start(script, *arguments, **options):
    """A script in a process of its own."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen([sys.executable, ROOT / script, *arguments], **pipes | options)


@pytest.fixture
def run_main(monkeypatch, capsys):
    """Run a script's main() in this process, which saves importing torch again.

    Returns what it printed; a failure is a SystemExit that holds the message.
    """
    monkeypatch.setattr("transformer_translator.launch.catch_signals", list)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(os.fspath, arguments)])
        capsys.readouterr()
        module.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def fit(run_main):
    return lambda *flags: run_main(train, *SPECK, "--out", "run", *flags)


@functools.cache
def load_starter():
    return Translator.load(STARTER, "cpu")


@pytest.fixture
def starter():
    """A copy that a test may change."""
    loaded = load_starter()
    return dataclasses.replace(loaded, model=copy.deepcopy(loaded.model), habits={**loaded.habits})


def make_corpus(folder, languages=("en", "es"), **splits):
    write_corpus(splits, languages, Path(folder))
    return str(folder)


def read_log(folder="run", kind=None):
    lines = Path(folder, "log.jsonl").read_text(encoding="utf-8").splitlines()
    return [row for row in map(json.loads, lines) if kind in (None, row["kind"])]


def wait_for_step(child, step):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline and child.poll() is None:
        # The log may not be there yet, or its last row may be half written.
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            if any(row["step"] >= step for row in read_log()):
                return
        time.sleep(0.01)
    child.kill()
    pytest.fail(f"step {step} was not reached: {child.communicate()}")


def contents(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}
