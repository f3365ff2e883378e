"""How every command of this project starts, reads, speaks and ends."""

import contextlib
import io
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import BinaryIO

from tqdm import tqdm

MAX_LINE = 100_000  # characters in a text to translate
printing = threading.Lock()  # a paused terminal holds up whoever prints; the clock looks at this


class UserError(ValueError):
    """A mistake in what a user gave us. Its text names the cause and the way out."""


def run_command(command: Callable[[], None]) -> None:
    """Run a command so that it writes UTF-8, and a user's mistake ends without a traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    is_main = threading.current_thread() is threading.main_thread()  # only it may handle signals
    before = {number: signal.getsignal(number) for number in signal.Signals if is_main}
    try:
        if is_main:  # `kill` should clean up, too
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        command()
    except BrokenPipeError:  # the reader has left, as `| head` does; let the last flush go nowhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:  # any other is a slip in the code, with a traceback
        sys.exit(f"error: {error}")
    finally:  # a notebook lives on
        for number, handler in before.items():
            if handler is not None and handler != signal.getsignal(number):
                signal.signal(number, handler)


def say(text: str, end: str = "\n") -> None:
    """Print above the progress bar. A terminal that has closed must not stop us from saving."""
    with printing, contextlib.suppress(OSError):
        tqdm.write(text, end=end)
        sys.stdout.flush()


def complain(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def checking_flags() -> Iterator[None]:
    """transformer.py refuses a bad value with a ValueError. In here, the value is a user's."""
    try:
        yield
    except ValueError as error:
        raise UserError(str(error)) from None


def advise(texts: list[str]) -> None:
    """translate.py's arguments are texts. Say so where something else seems to be meant."""
    if files := [text for text in texts if os.path.isfile(text)]:
        advice = f"this translates the name; for the file's text, put < before {files[0]!r}"
    elif len(texts) > 1 and not any(" " in text for text in texts):
        advice = "each argument is translated alone; put a sentence in quotation marks"
    else:
        return
    print(f"note: {advice}", file=sys.stderr)


def check_encoding(text: str) -> None:
    if re.search("[\udc80-\udcff]", text):  # how Python hands over undecodable bytes
        raise UserError("the text is not UTF-8; set your terminal's encoding to UTF-8")


def read_lines(stream: BinaryIO) -> Iterator[list[str]]:
    """The lines that are waiting, up to 100 kB at a time. Only \\n ends a line."""
    read = getattr(stream, "read1", stream.read)  # read1 takes what is there, and waits for no more
    rest, number, more = b"", 0, b"?"
    while more:
        more = read(100_000)
        *rows, rest = (rest + more).split(b"\n")
        if rest and (not more or len(rest) > 4 * MAX_LINE + 8):  # the last, or far too long
            rows, rest = [*rows, rest], b""
        batch: list[str] = []
        for row in rows:
            line, number = row.decode("utf-8-sig", "surrogateescape").rstrip("\r"), number + 1
            if (is_long := len(line) > MAX_LINE) or re.search("[\udc80-\udcff\0]", line):
                yield from [batch] if batch else []  # the lines before it still get answers
                fault = f"has over {MAX_LINE:,} characters" if is_long else "is not UTF-8"
                way_out = "save the text as UTF-8, a paragraph a line"
                raise UserError(f"line {number} {fault}; {way_out}")
            batch.append(line)
        if batch:
            yield batch
