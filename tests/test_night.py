"""What may happen to a run while its owner sleeps."""

import math
import os
import signal
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

import train
from tests.helpers import SPECK, contents, make_corpus, read_log, start, wait_for_step
from transformer import length_buckets
from transformer_translator.batches import Pairs
from transformer_translator.flags import parse_flags
from transformer_translator.launch import announce
from transformer_translator.model_file import load_file
from transformer_translator.scoring import Scorer
from transformer_translator.settings import make_settings

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")
LONG = ["--steps", "150", "--dropout", "0.1", "--accumulate", "2"]


def state(folder="run"):
    return load_file(Path(folder, "resume.pt"))["state"]


def fail_at(monkeypatch, steps, fault):
    """Make the loss of these steps go through `fault`."""
    loss = train.Run.loss

    def faulty(run, model, *batch):
        smoothed, unsmoothed = loss(run, model, *batch)
        hit = model.training and run.state.steps in steps
        return fault(smoothed) if hit else smoothed, unsmoothed

    monkeypatch.setattr(train.Run, "loss", faulty)


@posix_only
def test_a_run_stopped_in_every_way_ends_on_the_bits_of_one_left_alone(fit):
    import pty

    command = "train.py", *SPECK, "--out", "run", *LONG
    for step, number in (5, signal.SIGINT), (30, signal.SIGKILL), (50, signal.SIGTERM):
        child = start(*command)
        wait_for_step(child, step)
        if number == signal.SIGINT:
            with pytest.raises(SystemExit, match="another trainer is using run"):
                fit(*LONG)
        child.send_signal(number)
        out, err = child.communicate()
        if number != signal.SIGKILL:
            assert (child.returncode, err) == (128 + number, b"")
            assert f"Stopped at step {state()['steps']} and saved. The same".encode() in out

    window, terminal = pty.openpty()  # a terminal that closes: a hang-up, and no way to print
    no_nohup = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # however pytest was started
    child = start(*command, stdout=terminal, stderr=terminal, preexec_fn=no_nohup)
    os.close(terminal)  # so that reading fails, and does not wait, if the child ends
    screen = b""
    while b"] 6" not in screen:  # the progress bar, at 60% or more
        screen = screen[-4:] + os.read(window, 4096)
    os.close(window)
    child.send_signal(signal.SIGHUP)
    child.wait()
    assert 85 <= state()["steps"] < 150

    assert "Resuming" in fit(*LONG)
    fit(*LONG, "--out", "alone")
    assert state()["epochs"] > 3
    for name in "resume.pt", "model.pt":
        stopped, alone = (load_file(Path(folder, name))["weights"] for folder in ("run", "alone"))
        torch.testing.assert_close(stopped, alone, rtol=0, atol=0)
    steps = [row["step"] for row in read_log(kind="train")]
    assert steps == sorted(set(steps))


def test_the_largest_batch_an_evaluation_and_a_save_come_before_the_first_step(fit, monkeypatch):
    shapes, loss = [], train.Run.loss
    monkeypatch.setattr(train.Run, "loss", lambda *a: shapes.append(a[3].shape) or loss(*a))
    monkeypatch.setattr(train.Run, "step", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit):
        fit()
    rows, width = shapes[0]
    assert width == max(shape[1] for shape in shapes) and 256 - width < rows * width <= 256
    assert set(contents()) == {"model.pt", "resume.pt", "log.jsonl"}
    assert [row["kind"] for row in read_log()] == ["validation"]


def test_a_budget_of_time_counts_only_training_and_saves_within_five_minutes(fit, monkeypatch):
    clock, step, saves = [0.0], train.Run.step, []

    def slow_step(run):
        saves.append(state()["seconds"])
        if run.state.steps == 30 and len(saves) == 31:
            raise KeyboardInterrupt  # as sudden as a kill
        clock[0] += 20
        step(run)

    monkeypatch.setattr("transformer_translator.guards.time", mock.Mock(monotonic=lambda: clock[0]))
    monkeypatch.setattr(train.Run, "step", slow_step)
    monkeypatch.setattr(
        Scorer, "plan_evaluation", lambda self, *_: self.run.state.next_evaluation.update(steps=999)
    )
    with pytest.raises(SystemExit):
        fit("--minutes", "20")
    assert all(20 * n - saved < 300 for n, saved in enumerate(saves)) and saves[-1] > 0
    clock[0] += 10_000
    fit("--minutes", "20")
    assert (state()["steps"], state()["seconds"]) == (60, 1200)


def test_a_finished_run_says_so_and_a_larger_budget_warms_up_again(fit):
    fit("--steps", "20")
    before = contents()
    assert "has finished" in fit("--steps", "20") and "has finished" in fit("--steps", "10")
    assert contents() == before
    fit("--steps", "100")
    rates = [row["lr"] for row in read_log(kind="train") if row["step"] > 20]
    assert rates[0] < rates[2] < rates[4] == max(rates) == 0.01 and rates[-1] < 0.001


