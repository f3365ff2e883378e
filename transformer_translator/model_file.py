"""Writing, reading and finding the .pt files. docs/run-folder.md describes what is in them."""

import contextlib
import io
import json
import os
import sys
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from .commands import UserError

FORMAT = 3  # of model.pt and resume.pt
MODEL_FACTS = "source", "targets", "max_length", "habits"  # saved as they are: see Translator
STARTER = Path(__file__).parents[1] / "starter" / "model.pt"
EVERYDAY = STARTER.with_name("everyday.tsv")  # generated pairs, under a title and a header
LEAST_BLEU, MOST_LOSS = 2, 4.5  # of a run that has learnt something; loss, if it has no BLEU


def save(contents: dict[str, Any], path: Path) -> None:
    """Write beside the file, then rename: a crash or a full disk leaves the old one whole."""
    buffer, draft = io.BytesIO(), path.with_suffix(".tmp")
    torch.save(contents, buffer)
    try:
        with open(draft, "wb") as file:
            file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        for _ in range(10):  # Windows refuses while a virus scanner or a reader has the file open
            with contextlib.suppress(PermissionError):
                return os.replace(draft, path)
            time.sleep(0.2)
        os.replace(draft, path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(f"cannot save {path}: {error.strerror}. Earlier files are whole.") from error


def load_file(path: Path) -> dict[str, Any]:
    """Read model.pt or resume.pt. With weights_only, a file cannot run code."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not look at the checksums
                raise zipfile.BadZipFile
        saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        newer = saved["format"] > FORMAT
    except OSError:
        raise
    except Exception as error:
        raise UserError(f"{path} is damaged or not from train.py; use another copy") from error
    if newer:
        raise UserError(f"{path} comes from a newer version of this program; please update")
    return saved


def model_path(name: str | Path) -> Path:
    """The file that a user means by a model.pt, a run folder or "starter"."""
    path = STARTER if name == "starter" else Path(name)
    path = path / "model.pt" if path.is_dir() else path
    if not path.is_file():
        raise UserError(f"there is no model at {path}; `python train.py` makes one")
    return path


def load_model(name: str | Path) -> dict[str, Any]:
    saved = load_file(path := model_path(name))
    if not saved.keys() >= {"config", "weights", "tokenizer", *MODEL_FACTS}:
        raise UserError(f"{path} is not a whole model; use a run's model.pt")
    return saved


def load_resume(folder: Path) -> dict[str, Any]:
    """What a run folder's resume.pt holds, or nothing if it has none."""
    path = folder / "resume.pt"
    saved = load_file(path) if path.exists() else {}
    if saved and "state" not in saved:
        way_out = f'to go on from its weights, use --init "{path}" with another --out'
        raise UserError(f"{path} is a copy of a model.pt, which cannot be resumed; {way_out}")
    return saved


def read_log(run: Path) -> list[dict[str, Any]]:
    """The rows of a run folder's log.jsonl. A trainer may be in the middle of the last one."""
    path, rows = run / "log.jsonl" if run.is_dir() else run, []
    if not path.is_file():
        raise UserError(f"there is no log at {path}; name a run folder, such as runs/en-es")
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
                rows.append(row | {"kind": str(row["kind"]), "step": int(row.get("step", 0))})
            except (ValueError, KeyError, TypeError):
                if line.strip() and (line.endswith("\n") or not rows):
                    raise UserError(f"line {number} of {path} is not from train.py") from None
    if not rows:
        raise UserError(f"{path} is still empty")
    return rows


def newest_model() -> Path:
    """The newest run under runs/ that has learnt something, or else the starter."""
    note = ""
    for path in sorted(Path("runs").glob("*/model.pt"), key=os.path.getmtime, reverse=True):
        saved: dict[str, Any] = {}
        with contextlib.suppress(UserError):  # loading it for use will say what is wrong
            saved = load_file(path)
        if saved.get("settings", {}).get("preset") == "smoke":  # it knows only a toy language
            continue
        rows = []
        with contextlib.suppress(UserError):
            rows = [row for row in read_log(path.parent) if row["kind"] == "validation"]
        bleu = max((row["bleu"] for row in rows if "bleu" in row), default=None)
        bleu = saved.get("validation", {}).get("bleu", bleu)  # formats 1 and 2 have only the log
        loss = min((row["validation_loss"] for row in rows), default=0)
        if bleu >= LEAST_BLEU if bleu is not None else loss < MOST_LOSS:
            score = "" if bleu is None else f" (validation BLEU {bleu:.1f})"
            print(f"Using {path}{score}; for the starter, add --model starter", file=sys.stderr)
            return path
        note = note or f" ({path.parent} has learnt too little so far)"
    print(f"Using the starter model{note}; python train.py trains your own", file=sys.stderr)
    return STARTER
