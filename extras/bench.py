"""Measure this project beside its rivals, on your hardware. Each command prints one table.

    python extras/bench.py steps --data FOLDER       training tokens/s, against nn.Transformer
    python extras/bench.py race --data FOLDER        BLEU after equal time, against the same
    python extras/bench.py departures --data FOLDER  what each departure from the paper gains
    python extras/bench.py decode                    against Hugging Face and CTranslate2
    python extras/bench.py cache                     decoding with the cache and without
    python extras/bench.py pretrained                SmolLM2 in our layers and in Hugging Face's
    python extras/bench.py command --model RUN --text FILE    translate.py's time and memory
    python extras/bench.py export --model RUN --text FILE     the same beside its CTranslate2 export

For the first three, any further flags go to train.py. Run nothing else on the machine meanwhile.
"""

import argparse
import itertools
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import train
import transformer
from extras.baseline import BaselineRun
from transformer import (
    EOS,
    Config,
    Transformer,
    beam_search,
    greedy_search,
    pick_device,
    pick_precision,
    uncached_search,
)
from transformer_translator import scoring
from transformer_translator.commands import UserError, run_command
from transformer_translator.flags import parse_flags
from transformer_translator.model_file import read_log
from transformer_translator.planning import make_settings
from transformer_translator.settings import CHOICES

PAPER_BASE = Config(vocab_size=32_000)
BEAMS = ["1", "4"]
BASELINE_RATES = ["1.5e-3", "3e-3", "5e-3"]
# A child's peak memory starts at its parent's, so it gets a small parent, which prints that peak.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
PROMPTS = [
    "Explain why the sky is blue.",
    "Write a short poem about a lighthouse.",
    "How do I sort a list in Python?",
    "Give me three tips for learning Spanish.",
    "What is 17 plus 25? Show your steps.",
]
DEPARTURES = {  # flags that undo each one
    "another seed": "--seed 1",  # undoes nothing: it shows how much of a difference is luck
    "Adam for all weights": "--optimizer adam --lr 3e-3 --no-zero-init",  # zeros stall Adam
    "sinusoidal positions": "--positions sinusoidal",
    "Noam schedule": "--noam-warmup 100 --lr 9e-3 --no-noam-at-lr",  # Muon peaks as in ours
    "updates of 6,000 tokens": "--accumulate 4",
    "norm after each sublayer": "--no-pre-norm",
    "random output matrices": "--no-zero-init",
}


def hardware(device: torch.device) -> str:
    name = str(torch.cpu.get_capabilities().get("cpu_name") or platform.processor())
    if device.type == "cuda":
        name = torch.cuda.get_device_name()
    precision = str(pick_precision(device)).removeprefix("torch.")
    threads = f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return f"{name.strip()} ({device}, trains in {precision}; {threads}), torch {torch.__version__}"


def table(header: list[str], rows: list[list[Any]]) -> None:
    print()
    for row in header, ["---"] * len(header), *rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def summary(values: list[float], digits: int = 0) -> str:
    """The median, and the lowest and highest value."""
    figures = statistics.median(values), min(values), max(values)
    return "{} ({} to {})".format(*(f"{figure:,.{digits}f}" for figure in figures))


def rates(
    jobs: dict[str, Callable[[], float]], rounds: int, device: torch.device
) -> dict[str, list[float]]:
    """Each job's work per second. They take turns, so a machine's slow spells hit all alike."""
    results: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            start = time.perf_counter()
            work = job()
            if device.type != "cpu":
                torch.accelerator.synchronize()
            results[name].append(work / (time.perf_counter() - start))
    return {name: values[1:] for name, values in results.items()}  # the first round warms up


def flops_per_target_token(run: train.Run) -> float:
    """2 forward and 4 backward for each weight that a real token meets. Muon's are not counted."""
    source, target = run.corpus.pairs.lengths.sum(dim=0).tolist()
    weights = 0.0
    for name, matrix in run.model.named_parameters():
        reads_source = re.search(r"^encoder|cross_attention.sublayer.(key|value)", name)
        weights += matrix.numel() * (matrix.ndim == 2) * (source / target if reads_source else 1)
    return 6 * weights


