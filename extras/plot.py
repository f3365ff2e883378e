"""Pictures of a model and of its training.

python extras/plot.py attention --out attention.png "The red house."
python extras/plot.py curves runs/en-es --out curves.png
python extras/plot.py compare runs/en-es runs/other
python extras/plot.py samples runs/en-es
python extras/plot.py positions --out positions.png
"""

import argparse
import math
import sys
import unicodedata
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from extras.logs import print_comparison, print_samples, read_log, run_names
from extras.recording import Recording, record, spell
from transformer import BOS, EOS, PAD, causal_mask, padding_mask, sinusoidal_positions
from transformer_translator.commands import UserError, run_command
from transformer_translator.model_file import newest_model
from transformer_translator.stand_ins import Kept, places
from transformer_translator.translator import Translator

try:
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import FontProperties, findfont, get_font
    from matplotlib.ticker import LogFormatter
except ImportError:
    sys.exit('error: matplotlib is missing; pip install ".[plot]"')

matplotlib.rcParams["text.parse_math"] = False  # "$5 or $6" is text
KINDS = {  # its title, and what its rows and columns are
    "cross": ("Cross-attention", "to write this token", "the decoder looks at"),
    "encoder": ("Encoder self-attention", "this token", "looks at"),
    "decoder": ("Decoder self-attention", "this input", "looks at"),
}


def drawable(text: str) -> str:
    """Short, and with a name in place of an emoji that the font lacks."""
    has, shown = get_font(findfont(FontProperties())).get_char_index, ""
    for character in text:
        if character.isalnum() or (has(ord(character)) and character.isprintable()):
            shown += character
        elif unicodedata.category(character) == "So":
            shown += f":{unicodedata.name(character).lower()}:"
    return shown if len(shown) <= 30 else shown[:29] + "…"


def labels(
    tokenizer: Tokenizer, ids: list[int], kept: Kept | None = None
) -> tuple[list[str], Tensor]:
    """Labels, and which tokens each covers [labels, tokens].

    A character's bytes stay together. So do a stand-in's digits, under the name of what it keeps.
    """
    whole, things = spell(tokenizer, ids), {k: cycle(v) for k, v in (kept or {}).items()}
    spans = [(*place.span(), next(things[key])) for place, key in places(whole, kept or {})]
    texts, sizes, start = list[str](), [0], 0
    for count in range(1, len(ids) + 1):
        so_far, sizes[-1] = spell(tokenizer, ids[:count]), sizes[-1] + 1
        end = len(so_far)
        if whole.startswith(so_far) and not any(left < end < right for left, right, _ in spans):
            text = whole[start:end]
            for left, right, thing in reversed(spans):
                if start <= left < end:
                    text = text[: left - start] + thing + text[right - start :]
            texts, sizes, start = [*texts, text], [*sizes, 0], end
    marked = [  # "cas" "-ita"
        "-" * (before[-1:].isalnum() and text[:1].isalnum()) + (drawable(text.strip()) or "␣")
        for before, text in zip(["", *texts], texts, strict=False)
    ]
    return marked, torch.block_diag(*(torch.ones(1, size) for size in sizes[:-1]))


def attention_figure(
    tokenizer: Tokenizer,
    seen: Recording,
    *,
    kind: str = "cross",
    layer: int | None = None,
    heads: bool = False,
) -> Figure:
    """A layer's average over its heads; or each head, of one layer or all. Layers count from 1."""
    weights, prefix = seen.attention[kind], [BOS, *seen.target[:-1]]
    if layer is not None and not 1 <= layer <= len(weights):
        raise UserError(f"--layer must be from 1 to {len(weights)} for this model")
    if layer is None and not heads:
        layer = seen.alignment_layer() + 1 if kind == "cross" else 1
    layers = [layer] if layer else range(1, len(weights) + 1)
    queries = {"cross": seen.target, "encoder": seen.source, "decoder": prefix}[kind]
    rows, row_tokens = labels(tokenizer, queries, seen.kept)
    keys = prefix if kind == "decoder" else seen.source
    columns, column_tokens = labels(tokenizer, keys, seen.kept)
    weights = (row_tokens / row_tokens.sum(dim=1, keepdim=True)) @ weights @ column_tokens.T
    weights = weights if heads else weights.mean(dim=1, keepdim=True)

    grid, cell = (len(layers), weights.size(1)), 0.28 if heads else 0.4  # inches
    cell = 0.22 if max(len(rows), len(columns)) > 20 else cell  # a line of text and a little more
    size = grid[1] * (cell * len(columns) + 0.2) + 2.2, grid[0] * (cell * len(rows) + 0.4) + 1.3
    figure = Figure((max(size[0], 4.8), max(size[1], 3)), dpi=110, layout="compressed")
    panels = figure.subplots(*grid, squeeze=False, sharex=True, sharey=True)
    slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    title, row_name, column_name = KINDS[kind]
    top = 1 if heads else float(weights[layers[0] - 1].max())
    for number, line in zip(layers, panels, strict=True):
        for head, panel in enumerate(line):
            image = panel.imshow(weights[number - 1, head].numpy(), cmap="Blues", vmin=0, vmax=top)
            panel.set_xticks(range(len(columns)), columns, **slant)
            panel.set_yticks(range(len(rows)), rows)
            which = f"head {head + 1}" if heads else "average of its heads"
            panel.set_title(f"layer {number}, {which}", fontsize=10)
            panel.set(xlabel=column_name, ylabel=row_name)
            panel.label_outer()
    figure.colorbar(image, ax=panels, label="attention weight", shrink=0.8, aspect=30)
    figure.suptitle(title, fontweight="bold")
    return figure


