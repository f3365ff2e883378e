"""A user's own file or folder: finding its splits, and writing them in the Hub's layout."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from pathlib import Path

import pyarrow
import pyarrow.parquet

from .commands import UserError
from .headings import column_name, find_keys
from .tables import NOT_A_TABLE, Reading, our_languages, read_table
from .text_files import Pair, read_aligned

SPLITS = {"train": "train", "training": "train", "test": "test"}
SPLITS |= dict.fromkeys(["validation", "dev", "valid", "val"], "validation")
TABLES = "tsv csv jsonl ndjson json txt tab".split()
NOT_DATA = re.compile(r"^\.|\.pt$|\.tmp$|^log\.jsonl$")  # a run may live beside its corpus
REFUSED = {
    "zip tar tgz bz2 xz zst 7z rar": "an archive; unpack it, and give the folder",
    "xlsx xls ods numbers": "a spreadsheet; save it as CSV (UTF-8)",
    "tmx xliff xlf xml": NOT_A_TABLE,
    "po pot mo": "a gettext catalogue; convert it to CSV, for instance with po2csv",
    "srt vtt ass": "subtitles in one language; align them with the other, and save that as TSV",
    "parquet": "a Parquet file; give train.py the folder that it is in",
    "pdf doc docx odt rtf": "a document; save its pairs as TSV, one on each line",
}


def name_and_ending(path: Path) -> tuple[str, str]:
    """In lower case: "Train.en.gz" and "train.en.txt" both give "train" and "en"."""
    name = re.sub(r"(\.[a-z]{2})\.txt$", r"\1", path.name.lower().removesuffix(".gz"))
    stem, _, ending = name.rpartition(".")
    return stem, ending


def refuse_other_formats(paths: Iterable[Path]) -> None:
    for path, (endings, what) in product(paths, REFUSED.items()):
        if path.suffix and name_and_ending(path)[1] in endings.split():
            raise UserError(f"{path} is {what}")


def read_file(path: Path, args: Reading) -> Iterator[Pair]:
    refuse_other_formats([path])
    ending = column_name(name_and_ending(path)[1])
    if ending in our_languages(args) and path.suffix.lower() not in ("", ".txt"):
        raise UserError(f"{path} is one side of a corpus; give the folder that holds both")
    try:
        yield from read_table(path, args)
    except UserError as error:
        raise UserError(f"{path}, {error}" if str(error).startswith("line") else error) from None


def list_unread(folder: Path, used: Iterable[Path]) -> str:
    """A line that names whatever else the folder holds; or nothing."""
    read = {p for path in used for p in (path, *path.parents) if p.is_relative_to(folder)}
    unread = {p for parent in read for p in parent.glob("*") if not NOT_DATA.search(p.name)} - read
    names = ", ".join(str(path.relative_to(folder)) for path in sorted(unread))
    return names and f"Not read: {names}\n"


def find_files(args: Reading) -> dict[str, list[Path]]:
    """For each split of a folder: its table, or its two aligned files."""
    paths = [p for p in sorted(args.input.iterdir()) if p.is_file() and not NOT_DATA.search(p.name)]
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        stem, ending = name_and_ending(path)
        groups[stem].setdefault(ending, path)
    found: dict[str, list[tuple[int, list[Path]]]] = defaultdict(list)
    for stem, files in groups.items():
        named = [SPLITS[word] for word in re.findall("[a-z]+", stem) if word in SPLITS]
        split = named[-1] if named else "train"  # OPUS's "Books.en-es.en" names no split
        rank = 0 if stem == split else 2 if stem in SPLITS else 4 if named else 6  # lowest wins
        if sides := find_keys(list(files), [args.source, args.target]):
            found[split].append((rank, [files[side] for side in sides]))
        elif tables := [files[e] for e in files if e in TABLES and (named or e != "txt")]:
            found[split] += [(rank + 1, [table]) for table in tables]
    missing = [f"train.{x}" for x in (args.source, args.target) if x.lower() not in groups["train"]]
    if not found["train"] or (len(missing) == 1 and min(found["train"])[0] > 1):
        refuse_other_formats(paths)
        cause = f"{args.input} has no {' and '.join(missing)}, nor a table such as train.tsv"
        raise UserError(f"{cause}; use --source and --target, or give one of its files")
    chosen = {}
    for split in filter(found.get, ["train", "validation", "test"]):
        (rank, chosen[split]), *others = sorted(found[split])
        if others and others[0][0] == rank and (split == "train" or rank < 4):
            both = f"{chosen[split][0].name} and {others[0][1][0].name}"
            raise UserError(f"{both} could both be the {split} split; join them, or move one")
    print(list_unread(args.input, chain(*chosen.values())), end="")
    return chosen


def find_splits(args: Reading) -> dict[str, Iterable[Pair]]:
    files = find_files(args) if args.input.is_dir() else {"train": [args.input]}
    return {
        split: read_aligned(paths, args.encoding) if len(paths) > 1 else read_file(paths[0], args)
        for split, paths in files.items()
    }


def write_split(pairs: Iterable[Pair], languages: Pair, path: Path) -> str:
    """Write one split as Parquet, a chunk at a time, and tell what went in."""
    kind = pyarrow.struct([(language, pyarrow.string()) for language in languages])
    schema, name = pyarrow.schema([("translation", kind)]), path.stem
    stream = ((" ".join(a.split()), " ".join(b.split())) for a, b in pairs if (a + b).strip())
    seen, kept, shown = 0, 0, list[Pair]()
    with open(path, "wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while chunk := list(islice(stream, 10_000)):
            rows = [*filter(all, chunk)] if name == "train" else chunk  # held-out rows all stay
            writer.write_table(pyarrow.table({"translation": rows}, schema))
            seen, kept, shown = seen + len(chunk), kept + len(rows), (shown + rows)[:3]
    if not kept:
        raise UserError(f"found no {name} pairs")
    skipped = f" ({seen - kept:,} incomplete rows skipped)" if seen > kept else ""
    lines = (f"    {languages[0]}: {a[:100]!r}  {languages[1]}: {b[:100]!r}" for a, b in shown)
    return "\n".join([f"{name}: {kept:,} pairs{skipped}", *lines])


def write_corpus(splits: dict[str, Iterable[Pair]], languages: Pair, out: Path) -> None:
    """Write a folder in the Hub's layout. It appears whole, or not at all."""
    if languages[0] == languages[1] or not all(re.fullmatch(r"\w[\w-]*", x) for x in languages):
        raise UserError("--source and --target must be two different language codes, like en, es")
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty; remove it, or use another --out")
    config = "-".join(sorted(languages))
    card = f"---\nconfigs:\n- config_name: {config}\n  data_files:\n"
    card += "".join(f"  - split: {name}\n    path: {config}/{name}.parquet\n" for name in splits)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        draft = Path(scratch, config)
        draft.mkdir()
        reports = [write_split(splits[n], languages, draft / f"{n}.parquet") for n in splits]
        draft.rename(out / config)
    (out / "README.md").write_text(card + "---\n", encoding="utf-8")
    print(*reports, sep="\n")  # last, so that a closed pipe (`| head`) cannot stop the work
