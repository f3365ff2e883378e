"""Mix the starter's corpus, from Tatoeba, a folder of other open text, and starter/everyday.tsv.

    python extras/starter_corpus.py TATOEBA OPEN corpus

Each round is a new draw from the sources, varied so as to teach what translate.py will show:

- Names, numbers and rare words are swapped for others on both sides. What a model has never seen
  it can only get right by copying. Some become stand-ins: two digits, or quotation marks.
- Common words change their case, or the model would copy whatever begins with a capital.
- One side is typed in a hurry, and then repaired only as far as translate.py could repair it.
"""

import argparse
import gzip
import random
import re
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from transformer_translator.commands import UserError, run_command
from transformer_translator.habits import Habits, bare, conform, writing_habits
from transformer_translator.model_file import EVERYDAY
from transformer_translator.words import take_apart

Pair = tuple[str, str]
# Passes in a round, if not 1: more of what people type, and less of what is narrow or dated.
SHARES = dict(everyday=4, phrases=3, sayings=2, tatoeba=1.5, tatoeba_more=1.5, xstorycloze=1.5)
SHARES |= dict(globalvoices=1.5, dictionary=0.7, europarl=0.6, books=0.3)
SHARES |= dict(python_docs=0)  # kept out, to measure fine-tuning on
WORD = re.compile(r"\d+|[^\W\d_]+")


def read_aligned(stem: Path) -> list[Pair]:
    """The pairs of STEM.en and STEM.es."""
    sides = (stem.with_suffix(end).read_bytes().decode("utf-8-sig") for end in (".en", ".es"))
    english, spanish = (re.split(r"\r?\n", side.rstrip("\r\n")) for side in sides)
    if len(english) != len(spanish):
        name = stem.name
        raise UserError(f"{name}.en has {len(english)} lines, and {name}.es {len(spanish)}")
    return list(zip(english, spanish, strict=True))


def write_aligned(stem: Path, pairs: list[Pair]) -> None:
    for end, lines in zip((".en", ".es"), zip(*pairs, strict=True), strict=True):
        stem.with_suffix(end).write_bytes("\n".join([*lines, ""]).encode())


def read_table(path: Path, headings: int = 0) -> list[Pair]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    text = re.sub(r"(?<![^\t\n])\([A-Z]{2}\) ", "", data.decode())  # Europarl's "(FR) "
    lines = re.split(r"\r?\n", text.rstrip("\r\n"))[headings:]
    return [(en, es) for en, es in (line.split("\t") for line in lines)]


def invent(words: list[str], rng: random.Random) -> str:
    """A name, from the start of one word and the end of another; now and then with a surname."""
    name = rng.choice(words)[: rng.randint(1, 4)] + rng.choice(words)[-rng.randint(2, 4) :]
    return name.capitalize() + (" " + invent(words, rng) if rng.random() < 0.1 else "")


