"""Formats that dsink recognises but does not read. Each is refused with a line that converts it."""

import re
from pathlib import Path

from dsink.errors import InputError
from dsink.readers.hints import Hints

SVMLIGHT = (
    "in svmlight format; convert it with scipy.sparse.save_npz('x.npz', sklearn.datasets.load_svmlight_file(path)[0])"
)
GEO = (
    "a GEO record; convert it with pandas.read_csv(path, sep='\\t', comment='!', index_col=0).T.to_parquet('x.parquet')"
)
LOOM = "a Loom file, whose cells are columns; convert it with anndata.io.read_loom(path).write_h5ad('x.h5ad')"
BIOM = "a BIOM table; convert it with `biom convert -i FILE -o x.tsv --to-tsv`, and give --transpose"
PEAKS = "dsink.Clouds([s['m/z array'] for s in spectra], weights=[s['intensity array'] for s in spectra])"

BY_SUFFIX = {
    **dict.fromkeys((".svm", ".svmlight", ".libsvm"), SVMLIGHT),
    **dict.fromkeys((".xls", ".ods", ".numbers"), "a workbook in another format; save it as .xlsx or as CSV UTF-8"),
    **dict.fromkeys(
        (".ply", ".off", ".obj", ".stl"), "a mesh; convert it with numpy.save('x.npy', trimesh.load(path).vertices)"
    ),
    **dict.fromkeys(
        (".fcs", ".lmd"), "one sample of points; give a folder of such files with --clouds (dsink.Clouds.from_files)"
    ),
    ".swc": "a neuron; convert it with numpy.save('x.npy', numpy.loadtxt(path, usecols=(2, 3, 4)))",
    ".mgf": f"a list of spectra; read it with spectra = [*pyteomics.mgf.read(path)] and {PEAKS}",
    ".mzml": f"a list of spectra; read it with spectra = [*pyteomics.mzml.read(path)] and {PEAKS}",
    ".soft": "a GEO record; convert it with GEOparse.get_GEO(filepath=path).pivot_samples('VALUE').T.to_csv('x.csv')",
    ".loom": LOOM,
    ".biom": BIOM,
}
SVMLIGHT_LINE = re.compile(r"([^\s,;]*|[\d,]+)(\s+qid:\d+)?(\s+\d+:[-+\d.e]+)*\s*(#.*)?\s*", re.IGNORECASE)


def refuse_foreign_text(path: Path, opening: list[str], hints: Hints) -> None:
    """Refuse GEO's series, BIOM's JSON, and svmlight's lines such as `1 4:0.5 9:2`. Parts of each pass for a table."""
    first = opening[0].lstrip(' "').lower() if opening else ""
    has_entries = any(re.search(r"\s\d+:", line.partition("#")[0]) for line in opening)
    if has_entries and all(SVMLIGHT_LINE.fullmatch(line) for line in opening):
        raise InputError(f"{path} is {SVMLIGHT}")
    if first.startswith("{") and any("Biological Observation" in line for line in opening):
        raise InputError(f"{path} is {BIOM}")
    if first.startswith("!series") and hints.header is None:
        raise InputError(f"{path} is {GEO}")
