"""A page for trying a model and its tokenizer, served to this machine only.

python extras/demo.py
python extras/demo.py --model runs/en-es runs/en-fr
"""

import argparse
import base64
import html
import io
import sys
from pathlib import Path
from typing import Any

try:
    import gradio as gr
except ImportError:
    sys.exit('error: gradio is missing; pip install ".[demo]"')

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from extras.plot import attention_figure
from extras.recording import record
from extras.token_views import (  # noqa: F401  (programs import the unused ones from here)
    MAX_TEXT,
    Merges,
    chips,
    complaint,
    merge_list,
    merge_steps,
    three_ways,
    walk,
)
from transformer_translator.commands import UserError, run_command
from transformer_translator.model_file import STARTER, model_path, newest_model
from transformer_translator.translator import BEAM, Translator

CSS = """
.chips { display: flex; flex-wrap: wrap; gap: 4px; margin: 4px 0 12px }
.chip { border: 1px solid #9ab; border-radius: 5px; padding: 1px 7px; text-align: center;
        font-family: monospace; font-size: 15px; overflow-wrap: anywhere; background: #58c2 }
.chip small { display: block; opacity: 0.7; font-size: 11px }
#heatmap div { overflow: auto }
#note p { border-left: 4px solid #d80; background: #fb32; padding: 4px 8px; margin: 2px 0 }
.old #translation textarea, .old #heatmap, .old #note { opacity: 0.3 }
.old #translation [data-testid=block-info]::after { content: " (of the text before your edit)" }
.chip.new { background: #fb38; border-color: #d80 }
"""
CTRL_ENTER = """<script>addEventListener("keydown", event => {
  if (event.key == "Enter" && (event.ctrlKey || event.metaKey) && event.target.closest("#text"))
    document.getElementById("translate").click()
})</script>"""
# The result is old while the text differs from the one that was translated.
MARK_OLD = "(text, done) => { document.body.classList.toggle('old', text != done) }"
LEGEND = """<p>Each row is a token of the translation, and is darkest where the model looked as it
wrote it. [TO TARGET] or [TO SOURCE] tells the model which language to write, [EOS] ends a sentence,
and a leading - marks a piece that continues a word.</p>"""


def paragraphs(lines: list[str]) -> str:
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines)


def describe(name: str, translator: Translator) -> str:
    weights = sum(parameter.numel() for parameter in translator.model.parameters())
    about = f"{name}: {weights / 1e6:.1f}M parameters. The page takes {MAX_TEXT:,} characters."
    limits = (
        f"It reads a sentence at a time, in parts if over {translator.max_length} tokens. "
        "A model this small can drop or invent words with no sign, so check what matters."
    )
    return paragraphs([f"{about} {limits}"])


def picture(figure: Any) -> str:
    """It shrinks to fit only as far as its labels can be read; beyond that, it scrolls."""
    figure.savefig(png := io.BytesIO(), bbox_inches="tight")
    least, data = 0.7 * figure.bbox.width, base64.b64encode(png.getvalue()).decode()
    style = f"max-width: max(100%, {least:.0f}px)"
    return f'<div><img alt="attention" style="{style}" src="data:image/png;base64,{data}"></div>'


def build(paths: list[Any]) -> gr.Blocks:
    pairs: dict[str, tuple[Translator, str]] = {}
    for path in paths:
        translator = Translator.load(path)
        model = "starter" if model_path(path) == STARTER else str(path).removesuffix("/model.pt")
        for to in translator.targets:
            pairs[f"{translator.reads(to)} → {to}, {model}"] = translator, to

    def translate(text: str, pair: str, beam: int) -> tuple[str, str, str, str, str]:
        """The translation, its notes, its heatmap, what the model is, and the text."""
        translator, to = pairs[pair]
        about, notes = describe(pair, translator), list[str]()
        if problem := complaint(text):
            return "", paragraphs([problem]), "", about, text
        if other := translator.likelier_direction([text], to):
            language = translator.reads(other)
            notes.append(
                f"This looks like {language}; to translate it, choose {language} → {other}."
            )
        lines = translator.translate(text.split("\n"), to=to, beam=beam, warn=notes.append)
        try:
            seen = record(translator, text, to, beam)
        except UserError:
            heatmap, notes = "", notes or ["There are no words here, so the text is copied."]
        else:
            heatmap = picture(attention_figure(translator.tokenizer, seen)) + LEGEND
            notes += [] if seen.is_whole else ["The heatmap shows the first part of the text."]
        return "\n".join(lines), paragraphs(notes), heatmap, about, text

    def tokenize(text: str, pair: str) -> tuple[str, str, Any]:
        tokenizer = pairs[pair][0].tokenizer
        start, last = walk(tokenizer, text, 0)
        return three_ways(tokenizer, text), start, gr.Slider(value=0, maximum=max(last, 1))

    def merge(text: str, pair: str, step: int) -> str:
        return walk(pairs[pair][0].tokenizer, text, int(step or 0))[0]

    with gr.Blocks(
        title="Transformer translator", analytics_enabled=False, fill_width=True
    ) as page:
        gr.Markdown("# Transformer translator")
        about = gr.HTML(elem_id="about")
        with gr.Tab("Translate"), gr.Row():
            with gr.Column():
                box: dict[str, Any] = {"lines": 3, "max_lines": 5}  # so that all stays in view
                text = gr.Textbox("The red house is big.", label="Text", elem_id="text", **box)
                translated = gr.Textbox(visible="hidden")
                with gr.Row():
                    pair = gr.Dropdown(list(pairs), label="Languages and model", scale=3)
                    beam = gr.Dropdown(
                        list(range(1, 11)), value=BEAM, label="Beam width", min_width=100
                    )
                button = gr.Button("Translate (Ctrl+Enter)", variant="primary", elem_id="translate")
                note = gr.HTML(elem_id="note", padding=False)
                translation = gr.Textbox(
                    label="Translation", interactive=False, elem_id="translation", **box
                )
            with gr.Column():
                heatmap = gr.HTML(elem_id="heatmap")
        with gr.Tab("Tokenizer"):
            sample = gr.Textbox("The unhappiest señora sings.", label="Text to cut up")
            views = gr.HTML(elem_id="views")
            step = gr.Slider(0, 1, 0, step=1, label="Merges made")
            merged = gr.HTML(elem_id="merged")
        # record() hooks into the model, so only one translation may run at a time: the default.
        asks = [button.click, pair.change, beam.change, page.load]
        results = [translation, note, heatmap, about, translated]
        gr.on(asks, translate, [text, pair, beam], results, trigger_mode="always_last")
        gr.on([text.change, translated.change], None, [text, translated], js=MARK_OLD)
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
        head=CTRL_ENTER,
        **options,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", nargs="+", help="(default: the newest run, or the starter)")
    parser.add_argument("--port", type=int, help="(default: the first free one from 7860)")
    args = parser.parse_args()
    page = build(args.model or [newest_model()])
    try:
        launch(page, server_port=args.port)
    except (OSError, OverflowError) as error:
        port = f"port {args.port} is" if args.port else "the usual ports are"
        raise UserError(f"{port} in use or not allowed; choose another with --port") from error


if __name__ == "__main__":
    run_command(main)
