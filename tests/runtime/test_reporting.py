"""A job explains itself: in its records, its status and the `dsink` logger."""

import json
import logging
import os
import shutil
import socket
import zlib
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

import dsink
from dsink.api.progress import describe_fallbacks
from dsink.cli import main
from dsink.outcomes import SolverStats
from dsink.solvers import dispatch
from dsink.solvers.dispatch import Dispatcher
from dsink.storage.tiles import Tiles
from tests.processes import assert_totals_match_records, read_records

pytestmark = [pytest.mark.usefixtures("active_client"), pytest.mark.filterwarnings("ignore::dsink.DsinkWarning")]
COST = np.abs(np.subtract.outer(np.arange(6.0), np.arange(6.0)))
ROWS = np.random.default_rng(0).random((11, 6))
STORES = Path(__file__).parents[1] / "stores"


def run(store, rows=ROWS[:6], **options):
    return dsink.pairwise(rows, cost=COST, tile=4, out=store, **options)


def printed_status(capsys, store, *flags):
    capsys.readouterr()
    assert main(["status", str(store), *flags]) == 0
    return capsys.readouterr().out


def read_summary(store):
    return json.loads(zlib.decompress((store / "work/summary").read_bytes()))


@pytest.fixture
def numbered_errors(monkeypatch):
    """Gives each pair that does not converge an error that identifies it. Returns the function from pair to error."""
    solve = Dispatcher.solve

    def numbered(self, batch, *others):
        solved = solve(self, batch, *others)
        errors = batch.sources.toarray()[batch.source, 0] + 10 * batch.targets.toarray()[batch.target, 0]
        return solved._replace(marginal_errors=np.where(np.isnan(solved.marginal_errors), np.nan, errors))

    monkeypatch.setattr(Dispatcher, "solve", numbered)
    first_bin = ROWS[:, 0] / ROWS.sum(axis=1)
    return lambda pairs: first_bin[pairs["row"]] + 10 * first_bin[pairs["column"]]


@pytest.mark.parametrize("value", ["sinkhorn", "divergence"])
def test_records_name_the_worker_and_count_each_pair_once(store, client, value, capsys):
    run(store, ROWS, value=value, reg=0.5)
    for record in read_records(store).values():
        host, address = record["worker"].split()
        assert host == socket.gethostname() and address in client.nthreads()
        assert record["seconds"] > 0
        assert sum(work.get("iterations", 0) for work in record["solvers"].values()) > 0
        assert record.keys() >= {"job_id", "extent", "checksums", "findings", "device"}
    assert_totals_match_records(store)

    status = json.loads(printed_status(capsys, store, "--json"))
    assert status == json.loads(json.dumps(asdict(dsink.status(store))))
    assert status["settings"].items() >= {"value": value, "reg": 0.5, "tile": 4, "max_iter": 10_000}.items()
    assert status["elapsed_seconds"] > 0 and status["log"] is None
    assert "\nelapsed: 0:0" in printed_status(capsys, store)


def test_the_time_of_self_terms_is_counted_and_their_pairs_are_not(store, monkeypatch):
    run_chain = dispatch.run_chain

    def mark_self_terms(attempts, batch, stop, *others):
        solution, work = run_chain(attempts, batch, stop, *others)
        is_self_terms = stop.relative == 0
        return solution, {"self": SolverStats(pairs=4, iterations=40, seconds=100.0)} if is_self_terms else work

    monkeypatch.setattr(dispatch, "run_chain", mark_self_terms)
    status = run(store, ROWS[:4], value="divergence").status()
    assert status.solvers["self"] == {"pairs": 0, "iterations": 0, "fallbacks": 0, "seconds": 100.0}


