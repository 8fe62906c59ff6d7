from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import TensorDataset

from src.data.base import DataModule, Splits
from src.data.splitting import split_indices
from src.errors import require


class ImageDataModule(DataModule):
    """Images kept as bytes, then augmented and normalised a whole batch at a time.

    Args:
        shift: Move each training image by up to this many pixels each way.
        flip: Mirror half of the training images.
        val_share: The share of the data held out for validation.
        split_seed: Decides which samples are held out. The seed of the run does not.
    """

    def __init__(
        self, shift: int = 0, flip: bool = False, val_share: float = 0.1, split_seed: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        require(shift >= 0, f"shift must be 0 or more, not {shift}.")
        require(0 < val_share < 1, f"val_share must be between 0 and 1, not {val_share}.")
        self.shift, self.flip, self.val_share, self.split_seed = shift, flip, val_share, split_seed

    def make_splits(self, data: TensorDataset, test: TensorDataset | float, classes: list[Any]) -> Splits:
        """Holds out the validation split, and learns the normalisation from what is left for training.

        Args:
            data: uint8 images shaped [N, C, H, W], and their class indices.
            test: The test split, or the share of `data` to hold out for it.
            classes: The label of each class index.
        """
        shares = [self.val_share] if isinstance(test, TensorDataset) else [test, self.val_share]
        parts = [
            TensorDataset(*data[part]) for part in split_indices(data.tensors[1], shares, self.split_seed)
        ]
        if "mean" not in self.preprocessing:
            self.preprocessing |= _channel_statistics(parts[0].tensors[0])
        return Splits(parts[0], parts[-1], test if isinstance(test, TensorDataset) else parts[1], classes)

    def transform(self, inputs: Tensor) -> Tensor:
        statistics = torch.tensor([self.preprocessing["mean"], self.preprocessing["std"]])
        mean, std = statistics.to(inputs.device, non_blocking=True)[:, :, None, None]
        return inputs.to(torch.float32, copy=True).sub_(mean).div_(std)

    def augment(self, inputs: Tensor) -> Tensor:
        # torchvision's transforms draw once a call, so they would move the whole batch alike.
        if self.flip:
            mirrored = torch.rand(len(inputs), 1, 1, 1, device=inputs.device) < 0.5
            inputs = torch.where(mirrored, inputs.flip(-1), inputs)
        if self.shift:
            count, _, height, width = inputs.shape
            require(self.shift < min(height, width), f"A shift of {self.shift} moves images out of sight.")
            windows = F.pad(inputs, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
            top, left = torch.randint(2 * self.shift + 1, (2, count), device=inputs.device)
            inputs = windows[torch.arange(count, device=inputs.device), :, top, left]
        return inputs


def _channel_statistics(images: Tensor) -> dict[str, list[float]]:
    """From a histogram, which is exact and needs no float copy of the data."""
    counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in images.unbind(1)]).double()
    shares, values = counts / counts.sum(dim=1, keepdim=True), torch.arange(256).double()
    mean = shares @ values
    std = (shares * (values - mean[:, None]).square()).sum(dim=1).sqrt()
    return {"mean": mean.tolist(), "std": torch.where(std > 0, std, 1.0).tolist()}
