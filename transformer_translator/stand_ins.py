"""What a translation must not change: numbers, addresses, placeholders, emoji, quotes and markup.

A model copies short things well and long ones badly. So it is shown a short stand-in, the original
is put back afterwards, and a sentence that lost one is tried again with others:

    Write to <b>ana@example.org</b> today.  ->  Write to "23" today.
"""

import itertools
import re
import unicodedata
from collections import Counter, defaultdict
from typing import NamedTuple

from tokenizers import Tokenizer

ATTEMPTS = 4
EMOJI = (  # and signs such as ™, ℃, → and ㎡
    "\u2100-\u214f\u2190-\u21ff\u2300-\u23ff\u25a0-\u27bf\u2b00-\u2bff\u3380-\u33ff"
    "\U0001f000-\U0001faff"
)
EMOJI_PARTS = "\ufe0f\u200d\u20e3\U000e0020-\U000e007f"
THINGS = re.compile(
    rf"""(?P<fixed> \b(?:https?://|www\.) (?:[^\s<>"()]|\(\w*\))* (?:\(\w*\)|[\w/])  # web addresses
      | (?<![\w.+-]) [A-Za-z\d][\w.+-]*@[\w.-]*\w | (?<!\w) [@\#] [A-Za-z]\w*      # mail, handles
      | (?<![\w./-]) [a-z\d][a-z\d.-]*\.[a-z]{{2,}}\b (?:/[^\s<>"()]*[\w/])?       # a.org/b, a.txt
      | `[^`]+` | \$?\{{{{1,3}} [^{{}}]{{0,80}} \}}{{1,3}} | &\#?\w+;              # code, {{name}}
      | % (?:\(\w+\)|\d+\$)? \d{{0,3}} (?:\.\d+)? [sdif]\b )                       # %d
    | (?P<emoji> [{EMOJI}{EMOJI_PARTS}]* [{EMOJI}\u20e3] [{EMOJI_PARTS}]* )
    | (?P<number> \b[A-Z]+-?\d[A-Z\d]*\b                                           # B12
      | (?:(?<![^\s(])[-+−])? [$€£¥\#]? \d+ (?:[.,:/-]\d+)* (?:\s?[%€](?![\w(]))? )
    | (?P<mark> </?[A-Za-z][^<>]{{0,300}}> | \]\([^()\s]*\) | ["“”„«»()\[\]]
      | (?<![\w*~]) [*_~]{{1,3}} (?=[^\s*_~]) | (?<=[^\s*_~]) [*_~]{{1,3}} (?![\w*~])  # **bold**
      | ^['‘] (?=.*[.!?,]['’]) | (?<=[.!?,]) ['’] )
    | (?P<foreign> (?![\x00-\u036f])\w [^\x00-\u036f\u2000-\u2bff{EMOJI}]* )  # by its script""",
    re.VERBOSE,
)


class Part(NamedTuple):
    kind: str  # "text", or a group of THINGS
    text: str


def script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]  # "LATIN", "CJK", "CYRILLIC", ...


def known_scripts(tokenizer: Tokenizer) -> set[str]:
    """Those that have one in 200 of the vocabulary's letters: a model has had practice in them."""
    text = " ".join(tokenizer.decode_batch([[n] for n in range(tokenizer.get_vocab_size())]))
    counts = Counter(map(script, filter(str.isalpha, text)))
    return {name for name, count in counts.items() if 200 * count > counts.total()}


def take_apart(sentence: str, scripts: set[str]) -> list[Part]:
    """Parts that add up to the sentence. Text and things alternate, so a text may be empty."""
    parts, done = list[Part](), 0
    for thing in THINGS.finditer(sentence):
        kind, gap = str(thing.lastgroup), sentence[done : thing.start()]
        if kind == "foreign" and script(thing[0][0]) in scripts:
            continue
        done = thing.end()
        if parts and not gap.strip() and "mark" not in (kind, parts[-1].kind):  # "5 ⏰" is one
            kinds = {kind, parts[-1].kind}
            kind = kind if len(kinds) == 1 else "foreign" if "foreign" in kinds else "fixed"
            parts[-1] = Part(kind, parts[-1].text + gap + thing[0])
        else:
            parts += [Part("text", gap), Part(kind, thing[0])]
    return [*parts, Part("text", sentence[done:])]


