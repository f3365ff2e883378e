"""Short stand-ins for what a translation must not change.

A model copies short things well and long ones badly. So it is shown a stand-in, the original is
put back afterwards, and a sentence that lost one is tried again with others:

    Write to <b>ana@example.org</b> today.  ->  Write to "23" today.
"""

import itertools
import re
from collections import defaultdict

from .words import Part, take_apart  # noqa: F401  (programs import take_apart from here)

ATTEMPTS = 4
Kept = dict[str, list[str]]  # for each stand-in, the things that it stands for, in order
SHORT = re.compile(  # at first these stand for themselves, since grammar may depend on them
    r"""(?!%) (?=.*\d) [^a-z"()]{1,14}  # $3.25; not %1, which a model joins to the word before
      | (?!["()]) [!-~]                 # <
      | [A-Za-z]{1,14}                  # iPhone""",
    re.VERBOSE,
)


def disguise(parts: list[Part], attempt: int = 0) -> tuple[str, Kept]:
    """The sentence for the model, and what its stand-ins stand for.

    At first an opening mark gets a space, without which "house" would be other tokens than the
    usual " house". The last attempt leaves the marks out: a model that keeps losing them
    translates better without.
    """
    taken = set(re.findall(r"\d+", " ".join(text for _, text in parts)))
    numbers = (str(n) for n in itertools.count(23 + 12 * attempt) if n % 10 > 1)
    unused = (number for number in numbers if number not in taken)
    shown, kept = [], defaultdict(list)
    for kind, text in parts:
        if kind == "text" or (kind == "fixed" and attempt == 0 and SHORT.fullmatch(text)):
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


def places(text: str, kept: Kept) -> list[tuple[re.Match[str], str]]:
    """Where the stand-ins are, from left to right, and which one each is."""

    def pattern(key: str) -> str:
        if key in '"()':
            return '["“”«»]' if key == '"' else re.escape(key)
        spaced = re.sub(r"\\ |\b(?=%)", " ?", re.escape(key))  # "45%" may become "45 %"
        no_ending = "" if key in kept[key] else "(?!%|º|st|nd|rd|th)"  # an address is not 23rd
        return rf"(?<!\d)(?<!\d[.,:]){spaced}(?![.,:]?\d){no_ending}"  # 23, but not 230 or 1.23

    keys = sorted(filter(None, kept), key=len, reverse=True)
    found = re.finditer("|".join(f"({pattern(key)})" for key in keys) or "(?!)", text)
    return [(place, keys[(place.lastindex or 0) - 1]) for place in found]


def restore(translation: str, kept: Kept) -> tuple[str, list[str]]:
    """The translation with the things back in place, and those whose place is not certain."""
    lopsided = r'(?<!\S)(["“«(]+) (?=\w[^"”»)]*+(?<! ))'  # disguise's space, but not "« ainsi »"
    translation = re.sub(lopsided, r"\1", translation)
    found, waiting, lost = places(translation, kept), {}, []
    for key, things in kept.items():
        if (count := sum(other == key for _, other in found)) != len(things):
            lost += things
            things = ["" if key in '"()' else things[0]] * count  # no half of a pair
        waiting[key] = list(things)
    for place, key in reversed(found):
        translation = translation[: place.start()] + waiting[key].pop() + translation[place.end() :]
    return translation, lost
