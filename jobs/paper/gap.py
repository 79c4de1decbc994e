"""How far the converged Sinkhorn value lies above the exact distance, on pairs of digits."""

from typing import Any

import numpy as np

from jobs.common import Folder, table
from jobs.paper.data import Digits

LAMS = (1, 3, 9, 20, 50, 100)
SIDE = 40  # This many digits are compared with as many others.
PUBLISHED = {50: 3.4, 100: 1.2}  # The paper's median gap in percent, by lambda.

Gaps = dict[int, np.ndarray]  # For each lambda, the gap of each pair in percent.


def run(folder: Folder, digits: Digits) -> Gaps:
    pairs = digits.images[:SIDE], digits.images[SIDE : 2 * SIDE]
    exact = folder.matrix("gap-emd", *pairs, value="emd").to_numpy()
    values = {lam: folder.matrix(f"gap-lam{lam}", *pairs, lam=lam).to_numpy() for lam in LAMS}
    apart = exact > 0
    return {lam: 100 * (found[apart] / exact[apart] - 1) for lam, found in values.items()}


def report(gaps: Gaps) -> str:
    rows = (
        [lam, f"{np.median(gap):.1f}", "{:.1f} to {:.1f}".format(*np.percentile(gap, [25, 75])), PUBLISHED.get(lam, "")]
        for lam, gap in gaps.items()
    )
    return table(["Lambda", "Median gap, %", "Quartiles", "The paper's median"], rows)


def draw(gaps: Gaps, axes: Any) -> None:
    axes.boxplot([*gaps.values()], positions=range(len(gaps)), whis=(5, 95), showfliers=False)
    axes.plot([*map(LAMS.index, PUBLISHED)], [*PUBLISHED.values()], "D", label="The paper's medians")
    axes.set_xticks(range(len(gaps)), [*gaps])
    axes.set(xlabel="Lambda", ylabel="(Sinkhorn - EMD) / EMD, %", yscale="log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.legend(title="Whiskers: 5% to 95% of the pairs")
