"""Runs shipped configs as a user would, and prints results as Markdown."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

DEBIAN_FASHION = "/usr/share/datasets/fashion-mnist"


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--fashion", default=DEBIAN_FASHION, help="the folder of the Fashion-MNIST files")
    parser.add_argument("--repeats", type=int, default=3)
    return parser


@contextmanager
def fitted(config, *flags):
    """Runs `fit` in a new process. Gives its folder, its summary and what it wrote to stderr."""
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "-m",
            "src.train",
            "fit",
            "--config",
            f"configs/{config}.yaml",
            "--run_dir",
            folder,
            *flags,
        ]
        result = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        yield Path(folder), json.loads(Path(folder, "summary.json").read_text()), result.stderr


def fit(config, *flags):
    with fitted(config, *flags) as (_, summary, _):
        return summary


def spread(values, style=",.0f"):
    """The median, and the range in brackets."""
    middle = format(statistics.median(values), style)
    return f"{middle} ({min(values):{style}} to {max(values):{style}})" if len(values) > 1 else middle


def print_table(headings, rows):
    for row in [headings, ["---"] * len(headings), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def print_hardware():
    cpu = torch.cpu.get_capabilities().get("cpu_name") if hasattr(torch.cpu, "get_capabilities") else None
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    native = "native" if torch.cpu._is_avx512_bf16_supported() else "no native"
    print(f"{cpu or platform.processor()}, {os.cpu_count()} cores, {native} bf16, {device}", end=", ")
    print(f"torch {torch.__version__}\n")
