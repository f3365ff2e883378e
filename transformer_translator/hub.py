"""Loading a data set from the Hugging Face Hub, or from a folder in its layout."""

import re
from itertools import product
from pathlib import Path

import datasets

from .commands import UserError
from .headings import column_name
from .settings import Settings

Splits = dict[str, datasets.Dataset]
WAYS_OUT = "\nUse --data with your own file or folder, or try --preset smoke."


def is_in_hub_layout(folder: Path) -> bool:
    card = folder / "README.md"
    has_configurations = card.is_file() and b"config_name" in card.read_bytes()
    # Beside a train.tsv, an old.parquet is a stray; beside a notes.txt, it is the corpus.
    parquet = "*train*.parquet" if any(folder.glob("[Tt]rain.*")) else "*.parquet"
    return has_configurations or any([*folder.glob(parquet), *folder.glob("data/train*")])


def pick_configuration(known: list[str], s: Settings) -> str | None:
    """Such as "en-es", "iwslt2017-es-en" or "eng_Latn-spa_Latn"; else one that names no pair."""
    pair = [column_name(s.source), column_name(s.target)]
    exact = [name for name in known if sorted(name.split("-")) == sorted([s.source, s.target])]
    for wanted, name in product([pair, pair[::-1]], exact or known):
        if [*map(column_name, name.split("-" if "-" in name else "_"))][-2:] == wanted:
            return name
    if "default" in known:
        return "default"
    return known[0] if len(known) == 1 and "-" not in known[0] else None


def load_from_hub(name: str, s: Settings, cache: str | None, pair: str = "") -> Splits:
    usual = "-".join(sorted([s.source, s.target]))  # OPUS has "de-en", and never "en-de"
    try:
        return dict(datasets.load_dataset(name, pair or usual, cache_dir=cache))
    except Exception as error:  # each of its readers and HTTP clients has errors of its own
        known = re.findall(r"'([^']+)'", str(error).partition("Available")[2])
        if not pair and (fitting := pick_configuration(known, s)):
            return load_from_hub(name, s, cache, fitting)
        raise UserError(explain(error, ", ".join(known), s) + WAYS_OUT) from error


def explain(error: BaseException, known: str, s: Settings) -> str:
    """The real cause, which `datasets` often wraps in another."""
    causes = [error]
    while (earlier := causes[-1].__cause__ or causes[-1].__context__) and earlier not in causes:
        causes.append(earlier)
    statuses = [getattr(getattr(cause, "response", 0), "status_code", 0) for cause in causes]
    story, pair = " ".join(map(repr, causes)), f"{s.source}-{s.target}"
    if known and "in the cache" in str(error):  # it has fallen back on what it downloaded before
        return f"cannot reach the Hub for {pair}; try again later. So far downloaded: {known}"
    if known:
        return f"{s.data} has no pair {pair}; it has {known}"
    if "gated dataset" in story or "GatedRepo" in story:
        return f"{s.data} is gated: ask for access on its page on the Hub, then run `hf auth login`"
    if busy := [status for status in statuses if status == 429 or status >= 500]:
        return f"the Hub is busy or down (HTTP {busy[0]}); try again in a few minutes"
    if re.search("RemoteProtocol|ReadError|IncompleteRead|ChunkedEncoding|Consistency", story):
        return f"the download of {s.data} was cut short; the same command tries again"
    if isinstance(error, datasets.exceptions.DatasetNotFoundError):
        return f"{s.data} is neither a file or folder here nor a data set on the Hub"
    is_unreached = isinstance(error, ConnectionError | FileNotFoundError) or "Timeout" in story
    if is_unreached and not Path(s.data).exists():
        return f"no file or folder here is called {s.data}, and we cannot reach the Hub for it"
    return f"cannot read {s.data}: {(str(error.__cause__ or error) or repr(error)).splitlines()[0]}"
