"""How a language was written in the training text, and making casual typing conform to that."""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import Any

from .vocabulary import plain

Habits = dict[str, Any]  # the keyword arguments of conform()
WORD = r"[^\W\d_]+(?:'[^\W\d_]+)?"
UNIT = re.compile(r"(?<=\d )")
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


def beginnings(sentence: str) -> list[str]:
    """Its first word, its first two words, and its first three."""
    patterns = (rf"¿?{WORD}(?:,? ¿?{WORD}){{{more}}}(?![\w'-])" for more in range(3))
    return [start[0] for pattern in patterns if (start := re.match(pattern, sentence))]


def usual_openings(sentences: list[str]) -> dict[str, str]:
    """How sentences begin, and which then ask: from "donde esta" to "¿Dónde está?"."""
    forms: dict[str, Counter[str]] = defaultdict(Counter)
    for sentence in sentences:
        for start in beginnings(sentence):
            words = " ".join(re.findall(WORD, start.lower()))
            for typed in dict.fromkeys([words, bare(words)]):
                forms[typed][start + sentence[-1] * (sentence[-1] in QUESTION_MARKS)] += 1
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


def is_heading(sentence: str) -> bool:
    """In Title Case. Without a final stop, it may have a few small words too: "in", "the"."""
    words = re.findall(rf"(?<= ){WORD}", sentence)
    small = [word for word in words if word.islower()]
    is_prose = any(len(word) > 3 or not sentence[-1].isalnum() for word in small)
    is_brief = len(words) < 3 and not sentence[-1].isalnum()  # "Call Bill."
    return 2 * len(small) < len(words) and not (is_prose or is_brief)


def conform(
    sentence: str, *, spellings: dict[str, str], capital: bool, stop: str, openings: Any = ()
) -> str:
    """Write a sentence the way the training text was written. Anything else confuses a model."""
    sentence = plain(sentence)
    if sentence.isupper():
        sentence = sentence.lower()
    elif is_heading(sentence):
        sentence = re.sub(WORD, lambda w: w[0].lower() if w[0][1:].islower() else w[0], sentence)
    is_open = sentence[-1].isalnum()
    is_hurried = is_open or sentence.lstrip("¿¡")[:1].islower()

    def respell(word: re.Match[str]) -> str:
        usual = spellings.get(word[0].lower() if word.start() == 0 else word[0], word[0])
        is_meant = not is_hurried or UNIT.match(word.string, word.start())  # "turkey", "5 g"
        return word[0] if is_meant and usual.lower() == word[0].lower() else usual

    starts = [start for start in beginnings(sentence) if start.lower() in openings]
    usual = openings[starts[-1].lower()] if starts else ""  # the longest that is known decides
    mark = usual[len(usual.rstrip(QUESTION_MARKS)) :]
    if not (is_open or (sentence[-1] == mark if mark else is_hurried)):  # it is meant otherwise
        usual = mark = ""
    rest = sentence[len(starts[-1]) :] if usual else sentence
    sentence = usual.removesuffix(mark) + re.sub(WORD, respell, rest) + (mark or stop) * is_open
    return re.sub(r"\w", lambda first: first[0].upper(), sentence, count=1) if capital else sentence