def has_words(parts: list[Part]) -> bool:
    return any(kind == "text" and any(map(str.isalpha, text)) for kind, text in parts)


def family(mark: str) -> str:
    """What a mark shares with its partner: a tag's name, or else the opening mark."""
    tag = re.match(r"</?(\w+)", mark)
    return tag[1] if tag else {")": "(", "]": "["}.get(mark[0], re.sub("[“”„«»'‘’]", '"', mark))


def peel(parts: list[Part]) -> tuple[str, str, str]:
    """The marks and emoji that stand around a sentence, which needs words, and what is between."""
    inner = [
        index
        for index, (kind, text) in enumerate(parts)
        if kind not in ("mark", "emoji") and text.strip(" \xa0,.")
    ]
    first, last = inner[0], inner[-1]
    inside = {family(text) for kind, text in parts[first:last] if kind == "mark"}
    for index, (kind, text) in enumerate(parts):  # in '"Go," he said', the first mark is needed
        if kind == "mark" and family(text) in inside:
            first, last = min(first, index), max(last, index)
    if [text.strip() for _, text in parts[last + 1 : last + 2]] == ["."]:  # its own stop
        last += 1
    texts = [text for _, text in parts]
    before, core, after = map("".join, (texts[:first], texts[first : last + 1], texts[last + 1 :]))
    start, end = len(core) - len(core.lstrip(" \xa0,.;:")), len(core.rstrip())
    return before + core[:start], core[start:end], core[end:] + after


def disguise(parts: list[Part], attempt: int = 0) -> tuple[str, dict[str, list[str]]]:
    """The sentence for the model, and for each stand-in the things that it stands for, in order.

    At first a number stands for itself, since grammar may depend on it, and an opening mark gets a
    space, without which "house" would be other tokens than the usual " house". The last attempt
    leaves the marks out: a model that keeps losing them translates better without.
    """
    taken = set(re.findall(r"\d+", " ".join(text for _, text in parts)))
    numbers = (str(n) for n in itertools.count(23 + 12 * attempt) if n % 10 > 1)
    unused = (number for number in numbers if number not in taken)
    shown, kept = [], defaultdict(list)
    for kind, text in parts:
        if kind == "text" or (kind == "number" and attempt == 0):
            stand_in = text
        elif kind == "mark":
            stand_in = "" if attempt == ATTEMPTS - 1 else text if text in "()" else '"'
        else:
            stand_in = next(unused)
        shown.append(stand_in)
        if kind != "text":
            kept[stand_in].append(text)
    sentence = "".join(shown)
    return sentence if attempt else re.sub(r'( ["(]+)(?=[a-zà-ÿ])', r"\1 ", sentence), kept


def restore(translation: str, kept: dict[str, list[str]]) -> tuple[str, list[str]]:
    """The translation with the things back in place, and those whose place is not certain."""
    patterns = [
        '["“”«»]' if key == '"' else re.escape(key) if key in "()" else whole_number(key)
        for key in sorted(filter(None, kept), key=len, reverse=True)
    ]
    lopsided = r'(?<!\S)(["“«(]+) (?=\w[^"”»)]*+(?<! ))'  # disguise's space, but not "« ainsi »"
    translation = re.sub(lopsided, r"\1", translation)
    pieces = re.split(f"({'|'.join(patterns) or '(?!)'})", translation)
    places = defaultdict(list)
    for index in range(1, len(pieces), 2):
        places[re.sub("[“”«»]", '"', pieces[index])].append(index)
    missing = []
    for key, things in kept.items():
        if len(places[key]) != len(things):
            missing += things
            things = ["" if key in '"()' else things[0]] * len(places[key])  # no half of a pair
        for index, thing in zip(places[key], things, strict=True):
            pieces[index] = thing
    return "".join(pieces), missing


def whole_number(number: str) -> str:
    """A pattern that finds 23, but not in 230 or 1.23."""
    return rf"(?<!\d)(?<!\d[.,:]){re.escape(number)}(?![.,:]?\d)"
