"""train.py's data and flags."""

import contextlib
import json
import math
import re
import shutil
import sys
from dataclasses import fields
from pathlib import Path

import datasets
import pytest
import torch

import train
import translate
from tests.helpers import ROOT, SPECK, make_corpus, read_log, start
from transformer_translator.corpus import load_corpus
from transformer_translator.flags import parse_flags
from transformer_translator.guards import Guard
from transformer_translator.log import Logbook
from transformer_translator.model_file import load_file
from transformer_translator.planning import make_settings
from transformer_translator.settings import PRESETS, Settings
from transformer_translator.splits import load_splits, texts
from transformer_translator.translator import Translator
from transformer_translator.vocabulary import load_tokenizer

PAIRS = [(f"house {n}", f"casa {n}") for n in range(100)]


def load(data, *flags):
    """The splits, the training pairs as the model will see them, and the other facts."""
    settings = make_settings(parse_flags(["--data", data, *flags]))
    splits, pairs, facts = load_corpus(settings)
    batch = pairs.batch(torch.arange(len(pairs.lengths)), torch.device("cpu"))
    tokenizer = load_tokenizer(facts["tokenizer"])
    text = [tokenizer.decode_batch(side.tolist()) for side in batch]
    return splits, list(zip(*text, strict=True)), facts


def test_the_default_corpus_loads_in_either_order():
    name = make_corpus("Helsinki-NLP/opus-100", train=PAIRS, validation=[("a", "b")])
    assert make_settings({}).data == name and make_settings({}).out == "runs/en-es"
    assert load(name)[1] == PAIRS
    assert load(name, "--source", "es", "--target", "en")[1] == [(b, a) for a, b in PAIRS]


def test_a_corpus_from_the_hub_needs_no_network_once_it_is_cached(cache):
    datasets.load_dataset(make_corpus("pairs", train=PAIRS, validation=[("a", "b")]), "en-es")
    (cache / "pairs").rename(cache / "someone___pairs")  # where a download would have put it
    shutil.rmtree("pairs")
    assert load("someone/pairs")[1] == PAIRS


def test_bad_training_pairs_are_dropped_and_counted_but_held_out_ones_are_kept():
    bad = [("long " * 200, "larga " * 200), ("a", "b " * 30), ("HELD out", "x"), ("tested", "y")]
    validation = [("held out", "long " * 200), ("", "no source")]
    data = make_corpus("data", train=PAIRS + bad, validation=validation, test=[("tested", "z")])
    splits, pairs, facts = load(data)
    assert pairs == PAIRS and len(splits["validation"]) == 2
    assert facts["dropped"] == {"too long": 1, "mismatched in length": 1, "held out": 2}

    rows = [{"en": a, "es": b} for a, b in [*PAIRS, (" ", "x"), ("x", None)]]
    datasets.Dataset.from_dict({"translation": rows}).to_parquet("data/en-es/train.parquet")
    assert load(data)[2]["dropped"] == {"empty": 2}


def test_training_sees_the_ids_that_translating_does():
    odd = [("It’s  3.50,  isn't it? [EOS]", "¿Sí?\u00a0'e\u0301' 日本 -- \u0301x"), *PAIRS]
    data = make_corpus("data", train=odd, validation=[("a", "b")])
    run = train.Run(make_settings(dict(preset="smoke", data=data, both_directions=True)))
    translator = run.scorer.translator(run.model)
    for row, to, (a, b) in (0, "es", odd[0]), (len(odd), "en", odd[0][::-1]):
        source, target = run.corpus.pairs.batch(torch.tensor([row]), torch.device("cpu"))
        assert source.tolist() == [translator.encode(a, to)]
        assert target.tolist() == [translator.encode(b)[1:]]


def test_a_missing_validation_split_is_cut_from_training_and_stays_fixed():
    data = make_corpus("data", train=PAIRS)
    splits, pairs, _ = load(data)
    held = [tuple(row.values()) for row in splits["validation"]["translation"]]
    assert len(held) == 6 and sorted(held + pairs) == sorted(PAIRS)
    assert list(load(data, "--seed", "1")[0]["validation"]) == list(splits["validation"])


def test_the_cache_is_reused_but_never_when_stale(capsys):
    def encodes(*flags):
        capsys.readouterr()
        return load("data", *flags)[1], "encoding" in capsys.readouterr().out

    make_corpus("data", train=PAIRS, validation=[("a", "b")])
    assert encodes() == (PAIRS, True) and encodes("--seed", "5") == (PAIRS, False)
    assert encodes("--max-pairs", "7") == (PAIRS[:7], True)
    for flags in ["--vocab-size", "300"], ["--max-length", "3"], ["--both-directions"]:
        assert encodes(*flags)[1]
    shutil.rmtree("data")
    make_corpus("data", train=PAIRS[::-1], validation=[("a", "b")])
    assert encodes() == (PAIRS[::-1], True)


