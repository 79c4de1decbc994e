"""The command that runs a whole job on the digits that ship with the package."""

import time
from importlib import resources

import dsink
from dsink.api.options import Execution, as_keywords
from dsink.cli.exits import DONE
from dsink.cli.flags import ExecutionFlags, OutFlag


def demo(
    *,
    out: OutFlag | None = None,
    plot: str | None = None,
    overwrite: bool = False,
    execution: ExecutionFlags = Execution(),
) -> int:
    """Compare 1,797 handwritten digits, and print the speed and a nearest-neighbour accuracy.

    Parameters
    ----------
    out
        Keep the matrix in this store.
    plot
        Draw the matrix in this .png file, in clustered order.
    overwrite
        Replace the store and the picture if they exist.
    """
    import numpy as np

    from dsink.analysis import plots
    from dsink.api.pairwise import pairwise

    if plot:
        plots.checked_picture(plots.new_figure(), plot, overwrite)

    with resources.files("dsink").joinpath("data/digits.npz").open("rb") as file, np.load(file) as digits:
        images = digits["images"]
        labels = digits["labels"]
    print(f"{len(images):,} digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI Machine Learning Repository)")
    # One pair is solved first, so that compiling the solver is not timed.
    dsink.distance(images[0], images[1], value="divergence")
    began = time.perf_counter()
    result = pairwise(images, value="divergence", out=out, overwrite=overwrite, **as_keywords(execution))
    seconds = time.perf_counter() - began
    status = result.status()
    matrix = result.to_numpy()
    np.fill_diagonal(matrix, np.inf)
    accuracy = np.mean(labels[matrix.argmin(axis=1)] == labels)
    print(f"{status.pairs_total:,} Sinkhorn divergences in {seconds:.1f} s: {status.rate or 0:,.0f} pairs/s")
    print(f"nearest-neighbour accuracy, leaving one out: {accuracy:.1%}")
    if plot:
        result.plot(plot, clustered=True, overwrite=overwrite)
        print(f"wrote {plot}")
    return DONE
