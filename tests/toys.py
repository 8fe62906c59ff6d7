"""Small models and data for tests."""

import os
import random
import signal

import lightning
import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from src.data import Digits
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


class SignalsItself(Classification):
    """Sends its process the signal SIGNAL, in batch number AT_BATCH of the run, on the last rank."""

    def training_step(self, batch, batch_idx):
        is_last_rank = self.global_rank == self.trainer.world_size - 1
        if is_last_rank and os.environ.get("AT_BATCH") == str(self.trainer.fit_loop.total_batch_idx):
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
        noise = random.random() + np.random.rand()
        return super().training_step(batch, batch_idx) * (1 + noise)


class PlainData(lightning.LightningDataModule):
    """Shuffles with torch's global generator, as tutorials do."""

    input_shape, num_outputs, num_classes = (6,), 3, 3

    def train_dataloader(self):
        return DataLoader(TensorDataset(*blobs(160)), 8, shuffle=True)

    def val_dataloader(self):
        return loader()


class NaNOnSecondRank(Classification):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.training and self.global_rank == 1 and self.global_step == 3:
            batch[0][2] = torch.nan
        return batch


class SynchronisedNaN(NaNOnSecondRank):
    """Stands in for SyncBatchNorm, which needs GPUs."""

    def forward(self, inputs):
        if self.training:
            torch.distributed.all_reduce(torch.ones(1))
        return super().forward(inputs)


class ClipsEarlyOnSecondRank(Classification):
    def training_step(self, batch, batch_idx):
        if self.global_rank == 1:
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        return super().training_step(batch, batch_idx)


class RecordsItsRank(Classification):
    """Leaves, for each rank, its first inputs, the gradient that it applied, and its last weights."""

    def on_before_optimizer_step(self, optimizer):
        if self.global_step == 0:
            self.norm = nn.utils.get_total_norm([p.grad for p in self.parameters()]).item()

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 0:
            self.first = batch[0], torch.rand(())

    def on_train_end(self):
        record = {"first": self.first, "norm": self.norm, "weights": list(self.parameters())}
        torch.save(record, f"{self.trainer.default_root_dir}/rank{self.global_rank}.pt")


class SignalledWhileLoading(Digits):
    def load_splits(self):
        if os.environ["LOCAL_RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        return super().load_splits()


class StopsAt(lightning.Callback):
    step = None  # set on the class, so that a run and its twin have one config

    def on_train_batch_end(self, trainer, *_):
        if str(trainer.global_step) == os.environ.get("STOP_AT", str(self.step)):
            signal.raise_signal(signal.SIGTERM)


class ForbidsSearching(lightning.Callback):
    def on_train_end(self, trainer, pl_module):
        assert not trainer.strategy.model.find_unused_parameters


class WithSpare(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, inputs):
        return self.used(inputs)


class OneExpertEach(WithSpare):
    def forward(self, inputs):
        return (self.spare if os.environ.get("LOCAL_RANK") == "1" else self.used)(inputs)


class LeavesSomeUnused(Classification):
    has_unused_parameters = True


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.ModuleList([nn.GRU(1, 4, batch_first=True)]), nn.Linear(4, 3)
        self.last = nn.LSTM(4, 4, batch_first=True)

    def forward(self, inputs):
        return self.head(self.last(self.layers[0](inputs[..., None])[0])[0][:, -1])
