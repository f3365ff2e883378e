"""A clock that stands still while the process does, so that pauses and sleep spend no budget."""

import threading
import time

from .commands import printing

LONGEST_GAP = 1.0  # seconds; a thread looks five times as often, so a longer gap was a pause


class Clock:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.last: float | None = None
        self.awake = 0.0

    def read(self) -> float:
        with self.lock:
            now = time.monotonic()
            if self.last is None:
                threading.Thread(target=self.keep_looking, daemon=True).start()
            elif not printing.locked():
                self.awake += min(now - self.last, LONGEST_GAP)
            self.last = now
            return self.awake

    def keep_looking(self) -> None:
        while not threading.Event().wait(LONGEST_GAP / 5):
            self.read()


seconds_awake = Clock().read
