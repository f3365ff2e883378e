"""Reading run folders, and the tables that plot.py prints from them."""

import statistics
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from transformer_translator.model_file import load_file, read_log
from transformer_translator.settings import Settings


def print_samples(run: Path) -> None:
    """The fixed sentences, from the first evaluation to the last."""
    history: dict[tuple[str, str], list[str]] = {}
    for row in read_log(run):
        for source, output in row.get("samples", []):
            shown = repr(output if len(output) <= 80 else output[:79] + "…")
            history.setdefault((row["direction"], source), []).append(f"{row['step']:>8}  {shown}")
    for (direction, source), lines in history.items():
        print(f"{'step':>8}  {source!r} ({direction})", *lines, "", sep="\n")


def run_names(runs: list[Path]) -> list[str]:
    """Each run's folder name, or its whole path where two names are alike."""
    names = [(run.resolve().parent if run.is_file() else run.resolve()).name for run in runs]
    return names if len(set(names)) == len(runs) else [str(run) for run in runs]


def summarize(run: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A run's settings, and its figures. With both directions, a score is their average."""
    rows = read_log(run)
    folder = run if run.is_dir() else run.parent
    path = folder / "resume.pt" if (folder / "resume.pt").exists() else folder / "model.pt"
    saved = load_file(path)
    settings = asdict(Settings(**saved["settings"]))
    settings |= {name: Path(settings[name]).name for name in ("data", "init")}

    def best(key: str, pick: Any, digits: int) -> str:
        by_step = defaultdict(list)
        for row in rows:
            if row["kind"] == "validation" and key in row:
                by_step[row["step"]].append(row[key])
        return f"{pick(map(statistics.mean, by_step.values())):.{digits}f}" if by_step else "-"

    speeds = [row["tokens_per_second"] for row in rows if "tokens_per_second" in row]
    return settings, {
        "parameters": f"{sum(tensor.numel() for tensor in saved['weights'].values()):,}",
        "tokens/s": f"{statistics.median(speeds):,.0f}" if speeds else "-",
        "validation loss": best("validation_loss", min, 3),
        "BLEU": best("bleu", max, 1),
    }


def print_comparison(runs: list[Path]) -> None:
    """One row for each run: the settings in which they differ, then size, speed and best scores."""
    summaries = [summarize(run) for run in runs]
    first, figures = summaries[0]
    differing = [key for key in first if any(other[key] != first[key] for other, _ in summaries)]
    rows = [["run", *differing, *figures]]
    for name, (settings, figures) in zip(run_names(runs), summaries, strict=True):
        rows.append([name, *(str(settings[key]) for key in differing), *figures.values()])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
