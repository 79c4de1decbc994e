"""What `estimate` finds, and its report."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rich import filesize

# What the report calls each kind of job, given its shape, and what it calls the result.
WORDING = {
    "matrix": ("a {:,} x {:,} matrix", "matrix"),
    "neighbors": ("a {:,} x {:,} matrix", "graph"),
    "pairs": ("a list among {:,} x {:,} rows", "values"),
    "permutations": ("a test of {:,} samples", "table"),
}


@dataclass(frozen=True)
class Choice:
    """What the job would be with one value of lam. `Estimate.choices` holds these.

    Attributes
    ----------
    lam
        The cost's median divided by `reg`.
    reg
        The regularisation, in the cost's units.
    seconds
        How long the job would take.
    gap
        The median of `(value - exact) / exact` over sampled pairs, where `exact` is `value="emd"`. None if the exact
        distance could not be found.
    agreement
        Among sampled rows, the share of each one's nearest tenth that the estimate's `reference` also puts there.
        None if the rows are too few, or the pairs too slow, to sample it.
    """

    lam: float
    reg: float
    seconds: float
    gap: float | None
    agreement: float | None


@dataclass(frozen=True)
class Estimate:
    """What a job will take, from `estimate`. Print it for a report.

    Attributes
    ----------
    shape
        The rows and the columns of the matrix.
    bins
        The number of bins of the cost, or of features if the samples are clouds.
    pairs
        The pairs to solve. In a symmetric matrix, a pair and its mirror image count once. For a search, those that
        no bound rules out.
    tiles
        The tiles that those pairs are solved in.
    disk_bytes
        The most that the store takes.
    memory_bytes
        The most that this process, or on a cluster one worker, held while it solved the samples.
    matrix_bytes
        What `Result.to_numpy` needs, or `Pairs.values`, or a search's lists, or a test's table.
    seconds
        The time from the call to the finished store.
    workers
        How many tiles the job would solve at once, which `seconds` assumes.
    flagged
        The share of the sampled pairs that got no value.
    reg
        The job's regularisation, in the cost's units, or None if it has none.
    choices
        What each compared lam would give, from the smallest lam to the largest.
    reference
        What agreement is measured against: the exact distance, or the largest lam where that is out of reach.
    notes
        Sentences on how the samples were taken, and on what could not be sampled.
    files
        About how many files the store has, if no pair is flagged.
    free_bytes
        The free space at `out`, or without one in the folder for temporary files. None on S3.
    seconds_by_max_points
        For `Clouds`, what `seconds` would be with each of some values of `max_points` below the largest sample's size.
    matrix_seconds
        For a search, what `seconds` would be for the whole matrix.
    between_halves, between_samples
        For `Clouds`, the median value between two random halves of one sample, which is all noise, and that between
        two samples. Halves are smaller, so they are somewhat noisier than whole samples.
    size_correlation
        For `Clouds`, the rank correlation of the values with `1 / n + 1 / m`, where n and m are the two samples'
        sizes. Near 1, values measure only the sizes. None if the sizes are equal, or the pairs too few.
    kind
        The kind of job: `"matrix"`, `"neighbors"`, `"pairs"` or `"permutations"`.

    Examples
    --------
    >>> import dsink
    >>> found = dsink.estimate([[1, 0, 0], [0, 0, 1], [1, 0, 1]], cost=dsink.Grid(3), lams=[])
    >>> print(found)  # doctest: +ELLIPSIS
    pairs   6 in 1 tiles, for a 3 x 3 matrix
    disk    ...
    memory  ... to solve, 36 bytes to load the matrix
    time    ... on 1 worker
    """

    shape: tuple[int, int]
    bins: int
    pairs: int
    tiles: int
    disk_bytes: int
    memory_bytes: int
    matrix_bytes: int
    seconds: float
    workers: int
    flagged: float
    reg: float | None
    choices: tuple[Choice, ...] = ()
    reference: Literal["emd", "largest lam"] | None = None
    notes: tuple[str, ...] = ()
    files: int = 0
    free_bytes: int | None = None
    seconds_by_max_points: dict[int, float] = field(default_factory=dict, hash=False)
    matrix_seconds: float | None = None
    between_halves: float | None = None
    between_samples: float | None = None
    size_correlation: float | None = None
    kind: str = "matrix"

    def __str__(self) -> str:
        workers = "1 worker" if self.workers == 1 else f"{self.workers:,} workers"
        free = "" if self.free_bytes is None else f"; {filesize.decimal(self.free_bytes)} is free"
        job, result = WORDING[self.kind]
        lines = [
            f"pairs   {self.pairs:,} in {self.tiles:,} tiles, for {job.format(*self.shape)}",
            f"disk    {filesize.decimal(self.disk_bytes)} in about {self.files:,} files{free}",
            f"memory  {filesize.decimal(self.memory_bytes)} to solve, "
            f"{filesize.decimal(self.matrix_bytes)} to load the {result}",
            f"time    {_duration(self.seconds)} on {workers}",
        ]
        if self.matrix_seconds is not None:
            lines[-1] += f"; the whole matrix would take {_duration(self.matrix_seconds)}"
        if self.between_halves is not None and self.between_samples is not None:
            lines.append(
                f"noise   {self.between_halves:.3g} between halves of one sample, "
                f"{self.between_samples:.3g} between samples"
            )
        if self.size_correlation is not None:
            lines.append(
                f"sizes   values have a rank correlation of {self.size_correlation:+.2f} with the samples' smallness"
            )
        if self.choices:
            lines += ["", f"{'lam':>7} {'reg':>10} {'time':>10} {'gap to exact':>13} {'same neighbours':>16}"]
        for choice in self.choices:
            gap = "-" if choice.gap is None else f"{choice.gap:+.1%}"
            agreement = "-" if choice.agreement is None else f"{choice.agreement:.0%}"
            line = f"{choice.lam:7.4g} {choice.reg:10.4g} {_duration(choice.seconds):>10} {gap:>13} {agreement:>16}"
            if choice.reg == self.reg:
                line += "  <- this job"
            lines.append(line)
        if self.seconds_by_max_points:
            lines += ["", f"{'max_points':>10} {'time':>10}"]
        lines += [f"{limit:10,} {_duration(seconds):>10}" for limit, seconds in self.seconds_by_max_points.items()]
        if self.notes:
            lines += ["", *self.notes]
        return "\n".join(lines)

    def _later_by(self, delay: float) -> "Estimate":
        """The estimate of a job that first spends this many seconds on something else."""
        return replace(
            self,
            seconds=self.seconds + delay,
            choices=tuple(replace(choice, seconds=choice.seconds + delay) for choice in self.choices),
            seconds_by_max_points={limit: seconds + delay for limit, seconds in self.seconds_by_max_points.items()},
            matrix_seconds=None if self.matrix_seconds is None else self.matrix_seconds + delay,
        )

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """Make IPython and notebooks show the report."""
        printer.text(str(self))


def _duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds:.1f} s"
