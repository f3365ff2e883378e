"""Loading a data set from the Hugging Face Hub, or from a folder in its layout."""

import re
from pathlib import Path

import datasets

from .commands import UserError
from .headings import column_name
from .settings import Settings

WAYS_OUT = "\nUse --data with your own file or folder, or try --preset smoke."


def is_in_hub_layout(folder: Path) -> bool:
    card = folder / "README.md"
    has_configurations = card.is_file() and b"config_name" in card.read_bytes()
    return has_configurations or any([*folder.glob("*.parquet"), *folder.glob("data/train*")])


def pick_configuration(known: list[str], s: Settings) -> str | None:
    """Such as "en-es", "iwslt2017-es-en" or "eng_Latn-spa_Latn"; else one that names no pair."""
    pair = [column_name(s.source), column_name(s.target)]
    for wanted in pair, pair[::-1]:
        for name in known:
            parts = [column_name(part) for part in name.split("-" if "-" in name else "_")]
            if parts[-2:] == wanted:
                return name
    if "default" in known:
        return "default"
    return known[0] if len(known) == 1 and "-" not in known[0] else None


def load_from_hub(name: str, s: Settings, cache: str | None) -> dict[str, datasets.Dataset]:
    tries = sorted([f"{s.source}-{s.target}", f"{s.target}-{s.source}"])  # OPUS has only "de-en"
    for configuration in tries:
        try:
            return dict(datasets.load_dataset(name, configuration, cache_dir=cache))
        except Exception as error:  # each of its readers and HTTP clients has errors of its own
            if not re.search("Available(:| configs)", str(error)):
                raise UserError(explain(error, s) + WAYS_OUT) from error
            known = re.findall(r"'([^']+)'", str(error).partition("Available")[2])
            has = "has so far downloaded" if "cache" in str(error) else "has"
            if (fitting := pick_configuration(known, s)) and fitting not in tries:
                tries.append(fitting)
    cause = f"{s.data} has no pair {s.source}-{s.target}; it {has} {', '.join(known)}"
    raise UserError(cause + WAYS_OUT)


def explain(error: BaseException, s: Settings) -> str:
    """The real cause, which `datasets` often wraps in another."""
    causes = [error]
    while (earlier := causes[-1].__cause__ or causes[-1].__context__) and earlier not in causes:
        causes.append(earlier)
    statuses = [getattr(getattr(cause, "response", 0), "status_code", 0) for cause in causes]
    story = " ".join(map(repr, causes))
    detail = (str(error.__cause__ or error) or repr(error)).splitlines()[0]
    if Path(s.data).exists():
        return f"cannot read {s.data}: {detail}"
    if "gated dataset" in story or "GatedRepo" in story:
        return f"{s.data} is gated: ask for access on its page on the Hub, then run `hf auth login`"
    if busy := [status for status in statuses if status == 429 or status >= 500]:
        return f"the Hub is busy or down (HTTP {busy[0]}); try again in a few minutes"
    if re.search("RemoteProtocol|ReadError|IncompleteRead|ChunkedEncoding|Consistency", story):
        return f"the download of {s.data} was cut short; the same command tries again"
    if isinstance(error, datasets.exceptions.DatasetNotFoundError):
        return f"{s.data} is neither a file or folder here nor a data set on the Hub"
    if isinstance(error, ConnectionError | FileNotFoundError) or "Timeout" in story:
        return f"no file or folder here is called {s.data}, and we cannot reach the Hub for it"
    return f"cannot read {s.data}: {detail}"
