import re
from pathlib import Path

import pytest
import torch

from benchmarks import gpu_check
from benchmarks.device_speed import Model
from surefit.commands.trainer import make_trainer
from surefit.data.loading import _fits
from surefit.recipe.hardware import tune_backend


def test_the_command_writes_its_table_on_a_cpu():
    assert gpu_check.main(["--accelerator", "cpu", "--small", "--seconds", "0.02", "--configs", "gan"]) == 0
    table = Path("runs/gpu-check.md").read_text()
    figures = re.findall(
        r"\| ([^|]+), plain loop \| ran \| [\d,]+ (\w+)/s \| 100% \| [\d.]+% \| [\d,]+ \|", table
    )
    assert figures == [("MLP", "samples"), ("ResNet-18", "samples"), ("GPT", "tokens")]
    assert "`gan.yaml` | finished" in table and table.count("| ran |") == 9


def test_the_models_have_their_usual_sizes():
    with torch.device("meta"):
        sizes = [
            sum(p.numel() for p in Model(name, False).net().parameters()) for name in ("ResNet-18", "GPT")
        ]
    assert [round(size / 1e6) for size in sizes] == [11, 124]
    # Two operations a weight and sample, three times; the first layer's input needs no gradient.
    assert Model("MLP", False).operations() == 128 * (4 * 784 * 256 + 6 * (256 * 256 + 256 * 10))


@pytest.mark.parametrize(("precision", "has_tf32"), [("bf16-mixed", True), ("32-true", False)])
def test_only_mixed_precision_turns_tf32_on(precision, has_tf32):
    try:
        for each in ("bf16-mixed", precision):
            tune_backend(torch.device("cuda", 1), each)
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == has_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_the_chosen_device_is_asked_and_not_the_first(monkeypatch):
    from lightning.pytorch.strategies import SingleDeviceStrategy

    asked = []
    monkeypatch.setattr(
        "surefit.commands.trainer.native_precision", lambda device: asked.append(device) or "32-true"
    )
    make_trainer({"strategy": SingleDeviceStrategy("cpu:3"), "accelerator": "cpu"})
    assert asked == [torch.device("cpu", 3)]


@pytest.mark.parametrize("free", [0, 10**9])
def test_where_the_data_lies_does_not_depend_on_the_free_memory(monkeypatch, free):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 10**4))
    small, large = (torch.utils.data.TensorDataset(torch.zeros(count)) for count in (400, 600))
    assert _fits(small, torch.device("cuda", 1)) and not _fits(large, torch.device("cuda", 1))
