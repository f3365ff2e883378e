"""Between text as people write it and the tidy single sentences that a model was trained on."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from typing import Any, BinaryIO

from tokenizers import Tokenizer

from .commands import UserError
from .stand_ins import EMOJI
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
    | (?<=[.!?]) (?:</\w+>|[*_“\]]){{1,5}} \s+ (?-i:(?![\sa-z]))              # **Go.** He went.
    | (?<=[{EMOJI}\ufe0f]) \s+ (?-i:(?=[A-Z¿¡]))                             # an emoji for a stop
    | (?<=[。！？।]) (?![」』”]) | [\t\n\v\f\r\x85\u2028\u2029|]+
    | </?(?:p|div|br|li|[ou]l|h[1-6]|t[dhr])\b [^<>]{{0,300}} >
    | ^\ * (?: (?:[-*+•>\#]+|\(?(?:\d+|[a-z]|[ivx]+)\)|(?-i:[a-z])\.|\[[ x]\]) \ +)+ )  # lists""",
    re.VERBOSE | re.IGNORECASE | re.MULTILINE,
)
LOOP = re.compile(r"\b([^\W\d]+(?:\W+\w+){0,3}?)(?:\W+\1\b){2,}", re.IGNORECASE)  # "no, no, no"
INVISIBLE = re.compile(  # colour codes, soft hyphens, zero-width marks. Some scripts need joiners.
    r"\x1b\[[\d;?]*[A-Za-z]|[\xad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
    r"|(?<![^\x00-\u036f])[\u200c\u200d]+"
)
# How questions begin, in English and in Spanish.
VERB = "(?:am|is|are|was|were|does|did|can|could|will|would|should|shall|has)(?:n't)?"
SUBJECT = "(?:i|you|he|she|it|we|they|there|this|that|the|my|your|any\\w+)"
ENGLISH_QUESTION = re.compile(
    rf"""(?: (?:what|which|whose|how) (?:\ (?!{SUBJECT}\b|to\b|an?\b)\w+){{0,2}}
         | where|when|why|who ) (?: 's | \ (?:{VERB}|do|don't|have) )\b
    | {VERB}\ {SUBJECT}\b | (?:do|don't|have)\ (?:i|you|we|they)\b""",
    re.VERBOSE | re.IGNORECASE,
)
SPANISH_QUESTION = re.compile(
    r"(?:(?:a|de|con|en|por|para) )?(?:dónde|cuándo|cómo|quién|cuál|cuánt)"
    r"|(?:a|de|con|en|por|para) qué|qué (?:\w+ )?(?:es|son|está\w?|ha\w+|te|tal|quiere\w?)\b",
    re.IGNORECASE,
)
# Typed without accents, the same words may begin a statement ("como es tarde, me voy") or a wish
# ("que te mejores").
UNACCENTED_QUESTION = re.compile(
    r"(?!que [st]e\b)(?:de )?(?:donde|como|quien|cual|cuanto|que(?: hora)?) "
    r"(?:es|eres|son|est[aá][ns]?|hay|tal|puedo|cuestan?|se|te)\b(?!.*,)",
    re.IGNORECASE,
)
ACCENTS = {
    word.translate(str.maketrans("áéó", "aeo")): word
    for word in "dónde cómo quién cuál cuánto qué está están estás".split()
}
SMALL_WORDS = "a an and as at but by for from in of on or the to with de del el en la las los y"


def visible(text: str) -> str:
    """The text as it looks: no hidden characters, and ligatures as their letters."""
    text = INVISIBLE.sub("", text)
    return re.sub("[\ufb00-\ufb06]", lambda joined: unicodedata.normalize("NFKC", joined[0]), text)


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
    if not sentence[-1].isalnum():
        return sentence
    if stop == "." and (start := UNACCENTED_QUESTION.match(sentence)):
        words = [ACCENTS.get(word, word) for word in start[0].lower().split()]
        return f"¿{' '.join(words).capitalize()}{sentence[start.end() :]}?"
    if stop == "." and SPANISH_QUESTION.match(sentence):
        return f"¿{sentence}?"
    return sentence + ("?" if stop == "." and ENGLISH_QUESTION.match(sentence) else stop)


def without_title_case(sentence: str, tokenizer: Tokenizer, spellings: dict[str, str]) -> str:
    """In A Heading Like This, put in lower case the words that the tokenizer knows better so."""
    words = re.findall(r"(?<![\w'’])[^\W\d]+", sentence)
    large = [word for word in words[1:] if word not in SMALL_WORDS.split()]
    if not large or sentence.isupper() or not all(word[0].isupper() for word in large):
        return sentence

    def usual(word: re.Match[str]) -> str:
        lower = spellings.get(word[0].lower(), word[0].lower())
        is_better = len(tokenizer.encode(lower).ids) < len(tokenizer.encode(word[0]).ids)
        is_common = lower in SMALL_WORDS.split() or len(tokenizer.encode(lower).ids) == 1
        return lower if word[0].istitle() and (is_common or is_better) else word[0]

    return re.sub(r"(?<=[ -])[^\W\d]+", usual, sentence)


def tidy(translation: str, original: str) -> str:
    """Take out what the original did not have: a final stop, or words that go round in circles."""
    if plain(original)[-1].isalnum():
        translation = translation.rstrip(".。। ") or original  # "the" alone may get only a stop
    names = {word.lower(): word for word in re.findall(r"(?<= )[A-Z][a-z]{3,}\b", original)}
    translation = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), translation)  # copied
    return translation if LOOP.search(original) else LOOP.sub(r"\1", translation)


def read_lines(stream: BinaryIO) -> Iterator[list[str]]:
    """The lines that are waiting, up to 100 kB at a time. Only \\n ends a line."""
    read = getattr(stream, "read1", stream.read)  # read1 takes what is there, and waits for no more
    rest, number, more = b"", 0, b"?"
    while more:
        more = read(100_000)
        *rows, rest = (rest + more).split(b"\n")
        if rest and (not more or len(rest) > 4 * MAX_LINE + 8):  # the last, or far too long
            rows, rest = [*rows, rest], b""
        batch: list[str] = []
        for row in rows:
            line, number = row.decode("utf-8-sig", "surrogateescape").rstrip("\r"), number + 1
            if (is_long := len(line) > MAX_LINE) or re.search("[\udc80-\udcff\0]", line):
                yield from [batch] if batch else []  # the lines before it still get answers
                fault = f"has over {MAX_LINE:,} characters" if is_long else "is not UTF-8"
                way_out = "save the text as UTF-8, a paragraph a line"
                raise UserError(f"line {number} {fault}; {way_out}")
            batch.append(line)
        if batch:
            yield batch