def test_totals_and_time_carry_over_a_retry_an_extension_and_a_repair(store):
    first = run(store, max_iter=1).status()
    assert first.pairs_failed
    assert_totals_match_records(store)
    stale_summary = (store / "work/summary").read_bytes()

    retried = dsink.resume(store, max_iter=1000).status()
    assert not retried.pairs_failed and retried.marginal_error_range is None
    assert not [*store.glob("work/marginal_errors/*")]
    assert_totals_match_records(store, first.pairs_failed)
    (store / "work/summary").write_bytes(stale_summary)  # As if the retry was killed before it could save.
    assert_totals_match_records(store, first.pairs_failed)

    extended = dsink.extend(store, ROWS[6:]).status()
    assert_totals_match_records(store, first.pairs_failed)
    assert extended.elapsed_seconds > first.elapsed_seconds

    (store / "distances/c/2/2").unlink()
    assert not dsink.verify(store, sample=0).ok
    assert dsink.status(store).elapsed_seconds == extended.elapsed_seconds
    assert_totals_match_records(store, first.pairs_failed)
    (store / "work/tiles/1.2").unlink()
    assert_totals_match_records(store, first.pairs_failed)
    assert dsink.resume(store).status().elapsed_seconds > extended.elapsed_seconds
    assert_totals_match_records(store, first.pairs_failed)
    (store / "work/summary").unlink()
    assert_totals_match_records(store, first.pairs_failed)


def test_the_summary_has_nothing_for_an_ordinary_tile_but_its_bit(store):
    dsink.pairwise(ROWS, cost=COST, tile=1, out=store)
    summary = read_summary(store)
    assert summary["findings"] == summary["retryable"] == []
    assert sum(work["pairs"] for work in summary["solvers"].values()) == 66


def test_tiles_from_the_first_release_count_as_done_but_not_as_work(store):
    shutil.copytree(STORES / "format-1-half.zarr", store)
    before = dsink.status(store)
    assert (before.solvers, before.elapsed_seconds) == ({}, None)
    after = dsink.resume(store).status()
    assert sum(work["pairs"] for work in after.solvers.values()) == after.pairs_total - before.pairs_done


def test_each_flagged_pair_keeps_its_own_marginal_error(store, numbered_errors):
    first = run(store, max_iter=1)
    extended = dsink.extend(store, ROWS[6:])
    for result in (first, extended):  # The first still sees only the old rows, in tiles that have grown.
        listed = result.marginal_errors()
        assert len(listed) > len(result)
        assert listed[["row", "column", "reason"]].tolist() == result.failed_pairs().tolist()
        np.testing.assert_allclose(listed["marginal_error"], numbered_errors(listed))
    assert extended.status().marginal_error_range == (listed["marginal_error"].min(), listed["marginal_error"].max())
    assert len([*store.glob("work/marginal_errors/*")]) == len(read_records(store))


def stop_at_the_first_record(monkeypatch):
    replace = os.replace

    def replace_unless_a_record(partial, path):
        if "work/tiles" in str(path):
            raise dsink.DamagedStoreError("stopped")
        replace(partial, path)

    monkeypatch.setattr(os, "replace", replace_unless_a_record)


def test_a_retry_that_stops_before_a_record_leaves_no_old_record_beside_new_chunks(store, monkeypatch):
    run(store, max_iter=1)
    with monkeypatch.context() as patch, pytest.raises(dsink.DamagedStoreError, match="stopped"):
        stop_at_the_first_record(patch)
        dsink.resume(store, max_iter=1000, workers=1)
    assert 0 < len(read_records(store)) < dsink.status(store).tiles_total
    assert all("record is missing" in fault for fault in dsink.verify(store, sample=0).damaged.values())
    assert np.isfinite(dsink.resume(store)).all()


def test_a_retry_that_fails_is_not_reported_as_complete(store, monkeypatch):
    values = run(store, max_iter=1).to_numpy()

    def fail(*_):
        raise dsink.DamagedStoreError("no retry today")

    with monkeypatch.context() as patch, pytest.raises(dsink.DamagedStoreError):
        patch.setattr(Tiles, "write", fail)
        dsink.resume(store, max_iter=1000, workers=1)
    with pytest.raises(dsink.JobError, match=r"is failed.*no retry today"):
        dsink.Job(store).result()
    np.testing.assert_array_equal(dsink.open(store), values)
    assert dsink.resume(store).status().state == "complete"


def test_an_extension_that_stops_before_a_record_leaves_the_old_errors_intact(store, numbered_errors, monkeypatch):
    expected = run(store, max_iter=1).marginal_errors()
    before = dsink.open(store)

    stop_at_the_first_record(monkeypatch)
    with pytest.raises(dsink.DamagedStoreError, match="stopped"):
        dsink.extend(store, ROWS[6:8])
    assert dsink.verify(store, sample=0).ok
    np.testing.assert_array_equal(before.marginal_errors(), expected)


