"""Generate the toy corpus of `train.py --preset smoke`: python extras/toy_corpus.py FOLDER

A small grammar that a word-for-word look-up cannot translate: in Spanish the adjective follows its
noun, and articles, adjectives and verbs agree with it. No sentence is in two splits.
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from transformer_translator.commands import run_command
from transformer_translator.own_corpus import write_corpus
from transformer_translator.text_files import Pair


def glossary(text: str) -> list[list[str]]:
    return [entry.split(":") for entry in text.split()]


# Spanish words are given without the -o or -a that marks their gender.
ANIMATE = glossary("dog:perr:o cat:gat:o boy:niñ:o girl:niñ:a cow:vac:a horse:caball:o bee:abej:a")
THINGS = glossary("house:cas:a book:libr:o table:mes:a chair:sill:a door:puert:a hat:sombrer:o")
ADJECTIVES = glossary("red:roj white:blanc black:negr small:pequeñ old:viej new:nuev clean:limpi")
VERBS = glossary("see:ve want:quiere need:necesita find:encuentra buy:compra paint:pinta")


def noun_phrase(rng: random.Random, nouns: list[list[str]]) -> tuple[str, str, str]:
    """English, Spanish, and the ending (-o, -a, -os or -as) that other words must agree with."""
    noun, stem, gender = rng.choice(nouns)
    plural = rng.choice(["", "s"])
    ending = gender + plural
    article = "el" if ending == "o" else "l" + ending
    if rng.random() < 0.3:
        return f"the {noun}{plural}", f"{article} {stem}{ending}", ending
    english, spanish = rng.choice(ADJECTIVES)
    return f"the {english} {noun}{plural}", f"{article} {stem}{ending} {spanish}{ending}", ending


def sentence(rng: random.Random) -> Pair:
    describes = rng.random() < 0.2
    english, spanish, ending = noun_phrase(rng, ANIMATE + THINGS if describes else ANIMATE)
    plural = ending.endswith("s")
    if describes:
        adjective, stem = rng.choice(ADJECTIVES)
        english += f" {'are' if plural else 'is'} {adjective}."
        spanish += f" {'son' if plural else 'es'} {stem}{ending}."
    else:
        (verb, verbo), (thing, cosa, _) = rng.choice(VERBS), noun_phrase(rng, THINGS)
        english += f" {verb}{'' if plural else 's'} {thing}."
        spanish += f" {verbo}{'n' if plural else ''} {cosa}."
    return english.capitalize(), spanish.capitalize()


def story(rng: random.Random, clauses: int) -> Pair:
    """Several sentences as one, so that a model must also keep its place."""
    english, spanish = zip(*(sentence(rng) for _ in range(clauses)), strict=True)
    english_clauses, spanish_clauses = ([text[:-1] for text in x] for x in (english, spanish))
    joined = " and ".join(english_clauses), " y ".join(spanish_clauses)
    return joined[0].capitalize() + ".", joined[1].capitalize() + "."


def command() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--clauses", type=int, default=1, choices=range(1, 9), help="in each pair")
    args = parser.parse_args()
    rng = random.Random(0)
    pairs = list(dict.fromkeys(story(rng, args.clauses) for _ in range(4000)))
    rng.shuffle(pairs)
    splits = {"train": pairs[200:], "validation": pairs[:100], "test": pairs[100:200]}
    write_corpus({**splits}, ("en", "es"), args.out)


def main() -> None:
    run_command(command)


if __name__ == "__main__":
    main()