def curves_figure(runs: list[Path], x: str = "step") -> Figure:
    figure = Figure((10, 6.5), dpi=100, layout="constrained")
    loss, perplexity, rate, bleu = panels = figure.subplots(2, 2, sharex=True).flatten()

    def draw(panel: Any, rows: list[dict[str, Any]], key: str, label: str, **style: Any) -> None:
        if rows := [row for row in rows if key in row]:
            xs = [row["seconds"] / 60 if x == "minutes" else row[x] for row in rows]
            panel.plot(xs, [row[key] for row in rows], label=label, **style)

    for index, (run, name) in enumerate(zip(runs, run_names(runs), strict=True)):
        rows, color = read_log(run), f"C{index}"
        for panel, key in (loss, "loss"), (perplexity, "perplexity"), (rate, "lr"):
            draw(panel, rows, key, name, color=color)
        checks = [row for row in rows if row["kind"] == "validation"]
        directions = dict.fromkeys(row["direction"] for row in checks)
        for direction, marker in zip(directions, "o^", strict=False):
            own = [row for row in checks if row["direction"] == direction]
            own = [row | {"perplexity": math.exp(min(row["validation_loss"], 50))} for row in own]
            style = dict(color=color, marker=marker, markersize=4, linestyle="--", linewidth=1)
            draw(perplexity, own, "perplexity", f"{name}, validation {direction}", **style)
            draw(bleu, own, "bleu", f"{name}, {direction}", **style)
    titles = "Training loss (smoothed labels)", "Perplexity", "Learning rate", "Validation BLEU"
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(title)
        panel.grid(alpha=0.3)
        panel.spines[["top", "right"]].set_visible(False)
        if not panel.lines:
            why = "needs sacrebleu in training" if panel is bleu else "no steps yet"
            panel.text(0.5, 0.5, why, ha="center", transform=panel.transAxes)
    if lines := list(perplexity.lines):  # that panel has a line of every kind
        names = [line.get_label() for line in lines]
        figure.legend(lines, names, loc="outside lower center", ncols=3, frameon=False)
    perplexity.set_yscale("log")
    perplexity.yaxis.set_major_formatter("{x:,.0f}")
    perplexity.yaxis.set_minor_formatter(LogFormatter())  # it labels these only in a narrow range
    for panel in rate, bleu:
        panel.set(xlabel=x, ylim=(0, 1.05 * panel.get_ylim()[1]))
    return figure


def positions_figure() -> Figure:
    figure = Figure((10, 6.5), dpi=100, layout="constrained")
    panels = figure.subplot_mosaic("aa;bc")
    waves = sinusoidal_positions(torch.arange(40), d_model=128)
    figure.colorbar(
        panels["a"].imshow(waves.numpy(), cmap="RdBu", aspect="auto"), ax=panels["a"], pad=0.01
    )
    panels["a"].set_title("Sinusoidal positions: fast clocks on the left, slow ones on the right")
    panels["a"].set(xlabel="place in the vector", ylabel="position in the sentence")
    source, target = "The red house [EOS] [PAD] [PAD]".split(), "[BOS] La casa roja .".split()
    ids = torch.tensor([[5, 6, 7, EOS, PAD, PAD]])
    for panel, name, mask, keys in (
        (panels["b"], "Padding", padding_mask(ids)[0].expand(len(target), -1), source),
        (panels["c"], "Causal", causal_mask(ids[:, : len(target)])[0], target),
    ):
        panel.pcolormesh(mask.numpy(), cmap="Blues", vmin=-0.1, vmax=1.4, edgecolors="white")
        panel.set_xticks(torch.arange(len(keys)) + 0.5, keys)
        panel.set_yticks(torch.arange(len(target)) + 0.5, target)
        panel.set(title=f"{name} mask: dark may attend", xlabel="key", ylabel="query")
        panel.invert_yaxis()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_subparsers(dest="command", required=True).add_parser
    attention = add("attention", help="where the model looks as it translates a sentence")
    attention.add_argument("sentence")
    attention.add_argument(
        "--model", help="a model.pt or run (default: the newest, or the starter)"
    )
    attention.add_argument("--to", metavar="LANGUAGE", help="for a model of both directions")
    attention.add_argument("--kind", choices=KINDS, default="cross", help="(default: cross)")
    attention.add_argument("--layer", type=int, help="from 1 (default: the best aligned)")
    attention.add_argument("--heads", action="store_true", help="a grid of all heads")
    curves = add("curves", help="loss, perplexity, learning rate and BLEU")
    curves.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    curves.add_argument("--x", choices=["step", "epochs", "minutes"], default="step")
    compare = add("compare", help="a table of how runs differ in settings, speed and scores")
    compare.add_argument("runs", type=Path, nargs="+", metavar="RUN")
    add("samples", help="the fixed sentences at each evaluation").add_argument("run", type=Path)
    positions = add("positions", help="the sinusoidal positions and the two masks")
    for name, command in ("attention", attention), ("curves", curves), ("positions", positions):
        command.add_argument(
            "--out", type=Path, default=f"{name}.png", help=f"(default: {name}.png)"
        )
    args = parser.parse_args()

    if args.command == "compare":
        return print_comparison(args.runs)
    if args.command == "samples":
        return print_samples(args.run)
    if args.command == "attention":
        translator = Translator.load(args.model or newest_model(), "cpu")
        seen = record(translator, args.sentence, args.to)
        if not seen.is_whole:
            print(f"Drawing only the first part, {seen.sentence!r}", file=sys.stderr)
        view = {"kind": args.kind, "layer": args.layer, "heads": args.heads}
        figure = attention_figure(translator.tokenizer, seen, **view)
    else:
        figure = (
            curves_figure(args.runs, args.x) if args.command == "curves" else positions_figure()
        )
    figure.savefig(args.out, format=args.out.suffix[1:] or "png", bbox_inches="tight")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    run_command(main)
