"""Translate standard input, a sentence a line, with a folder from export.py. It needs no torch.

python extras/run_export.py exported < english.txt > spanish.txt
"""

import argparse
import contextlib
import io
import os
import sys
from itertools import groupby
from pathlib import Path

sys.modules["torch"] = None  # type: ignore[assignment]  # ctranslate2 would import it if it could
try:
    from ctranslate2 import AsyncTranslationResult, Translator
    from tokenizers import Tokenizer
except ImportError as error:
    sys.exit(f'error: {error}; pip install ctranslate2 "tokenizers<1"')

# Its beam divides by length^α, and ours by ((5 + length) / 6)^α. This α comes closest to ours.
LENGTH_PENALTY = 0.7


def load(folder: str) -> tuple[Translator, Tokenizer]:
    if not all(Path(folder, name).is_file() for name in ("model.bin", "tokenizer.json")):
        how = "python extras/export.py --model RUN --out FOLDER"
        sys.exit(f"error: {folder} is not a folder from export.py; make one with: {how}")
    try:
        # A batch for each core. Cores that share one small int8 product can be many times slower.
        translator = Translator(folder, inter_threads=os.cpu_count() or 1, intra_threads=1)
        return translator, Tokenizer.from_file(f"{folder}/tokenizer.json")
    except Exception as error:  # for a damaged file, tokenizers raises nothing more exact
        sys.exit(f"error: cannot load {folder} ({error}); export it again")


def read_lines() -> list[str]:
    data = sys.stdin.buffer.read()
    try:
        return [line.lstrip("\ufeff") for line in io.StringIO(data.decode())]
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        sys.exit(f"error: line {number} is not UTF-8; save the text as UTF-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--beam", type=int, default=4, help="1 is greedy (default: 4)")
    args = parser.parse_args()
    if not 1 <= args.beam <= 100:
        sys.exit(f"error: the beam must be from 1 to 100, not {args.beam}")
    translator, tokenizer = load(args.folder)
    lines = read_lines()
    options = dict(beam_size=args.beam, length_penalty=LENGTH_PENALTY, max_batch_size=128)
    sources = {n: tokenizer.encode(line).tokens for n, line in enumerate(lines) if line.strip()}
    promised: dict[int, AsyncTranslationResult] = {}
    # Sentences of one length go together, since the limit on length holds for a whole batch.
    by_length = sorted(sources, key=lambda n: len(sources[n]))
    for length, group in groupby(by_length, key=lambda n: len(sources[n])):
        rows = list(group)
        options["max_decoding_length"] = 2 * length + 10
        batch = translator.translate_batch([sources[n] for n in rows], asynchronous=True, **options)
        promised |= dict(zip(rows, batch, strict=True))
    outputs = [""] * len(lines)
    for n, promise in promised.items():
        outputs[n] = " ".join(tokenizer.decoder.decode(promise.result().hypotheses[0]).split())
    # The reader may leave, as `| head` does. Closed here, the stream has nothing to flush at exit.
    with contextlib.suppress(BrokenPipeError), sys.stdout.buffer as out:
        out.writelines(f"{output}\n".encode() for output in outputs)


if __name__ == "__main__":
    main()
