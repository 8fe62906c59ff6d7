import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib

from tests.conftest import ROOT, summary_of


def test_the_worked_example_trains_in_a_copy_of_the_project():
    page = (ROOT / "docs" / "your-task.md").read_text()
    for folder in ("src", "configs"):
        shutil.copytree(ROOT / folder, folder)
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.S):
        Path(name).write_text(content)
    (line,) = re.findall(r"```sh\npython (.*)\n```", page)
    subprocess.run([sys.executable, *shlex.split(line)], check=True, capture_output=True)
    assert summary_of("runs/waves")["metrics"]["test/mae"] < 0.1


def test_every_link_leads_to_a_page():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_tour_runs_and_is_stored_without_outputs():
    matplotlib.use("agg")
    cells, names = json.loads((ROOT / "notebooks" / "tour.ipynb").read_text())["cells"], {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        assert not cell["outputs"]
        exec("".join(cell["source"]), names)
    assert (names["shares"].argmax(dim=1) == names["labels"]).float().mean() > 0.9