def steps(args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    def make(kind: type[train.Run], *more: str) -> train.Run:
        return kind(make_settings(parse_flags([*flags, *more, "--out", str(scratch)])))

    def some_steps(run: train.Run) -> float:
        run.logbook.totals.zero_()
        for _ in range(args.updates):
            run.step()
        return run.logbook.totals[2].item()  # target tokens

    runs = {"ours": make(train.Run), "ours with AdamW": make(train.Run, "--optimizer", "adam")}
    runs["nn.Transformer with AdamW"] = make(BaselineRun)
    ours = runs["ours"]
    if ours.precision != torch.float32:
        runs["the same in fp32"] = make(BaselineRun)
        runs["the same in fp32"].precision = torch.float32
    size = 8192 if ours.device.type == "cuda" else 2048
    square = torch.randn(size, size, device=ours.device, dtype=ours.precision)
    jobs: dict[str, Callable[[], float]] = {n: partial(some_steps, r) for n, r in runs.items()}
    jobs["product"] = lambda: sum(2 * size * (square @ square).numel() for _ in range(3))
    results = rates(jobs, args.rounds, ours.device)
    peak, cost = statistics.median(results.pop("product")), flops_per_target_token(ours)
    rows = [
        [n, summary(v), f"{statistics.median(v) * cost / peak:.0%}"] for n, v in results.items()
    ]
    table([ours.settings.preset, "target tokens/s", f"share of {peak / 1e9:,.0f} GFLOP/s"], rows)
    if ours.device.type == "cuda":
        print(f"Peak memory, all models loaded: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


def trial(script: str, flags: list[str], minutes: float, folder: Path) -> dict[str, Any]:
    """Run a training command, and read its last figures from its log."""
    out, start = tempfile.mkdtemp(dir=folder), time.perf_counter()
    line = [sys.executable, str(ROOT / script), *flags, "--minutes", str(minutes), "--out", out]
    subprocess.run(line, check=True, stdout=subprocess.DEVNULL)
    last = {row["kind"]: row for row in read_log(Path(out))}
    result = {
        "minutes": minutes,
        "start to exit": f"{(time.perf_counter() - start) / 60:.1f}",
        "epochs": f"{last['final']['epochs']:.2f}",
        "validation loss": round(last["validation"]["validation_loss"], 3),
        "validation BLEU": round(last["validation"]["bleu"], 1),
        "test BLEU": round(last["final"]["bleu"], 1),
    }
    print(*line[1:], result, file=sys.stderr, flush=True)
    return result


def race(args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    """Short runs choose the baseline's learning rate on validation loss; then the full time."""

    def baseline(rate: str, minutes: float) -> dict[str, Any]:
        recipe = ["--warmup", "0.15", *flags, "--lr", rate]  # AdamW needs a longer one than Muon
        return trial("extras/baseline.py", recipe, minutes, scratch)

    results = {f"baseline, lr {r}": baseline(r, args.minutes / 4) for r in BASELINE_RATES}
    best = min(BASELINE_RATES, key=lambda r: results[f"baseline, lr {r}"]["validation loss"])
    results["ours"] = trial("train.py", flags, args.minutes, scratch)
    results[f"baseline, best lr ({best})"] = baseline(best, args.minutes)
    for name, share in ("half", 2), ("a quarter of", 4):
        results[f"ours, {name} the time"] = trial("train.py", flags, args.minutes / share, scratch)
    table(["", *results["ours"]], [[name, *row.values()] for name, row in results.items()])


def departures(args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    results = {
        name: trial("train.py", flags + undo.split(), args.minutes, scratch)
        for name, undo in ({"ours": ""} | DEPARTURES).items()
    }
    table(["", *results["ours"]], [[name, *row.values()] for name, row in results.items()])


def precisions(device: torch.device) -> dict[str, torch.dtype]:
    """32 bits, and 16 where the device has them, by name."""
    return {str(dtype)[6:]: dtype for dtype in (torch.float32, pick_precision(device))}


def our_decoder(device: torch.device, dtype: torch.dtype, greedy: Any = greedy_search) -> Any:
    """Like those of peers.py: (source, beam, length) gives each translation's length."""
    model = Transformer(PAPER_BASE).to(device, dtype).eval()
    model.embedding.table.data[EOS] = 0  # never the favourite, so only the cap ends a sentence

    def decoder(source: Tensor, beam: int, length: int) -> list[int]:
        search = partial(beam_search, beam=beam) if beam > 1 else greedy
        with mock.patch.object(
            transformer, "length_limits", lambda s: s.new_full([len(s)], length - 1)
        ):
            return [len(tokens) + 1 for tokens in search(model, source)]  # EOS is a step too

    return decoder


def speeds(
    args: argparse.Namespace, decoders: dict[str, Any], sentences: int, beam: int, length: int
) -> list[str]:
    device = pick_device(args.device)
    source = torch.randint(3, PAPER_BASE.vocab_size - 1, (sentences, length), device=device)

    def job(decoder: Any) -> float:
        if (lengths := decoder(source, beam, length)) != [length] * sentences:
            raise RuntimeError(f"expected {length} tokens for each sentence, got {lengths}")
        return sentences * length

    jobs: dict[str, Any] = {name: partial(job, d) for name, d in decoders.items()}
    return [summary(values) for values in rates(jobs, args.rounds, device).values()]


def import_peers() -> Any:
    try:
        from extras import peers
    except ImportError as error:
        raise UserError(f'{error.name} is missing: pip install ".[bench]"') from error
    return peers


def decode(args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    device, config, peers = pick_device(args.device), PAPER_BASE, import_peers()
    decoders = {}
    for kind, dtype in precisions(device).items():
        decoders[f"ours, {kind}"] = our_decoder(device, dtype)
        decoders[f"Hugging Face, {kind}"] = peers.hugging_face(config, device, dtype)
    for kind in "float32", "int8":
        decoders[f"CTranslate2, {kind}"] = peers.ctranslate(config, device, kind)
    cases = {"1, greedy": (1, 1), "1, beam 4": (1, 4), "32, greedy": (32, 1), "32, beam 4": (32, 4)}
    columns = [speeds(args, decoders, *case, length=24) for case in cases.values()]
    table(["tokens/s", *cases], [list(row) for row in zip(decoders, *columns, strict=True)])


def cache(args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    device, loops = pick_device(args.device), {}
    for kind, dtype in precisions(device).items():
        for name, search in ("cached", greedy_search), ("uncached", uncached_search):
            loops[f"{name}, {kind}"] = our_decoder(device, dtype, search)
    rows = [[f"{n}, greedy", *speeds(args, loops, n, beam=1, length=96)] for n in args.sentences]
    table(["tokens/s, 96 tokens", *loops], rows)


def pretrained(args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    writers, logit_error = import_peers().language_models(args.model, pick_device(args.device))
    ours, theirs = ([write(prompt) for prompt in PROMPTS] for write in writers.values())
    same = sum(a == b for a, b in zip(ours, theirs, strict=True))
    print(f"Largest difference in a logit: {max(map(logit_error, PROMPTS)):.1e}")
    print(f"The same {len(ours[0])} greedy tokens: {same} of {len(PROMPTS)} prompts")
    jobs: Any = {name: lambda w=write: len(w(PROMPTS[0])) for name, write in writers.items()}
    results = rates(jobs, args.rounds, pick_device(args.device))
    table(["", "tokens/s"], [[name, summary(values, 1)] for name, values in results.items()])


def measure(line: list[str], text: Path | str = os.devnull) -> tuple[float, float, str]:
    """Run Python on a file of input: seconds from start to exit, peak megabytes, and its output."""
    if sys.platform == "win32":
        raise UserError("this table needs macOS or Linux, to read a process's peak memory")
    start = time.perf_counter()
    with open(text, "rb") as stdin:
        launch = [sys.executable, "-c", LAUNCHER, sys.executable, *line]
        done = subprocess.run(launch, stdin=stdin, stdout=subprocess.PIPE, encoding="utf-8")
    if done.returncode:
        raise UserError(f"{' '.join(line)} failed")
    output, _, peak = done.stdout.rstrip().rpartition("\n")
    megabytes = int(peak) / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start, megabytes, output


def command(args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    (scratch / "ten").write_bytes((args.text.read_bytes().rstrip(b"\n") + b"\n") * 10)
    line = [str(ROOT / "translate.py"), "--model", args.model, "--device", args.device]
    short = {"import torch": ["-c", "import torch"], "one sentence": [*line, "The house is big."]}
    turns = [[measure(job) for job in short.values()] for _ in range(args.rounds)]
    results = dict(zip(short, zip(*turns, strict=True), strict=True))
    results["the file"] = (measure(line, args.text),)
    results["ten times that"] = (measure(line, scratch / "ten"),)
    rows = [
        [name, summary([seconds for seconds, *_ in values], 2), f"{values[0][1]:.0f}"]
        for name, values in results.items()
    ]
    table(["", "seconds", "peak MB"], rows)


def export(args: argparse.Namespace, flags: list[str], scratch: Path) -> None:
    """Whole processes on a CPU. Start-up, timed on empty input, is taken off."""
    lines = {"ours": [str(ROOT / "translate.py"), "--model", args.model, "--raw", "--device=cpu"]}
    for kind, more in ("fp32", []), ("int8", ["--int8"]):
        folder = str(scratch / kind)
        measure([str(ROOT / "extras/export.py"), "--model", args.model, "--out", folder, *more])
        lines[f"CTranslate2, {kind}"] = [str(ROOT / "extras/run_export.py"), folder]
    rows, outputs = [], {}
    start_up = {
        name: min(measure(line)[0] for _ in range(args.rounds)) for name, line in lines.items()
    }
    for beam, (name, line) in itertools.product(BEAMS, lines.items()):
        turns = [measure([*line, "--beam", beam], args.text) for _ in range(args.rounds)]
        _, megabytes, output = turns[0]
        outputs[name] = found = output.split("\n")
        speed = summary([len(found) / max(seconds - start_up[name], 1e-3) for seconds, *_ in turns])
        same = sum(a == b for a, b in zip(found, outputs["ours"], strict=True))
        rows.append([name, beam, speed, f"{megabytes:.0f}", f"{same} of {len(found)}"])
    table(["", "beam", "sentences/s", "peak MB", "the same as ours"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands, options = parser.add_subparsers(required=True), {}
    for function in steps, race, departures, decode, cache, pretrained, command, export:
        options[function] = commands.add_parser(function.__name__, allow_abbrev=False)
        options[function].add_argument("--device", default="auto", choices=CHOICES["device"])
        options[function].set_defaults(function=function)
    for function in steps, decode, cache, pretrained, command, export:
        options[function].add_argument("--rounds", type=int, default=5, help="timings of each job")
    for function, minutes in (race, 10), (departures, 1.5):
        options[function].add_argument("--minutes", type=float, default=minutes, help="of each run")
    options[steps].add_argument("--updates", type=int, default=15, help="in each timing")
    options[cache].add_argument("--sentences", type=int, nargs="+", default=[1, 4, 16])
    options[pretrained].add_argument("--model", help="a name on the Hub, or a folder")
    for function in command, export:
        options[function].add_argument("--model", required=True)
        options[function].add_argument("--text", type=Path, required=True, help="a sentence a line")
    args, flags = parser.parse_known_args()
    if flags and args.function in (decode, cache, pretrained, command, export):
        parser.error(f"unrecognized arguments: {' '.join(flags)}")
    if args.function in (race, departures) and not scoring.sacrebleu:
        raise UserError('sacrebleu is missing: pip install ".[bench]"')
    print(hardware(pick_device(args.device)), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        args.function(args, ["--preset", "tiny", "--device", args.device, *flags], Path(scratch))


if __name__ == "__main__":
    run_command(main)
