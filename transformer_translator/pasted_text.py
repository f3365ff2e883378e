"""Between text as people write it and the tidy single sentences that a model was trained on."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from tokenizers import Tokenizer

from .commands import MAX_LINE, UserError, check_encoding, complain, read_lines  # noqa: F401
from .habits import Habits, conform
from .stand_ins import ATTEMPTS, Kept, disguise, restore
from .vocabulary import plain
from .words import EMOJI, SPAN, is_foreign, outline, script, take_apart

CUT_SHORT = "the translation stopped at its length limit"
Translate = Callable[[list[str]], list[str]]

# A stop after one of these words ends no sentence.
ABBREVIATIONS = [
    *["mr", "mrs", "ms", "dr", "prof", "st", "jr", "mt", "vs", "fig", "inc", "ltd"],  # English
    *["dra", "sr", "sra", "srta", "ud", "uds", "ee", "mme", "nr"],  # Spanish, French, German
]
INITIAL = r"(?-i:[A-HJ-Z])"  # as in "J. Smith"; but "I." ends a sentence
NOT_ABBREVIATED = "".join(rf"(?<!\b{word}\.)" for word in [*ABBREVIATIONS, INITIAL])
LABEL = r"[-–—*+•>\#]+ | (?i: \(?(?:\d+|[a-z]|[ivx]+)\) | \[[ x]\] ) | (?:[a-z]|[ivx]+)\."  # a) iv.
# Text is cut at these, and they pass through untranslated.
SEPARATORS = re.compile(
    rf"""( (?<=[.!?]) (?<!\.\.) (?i: (?<!\.[a-z]\.) {NOT_ABBREVIATED} ) \s+   # not "e.g." or "Dr."
    | (?: (?<=[.!?]["'”»)]) | (?<=[^.]\.\.\.) | (?<=[^…]…) ) \s++ (?![a-z])   # "Go." He went.
    | (?<=[.!?]) (?:</\w+>|[*_“\]¹²³⁰⁴-⁹]|\[\d+\]){{1,5}} \s++ (?![a-z])      # **Go.** He went.
    | (?<=[{EMOJI}\ufe0f]) (?<![©®™]) \s++ (?=[A-Z¿¡])                        # an emoji for a stop
    | (?<=[。！？।]) (?![」』”])                                              # these need no space
    | [\t\n\v\f\r\x85\u2028\u2029]+ | (?<!\S) \|+ (?!\S)                      # lines and cells
    | (?<=\ ) [>→›] (?=\ [A-Z][a-z])                                          # File > Open
    | </? (?i:p|div|br|li|[ou]l|h[1-6]|t[dhr]) \b [^<>]{{0,300}} >            # the same in HTML
    | </\w+> (?=<\w)                                                          # <a>One</a><a>Two
    | ^\ *+ (?: (?:{LABEL})\ + )+ )                                           # lists""",
    re.VERBOSE | re.MULTILINE,
)
CUTS = re.compile(f"{SEPARATORS.pattern}\n| {SPAN}", SEPARATORS.flags)  # a span is stepped over
GOES_ON = re.compile(r"(?<=\.) [a-zà-ÿ\d]")  # "9 a. m. on Jan. 5"
# An outline without what stands around it. Its stop is its own, and so is a comma after a word.
CORE = re.compile(r"[^@\s,.;:] (?: .* [^@\s,.] )? (?: \s*\. | (?<!0), )*", re.VERBOSE | re.DOTALL)
CLAUSE = re.compile(r"(?<=[,;:])\s|(?<=[，、])")
LOOP = re.compile(r"\b([^\W\d]+(?:\W+\w+){0,3}?)(?:\W+\1\b){2,}", re.IGNORECASE)  # "no, no, no"
INVISIBLE = re.compile(  # colour codes, soft hyphens, zero-width marks. Some scripts need joiners.
    r"\x1b\[[\d;?]*[A-Za-z]|[\xad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
    r"|(?<![^\x00-\u036f])[\u200c\u200d]+"
)


class CutShort(str):
    """A translation that the search had to end at its length limit."""


class Attempt(NamedTuple):
    text: str  # the translation, with what was kept put back
    lost: list[str]
    shown: str  # the sentence as the model was given it
    kept: Kept


def visible(text: str) -> str:
    """The text as it looks: no hidden characters, and ligatures as their letters."""
    check_encoding(text)
    text = INVISIBLE.sub("", text)
    return re.sub("[\ufb00-\ufb06]", lambda joined: unicodedata.normalize("NFKC", joined[0]), text)


def tidy(translation: str, original: str) -> str:
    """Take out what the original did not have: a final stop, or words that go round in circles."""
    if plain(original)[-1].isalnum():
        translation = translation.rstrip(".。। ") or original  # "the" alone may get only a stop
    names = {word.lower(): word for word in re.findall(r"(?<= )[A-Z][a-z]{3,}\b", original)}
    translation = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), translation)  # copied
    return translation if LOOP.search(original) else LOOP.sub(r"\1", translation)


