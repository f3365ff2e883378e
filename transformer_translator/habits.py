"""How a language was written in the training text, and making casual typing conform to that."""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import Any

from tokenizers import Tokenizer

from .vocabulary import plain

Habits = dict[str, Any]  # the keyword arguments of conform()
WORD = r"[^\W\d_]+(?:'[^\W\d_]+)?"
QUESTION_MARKS = "?？؟"


def bare(text: str) -> str:
    """As typed in a hurry: "cant" for "Can't", and "donde" for "Dónde"."""
    letters = re.sub("['\u0300-\u036f]", "", unicodedata.normalize("NFD", text.lower()))
    return unicodedata.normalize("NFC", letters)


def usual_spellings(sentences: list[str]) -> dict[str, str]:
    """From "tom" to "Tom"; and from "cant" to "can't", where the bare form hardly occurs."""
    counts = Counter(re.findall(rf"(?<=[\w,] ){WORD}", "\n".join(sentences)))
    usual = {word.lower(): word for word, _ in reversed(counts.most_common(30_000))}
    for word in sorted(usual.values(), key=counts.__getitem__):
        if counts[word] > 2 + 30 * counts[usual.get(bare(word), "")]:
            usual[bare(word)] = word
    return {typed: word for typed, word in usual.items() if word != typed}


def usual_openings(sentences: list[str]) -> dict[str, str]:
    """How sentences begin, and which then ask: from "donde esta" to "¿Dónde está?"."""
    forms: dict[str, Counter[str]] = defaultdict(Counter)
    for sentence in sentences:
        for more in range(3):
            if start := re.match(rf"¿?{WORD}(?:,? ¿?{WORD}){{{more}}}(?!\w)", sentence):
                words = " ".join(re.findall(WORD, start[0].lower()))
                for typed in dict.fromkeys([words, bare(words)]):
                    forms[typed][start[0] + sentence[-1] * (sentence[-1] in QUESTION_MARKS)] += 1
    commonest = {typed: counts.most_common(1)[0] for typed, counts in forms.items()}
    return {typed: form for typed, (form, count) in commonest.items() if count > 2}


def writing_habits(sentences: list[str]) -> Habits:
    stop = Counter(sentence[-1:] for sentence in sentences).most_common(1)[0][0]
    return {
        "spellings": usual_spellings(sentences),
        "capital": 2 * sum(sentence[:1].isupper() for sentence in sentences) > len(sentences),
        "stop": stop if stop in ".。।" else "",
        "openings": usual_openings(sentences),
    }


def conform(
    sentence: str,
    *,
    spellings: dict[str, str],
    capital: bool,
    stop: str,
    openings: dict[str, str] | None = None,
) -> str:
    """Write a sentence the way the training text was written. Anything else confuses a model."""
    sentence = plain(sentence.lower() if sentence.isupper() else sentence)
    is_open = sentence[-1].isalnum()
    is_hurried = is_open or sentence.lstrip("¿¡")[:1].islower()

    def respell(word: re.Match[str]) -> str:
        usual = spellings.get(word[0].lower() if word.start() == 0 else word[0], word[0])
        return usual if is_hurried or usual.lower() != word[0].lower() else word[0]  # "turkey"

    opening, rest = "", sentence
    for more in 2, 1, 0:  # the longest opening that is known
        start = re.match(rf"{WORD}(?: {WORD}){{{more}}}(?![\w'-])", sentence)
        if start and (usual := (openings or {}).get(start[0].lower(), "")):
            asks = usual[-1] in QUESTION_MARKS
            if is_open or (sentence[-1] in QUESTION_MARKS if asks else is_hurried):
                opening, rest = usual.rstrip(QUESTION_MARKS), sentence[start.end() :]
                stop = usual[-1] if asks else stop
            break
    sentence = opening + re.sub(WORD, respell, rest) + stop * is_open
    return re.sub(r"\w", lambda first: first[0].upper(), sentence, count=1) if capital else sentence


def without_title_case(sentence: str, tokenizer: Tokenizer) -> str:
    """In A Heading Like This, put in lower case the words that the tokenizer knows as well so."""
    words = re.findall(rf"(?<= ){WORD}", sentence)
    small = [word for word in words if word.islower()]  # a heading may have some: "in", "the"
    is_prose = any(len(word) > 3 or not sentence[-1].isalnum() for word in small)
    if is_prose or sentence.isupper() or 2 * len(small) >= len(words):
        return sentence

    def usual(word: re.Match[str]) -> str:
        lower, typed = (len(tokenizer.encode(form).ids) for form in (word[0].lower(), word[0]))
        is_title = word[0] in (word[0].title(), word[0].capitalize())
        return word[0].lower() if is_title and (lower == 1 or lower < typed) else word[0]

    return re.sub(rf"(?<= ){WORD}(?:-{WORD})*", usual, sentence[0].lower() + sentence[1:])
