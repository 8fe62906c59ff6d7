"""Two real processes over gloo, on loopback."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.interruptions import Job, free_port
from tests.conftest import ROOT, config_path, summary_of

FIT = [
    "fit",
    "--config",
    str(config_path("digits")),
    "--trainer.max_epochs",
    "1",
    "--trainer.accelerator",
    "cpu",
]
FIT += ["--trainer.precision", "32"]
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


def two_processes(*flags):
    job = Job([*FIT, "--run_dir", str(Path("run").resolve()), *flags], 2, Path("log").resolve())
    job.status()
    return [member.exitcode for member in job.members]


def test_ranks_share_weights_and_the_norm_but_not_batches_and_evaluate_as_one_process(command):
    # 359 test samples in batches of 179: one rank has two batches, and the other one.
    assert two_processes("--model", "tests.toys.RecordsItsRank", "--data.eval_batch_size", "179") == [0, 0]
    first, second = (torch.load(f"run/rank{rank}.pt") for rank in (0, 1))
    assert all(map(torch.equal, first["weights"], second["weights"]))
    assert not any(map(torch.equal, first["first"], second["first"]))
    logged = next(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))["grad/norm"]
    assert first["norm"] == second["norm"] == pytest.approx(float(logged))
    assert (summary_of()["steps"], summary_of()["samples"]) == (9, 9 * 2 * 64)

    alone = {}
    for stage in ("validate", "test"):
        command(
            stage, "--run_dir", "run", "--trust", "--output", "alone.json", "--trainer.accelerator", "cpu"
        )
        alone |= json.loads(Path("alone.json").read_text())
    assert summary_of()["metrics"] == pytest.approx(alone, rel=1e-5)
    assert "on 359 test samples" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("task", "code", "step"),
    [("NaNOnSecondRank", "non-finite-data", 4), ("ClipsEarlyOnSecondRank", "clip-ineffective", 1)],
)
def test_a_fault_on_one_rank_stops_both(task, code, step):
    assert two_processes("--model", f"tests.toys.{task}") == [3, 3]
    assert [(each["code"], each["step"]) for each in summary_of()["findings"]] == [(code, step)]
    assert Path("log").read_text().count("Fix:") == 1


def test_a_nan_on_one_rank_is_skipped_on_both():
    assert two_processes("--model", "tests.toys.NaNOnSecondRank", "--guards.max_skips", "1") == [0, 0]
    assert (summary_of()["skipped_updates"], summary_of()["findings"]) == (1, [])


def test_lightnings_own_launcher_gives_one_folder_one_display_and_the_signals_status():
    command = [
        sys.executable,
        "-m",
        "src.train",
        *FIT,
        "--trainer.devices",
        "2",
        "--model",
        "tests.toys.SignalsItself",
    ]
    environment = os.environ | ENVIRONMENT | {"AT_BATCH": "3", "SIGNAL": str(int(signal.SIGTERM))}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    (folder,) = Path("runs/digits").iterdir()
    assert (result.returncode, summary_of(folder)["steps"]) == (128 + signal.SIGTERM, 4)
    assert result.stdout.count("Device: 2 x cpu") == result.stdout.count("Interrupted") == 1


def test_two_nodes_through_torchrun():
    launch = (
        f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}".split()
    )
    flags = ["-m", "src.train", *FIT, "--trainer.num_nodes", "2", "--run_dir", "run"]
    nodes = [
        subprocess.Popen([sys.executable, *launch, "--node-rank", rank, *flags], env=os.environ | ENVIRONMENT)
        for rank in "01"
    ]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert (summary_of()["processes"], summary_of()["samples"]) == (2, 9 * 2 * 64)


def test_a_signal_while_one_rank_is_still_loading_leaves_nobody_waiting():
    assert two_processes("--data", "tests.toys.SignalledWhileLoading") == [128 + signal.SIGTERM] * 2
    assert summary_of()["status"] == "interrupted"
