"""One rule: only plain words are translated. Whatever else stands between two spaces is kept."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

ACCENTS = "".join(c for c in map(chr, range(0x2000)) if unicodedata.category(c)[0] == "M")
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u31ff\u3400-\ud7ff\uff00-\uffef"  # Thai, Chinese, ...
EMOJI = "©®™\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff"

# The pieces of PARTS, in verbose form. Limits such as {0,300} keep its time linear.
LETTER = rf"[^\W\d_¹²³¼½¾\u2070-\u2bff{UNSPACED}] | [{ACCENTS}\u200c\u200d]"  # nor ₂, ⅓ or ①
WORD = rf"(?![a-z]+[A-Z]) (?:{LETTER}){{1,50}}+"  # not iPhone
JOINT = r"-- | \.\.\. | [-‑–'’‘´·…]"
COMPOUND = rf"{WORD} (?: (?:{JOINT}) {WORD} ){{0,9}} (?:--|[-–'’])?"  # it's, well-known, dogs'
STOP = r"(?<![,;:.…]) (?:\.{1,3}|…) | (?<![,;:]) (?:[,;:،؛؟।]|[!?]{1,20}+) | ['’]s"
ENDING = r"st|nd|rd|th | [ºª] | (?<=0)s | (?:-[a-z]{3,})+"  # 3rd, 1990s, 5-year-old
SIGN = rf"""(?: .\ufe0f | [{EMOJI}\u200d\u20e3\U000e0020-\U000e007f]  # emoji, and what joins them
    | [:;]-?[()] | &\#?\w{{1,9}};  # :-) and &nbsp;
    | (?<=[.,;]) \[\d+\] | (?<!\b\w)(?<!\b\w\w) [¹²³⁰⁴-⁹] )++"""  # footnotes, but not km²
MARK = r"""["“”„«»()\[] | !\[ | \] (?: \( (?:[^()]|\([^()\s]*\))*+ \) )?  # ![a link](its target)
    | </\w+> | ^[*_~'‘]{1,3}(?=[A-Z¿¡]) | (?<=[.!?])[*_~'’]{1,3}"""  # *One sentence. Another.*
SPAN = r"""(?<!\w) `{1,3} [^`\n]+ `{1,3} | \{{1,3} [^{}\n]{0,200} \}{1,3}  # `a. b`, {{ a | b }}
    | <!-- (?:(?!<!--).)*? --> | </? (?:[A-Za-z][^<>\n]*|\d+/?) >"""  # a comment, a tag
END = rf"""(?= (?:{MARK}|{SIGN}|{STOP}){{0,9}}+ (?![^\s—{UNSPACED}])  # punctuation, then a space
    | (?:{STOP})? </\w+> )"""  # or a closing tag
PARTS = re.compile(
    rf"""(?P<open> [*_~]{{1,3}} | ['‘] ) (?P<inner> [^\s*_~].{{0,300}}? )      # **bold**, 'quoted'
        (?<![\s*_~]) (?P<close> (?P=open) | ’ ) (?!\w)
    | (?P<mark> {MARK} | <(?P<tag>\w++)[^<>]*> (?=.{{0,300}}</(?P=tag)>) )     # <b>, if it closes
    | (?P<emoji> {SIGN} | (?=<)(?:{SPAN}) | ^[-–—―•·>](?![-a-z]) )             # or tag, or bullet
    | (?P<text> \s+ | [{UNSPACED}]+ | [—¿¡] | (?<=\d)- | (?:\.\.\.|[…–])(?={WORD})
      | (?: (?:[^\W\d_]\.){{2,}}+ | {COMPOUND} ) {END}                         # U.S., or a word
      | {WORD} , (?= [¿¡] {WORD} {END} )                                       # Hola,¿qué tal?
      | (?: [-–] | -- | {STOP} ) {END} )                                       # a dash, or a stop
    | (?P<fixed> \d(?:[,.]?\d)*+ (?= (?:{ENDING}) {END} )                      # the 3 of 3rd
      | (?: {SPAN} | \([^\s()]*\) | \[[^\s\[\]]*\] | {SIGN} | \S )+? {END}     # all else: f(x)
        (?: \ [A-Z]{{3}} (?<=\d....) {END} (?!\ [A-Z]{{2}}) )? )               # 5 USD is one""",
    re.VERBOSE,
)


class Part(NamedTuple):
    kind: str  # "text", "mark" (a quote, bracket or tag), "emoji", "foreign" or "fixed"
    text: str


def script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]  # "LATIN", "CJK", "CYRILLIC", ...


def is_foreign(text: str, scripts: set[str]) -> bool:
    letters = (c for c in text if c > "\u036f" and unicodedata.category(c) in ("Lu", "Ll", "Lo"))
    return not scripts.issuperset(map(script, letters))


def scan(sentence: str, scripts: set[str]) -> Iterator[Part]:
    for found in PARTS.finditer(sentence):
        if found["inner"]:
            yield Part("mark", found["open"])
            yield from scan(found["inner"], scripts)
            yield Part("mark", found["close"])
        else:
            kind = "foreign" if is_foreign(found[0], scripts) else str(found.lastgroup)
            yield Part(kind, found[0])


def take_apart(sentence: str, scripts: set[str]) -> list[Part]:
    """Parts that add up to the sentence. Text and things alternate, so a text may be empty."""
    parts, gap = list[Part](), ""
    for kind, text in scan(sentence, scripts):
        if kind == "text":
            gap += text
            continue
        if parts and gap in ("", " ", "\xa0") and "mark" not in (kind, parts[-1].kind):
            kind = min(kind, parts[-1].kind, key=["foreign", "fixed", "emoji"].index)
            parts[-1] = Part(kind, parts[-1].text + gap + text)  # neighbours are one thing: "5 ⏰"
        else:
            parts += [Part("text", gap), Part(kind, text)]
        gap = ""
    return [*parts, Part("text", gap)]


def family(mark: str) -> str:
    """What a mark shares with its partner: the name of a tag, or else the opening mark."""
    partners = str.maketrans(")]!“”„«»'’", '([["""""‘‘')
    return re.findall(r"[^\W_]+|[^</]", mark)[0].translate(partners)


def outline(parts: list[Part]) -> str:
    """A sentence with its things blotted out: by @ those that it could shed, and by 0 the rest.

    <i>"Go," he told R2.</i> 🙂  ->  @@@0Go,0 he told 00.@@@@ @
    """
    blots = {"fixed": "0", "foreign": "0", "mark": "@", "emoji": "@"}
    needed = [i for i, p in enumerate(parts) if blots.get(p.kind, p.text).strip("@ \xa0,.")]
    # A mark at the edge is needed too, if its partner is inside.
    inside = {family(text) for kind, text in parts[needed[0] : needed[-1]] if kind == "mark"}
    shape = ""
    for kind, text in parts:
        blot = "0" if kind == "mark" and family(text) in inside else blots.get(kind)
        shape += blot * len(text) if blot else text
    return shape
