"""A corpus as text: its training, validation and test rows."""

import contextlib
import glob
import hashlib
import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import datasets
import filelock

from .commands import UserError, say
from .headings import find_keys
from .hub import WAYS_OUT, is_in_hub_layout, load_from_hub
from .own_corpus import NOT_DATA, find_splits, list_unread, write_corpus
from .settings import Settings
from .tables import Reading

Texts = list[tuple[str, str]]
READER_VERSION = 2  # raise it whenever the same files would give other pairs


def corpus_files(path: Path, pattern: str) -> list[Path]:
    found = [path, *path.glob(pattern)]
    return sorted(f for f in found if f.is_file() and (f == path or not NOT_DATA.search(f.name)))


def load_splits(s: Settings) -> tuple[dict[str, datasets.Dataset], str]:
    """The corpus, and a stamp that changes when it does."""
    path, name = Path(s.data), s.data
    is_own = path.exists() and not (path.is_dir() and is_in_hub_layout(path))
    files = corpus_files(path, "*" if is_own else "**/*")
    stamp = str([(f.resolve(), f.stat().st_size, f.stat().st_mtime_ns) for f in files])
    if is_own:
        stamp += f" {READER_VERSION} {s.source} {s.target}"
    # For a folder, datasets reuses its cache even if the files have changed; so give it a new one.
    cache = cache_folder(stamp)
    if is_own:
        name = str(convert(path, s, cache))
    elif path.is_dir() and glob.escape(str(path.resolve())) != str(path.resolve()):
        name = str(cache / "copy")  # datasets would take "corpus [v2]" for a pattern
        shutil.copytree(path, name, dirs_exist_ok=True)
    splits = load_from_hub(name, s, str(cache) if path.exists() else None)
    if path.is_dir() and not is_own:
        config = datasets.load_dataset_builder(name, [*splits.values()][0].config_name).config
        used = map(Path, chain(*config.data_files.values(), [Path(name, "README.md").resolve()]))
        say(list_unread(Path(name).resolve(), used), end="")
    if named := [split for split in s.validation.split(",") if split in splits]:
        splits = {"validation" if key == named[0] else key: rows for key, rows in splits.items()}
    if "train" not in splits:
        cause = f"{s.data} has no train split for {s.source}-{s.target}, only {', '.join(splits)}"
        raise UserError(f"{cause}. OPUS-100 has them only for pairs with English.{WAYS_OUT}")
    if "validation" not in splits:  # these rows are then dropped from training, as held out
        count = min(2000, len(splits["train"]) // 20 + 1)
        splits["validation"] = evenly_spaced(splits["train"], count)
    if 0 < s.max_pairs < len(splits["train"]):
        splits["train"] = splits["train"].select(range(s.max_pairs))
    return splits, stamp + str([split._fingerprint for split in splits.values()])


def convert(path: Path, s: Settings, cache: Path) -> Path:
    """A user's own files in the Hub's layout, made once. Shows the first pairs every time."""
    folder, report = cache / "corpus", cache / "report.txt"
    cache.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cache / ".lock"):
        if not report.exists():  # it is written last
            shutil.rmtree(folder, ignore_errors=True)
            say(f"Reading {path} ...")
            try:
                with contextlib.redirect_stdout(io.StringIO()) as printed:
                    splits = find_splits(Reading(path, s.source, s.target))
                    write_corpus(splits, (s.source, s.target), folder)
            except UserError as error:
                if not re.search("--(columns|separator|encoding|skip-ragged)", str(error)):
                    raise
                first = f'transformer-prepare "{path}" --source {s.source} --target {s.target}'
                how = f"That flag is for: {first} --out corpus; then train with --data corpus"
                raise UserError(f"{error}\n{how}") from error
            report.write_text(printed.getvalue(), encoding="utf-8", errors="replace")
    say(report.read_text(encoding="utf-8"), end="")
    return folder


def keep_pipe(data: str) -> str:
    """A pipe can be read only once, so copy it to a file that is named after its contents."""
    if not Path(data).is_fifo():
        return data
    cache_folder("").parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder("").parent) as scratch:
        draft = Path(scratch, "pipe")
        with open(data, "rb") as pipe, open(draft, "wb") as file:
            shutil.copyfileobj(pipe, file)
        kept = cache_folder(checksum(draft)) / "pipe"
        if not kept.exists():
            kept.parent.mkdir(exist_ok=True)
            draft.replace(kept)
    return str(kept)


def checksum(path: Path, prefix: str = "") -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha256(prefix.encode())).hexdigest()


def cache_folder(key: str) -> Path:
    name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:20]
    return Path(datasets.config.HF_DATASETS_CACHE, "transformer-translator", name)


def evenly_spaced(split: datasets.Dataset, count: int) -> datasets.Dataset:
    """At most `count` rows from all over a split, and always the same ones."""
    count = min(count, len(split))
    return split.select([index * len(split) // count for index in range(count)])


def texts(split: datasets.Dataset, s: Settings) -> Iterator[tuple[str, str]]:
    """A split's (source, target) pairs, read some thousands at a time."""
    for chunk in split.iter(5000):
        rows = [row for row in chunk.get("translation", []) if isinstance(row, dict)]
        if not rows:  # a column for each language
            rows = [dict(zip(chunk, row, strict=True)) for row in zip(*chunk.values(), strict=True)]
        keys = find_keys(list(rows[0]), [s.source, s.target])
        if not keys or not all(isinstance(row[k], str | None) for row in rows for k in keys):
            cause = f"the rows of {s.data} do not have both {s.source} and {s.target} as text"
            raise UserError(f"{cause}, but {', '.join(rows[0])}; use --source and --target")
        yield from ((row[keys[0]] or "", row[keys[1]] or "") for row in rows)
