"""Translate text with a trained model.

    python translate.py "The house is big."
    python translate.py --model runs/en-es < english.txt > spanish.txt

From Python: Translator.load("runs/en-es").translate(["The house is big."])
"""

import argparse
import sys
from functools import partial

from transformer_translator import compat
from transformer_translator.commands import advise, run_command
from transformer_translator.model_file import newest_model
from transformer_translator.pasted_text import read_lines
from transformer_translator.translator import BEAM, Translator


def translate_sentences(
    sentences: list[str], *, translator: Translator, to: str | None, beam: int
) -> list[str]:
    # 1. Text to ids: "The house" -> [388, 1042, EOS]
    sources = [translator.encode(sentence, to) for sentence in sentences]
    # 2. Search for the likeliest ids in the other language: beam_search() of transformer.py
    targets = translator.search_in_batches(sources, beam)
    # 3. Ids to text
    return [translator.decode(ids) for ids in targets]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="*", help="what to translate (default: standard input)")
    parser.add_argument("--model", help="a model.pt, a run, or starter (default: the newest run)")
    parser.add_argument("--to", metavar="LANGUAGE", help="what a two-way model writes, such as en")
    parser.add_argument("--beam", type=int, default=BEAM, help=f"1 is greedy (default: {BEAM})")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "mps", "cuda"])
    parser.add_argument("--half", action="store_true", help="16 bits if native: fast, less exact")
    parser.add_argument("--raw", action="store_true", help="each line is one sentence, as it is")
    return parser.parse_intermixed_args()


def command() -> None:
    args = parse_arguments()
    translator = Translator.load(args.model or newest_model(), args.device, half=args.half)
    translator.translate([], to=args.to, beam=args.beam)  # a wrong flag should not wait for input
    translate = partial(translate_sentences, translator=translator, to=args.to, beam=args.beam)
    advise(args.text)
    answered = 0
    for lines in [args.text] if args.text else read_lines(sys.stdin.buffer):
        if args.raw:
            done = translate(lines)
        else:  # the model knows only tidy single sentences, and a line may be a paragraph
            done = translator.by_sentence(lines, args.to, translate, first_line=answered + 1)
        print("".join(f"{line}\n" for line in done), end="", flush=True)
        answered += len(lines)


def main() -> None:
    run_command(command)


compat.restore_names("translate", globals())  # for programs that import what has moved from here

if __name__ == "__main__":
    main()