class Editor:
    """The side of a Translator that knows no model: it cuts text up, and checks what comes back."""

    tokenizer: Tokenizer
    max_length: int
    habits: dict[str, Habits]
    reads: Callable[[str | None], str]
    encode: Callable[[str], list[int]]

    @cached_property
    def scripts(self) -> set[str]:
        """Those that have one in 200 of the vocabulary's letters: the model has had practice."""
        tokens = self.tokenizer.decode_batch([[n] for n in range(self.tokenizer.get_vocab_size())])
        counts = Counter(map(script, filter(str.isalpha, "".join(tokens))))
        return {name for name, count in counts.items() if 200 * count > counts.total()}

    def conform(self, sentence: str, habits: Habits) -> str:
        usual, as_typed = conform(sentence, **habits), sentence + habits["stop"]
        if sentence.isalpha() and usual == as_typed.capitalize():  # a capital may cut up one word
            return min(usual, as_typed, key=lambda text: len(self.encode(text)))
        return usual

    def split(self, text: str, habits: Habits) -> Iterator[tuple[str, bool]]:
        """Cut text into pieces that add up to it, and say for each whether it is language."""
        start = 0
        for cut in CUTS.finditer(text):
            # Whoever gave this sentence a capital would have given the next one too.
            is_abbreviation = GOES_ON.match(text, cut.start()) and not text[start].islower()
            if cut[1] is not None and not is_abbreviation:
                yield from [*self.halve(text[start : cut.start()], habits), (cut[1], False)]
                start = cut.end()
        yield from self.halve(text[start:], habits)

    def halve(self, sentence: str, habits: Habits) -> Iterator[tuple[str, bool]]:
        """Peel a sentence. If it is too long, cut it near the middle, after a clause or a word."""
        parts = take_apart(sentence, self.scripts)
        if not any(kind == "text" and any(map(str.isalpha, text)) for kind, text in parts):
            yield sentence, False
            return
        shape = outline(parts)
        start, end = next(CORE.finditer(shape)).span()
        if end - start < len(sentence):
            inner = self.halve(sentence[start:end], habits)
            yield from [(sentence[:start], False), *inner, (sentence[end:], False)]
            return
        length = len(self.encode(self.conform(disguise(parts)[0], habits)))
        if length <= self.max_length or len(sentence) < 4:
            yield sentence, True
            return
        middle, quarter = len(sentence) // 2, len(sentence) // 4
        clauses = list(CLAUSE.finditer(shape, quarter, 3 * quarter))
        cuts = [cut.span() for cut in clauses or re.finditer(r"\s", shape)] or [(middle, middle)]
        start, end = min(cuts, key=lambda cut: abs(cut[0] - middle))
        yield from self.halve(sentence[:start], habits)
        yield sentence[start:end], False
        yield from self.halve(sentence[end:], habits)

    def attempts(self, sentences: list[str], habits: Habits, translate: Translate) -> list[Attempt]:
        """For each sentence, the first attempt that loses nothing, or else the best of a few."""
        best: dict[int, Attempt] = {}
        for number in range(ATTEMPTS):
            waiting = [i for i in range(len(sentences)) if i not in best or best[i].lost]
            drafts = {i: disguise(take_apart(sentences[i], self.scripts), number) for i in waiting}
            shown = {i: self.conform(draft, habits) for i, (draft, _) in drafts.items()}
            for i, output in zip(waiting, translate(list(shown.values())), strict=True):
                draft, kept = drafts[i]
                text, lost = restore(tidy(output, draft), kept)
                if i not in best or len(lost) < len(best[i].lost):
                    text = CutShort(text) if isinstance(output, CutShort) else text
                    best[i] = Attempt(text, lost, shown[i], kept)
        return list(best.values())

    def with_stand_ins(
        self, sentences: list[str], habits: Habits, translate: Translate
    ) -> list[tuple[str, list[str]]]:
        return [(done.text, done.lost) for done in self.attempts(sentences, habits, translate)]

    def by_sentence(
        self,
        texts: Sequence[str],
        to: str | None,
        translate: Translate,
        *,
        warn: Callable[[str], None] = complain,
        first_line: int = 1,
    ) -> list[str]:
        """Cut texts into sentences, have them all translated at once, and put them back."""
        if isinstance(texts, str):
            raise TypeError('translate takes a list of texts: translate(["..."])')
        if any(len(text) > MAX_LINE for text in texts):
            raise UserError(f"a text has over {MAX_LINE:,} characters; split it into paragraphs")
        habits = self.habits[self.reads(to)]
        split = [list(self.split(visible(text), habits)) for text in texts]
        sentences = [piece for pieces in split for piece, is_language in pieces if is_language]
        translations, results = iter(self.with_stand_ins(sentences, habits, translate)), []
        for line, pieces in enumerate(split, first_line):
            done = [next(translations) if is_language else (p, []) for p, is_language in pieces]
            results.append("".join(text for text, _ in done))
            if lost := [thing for _, things in done for thing in things]:
                warn(f"line {line}: the translation lost or repeated {'  '.join(lost)}")
            if any(isinstance(text, CutShort) for text, _ in done):
                warn(f"line {line}: {CUT_SHORT}")
            if any(is_foreign(piece, self.scripts) for piece, _ in pieces):
                warn(f"line {line}: text in a script that this model never saw is copied")
        return results
