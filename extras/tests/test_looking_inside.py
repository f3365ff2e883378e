"""explain.py and plot.py, on the starter model."""

import importlib
import json
import math
import re
import sys
from pathlib import Path

import pytest
import torch

from extras import explain
from extras.recording import record, spell
from tests.helpers import ROOT, read_log
from transformer import EOS
from transformer_translator.translator import Translator


@pytest.fixture
def plot():
    pytest.importorskip("matplotlib")
    return importlib.import_module("extras.plot")


def test_a_recording_is_of_the_real_translation_and_its_real_attention(starter):
    seen = record(starter, "The house is big. I like it.")
    assert not seen.is_whole and seen.sentence == "The house is big."
    assert [starter.tokenizer.decode(seen.target)] == starter.translate([seen.sentence])
    block, x = starter.model.encoder[0].self_attention, torch.tensor([seen.source])
    expected = block.sublayer.weights(block.norm(starter.model.embedding(x)))
    torch.testing.assert_close(seen.attention["encoder"][0], expected[0])
    assert seen.attention["cross"].shape[2:] == (len(seen.target), len(seen.source))
    assert not seen.attention["decoder"].triu(1).any()
    assert not block.sublayer._forward_pre_hooks


@pytest.mark.parametrize("text", ["", " --- ", "a" * 100_001], ids=range(3))
def test_no_words_or_too_many_are_refused(text, starter):
    with pytest.raises(ValueError, match="sentence"):
        record(starter, text)


def test_the_walk_through_shows_what_explain_prints(run_main):
    printed = run_main(explain, "The red house is big.")
    page = (ROOT / "docs/walk-through.md").read_text(encoding="utf-8")
    shown = "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))
    rounded = [re.sub(r"[\d.]+%", "", text).split() for text in (shown, printed)]
    assert rounded[0] == rounded[1]


def test_explain_prints_no_control_characters(run_main):
    printed = run_main(explain, "A \x1b[31m ñu 日本.")
    assert printed.replace("\n", "").isprintable()


def heatmap(figure):
    panel = figure.axes[0]
    ticks = panel.get_yticklabels(), panel.get_xticklabels()
    return panel.images[0].get_array(), *([label.get_text() for label in axis] for axis in ticks)


def test_the_default_heatmap_crosses_where_the_words_do(plot, starter):
    figure = plot.attention_figure(starter.tokenizer, record(starter, "the red house"))
    weights, rows, columns = heatmap(figure)
    looks_at = {row: columns[line.argmax()] for row, line in zip(rows, weights, strict=True)}
    assert rows[:4] == ["La", "casa", "ro", "-ja"]
    assert (looks_at["casa"], looks_at["ro"]) == ("house", "red")


def test_labels_keep_characters_whole_and_dollars_as_text(plot, starter, run_main):
    ids = [*starter.tokenizer.encode("Dvořák ñ").ids, EOS]
    assert any("\ufffd" in spell(starter.tokenizer, [token]) for token in ids)
    labels, tokens = plot.labels(starter.tokenizer, ids)
    assert "".join(labels).replace("-", "").replace("␣", "") == "Dvořákñ[EOS]"
    assert tokens.sum(dim=0).tolist() == [1] * len(ids)
    figure = plot.Figure()
    figure.suptitle(r"$\frac$")  # as mathematics, this would not draw
    figure.savefig("dollars.png")


def test_a_heatmap_is_of_the_attempt_that_was_taken_and_has_the_users_words(plot, starter):
    search = starter.search

    def forgetful(source, beam):
        return [[40]] if "900" in starter.decode(source[0].tolist()) else search(source, beam)

    starter.search = forgetful
    seen = record(starter, "We need 9000000 dollars for a.example and 🦉 today.")
    _, rows, columns = heatmap(plot.attention_figure(starter.tokenizer, seen))
    assert "9000000" not in seen.sentence
    for thing in "9000000", "a.example", ":owl:":
        assert thing in rows and thing in columns


