"""Turn parallel text into a corpus folder, for files that `train.py --data FILE` cannot read alone.

    python extras/prepare.py pairs.csv --columns 2 3 --encoding cp1252 --out corpus

The input is a table (TSV, CSV, JSON Lines), or a folder of tables or of aligned files such as
train.en and train.es. docs/your-text.md has the details.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from transformer_translator import compat
from transformer_translator.commands import run_command
from transformer_translator.own_corpus import find_splits, write_corpus
from transformer_translator.tables import SEPARATORS, Reading


def command() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("input", type=Path, help="a table, or a folder of tables or aligned files")
    add("--out", type=Path, required=True, help="the folder to make")
    add("--source", default="en", help="the first language's code (default: en)")
    add("--target", default="es", help="the second language's code (default: es)")
    add("--columns", nargs=2, metavar=("SOURCE", "TARGET"), help="headings, or numbers from 1")
    add("--separator", choices=SEPARATORS, help="needed only where the file leaves a doubt")
    add("--encoding", default="utf-8", help="never guessed (default: utf-8)")
    add("--skip-ragged", action="store_true", help="skip rows with too few or too many cells")
    args = parser.parse_args()
    languages = args.source, args.target
    try:
        "".encode(args.encoding)
    except (LookupError, UnicodeError):
        parser.error(f"there is no encoding {args.encoding}; try cp1252, latin-1 or utf-16")
    reading = Reading(**{name: value for name, value in vars(args).items() if name != "out"})
    write_corpus(find_splits(reading), languages, args.out)
    flags = f"--source {args.source} --target {args.target}"
    print(f'Next: python train.py --data "{args.out}" {flags} --out "runs/{args.out.name}"')


def main() -> None:
    run_command(command)


compat.restore_names("prepare", globals())  # for programs that import what has moved from here

if __name__ == "__main__":
    main()
