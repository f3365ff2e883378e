"""Two real processes on loopback train as one does."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from extras import distributed
from tests.helpers import ROOT, SPECK, contents, read_log, start, wait_for_step
from transformer import pick_precision
from transformer_translator.model_file import load_file
from transformer_translator.translator import Translator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
FLAGS = [*SPECK, "--steps", "40", "--accumulate", "4", "--batch-tokens", "64", "--lr", "1e-3"]
FLAGS += ["--muon-lr", "1e-3", "--no-zero-init"]  # gentle, so that rounding errors stay small


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_two_processes_stop_together_resume_and_match_one(fit, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # First as two machines would be started, and with a signal to only the second.
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2"}
    places = [os.environ | meeting | {"RANK": rank, "LOCAL_RANK": "0"} for rank in "01"]
    pair = [start("extras/distributed.py", *FLAGS, "--out", "run", env=env) for env in places]
    try:
        wait_for_step(pair[0], 3)
        pair[1].send_signal(signal.SIGTERM)
        (leader, _), (other, _) = (child.communicate(timeout=60) for child in pair)
    finally:
        for child in pair:
            child.kill()
    assert b"Stopped at step" in leader and other == b""
    assert [child.returncode for child in pair] == [128 + signal.SIGTERM] * 2

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    line = [*torchrun, "--", ROOT / "extras/distributed.py", *FLAGS, "--out", "run"]
    line += ["--dropout-rise", "1e-9"]  # a change too small to have an effect
    done = subprocess.run(line, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and done.stdout.count("Resuming") == 1, done.stderr
    assert "Changed: dropout_rise from 0.0 to 1e-09" in done.stdout

    fit(*FLAGS, "--out", "alone")
    assert contents("run").keys() == contents("alone").keys()
    two, one = (load_file(Path(folder, "resume.pt"))["weights"] for folder in ("run", "alone"))
    close = 2e-4 if pick_precision(torch.device("cpu")) == torch.float32 else 2e-2
    torch.testing.assert_close(two, one, atol=close, rtol=0)
    two, one = (read_log(folder, "validation")[-1] for folder in ("run", "alone"))
    assert two["validation_loss"] == pytest.approx(one["validation_loss"], abs=close)
    assert Translator.load("run").targets == ["es"]


def test_without_torchrun_it_names_the_command(run_main):
    with pytest.raises(ValueError, match="torchrun --standalone"):
        run_main(distributed)


def test_gpus_without_nccl_are_refused(run_main, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    with pytest.raises(ValueError, match="no NCCL"):
        run_main(distributed)
