"""A corpus as token ids: filtered, encoded once, and kept on disk as one long row."""

import functools
import hashlib
from array import array
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import filelock
import torch
from tokenizers import Tokenizer

from transformer import EOS

from .batches import Pairs
from .log import say
from .model_file import save
from .pasted_text import writing_habits
from .settings import Settings
from .splits import cache_folder, evenly_spaced, load_splits, texts
from .vocabulary import TO_SOURCE, TO_TARGET, load_tokenizer, plain, train_tokenizer

CACHE_VERSION = 1  # raise it whenever the tokenizer, the filters or the cache's layout change


class Corpus(NamedTuple):
    splits: dict[str, datasets.Dataset]  # the text
    pairs: Pairs  # the training split, encoded
    facts: dict[str, Any]  # see the end of write_cache()

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.facts["tokenizer"])


def reason_to_drop(s: Settings, pair: tuple[str, str], lengths: list[int]) -> str:
    """Why a pair, with these numbers of tokens, is no good for training; or nothing."""
    short, long = sorted(lengths)
    if not all(pair):
        return "empty"
    if long > s.max_length:
        return "too long"
    if long > 2 * short + 10:  # most likely not translations of each other
        return "mismatched in length"
    return ""


def write_cache(splits: dict[str, datasets.Dataset], s: Settings, folder: Path) -> None:
    """Train the tokenizer; then filter and encode the training pairs, straight to disk."""
    sample = [(plain(a), plain(b)) for a, b in texts(evenly_spaced(splits["train"], 100_000), s)]
    tokenizer = train_tokenizer([text[:2000] for pair in sample for text in pair], s.vocab_size)
    # No token crosses a space, so a word need be encoded only once. That is several times faster.
    word_ids = functools.lru_cache(2**18)(lambda word: tokenizer.encode(word).ids)

    def encode(text: str) -> list[int]:
        return [token for word in text.split() for token in word_ids(word)] + [EOS]

    held = [pair for name in splits if name != "train" for pair in texts(splits[name], s)]
    held_sources = {plain(a).lower() for a, _ in held}
    held_targets = {plain(b).lower() for _, b in held if s.both_directions}
    dropped: Counter[str] = Counter()
    lengths, digest = array("i"), hashlib.sha256(str(held).encode())
    with open(folder / "ids.bin", "wb") as file:
        for a, b in texts(splits["train"], s):
            a, b = plain(a), plain(b)
            a_ids, b_ids = encode(a), encode(b)
            if reason := reason_to_drop(s, (a, b), [len(a_ids), len(b_ids)]):
                dropped[reason] += 1
            elif a.lower() in held_sources or b.lower() in held_targets:
                dropped["held out"] += 1
            else:  # each sentence starts with the tag that asks for the other one
                ids = array("i", [TO_TARGET, *a_ids, TO_SOURCE, *b_ids])
                file.write(ids)
                digest.update(ids)
                lengths.extend([len(a_ids) + 1, len(b_ids) + 1])
    if not lengths:
        raise ValueError(f"no training pair is left; dropped: {dict(dropped)}")
    languages = enumerate([s.source, s.target])
    facts = {
        "lengths": torch.frombuffer(lengths, dtype=torch.int32).view(-1, 2),
        "dropped": dict(dropped),
        "digest": digest.hexdigest(),  # tells one corpus from another, wherever it is stored
        "tokenizer": tokenizer.to_str(),
        "habits": {
            name: writing_habits([pair[side] for pair in sample]) for side, name in languages
        },
    }
    save(facts, folder / "facts.pt")


def load_corpus(s: Settings) -> Corpus:
    """Encode the corpus, unless that has been done before."""
    splits, stamp = load_splits(s)
    recipe = CACHE_VERSION, s.source, s.target, s.both_directions, s.vocab_size, s.max_length
    folder = cache_folder(f"{stamp} {recipe} {s.max_pairs}")
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock"):  # another run may be encoding the same corpus
        if not (folder / "facts.pt").exists():  # it is written last
            say(f"Training a tokenizer and encoding {len(splits['train']):,} pairs (only once) ...")
            write_cache(splits, s, folder)
    facts = torch.load(folder / "facts.pt", weights_only=True)
    lengths = facts.pop("lengths")
    ids = torch.from_file(str(folder / "ids.bin"), size=int(lengths.sum()), dtype=torch.int32)
    dropped = ", ".join(f"{count:,} {why}" for why, count in sorted(facts["dropped"].items()))
    say(f"{len(lengths):,} training pairs; dropped: {dropped or 'none'}")
    return Corpus(splits, Pairs(ids, lengths, s.both_directions), facts)
