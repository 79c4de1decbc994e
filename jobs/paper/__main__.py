"""Reproduce the experiments of Cuturi (2013). The same command resumes a run that was stopped."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import dsink
from jobs.common import Folder, exit_code, require_packages, write_whole
from jobs.paper import gap, iterations, speed
from jobs.paper.data import MNIST, Digits

TITLES = {
    "gap": "The gap to the EMD",
    "iterations": "Iterations against lambda",
    "speed": "Speed against the number of bins",
    "classification": "Classification",
}
MIN_IMAGES_PER_CLASS = 8  # Each of the four folds needs two images of a class, so that it can be halved.


def run(options: argparse.Namespace) -> None:
    require_packages("matplotlib", "sklearn")
    from jobs.paper import classification

    folder = Folder(options.out, cluster=options.cluster, workers=options.workers, device=options.device)
    sizes = [2**power for power in range(6, options.most_bins.bit_length())]
    if not sizes:
        raise dsink.InputError(f"--most-bins is {options.most_bins}, but the sizes start at 64")
    with_emd = min(options.emd_digits, options.digits)
    if {"gap", "classification"} & set(options.only):
        digits = Digits.load(options.data or MNIST.into(options.out))
        _require_digits(digits, options, with_emd)
        folder.require_data(*digits)
    experiments = {
        "gap": (gap, lambda: gap.run(folder, digits)),
        "iterations": (iterations, lambda: iterations.run(folder, sizes)),
        "speed": (speed, lambda: speed.run(folder, sizes, options.device)),
        "classification": (
            classification,
            lambda: classification.run(
                folder, digits, options.digits, with_emd, options.repeats, sorted({*options.lams})
            ),
        ),
    }
    for name, (module, compute) in experiments.items():
        if name in options.only:
            _publish(options.out, name, module, compute())
    print(f"The tables and plots are in {options.out / 'report.md'}")


def _require_digits(digits: Digits, options: argparse.Namespace, with_emd: int) -> None:
    classifying = "classification" in options.only
    needed = max(options.digits if classifying else 0, 2 * gap.SIDE if "gap" in options.only else 0)
    if len(digits.labels) < needed:
        raise dsink.InputError(f"the data has {len(digits.labels):,} images, and {needed:,} are needed; lower --digits")
    if not digits.images[:needed].any(axis=(1, 2)).all():
        raise dsink.InputError("an image is blank in its central 20 x 20 pixels; drop it from the data")
    counts = np.unique(digits.labels[:with_emd], return_counts=True)[1]
    if classifying and (len(counts) < 2 or counts.min() < MIN_IMAGES_PER_CLASS):
        raise dsink.InputError(
            f"among {with_emd:,} images the rarest of {len(counts)} classes has {counts.min()}, and the folds need two "
            f"classes of {MIN_IMAGES_PER_CLASS}; raise --digits and --emd-digits"
        )


def _publish(out: Path, name: str, module: ModuleType, found: Any) -> None:
    """Write one experiment's plot and section, and join the sections that there are so far."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.add_subplot(title=TITLES[name])
    axes.grid(alpha=0.3)
    module.draw(found, axes)
    figure.savefig(out / f"{name}.png", dpi=110)
    tables = module.report(found)
    print(f"\n{TITLES[name]}\n\n{tables}\n")
    sections = {name: out / "results" / f"{name}.md" for name in TITLES}
    write_whole(sections[name], f"## {TITLES[name]}\n\n![{TITLES[name]}]({name}.png)\n\n{tables}\n".encode())
    write_whole(out / "report.md", b"\n".join(path.read_bytes() for path in sections.values() if path.exists()))


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m jobs.paper", description=__doc__)
    add = parser.add_argument
    add(
        "--data", type=Path, help="a .npz file with images and labels, or x_train and y_train; else MNIST is downloaded"
    )
    add("--out", type=Path, default=Path("results/paper"), help="default: %(default)s")
    add("--only", nargs="+", choices=TITLES, default=[*TITLES], help="the experiments to run; default: all")
    add("--digits", type=count, default=3000, help="to classify; default: %(default)s")
    add("--emd-digits", type=count, default=1000, help="to classify where the EMD takes part; default: %(default)s")
    add("--repeats", type=count, default=6, help="of the four folds; default: %(default)s")
    add("--lams", type=count, nargs="+", default=[5, 7, 9, 11], help="to choose among; default: 5 7 9 11")
    add("--most-bins", type=count, default=4096, help="in the synthetic histograms; default: %(default)s")
    add("--cluster", help="a Dask scheduler's address, for the matrices of digits")
    add("--workers", type=count, help="the size of the local cluster")
    add("--device", choices=["auto", "cpu", "gpu"], default="auto")
    options = parser.parse_args(arguments)
    return exit_code(lambda: run(options))


if __name__ == "__main__":
    sys.exit(main())
