"""Which training pairs are dropped, and telling the user so."""

import hashlib
import sqlite3

from .commands import say
from .settings import Settings
from .splits import Texts
from .vocabulary import plain

FLAG_THAT_KEEPS = {
    "too long": "a larger --max-length",
    "mismatched in length": "a larger --max-ratio, or 0",
    "repeated": "--no-drop-repeats",
    "untranslated": "--no-drop-copies",
}


class Filter:
    def __init__(self, s: Settings, held_out: Texts) -> None:
        self.s = s
        self.held_sources = {plain(a).lower() for a, _ in held_out}
        self.held_targets = {plain(b).lower() for _, b in held_out if s.both_directions}
        self.seen = sqlite3.connect("")  # a set that spills to a temporary file, so memory is flat
        self.seen.execute("CREATE TABLE pairs (hash INTEGER PRIMARY KEY)")

    def reason_to_drop(self, a: str, b: str, lengths: list[int]) -> str:
        """Why a pair, with these numbers of tokens, is no good for training; or nothing."""
        s, (short, long) = self.s, sorted(lengths)
        if not (a and b):
            return "empty"
        if long > s.max_length:
            return "too long"
        if s.max_ratio and long > s.max_ratio * short + 10:  # most likely no translation
            return "mismatched in length"
        if a.lower() in self.held_sources or b.lower() in self.held_targets:
            return "held out"
        if s.drop_copies and len(a) > 30 and a.lower() == b.lower():  # a name may stay the same
            return "untranslated"
        if s.drop_repeats and not self.is_new(f"{a}\t{b}"):
            return "repeated"
        return ""

    def is_new(self, text: str) -> bool:
        number = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)
        return self.seen.execute("INSERT OR IGNORE INTO pairs VALUES (?)", [number]).rowcount > 0

    def close(self) -> None:
        self.seen.close()


def ways_to_keep(dropped: dict[str, int]) -> str:
    reasons = sorted(dropped.keys() & FLAG_THAT_KEEPS, key=lambda why: -dropped[why])
    return "".join(f"\n    to keep those {why}: {FLAG_THAT_KEEPS[why]}" for why in reasons)


def report_dropped(kept: int, dropped: dict[str, int], validation_rows: int) -> None:
    counts = ", ".join(f"{count:,} {why}" for why, count in sorted(dropped.items()))
    say(f"{kept:,} training pairs; dropped: {counts or 'none'}")
    lost = sum(dropped.values())
    expected = min(validation_rows, dropped.get("held out", 0))  # these may be that split itself
    if (share := (lost - expected) / (kept + lost)) > 0.2:
        say(f"WARNING: the filters dropped {share:.0%} of the pairs{ways_to_keep(dropped)}")
