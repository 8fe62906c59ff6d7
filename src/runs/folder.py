"""The layout of a run folder, and writing files so that a crash never leaves half of one."""

import json
import os
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from src.errors import InputError, require

FORMAT = 1  # of summary.json and of checkpoints


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.config = self.path / "config.yaml"
        self.summary = self.path / "summary.json"
        self.metrics = self.path / "metrics.csv"
        self.last = self.path / "checkpoints" / "last.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"

    @classmethod
    def new(cls, name: str) -> "RunFolder":
        """Makes runs/NAME/DATE_TIME. Runs that start in the same second get a folder each."""
        stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
        for attempt in count(1):
            path = Path("runs", name, stamp if attempt == 1 else f"{stamp}_{attempt}")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                if not path.exists():
                    path.mkdir()
                    break
            except OSError as error:
                if not path.exists():
                    raise _unwritable(path, error) from error
        return cls(path)

    def status(self) -> str | None:
        try:
            return json.loads(self.summary.read_bytes())["status"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def check_is_free(self) -> None:
        require(
            not (self.last.exists() or self.best.exists() or self.status() == "finished"),
            f"{self.path} already holds a run, which is left as it is. Choose another --run_dir.",
        )

    def create(self, config: dict[str, Any]) -> None:
        try:
            self.last.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(
                self.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode()
            )
            self.metrics.unlink(missing_ok=True)
        except OSError as error:
            raise _unwritable(self.path, error) from error


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Writes a sibling and renames it, since a rename is atomic only within one file system."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_output(path: Path, content: bytes) -> None:
    """For a file that the user named."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_file():  # /dev/stdout, or a pipe
            path.write_bytes(content)
        else:
            write_atomically(path, content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --output.") from error


def _unwritable(path: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write the run folder {path}: {error.strerror}. Choose another --run_dir.")
