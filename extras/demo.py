"""A page for trying a model and its tokenizer, served to this machine only.

python extras/demo.py
python extras/demo.py --model runs/en-es runs/en-fr
"""

import argparse
import html
import io
import json
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

try:
    import gradio as gr
    from PIL import Image
except ImportError:
    sys.exit('error: gradio is missing; pip install ".[demo]"')

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from extras.plot import attention_figure
from extras.recording import record
from transformer_translator.commands import run_command
from transformer_translator.model_file import newest_model
from transformer_translator.translator import BEAM, Translator
from transformer_translator.vocabulary import plain

MAX_TEXT = 2000  # characters; a page should answer in seconds
CSS = """
.chips { display: flex; flex-wrap: wrap; gap: 4px; margin: 4px 0 12px }
.chip { border: 1px solid #9ab; border-radius: 5px; padding: 1px 7px; text-align: center;
        font-family: monospace; font-size: 15px; overflow-wrap: anywhere; background: #58c2 }
.chip small { display: block; opacity: 0.7; font-size: 11px }
.chip.new { background: #fb38; border-color: #d80 }
"""
Merges = dict[tuple[str, str], int]  # each pair of pieces, and how early training joined it


def complaint(text: str) -> str:
    if len(text) > MAX_TEXT:
        return f"That is {len(text):,} characters, and this page takes {MAX_TEXT:,}."
    return "" if text.strip() else "Type some text first."


def merge_list(tokenizer: Tokenizer) -> Merges:
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return {(left, right): rank for rank, (left, right) in enumerate(merges)}


def merge_steps(tokenizer: Tokenizer, text: str) -> list[tuple[str, str, list[str]]]:
    """BPE in slow motion: the two pieces joined at each step, and all the pieces after it.

    Start from bytes. Of all neighbours within a word, join those that training joined first.
    """
    merges, spaced = merge_list(tokenizer), tokenizer.normalizer.normalize_str(text)
    words = [list(word) for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(spaced)]
    steps = [("", "", [piece for word in words for piece in word])]
    while known := [pair for word in words for pair in pairwise(word) if pair in merges]:
        left, right = min(known, key=merges.__getitem__)
        for word in words:
            for index in range(len(word)):
                if word[index : index + 2] == [left, right]:
                    word[index : index + 2] = [left + right]
        steps.append((left, right, [piece for word in words for piece in word]))
    return steps


def chips(title: str, pieces: Sequence[str], ids: Sequence[int], new: str = "") -> str:
    """The only place where a user's text becomes HTML, so the only one that must escape it."""
    boxes = "".join(
        f'<span class="chip{" new" * (piece == new)}">{html.escape(piece)}<small>{n}</small></span>'
        for piece, n in zip(pieces, ids, strict=True)
    )
    return f'<b>{html.escape(title)}</b><div class="chips">{boxes}</div>'


def three_ways(tokenizer: Tokenizer, text: str) -> str:
    if problem := complaint(text):
        return problem
    text = plain(text)
    words, subwords = text.split(), tokenizer.encode(text)
    numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
    views = [
        ("Characters", "Unicode's numbers", list(text.replace(" ", "␣")), list(map(ord, text))),
        ("Words", "numbered as they first appear", words, [numbers[word] for word in words]),
        ("Subwords", "the model's ids; Ġ is a space", subwords.tokens, subwords.ids),
    ]
    return "".join(chips(f"{name}: {len(ids)} ({how})", p, ids) for name, how, p, ids in views)


def walk(tokenizer: Tokenizer, text: str, step: int) -> tuple[str, int]:
    """The text after so many merges, and how many there are in all."""
    if complaint(text):
        return "", 0
    steps = merge_steps(tokenizer, plain(text))
    step = max(0, min(step, last := len(steps) - 1))
    left, right, pieces = steps[step]
    what = "one piece for each byte"
    if step:
        merges = merge_list(tokenizer)
        what = f"{left} + {right}, merge {merges[left, right] + 1:,} of the model's {len(merges):,}"
    ids = [tokenizer.token_to_id(piece) or 0 for piece in pieces]
    title = f"Step {step} of {last}: {what}. {len(pieces)} pieces."
    return chips(title, pieces, ids, new=left + right), last