@pytest.mark.parametrize("kind", ["matrix", "neighbors"])
def test_marginal_errors_are_checked_like_any_chunk(store, kind):
    if kind == "matrix":
        result = run(store, max_iter=1)
    else:
        result = dsink.neighbors(ROWS, k=2, cost=COST, value="sinkhorn", tile=4, max_iter=1, out=store)
    errors = result.marginal_errors()["marginal_error"]
    assert len(errors) == result.status().pairs_failed > 0 and (errors > 0).all()
    file = min(store.glob("work/marginal_errors/*"))
    file.write_bytes(file.read_bytes()[16:])
    with pytest.raises(dsink.DamagedStoreError):
        result.marginal_errors()
    assert [*dsink.verify(store, sample=0).damaged] == [(0, 0)]
    np.testing.assert_array_equal(dsink.resume(store).marginal_errors()["marginal_error"], errors)


def test_status_gives_the_errors_and_its_list_of_flagged_pairs_keeps_three_columns(store, capsys):
    listed = run(store, max_iter=1).marginal_errors()
    errors = listed["marginal_error"]
    assert f"did not converge: {errors.min():.2g} to {errors.max():.2g}\n" in printed_status(capsys, store)
    for flag, columns in (("--flagged", 3), ("--marginal-errors", 4)):
        lines = [line.split("\t") for line in printed_status(capsys, store, flag).splitlines() if "\t" in line]
        assert lines == [[*map(str, pair[:columns])] for pair in listed.tolist()]
    status = json.loads(printed_status(capsys, store, "--json", "--flagged", "--marginal-errors"))
    assert status["flagged"] == [[*pair[:3]] for pair in listed.tolist()]
    assert status["marginal_errors"] == [[*pair] for pair in listed.tolist()]


def test_an_infeasible_pair_has_no_marginal_error(store, capsys):
    dsink.pairwise(np.eye(6)[[0, 5]], cost=np.where(COST > 2, np.inf, COST), out=store)
    status = json.loads(printed_status(capsys, store, "--json", "--marginal-errors"))
    assert status["marginal_errors"] == [[0, 1, "infeasible", None]] and status["marginal_error_range"] is None


def test_status_says_when_many_pairs_fell_back(store, monkeypatch, capsys):
    assert "fell back" not in printed_status(capsys, run(store).path)
    solve = Dispatcher.solve
    work = {
        "cpu.slab/float32": SolverStats(pairs=6, seconds=1.0),
        "newton.balanced/float64": SolverStats(pairs=4, fallbacks=4, seconds=3.0),
    }
    monkeypatch.setattr(Dispatcher, "solve", lambda *given: solve(*given)._replace(solvers=work))
    status = run(store, ROWS[:4], lam=50, tol=1e-6, overwrite=True).status()
    assert (
        "4 pairs (40.0%) fell back to the slower solver newton.balanced/float64, which took 75% of the solving time; "
        "a smaller lam or a larger tol would"
    ) in printed_status(capsys, store)

    for fast_seconds, mentioned in ((1000.0, False), (1.0, True)):  # A few pairs matter only if they took long.
        fast = {"pairs": 10**6, "iterations": 0, "fallbacks": 0, "seconds": fast_seconds}
        few = replace(status, solvers=status.solvers | {"cpu.slab/float32": fast})
        assert bool(describe_fallbacks(few)) == mentioned


def test_the_logger_has_the_milestones_and_each_tile(store, caplog):
    with caplog.at_level(logging.DEBUG, "dsink"):
        run(store, max_iter=1)
        dsink.resume(store, max_iter=1000)
    said = [record for record in caplog.records if record.name.startswith("dsink.runtime")]
    milestones = "\n".join(record.getMessage() for record in said if record.levelno == logging.INFO)
    for milestone, count in (("starts on", 2), ("joined", 4), ("retrying", 1), ("the job is complete", 2)):
        assert milestones.count(milestone) == count
    tiles = [record for record in said if record.getMessage().startswith("tile (")]
    assert len(tiles) == 6 and {record.levelno for record in tiles} == {logging.DEBUG}


def test_a_job_is_silent_by_default(store, capfd, caplog):
    handlers = [*logging.getLogger().handlers]
    run(store, workers=1, progress=False)
    assert capfd.readouterr() == ("", "")
    assert logging.getLogger().handlers == handlers
    assert not [record for record in caplog.records if record.name.startswith("dsink")]
