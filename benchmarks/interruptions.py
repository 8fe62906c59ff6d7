"""Stops runs at random moments, resumes them, and compares each with a twin that was never stopped."""

import argparse
import csv
import gc
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from benchmarks.harness import print_table
from src.train import main as surefit
from surefit.sharding.files import with_shards
from tests.samples import orchard, write_images
from tests.streams import NUMBERS

CONFIGS = Path(__file__).parents[1] / "configs"
_AVERAGE = f"--config {CONFIGS}/overlays/weight_average.yaml"
_TINY_CNN = "--model.net.channels [4,8] --model.net.hidden 16"
# Between them: dropout, augmentation, workers, accumulation, weight averaging, freezing and two optimisers.
SCENARIOS = {
    "digits": f"{_TINY_CNN} --data.shift 1 --trainer.accumulate_grad_batches 3 "
    f"--trainer.max_epochs 3 {_AVERAGE}",
    "table": "--data.path DATA/table.csv --data.target fruit --model.net.members 2 --model.net.hidden [16] "
    "--trainer.max_epochs 2 --trainer.val_check_interval 15",
    "table_regression": "--data.path DATA/table.csv --data.target price --model.net.members 2 "
    f"--model.net.hidden [16] --trainer.max_epochs 2 {_AVERAGE}",
    "image_folder": f"--data.path DATA/pictures --data.size 8 --data.batch_size 4 {_TINY_CNN} "
    "--data.flip true --data.memory_mb 0 --data.num_workers 2 --trainer.max_epochs 3",
    "finetune": "--data.path DATA/pictures --data.size 16 --data.batch_size 4 --trainer.max_epochs 3 "
    "--trainer.precision 32 --model.net.name test_resnet.r160_in1k --model.net.pretrained false",
    "language_model": "--data.path DATA/text.txt --data.context 16 --model.net.layers 1 --model.net.width 16 "
    "--model.net.dropout 0.1 --model.sample_length 5 --trainer.max_steps 50 --trainer.val_check_interval 20",
    "gan": "--model.net.width 4 --trainer.max_epochs 2",
}
_NAN = '{"class_path":"benchmarks.recovery.Damage","init_args":{"kind":"nan","first":14,"batches":3}}'
_STREAM = " ".join(
    [*NUMBERS, "--data.kind Counting --data.count 480 --data.noise 0.001 --model.net.dropout 0.1"]
)
# After the colon: what the scenario adds to that config.
SCENARIOS |= {
    "digits: recovered from bad data": f"{_TINY_CNN} --trainer.max_epochs 4 --guards.recover 2 {_AVERAGE} "
    f"--trainer.callbacks+ {_NAN}",
    "digits: recovered from a high rate": f"{_TINY_CNN} --data.batch_size 32 --trainer.max_epochs 4 "
    "--guards.recover 4 --model.recipe.lr 30",
    "language_model: sharded": f"{SCENARIOS['language_model']} --config {CONFIGS}/overlays/shard.yaml",
    "digits: streamed": f"{_STREAM} --data.divide_streams true --data.num_workers 2 --trainer.max_epochs 3 "
    "--trainer.max_steps 80",
}

# Each process is forked from a server that has done the imports, which saves seconds on every start.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "surefit.commands.fit",
        "sklearn.datasets",
        "timm",
        "torch.utils.tensorboard",
        "torch.distributed.fsdp",
        "torch.distributed.checkpoint",
    ]
)


def write_data(folder):
    orchard().to_csv(Path(folder, "table.csv"), index=False)
    write_images(Path(folder, "pictures"), count=24)
    Path(folder, "text.txt").write_text(" ".join(str(number**2) for number in range(900)))


def fit_arguments(scenario, data, run_dir):
    flags = [flag.replace("DATA", str(data)) for flag in SCENARIOS[scenario].split()]
    return [
        "fit",
        "--config",
        f"{CONFIGS}/{scenario.partition(':')[0]}.yaml",
        *flags,
        "--trainer.accelerator",
        "cpu",
        "--run_dir",
        str(run_dir),
    ]


def _process(main, arguments, environment, log):
    os.setpgrp()
    os.environ.update(environment)
    gc.freeze()  # or each full collection copies the server's memory
    multiprocessing.set_start_method("fork", force=True)  # for the loaders' workers
    torch.set_num_threads(1)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(main(arguments))


