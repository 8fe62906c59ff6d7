"""Asks a task for its exhibits, and keeps them in the run folder, so that a report needs no data."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from src.checks.tensors import tensors_in
from src.data import DataModule
from src.data.loading import make_loader
from src.runs.folder import RunFolder, write_atomically
from src.runs.report import charts
from src.tasks import Task, samples
from src.tasks.exhibits import Evaluated, Exhibit, Pictures, Scatter, Table

_MOST_SAMPLES = 10_000
_MOST_BYTES = 2**26
_MOST_PICTURES = 64
_LARGEST_SIDE = 256


def save_exhibits(folder: RunFolder, task: LightningModule, data: LightningDataModule, tests: bool) -> None:
    """From the test split, if there is one and it may be looked at, and otherwise the validation split."""
    if not isinstance(task, Task) or type(task).exhibits is Task.exhibits or not isinstance(data, DataModule):
        return
    split = "test" if tests and data.splits.test is not None else "val"
    if (dataset := getattr(data.splits, split)) is None:
        return
    loader = make_loader(dataset, data.transform, data.batch_size, num_workers=0)
    with torch.inference_mode():
        inputs, predictions, targets = _evaluate(task.eval(), loader)
        names = data.sample_names.get(split) or [f"sample {index}" for index in range(len(inputs))]
        seen = Evaluated(inputs, predictions, targets, names[: len(inputs)], data.preprocessing)
        exhibits = [_as_plain(exhibit) for exhibit in task.exhibits(seen)]
    source = f"{len(inputs):,} {'test' if split == 'test' else 'validation'} samples"
    write_atomically(folder.exhibits, json.dumps({"source": source, "exhibits": exhibits}).encode())


def _evaluate(task: Task, loader: Iterable[Any]) -> Sequence[Tensor]:
    """The first samples, as far as they are of one shape."""
    kept: list[Tensor] = []
    count = 0
    for batch in loader:
        batch = task.transfer_batch_to_device(batch, task.device, 0)
        parts = [next(tensors_in(batch))[1], *task.prediction_and_target(batch)]
        if not kept:  # in one piece each, since many small ones would scatter the memory
            room = min(_MOST_SAMPLES, max(1, _MOST_BYTES // sum(part[0].nbytes for part in parts)))
            kept = [torch.empty(room, *part.shape[1:], dtype=part.dtype) for part in parts]
        if count == room or [part.shape[1:] for part in parts] != [store.shape[1:] for store in kept]:
            break
        size = min(len(parts[0]), room - count)
        for store, part in zip(kept, parts, strict=True):
            store[count : count + size] = part[:size]
        count += size
    return [store[:count] for store in kept]


def _as_plain(exhibit: Exhibit) -> dict[str, Any]:
    """Each picture becomes a data URL."""
    plain: dict[str, Any] = {"title": exhibit.title}
    if isinstance(exhibit, Table):
        rows = [list(map(str, row)) for row in exhibit.rows]
        return plain | {
            "headings": list(map(str, exhibit.headings)),
            "rows": rows,
            "is_matrix": exhibit.is_matrix,
        }
    if isinstance(exhibit, Pictures):
        images = [charts.data_url(samples.png(_picture(each))) for each in exhibit.images[:_MOST_PICTURES]]
        return plain | {"pictures": images, "captions": list(map(str, exhibit.captions))}
    if isinstance(exhibit, Scatter):
        return plain | {"chart": charts.scatter(exhibit.actual.flatten(), exhibit.predicted.flatten())}
    return plain | {"text": exhibit.text}


def _picture(image: Tensor) -> Image.Image:
    image = image.float().nan_to_num().reshape(-1, *image.shape[-2:])
    image = image if len(image) == 3 else image.mean(dim=0, keepdim=True).expand(3, -1, -1)
    if (side := max(image.shape[1:])) > _LARGEST_SIDE:
        size = [max(1, each * _LARGEST_SIDE // side) for each in image.shape[1:]]
        image = interpolate(image[None], size, mode="area")[0]
    shares = (image - image.min()) / (image.max() - image.min()).clamp(min=1e-12)
    return Image.fromarray((255 * shares).round().byte().permute(1, 2, 0).numpy())
