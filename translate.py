"""Translate text with a trained model.

    python translate.py "The house is big."
    python translate.py --model runs/en-es < english.txt > spanish.txt

From Python: Translator.load("runs/en-es").translate(["The house is big."])

A translation is three steps: text to token ids, a search for the likeliest ids in the other
language, and ids to text. Translator.translate_sentences() is those steps, a line each.
"""

import argparse
import sys

from transformer_translator import compat
from transformer_translator.commands import advise, complain, read_lines, run_command
from transformer_translator.model_file import newest_model
from transformer_translator.pasted_text import CUT_SHORT, CutShort
from transformer_translator.translator import BEAM, Translator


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
    advise(args.text)
    answered, other = 0, None
    for lines in [args.text] if args.text else read_lines(sys.stdin.buffer):
        if not other and (other := translator.likelier_direction(lines, args.to)):
            advice = f"this looks like {translator.reads(other)}; to translate it, use --to {other}"
            print(f"note: {advice}", file=sys.stderr)
        if args.raw:
            done = translator.translate_sentences(lines, to=args.to, beam=args.beam)
            for number, line in enumerate(done, answered + 1):
                if isinstance(line, CutShort):
                    complain(f"line {number}: {CUT_SHORT}")
        else:  # the model knows only tidy single sentences, and a line may be a paragraph
            done = translator.translate(lines, to=args.to, beam=args.beam, first_line=answered + 1)
        print("".join(f"{line}\n" for line in done), end="", flush=True)
        answered += len(lines)


def main() -> None:
    run_command(command)


compat.restore_names("translate", globals())  # for programs that import what has moved from here

if __name__ == "__main__":
    main()
