"""Telling which language a column, a JSON key or a file's ending stands for."""

import re
from collections.abc import Sequence
from itertools import product

from .vocabulary import plain

# What a header may call a language, besides its code. Any other column is named with --columns.
LANGUAGES = {
    "ar": "ara arabic",
    "de": "deu ger german deutsch",
    "en": "eng english inglés ingles anglais englisch",
    "es": "spa esp spanish español espanol castellano",
    "fr": "fra fre french français francais",
    "hi": "hin hindi",
    "it": "ita italian italiano",
    "ja": "jpn japanese",
    "ko": "kor korean",
    "nl": "nld dutch nederlands",
    "pl": "pol polish polski",
    "pt": "por portuguese português",
    "ru": "rus russian",
    "tr": "tur turkish",
    "zh": "zho cmn chinese",
    "source": "src input original",
    "target": "tgt trg output translation",
}
CODES = {name: code for code, names in LANGUAGES.items() for name in [code, *names.split()]}
ROLES = ["source", "target"]
FILLER = re.compile(r"|text|content|sentences?|words?|phrases?")  # as in "English words/sentences"
SCRIPTS = "latn|cyrl|arab|hans|hant|jpan|hang|deva|beng|taml|grek|hebr|thai|tibt|ethi|khmr|mymr"
VARIANT = re.compile(rf"(?<=[a-z]{{2}})([-_]([a-z]{{2}}|{SCRIPTS}|419))+$")  # en-US, spa_Latn
NAMELESS = re.compile(r"(text|sentence|phrase|col|column|lang|language)[ _]?(\d|[ab])")  # text_a


def column_name(cell: str) -> str:
    """One name for all the ways to write a heading: "EN", "English text" and "en-US" are "en"."""
    name = plain(cell).lower().strip('"# ')
    words = [word for word in re.split(r"[\s_()/]+", name) if not FILLER.fullmatch(word)]
    word = VARIANT.sub("", "_".join(words))
    return CODES.get(word, word if re.fullmatch("[a-z]{2,3}", word) else name)


def languages_named(cells: Sequence[str], ours: Sequence[str]) -> list[str]:
    """The languages that cells like "es" and "Texto en inglés" name, if there are several."""
    found: list[str] = []
    for cell in cells:
        if len(cell) < 40 and not cell.endswith((".", "?", "!")):  # a sentence is no heading
            names = {column_name(cell), *re.findall(r"\w{4,}", cell.lower())}  # "en" is a word too
            codes = {CODES.get(name, name) for name in names if name in CODES or name in ours}
            found += codes - {*ROLES, *found} if len(codes - {*ROLES}) == 1 else []
    return found if len(found) > 1 else []


def find_pair(names: Sequence[str], wanted: Sequence[Sequence[str]]) -> list[int] | None:
    """Where the first wanted pair stands among the names, in any spelling; None if in doubt."""
    for pair, spell in product(wanted, [str, str.lower, column_name]):
        found, sought = [spell(name) for name in names], [spell(name) for name in pair]
        if sought[0] != sought[1] and all(name in found for name in sought):
            places = [found.index(name) for name in sought]
            # A fallback may have rivals: in "source, text, translation", which is the source?
            others = [column_name(n) for n in names[: max(places)] if n and pair != wanted[0]]
            rivals = [n for n in others if FILLER.fullmatch(n) or n in map(column_name, wanted[0])]
            return None if rivals or any(found.count(name) > 1 for name in sought) else places
    return None


def find_keys(keys: Sequence[str], languages: Sequence[str]) -> list[str]:
    """The same for a record's keys, which may also be just "source" and "target"."""
    return [keys[place] for place in find_pair(keys, [languages, ROLES]) or []]
