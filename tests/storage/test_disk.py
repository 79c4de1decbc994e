"""The order in which things reach the disk, and disks that refuse them."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import zarr

import dsink
from dsink.kinds import open_store
from dsink.outcomes import PairValues
from dsink.storage.files import files_at
from dsink.storage.records import Solved, Work
from dsink.tiling import tiles_in
from tests.processes import chunks, command, records


def test_nothing_is_recorded_as_finished_before_it_is_on_the_disk(digits, client, store, monkeypatch):
    """A power cut keeps a file only if its contents, and its name in every folder above it, were synced."""
    synced, entries, checked = set(), set(), []
    fsync, replace = os.fsync, os.replace

    def watched_fsync(descriptor):
        inode = os.fstat(descriptor).st_ino
        is_folder = Path(f"/dev/fd/{descriptor}").is_dir()
        present = {(inode, entry.name, entry.inode()) for entry in os.scandir(descriptor)} if is_folder else set()
        fsync(descriptor)
        synced.add(inode)
        entries.update(present)

    def survives(path):
        steps = [path, *path.parents[: len(path.relative_to(store).parts) - 1]]
        named = all((step.parent.stat().st_ino, step.name, step.stat().st_ino) in entries for step in steps)
        return named and path.stat().st_ino in synced

    def watched_replace(source, target):
        target, needed = Path(target), []
        if target.parent.name == "tiles":
            row, column = target.name.split(".")
            needed = [store / "distances/c" / row / column, store / "distances/c" / column / row]
        elif target == store / "zarr.json" and b"job_id" in Path(source).read_bytes():
            needed = [path for path in store.glob("inputs/**/*") if path.is_file()]
        if needed:
            checked.append(os.stat(source).st_ino in synced and all(map(survives, needed)))
        replace(source, target)

    monkeypatch.setattr(os, "fsync", watched_fsync)
    monkeypatch.setattr(os, "replace", watched_replace)
    dsink.pairwise(digits[:12], tile=4, out=store, cluster=client)
    assert checked == [True] * 7


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_group_of_large_tiles_is_mirrored_with_few_syncs(client, store, monkeypatch, dtype):
    dsink.pairwise(
        np.ones((450, 2)), cost=1 - np.eye(2), value="independence", dtype=dtype, tile=157, out=store, cluster=client
    )
    tiles = open_store(files_at(store)).tiles
    values = np.random.default_rng(0).random((450, 450)).astype(dtype)
    group = []
    for tile in tiles_in(tiles.tiling.tiles_to_solve()):
        tiles.discard(tile)
        block = values[tiles.tiling.extent(tile)].copy()
        contents = PairValues.unflagged(block)
        group.append(Solved(tile, contents, Work("cpu", "a test", 0.0, {})))
    syncs = []
    monkeypatch.setattr(os, "fsync", syncs.append)
    tiles.write(group)
    assert len(syncs) == (9 + 6) + (6 + 3)  # The chunks and their folders, and then the records and theirs.
    expected = np.triu(values) + np.triu(values, 1).T
    np.testing.assert_array_equal(dsink.open(store), expected)
    np.testing.assert_array_equal(zarr.open_array(store / "distances")[...], expected)


def on_a_small_disk(folder, script):
    """Run a shell script that sees a file system of 4 MB at `folder`/disk."""
    (folder / "disk").mkdir()
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    prefix = "mount -t tmpfs -o size=4m tmpfs disk"
    if not shutil.which("unshare") or subprocess.run([*mount, prefix], cwd=folder, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs in a user namespace")
    script = f'{prefix}\ndsink() {{ {shlex.join(command())} "$@"; }}\n{script}'
    return subprocess.run([*mount, script], cwd=folder, capture_output=True, text=True, timeout=400)


def test_a_disk_that_fills_loses_no_finished_tile(digits, client, tmp_path, store):
    np.save(tmp_path / "x.npy", digits[:600])
    done = on_a_small_disk(
        tmp_path,
        """
        dsink run x.npy -o disk/s.zarr --tile 50 & job=$!
        until [ -e disk/s.zarr/work/tiles/0.2 ] || ! kill -0 $job; do sleep 0.01; done
        while kill -0 $job 2>/dev/null; do cat /dev/zero >> disk/filler 2>/dev/null; sleep 0.05; done
        wait $job; echo $?
        cp -r disk/s.zarr out.zarr
        """,
    )
    assert done.stdout == "1\n" and "No space left" in done.stderr and "Traceback" not in done.stderr
    kept = records(store)
    assert kept and dsink.verify(store, sample=5).ok
    dsink.resume(store, cluster=client)
    dsink.pairwise(digits[:600], tile=50, out=tmp_path / "calm.zarr", cluster=client)
    assert kept.items() < records(store).items() and chunks(store) == chunks(tmp_path / "calm.zarr")


def test_a_read_only_folder_can_be_read_and_refuses_work(digits, client, tmp_path, store):
    np.save(tmp_path / "x.npy", digits[:8])
    dsink.pairwise(digits[:8], tile=4, out=store, cluster=client)
    (store / "work/tiles/0.1").unlink()
    done = on_a_small_disk(
        tmp_path,
        """
        cp -r out.zarr disk/ && mount -o remount,ro disk
        dsink run x.npy -o disk/new.zarr; echo $?
        dsink resume disk/out.zarr; echo $?
        dsink status disk/out.zarr
        """,
    )
    assert done.stdout.startswith("2\n1\nincomplete: 2 of 3 tiles")
    assert done.stderr.count("Read-only file system") == 2 and "Traceback" not in done.stderr


def test_a_matrix_too_large_for_the_disk_is_refused_with_the_sizes(store):
    with pytest.raises(dsink.InputError, match=r"5,000,000 x 5,000,000 matrix needs 200\.0 TB .* is free"):
        dsink.pairwise(np.ones((5_000_000, 2), np.uint8), cost=1 - np.eye(2), dtype="float64", out=store)
    assert not store.exists()


def test_a_euclidean_grid_that_is_too_large_points_to_one_that_is_not(client):
    images = np.random.default_rng(0).random((2, 700, 700))
    with pytest.raises(dsink.InputError, match="sqeuclidean"):
        dsink.pairwise(images)
    assert np.isfinite(
        dsink.pairwise(images[:, :200, :200], cost=dsink.Grid((200, 200), "sqeuclidean"), cluster=client)
    ).all()


def test_a_pair_too_large_for_memory_is_refused_with_the_sizes(store):
    with pytest.raises(dsink.InputError, match=r"1,000,000 filled bins needs .* TB of memory, and "):
        dsink.pairwise(np.ones((2, 10**6)), cost=dsink.Points(np.arange(10**6)), out=store)
    assert not store.exists()
