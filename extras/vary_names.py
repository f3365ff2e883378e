"""Copy aligned files, with made-up names in place of some of the commonest ones.

    python extras/vary_names.py tatoeba varied Tom Mary

Nearly everyone in Tatoeba is called Tom or Mary, so a model can get by without learning to copy a
name, and then mangles any other. A name that it has never seen can only be got right by copying.
Only the training files change.
"""

import argparse
import random
import re
import shutil
from pathlib import Path

SHARE = 0.4  # of the pairs that have one of the names on both sides


def invent(words: list[str], rng: random.Random) -> str:
    """The start of one word and the end of another; now and then with a surname."""
    name = rng.choice(words)[: rng.randint(1, 4)] + rng.choice(words)[-rng.randint(2, 4) :]
    return name.capitalize() + (" " + invent(words, rng) if rng.random() < 0.1 else "")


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
        sides = [(args.folder / name).read_bytes().decode("utf-8-sig") for name in files]
        sources, targets = (side.rstrip("\r\n").split("\n") for side in sides)
        if len(sources) != len(targets):
            raise ValueError(f"train.en has {len(sources)} lines, and train.es {len(targets)}")
        pairs = vary(sources, targets, args.names)
        if pairs == list(zip(sources, targets, strict=True)):
            raise ValueError("no pair was changed; the names must be on both sides, as spelt there")
        shutil.copytree(args.folder, args.out, ignore=shutil.ignore_patterns(*files))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    args.out.chmod(0o755)  # the original may be read-only
    for name, lines in zip(files, zip(*pairs, strict=True), strict=True):
        (args.out / name).write_bytes("\n".join([*lines, ""]).encode())


if __name__ == "__main__":
    main()