def test_other_views(plot, starter, run_main):
    seen, config = record(starter, "I see."), starter.model.config
    grid = plot.attention_figure(starter.tokenizer, seen, kind="encoder", heads=True)
    assert len(grid.axes) == config.encoder_layers * config.heads + 1  # and the colour bar
    figure = plot.attention_figure(starter.tokenizer, seen, kind="decoder", layer=2)
    weights, rows, columns = heatmap(figure)
    assert rows == columns and rows[0] == "[BOS]"
    assert weights.data == pytest.approx(seen.attention["decoder"][1].mean(dim=0).numpy())
    with pytest.raises(SystemExit):
        run_main(plot, "attention", "I see.", "--kind", "sideways")
    with pytest.raises(ValueError, match="--layer must be from 1 to 2"):
        run_main(plot, "attention", "I see.", "--layer", "3")
    for command in ["attention", "I see."], ["positions"]:
        run_main(plot, *command)
        assert Path(f"{command[0]}.png").read_bytes().startswith(b"\x89PNG")


def test_curves_and_samples_of_a_run_that_was_resumed_and_is_still_training(plot, fit, run_main):
    for steps in "3", "6":
        fit("--both-directions", "--steps", steps)
    rows, checks = read_log(kind="train"), read_log(kind="validation")
    with open("run/log.jsonl", "a") as log:
        log.write('{"kind": "tra')
    loss, perplexity, rate, _ = plot.curves_figure([Path("run"), Path("run/log.jsonl")]).axes
    assert len(loss.lines) == 2 and list(loss.lines[0].get_xdata()) == [1, 2, 3, 4, 5, 6]
    assert list(rate.lines[0].get_ydata()) == [row["lr"] for row in rows]
    back = [math.exp(row["validation_loss"]) for row in checks if row["direction"] == "es-en"]
    assert "es-en" in perplexity.lines[2].get_label()
    assert list(perplexity.lines[2].get_ydata()) == back
    assert "Wrote curves.png" in run_main(plot, "curves", "run", "--x", "minutes")
    source, output = checks[-1]["samples"][0]
    table = run_main(plot, "samples", "run").split(repr(source))[1].split("\n\n")[0].splitlines()
    assert table[1].split()[0] == "0" and table[-1].startswith(f"       6  '{output[:5]}")


def test_a_narrow_range_of_perplexity_still_has_numbers_on_its_axis(plot):
    rows = [{"kind": "train", "step": n, "loss": 2, "lr": 1, "perplexity": n} for n in (4, 7)]
    Path("log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    figure = plot.curves_figure([Path("log.jsonl")])
    figure.draw_without_rendering()
    assert "6" in [label.get_text() for label in figure.axes[1].get_yticklabels(which="both")]


def test_every_switch_is_plotted_explained_and_compared(plot, fit, run_main):
    runs = {"a": "--attention single", "b": "--attention per-head", "c": "--positions rotary"}
    for out, flags in runs.items():
        fit("--steps", "3", "--out", out, *flags.split())
        seen = record(Translator.load(out), "The dog.")
        assert seen.attention["cross"].shape[:2] == (1, 1 if out == "a" else 2)
        assert not seen.attention["decoder"].triu(1).any()
        assert "Translation: " in run_main(explain, "The dog.", "--model", out)
    header, *rows = (line.split() for line in run_main(plot, "compare", *runs).splitlines())
    assert header == "run attention positions parameters tokens/s validation loss BLEU".split()
    size = sum(parameter.numel() for parameter in Translator.load("c").model.parameters())
    best = min(row["validation_loss"] for row in read_log("c", "validation"))
    assert rows[2][:4] == ["c", "batched", "rotary", f"{size:,}"] and rows[2][5] == f"{best:.3f}"
    figure = plot.curves_figure([*map(Path, runs)])
    figure.draw_without_rendering()
    (legend,) = (legend.get_window_extent() for legend in figure.legends)
    assert not any(axes.get_legend() or legend.overlaps(axes.bbox) for axes in figure.axes)


@pytest.mark.parametrize("text", ["", "step,loss\n", "[1]", '{"step": 1}\n'])
def test_what_is_no_log_is_refused(text, plot):
    Path("log.jsonl").write_text(text)
    with pytest.raises(ValueError, match="log.jsonl is"):
        plot.read_log(Path("."))


@pytest.mark.parametrize("package, script", [("matplotlib", "plot"), ("gradio", "demo")])
def test_a_missing_package_gets_its_install_command(package, script, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"extras.{script}", raising=False)
    with pytest.raises(SystemExit, match=rf'pip install ".\[{script}\]"'):
        importlib.import_module(f"extras.{script}")
