"""What may happen to a run while its owner sleeps."""

import dataclasses
import math
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train
from tests.helpers import SPECK, contents, make_corpus, read_log, start, wait_for_step
from transformer import Transformer, length_buckets
from transformer_translator import clock
from transformer_translator.batches import Pairs
from transformer_translator.flags import parse_flags
from transformer_translator.launch import announce, launch
from transformer_translator.model_file import load_file, save
from transformer_translator.planning import make_settings
from transformer_translator.scoring import Scorer, score
from transformer_translator.settings import Settings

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

    monkeypatch.setattr("transformer_translator.guards.seconds_awake", lambda: clock[0])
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
    assert "Not changed: seed from 0 to 1. A new run needs" in fit("--steps", "20", "--seed", "1")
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


def test_every_discarded_step_is_logged_and_twenty_between_two_rows_stop_the_run(fit, monkeypatch):
    fail_at(monkeypatch, {2, *range(5, 30)}, lambda loss: loss * math.nan)
    with pytest.raises(SystemExit, match="no longer finite"):
        fit("--steps", "3500")  # a row every 35 steps
    assert [(row["step"], row["count"]) for row in read_log(kind="discarded")] == [(36, 26)]


def test_a_device_that_computes_otherwise_than_the_cpu_is_refused(monkeypatch):
    run = train.Run(make_settings(parse_flags([*SPECK, "--out", "run"])))
    run.guard.compare_with_cpu()
    loss, faults = run.loss, iter([1, 1.5])

    def faulty(model, *batch):  # in one layer's gradient, which zeroed matrices would hide
        fault = next(faults)
        model.decoder[0].feed_forward.sublayer.hidden.weight.register_hook(lambda g: g * fault)
        return loss(model, *batch)

    run.loss = faulty
    with pytest.raises(ValueError, match="disagree.*--device cpu"):
        run.guard.compare_with_cpu()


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


@pytest.mark.parametrize("own, expected", [({}, ["1.0", "0.8"]), ({"HIGH": "0.5"}, ["0.5", None])])
def test_a_mac_frees_memory_and_raises_before_it_swaps_unless_told(own, expected, monkeypatch):
    name = "PYTORCH_MPS_{}_WATERMARK_RATIO".format
    monkeypatch.setattr(os, "environ", {name(key): value for key, value in own.items()})
    with pytest.raises(KeyboardInterrupt):  # before a run, and so MPS, is first used
        launch(Settings(out="run"), mock.Mock(side_effect=KeyboardInterrupt), None)
    assert [os.environ.get(name(key)) for key in ("HIGH", "LOW")] == expected


def test_a_mac_is_kept_awake_and_decodes_on_its_cpu(monkeypatch, capsys):
    run = train.Run(make_settings(parse_flags([*SPECK, "--out", "run"])))
    run.device = torch.device("mps")
    monkeypatch.setattr(sys, "platform", "darwin")
    with mock.patch("subprocess.Popen") as popen:
        announce(run)
    popen.assert_called_once_with(["caffeinate", "-i", "-w", str(os.getpid())])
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


def test_batches_of_one_shape_give_a_mac_nothing_new_to_compile():
    """MPS keeps a graph for each operation, shape and Python number that it meets."""
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            leaves = tree_leaves((args, kwargs))
            seen.add((operation, *(getattr(leaf, "shape", leaf) for leaf in leaves)))
            return operation(*args, **kwargs or {})

    run, counts = train.Run(make_settings(parse_flags([*SPECK, "--out", "run"]))), []
    longest = run.corpus.pairs.lengths.argmax(dim=0)  # with these, batches are padded alike
    for first in range(4):
        rows = torch.cat([longest, torch.arange(8) + 8 * first])
        with Watch():
            run.backward([rows])
        run.model.zero_grad()
        counts.append(len(seen))
    assert len(set(counts)) == 1


def test_an_enormous_validation_row_is_cut_for_the_model_only(fit, monkeypatch):
    widths, encode = [], Transformer.encode
    monkeypatch.setattr(Transformer, "encode", lambda *a: widths.append(a[1].size(1)) or encode(*a))
    monkeypatch.setattr("transformer.length_limits", lambda source: source.new_ones(len(source)))
    row = "a word " * 3000, "una voz " * 3000
    data = make_corpus("data", train=[("a word", "una voz")], validation=[row])
    run = train.Run(make_settings(parse_flags([*SPECK, "--out", "run", "--data", data])))
    Path("run").mkdir()
    run.scorer.evaluate()
    ((_, _, [(_, reference)]),) = run.scorer.directions(run.corpus.splits["validation"])
    assert 200 < max(widths) <= 260 and reference == row[1].strip()


