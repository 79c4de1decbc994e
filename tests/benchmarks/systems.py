"""Run a job, kill it, resume it, and run it again in the background: on this system, or on an emulated one.

python -m tests.benchmarks.systems [ROWS]             on this system, be it Linux, macOS or Windows
python -m tests.benchmarks.systems windows FOLDER     under Wine
python -m tests.benchmarks.systems arm FOLDER         under QEMU

The last two need Debian 12 on x86, `micromamba` and `uv`. They download into FOLDER once, and install nothing.
"""

import os
import platform
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
ROWS = 400
EMULATED_ROWS = 28  # These tiles take long enough for a kill to fall among them.
TILE = 4
PATIENCE_SECONDS = 7200  # An emulated CPU takes minutes to compile a solver.

# Wine 8 has no WMI and no CopyFile2, and its clock never gives two equal readings, for which Dask waits.
# Windows needs none of these patches.
WINE_PATCHES = """\
import sys, time
sys.modules["_wmi"] = None
import _winapi; del _winapi.CopyFile2
import distributed.metrics
distributed.metrics._WindowsTime.resync = lambda self: setattr(self, "delta", self.base_timer() - time.perf_counter())
"""


def trial(folder, count):
    import numpy as np
    from scipy.spatial.distance import cdist

    import dsink
    from tests import reference
    from tests.processes import DIGITS, chunks, command, records, started

    def dsink_command(*arguments):
        done = subprocess.run(command(*arguments), stdin=subprocess.PIPE, capture_output=True)
        assert done.returncode == 0, done.stderr.decode(errors="replace")
        return done.stdout.decode()

    def wait_until(condition):
        while not condition():
            assert time.monotonic() < began + PATIENCE_SECONDS
            time.sleep(0.2)

    def passed(step):
        print(f"{time.monotonic() - began:6.0f} s  {step}", flush=True)

    began = time.monotonic()
    print(sys.platform, platform.machine(), "Python", platform.python_version(), flush=True)
    images = np.load(DIGITS)["images"][:count]
    np.save(folder / "x.npy", images)
    killed = folder / "killed.zarr"
    calm = folder / "calm.zarr"

    with started("run", folder / "x.npy", "-o", killed, "--tile", TILE, stdin=subprocess.PIPE) as job:
        wait_until(lambda: records(killed) or job.poll() is not None)
        assert job.poll() is None, job.stderr.read()
    kept = records(killed)
    status = dsink.status(killed)
    assert status.state == "incomplete" and status.pairs_done < status.pairs_total, status
    passed(f"run, and killed after {len(kept)} of {status.tiles_total} tiles")

    result = dsink.resume(killed, progress=False)
    assert kept.items() < records(killed).items() and dsink.verify(killed, sample=0).ok
    passed("resumed, and no finished tile was solved again")

    matrix = result.to_numpy()
    cells = np.indices((8, 8)).reshape(2, -1).T
    cost = cdist(cells, cells)
    rows = reference.normalise(images.reshape(count, -1))
    for row, column in np.random.default_rng(0).integers(count, size=(10, 2)):
        true = reference.solve(rows[row], rows[column], cost, status.settings["reg"]).sinkhorn
        assert reference.within_promise(matrix[row, column], true, cost)
    passed("10 values are within the promise")

    dsink_command("submit", folder / "x.npy", "-o", calm, "--tile", TILE)
    assert dsink.status(calm).state == "running"
    wait_until(lambda: dsink.status(calm).state != "running")  # This reads files as they are replaced.
    assert dsink.status(calm).state == "complete" and chunks(calm) == chunks(killed)
    passed("a job in the background outlived its command, and gave the same bits")

    dsink_command("export", calm, folder / "matrix.npy")
    assert np.array_equal(np.load(folder / "matrix.npy"), matrix)
    passed("exported")


