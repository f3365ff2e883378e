"""Reading pairs from files that have one sentence, or one JSON object, on each line."""

import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from .commands import UserError
from .headings import find_keys

Pair = tuple[str, str]

MAX_LINE = 1_000_000  # characters
NOT_TEXT = re.compile("[\ud800-\udfff\0]")  # bytes that the encoding could not read


def read_lines(path: Path, encoding: str, newline: str) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    advice = "Save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        with opener(path, "rt", encoding=encoding, errors="surrogateescape", newline=newline) as f:
            for number, line in enumerate(iter(lambda: f.readline(MAX_LINE + 1), ""), 1):
                if NOT_TEXT.search(line):
                    raise UserError(f"{path}, line {number}: this is not {encoding} text. {advice}")
                if len(line) > MAX_LINE:
                    raise UserError(f"{path}, line {number}: over {MAX_LINE:,} characters long")
                if number == 1 and "\n" not in line and "\r" in line.strip():
                    raise UserError(f"{path}: its lines end in a lone CR; save it with LF or CRLF")
                yield line.lstrip("\ufeff")  # a byte-order mark, also where files were joined
    except UnicodeError as error:  # not every codec can escape the bytes that it cannot read
        raise UserError(f"{path} is not {encoding} text ({error}). {advice}") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}); fetch it again") from error


def read_aligned(paths: list[Path], encoding: str) -> Iterator[Pair]:
    """Line n of one file with line n of the other. Only \\n ends a line, so they cannot slip."""
    for a, b in zip_longest(*(read_lines(path, encoding, "\n") for path in paths)):
        if a is not None and b is not None:
            yield a, b
        elif (a or b or "").strip():  # blank lines at the end of one file do no harm
            counts = [sum(1 for _ in read_lines(path, encoding, "\n")) for path in paths]
            cause = f"{paths[0]} has {counts[0]:,} lines but {paths[1]} has {counts[1]:,}"
            raise UserError(f"{cause}; line n of one must translate line n of the other")


def read_json_lines(lines: Iterable[str], languages: Sequence[str]) -> Iterator[Pair]:
    """Objects like {"en": ..., "es": ...}, bare or under "translation"."""
    names: list[str] = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            row = row["translation"] if isinstance(row.get("translation"), dict) else row
        except (ValueError, AttributeError, RecursionError):
            cause = f"line {number} is not one JSON object"
            raise UserError(f"{cause}; JSON is read as JSON Lines, with a pair a line") from None
        if not (names and row.keys() >= set(names)):
            names = find_keys(list(row), languages)
        if not names:
            cause = f"line {number} has the keys {list(row)}: which are {' and '.join(languages)}?"
            raise UserError(f"{cause} Use --source and --target, or --columns")
        a, b = ("" if row[name] is None else row[name] for name in names)
        if not (isinstance(a, str) and isinstance(b, str)) or NOT_TEXT.search(a + b):
            raise UserError(f"line {number}: {' and '.join(names)} must both hold text")
        yield a, b
