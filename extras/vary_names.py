"""Copy aligned files, with made-up names in place of some of the commonest ones in training.

    python extras/vary_names.py tatoeba varied Tom Mary

It is one step of starter_corpus.py, for chosen names alone: it teaches a model to copy a name.
"""

import argparse
import random
import re
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from extras.starter_corpus import invent, read_aligned, write_aligned

SHARE = 0.4  # of the pairs that have one of the names on both sides


def vary(sources: list[str], targets: list[str], names: list[str]) -> list[tuple[str, str]]:
    rng = random.Random(0)
    words = sorted(set(re.findall(r"[^\W\d_]{4,}", " ".join(sources + targets))))
    patterns = [re.compile(rf"\b{re.escape(name)}\b") for name in names]
    pairs = []
    for source, target in zip(sources, targets, strict=True):
        for pattern in patterns:
            if pattern.search(source) and pattern.search(target) and rng.random() < SHARE:
                name = invent(words, rng)
                source, target = pattern.sub(name, source), pattern.sub(name, target)
        pairs.append((source, target))
    return pairs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="holds train.en and train.es")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("names", nargs="+", help="the names to replace")
    args = parser.parse_args()
    files = "train.en", "train.es"
    try:
        before = read_aligned(args.folder / "train")
        pairs = vary([en for en, _ in before], [es for _, es in before], args.names)
        if pairs == before:
            raise ValueError("no pair was changed; the names must be on both sides, as spelt there")
        shutil.copytree(args.folder, args.out, ignore=shutil.ignore_patterns(*files))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    args.out.chmod(0o755)  # the original may be read-only
    write_aligned(args.out / "train", pairs)


if __name__ == "__main__":
    main()