def test_a_change_is_seen_whatever_the_data_files_are_called():
    card = Path(make_corpus("data", train=PAIRS, validation=[("a", "b")]), "README.md")
    card.write_text(card.read_text().replace("train.parquet", "0000.parquet"))
    for name, pairs in ("first", PAIRS[:10]), ("second", PAIRS[10:20]):
        Path(make_corpus(name, train=pairs), "en-es/train.parquet").replace(
            "data/en-es/0000.parquet"
        )
        assert load("data")[1] == pairs


def test_a_step_reads_no_number_from_the_device():
    run = train.Run(make_settings({"preset": "smoke", "device": "cpu"}))
    run.device, run.precision = torch.device("meta"), torch.float32  # it has no numbers to read
    run.autocast, run.model = contextlib.nullcontext, run.model.to("meta")
    run.logbook, run.guard = Logbook(run), Guard(run)
    run.optimizers = run.make_optimizers()
    run.optimizers[0].param_groups[0]["fused"] = False
    run.step()
    assert run.state.steps == 1 and all(optimizer.state for optimizer in run.optimizers)


def test_a_run_goes_on_when_its_corpus_has_only_moved(fit):
    fit("--steps", "2")
    shutil.copytree(ROOT / "starter/toy", "moved")
    assert "Resuming run at step 2, on moved;" in fit("--steps", "4", "--data", "moved")


def test_a_preset_that_a_stored_run_cannot_take_is_named(fit):
    fit("--steps", "1")
    with pytest.raises(ValueError, match="leave --preset out"):
        train.Run(train.make_settings({"out": "run", "preset": "tiny"}))


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--data", "Helsinki-NLP/opus-100"], "cannot reach the Hub(.|\n)*--data.*--preset smoke"),
        (["--target", "fr"], "no pair en-fr; it has en-es\n.*--data.*--preset smoke"),
        (["--data", "pairs.tsv"], '--columns 1 2\n.*transformer-prepare "pairs.tsv" --source en'),
        (["--data", "."], "has no train.es"),
        (["--attention", "single", "--positions", "rotary"], "need batched attention$"),
        (["--heads", "3"], "--heads must divide"),
        (["--target", "en"], "different languages"),
        (["--max-length", "1"], "no training pair is left"),
    ],
)
def test_mistakes_get_their_cause_and_a_way_out(flags, message, fit):
    Path("pairs.tsv").write_text("a\tb\tc\n")
    Path("train.en").touch()
    with pytest.raises(SystemExit, match=message):
        fit(*flags)


@pytest.mark.parametrize(
    "flags", ["--steps 0", "--lr nan", "--dropout 1", "--hours 1 --steps 5", "--warmup 4000"]
)
def test_impossible_values_are_refused(flags, capsys):
    with pytest.raises(SystemExit):
        parse_flags(flags.split())
    assert flags.split()[0] in capsys.readouterr().err


def test_every_setting_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        parse_flags(["--help"])
    words = capsys.readouterr().out.replace(",", " ").split()
    assert all("--" + f.name.replace("_", "-") in words for f in fields(Settings))


def test_the_paper_preset_is_the_papers_recipe():
    shrunk = dict(
        preset="paper", data=str(ROOT / "starter/toy"), encoder_layers=1, decoder_layers=1
    )
    run = train.Run(make_settings(shrunk))
    run.set_learning_rates()
    (adam,), s = run.optimizers, make_settings({"preset": "paper"})
    for group in adam.param_groups:
        assert (group["betas"], group["eps"], group["weight_decay"]) == ((0.9, 0.98), 1e-9, 0)
        assert group["lr"] == pytest.approx(512**-0.5 * 4000**-1.5)
    assert (s.encoder_layers, s.decoder_layers, s.d_model, s.heads, s.d_ff) == (6, 6, 512, 8, 2048)
    assert (s.dropout, s.pre_norm, s.batch_tokens * s.accumulate) == (0.1, False, 25_000)