class Job:
    """A command in one process, or in several that are started as torchrun would."""

    def __init__(self, arguments, processes, log, environment=None, main=None):
        ranks = [{}]
        if processes > 1:
            arguments = [*arguments, "--trainer.devices", str(processes)]
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
            ranks = [
                shared | {"WORLD_SIZE": str(processes), "LOCAL_RANK": str(rank)} for rank in range(processes)
            ]
        self.log = log
        self.members = [
            FORKS.Process(target=_process, args=(main or surefit, arguments, rank | (environment or {}), log))
            for rank in ranks
        ]
        for member in self.members:
            member.start()

    def is_alive(self):
        return all(member.is_alive() for member in self.members)

    def wait_for(self, has_happened):
        deadline = time.monotonic() + 120
        while self.is_alive() and not has_happened() and time.monotonic() < deadline:
            time.sleep(0.005)

    def send(self, number, members=None):
        for member in members or self.members:
            if member.is_alive():
                os.killpg(member.pid, number)

    def status(self, seconds=120):
        """That of the first process. A job that hangs is killed, and raises."""
        for member in self.members:
            member.join(seconds)
            if member.is_alive():
                statuses = [each.exitcode for each in self.members]
                self.send(signal.SIGKILL)
                raise TimeoutError(f"statuses {statuses}\n{self.log.read_text()}")
        return self.members[0].exitcode


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def outcome_of(run_dir):
    """All that must be the same in a run and its twin."""
    summary = json.loads(Path(run_dir, "summary.json").read_text())
    outcome = {key: summary[key] for key in ("status", "steps", "samples", "metrics", "recoveries")}
    for name in ("last", "best"):
        weights = with_shards(torch.load(path := Path(run_dir, "checkpoints", f"{name}.ckpt")), path)[
            "state_dict"
        ]
        outcome[name] = {key: value.flatten().tolist() for key, value in weights.items()}
    rows = list(csv.DictReader(Path(run_dir, "metrics.csv").read_text().splitlines()))
    return outcome | {"rows": [(row["step"], row.get("val/loss"), row.get("lr")) for row in rows]}


class Twin:
    """An undisturbed run, and disturbed ones to compare with it."""

    def __init__(self, scenario, processes, data):
        self.scenario, self.processes, self.data = scenario, processes, data
        with tempfile.TemporaryDirectory() as folder:
            job = self._start(Path(folder))
            started = time.monotonic()
            if job.status() != 0:
                raise RuntimeError(job.log.read_text())
            self.seconds, self.outcome = time.monotonic() - started, outcome_of(folder)

    def _start(self, folder, *flags):
        """Returns once the run has claimed its folder."""
        config = folder / "config.yaml"
        written = config.stat().st_mtime_ns if config.exists() else None
        job = Job(
            [*fit_arguments(self.scenario, self.data, folder), *flags], self.processes, folder / "log.txt"
        )
        job.wait_for(lambda: config.exists() and config.stat().st_mtime_ns != written)
        return job

    def disturb(self, number, generator):
        """Whether a run that the signal stopped ended as its twin did. None if the signal came too late."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            job = self._start(folder, "--checkpoints.every_minutes", str(generator.choice([0, 0.002, 10])))
            time.sleep(generator.uniform(0, 0.8 * self.seconds))
            job.send(number, None if number == signal.SIGKILL else [generator.choice(job.members)])
            status = job.status()
            if status == 0 or json.loads(_read(folder / "summary.json")).get("status") == "finished":
                return None
            if (
                status != (-number if number == signal.SIGKILL else 128 + number)
                or self._start(folder).status()
            ):
                raise RuntimeError(f"status {status}\n{job.log.read_text()}")
            return outcome_of(folder) == self.outcome


def _read(path):
    return path.read_text() if path.exists() else "{}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stops", type=int, default=4, help="for each task, number of processes and signal")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", nargs="+", default=list(SCENARIOS))
    args = parser.parse_args()
    generator, rows, totals = random.Random(0), [], Counter()
    with tempfile.TemporaryDirectory() as data:
        write_data(data)
        for scenario, processes in ((name, count) for name in args.only for count in args.processes):
            twin, cells = Twin(scenario, processes, data), []
            for number in (signal.SIGKILL, signal.SIGTERM):
                results = []
                while len(results) < args.stops:
                    results += [result for result in [twin.disturb(number, generator)] if result is not None]
                cells.append(f"{sum(results)} of {len(results)}")
                totals.update(results)
            rows.append([scenario, processes, *cells])
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table(["Config", "Processes", "Identical after SIGKILL", "Identical after SIGTERM"], rows)
    print(f"{totals[True]} of {totals.total()} stopped runs ended bit-identical to their twins.")
    return totals[False]


if __name__ == "__main__":
    sys.exit(main() > 0)
