"""How every command of this project starts and ends."""

import contextlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator


class UserError(ValueError):
    """A mistake in what a user gave us. Its text names the cause and the way out."""


def run_command(command: Callable[[], None]) -> None:
    """Run a command so that it writes UTF-8, and a user's mistake ends without a traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    if threading.current_thread() is threading.main_thread():  # `kill` should clean up, too
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        command()
    except BrokenPipeError:  # the reader has left, as `| head` does; let the last flush go nowhere
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        sys.exit(130)
    except (UserError, OSError) as error:  # any other is a slip in the code, with a traceback
        sys.exit(f"error: {error}")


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
