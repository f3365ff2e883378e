"""One rule: only plain words are translated. Whatever else stands between two spaces is kept.

The patterns read a sentence's shape, in which ASCII is itself and any other character is replaced
by an example of its kind. So they hold in every script.
"""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

from tokenizers import Tokenizer

UNSPACED = "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"  # and the scripts of wide characters
SPANS = re.compile(  # these may hold spaces and stops, so they are found first
    r"""(?P<code> (?<!\w)`{1,3}[^`\n]+`{1,3} | \{{1,3}[^{}\n]{0,200}\}{1,3}
             | (?<=\d\ )[A-Z]{3}\b(?!\ [A-Z]{2}) )              # also the USD of 5 USD
    | (?P<link> !\[ | \]\((?:[^()\s]|\([^()\s]*\))*\) )
    | <!--(?:(?!<!--).)*?--> | </?(?P<tag> [A-Za-z]\w*+ | \d+(?=/?>) ) [^<>\n]*>
    | (?<=[.,;"])\[\d+\] | .\ufe0f""",  # a footnote; any sign drawn as an emoji
    re.VERBOSE,
)
PAIRED = re.compile(  # **bold** and 'quoted'; the partner may be in another sentence
    r"""(?<![^\s"(\[]) (?P<mark>[*_~]{1,3}|') (?=[^\s*_~]) .{1,300}? (?<![\s*_~])(?P=mark) (?!\w)
    | ^[*_~']{1,3} (?=[A-Z¿]) | (?<=[a-z.!?]) [*_~']{1,3} (?=\.?$)""",
    re.VERBOSE,
)
MARK, SIGN = r'«·*|["()\[\]]', "☺[☺ˆ]*"
PIECE = re.compile(  # what stands between two spaces: its core, in the punctuation of a sentence
    rf"""(?<!\S) (?=\S) (?: {MARK} | {SIGN} | ¿ | (?:\.\.\.|…)(?=[a-zA-Z]) ){{0,9}}+
    (?P<core> (?: \([^\s()]*\) | \[[^\s\[\]]*\] | [:;]-?[()] | \S )*? )
    (?: {MARK} | (?<!☺){SIGN} | 's
      | (?<![,;:.…]) (?:\.{{1,3}}|…) | (?<![,;:]) (?:[,;:]|[!?]{{1,20}}+) ){{0,9}}+ (?!\S)""",
    re.VERBOSE,
)
WORD = r"(?![a-z]+[A-Z])[A-Za-zˆ]{1,50}+"  # but not camelCase
PLAIN = re.compile(rf"{WORD}(?:(?:['…-]|--|\.\.\.){WORD})*'?|(?:[A-Za-z]\.)+[A-Za-z]|-|--|'|")
COUNTED = re.compile(r"\d[\d,.]*+(?=(?:st|nd|rd|th|(?<=0)s|(?:-[a-z]{3,})+)$)")  # 3rd, 5-star
THINGS = re.compile(rf"(?P<mark>{MARK})|[#§☺](?:[#§☺ˆ ]*[#§☺ˆ])?")  # neighbours are one thing


class Part(NamedTuple):
    kind: str  # "text", "mark" (a quote, bracket or tag), "emoji", "foreign" or "fixed"
    text: str


def script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]  # "LATIN", "CJK", "CYRILLIC", ...


def known_scripts(tokenizer: Tokenizer) -> set[str]:
    """Those that have one in 200 of the vocabulary's letters: a model has had practice in them."""
    text = " ".join(tokenizer.decode_batch([[n] for n in range(tokenizer.get_vocab_size())]))
    counts = Counter(map(script, filter(str.isalpha, text)))
    return {name for name, count in counts.items() if 200 * count > counts.total()}


def likeness(character: str, scripts: set[str]) -> str:
    """What stands for a character in a shape: § if foreign, ☺ for a sign, # for anything odd."""
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    is_wide = unicodedata.east_asian_width(character) in ("W", "F")
    if category in ("Cf", "Me") or name.startswith(("VARIATION", "EMOJI MODIFIER")):
        return "ˆ"  # it belongs to the letter or sign before it
    if category[0] in "LM":
        if character > "\u036f" and category != "Lm" and script(character) not in scripts:
            return "§"
        if is_wide or script(character) in UNSPACED:
            return "\t"  # such a word ends a piece, as a space does
        return "A" if character.isupper() else "a"
    if character.isspace() or character in "—―" or (is_wide and category[0] == "P"):
        return " "
    if re.search("COMMA$|STOP$|QUESTION MARK$|DANDA$|SEMICOLON$", name) and character != "¿":
        return ","
    usual = {"‘": "'", "’": "'", "„": '"', "¿": "¿", "¡": "¿", "…": "…", "·": "-"}
    return usual.get(character) or dict(So="☺", Pi='"', Pf='"', Pd="-", Nd="0").get(category, "#")


def shape(sentence: str, scripts: set[str]) -> str:
    """As long as the sentence, with «·· for a mark of three characters, and # for what is kept."""
    closed = set(re.findall(r"</(\w+)", sentence))

    def span(found: re.Match[str]) -> str:
        if found["link"] or found["tag"] in closed:
            return "«".ljust(len(found[0]), "·")
        return ("#" if found["code"] else "☺") * len(found[0])

    def pair(found: re.Match[str]) -> str:
        size = len(found["mark"] or found[0])
        mark = "«".ljust(size, "·")
        return mark + found[0][size:-size] + mark if found["mark"] else mark

    def piece(found: re.Match[str]) -> str:
        core, start = found["core"], found.start("core") - found.start()
        kept = len(number[0]) if (number := COUNTED.match(core)) else len(core)
        fill = "a" * len(core) if PLAIN.fullmatch(core) else ("§" if "§" in core else "#") * kept
        return found[0][:start] + fill + found[0][start + len(fill) :]

    others = {ord(c): likeness(c, scripts) for c in set(sentence) - {"\ufe0f"} if not c.isascii()}
    text = SPANS.sub(span, sentence.translate(others)).replace("\ufe0f", "ˆ")
    return PIECE.sub(piece, PAIRED.sub(pair, text))


def take_apart(sentence: str, scripts: set[str]) -> list[Part]:
    """Parts that add up to the sentence. Text and things alternate, so a text may be empty."""
    parts, done = [], 0
    for thing in THINGS.finditer(shape(sentence, scripts)):
        kind = "foreign" if "§" in thing[0] else "fixed" if "#" in thing[0] else "emoji"
        parts.append(Part("text", sentence[done : thing.start()]))
        parts.append(Part(thing.lastgroup or kind, sentence[thing.start() : thing.end()]))
        done = thing.end()
    return [*parts, Part("text", sentence[done:])]


def has_words(parts: list[Part]) -> bool:
    return any(kind == "text" and any(map(str.isalpha, text)) for kind, text in parts)


def family(mark: str) -> str:
    """What a mark shares with its partner: a tag's name, or else the opening mark."""
    if tag := re.match(r"</?(\w+)", mark):
        return tag[1]
    return {")": "(", "]": "[", "!": "["}.get(mark[0], re.sub("[“”„«»'‘’]", '"', mark))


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
    start = len(parts[first].text) - len(parts[first].text.lstrip(" \xa0,.;:"))
    start, end = start * (parts[first].kind == "text"), len(core.rstrip())
    return before + core[:start], core[start:end], core[end:] + after
