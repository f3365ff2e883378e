"""One rule: only plain words are translated. Whatever else stands between two spaces is kept."""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

ACCENTS = "".join(c for c in map(chr, range(0x2000)) if unicodedata.category(c)[0] == "M")
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u31ff\u3400-\ud7ff\uff00-\uffef"  # Thai, Chinese, ...
EMOJI = "©®™\u2600-\u27bf\u2b00-\u2bff\U0001f000-\U0001faff"
SIGN = rf"(?:.\ufe0f|[{EMOJI}\u200d\u20e3\U000e0020-\U000e007f]|(?<=[.,;])\[\d+\])++"  # or a note
SPAN = r"""(?<!\w)`{1,3}[^`\n]+`{1,3} | \{{1,3}[^{}\n]{0,200}\}{1,3}
    | <!--(?:(?!<!--).)*?--> | </?(?:[A-Za-z][^<>\n]*|\d+/?)>"""  # these may hold spaces and stops
MARK = r"""</\w+> | \]\((?:[^()\s]|\([^()\s]*\))*+\) | !\[ | ["“”„«»()\[\]]
    | ^[*_~'‘]{1,3}(?=[A-Z¿¡]) | (?<=[.!?])[*_~'’]{1,3}"""  # its partner is in another sentence
STOP = r"(?<![,;:.…])(?:\.{1,3}|…) | (?<![,;:])(?:[,;:،؛؟।]|[!?]{1,20}+) | ['’]s"
END = rf"(?=(?:{MARK}|{SIGN}|{STOP}){{0,9}}+(?![^\s—{UNSPACED}]))"  # of what is between two spaces
WORD = rf"(?![a-z]+[A-Z])(?:[^\W\d_²³¼½¾{UNSPACED}]|[{ACCENTS}\u200c\u200d]){{1,50}}+"  # no iPhone
PARTS = re.compile(
    rf"""(?P<open> [*_~]{{1,3}}|['‘] ) (?P<inner> [^\s*_~].{{0,300}}? ) (?<![\s*_~])
      (?P<close> (?P=open)|’ ) (?!\w)                                         # **bold**, 'quoted'
    | (?P<mark> {MARK} | <(?P<tag>\w++)[^<>]*>(?=.{{0,300}}</(?P=tag)>) )
    | (?P<emoji> {SIGN} | (?=<)(?:{SPAN}) )
    | (?P<text> \s+ | [{UNSPACED}]+ | [—¿¡] | (?<=\d)- | (?:\.\.\.|…)(?={WORD})
      | (?: (?:[^\W\d_]\.){{2,}}+ | {WORD}(?:(?:[-–'’·…]|--|\.\.\.){WORD}){{0,9}}['’]?  # U.S., it's
          | [-–] | -- | (?![:;]-?[()])(?:{STOP}) ) {END} )
    | (?P<fixed> \d[\d,.]*+(?=(?:st|nd|rd|th|[ºª]|(?<=0)s|(?:-[a-z]{{3,}})+){END})  # 3rd, 5-star
      | (?: {SPAN} | \([^\s()]*\) | \[[^\s\[\]]*\] | [:;]-?[()] | \S )+? {END}
        (?:\ [A-Z]{{3}}(?<=\d....){END}(?!\ [A-Z]{{2}}))? )                        # 5 USD""",
    re.VERBOSE,
)


class Part(NamedTuple):
    kind: str  # "text", "mark" (a quote, bracket or tag), "emoji", "foreign" or "fixed"
    text: str


def script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]  # "LATIN", "CJK", "CYRILLIC", ...


def scan(sentence: str, scripts: set[str]) -> Iterator[Part]:
    for found in PARTS.finditer(sentence):
        letters = (c for c in found[0] if c > "\u036f" and unicodedata.category(c) in "Lu Ll Lo")
        if found["inner"]:
            yield Part("mark", found["open"])
            yield from scan(found["inner"], scripts)
            yield Part("mark", found["close"])
        else:
            is_foreign = not scripts.issuperset(map(script, letters))
            yield Part("foreign" if is_foreign else str(found.lastgroup), found[0])


def take_apart(sentence: str, scripts: set[str]) -> list[Part]:
    """Parts that add up to the sentence. Text and things alternate, so a text may be empty."""
    parts = [Part("text", "")]
    for kind, text in scan(sentence, scripts):
        if kind == "text":
            parts[-1] = Part(kind, parts[-1].text + text)
            continue
        if (
            parts[1:2]
            and parts[-1].text in ("", " ", "\xa0")
            and "mark" not in (kind, parts[-2].kind)
        ):
            gap, last = parts.pop(), parts.pop()  # neighbours, such as "5 ⏰", are one thing
            kind = min(kind, last.kind, key=["foreign", "fixed", "emoji"].index)
            text = last.text + gap.text + text
        parts += [Part(kind, text), Part("text", "")]
    return parts


def peel(parts: list[Part]) -> tuple[str, str, str]:
    """The marks and emoji that stand around a sentence, which needs words, and what is between."""

    def family(mark: str) -> str:  # what it shares with its partner
        tag = re.match(r"</?(\w+)", mark)
        return (
            tag[1]
            if tag
            else mark[0].translate(str.maketrans(")]!“”„«»‘’", "([[" + '"' * 5 + "''"))
        )

    texts = [text for _, text in parts]
    inner = [
        i
        for i, p in enumerate(parts)
        if p.kind not in ("mark", "emoji") and p.text.strip(" \xa0,.")
    ]
    inside = {family(text) for kind, text in parts[inner[0] : inner[-1]] if kind == "mark"}
    # In '"Go," he said', the first mark is needed.
    inner += [
        i for i, (kind, text) in enumerate(parts) if kind == "mark" and family(text) in inside
    ]
    first, end = min(inner), max(inner) + 1
    end += "".join(texts[end : end + 1]).strip() == "."  # its own stop
    before, core, after = map("".join, (texts[:first], texts[first:end], texts[end:]))
    start, end = len(core) - len(re.sub(r"^[,.;:]?\s+", "", core)), len(core.rstrip())
    return before + core[:start], core[start:end], core[end:] + after