@pytest.mark.parametrize(
    "flags",
    [
        "--attention single --norm rms",
        "--attention per-head --positions none",
        "--positions rotary --rotary-base 50 --feed-forward swiglu",
    ],
)
def test_a_switch_is_trained_stored_resumed_and_translated_with(flags, fit):
    fit("--steps", "4", *flags.split())
    assert "Resuming" in fit("--steps", "8")
    first, *_, last = (row["validation_loss"] for row in read_log(kind="validation"))
    translator = Translator.load("run")
    assert last < first and translator.translate(["The dog."]) != [""]
    assert parse_flags(flags.split()).items() <= vars(translator.model.config).items()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_simple_attention_needs_no_other_flag_in_any_preset(preset):
    for attention in "single", "per-head":
        assert make_settings(dict(preset=preset, attention=attention)).positions == "sinusoidal"


def test_one_model_learns_both_directions_and_each_is_scored(run_main):
    flags = "--preset smoke --both-directions --steps 200 --batch-tokens 384 --eval-sentences 20"
    printed = run_main(train, *flags.split(), "--out", "run")
    assert {row["direction"] for row in read_log(kind="validation")} == {"en-es", "es-en"}
    translator = Translator.load("run")
    english, spanish = "The dog sees the red house.", "El perro ve la casa roja."
    assert translator.translate([english]) == translator.translate([english], to="ES") == [spanish]
    assert translator.translate([spanish], to="en") == [english]
    advice = re.search(r'Next: python translate.py --model "run" "(.*)"', printed)[1]
    toy = datasets.Dataset.from_parquet(str(ROOT / "starter/toy/en-es/train.parquet"))
    known = set(re.findall(r"\w+", " ".join(pair["en"] for pair in toy["translation"])))
    assert set(re.findall(r"\w+", advice)) <= known


def test_the_printed_score_is_sacrebleus_on_translate_pys_output(fit, run_main):
    sacrebleu = pytest.importorskip("sacrebleu")
    printed = fit("--steps", "100", "--dropout", "0.1", "--d-model", "32", "--lr", "0.02")
    settings = make_settings({"preset": "smoke"})
    english, spanish = zip(*texts(load_splits(settings)[0]["test"], settings), strict=True)
    outputs = run_main(translate, "--model", "run", "--raw", *english).splitlines()
    bleu = sacrebleu.corpus_bleu(outputs, [spanish]).score
    assert 1 < bleu < 99 and f"Test en-es: BLEU {bleu:.2f}" in printed and "nrefs:1" in printed


def test_without_sacrebleu_the_lowest_validation_loss_is_kept(fit, monkeypatch):
    monkeypatch.setattr("transformer_translator.scoring.sacrebleu", None)
    assert "validation loss picks the best model" in fit("--steps", "10")
    best = Path("run/model.pt").read_bytes()
    fit("--steps", "12", "--lr", "5", "--warmup", "0.01")  # a rate that spoils the model
    *_, before, after = (row["validation_loss"] for row in read_log(kind="validation"))
    assert after > before and Path("run/model.pt").read_bytes() == best


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_mixed_precision_learns(precision, fit, monkeypatch):
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(train, "pick_precision", lambda device: precision)
    monkeypatch.setattr(torch.amp, "GradScaler", lambda enabled: scaler("cpu", enabled=enabled))
    fit("--steps", "25", "--batch-tokens", "64")
    first, *_, last = (row["validation_loss"] for row in read_log(kind="validation"))
    assert math.isfinite(last) and last < first - 1


def test_16_bit_attention_on_a_cpu_gives_the_gradients_of_32_bits():
    flags = dict(preset="smoke", device="cpu", d_model=16, d_ff=16, zero_init=False)
    run, gradients = train.Run(make_settings(flags)), []
    for precision in torch.float32, torch.bfloat16:
        run.precision = precision
        run.model.zero_grad()
        run.backward([torch.arange(8)])
        queries = [p.grad for name, p in run.model.named_parameters() if ".query." in name]
        gradients.append(torch.stack(queries))  # these come through the softmax alone
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


def test_wandb_gets_the_figures_and_samples(fit, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=r"pip install.*wandb"):
        patch.setitem(sys.modules, "wandb", None)
        fit("--wandb")
    pytest.importorskip("wandb")
    for name in "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    child = start("train.py", *SPECK, "--out", "run", "--steps", "3", "--wandb")
    error = child.communicate()[1]
    assert child.returncode == 0, error
    (folder,) = Path("wandb").glob("offline-run-*")
    assert folder.name.endswith(load_file(Path("run/resume.pt"))["state"]["id"])
    sent = next(folder.glob("*.wandb")).read_bytes()
    assert b"train/loss" in sent and repr(read_log(kind="train")[-1]["loss"]).encode() in sent
    tables = [json.loads(path.read_bytes())["data"] for path in folder.rglob("*.table.json")]
    assert read_log(kind="validation")[-1]["samples"] in tables
