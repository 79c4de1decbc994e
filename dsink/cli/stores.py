"""The commands that look at a store."""

import json as json_format
import math
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import dsink
from dsink.cli.exits import DONE, FAILED, FLAGGED, INTERRUPTED
from dsink.errors import printable

if TYPE_CHECKING:
    from dsink.storage.progress import Status


def status(
    store: str, /, *, json: bool = False, flagged: bool = False, marginal_errors: bool = False, watch: bool = False
) -> int:
    """Show how far a job is, and what slowed it.

    Parameters
    ----------
    json
        Print one JSON object, which also has the job's settings and the work of each solver.
    flagged
        Also list each flagged pair's row, column and reason.
    marginal_errors
        As --flagged, with a fourth column: how far each pair was from converging.
    watch
        Follow the job until it stops, and exit as `run` would have.
    """
    try:
        found = dsink.Job(store).wait(progress=True) if watch else dsink.status(store)
    except KeyboardInterrupt:
        return INTERRUPTED  # Only the watching has stopped.

    lists: dict[str, list[tuple[Any, ...]]] = {}
    if flagged:
        lists["flagged"] = dsink.open(store).failed_pairs().tolist() if found.pairs_failed else []
    if marginal_errors:
        pairs = dsink.open(store).marginal_errors().tolist() if found.pairs_failed else []
        lists["marginal_errors"] = _without_nan(pairs) if json else pairs
    if json:
        print(json_format.dumps(asdict(found) | lists))
    else:
        print(*map(printable, _status_lines(found)), sep="\n")
        for pair in lists.get("marginal_errors") or lists.get("flagged", []):
            print(*pair, sep="\t")

    if not watch:
        return DONE
    if found.state != "complete":
        return FAILED
    return FLAGGED if found.pairs_failed else DONE


def _without_nan(pairs: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """The pairs with None for each marginal error that JSON cannot hold."""
    return [(*pair, error if math.isfinite(error) else None) for *pair, error in pairs]


def _status_lines(found: "Status") -> list[str]:
    from dsink.api.progress import describe, describe_fallbacks

    lines = [f"{found.state}: {found.tiles_done:,} of {found.tiles_total:,} tiles, {describe(found)}"]
    lines += [f"{reason}: {count:,} pairs" for reason, count in found.failures.items()]
    if found.pairs_negative:
        lines.append(f"negative: {found.pairs_negative:,} pairs")
    if found.error:
        lines.append(f"last error: {found.error}")
    if found.marginal_error_range:
        least, most = found.marginal_error_range
        lines.append(f"marginal errors of the pairs that did not converge: {least:.2g} to {most:.2g}")
    if found.elapsed_seconds is not None:
        lines.append(f"elapsed: {timedelta(seconds=math.ceil(found.elapsed_seconds))}")
    lines += describe_fallbacks(found)
    if found.log:
        lines.append(f"log: {found.log}")
    return lines


def cancel(store: str, /) -> int:
    """Stop a job, from any machine that sees its store. `dsink resume` continues it."""
    found = dsink.cancel(store)
    print(f"{found.state}: {found.tiles_done:,} of {found.tiles_total:,} tiles are finished and kept")
    return DONE


def verify(store: str, /, *, sample: int = 100) -> int:
    """Check every chunk and record, and mark damaged tiles for `dsink resume` to repair.

    Parameters
    ----------
    sample
        How many random pairs to solve again in float64.
    """
    found = dsink.verify(store, sample=sample)
    print(
        f"checked the inputs and {found.tiles_checked:,} tiles; solved {found.pairs_checked:,} pairs again, "
        f"whose largest error is {found.largest_error:.1%} of what is promised"
    )
    if found.tiles_unfinished:
        print(f"{found.tiles_unfinished:,} tiles are not solved yet")
    for tile, fault in found.damaged.items():
        print(f"tile {tile}: {fault}")
    for path in found.damaged_metadata:
        print(f"{path} is missing or wrong")
    if found.ok:
        print("no damage")
        return DONE
    what = f"{len(found.damaged):,} tiles are damaged; repair them" if found.damaged else "repair the store"
    print(f"{what} with `dsink resume {store}`")
    return FAILED
