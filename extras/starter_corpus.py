"""Mix a corpus for a starter model, from Tatoeba and a folder of other open text.

    python extras/starter_corpus.py TATOEBA OPEN corpus

Each round is a new draw from the sources, in which some names, numbers and rare words are swapped
for others on both sides. What a model has never seen it can only get right by copying, so this
teaches it to copy, also the numbers and quotation marks that translate.py uses as stand-ins.
Common words now and then change their case, or it would copy whatever begins with a capital.
"""

import argparse
import gzip
import random
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from extras.vary_names import invent, read_aligned
from transformer_translator.commands import run_command
from transformer_translator.pasted_text import conform

Pair = tuple[str, str]
# Passes in a round, if not 1: more of what people type, and less of what is narrow or dated.
SHARES = dict(sayings=12, phrases=8, tatoeba=2.5, europarl=0.5, books=0.3, python_docs=0.2)
WORD = re.compile(r"\d+|[^\W\d_]+")


def read_table(path: Path) -> list[Pair]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    text = re.sub(r"(?<![^\t\n])\([A-Z]{2}\) ", "", data.decode())  # Europarl's "(FR) "
    return [(en, es) for en, es in (line.split("\t") for line in text.rstrip("\n").split("\n"))]


class Swapper:
    def __init__(self, pairs: list[Pair], entries: list[Pair], rng: random.Random) -> None:
        text = " ".join(map(" ".join, pairs))
        self.counts, cased = Counter(WORD.findall(text.lower())), Counter(WORD.findall(text))
        self.common = {word for word, count in self.counts.items() if 2 * cased[word] > count}
        self.words = [word for word in self.counts if len(word) > 3 and word.isalpha()]
        self.meanings, self.rng = dict(reversed(entries)), rng  # a word's first entry wins

    def vary(self, pair: Pair) -> Pair:
        """Perhaps change words that stand once on each side, as they are or as translated."""
        english, spanish = (Counter(WORD.findall(side)) for side in pair)
        changes: tuple[dict[str, str], dict[str, str]] = {}, {}
        firsts = [next(iter(words), "") for words in (english, spanish)]
        if self.rng.random() < 0.15 and self.common.issuperset(map(str.lower, firsts)):
            for side, first in zip(changes, firsts, strict=True):  # as typed in a hurry
                side[first] = first.lower()
            return replace_words(pair[0], changes[0]), replace_words(pair[1], changes[1])
        for word, count in english.items():
            partner = word if word in spanish else self.meanings.get(word, "")
            if count == spanish[partner] == 1 and (len(word) > 2 or word.isdigit()):
                changes[0][word], changes[1][partner] = self.swap(word, partner)
        return replace_words(pair[0], changes[0]), replace_words(pair[1], changes[1])

    def swap(self, word: str, partner: str) -> Pair:
        rng, luck = self.rng, self.rng.random()
        is_name = word == partner and word.istitle()
        if word.isdigit():  # but a 1 decides the grammar
            if luck > 0.3 or word == "1" or word.startswith("0"):
                return word, partner
            new = str(rng.randrange(max(2, 10 ** (len(word) - 1)), 10 ** len(word)))
        elif luck < 0.01:
            return f'"{word}"', f'"{partner}"'
        elif word != partner and len(word) > 3 and luck < 0.04:  # a capital does not make a name
            return word.capitalize(), partner.capitalize()
        elif is_name and luck < 0.07:
            new = str(rng.randrange(22, 100))
        elif is_name and luck < 0.3:
            new = invent(self.words, rng)
        elif word == partner and 0 < self.counts[word] < 30 and luck < 0.3:
            new = invent(self.words, rng).lower()
        else:
            return word, partner
        return new, new


def replace_words(text: str, changes: dict[str, str]) -> str:
    return WORD.sub(lambda word: changes.get(word[0], word[0]), text)


def as_sentences(entries: list[Pair], seen: Counter[str]) -> list[Pair]:
    """Dictionary entries, written as sentences: "flight" as "Flight."

    Only a word's first sense is kept, and only if its words occur in some sentence too.
    """

    def sentences(*pair: str) -> Pair:
        en, es = (conform(text, spellings={}, capital=True, stop=".") for text in pair)
        return en, f"¿{es[:-1]}?" if en[-1] + es[-1] == "?." else es

    return [
        sentences(en, es)
        for en, es in dict(reversed(entries)).items()
        if all(seen[word] for word in WORD.findall(en.lower()))
    ]


def mix(tatoeba: Path, others: Path, rounds: int, seed: int) -> dict[str, list[Pair]]:
    rng = random.Random(seed)
    sources = {"tatoeba": read_aligned(tatoeba / "train")}
    for path in sorted(others.glob("train/*.tsv.gz")):
        sources[path.name.removesuffix(".tsv.gz")] = read_table(path)
    phrases = sources.get("lex_gatitos", [])  # the commonest words, and greetings
    entries = [pair for name in [*sources] if name[:4] == "lex_" for pair in sources.pop(name)]
    swapper = Swapper([pair for pairs in sources.values() for pair in pairs], entries, rng)
    sources["dictionary"] = as_sentences(entries, swapper.counts)
    sources["phrases"] = as_sentences(phrases, swapper.counts)
    # "Good morning" cannot be worked out from its words, so it has to be seen often.
    sources["sayings"] = [pair for pair in sources["tatoeba"] if len(pair[0].split()) <= 3]

    validation = read_aligned(tatoeba / "validation"), read_table(others / "validation.tsv")
    tests = read_aligned(tatoeba / "test"), read_table(others / "test.tsv")
    held_out = {side.lower() for pairs in validation + tests for pair in pairs for side in pair}
    train = [
        swapper.vary(pair)
        for name, pairs in sources.items()
        for pair in pairs
        if held_out.isdisjoint(map(str.lower, pair))
        for _ in range(int(rounds * SHARES.get(name, 1) + rng.random()))  # 0.6: once, or not at all
    ]
    rng.shuffle(train)
    return {"train": train, "validation": [pair for pairs in validation for pair in pairs[::4]]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tatoeba", type=Path, help="holds train.en, train.es, validation.*, test.*")
    parser.add_argument("open", type=Path, help="holds train/*.tsv.gz, validation.tsv, test.tsv")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--rounds", type=int, default=1, help="draws from the sources")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    splits = mix(args.tatoeba, args.open, args.rounds, args.seed)
    args.out.mkdir(parents=True)
    for split, pairs in splits.items():
        for language, lines in zip(("en", "es"), zip(*pairs, strict=True), strict=True):
            (args.out / f"{split}.{language}").write_bytes("\n".join([*lines, ""]).encode())
        print(f"{split}: {len(pairs):,} pairs")


if __name__ == "__main__":
    run_command(main)
