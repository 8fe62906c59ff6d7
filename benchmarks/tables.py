"""The table configs beside scikit-learn's histogram gradient boosting, on the same splits."""

import argparse
import statistics
from pathlib import Path

import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from benchmarks.harness import fit, print_hardware, print_table
from src.data.table import Table


def boosting_score(path, target, regression, seed):
    """It gets the same features, and the validation rows too, since it has no other use for them."""
    splits = Table(str(path), target, regression, split_seed=seed).splits
    seen = [torch.cat(pair).numpy() for pair in zip(splits.train.tensors, splits.val.tensors, strict=True)]
    model = (HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier)(random_state=0)
    return model.fit(*seen).score(*(tensor.numpy() for tensor in splits.test.tensors))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds penguins.csv and winequality-red.csv")
    parser.add_argument("--splits", type=int, default=5)
    args = parser.parse_args()
    print_hardware()
    rows = []
    for name, target, regression in (
        ("penguins.csv", "species", False),
        ("winequality-red.csv", "quality", False),
        ("winequality-red.csv", "quality", True),
    ):
        path, metric, seeds = args.folder / name, "r2" if regression else "accuracy", range(args.splits)
        config = "table_regression" if regression else "table"
        runs = [
            fit(config, "--data.path", path, "--data.target", target, "--data.split_seed", seed)
            for seed in seeds
        ]
        ours = [run["metrics"][f"test/{metric}"] for run in runs]
        theirs = [boosting_score(path, target, regression, seed) for seed in seeds]
        scores = [f"{statistics.mean(each):.3f} ± {statistics.pstdev(each):.3f}" for each in (ours, theirs)]
        rows.append([f"`{name}`", metric, *scores, sum(len(run["findings"]) for run in runs)])
    print_table(["Table", "Test metric", "surefit", "Gradient boosting", "Findings"], rows)


if __name__ == "__main__":
    main()
