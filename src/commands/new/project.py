import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from src.commands.new.examples import EXAMPLES, files_of
from src.commands.new.writing import filled, write_all
from src.errors import require, suggest
from src.launcher import PACKAGE, template_root

# Not the benchmarks, nor the tests of the harness. pyproject.toml puts these into the wheel.
COPIED = (
    *(
        ".ci",
        ".github",
        ".gitignore",
        ".pre-commit-config.yaml",
        "Makefile",
        "configs",
        "constraints.txt",
        "docs",
    ),
    *("notebooks", "pyproject.toml", "tests/__init__.py", "tests/conftest.py", "tests/examples"),
    *("tests/samples.py", "tests/test_layers.py"),
)
_NEVER = {"__pycache__", ".ipynb_checkpoints", "_shipped", "benchmarks.md", "report.png"}
_ONLY_FOR_SUREFIT = re.compile(r"\n?^# surefit only\b.*?^# end of surefit only\n", re.M | re.S)


def new_project(folder: Path, chosen: list[str]) -> None:
    root = template_root()
    present = [name for name, files in EXAMPLES.items() if (root / files[0]).exists()]
    choices = ["all", "none", "digits", *present]
    for name in chosen:
        require(name in choices, f"Unknown example {name!r}. {suggest(name, choices)}")
    require(
        not folder.resolve().is_relative_to(PACKAGE), f"{folder} is inside the source that is to be copied."
    )
    examples = [name for name in present if name in chosen or "all" in chosen]
    left_out = files_of(list(EXAMPLES)) - files_of(examples)

    sources = dict(_files(PACKAGE, "src")) | {
        path: file for name in COPIED for path, file in _files(root / name, name)
    }
    name = re.sub(r"[^a-z0-9]+", "-", folder.resolve().name.lower()).strip("-") or "project"
    files = {
        path: _adapted(path, file.read_bytes(), name)
        for path, file in sources.items()
        if not any(map(Path(path).is_relative_to, left_out))
    }
    files["README.md"] = filled(
        "README.md", name=name, examples={each: sorted(files_of([each])) for each in examples}
    )
    write_all(folder, files)
    if ".ci/run" in files:
        (folder / ".ci/run").chmod(0o755)
    print(f"Wrote a project with these examples: {', '.join(['digits', *examples])}.\n")
    print(f"  cd {shlex.quote(str(folder))}\n  make train\n  make test")


def _files(source: Path, name: str) -> Iterator[tuple[str, Path]]:
    if source.name in _NEVER:
        return
    if source.is_file():
        yield name, source
    elif source.is_dir():
        for entry in sorted(source.iterdir()):
            yield from _files(entry, f"{name}/{entry.name}")


def _adapted(path: str, content: bytes, name: str) -> bytes:
    if path in ("Makefile", "pyproject.toml", ".ci/run"):
        text = _ONLY_FOR_SUREFIT.sub("", content.decode())
        text = re.sub(r"^description = .*\n", "", text, flags=re.M)
        return re.sub(r'^name = ".*"', f'name = "{name}"', text, count=1, flags=re.M).encode()
    if path.endswith(".md"):  # the page of benchmarks stays behind
        return re.sub(rb"\[([^\]]*)\]\(benchmarks\.md[^)]*\)", rb"\1 (in surefit's own manual)", content)
    return content
