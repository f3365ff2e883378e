"""A user's own file or folder: finding its splits, and writing them in the Hub's layout."""

import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow
import pyarrow.parquet

from .commands import UserError
from .headings import CODES, column_name, find_pair
from .tables import Reading, read_table
from .text_files import Pair, read_aligned

SPLITS = {"train": "train", "training": "train", "test": "test"}
SPLITS |= dict.fromkeys(["validation", "dev", "valid", "val"], "validation")
TABLES = "tsv csv jsonl ndjson json txt tab".split()
REFUSED = {
    "zip tar tgz bz2 xz zst 7z rar": "an archive; unpack it, and give the folder",
    "xlsx xls ods numbers": "a spreadsheet; save it as CSV (UTF-8)",
    "tmx xliff xlf xml": "an XML file of translations; export it as TSV, or take the Moses files",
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


def read_file(path: Path, args: Reading) -> Iterator[Pair]:
    ending = name_and_ending(path)[1] if path.suffix else ""
    for endings, what in REFUSED.items():
        if ending in endings.split():
            raise UserError(f"{path} (.{ending}) is {what}")
    is_one_side = column_name(ending) in (column_name(args.source), column_name(args.target))
    if is_one_side and path.suffix.lower() != ".txt":
        raise UserError(f"{path} is one side of a corpus; give the folder that holds both")
    try:
        yield from read_table(path, args)
    except ValueError as error:
        raise UserError(f"{path}, {error}" if str(error).startswith("line") else error) from None


def find_files(args: Reading) -> dict[str, list[Path]]:
    """For each split of a folder: its table, or its two aligned files."""
    groups: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in sorted(args.input.glob("[!.]*")):
        if path.is_file() and path.name != "log.jsonl":
            stem, ending = name_and_ending(path)
            groups[stem].setdefault(ending, path)
    found: dict[str, list[tuple[int, list[Path]]]] = defaultdict(list)
    for stem, files in groups.items():
        named = [SPLITS[word] for word in re.findall("[a-z]+", stem) if word in SPLITS]
        split = named[-1] if named else "train"  # OPUS's "Books.en-es.en" names no split
        rank = 0 if stem == split else 2 if stem in SPLITS else 4 if named else 6  # lowest wins
        paths, languages = list(files.values()), [args.source, args.target]
        if sides := find_pair(list(files), [languages, ["source", "target"]]):
            found[split].append((rank, [paths[side] for side in sides]))
        elif tables := [files[e] for e in files if e in TABLES and (named or e != "txt")]:
            found[split] += [(rank + 1, [table]) for table in tables]
        elif stem in SPLITS and any(language.lower() in files for language in languages):
            missing = next(language for language in languages if language.lower() not in files)
            raise UserError(f"{args.input} has no {stem}.{missing}")
    if not found["train"]:
        endings = sorted({ending for files in groups.values() for ending in files} & CODES.keys())
        hint = f"; for its {' and '.join(endings)}, use --source and --target" * bool(endings)
        wanted = f"train.{args.source} and train.{args.target}, nor a table such as train.tsv"
        raise UserError(f"{args.input} has no {wanted}{hint}")
    chosen = {}
    for split in filter(found.get, ["train", "validation", "test"]):
        (rank, chosen[split]), *others = sorted(found[split])
        if others and others[0][0] == rank and (split == "train" or rank < 4):
            both = f"{chosen[split][0].name} and {others[0][1][0].name}"
            raise UserError(f"{both} could both be the {split} split; join them, or move one")
    used = [path for paths in chosen.values() for path in paths]
    if unused := [p.name for all_ in found.values() for _, ps in all_ for p in ps if p not in used]:
        print(f"Not read: {', '.join(unused)}")
    return chosen


def find_splits(args: Reading) -> dict[str, Iterable[Pair]]:
    files = find_files(args) if args.input.is_dir() else {"train": [args.input]}
    return {
        split: read_aligned(paths, args.encoding) if len(paths) > 1 else read_file(paths[0], args)
        for split, paths in files.items()
    }


def write_split(pairs: Iterable[Pair], languages: Pair, path: Path) -> str:
    """Write one split as Parquet, a chunk at a time, and tell what went in."""
    name, counts, shown = path.stem, Counter[str](), list[Pair]()

    def rows() -> Iterator[dict[str, str]]:
        for pair in pairs:
            a, b = (" ".join(text.split()) for text in pair)
            if (a and b) or ((a or b) and name != "train"):  # held-out data is never filtered
                counts["kept"] += 1
                if len(shown) < 3:
                    shown.append((a, b))
                yield {languages[0]: a, languages[1]: b}
            elif a or b:
                counts["skipped"] += 1

    kind = pyarrow.struct([(language, pyarrow.string()) for language in languages])
    schema, stream = pyarrow.schema([("translation", kind)]), rows()
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while chunk := list(islice(stream, 10_000)):
            writer.write_table(pyarrow.table({"translation": chunk}, schema))
    if not counts["kept"]:
        raise UserError(f"found no {name} pairs")
    skipped = f" ({counts['skipped']:,} incomplete rows skipped)" if counts["skipped"] else ""
    lines = (f"    {languages[0]}: {a[:100]!r}  {languages[1]}: {b[:100]!r}" for a, b in shown)
    return "\n".join([f"{name}: {counts['kept']:,} pairs{skipped}", *lines])


def write_corpus(splits: dict[str, Iterable[Pair]], languages: Pair, out: Path) -> None:
    """Write a folder in the Hub's layout. It appears whole, or not at all."""
    if languages[0] == languages[1] or not all(re.fullmatch(r"\w[\w-]*", x) for x in languages):
        raise UserError("--source and --target must be two different language codes, like en, es")
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty; remove it, or use another --out")
    config = "-".join(sorted(languages))
    card = f"---\nconfigs:\n- config_name: {config}\n  data_files:\n"
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        draft = Path(scratch, config)
        draft.mkdir()
        reports = []
        for name, pairs in splits.items():
            reports.append(write_split(pairs, languages, draft / f"{name}.parquet"))
            card += f"  - split: {name}\n    path: {config}/{name}.parquet\n"
        draft.rename(out / config)
    (out / "README.md").write_text(card + "---\n", encoding="utf-8")
    print(*reports, sep="\n")  # last, so that a closed pipe (`| head`) cannot stop the work
