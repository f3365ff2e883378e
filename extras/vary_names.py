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


def read_aligned(stem: Path) -> list[tuple[str, str]]:
    """The pairs of STEM.en and STEM.es."""
    sides = (stem.with_suffix(end).read_bytes().decode("utf-8-sig") for end in (".en", ".es"))
    english, spanish = (re.split(r"\r?\n", side.rstrip("\r\n")) for side in sides)
    if len(english) != len(spanish):
        name = stem.name
        raise ValueError(f"{name}.en has {len(english)} lines, and {name}.es {len(spanish)}")
    return list(zip(english, spanish, strict=True))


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
        before = read_aligned(args.folder / "train")
        pairs = vary([en for en, _ in before], [es for _, es in before], args.names)
        if pairs == before:
            raise ValueError("no pair was changed; the names must be on both sides, as spelt there")
        shutil.copytree(args.folder, args.out, ignore=shutil.ignore_patterns(*files))
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    args.out.chmod(0o755)  # the original may be read-only
    for name, lines in zip(files, zip(*pairs, strict=True), strict=True):
        (args.out / name).write_bytes("\n".join([*lines, ""]).encode())


if __name__ == "__main__":
    main()
