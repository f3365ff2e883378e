"""A corpus as token ids: filtered, encoded once, and kept on disk as one long row."""

import functools
import random
from array import array
from collections import Counter
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch
from tokenizers import Tokenizer

from transformer import EOS

from .batches import Pairs
from .commands import UserError, say
from .filters import Filter, report_dropped, ways_to_keep
from .habits import writing_habits
from .hub import Splits
from .model_file import EVERYDAY, FORMAT, load_file, load_model, load_resume, save
from .settings import TOY, Settings
from .splits import Texts, cache_folder, checksum, evenly_spaced, load_splits, texts
from .vocabulary import TO_SOURCE, TO_TARGET, load_tokenizer, plain, train_tokenizer

CACHE_VERSION = 2  # raise it whenever the filters, the habits or the cache's layout change
CACHE_DEPENDS_ON = """source target both_directions max_pairs max_length max_ratio drop_repeats
    drop_copies validation"""
SAMPLE_SIZE = 100_000  # pairs enough to learn a tokenizer and a language's habits from


class Corpus(NamedTuple):
    splits: Splits  # the text
    pairs: Pairs  # the training split, encoded
    facts: dict[str, Any]  # see the end of write_cache()

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.facts["tokenizer"])


def sample_pairs(splits: Splits, s: Settings) -> Texts:
    if not len(splits["train"]):
        raise UserError(f"{s.data} has no training pairs")
    return [(plain(a), plain(b)) for a, b in texts(evenly_spaced(splits["train"], SAMPLE_SIZE), s)]


def general_pairs(count: int, s: Settings) -> Texts:
    """Everyday pairs to mix into a fine-tuning, so that the model forgets less of its old skill."""
    rows = [line.split("\t") for line in EVERYDAY.read_text(encoding="utf-8").splitlines()[2:]]
    chosen = random.Random(0).sample(rows, min(count, len(rows)))
    return [(en, es) if s.source == "en" else (es, en) for en, es in chosen]


def inheritance(splits: Splits, s: Settings) -> dict[str, Any]:
    """The tokenizer, which a run keeps for good; and what else a fine-tuning starts with."""
    if inherited := (stored := load_resume(Path(s.out))).get("inherited"):
        return inherited
    if s.init:
        first = load_model(s.init)
        taken = {name: first[name] for name in ("tokenizer", "max_length")}
        if len(splits["train"]) < SAMPLE_SIZE:  # a large corpus teaches its own
            taken["habits"] = first["habits"]
        return taken | {"general": general_pairs(int(s.general * len(splits["train"])), s)}
    if stored:  # by an earlier release, which kept the tokenizer only in model.pt
        with suppress(UserError):
            return {"tokenizer": load_model(s.out)["tokenizer"]}
    sample = sample_pairs(splits, s)
    sentences = [text[:2000] for pair in sample for text in pair]
    min_count = s.min_count * len(sample) // len(splits["train"])
    return {"tokenizer": train_tokenizer(sentences, s.vocab_size, min_count).to_str()}


def write_cache(splits: Splits, s: Settings, folder: Path, inherited: Any = None) -> None:
    """Filter and encode the training pairs, straight to disk."""
    inherited, sample = inherited or inheritance(splits, s), sample_pairs(splits, s)
    tokenizer = load_tokenizer(inherited["tokenizer"])
    # No token crosses a space, so a word need be encoded only once. That is several times faster.
    word_ids = functools.lru_cache(2**18)(lambda word: tokenizer.encode(word).ids)

    def encode(text: str) -> list[int]:
        return [token for word in text.split() for token in word_ids(word)] + [EOS]

    held = [pair for name in splits if name != "train" for pair in texts(splits[name], s)]
    dropped: Counter[str] = Counter()  # of the corpus's own pairs, not the general ones
    lengths, own = array("i"), len(splits["train"])
    with open(folder / "ids.bin", "wb") as file, closing(Filter(s, held)) as filters:
        pairs = chain(texts(splits["train"], s), inherited.get("general", []))
        for row, (a, b) in enumerate(pairs):
            a, b = plain(a), plain(b)
            a_ids, b_ids = encode(a), encode(b)
            if reason := filters.reason_to_drop(a, b, [len(a_ids), len(b_ids)]):
                dropped.update([reason] if row < own else [])
            else:  # each sentence starts with the tag that asks for the other one
                file.write(array("i", [TO_TARGET, *a_ids, TO_SOURCE, *b_ids]))
                lengths.extend([len(a_ids) + 1, len(b_ids) + 1])
    if dropped.total() == own:
        cause = f"no training pair is left; dropped: {dict(dropped)}"
        raise UserError(cause + ways_to_keep(dropped))
    sources, targets = [a for a, _ in sample], [b for _, b in sample]
    facts = {
        "lengths": torch.frombuffer(lengths, dtype=torch.int32).view(-1, 2),
        "dropped": dict(dropped),
        "habits": {s.source: writing_habits(sources), s.target: writing_habits(targets)},
        "checksum": checksum(folder / "ids.bin"),
        "digest": checksum(folder / "ids.bin", str(held)),  # tells one corpus from another
    }
    save({"format": FORMAT, **facts, **inherited}, folder / "facts.pt")


def read_cache(folder: Path) -> dict[str, Any]:
    """The facts that write_cache() left; or nothing, if either file is missing or damaged."""
    with suppress(OSError, ValueError):
        facts = load_file(folder / "facts.pt")
        if facts["checksum"] == checksum(folder / "ids.bin"):
            return facts
    return {}


def load_corpus(s: Settings) -> Corpus:
    """Encode the corpus, unless that has been done before."""
    splits, stamp = load_splits(s)
    recipe = [getattr(s, name) for name in CACHE_DEPENDS_ON.split()]
    inherited = inheritance(splits, s)
    folder = cache_folder(f"{CACHE_VERSION} {stamp} {recipe} {inherited}")
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):  # another run may be encoding the same corpus
        if not (facts := read_cache(folder)):
            say(f"Tokenizing and encoding {len(splits['train']):,} pairs (only once) ...")
            write_cache(splits, s, folder, inherited)
            facts = load_file(folder / "facts.pt")
    facts["inherited"] = inherited  # resume.pt keeps it
    lengths = facts.pop("lengths")
    facts["tokens"] = int(lengths[:, 0 if s.both_directions else 1 :].sum())  # to be predicted
    ids = torch.from_file(str(folder / "ids.bin"), size=int(lengths.sum()), dtype=torch.int32)
    kept = len(splits["train"]) - sum(facts["dropped"].values())
    report_dropped(kept, facts["dropped"], len(splits["validation"]))
    if inherited.get("general"):
        say(f"Mixed in: {len(lengths) - kept:,} everyday pairs (--general)")
    if len(lengths) < 10_000 and not s.init and s.data != TOY:
        say("So few pairs cannot teach a language. To start from a trained model, use --init.")
    return Corpus(splits, Pairs(ids, lengths, s.both_directions), facts)