def test_another_run_is_refused_and_its_files_are_untouched(fit):
    fit("--steps", "2")
    before, other = contents(), make_corpus("other", train=[(f"a {n}", "b") for n in range(50)])
    for flags, cause in [
        (["--d-model", "32"], "d_model is 16, not 32"),
        (["--source", "es", "--target", "en"], "source is en, not es"),
        (["--both-directions"], "both_directions"),
        (["--data", other], "other data"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            fit(*flags)
        assert contents() == before
    Path("run/resume.pt").unlink()
    with pytest.raises(SystemExit, match="no resume.pt"):
        fit()
    assert contents()["model.pt"] == before["model.pt"]


def test_a_run_keeps_its_preset_on_another_kind_of_device(fit, monkeypatch):
    fit("--steps", "2")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert make_settings({"out": "new"}).preset == "base"
    assert make_settings({"out": "run"}).preset == "smoke"


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 5.1 GB)"),
        RuntimeError("Invalid buffer size: 12.00 GB"),
        None,  # the CPU's own, for real
    ],
)
def test_running_out_of_memory_skips_a_batch_until_it_keeps_happening(error, fit, monkeypatch):
    def fault(loss):
        (loss * math.nan).backward()  # half-made gradients, which must not be kept
        if error:
            raise error
        torch.empty(2**60)

    fail_at(monkeypatch, {3, *range(10, 30)}, fault)
    assert "skipped a batch (1 so far)" in fit("--steps", "8")
    assert [row["step"] for row in read_log(kind="train")] == [1, 2, 3, 5, 6, 7, 8]
    with pytest.raises(SystemExit, match="out of memory.*--batch-tokens 128 --accumulate 2"):
        fit("--steps", "30")


@pytest.mark.parametrize(
    "fault",
    [
        lambda loss: loss * math.nan,
        lambda loss: loss + math.inf,
        lambda loss: loss + (loss * 0).sqrt(),
    ],
    ids=["both", "loss only", "gradient only"],
)
def test_what_is_not_finite_never_reaches_the_weights(fault, fit, monkeypatch):
    fail_at(monkeypatch, {3, 4, *range(10, 99)}, fault)
    fit("--steps", "8")
    assert [row["step"] for row in read_log(kind="train")] == [1, 2, 3, 6, 7, 8]
    with pytest.raises(SystemExit, match="no longer finite"):
        fit("--steps", "99")
    for name in "model.pt", "resume.pt":
        assert all(w.isfinite().all() for w in load_file(Path("run", name))["weights"].values())


def test_weights_that_blow_up_leave_the_last_good_files(fit):
    fit("--steps", "5")
    best = Path("run/model.pt").read_bytes()
    with pytest.raises(SystemExit, match="no longer finite"):
        fit("--steps", "15", "--lr", "2e9", "--muon-lr", "2e9")
    assert state()["steps"] == 5
    assert Path("run/model.pt").read_bytes() == best


@posix_only
def test_a_full_disk_leaves_the_files_whole_and_says_so(fit):
    import resource

    fit("--steps", "2")
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    smaller = 20_000, limits[1]
    child = start(
        *["train.py", *SPECK, "--out", "run", "--steps", "9"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, smaller),
    )
    error = child.communicate()[1].decode()
    assert child.returncode == 1 and "cannot save run/resume.pt" in error
    assert "Traceback" not in error and contents() == before


def test_one_failed_save_does_not_end_the_night(fit, monkeypatch):
    results = [None] * 3 + [OSError(28, "No space left on device")] + [None] * 99
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=results))
    assert "No space left on device. Earlier files are whole. Training goes on" in fit(
        "--epochs", "4"
    )
    assert state()["finished"]


def test_a_mac_is_kept_awake_and_raises_before_it_swaps(monkeypatch, capsys):
    run = train.Run(make_settings(parse_flags([*SPECK, "--out", "run"])))
    run.device = torch.device("mps")
    monkeypatch.setattr(sys, "platform", "darwin")
    with mock.patch("subprocess.Popen") as popen, mock.patch("torch.mps") as mps:
        announce(run)
    popen.assert_called_once_with(["caffeinate", "-i", "-w", str(os.getpid())])
    mps.set_per_process_memory_fraction.assert_called_once_with(1.0)
    assert "plug in and leave the lid open" in capsys.readouterr().out
    run.model = mock.MagicMock()
    with mock.patch("copy.deepcopy", lambda model: model):
        run.scorer.translator(run.model)
    run.model.to.assert_called_once_with("cpu")


def test_a_mac_gets_a_few_dozen_batch_shapes(monkeypatch):
    lengths = torch.randint(3, 129, (5000, 2), generator=torch.Generator().manual_seed(0))
    pairs = Pairs(torch.ones(int(lengths.sum())), lengths, both_directions=False)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    batches = length_buckets(pairs.lengths, batch_tokens=1024, seed=0)
    shapes = {tuple(x.shape for x in pairs.batch(rows, torch.device("mps"))) for rows in batches}
    assert len(shapes) <= 40
