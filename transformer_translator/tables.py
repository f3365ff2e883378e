"""Reading pairs from one file: a table in any of the ways that people save one, or JSON Lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

from .commands import UserError
from .headings import CODES, NAMELESS, ROLES, column_name, find_pair, languages_named
from .text_files import MAX_LINE, Pair, read_json_lines, read_lines

Row = tuple[int, list[str]]  # the line on which it starts, and its cells

SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ","}
QUOTED = re.compile(r'"(?:[^"]|"")*"')  # a cell as a spreadsheet quotes it
NOT_A_TABLE = "an XML file of translations; export it as TSV, or take the Moses files"
XML = re.compile(r"\s*<(\?xml|!DOCTYPE tmx|tmx|xliff)\b")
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


def our_languages(args: Reading) -> list[str]:
    return [column_name(args.source), column_name(args.target)]


def read_rows(lines: Iterable[str], separator: str, *, strict: bool = True) -> Iterator[Row]:
    """The rows that are not blank. A TSV file has no quoting: its quotation marks are text."""
    csv.field_size_limit(MAX_LINE)
    quote = None if separator == "\t" else '"'
    reader = csv.reader(
        lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=strict
    )
    start = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        cause = f"line {start}: a quoted cell does not close properly ({error})"
        raise UserError(f'{cause}; inside one, write "" for a quotation mark') from error


def find_header(rows: list[Row], wanted: list[list[str]]) -> tuple[Row, list[int]] | None:
    """The first row that has one of the wanted pairs of headings, and their columns."""
    return next(((row, found) for row in rows if (found := find_pair(row[1], wanted))), None)


def pick_separator(samples: dict[str, list[Row]]) -> str:
    """Without a header to go by: the separator that gives the most rows one number of cells."""
    votes = {}
    for separator, rows in samples.items():
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        votes[separator] = max(widths.values(), default=0)
        if separator == "\t" and 2 * widths.total() > len(rows):  # sentences do not contain tabs
            return separator
    winner, *tied = (separator for separator in votes if votes[separator] == max(votes.values()))
    if tied and votes[winner]:
        raise UserError("line 1: more than one separator fits; name it with --separator")
    return winner


def pick_columns(rows: list[Row], args: Reading) -> list[int]:
    """Without a header to go by: the columns that --columns numbers, or the only two with words."""
    (line, first), ours = rows[0], our_languages(args)
    if args.columns and all(c.isdecimal() and 0 < int(c) <= len(first) for c in args.columns):
        return [int(name) - 1 for name in args.columns]
    if len(first) == 3 and first[2].startswith("CC-BY") and not args.columns:
        return [1, 0] if ours[1] == "en" else [0, 1]  # Anki's: English, its translation, a credit
    table = zip_longest(*(cells for _, cells in rows[1:] or rows), fillvalue="")
    with_words = [i for i, cells in enumerate(table) if any(map(str.isalpha, "".join(cells)))]
    columns = with_words if len(first) > 2 else [0, 1]
    named = {column_name(cell) for cell in first} & CODES.keys()
    in_doubt = len(named) > 1 or named & {*ours} or languages_named(first, ours) not in ([], ours)
    if args.columns or in_doubt or len(columns) != 2 or columns[1] >= len(first):
        cause = f"line {line}: cannot tell which of {first} are {' and '.join(ours)}"
        raise UserError(f"{cause}; use --source and --target, or pick two, as in --columns 1 2")
    return columns


def looks_like_a_header(rows: list[Row], columns: list[int], ours: list[str]) -> bool:
    """Whether the first row holds headings, although they are not the ones we looked for."""
    first, *below = (cells for _, cells in rows)
    names = [column_name(first[column]) for column in columns]
    is_named = all(n in CODES or NAMELESS.fullmatch(n) for n in names) or {*ours} & {*names}
    others = [c for c in range(len(first)) if c not in columns and not first[c].isdigit()]
    is_numbered = below and any(all("".join(r[c : c + 1]).isdigit() for r in below) for c in others)
    return bool(is_named or is_numbered or languages_named(names, ours))  # "id" above 1, 2, 3


def find_slip(cells: list[str], first: list[str], width: int, last: int, separator: str) -> str:
    """Why a row's cells may not stand in their columns, if so. `last` is the last one we need."""
    lines = [line for line in re.split("[\r\n]", separator.join(cells)) if line]
    joins_rows = len(lines) > 1 and all(line.count(separator) == len(cells) - 1 for line in lines)
    if joins_rows or (len(cells) < width and re.fullmatch(r'"(?:[^"]|"")*', cells[-1])):
        return ": a quotation mark joins this row to the next; is it a cell of several lines?"
    # Spare cells may be left out, and empty ones added; but a stray separator shifts text to there.
    must_be_empty = cells[last + 1 :] if len(cells) > width else cells[len(first) :]
    if len(cells) <= last or "".join(must_be_empty).strip():
        return f" has {len(cells)} cells, not {len(first)}: is a separator missing, or in the text?"
    return ""


