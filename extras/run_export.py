"""Translate standard input, a sentence a line, with a folder from export.py. It needs no torch.

python extras/run_export.py exported < english.txt > spanish.txt
"""

import argparse
import os
import sys
from itertools import groupby

sys.modules["torch"] = None  # type: ignore[assignment]  # ctranslate2 would import it if it could
from ctranslate2 import AsyncTranslationResult, Translator
from tokenizers import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--beam", type=int, default=4, help="1 is greedy (default: 4)")
    args = parser.parse_args()
    # A batch for each core. Sharing one small int8 product among cores can be many times slower.
    translator = Translator(args.folder, inter_threads=os.cpu_count() or 1, intra_threads=1)
    tokenizer = Tokenizer.from_file(f"{args.folder}/tokenizer.json")
    lines = [line.decode("utf-8-sig") for line in sys.stdin.buffer]
    sources = {n: tokenizer.encode(line).tokens for n, line in enumerate(lines) if line.strip()}
    promised: dict[int, AsyncTranslationResult] = {}
    # Sentences of one length go together, since the limit on length holds for a whole batch.
    by_length = sorted(sources, key=lambda n: len(sources[n]))
    for length, group in groupby(by_length, key=lambda n: len(sources[n])):
        rows = list(group)
        options = dict(beam_size=args.beam, max_decoding_length=2 * length + 10, max_batch_size=128)
        batch = translator.translate_batch([sources[n] for n in rows], asynchronous=True, **options)
        promised |= dict(zip(rows, batch, strict=True))
    outputs = [""] * len(lines)
    for n, promise in promised.items():
        outputs[n] = " ".join(tokenizer.decoder.decode(promise.result().hypotheses[0]).split())
    sys.stdout.buffer.writelines(f"{output}\n".encode() for output in outputs)


if __name__ == "__main__":
    main()
