"""What all guards together add to the time of a training step."""

import statistics
import tempfile
import time

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger

from benchmarks.catalogue.run import quietly
from benchmarks.harness import parser_for, print_hardware, print_table, spread
from src.callbacks import default_callbacks
from src.commands.config import Experiment

STEPS = 400  # so that the early and the periodic inspections are in the figure
_TURN = 10


class TakingTurns(lightning.Callback):
    """Hands the machine to the other run every few steps, so that noise hits both timings alike."""

    def __init__(self, own, other):
        self.own, self.other, self.seconds = own, other, []

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step % _TURN == 0:
            self.on_train_end(trainer, module)
            self.own.acquire()
            self.started = time.perf_counter()

    def on_train_end(self, trainer, module):
        if trainer.global_step:
            self.seconds.append(time.perf_counter() - self.started)
            self.other.release()


def timed_fit(flags, guarded, own, other, results):
    with quietly(), tempfile.TemporaryDirectory() as folder:
        experiment, turns = Experiment(flags), TakingTurns(own, other)
        trainer = experiment.build_trainer(
            callbacks=[turns, *(default_callbacks() if guarded else [])],
            logger=CSVLogger(folder),
            max_epochs=-1,
            max_steps=STEPS,
            limit_val_batches=0,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(experiment.model, datamodule=experiment.datamodule)
        results.put((guarded, turns.seconds))


def measure(flags):
    """Milliseconds a step without guards and with them. Each run has a process of its own."""
    context = torch.multiprocessing.get_context("spawn")
    first, second, results = context.Semaphore(1), context.Semaphore(0), context.Queue()
    runs = [(flags, False, first, second, results), (flags, True, second, first, results)]
    processes = [context.Process(target=timed_fit, args=run) for run in runs]
    for process in processes:
        process.start()
    seconds = dict(results.get(timeout=900) for _ in processes)
    for process in processes:
        process.join()
    return [1000 * sum(seconds[guarded][1:]) / (STEPS - _TURN) for guarded in (False, True)]


def main():
    parser = parser_for(__doc__)
    parser.add_argument("configs", nargs="*", default=["fashion_mlp", "fashion_cnn"])
    args = parser.parse_args()
    print_hardware()
    rows = []
    for config in args.configs:
        times = [
            measure(["--config", f"configs/{config}.yaml", "--data.path", args.fashion])
            for _ in range(args.repeats)
        ]
        costs = [guarded / bare - 1 for bare, guarded in times]
        step = statistics.median(bare for bare, _ in times)
        rows.append([f"`{config}.yaml`", f"{step:.2f} ms", spread(costs, ".1%")])
    print_table(["Config", "Step without guards", "Added by all guards"], rows)


if __name__ == "__main__":
    main()
