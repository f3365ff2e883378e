"""A trained model with its tokenizer: text in, text out."""

import itertools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch
from tokenizers import Tokenizer

from transformer import (
    EOS,
    PAD,
    Config,
    Transformer,
    beam_search,
    greedy_search,
    pick_device,
    pick_precision,
)

from .commands import UserError
from .model_file import MODEL_FACTS, load_model
from .pasted_text import MAX_LINE, SEPARATORS, Habits, conform, tidy, visible, without_title_case
from .stand_ins import ATTEMPTS, disguise, has_words, known_scripts, peel, restore, take_apart
from .vocabulary import TAGS, load_tokenizer, plain

BEAM = 4
ALPHA = 1.0  # of the length penalty; at the paper's 0.6, our small models' sentences fall short
Translate = Callable[[list[str]], list[str]]


def complain(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


@dataclass
class Translator:
    model: Transformer
    tokenizer: Tokenizer
    source: str  # the language that the run translated from
    targets: list[str]  # the languages that it writes: the run's target, and perhaps its source
    max_length: int  # in tokens; it has had next to no practice on longer sentences
    habits: dict[str, Habits]  # for each language that it reads

    @classmethod
    def load(cls, path: str | Path, device: str = "auto", *, half: bool = False) -> "Translator":
        """Load a model.pt, or the one in a run folder. `half` asks for 16 bits, if native."""
        saved, place = load_model(path), pick_device(device)
        if device == "auto" and place.type == "mps":  # it compiles and keeps a graph per shape,
            place = torch.device("cpu")  # and every step of decoding has a new shape
        try:
            model = Transformer(Config(**saved["config"]))
            model.load_state_dict(saved["weights"])
            facts = {name: saved[name] for name in MODEL_FACTS}
            tokenizer = load_tokenizer(saved["tokenizer"])
        except Exception as error:
            raise UserError(f"{path} is not a whole model; use a run's model.pt") from error
        precision = pick_precision(place) if half else torch.float32
        return cls(model.to(place, precision).eval(), tokenizer, **facts)

    def direction(self, to: str | None) -> int:
        """0 for the run's source into its target, 1 for the way back."""
        languages = [language.lower() for language in self.targets]
        if to is not None and to.lower() not in languages:
            raise UserError(f"this model translates into {' and '.join(self.targets)}, not {to}")
        return 0 if to is None else languages.index(to.lower())

    def reads(self, to: str | None) -> str:
        return [self.source, *self.targets][self.direction(to)]

    def encode(self, sentence: str, to: str | None = None) -> list[int]:
        """The encoder's input: the direction's tag if there is a choice, the tokens, and EOS."""
        if re.search("[\udc80-\udcff]", sentence):  # how Python hands over undecodable bytes
            raise UserError("the text is not UTF-8; set your terminal's encoding to UTF-8")
        tag = [TAGS[self.direction(to)]] if len(self.targets) > 1 else []
        return [*tag, *self.tokenizer.encode(plain(sentence)).ids, EOS]

    def decode(self, ids: list[int]) -> str:
        return " ".join(self.tokenizer.decode(ids).split())  # never a line break

    def pad(self, rows: list[list[int]]) -> torch.Tensor:
        width, device = max(map(len, rows)), self.model.embedding.table.device
        return torch.tensor([row + [PAD] * (width - len(row)) for row in rows], device=device)

    def search(self, source: torch.Tensor, beam: int) -> list[list[int]]:
        if beam == 1:
            return greedy_search(self.model, source)
        return beam_search(self.model, source, beam=beam, alpha=ALPHA)

    def search_in_batches(self, sources: list[list[int]], beam: int) -> list[list[int]]:
        """search() for any number of encoded sentences. A blank one gets no tokens."""
        if not 1 <= beam <= 100:
            raise UserError(f"the beam must be from 1 to 100, not {beam}")
        blank = len(self.encode(""))
        waiting = [i for i, ids in enumerate(sources) if len(ids) > blank]
        waiting.sort(key=lambda i: len(sources[i]))  # similar lengths need little padding
        targets: list[list[int]] = [[] for _ in sources]
        while waiting:
            longest = len(sources[waiting[-1]])
            beams = min(512, 8192 // longest)  # so many at once, which bounds the memory
            size = max(1, beams // beam)
            waiting, batch = waiting[:-size], waiting[-size:]
            outputs = self.search(self.pad([sources[i] for i in batch]), beam)
            for i, output in zip(batch, outputs, strict=True):
                targets[i] = output
        return targets

    def translate_sentences(
        self, sentences: Sequence[str], *, to: str | None = None, beam: int = BEAM
    ) -> list[str]:
        """Translate each sentence whole, as it is."""
        self.direction(to)
        sources = [self.encode(sentence, to) for sentence in sentences]
        return [self.decode(ids) for ids in self.search_in_batches(sources, beam)]

    def translate(
        self,
        texts: Sequence[str],
        *,
        to: str | None = None,
        beam: int = BEAM,
        warn: Callable[[str], None] = complain,
    ) -> list[str]:
        """Translate text as people write it: words, sentences or paragraphs."""
        translate = partial(self.translate_sentences, to=to, beam=beam)
        return self.by_sentence(texts, to, translate, warn=warn)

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
            if lost := [thing for _, missing in done for thing in missing]:
                warn(f"line {line}: the translation lost or repeated {'  '.join(lost)}")
            parts = (part for piece, _ in pieces for part in take_apart(piece, self.scripts))
            if any(part.kind == "foreign" for part in parts):
                warn(f"line {line}: text in a script that this model never saw is copied")
        return results

    def with_stand_ins(
        self, sentences: list[str], habits: Habits, translate: Translate
    ) -> list[tuple[str, list[str]]]:
        """Each sentence's translation, and what it lacks after the best of a few attempts."""
        parts = [take_apart(sentence, self.scripts) for sentence in sentences]
        best: dict[int, tuple[str, list[str]]] = {}
        for attempt in range(ATTEMPTS):
            waiting = [i for i in range(len(parts)) if i not in best or best[i][1]]
            drafts = [disguise(parts[i], attempt) for i in waiting]
            outputs = translate([self.conform(shown, habits) for shown, _ in drafts])
            for i, (shown, kept), output in zip(waiting, drafts, outputs, strict=True):
                found = restore(tidy(output, shown), kept)
                best[i] = min(found, best.get(i, found), key=lambda result: len(result[1]))
        return list(best.values())

    @cached_property
    def scripts(self) -> set[str]:
        return known_scripts(self.tokenizer)

    def conform(self, sentence: str, habits: Habits) -> str:
        if sentence.isalpha() and sentence.islower():  # a lone word, which a capital may cut up
            if len(self.encode(sentence)) < len(self.encode(sentence.capitalize())):
                return sentence + habits["stop"]
        return conform(without_title_case(sentence, self.tokenizer, habits["spellings"]), **habits)

    def split(self, text: str, habits: Habits) -> Iterator[tuple[str, bool]]:
        """Cut text into pieces that add up to it, and say for each whether it is language."""
        for index, piece in enumerate(SEPARATORS.split(text)):  # every other one is a separator
            yield from [(piece, False)] if index % 2 else self.halve(piece, habits)

    def halve(self, sentence: str, habits: Habits) -> Iterator[tuple[str, bool]]:
        """Cut a sentence that is too long near its middle: after a clause, else after a word."""
        if not has_words(parts := take_apart(sentence, self.scripts)):
            yield sentence, False
            return
        before, core, after = peel(parts)
        if core != sentence:
            yield from [(before, False), *self.halve(core, habits), (after, False)]
            return
        length = len(self.encode(self.conform(disguise(parts)[0], habits)))
        if length <= self.max_length or len(sentence) < 4:
            yield sentence, True
            return
        middle, quarter = len(sentence) // 2, len(sentence) // 4
        for gap in r"(?<=[,;:])\s|(?<=[，、])", r"\s", "":
            if cuts := list(re.compile(gap).finditer(sentence, quarter, 3 * quarter)):
                break
        start, end = min(cuts, key=lambda cut: abs(cut.start() - middle)).span()
        edges = itertools.pairwise(itertools.accumulate([0, *(len(part.text) for part in parts)]))
        for part, (left, right) in zip(parts, edges, strict=True):
            if part.kind != "text" and left < start < right:  # beside an address, not through it
                start = end = left or right
        yield from self.halve(sentence[:start], habits)
        yield sentence[start:end], False
        yield from self.halve(sentence[end:], habits)
