"""Small models and data for tests."""

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from src.tasks import Classification


def blobs(count=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    return torch.randn(count, 6, generator=generator) + 2 * F.one_hot(labels, 6), labels


def loader(inputs=None, labels=None, batch_size=8):
    return DataLoader(TensorDataset(*(blobs() if inputs is None else (inputs, labels))), batch_size)


def small_net():
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3))


def trainer(**options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(**({"max_epochs": 1, "logger": False, "accelerator": "cpu"} | quiet | options))


def fp16(init_scale=1024.0):
    """Lightning offers fp16 only on a GPU, but its plugin and torch's scaler also run on a CPU."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=init_scale))


def same_weights(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


class Plain(lightning.LightningModule):
    """A LightningModule that knows nothing of this project."""

    def __init__(self, width: int = 6):
        super().__init__()
        self.net = small_net() if width == 6 else nn.Sequential(nn.Flatten(), nn.Linear(width, 10))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class PoisonedLater(Classification):
    """Its loss turns NaN in the second epoch."""

    def loss(self, prediction, target):
        loss = super().loss(prediction, target)
        return loss * torch.log(-loss) if self.training and self.current_epoch == 1 else loss


class Recorder(Logger):
    name = version = ""

    def __init__(self):
        super().__init__()
        self.rows = {}

    def log_hyperparams(self, params): ...

    def log_metrics(self, metrics, step=None):
        self.rows.setdefault(step, {}).update(metrics)

    def column(self, name):
        return [row[name] for row in self.rows.values() if name in row]


class PoisonedAtOnce(Classification):
    def loss(self, prediction, target):
        return torch.log(-super().loss(prediction, target))
