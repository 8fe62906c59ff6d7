"""The `surefit` command, and where its files are."""

import importlib
import os
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def template_root() -> Path:
    """The folder that holds configs/: the project's own, or the one that came in the wheel."""
    return PACKAGE / "_shipped" if (PACKAGE / "_shipped").is_dir() else PACKAGE.parent


def project_root() -> Path | None:
    """The project that the working directory lies in."""
    here = Path.cwd()
    marks = ("src/train.py", "src/checks/watching.py")
    return next((each for each in (here, *here.parents) if all((each / m).is_file() for m in marks)), None)


def main() -> int:
    """Inside a project, runs that project's `src` and not the installed one."""
    root = project_root()
    if root is None:
        sys.path.append(os.curdir)  # for the user's own modules
    else:
        sys.path.insert(0, str(root))
        for name in ("src", __name__):
            del sys.modules[name]
    return importlib.import_module("src.train").main()
