"""How good the model is: validation loss and BLEU during a run, and the test score at its end."""

import copy
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import torch
from tqdm import tqdm

from transformer import EOS, Transformer, length_buckets

from .clock import seconds_awake
from .commands import UserError, say
from .guards import NOT_FINITE
from .model_file import load_file
from .splits import Texts, evenly_spaced, texts
from .translator import BEAM, Translator
from .vocabulary import plain

try:
    import sacrebleu
except ImportError:
    sacrebleu = None  # type: ignore[assignment]

BLEU_TOKENS = {"zh": "zh", "ja": "char", "th": "char"}  # languages with no spaces between words
HAN = re.compile("[\u3400-\u9fff]")
# Thai, Lao, Tibetan, Burmese, Khmer and kana
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff]")


def bleu_tokens(to: str, references: Sequence[str]) -> str | None:
    """How BLEU is to cut the text. A language has many codes, so its script has the last word."""
    text = "".join(references)
    han, unspaced = len(HAN.findall(text)), len(UNSPACED.findall(text))
    if 3 * (han + unspaced) > sum(map(str.isalpha, text)):
        return BLEU_TOKENS.get(to, "char" if 10 * unspaced > han else "zh")
    return BLEU_TOKENS.get(to)


def score(
    translator: Translator, pairs: Texts, to: str, beam: int, bar: bool = False
) -> tuple[Texts, dict[str, Any]]:
    """Translate the first of each pair: sources with their translations, and sacreBLEU's scores."""
    sources, references = zip(*pairs, strict=True)
    outputs, size = list[str](), 200 if bar else len(pairs)
    with tqdm(total=len(pairs), file=sys.stdout, leave=False, disable=not bar) as progress:
        for start in range(0, len(pairs), size):
            part = sources[start : start + size]
            outputs += translator.translate_sentences(part, to=to, beam=beam)
            progress.update(len(part))
    scores: dict[str, Any] = {}
    if sacrebleu:
        bleu = sacrebleu.BLEU(force=True, tokenize=bleu_tokens(to, references))
        scores["bleu"] = bleu.corpus_score(outputs, [references]).score
        scores["chrf"] = sacrebleu.CHRF().corpus_score(outputs, [references]).score
        scores["signature"] = str(bleu.get_signature())
    return list(zip(sources, outputs, strict=True)), scores


def examples(outputs: Texts) -> Texts:
    """Three sources with their translations: if there are any, those that are easy to take in."""
    return sorted(outputs, key=lambda pair: not 15 < len(pair[0]) < 60)[:3]