def build(paths: list[Any]) -> gr.Blocks:
    pairs: dict[str, tuple[Translator, str]] = {}
    for path in paths:
        translator = Translator.load(path)
        for to in translator.targets:
            name = f"{translator.reads(to)} → {to}"
            pairs[f"{name} ({path})" if name in pairs else name] = translator, to

    def translate(text: str, pair: str, beam: int) -> tuple[str, str, Image.Image | None]:
        if problem := complaint(text):
            return "", problem, None
        translator, to = pairs[pair]
        (translation,) = translator.translate([text], to=to, beam=int(beam))
        try:
            seen, picture = record(translator, text, to, int(beam)), io.BytesIO()
        except ValueError:
            return translation, "There are no words here, so the text is copied.", None
        attention_figure(translator.tokenizer, seen).savefig(picture, bbox_inches="tight")
        note = "" if seen.is_whole else "The heatmap shows the first part of the text."
        return translation, note, Image.open(picture)

    def tokenize(text: str, pair: str) -> tuple[str, str, Any]:
        tokenizer = pairs[pair][0].tokenizer
        start, last = walk(tokenizer, text, 0)
        return three_ways(tokenizer, text), start, gr.Slider(value=0, maximum=max(last, 1))

    def merge(text: str, pair: str, step: int) -> str:
        return walk(pairs[pair][0].tokenizer, text, int(step or 0))[0]

    with gr.Blocks(title="Transformer translator", analytics_enabled=False) as page:
        gr.Markdown("# Transformer translator")
        with gr.Tab("Translate"), gr.Row():
            with gr.Column():
                text = gr.Textbox("The red house is big.", label="Text", lines=3)
                with gr.Row():
                    pair = gr.Dropdown(list(pairs), label="Language pair")
                    beam = gr.Slider(1, 10, BEAM, step=1, label="Beam width")
                button = gr.Button("Translate", variant="primary", elem_id="translate")
                translation = gr.Textbox(label="Translation", lines=3, interactive=False)
                note = gr.HTML(elem_id="note")
            look: Any = {"show_label": False, "height": 480, "buttons": ["fullscreen", "download"]}
            heatmap = gr.Image(format="png", elem_id="heatmap", **look)
        with gr.Tab("Tokenizer"):
            sample = gr.Textbox("The unhappiest señora sings.", label="Text to cut up")
            views = gr.HTML(elem_id="views")
            step = gr.Slider(0, 1, 0, step=1, label="Merges made")
            merged = gr.HTML(elem_id="merged")
        # record() hooks into the model, so only one translation may run at a time: the default.
        gr.on(
            [button.click, page.load], translate, [text, pair, beam], [translation, note, heatmap]
        )
        live: dict[str, Any] = {"trigger_mode": "always_last", "show_progress": "hidden"}
        changes = [sample.change, pair.change, page.load]
        gr.on(changes, tokenize, [sample, pair], [views, merged, step], **live)
        live["preprocess"] = False  # or an emptied number box would be an error
        step.change(merge, [sample, pair, step], merged, **live)
    return page


def launch(page: gr.Blocks, **options: Any) -> Any:
    fonts: Any = {"font": ["system-ui", "sans-serif"], "font_mono": ["monospace"]}  # no downloads
    return page.launch(
        server_name="127.0.0.1",
        share=False,
        run_history=False,
        footer_links=[],
        theme=gr.themes.Default(primary_hue="blue", **fonts),
        css=CSS,
        **options,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", help="(default: the newest run, or the starter)")
    parser.add_argument("--port", type=int, help="(default: the first free one from 7860)")
    args = parser.parse_args()
    launch(build(args.model or [newest_model()]), server_port=args.port)


if __name__ == "__main__":
    run_command(main)
