"""Turn your own parallel text into a folder that `train.py --data` reads.

    python extras/prepare.py pairs.tsv --source en --target es --out corpus
    python extras/prepare.py folder --source en --target es --out corpus

The input is one TSV or CSV file, or a folder of aligned files with one sentence a line:
train.en and train.es, and optionally validation.* and test.*.
"""

import argparse
import csv
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import pyarrow  # comes with datasets
import pyarrow.parquet

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from transformer_translator.commands import run_command
from transformer_translator.vocabulary import plain

Pair = tuple[str, str]
Row = tuple[int, list[str]]  # the line on which it starts, and its cells

MAX_LINE = 1_000_000  # characters
SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ","}
NOT_TEXT = re.compile("[\udc80-\udcff\0]")  # bytes that the encoding could not read
QUOTED = re.compile(r'"(?:[^"]|"")*"')  # a cell as a spreadsheet quotes it
# What a header may call a language, besides its code. Any other column is named with --columns.
LANGUAGES = {
    "ar": "ara arabic",
    "de": "deu ger german deutsch",
    "en": "eng english inglés ingles anglais englisch",
    "es": "spa esp spanish español espanol castellano",
    "fr": "fra fre french français francais",
    "hi": "hin hindi",
    "it": "ita italian italiano",
    "ja": "jpn japanese",
    "ko": "kor korean",
    "nl": "nld dutch nederlands",
    "pl": "pol polish polski",
    "pt": "por portuguese português",
    "ru": "rus russian",
    "tr": "tur turkish",
    "zh": "zho cmn chinese",
    "source": "src",
    "target": "tgt trg",
}
CODES = {name: code for code, names in LANGUAGES.items() for name in [code, *names.split()]}


def read_lines(path: Path, encoding: str, newline: str) -> Iterator[str]:
    with open(path, encoding=encoding, errors="surrogateescape", newline=newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if NOT_TEXT.search(line):
                raise ValueError(
                    f"{path}, line {number}: this is not {encoding} text. Save the file as UTF-8, "
                    "or name its encoding, as in --encoding cp1252 or --encoding utf-16"
                )
            if len(line) > MAX_LINE:
                raise ValueError(f"{path}, line {number}: over {MAX_LINE:,} characters long")
            yield line.lstrip("\ufeff")  # a byte-order mark, also where files were joined


def read_aligned(paths: list[Path], encoding: str) -> Iterator[Pair]:
    """Line n of one file with line n of the other. Only \\n ends a line, so they cannot slip."""
    counts, unmatched = [0, 0], False
    for lines in zip_longest(*(read_lines(path, encoding, "\n") for path in paths)):
        counts = [count + (line is not None) for count, line in zip(counts, lines, strict=True)]
        if None in lines:  # blank lines at the end of one file do no harm
            unmatched = unmatched or any(line and line.strip() for line in lines)
        elif counts[0] == 1 and any("\r" in line.strip() and "\n" not in line for line in lines):
            raise ValueError(f"{paths[0]}: its lines end in a lone CR; save it with LF or CRLF")
        else:
            yield lines[0], lines[1]
    if unmatched:
        raise ValueError(
            f"{paths[0]} has {counts[0]:,} lines but {paths[1]} has {counts[1]:,}; "
            "line n of one must translate line n of the other"
        )


def read_rows(lines: Iterable[str], separator: str, *, strict: bool = True) -> Iterator[Row]:
    """The rows that are not blank. A TSV file has no quoting: its quotation marks are text."""
    quoting: Any = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict
    )
    start = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f'line {start}: a quoted cell does not close properly ({error}); inside one, write "" '
            "for a quotation mark"
        ) from error


def column_name(cell: str) -> str:
    """One name for all the ways to write a heading: "EN", "English text" and "en-US" are "en"."""
    name = plain(cell).lower().strip('"# ')
    words = [w for w in re.split(r"[\s_()]+", name) if w not in ("", "text", "sentence")]
    word = re.sub(r"[-_][a-z]{2}$", "", "_".join(words)) if words else name
    return CODES.get(word, name)


def find_header(rows: list[Row], wanted: list[list[str]]) -> tuple[Row, list[int]] | None:
    """The first row that has one of the wanted pairs of headings, and their columns."""
    for line, cells in rows:
        names = [column_name(cell) for cell in cells]
        for pair in wanted:
            for found, sought in (cells, pair), (names, [column_name(name) for name in pair]):
                if sought[0] != sought[1] and all(name in found for name in sought):
                    if any(found.count(name) > 1 for name in sought):
                        raise ValueError(f"line {line}: a heading stands twice; use --columns")
                    return (line, cells), [found.index(name) for name in sought]
    return None


def pick_separator(samples: dict[str, list[Row]]) -> str:
    """Without a header to go by: the separator that gives the most rows one number of cells."""
    votes = {}
    for separator, rows in samples.items():
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        votes[separator] = max(widths.values(), default=0)
        if separator == "\t" and 2 * widths.total() > len(rows):  # sentences do not contain tabs
            return separator
    winners = [separator for separator in votes if votes[separator] == max(votes.values())]
    if not votes[winners[0]]:
        raise ValueError("line 1: found no two columns between tabs, semicolons or commas")
    if len(winners) > 1:
        raise ValueError("line 1: more than one separator fits; name it with --separator")
    return winners[0]


