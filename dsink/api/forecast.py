"""What `estimate` returns, and how it reads as text."""

from dataclasses import dataclass
from typing import Any, Literal

from rich import filesize


@dataclass(frozen=True)
class Choice:
    """What the job would be with another `lam`.

    Attributes
    ----------
    gap
        The median of `(value - exact) / exact` over sampled pairs, where `exact` is `value="emd"`.
    agreement
        Among sampled rows, the share of each one's nearest tenth that the estimate's `reference` also puts there.
    """

    lam: float
    reg: float
    seconds: float
    gap: float | None
    agreement: float | None


@dataclass(frozen=True)
class Estimate:
    """What a job will take. Print it for a report.

    Attributes
    ----------
    pairs
        The pairs to solve. A mirrored pair counts once.
    disk_bytes
        The most that the store takes.
    memory_bytes
        The most that this process, or on a cluster one worker, held while it solved the samples.
    matrix_bytes
        What `to_numpy` needs.
    seconds
        From the call to the finished store, with `workers` workers.
    flagged
        The share of the sampled pairs that got no value.
    reference
        What agreement is measured against. It is the largest lam where the exact distance is out of reach.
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

    def __str__(self) -> str:
        lines = [
            f"pairs   {self.pairs:,} in {self.tiles:,} tiles, for a {self.shape[0]:,} x {self.shape[1]:,} matrix",
            f"disk    {filesize.decimal(self.disk_bytes)}",
            f"memory  {filesize.decimal(self.memory_bytes)} to solve, "
            f"{filesize.decimal(self.matrix_bytes)} to load the matrix",
            f"time    {duration(self.seconds)} on {self.workers:,} worker{'s' * (self.workers != 1)}",
        ]
        if self.choices:
            lines += ["", f"{'lam':>7} {'reg':>10} {'time':>10} {'gap to exact':>13} {'same neighbours':>16}"]
        for choice in self.choices:
            gap = "-" if choice.gap is None else f"{choice.gap:+.1%}"
            agreement = "-" if choice.agreement is None else f"{choice.agreement:.0%}"
            line = f"{choice.lam:7.4g} {choice.reg:10.4g} {duration(choice.seconds):>10} {gap:>13} {agreement:>16}"
            lines.append(line + "  <- this job" * (choice.reg == self.reg))
        return "\n".join(lines + [""] * bool(self.notes) + [*self.notes])

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        printer.text(str(self))


def duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"