class Swapper:
    def __init__(self, pairs: list[Pair], entries: list[Pair], rng: random.Random) -> None:
        text = " ".join(map(" ".join, pairs))
        self.counts, cased = Counter(WORD.findall(text.lower())), Counter(WORD.findall(text))
        self.common = {word for word, count in self.counts.items() if 2 * cased[word] > count}
        self.words = [word for word in self.counts if len(word) > 3 and word.isalpha()]
        self.meanings, self.rng = dict(reversed(entries)), rng  # a word's first entry wins
        self.habits = [writing_habits([pair[side] for pair in pairs]) for side in (0, 1)]

    def vary(self, pair: Pair) -> Pair:
        pair, luck = self.swap_words(self.with_stand_ins(pair)), self.rng.random()
        if luck > 0.14 or len(pair[0]) > 70 or not all(re.search("[a-z]", side) for side in pair):
            return pair
        # Each pair is learnt both ways, so this is a target too; but too rare to be the likeliest.
        sides, side = list(pair), int(luck < 0.08)
        typed = re.sub(r"[¿¡]|,(?= )|[.!]+$", "", bare(pair[side]))
        typed = typed.rstrip("?") if self.rng.random() < 0.7 else typed
        sides[side] = conform(typed, **self.habits[side])
        return sides[0], sides[1]

    def with_stand_ins(self, pair: Pair) -> Pair:
        """Two digits in place of an address or a placeholder, or where an emoji might stand."""
        english, spanish = pair
        if re.search(r"[`{@%/_=]|--|\.[a-z]{3}", english):
            for kind, thing in take_apart(english, {"LATIN"}):
                is_once = english.count(thing) == spanish.count(thing) == 1
                if kind == "fixed" and is_once and re.search("[a-z]", thing):
                    number = self.stand_in()
                    english, spanish = (side.replace(thing, number) for side in (english, spanish))
        elif self.rng.random() < 0.02 and english.count(", ") == spanish.count(", ") == 1:
            emoji = f" {self.stand_in()}{self.rng.choice([', ', ' '])}"
            english, spanish = (side.replace(", ", emoji) for side in pair)
        return english, spanish

    def stand_in(self) -> str:
        return str(self.rng.randrange(22, 100))

    def swap_words(self, pair: Pair) -> Pair:
        """Perhaps change words that stand once on each side, as they are or as translated."""
        english, spanish = (Counter(WORD.findall(side)) for side in pair)
        changes: tuple[dict[str, str], dict[str, str]] = {}, {}
        firsts = [next(iter(words), "") for words in (english, spanish)]
        if self.rng.random() < 0.1 and self.common.issuperset(map(str.lower, firsts)):
            for side, first in zip(changes, firsts, strict=True):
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
            space = rng.choice(["", " "])  # translate.py tries both
            return f'"{space}{word}"', f'"{space}{partner}"'
        elif len(word) > 3 and luck < 0.015 or (is_name and luck < 0.07):
            new = self.stand_in()
        elif word != partner and len(word) > 3 and luck < 0.04:  # a capital does not make a name
            return word.capitalize(), partner.capitalize()
        elif is_name and luck < 0.3:
            new = invent(self.words, rng)
        elif word == partner and 0 < self.counts[word] < 30 and luck < 0.3:
            new = invent(self.words, rng).lower()
        else:
            return word, partner
        return new, new


def replace_words(text: str, changes: dict[str, str]) -> str:
    return WORD.sub(lambda word: changes.get(word[0], word[0]), text)


def as_sentences(entries: list[Pair], seen: Counter[str], english: Habits) -> list[Pair]:
    """Dictionary entries, written as sentences: "flight" as "Flight."

    Only a word's first sense is kept, and only if its words occur in some sentence too.
    """

    def sentences(en: str, es: str) -> Pair:
        openings = english["openings"] if en.count(" ") > 1 else {}  # "can" alone asks nothing
        en = conform(en, spellings={}, capital=True, stop=".", openings=openings)
        es = conform(es, spellings={}, capital=True, stop=".")
        return en, f"¿{es[:-1]}?" if en[-1] + es[-1] == "?." else es

    return [
        sentences(en, es)
        for en, es in dict(reversed(entries)).items()
        if all(seen[word] for word in WORD.findall(en.lower()))
    ]


def mix(tatoeba: Path, others: Path, rounds: int, seed: int) -> dict[str, list[Pair]]:
    rng = random.Random(seed)
    sources = {"tatoeba": read_aligned(tatoeba / "train"), "everyday": read_table(EVERYDAY, 2)}
    for path in sorted(others.glob("train/*.tsv.gz")):
        if SHARES.get(name := path.name.removesuffix(".tsv.gz"), 1):
            sources[name] = read_table(path)
    phrases = sources.get("lex_gatitos", [])  # the commonest words, and greetings
    entries = [pair for name in [*sources] if name[:4] == "lex_" for pair in sources.pop(name)]
    swapper = Swapper([pair for pairs in sources.values() for pair in pairs], entries, rng)
    sources["dictionary"] = as_sentences(entries, swapper.counts, swapper.habits[0])
    sources["phrases"] = as_sentences(phrases, swapper.counts, swapper.habits[0])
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
        write_aligned(args.out / split, pairs)
        print(f"{split}: {len(pairs):,} pairs")


if __name__ == "__main__":
    run_command(main)
