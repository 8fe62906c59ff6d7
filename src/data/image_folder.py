import re
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from src.data.base import Splits, describe_classes
from src.data.fingerprint import checksum
from src.data.folders import files_under, visible
from src.data.image_files import Decoder, decode_all, for_each, is_image
from src.data.images import ImageDataModule
from src.data.splitting import split_indices
from src.errors import require

_SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLIT_NAMES |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_STATISTICS_SAMPLE = 512
_Labelled = list[tuple[Path, str]]


class ImageFolder(ImageDataModule):
    """Images in a folder for each class: CLASS/*, or train/CLASS/* with or without val/ and test/.

    Args:
        path: The folder.
        size: The side of the square that images are scaled to. Unless set, the backbone's, or 64.
        channels: 3 for colour and 1 for grey. Unless set, the backbone's, or 3.
        crop: The share of each side that is kept. Unless set, the backbone's, or 1.
        interpolation: Unless set, the backbone's, or bilinear.
        test_share: The share held out for the test, if there is no test folder.
        memory_mb: Images that need more than this once scaled are read by workers in every epoch.
    """

    def __init__(
        self,
        path: str | None = None,
        size: int | None = None,
        channels: Literal[1, 3] | None = None,
        crop: float | None = None,
        interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None,
        test_share: float = 0.15,
        memory_mb: int = 2000,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require(size is None or 1 <= size <= 4096, f"size must be from 1 to 4096, not {size}.")
        require(crop is None or 0 < crop <= 1, f"crop must be above 0 and at most 1, not {crop}.")
        self.path, self.test_share, self.memory_mb = path, test_share, memory_mb
        self.decoder = Decoder(
            channels or 3, size or 64, size or 64, crop or 1.0, interpolation or "bilinear"
        )

    def load_splits(self) -> Splits:
        require(self.path, "Give the folder of images: --data.path DIR.")
        root = Path(str(self.path)).expanduser()
        require(root.is_dir(), f"There is no folder {root}.")
        found = self._find_splits(root)
        classes = self.preprocessing.get("classes") or sorted({label for _, label in found["train"]})
        require(classes, f"{root} holds no images in folders. Expected {root / 'CLASS' / 'image.jpg'}.")
        indices = {label: index for index, label in enumerate(classes)}
        for path, label in (entry for entries in found.values() for entry in entries):
            require(label in indices, f"{path} is of the class {label!r}, which has no training images.")

        absent = {
            name: share
            for name, share in (("test", self.test_share), ("val", self.val_share))
            if name not in found
        }
        labels = torch.tensor([indices[label] for _, label in found["train"]])
        self.notes.append(describe_classes(classes, labels))
        parts = split_indices(labels, list(absent.values()), self.split_seed)
        found |= {
            name: [found["train"][i] for i in part]
            for name, part in zip(["train", *absent], parts, strict=True)
        }
        pool = found["train"] + found["val"]
        first, second = torch.arange(len(pool)).tensor_split([len(found["train"])])
        folded = self.refold(first, second, torch.tensor([indices[label] for _, label in pool]))
        found["train"], found["val"] = ([pool[i] for i in part.tolist()] for part in folded)
        self.sample_names = {
            name: [str(path.relative_to(root)) for path, _ in found[name]] for name in ("val", "test")
        }

        paths = [path for entries in found.values() for path, _ in entries]
        image_bytes = self.decoder.channels * self.decoder.height * self.decoder.width
        is_streamed = len(paths) * image_bytes > self.memory_mb * 2**20
        if is_streamed:
            tiny = Decoder(1, 8, 8)
            # A damaged file should not wait for its epoch.
            for_each(lambda index: tiny(paths[index]), len(paths))
        datasets = {
            name: self._dataset(
                [path for path, _ in entries], [indices[label] for _, label in entries], is_streamed
            )
            for name, entries in found.items()
            if entries
        }
        sample = found["train"][:: max(1, len(found["train"]) // _STATISTICS_SAMPLE)]
        self.learn_preprocessing(decode_all(self.decoder, [path for path, _ in sample]), self.decoder)
        return Splits(datasets["train"], datasets.get("val"), datasets.get("test"), classes)

    def _find_splits(self, root: Path) -> dict[str, _Labelled]:
        folders = {
            _SPLIT_NAMES.get(re.split(r"[-_ ]", each.name.lower().removesuffix("_set"))[-1]): each
            for each in visible(root)
            if each.is_dir()
        }
        train = folders.get("train")
        if train is None or not any(each.is_dir() for each in visible(train)):  # "train" can be a class
            return {"train": self._labelled(root, is_root=True)}
        found = {name: self._labelled(folder) for name, folder in folders.items() if name}
        return {name: entries for name, entries in found.items() if entries or name == "train"}

    def _labelled(self, folder: Path, is_root: bool = False) -> _Labelled:
        files = list(files_under(folder))
        entries = [
            (path, path.relative_to(folder).parts[0])
            for path in files
            if is_image(path) and path.parent != folder
        ]
        # A flat folder, as for a GAN, is one class.
        entries = entries or [(path, folder.name) for path in files if is_image(path) and is_root]
        if strays := sorted(set(files) - {path for path, _ in entries}):
            self.notes.append(
                f"Left out, as not in a known image format or not in a class's folder: {len(strays):,} "
                f"files, first {strays[0]}."
            )
        return entries

    def _dataset(self, paths: list[Path], labels: list[int], is_streamed: bool) -> Dataset:
        if is_streamed:
            return _Streamed(self.decoder, paths, labels)
        return TensorDataset(decode_all(self.decoder, paths), torch.tensor(labels))


class _Streamed(Dataset):
    def __init__(self, decoder: Decoder, paths: list[Path], labels: list[int]) -> None:
        self.decoder, self.paths, self.labels = decoder, paths, labels

    @property
    def fingerprint(self) -> str:
        return checksum(repr([(path.name, path.stat().st_size) for path in self.paths] + self.labels))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.decoder(self.paths[index]), self.labels[index]
