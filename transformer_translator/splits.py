"""A corpus as text: its training, validation and test rows."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import datasets

from .settings import Settings

Texts = list[tuple[str, str]]
NOT_DATA = re.compile(r"^\.|\.pt$|\.tmp$|^log\.jsonl$")  # a run may live beside its corpus


def load_splits(s: Settings) -> tuple[dict[str, datasets.Dataset], str]:
    """The corpus, and a stamp that changes when it does."""
    path = Path(s.data)
    if path.is_file() or (path / f"train.{s.source}").exists():
        convert = f'transformer-prepare "{path}" --source {s.source} --target {s.target}'
        raise ValueError(f"convert {path} first, then use --data corpus:\n{convert} --out corpus")
    # For a folder, datasets reuses its cache even if the files have changed; so give it a new one.
    files = sorted(f for f in path.rglob("*") if f.is_file() and not NOT_DATA.search(f.name))
    stamp = str([(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files])
    cache = str(cache_folder(stamp)) if path.is_dir() else None
    ways_out = "\nUse --data FOLDER for a local corpus, or try --preset smoke."
    for languages in sorted([(s.source, s.target), (s.target, s.source)]):  # OPUS has only "de-en"
        try:
            splits = dict(datasets.load_dataset(s.data, "-".join(languages), cache_dir=cache))
            break
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            cause = f"cannot read {s.data}: {str(error.__cause__ or error).splitlines()[0]}"
            if "BuilderConfig" in str(error):
                known = ", ".join(re.findall(r"'(\S+)'", str(error).partition("Available")[2]))
                cause = f"{s.data} has no pair {s.source}-{s.target}; it has {known}"
                continue
            if isinstance(error, datasets.exceptions.DatasetNotFoundError):
                cause = f"{s.data} is neither a folder here nor a data set on the Hub"
            elif not path.is_dir():
                cause = f"cannot reach the Hub for {s.data}, and no folder here has that name"
            raise ValueError(cause + ways_out) from error
    else:
        raise ValueError(cause + ways_out)
    if "train" not in splits or "translation" not in splits["train"].column_names:
        raise ValueError(f"{s.data} has no train split of translations for this pair{ways_out}")
    if "validation" not in splits:  # these rows are then dropped from training, as held out
        splits["validation"] = evenly_spaced(
            splits["train"], min(2000, len(splits["train"]) // 20 + 1)
        )
    if 0 < s.max_pairs < len(splits["train"]):
        splits["train"] = splits["train"].select(range(s.max_pairs))
    return splits, stamp + str([split._fingerprint for split in splits.values()])


def cache_folder(key: str) -> Path:
    name = hashlib.sha256(key.encode()).hexdigest()[:20]
    return Path(datasets.config.HF_DATASETS_CACHE, "transformer-translator", name)


def evenly_spaced(split: datasets.Dataset, count: int) -> datasets.Dataset:
    """At most `count` rows from all over a split, and always the same ones."""
    count = min(count, len(split))
    return split.select([index * len(split) // count for index in range(count)])


def texts(split: datasets.Dataset, s: Settings) -> Iterator[tuple[str, str]]:
    """A split's (source, target) pairs, read some thousands at a time."""
    for chunk in split.iter(5000):
        if not {s.source, s.target} <= set(chunk["translation"][0]):
            raise ValueError(f"the rows of {s.data} do not have both {s.source} and {s.target}")
        yield from ((row[s.source] or "", row[s.target] or "") for row in chunk["translation"])
