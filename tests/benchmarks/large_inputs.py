"""The peak memory of `dsink run` on large files, each compared with one row so that solving takes little time.

python -m tests.benchmarks.large_inputs [NAME ...]

Each file is made in the system's temporary folder, and deleted afterwards. The largest job needs 12 GB there.
"""

import argparse
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import psutil
from scipy import sparse

from tests.benchmarks.sizes import resident_peak
from tests.processes import command

GENES = 20_000
GENES_PER_CELL = 1000  # With 8 bytes an entry, 100,000 cells take 800 MB.


def names(prefix, count):
    return [f"{prefix}{at:07}" for at in range(count)]


def write_compressed(group, rows, width, per_row):
    """The three arrays of a random CSR matrix, written a part at a time."""
    draw = np.random.default_rng(0)
    values = group.create_dataset("data", (rows * per_row,), np.float32, chunks=(2**16,))
    indices = group.create_dataset("indices", (rows * per_row,), np.int32, chunks=(2**16,))
    group["indptr"] = np.arange(rows + 1) * per_row
    spacing = width // per_row
    for start in range(0, rows, 1000):
        shape = (min(1000, rows - start), per_row)
        part = slice(start * per_row, (start + shape[0]) * per_row)
        values[part] = draw.integers(1, 9, shape).ravel()
        indices[part] = (np.arange(per_row) * spacing + draw.integers(0, spacing, shape)).ravel()


def h5ad(folder, cells, layout="csr"):
    obs, var = (pd.DataFrame(index=pd.Index(names(*axis), dtype=object)) for axis in (("cell", cells), ("g", GENES)))
    anndata.AnnData(sparse.csr_matrix((cells, GENES), dtype=np.float32), obs, var).write_h5ad(folder / "x.h5ad")
    with h5py.File(folder / "x.h5ad", "r+") as file:
        file["X"].clear()
        file["X"].attrs["encoding-type"] = f"{layout}_matrix"
        if layout == "csr":
            write_compressed(file["X"], cells, GENES, GENES_PER_CELL)
        else:
            write_compressed(file["X"], GENES, cells, cells * GENES_PER_CELL // GENES)
    return "x.h5ad", names("g", GENES)


def cell_ranger(folder, cells):
    with h5py.File(folder / "x.h5", "w") as file:
        write_compressed(file.create_group("matrix"), cells, GENES, GENES_PER_CELL)
        file["matrix/shape"] = [GENES, cells]
        file["matrix/barcodes"] = np.array(names("cell", cells), "S")
        file["matrix/features/id"] = np.array(names("g", GENES), "S")
        file["matrix/features/feature_type"] = np.array(["Gene Expression"] * GENES, "S")
    return "x.h5", names("g", GENES)


def parquet(folder, rows, bins=1000):
    values = np.random.default_rng(0).random((rows, bins))
    pd.DataFrame(values, names("cell", rows), names("g", bins)).to_parquet(folder / "x.parquet", use_dictionary=False)
    return "x.parquet", names("g", bins)


def vectors(folder, rows, bins=1000):
    values = np.random.default_rng(0).random((rows, bins))
    pd.DataFrame({"counts": list(values)}, names("cell", rows)).to_parquet(folder / "x.parquet", use_dictionary=False)
    return "x.parquet", range(bins)


def text(folder, rows, columns=1000, transpose=False):
    block = np.random.default_rng(0).random((1000, columns))
    lines = [",".join(f"{value:.5f}" for value in row) for row in block]
    with open(folder / "x.csv", "w") as file:
        print("", *names("c", columns), sep=",", file=file)
        for at, name in enumerate(names("r", rows)):
            print(name, lines[at % len(lines)], sep=",", file=file)
    return ("x.csv --transpose", names("r", rows)) if transpose else ("x.csv", names("c", columns))


FILES = {
    "h5ad": lambda folder: h5ad(folder, 100_000),
    "h5ad-4GB": lambda folder: h5ad(folder, 500_000),
    "h5ad-csc": lambda folder: h5ad(folder, 100_000, "csc"),
    "10x": lambda folder: cell_ranger(folder, 100_000),
    "parquet": lambda folder: parquet(folder, 100_000),
    "parquet-vectors": lambda folder: vectors(folder, 100_000),
    "text": lambda folder: text(folder, 100_000),
    "text-transposed": lambda folder: text(folder, 2000, 50_000, transpose=True),
}


def measure(name, folder):
    source, bin_names = FILES[name](folder)
    bins = len(bin_names)
    size = (folder / source.split()[0]).stat().st_size
    one_row = pd.DataFrame(np.eye(1, bins), ["query"], bin_names)
    (one_row.T if "--transpose" in source else one_row).to_csv(folder / "y.csv")
    job = f"run {source} --against y.csv --grid {bins} --value independence -o out.zarr --workers 1 --no-progress"
    peaks = {}
    began = time.perf_counter()
    with subprocess.Popen(command(*job.split()), cwd=folder, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for pid in [process.pid, *(child.pid for child in psutil.Process(process.pid).children(True))]:
                    peaks[pid] = max(peaks.get(pid, 0), resident_peak(pid) * 1024 / 1e6)
            time.sleep(0.05)
    own = peaks.pop(process.pid)
    return (
        f"{name}: a file of {size / 1e6:,.0f} MB, {time.perf_counter() - began:.0f} s, exit {process.returncode}; "
        f"peak {own:,.0f} MB, and {max(peaks.values(), default=0):,.0f} MB in its largest child process"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(FILES)}")
    for name in parser.parse_args().names or FILES:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(name, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
