"""Follow one sentence through a trained model, stage by stage.

    python extras/explain.py "The red house is big."

docs/walk-through.md tells the story around this output.
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from extras.recording import Recording, record, spell
from transformer import EOS, causal_mask, padding_mask, shift_right
from transformer_translator.commands import run_command
from transformer_translator.model_file import newest_model
from transformer_translator.translator import Translator


def table(*rows: list[Any]) -> None:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (str(cell).ljust(width) for cell, width in zip(row, widths, strict=True))
        print("    " + "  ".join(cells).rstrip())
    print()


def pieces(translator: Translator, ids: list[int]) -> list[str]:
    """Tokens as the vocabulary writes them: one printable character for each byte."""
    return [translator.tokenizer.id_to_token(token) or "" for token in ids]


def names(translator: Translator, ids: list[int]) -> list[str]:
    """The same with their accents, except where a token holds only part of a character."""
    texts = [re.sub("^ ", "Ġ", spell(translator.tokenizer, [token])) for token in ids]
    both = zip(texts, pieces(translator, ids), strict=True)
    return [text if text.isprintable() and "\ufffd" not in text else piece for text, piece in both]


def show_tokens(translator: Translator, seen: Recording) -> None:
    print(f"1. Tokens: {seen.sentence!r} in a vocabulary of {translator.model.config.vocab_size:,}")
    print("   Pieces are made of bytes. Ġ is the byte for a space, so it marks a word's start;")
    print("   a letter of two bytes shows as two signs, such as Ã± for ñ.\n")
    table(["piece", *pieces(translator, seen.source)], ["id", *seen.source])


def show_masks(translator: Translator, seen: Recording) -> None:
    print("2. Padding: in a batch, a shorter sentence is filled up, and a mask hides the filler\n")
    batch = translator.pad([seen.source, [*seen.source[: len(seen.source) // 2], EOS]])
    rows = []
    for ids, mask in zip(batch.tolist(), padding_mask(batch)[:, 0].int().tolist(), strict=True):
        rows += [["tokens", *names(translator, ids)], ["may be seen", *mask]]
    table(*rows)


def show_shapes(translator: Translator, seen: Recording) -> None:
    print("3. Shapes: [sentences, tokens, numbers for each token], and [heads, queries, keys]\n")
    model, source, target = (
        translator.model,
        *(translator.pad([x]) for x in (seen.source, seen.target)),
    )
    rows = [["source ids", list(source.shape), ""]]

    def note(name: str, x: Tensor, **kinds: str) -> Tensor:
        looks = [f"{k}-attention {list(seen.attention[v].shape[1:])}" for k, v in kinds.items()]
        rows.append([name, list(x.shape), ", ".join(looks)])
        return x

    embedded = "embedding" + " + positions" * (model.config.positions == "sinusoidal")
    x, source_mask = note(embedded, model.embedding(source)), padding_mask(source)
    for n, block in enumerate(model.encoder):
        x = block(x, mask=source_mask)
        note(f"encoder block {n + 1}", x, self="encoder")
    memory = note("memory", model.encoder_norm(x))
    prefix = note("decoder input ids", shift_right(target))
    x = note(embedded, model.embedding(prefix))
    for n, block in enumerate(model.decoder):
        x = block(x, memory, target_mask=causal_mask(prefix), source_mask=source_mask)
        note(f"decoder block {n + 1}", x, self="decoder", cross="cross")
    note("scores for the next token", model.embedding.logits(model.decoder_norm(x)))
    table(*rows)


def show_decoding(translator: Translator, seen: Recording) -> None:
    layer = seen.alignment_layer()
    print("4. Decoding: take the likeliest token, feed it back in, and go on until [EOS]\n")
    rows = [["token", "probability", "runners-up", f"looks most at (block {layer + 1})"]]
    weights, source = seen.attention["cross"][layer].mean(dim=0), names(translator, seen.source)
    for token, chances, looks in zip(seen.target, seen.probabilities, weights, strict=True):
        rivals = [rival for rival in chances.topk(3).indices.tolist() if rival != token][:2]
        chosen, *others = names(translator, [token, *rivals])
        runners_up = [f"{a} {chances[b]:.1%}" for a, b in zip(others, rivals, strict=True)]
        looked_at = f"{source[looks.argmax()]} {looks.max():.0%}"
        rows.append([chosen, f"{chances[token]:.1%}", ", ".join(runners_up), looked_at])
    table(*rows)
    print(f"Translation: {translator.tokenizer.decode(seen.target)!r}\n")


def show_teacher_forcing(translator: Translator, seen: Recording) -> None:
    print("5. Teacher forcing: were this a training pair, the decoder would get it one step late,")
    print("   and each row would see only the inputs marked 1 (the causal mask)\n")
    prefix = shift_right(torch.tensor([seen.target]))
    inputs, wanted = names(translator, prefix[0].tolist()), names(translator, seen.target)
    rows = zip(inputs, causal_mask(prefix)[0].int().tolist(), wanted, strict=True)
    table(["input", *inputs, "should predict"], *([a, *mask, b] for a, mask, b in rows))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sentence")
    parser.add_argument("--model", help="a model.pt or run (default: the newest, or the starter)")
    parser.add_argument("--to", metavar="LANGUAGE", help="for a model of both directions")
    args = parser.parse_args()
    translator = Translator.load(args.model or newest_model(), "cpu")
    seen = record(translator, args.sentence, args.to, beam=1)
    for show in show_tokens, show_masks, show_shapes, show_decoding, show_teacher_forcing:
        show(translator, seen)
    if not seen.is_whole:
        print("That was the first part of the text; translate.py does the same for each part.")


if __name__ == "__main__":
    run_command(main)