def prepare(folder, debian, conda, wheels):
    """Unpack Debian's packages in `root`, conda-forge's Python in `python`, and dsink's dependencies in `site`."""
    if (folder / "ready").exists():
        return
    (folder / "debs/partial").mkdir(parents=True, exist_ok=True)
    download = ["apt-get", "install", "-yqq", "--download-only", "--reinstall", "--no-install-recommends"]
    subprocess.run(
        [*download, f"-oDir::Cache::archives={folder / 'debs'}", "-oDebug::NoLocking=1", *debian], check=True
    )
    for package in folder.glob("debs/*.deb"):
        subprocess.run(["dpkg", "-x", package, folder / "root"], check=True)
    create = ["micromamba", "create", "-yq", "--no-pyc", "-c", "conda-forge", "-p", folder / "python", "python=3.12"]
    overrides = {"CONDA_OVERRIDE_WIN": "10", "CONDA_OVERRIDE_GLIBC": "2.36"}
    subprocess.run([*create, *conda], env=os.environ | overrides, check=True)
    install = ["uv", "pip", "install", "-q", "--python", sys.executable, "--only-binary", ":all:"]
    target = ["--python-version", "3.12", "--python-platform", wheels, "--target", folder / "site"]
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    subprocess.run([*install, *target, *dependencies, "pytest"], check=True)
    (folder / "ready").touch()


def windows_python(folder):
    """The command that starts Windows's Python, and its environment."""
    prepare(folder, ["wine64", "libwine", "libz-mingw-w64"], ["--platform", "win-64"], "x86_64-pc-windows-msvc")
    (folder / "site/sitecustomize.py").write_text(WINE_PATCHES)
    root = folder / "root/usr"
    (root / "lib/wine/wineserver").unlink(missing_ok=True)  # This script looks only in /usr.
    zlib = (root / "x86_64-w64-mingw32/lib/zlib1.dll").read_bytes()
    builtin = zlib[:64] + b"Wine builtin DLL".ljust(32, b"\0") + zlib[96:]  # Installing libwine would make this.
    (root / "lib/x86_64-linux-gnu/wine/x86_64-windows/zlib1.dll").write_bytes(builtin)
    environment = {
        "WINEPREFIX": f"{folder}/prefix",
        "WINESERVER": f"{root}/lib/wine/wineserver64",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase=n,b",
        "WINEPATH": f"Z:{folder}/python/Library/bin",
        "LD_LIBRARY_PATH": f"{root}/lib/x86_64-linux-gnu",
        "PYTHONPATH": f"Z:{folder}/site;Z:{ROOT}",
        "NUMBA_CACHE_DIR": f"Z:{folder}/cache",
    }
    return [root / "lib/wine/wine64", folder / "python/python.exe"], environment


def arm_python(folder):
    """The command that starts ARM's Python, and its environment."""
    conda = ["libstdcxx", "--platform", "linux-aarch64"]
    prepare(folder, ["qemu-user-static", "libc6-arm64-cross"], conda, "aarch64-manylinux_2_28")
    root = folder / "root/usr"
    qemu = shlex.join([f"{root}/bin/qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", f"{root}/aarch64-linux-gnu"])
    # Python takes this script for its own executable, so the processes that it starts are emulated too.
    script = folder / "python/bin/emulated"
    script.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" "$(dirname "$0")/python3.12" "$@"\n')
    script.chmod(0o755)
    environment = {
        "LD_LIBRARY_PATH": f"{folder}/python/lib",
        "PYTHONPATH": f"{folder}/site:{ROOT}",
        "NUMBA_CACHE_DIR": f"{folder}/cache",
    }
    return [script], environment


def emulate(system, folder, *arguments):
    """Run the trial on another system's Python, or run that Python with `arguments`."""
    python, environment = {"windows": windows_python, "arm": arm_python}[system](Path(folder).absolute())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}  # Wine needs pipes.
    command = [*python, *(arguments or ["-m", __spec__.name, str(EMULATED_ROWS)])]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **pipes) as process:
        for line in process.stdout:
            print(line.decode(errors="replace").rstrip(), flush=True)
    return process.returncode


if __name__ == "__main__":
    if sys.argv[2:]:
        sys.exit(emulate(*sys.argv[1:]))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        trial(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else ROWS)