def read_table(path: Path, args: Reading) -> Iterator[Pair]:
    """Work out a file's layout from its first lines, then stream its pairs. It may be a pipe."""
    lines = read_lines(path, args.encoding, "")
    head = list(islice(lines, 200))
    if XML.match("".join(head)):
        raise UserError(f"{path} is {NOT_A_TABLE}")
    if JSON.match("".join(head)) or {".json", ".jsonl"} & {*path.suffixes}:
        yield from read_json_lines(chain(head, lines), args.columns or [args.source, args.target])
        return
    if 2 * sum("|||" in line for line in head) > sum(bool(line.strip()) for line in head):
        lines = (line.replace("\t", " ").replace("|||", "\t") for line in chain(head, lines))
        head = list(islice(lines, 200))  # word aligners' pairs, now as TSV
    separators = [SEPARATORS[args.separator]] if args.separator else list(SEPARATORS.values())
    samples = {s: list(read_rows(head, s, strict=False)) for s in separators}
    wanted = [args.columns] if args.columns else [[args.source, args.target], ROLES]
    wanted, ours = [pair for pair in wanted if not "".join(pair).isdecimal()], our_languages(args)
    for separator in samples:
        if header := find_header(samples[separator][:20], wanted):
            (start, first), columns = header
            break
    else:
        separator = pick_separator(samples)
        rows = [row for row in samples[separator] if sum(map(bool, row[1])) > 1]  # not a title
        if not rows:
            raise UserError("line 1: found no two columns between tabs, semicolons or commas")
        (start, first), columns = rows[0], pick_columns(rows, args)
    is_header = bool(header) or looks_like_a_header(rows, columns, ours)
    if not header or start > 1:
        how = f"column {columns[0] + 1} is read as {args.source} and column {columns[1] + 1} as"
        print(f"{path}: {how} {args.target}, from line {start + is_header}")
    below = [cells for line, cells in samples[separator] if line >= start]
    sample = [cells[c] for cells in below for c in columns if c < len(cells)]
    all_quoted = len(sample) > 2 and all(QUOTED.fullmatch(cell) for cell in sample)
    headings = {*first} if is_header else None
    is_by_name = is_header and languages_named([first[c] for c in columns], ours)
    in_order = ours if columns[0] < columns[1] else ours[::-1]
    width = max(len(first), min((len(c) for c in below if c != first), default=0))

    def text(cell: str) -> str:
        """Quotation marks in a TSV file are text, unless only a spreadsheet can have put them."""
        quoted = separator == "\t" and (all_quoted or '""' in cell) and QUOTED.fullmatch(cell)
        return cell[1:-1].replace('""', '"') if quoted else cell

    for line, cells in read_rows(chain(head, lines), separator):
        if line < start or (is_header and cells == first):
            continue
        sides = [text(cells[c]) for c in columns if c < len(cells)]
        rest = [] if is_by_name else [cell for c, cell in enumerate(cells) if c not in columns]
        named = {*languages_named(sides, ours)} & {*ours}  # "it" and "es" may well be a pair
        is_new_header = len(named) == 2 or "en" in named or {*cells} == headings
        if is_new_header or languages_named(rest, ours) not in ([], in_order):
            advice = "keep one header and one order in a file, or pick the text as in --columns 3 4"
            raise UserError(f"line {line} has language codes or a second header, {cells}; {advice}")
        if not (slip := find_slip(cells, first, width, max(columns), separator)):
            yield sides[0], sides[1]
        elif args.skip_ragged:
            yield separator.join(cells), ""  # counted with the pairs that lack a side
        else:
            raise UserError(f"line {line}{slip} Mend it, or use --skip-ragged")
