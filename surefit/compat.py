"""Keeps the import paths of version 0.2 working, in which the harness was part of `src`."""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_DATA = "base datasets downloads encodings fingerprint folders image_files images loading splitting tables"
# Each module, with all that is below it.
_MOVED = {"runs.position": "callbacks.position"}
_MOVED |= {name: name for name in ("callbacks", "checks", "commands", "errors", "launcher", "recipe", "runs")}
_MOVED |= {f"data.{name}": f"data.{name}" for name in (*_DATA.split(), "vocabulary", "workers")}
_MOVED |= {f"tasks.{name}": f"task.{name}" for name in ("base", "losses", "prediction", "samples")}
_MOVED |= {"tasks._mistakes": "task.mistakes", "tasks.exhibits": "task.figures"}


def present_name(path: str) -> str:
    """That of a module, or of something in one."""
    for old, new in _MOVED.items():
        if f"{path}.".startswith(f"src.{old}."):
            return f"surefit.{new}{path.removeprefix(f'src.{old}')}"
    return path


class _OldNames:
    """Gives the very module that the new name gives. First in line, or a submodule would be loaded twice."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if present_name(name) == name:
            return None
        is_in_own_folder = sys.modules[parent := name.rpartition(".")[0]].__name__ == parent
        own = PathFinder.find_spec(name, path) if is_in_own_folder else None
        # A user's own file of that name wins. A folder in which only __pycache__ is left does not.
        is_own = own and (own.origin or any(Path(path[0], name.rpartition(".")[2]).glob("*.py")))
        return None if is_own else ModuleSpec(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None: ...

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(present_name(module.__name__))


def serve_old_names() -> None:
    if _OldNames not in sys.meta_path:
        sys.meta_path.insert(0, _OldNames)
