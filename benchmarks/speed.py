"""Samples a second of the shipped Fashion-MNIST MLP against the same net under stock Lightning."""

from benchmarks import stock
from benchmarks.harness import fit, parser_for, print_hardware, print_table, spread
from src.nets import MLP


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    print_hardware()
    speeds = {"stock, 0 workers": [], "stock, 2 workers": [], "surefit": []}
    for _ in range(args.repeats):  # interleaved, so that a slow minute hits all alike
        for workers in (0, 2):
            net = MLP([1, 28, 28], 10, dropout=0.1)
            speeds[f"stock, {workers} workers"].append(
                stock.samples_per_second(net, args.fashion, workers, args.epochs)
            )
        summary = fit("fashion_mlp", "--data.path", args.fashion, "--trainer.max_epochs", args.epochs)
        speeds["surefit"].append(summary["samples"] / summary["fit_seconds"])
    ratios = [ours / max(theirs) for *theirs, ours in zip(*speeds.values(), strict=True)]
    print_table(["Loop", "Samples a second"], [[name, spread(values)] for name, values in speeds.items()])
    print(f"surefit against the better stock run: {spread(ratios, '.2f')} times")


if __name__ == "__main__":
    main()
