"""A trained model with its tokenizer: text in, text out."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer

from transformer import (
    EOS,
    PAD,
    Config,
    Transformer,
    beam_search,
    greedy_search,
    length_limits,
    pick_device,
    pick_precision,
    shift_right,
)

from .commands import UserError, check_encoding, checking_flags, complain
from .habits import Habits
from .model_file import MODEL_FACTS, load_model
from .pasted_text import CutShort, Editor
from .vocabulary import TAGS, load_tokenizer, plain

BEAM = 4
ALPHA = 1.0  # of the length penalty; at the paper's 0.6, our small models' sentences fall short
SURE = 5  # nats; by less than this, a text may seem to be in the other language and not be


@dataclass(repr=False)
class Translator(Editor):
    model: Transformer
    tokenizer: Tokenizer
    source: str  # the language that the run translated from
    targets: list[str]  # the languages that it writes: the run's target, and perhaps its source
    max_length: int  # in tokens; it has had next to no practice on longer sentences
    habits: dict[str, Habits]  # for each language that it reads

    def translate_sentences(
        self, sentences: Sequence[str], *, to: str | None = None, beam: int = BEAM
    ) -> list[str]:
        """Translate each sentence whole, as it is. Every translation takes these three steps."""
        self.direction(to)
        # 1. Text to ids: "The house" -> [388, 1042, EOS]
        sources = [self.encode(sentence, to) for sentence in sentences]
        # 2. Search for the likeliest ids in the other language: beam_search() of transformer.py
        targets = self.search_in_batches(sources, beam)
        # 3. Ids to text
        texts = [self.decode(ids) for ids in targets]
        for i, ids in enumerate(sources):
            if len(targets[i]) >= length_limits(torch.tensor([ids])):
                texts[i] = CutShort(texts[i])
        return texts

    def translate(
        self,
        texts: Sequence[str],
        *,
        to: str | None = None,
        beam: int = BEAM,
        warn: Callable[[str], None] = complain,
        first_line: int = 1,
    ) -> list[str]:
        """Translate text as people write it: words, sentences or paragraphs."""
        translate = partial(self.translate_sentences, to=to, beam=beam)
        return self.by_sentence(texts, to, translate, warn=warn, first_line=first_line)

    @classmethod
    def load(cls, path: str | Path, device: str = "auto", *, half: bool = False) -> "Translator":
        """Load a model.pt, or the one in a run folder. `half` asks for 16 bits, if native."""
        saved = load_model(path)
        with checking_flags():
            place = pick_device(device)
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

    def __repr__(self) -> str:
        ways = ", ".join(f"{self.reads(to)} to {to}" for to in self.targets)
        size = sum(parameter.numel() for parameter in self.model.parameters())
        return f"<Translator: {ways}; {size:,} parameters on {self.model.embedding.table.device}>"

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
        check_encoding(sentence)
        tag = [TAGS[self.direction(to)]] if len(self.targets) > 1 else []
        return [*tag, *self.tokenizer.encode(plain(sentence)).ids, EOS]

    def decode(self, ids: list[int]) -> str:
        """One line. A model can write any bytes, also control codes and half a character."""
        text = re.sub(r"(?!\s)[\0-\x1f\x7f-\x9f\ufffd]", "", self.tokenizer.decode(ids))
        return " ".join(text.split())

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

    @torch.inference_mode()
    def likelier_direction(self, texts: Sequence[str], to: str | None = None) -> str | None:
        """The other language, if the first texts seem to be in the one that they should become.

        Given an empty source, the decoder is a language model of whatever its tag asks for.
        """
        asked, other = self.targets[self.direction(to)], self.reads(to)
        sample = "\n".join([text[:200] for text in texts if text.strip()][:5])
        pieces = [p for p, is_language in self.split(sample, self.habits[other]) if is_language]
        if len(self.targets) < 2 or not pieces:
            return None
        target = self.pad([self.encode(piece)[1:] for piece in pieces[:5]])  # without the tag

        def surprise(language: str) -> torch.Tensor:
            empty = self.pad([self.encode("", language)] * len(target))
            logits = self.model(empty, shift_right(target))
            return F.cross_entropy(logits.mT.float(), target, ignore_index=PAD, reduction="sum")

        return other if surprise(other) - surprise(asked) > SURE else None
