"""Fashion-MNIST as templates and tutorials write it: the baseline for speed."""

import gzip
import logging
import tempfile
import time
import warnings
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, random_split
from torchmetrics import Accuracy
from torchvision import datasets, transforms


class StockClassifier(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net.to(memory_format=torch.contiguous_format)
        self.train_accuracy = Accuracy("multiclass", num_classes=10)
        self.val_accuracy = Accuracy("multiclass", num_classes=10)

    def _step(self, batch, split, accuracy):
        images, labels = batch
        logits = self.net(images)
        loss = F.cross_entropy(logits, labels)
        accuracy(logits, labels)
        self.log(f"{split}/loss", loss)
        self.log(f"{split}/accuracy", accuracy)
        return loss

    def training_step(self, batch, batch_idx):
        return self._step(batch, "train", self.train_accuracy)

    def validation_step(self, batch, batch_idx):
        self._step(batch, "val", self.val_accuracy)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4, weight_decay=0.01)


def torchvision_fashion(source, root, train=True):
    raw = Path(root, "FashionMNIST", "raw")
    raw.mkdir(parents=True, exist_ok=True)
    for file in Path(source).glob("*-ubyte*"):
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        (raw / file.name.removesuffix(".gz")).write_bytes(content)
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.286, 0.353)])
    return datasets.FashionMNIST(root, train=train, transform=transform)


def samples_per_second(net, source, workers, epochs):
    """Training samples over the wall time of the fit, validation included, as in summary.json."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as root, warnings.catch_warnings(action="ignore"):
        train, val = random_split(torchvision_fashion(source, root), [55_000, 5_000])
        options = {"batch_size": 128, "num_workers": workers, "persistent_workers": workers > 0}
        trainer = lightning.Trainer(
            max_epochs=epochs,
            devices=1,
            logger=CSVLogger(root),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        start = time.perf_counter()
        trainer.fit(
            StockClassifier(net), DataLoader(train, shuffle=True, **options), DataLoader(val, **options)
        )
        return epochs * len(train) / (time.perf_counter() - start)