def pick_columns(rows: list[Row], args: argparse.Namespace) -> list[int]:
    """Without a header to go by: the columns that --columns numbers, or the only two with words."""
    line, first = rows[0]
    if args.columns:
        if not all(name.isdecimal() and 0 < int(name) <= len(first) for name in args.columns):
            raise ValueError(f"line {line}: found no columns {args.columns} in {first}")
        return [int(name) - 1 for name in args.columns]
    named = {column_name(cell) for cell in first} & CODES.keys()
    if len(named) > 1 or named & {column_name(args.source), column_name(args.target)}:
        raise ValueError(
            f"line {line}: the header {first} does not name {args.source} and {args.target}; "
            "use --source and --target, or --columns"
        )
    columns = [0, 1]
    if len(first) > 2:  # leave out columns of numbers
        table = zip_longest(*(cells for _, cells in rows), fillvalue="")
        columns = [i for i, cells in enumerate(table) if any(map(str.isalpha, "".join(cells)))]
    if len(columns) != 2:
        raise ValueError(
            f"line {line}: {len(first)} columns, and no header names {args.source} and "
            f"{args.target}; pick two by heading or by number, as in --columns 1 2"
        )
    return columns


def read_table(path: Path, args: argparse.Namespace) -> Iterator[Pair]:
    """Work out a table's layout from its first lines, then stream its pairs."""
    head = list(islice(read_lines(path, args.encoding, ""), 200))
    separators = [SEPARATORS[args.separator]] if args.separator else list(SEPARATORS.values())
    samples = {s: list(read_rows(head, s, strict=False)) for s in separators}
    wanted = [args.columns] if args.columns else [[args.source, args.target], ["source", "target"]]
    if args.columns and all(name.isdecimal() for name in args.columns):
        wanted = []
    for separator in samples:
        if header := find_header(samples[separator][:20], wanted):
            (start, first), columns = header
            break
    else:
        separator = pick_separator(samples)
        rows = [row for row in samples[separator] if sum(map(bool, row[1])) > 1]  # not a title
        if not rows:
            raise ValueError("line 1: no row has text in two columns")
        (start, first), columns = rows[0], pick_columns(rows, args)
    is_header = header or all(column_name(first[column]) in CODES for column in columns)
    sample = [
        cells[c] for n, cells in samples[separator] if n >= start for c in columns if c < len(cells)
    ]
    all_quoted = len(sample) > 2 and all(QUOTED.fullmatch(cell) for cell in sample)

    def text(cell: str) -> str:
        """Quotation marks in a TSV file are text, unless only a spreadsheet can have put them."""
        quoted = separator == "\t" and (all_quoted or '""' in cell) and QUOTED.fullmatch(cell)
        return cell[1:-1].replace('""', '"') if quoted else cell

    for line, cells in read_rows(read_lines(path, args.encoding, ""), separator):
        if line < start or (is_header and cells == first):
            continue
        if len(cells) > max(columns) and not "".join(cells[len(first) :]).strip():
            yield text(cells[columns[0]]), text(cells[columns[1]])
        elif args.skip_ragged:
            yield separator.join(cells), ""  # counted with the pairs that lack a side
        else:
            raise ValueError(
                f"line {line} has {len(cells)} cells where line {start} has {len(first)}: is a "
                "separator missing, or part of a sentence? Mend it, or use --skip-ragged"
            )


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
        raise ValueError(f"found no {name} pairs")
    skipped = f" ({counts['skipped']:,} incomplete rows skipped)" if counts["skipped"] else ""
    lines = (f"    {languages[0]}: {a[:100]!r}  {languages[1]}: {b[:100]!r}" for a, b in shown)
    return "\n".join([f"{name}: {counts['kept']:,} pairs{skipped}", *lines])


def write_corpus(splits: dict[str, Iterable[Pair]], languages: Pair, out: Path) -> None:
    """Write a folder in the Hub's layout. It appears whole, or not at all."""
    if out.exists() and any(out.iterdir()):
        raise ValueError(f"{out} is not empty; remove it, or use another --out")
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


def find_splits(args: argparse.Namespace) -> dict[str, Iterable[Pair]]:
    if not args.input.is_dir():
        return {"train": read_table(args.input, args)}
    files = {path.name.lower(): path for path in args.input.iterdir()}
    splits: dict[str, Iterable[Pair]] = {}
    for split in "train", "validation", "test":
        names = [f"{split}.{language}".lower() for language in (args.source, args.target)]
        if missing := [name for name in names if name not in files]:
            if split == "train" or len(missing) == 1:
                raise ValueError(f"{args.input} has no {' and no '.join(missing)}")
        else:
            splits[split] = read_aligned([files[name] for name in names], args.encoding)
    return splits


def command() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("input", type=Path, help="a TSV or CSV file, or a folder of aligned files")
    add("--out", type=Path, required=True, help="the folder to make")
    add("--source", default="en", help="the first language's code (default: en)")
    add("--target", default="es", help="the second language's code (default: es)")
    add("--columns", nargs=2, metavar=("SOURCE", "TARGET"), help="headings, or numbers from 1")
    add("--separator", choices=SEPARATORS, help="needed only where the file leaves a doubt")
    add("--encoding", default="utf-8", help="never guessed (default: utf-8)")
    add("--skip-ragged", action="store_true", help="skip rows with too few or too many cells")
    args = parser.parse_args()
    languages = args.source, args.target
    if args.source == args.target or not all(re.fullmatch(r"\w[\w-]*", x) for x in languages):
        parser.error("--source and --target must be two different language codes, like en and es")
    try:
        "".encode(args.encoding)
    except LookupError:
        parser.error(f"there is no encoding {args.encoding}; try cp1252, latin-1 or utf-16")
    csv.field_size_limit(MAX_LINE)
    write_corpus(find_splits(args), languages, args.out)
    print(
        f'Next: python train.py --data "{args.out}" --source {args.source} --target {args.target}'
    )


def main() -> None:
    run_command(command)


if __name__ == "__main__":
    main()
