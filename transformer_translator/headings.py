"""Telling which language a column, a JSON key or a file's ending stands for."""

import re
from collections.abc import Sequence

from .commands import UserError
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
FILLER = re.compile(r"|text|sentences?|words?|phrases?")  # as in "English words/sentences"
SCRIPTS = "latn|cyrl|arab|hans|hant|jpan|hang|deva|beng|taml|grek|hebr|thai|tibt|ethi|khmr|mymr"
VARIANT = re.compile(rf"(?<=[a-z]{{2}})([-_]([a-z]{{2}}|{SCRIPTS}|419))+$")  # en-US, spa_Latn
NAMELESS = re.compile(r"(text|sentence|phrase|col|column|lang|language)[ _]?(\d|[ab])")  # text_a


def column_name(cell: str) -> str:
    """One name for all the ways to write a heading: "EN", "English text" and "en-US" are "en"."""
    name = plain(cell).lower().strip('"# ')
    words = [word for word in re.split(r"[\s_()/]+", name) if not FILLER.fullmatch(word)]
    word = VARIANT.sub("", "_".join(words))
    return CODES.get(word, word if re.fullmatch("[a-z]{2,3}", word) else name)


def find_pair(names: Sequence[str], wanted: Sequence[Sequence[str]]) -> list[int] | None:
    """Where the first wanted pair stands among the names: as spelt, or else in any spelling."""
    for pair in wanted:
        for spell in str, str.lower, column_name:
            found, sought = [spell(name) for name in names], [spell(name) for name in pair]
            if sought[0] != sought[1] and all(name in found for name in sought):
                if any(found.count(name) > 1 for name in sought):
                    raise UserError(f"a heading stands twice in {list(names)}; use --columns")
                return [found.index(name) for name in sought]
    return None


def find_keys(keys: Sequence[str], languages: Sequence[str]) -> list[str] | None:
    """The same for a record's keys, which may also be just "source" and "target"."""
    places = find_pair(keys, [languages, ["source", "target"]])
    return [keys[place] for place in places] if places else None
