"""Between text as people write it and the tidy single sentences that a model was trained on."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

from .vocabulary import plain

MAX_LINE = 100_000  # characters
Habits = dict[str, Any]  # how a language was written in the training text: see conform()

# A stop after one of these words ends no sentence.
ABBREVIATIONS = [
    *["mr", "mrs", "ms", "dr", "prof", "st", "jr", "mt", "vs", "fig", "inc", "ltd"],  # English
    *["dra", "sr", "sra", "srta", "ud", "uds", "mme", "nr"],  # Spanish, French, German
]
INITIAL = r"(?-i:[A-HJ-Z])"  # as in "J. Smith"; but "I." ends a sentence
NOT_ABBREVIATED = "".join(rf"(?<!\b{word}\.)" for word in [*ABBREVIATIONS, INITIAL])
# Text is cut at these, and they pass through untranslated.
SEPARATORS = re.compile(
    rf"""( (?<=[.!?]) (?<!\.\.) (?<!\.[a-z]\.) {NOT_ABBREVIATED} \s+   # a stop; not "e.g." or "Dr."
    | (?: (?<=[.!?]["'”»)]) | (?<=\.\.\.) | (?<=…) ) \s+ (?-i:(?![\sa-z]))  # "Go." He went.
    | (?<=[。！？।]) (?![」』”]) | [\t\n\v\f\r\x85\u2028\u2029]+ | ^\ *[-*•>\#]+\s  # also bullets
    | \b(?:https?://|www\.) \S*[\w/] | (?<![\w.+-]) [\w.+-]+@[\w.-]*\w  # web and mail addresses
    | (?: [\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff] [\ufe0f\u200d]* )+ )  # emoji""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
LOOP = re.compile(r"\b([^\W\d]+(?:\W+\w+){0,3}?)(?:\W+\1\b){2,}", re.IGNORECASE)  # "no, no, no"


def writing_habits(sentences: list[str]) -> dict[str, Any]:
    """How one language's sentences are written, so that translate.py can make its input conform."""
    inner_words = Counter(re.findall(r"(?<=[\w,] )\w+", "\n".join(sentences)))
    usual = {word.lower(): word for word, _ in reversed(inner_words.most_common(30_000))}
    stop = Counter(sentence[-1:] for sentence in sentences).most_common(1)[0][0]
    return {
        "spellings": {lower: word for lower, word in usual.items() if word != lower},  # "I", "Tom"
        "capital": 2 * sum(sentence[:1].isupper() for sentence in sentences) > len(sentences),
        "stop": stop if stop in ".。।" else "",
    }


def conform(sentence: str, *, spellings: dict[str, str], capital: bool, stop: str) -> str:
    """Write a sentence the way the training text was written. Anything else confuses a model."""
    sentence = plain(sentence)
    if sentence.isupper():
        sentence = re.sub(r"\w+", lambda word: spellings.get(word[0], word[0]), sentence.lower())
    if capital:
        sentence = re.sub(r"\w", lambda letter: letter[0].upper(), sentence, count=1)
    return sentence + stop if sentence[-1].isalnum() else sentence


def tidy(translation: str, original: str) -> str:
    """Take out what the original did not have: a final stop, or words that go round in circles."""
    if plain(original)[-1].isalnum():
        translation = translation.rstrip(".。। ") or original  # "the" alone may get only a stop
    return translation if LOOP.search(original) else LOOP.sub(r"\1", translation)


def read_lines(stream: BinaryIO) -> Iterator[list[str]]:
    """Lines in batches of bounded size; from a terminal, one by one. Only \\n ends a line."""
    batch: list[str] = []
    size = 0
    for number, data in enumerate(iter(lambda: stream.readline(4 * MAX_LINE + 8), b""), 1):
        line = data.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
        if len(line) > MAX_LINE or re.search("[\udc80-\udcff\0]", line):
            yield batch  # the lines before it still get their answers
            fault = f"has over {MAX_LINE:,} characters" if len(line) > MAX_LINE else "is not UTF-8"
            raise ValueError(f"line {number} {fault}; save the text as UTF-8, a paragraph a line")
        batch.append(line)
        size += len(data)
        if stream.isatty() or size > 100_000:
            yield batch
            batch, size = [], 0
    yield batch
