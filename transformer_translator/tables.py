"""Reading pairs from one file: a table in any of the ways that people save one, or JSON Lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from .commands import UserError
from .headings import CODES, NAMELESS, column_name, find_pair
from .text_files import MAX_LINE, Pair, read_json_lines, read_lines

Row = tuple[int, list[str]]  # the line on which it starts, and its cells

SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ","}
QUOTED = re.compile(r'"(?:[^"]|"")*"')  # a cell as a spreadsheet quotes it
JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


@dataclass
class Reading:
    """What to read, and how. The fields are prepare.py's flags."""

    input: Path
    source: str
    target: str
    columns: list[str] | None = None
    separator: str | None = None
    encoding: str = "utf-8"
    skip_ragged: bool = False


def read_rows(lines: Iterable[str], separator: str, *, strict: bool = True) -> Iterator[Row]:
    """The rows that are not blank. A TSV file has no quoting: its quotation marks are text."""
    csv.field_size_limit(MAX_LINE)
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
        raise UserError(
            f'line {start}: a quoted cell does not close properly ({error}); inside one, write "" '
            "for a quotation mark"
        ) from error


def find_header(rows: list[Row], wanted: list[list[str]]) -> tuple[Row, list[int]] | None:
    """The first row that has one of the wanted pairs of headings, and their columns."""
    for index, (line, cells) in enumerate(rows):
        try:
            columns = find_pair(cells, wanted)
        except ValueError as error:
            raise UserError(f"line {line}: {error}") from None
        if columns:
            below = [row for _, row in rows[index + 1 :] if row != cells]
            if below and all(any(row[c : c + 1] == [cells[c]] for c in columns) for row in below):
                cause = f"line {line}: every row has columns of language codes"
                raise UserError(f"{cause}; pick the two of text, as in --columns 3 4")
            return (line, cells), columns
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
        raise UserError("line 1: found no two columns between tabs, semicolons or commas")
    if len(winners) > 1:
        raise UserError("line 1: more than one separator fits; name it with --separator")
    return winners[0]


def pick_columns(rows: list[Row], args: Reading) -> list[int]:
    """Without a header to go by: the columns that --columns numbers, or the only two with words."""
    line, first = rows[0]
    if args.columns:
        if not all(name.isdecimal() and 0 < int(name) <= len(first) for name in args.columns):
            raise UserError(f"line {line}: found no columns {args.columns} in {first}")
        return [int(name) - 1 for name in args.columns]
    named = {column_name(cell) for cell in first} & CODES.keys()
    if len(named) > 1 or named & {column_name(args.source), column_name(args.target)}:
        raise UserError(
            f"line {line}: the header {first} does not name {args.source} and {args.target}; "
            "use --source and --target, or --columns"
        )
    columns = [0, 1]
    if len(first) > 2:  # leave out columns of numbers
        table = zip_longest(*(cells for _, cells in rows), fillvalue="")
        columns = [i for i, cells in enumerate(table) if has_words(cells[1:] or cells)]
    if len(columns) != 2:
        raise UserError(
            f"line {line}: {len(first)} columns, and no header names {args.source} and "
            f"{args.target}; pick two by heading or by number, as in --columns 1 2"
        )
    return columns


def has_words(cells: Iterable[str]) -> bool:
    return any(map(str.isalpha, "".join(cells)))


def looks_like_a_header(rows: list[Row], columns: list[int], args: Reading) -> bool:
    """Whether the first row holds headings, although they are not the ones we looked for."""
    first, *below = (cells for _, cells in rows)
    names = [column_name(first[column]) for column in columns]
    ours = {column_name(args.source), column_name(args.target)}
    is_named = all(name in CODES or NAMELESS.fullmatch(name) for name in names) or ours & {*names}
    others = [c for c in range(len(first)) if c not in columns]
    numbered = [c for c in others if below and all("".join(r[c : c + 1]).isdigit() for r in below)]
    return bool(is_named) or any(not first[c].isdigit() for c in numbered)  # "id" above 1, 2, 3


def is_terse(cell: str) -> bool:
    """Like a heading, and unlike a sentence."""
    return len(cell.split()) <= 3 and cell.strip()[-1:].isalnum()


def joins_rows(cells: list[str], separator: str) -> bool:
    """Whether a row of several lines would also be several whole rows, but for its quotes."""
    lines = [line for line in re.split("[\r\n]", separator.join(cells)) if line]
    return len(lines) > 1 and all(line.count(separator) == len(cells) - 1 for line in lines)


def read_table(path: Path, args: Reading) -> Iterator[Pair]:
    """Work out a file's layout from its first lines, then stream its pairs. It may be a pipe."""
    rest = read_lines(path, args.encoding, "")
    head = list(islice(rest, 200))
    lines: Iterable[str] = chain(head, rest)
    if JSON.match("".join(head)) or {".json", ".jsonl"} & {*path.suffixes}:
        yield from read_json_lines(lines, args.columns or [args.source, args.target])
        return
    if 2 * sum("|||" in line for line in head) > sum(bool(line.strip()) for line in head):
        lines = (line.replace("\t", " ").replace("|||", "\t") for line in lines)  # word aligners'
        head = list(islice(lines, 200))
        lines = chain(head, lines)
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
            raise UserError("line 1: no row has text in two columns")
        (start, first), columns = rows[0], pick_columns(rows, args)
    is_header = header or looks_like_a_header(rows, columns, args)
    sample = [
        cells[c] for n, cells in samples[separator] if n >= start for c in columns if c < len(cells)
    ]
    terse = [*map(is_terse, sample)]
    if not is_header and terse[:2] == [True, True] and 2 * sum(terse[2:]) < len(terse[2:]):
        print(f"Line {start} of {path} is read as a pair. If {first} is a header, remove it.")
    all_quoted = len(sample) > 2 and all(QUOTED.fullmatch(cell) for cell in sample)

    def text(cell: str) -> str:
        """Quotation marks in a TSV file are text, unless only a spreadsheet can have put them."""
        quoted = separator == "\t" and (all_quoted or '""' in cell) and QUOTED.fullmatch(cell)
        return cell[1:-1].replace('""', '"') if quoted else cell

    for line, cells in read_rows(lines, separator):
        if line < start or (is_header and cells == first):
            continue
        is_joined = joins_rows(cells, separator)
        if len(cells) > max(columns) and not "".join(cells[len(first) :]).strip() and not is_joined:
            yield text(cells[columns[0]]), text(cells[columns[1]])
        elif args.skip_ragged:
            yield separator.join(cells), ""  # counted with the pairs that lack a side
        elif is_joined:
            raise UserError(
                f"line {line}: a quotation mark joins this row to the next. Mend it, or if the "
                "cell really has several lines, join them; or use --skip-ragged"
            )
        else:
            raise UserError(
                f"line {line} has {len(cells)} cells where line {start} has {len(first)}: is a "
                "separator missing, or part of a sentence? Mend it, or use --skip-ragged"
            )
