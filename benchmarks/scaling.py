"""The time and memory that reading takes, for a tenfold larger table and corpus."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import print_hardware, print_table
from src.data.table import Table
from src.data.text import Text


def write_table(path, rows):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(rows, 8)).round(4), columns=list("abcdefgh"))
    frame["city"] = generator.choice(["Oslo", "Lima", "Pune", "Kobe"], rows)
    frame["day"] = np.datetime64("2020-01-01") + generator.integers(1000, size=rows)
    frame["label"] = frame["a"] > frame["b"]
    frame.to_csv(path, index_label="id")


def write_text(path, megabytes):
    path.write_bytes(np.random.default_rng(0).integers(32, 127, megabytes * 10**6, dtype=np.uint8).tobytes())


def megabytes(field):
    """Linux only."""
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(lines[field].split()[0]) / 1000


def read(kind, *args):
    before, start = megabytes("VmRSS"), time.perf_counter()
    next(iter(kind(*args).train_dataloader()))
    return f"{time.perf_counter() - start:.1f}", f"{megabytes('VmHWM') - before:,.0f}"


def main():
    print_hardware()
    rows = []
    for name, write, size, kind, extra in (
        *((f"A table of {size:,} rows", write_table, size, Table, ["label"]) for size in (10**5, 10**6)),
        *((f"A corpus of {size} MB", write_text, size, Text, []) for size in (10, 100)),
    ):
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
        ):
            write(Path(folder, "data"), size)
            rows.append([name, *fresh.submit(read, kind, f"{folder}/data", *extra).result()])
    print_table(["Input", "Seconds to the first batch", "Peak memory added, MB"], rows)


if __name__ == "__main__":
    main()