@pytest.mark.parametrize(
    "to, text, tokens",
    [
        ("zh-CN", "我们明天去公园。", "zh"),
        ("cmn", "我們用 USB 線充電。", "zh"),
        ("jpn", "明日は公園へ行きます。", "char"),
        ("km", "ខ្ញុំចូលចិត្តអានសៀវភៅ", "char"),
        ("my", "ကျွန်တော်စာဖတ်တယ်", "char"),
        ("hin", "मैं कल पार्क में जाऊँगा ।", "13a"),
    ],
)
def test_a_perfect_translation_scores_100_in_any_script(to, text, tokens):
    pytest.importorskip("sacrebleu")
    translator = mock.Mock(translate_sentences=lambda *_, **__: [text])
    _, found = score(translator, [("a", text)], to, beam=1)
    assert found["bleu"] == pytest.approx(100) and f"tok:{tokens}|" in found["signature"]


def test_a_pause_spends_at_most_a_second_but_a_slow_step_counts_whole(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("transformer_translator.clock.time", mock.Mock(monotonic=lambda: now[0]))
    monkeypatch.setattr(clock, "LONGEST_GAP", 0.05)
    watch = clock.Clock()
    watch.read()
    now[0] += 3600  # Ctrl-Z, or sleep: nobody looked in between
    assert watch.read() == 0.05
    for _ in range(10):  # a slow step: only the clock's own thread looks
        now[0] += 0.04
        deadline = time.monotonic() + 30
        while watch.last != now[0] and time.monotonic() < deadline:
            time.sleep(0.001)
    assert watch.read() == pytest.approx(0.45)

    def blocked(*_, **__):  # a paused terminal holds up the print, while the clock looks on
        for _ in range(10):
            now[0] += 0.04
            watch.read()

    monkeypatch.setattr("tqdm.tqdm.write", blocked)
    train.say("step 7")
    assert watch.read() == pytest.approx(0.45)


def test_a_loss_that_ends_above_its_start_is_told(fit):
    fit("--steps", "10")
    assert "warning: the loss ended at" in fit("--steps", "14", "--lr", "5")
    with pytest.raises(SystemExit, match="nothing was learned; lower --lr"):
        fit("--steps", "4", "--lr", "5", "--out", "other")


def test_windows_is_kept_awake_and_a_file_in_use_is_replaced_later(monkeypatch, capsys):
    run = train.Run(make_settings(parse_flags([*SPECK, "--out", "run", "--hours", "1e9"])))
    with monkeypatch.context() as patch, mock.patch("ctypes.windll", create=True) as windll:
        patch.setattr(sys, "platform", "win32")
        announce(run)
    assert windll.kernel32.SetThreadExecutionState.call_args[0][0].value == 0x80000003
    assert "it ends in 41,666,667 days" in capsys.readouterr().out
    with mock.patch("os.replace", side_effect=[PermissionError, None]) as replace:
        save({}, Path("model.pt"))
    assert replace.call_count == 2


def test_a_gpu_that_is_unused_or_underused_is_pointed_out(monkeypatch, capsys):
    run = train.Run(make_settings(parse_flags([*SPECK, "--out", "run"])))
    run.settings = dataclasses.replace(run.settings, preset="small", device="auto")
    monkeypatch.setattr("shutil.which", lambda name: name == "nvidia-smi")
    for device, warning in ("cpu", "cannot use the NVIDIA card"), ("cuda", "sized for a CPU"):
        run.device = torch.device(device)
        announce(run)
        printed = capsys.readouterr().out
        assert warning in printed and printed.count("warning") == 1


@pytest.mark.parametrize("memory, batches", [(8e9, (4096, 2)), (16e9, (8192, 1))])
def test_cuda_evaluates_everything_and_fills_its_memory(memory, batches, fit, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr("transformer._cuda_fault", str)
        patch.setattr(torch.cuda, "get_device_properties", lambda: mock.Mock(total_memory=memory))
        s = make_settings({})
    assert (s.batch_tokens, s.accumulate) == batches
    with mock.patch.object(Scorer, "plan_evaluation") as plan:
        fit("--eval-sentences", str(s.eval_sentences), "--steps", "1")
    assert plan.call_args[0][0] == 100  # all of the toy corpus's