class Scorer:
    def __init__(self, run: Any) -> None:
        self.run = run
        self.tokenizer = run.corpus.tokenizer()

    def translator(self, model: Transformer) -> Translator:
        """A copy of the model, for decoding. MPS would keep a graph for each shape: use the CPU."""
        s, device, corpus = self.run.settings, self.run.device, self.run.corpus
        model = copy.deepcopy(model).to("cpu" if device.type == "mps" else device).eval()
        targets = [s.target, s.source] if s.both_directions else [s.target]
        # Longer sentences than 99.9% of those in training are better translated in parts.
        lengths = corpus.pairs.lengths[:, 0]
        practised = max(24, int((lengths.bincount().cumsum(0) < 0.999 * len(lengths)).sum()))
        practised = max(practised, corpus.facts.get("max_length", 0))  # of --init's model
        habits = corpus.facts["habits"]
        return Translator(model, self.tokenizer, s.source, targets, practised, habits)

    def clip(self, text: str) -> str:
        """One enormous row would stall an evaluation for minutes, so the model sees its start."""
        limit = max(256, 2 * self.run.settings.max_length)
        ids = self.tokenizer.encode(text[: 30 * limit]).ids
        is_short = len(ids) <= limit and len(text) <= 30 * limit
        return text if is_short else self.tokenizer.decode(ids[:limit])

    def directions(self, split: datasets.Dataset) -> Iterator[tuple[str, str, Texts]]:
        """For each direction: its name, the language that it writes, and the split's pairs."""
        s = self.run.settings
        pairs = list(texts(split, s))
        yield f"{s.source}-{s.target}", s.target, [(self.clip(a), b) for a, b in pairs]
        if s.both_directions:
            yield f"{s.target}-{s.source}", s.source, [(self.clip(b), a) for a, b in pairs]

    @torch.no_grad()
    def validation_loss(self, translator: Translator, pairs: Texts, to: str) -> float:
        """The unsmoothed loss per token: the logarithm of the perplexity."""
        sources = [translator.encode(a, to) for a, _ in pairs]
        targets = [[*self.tokenizer.encode(plain(self.clip(b))).ids, EOS] for _, b in pairs]
        lengths = torch.tensor([[len(a), len(b)] for a, b in zip(sources, targets, strict=True)])
        total = 0.0
        for rows in length_buckets(lengths, batch_tokens=self.run.settings.batch_tokens, seed=0):
            batch = [translator.pad([side[row] for row in rows]) for side in (sources, targets)]
            total += self.run.loss(translator.model, *batch)[1].item()
        if not math.isfinite(total):
            raise UserError(NOT_FINITE)
        return total / int(lengths[:, 1].sum())

    def sample(self) -> datasets.Dataset:
        split = self.run.corpus.splits["validation"]
        return evenly_spaced(split, self.run.settings.eval_sentences or len(split))

    def validate(self) -> dict[str, float]:
        """Score some validation sentences, and show a few. Higher is better, so loss is negated."""
        began, translator, sample = seconds_awake(), self.translator(self.run.model), self.sample()
        scores: Any = Counter()  # summed over the directions
        for name, to, pairs in self.directions(sample):
            scores.update(self.evaluate_direction(translator, name, to, pairs))
        self.plan_evaluation(len(sample) * len(translator.targets), seconds_awake() - began)
        if self.run.device.type == "mps":
            torch.mps.empty_cache()
        return dict(scores)

    def evaluate(self) -> None:
        """For loops that leave train()'s decisions to this one call, as its older copies do."""
        self.run.guard.stop_if_diverged()
        if self.run.state.is_best(scores := type(self).validate(self)):
            self.run.saver.keep_best(scores)

    def evaluate_direction(
        self, translator: Translator, name: str, to: str, pairs: Texts
    ) -> dict[str, float]:
        loss = self.validation_loss(translator, pairs, to)
        outputs, found = score(translator, pairs, to, beam=1)
        shown = examples(outputs)
        row = dict(direction=name, validation_loss=loss, samples=shown, **found)
        self.run.logbook.write("validation", **row)
        bleu = f", greedy BLEU {found['bleu']:.1f}" if found else ""
        say(f"Validation {name} at step {self.run.state.steps}: loss {loss:.3f}{bleu}")
        for source, output in shown:
            say(f"    {source[:60]!r} -> {output[:80]!r}")
            if not self.run.state.best:  # the first evaluation
                say(f"        reference: {dict(pairs)[source][:80]!r}")
        return {"bleu": found["bleu"], "loss": -loss} if found else {"loss": -loss}

    def plan_evaluation(self, sentences: int, seconds: float) -> None:
        """Tell the state what an evaluation costs: it is worth 25 times as much training."""
        run, cost = self.run, {"seconds": 25 * seconds}
        if run.state.unit != "seconds" and run.device.type == "cpu":  # the clock would not repeat
            cost = {"epochs": 50 * sentences / len(run.corpus.pairs.lengths)}
        run.state.plan_evaluation(cost)

    def test(self) -> None:
        """Score the best model on the whole test split, with translate.py's default search."""
        if not sacrebleu:
            return
        splits, best = self.run.corpus.splits, copy.deepcopy(self.run.model)
        split = "test" if "test" in splits else "validation"
        best.load_state_dict(load_file(self.run.saver.folder / "model.pt")["weights"])
        translator = self.translator(best)
        for name, to, pairs in self.directions(splits[split]):
            say(f"Translating {len(pairs):,} {split} sentences with the best model ...")
            _, found = score(translator, pairs, to, BEAM, bar=sys.stdout.isatty())
            self.run.logbook.write("final", direction=name, split=split, **found)
            say(f"{split.title()} {name}: BLEU {found['bleu']:.2f}, chrF {found['chrf']:.2f}")
            say(f"    beam {BEAM}, {found['signature']}")
