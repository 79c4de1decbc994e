"""Formats that dsink recognises but does not read. Each is refused with the way to convert it."""

import re
from pathlib import Path
from typing import Any

from dsink.errors import InputError, warn

SVMLIGHT = (
    "in svmlight format; convert it with X, _ = sklearn.datasets.load_svmlight_file(path) and "
    "scipy.sparse.save_npz('x.npz', X)"
)
GEO = (
    "a GEO record, with its metadata; save the lines between those that end in table_begin and table_end as a .tsv, "
    "and give --transpose, because its samples are columns"
)
LOOM = "a Loom file, whose cells are columns; convert it with anndata.io.read_loom(path).write_h5ad('x.h5ad')"
BIOM = "a BIOM table; convert it with `biom convert -i FILE -o x.tsv --to-tsv`, and give --transpose"
FCS = "one sample of points; give a folder of such files with --clouds, or use dsink.Clouds.from_files"

BY_SUFFIX = {
    **dict.fromkeys((".svm", ".svmlight", ".libsvm"), SVMLIGHT),
    **dict.fromkeys((".xls", ".ods", ".numbers"), "a workbook in another format; save it as .xlsx or as CSV UTF-8"),
    ".fcs": FCS,
    ".soft": GEO,
    ".loom": LOOM,
    ".biom": BIOM,
}
SVMLIGHT_LINE = re.compile(r"([^\s,;]*|[\d,]+)(\s+qid:\d+)?(\s+\d+:[-+\d.e]+)*\s*(#.*)?\s*", re.IGNORECASE)
GEO_LINE = re.compile(r'"?[!^](series|sample|platform|dataset|database)', re.IGNORECASE)


def refuse_by_suffix(path: Path, suffix: str) -> None:
    if suffix in BY_SUFFIX:
        raise InputError(f"{path} is {BY_SUFFIX[suffix]}")


def refuse_foreign_text(path: Path, opening: list[str]) -> None:
    """Refuse BIOM's JSON, and svmlight's lines such as `1 4:0.5 9:2`. Parts of both would pass for a table."""
    has_entries = any(re.search(r"\s\d+:", line.partition("#")[0]) for line in opening)
    if has_entries and all(SVMLIGHT_LINE.fullmatch(line) for line in opening):
        raise InputError(f"{path} is {SVMLIGHT}")
    if opening and opening[0].lstrip().startswith("{") and any("Biological Observation" in line for line in opening):
        raise InputError(f"{path} is {BIOM}")


def refuse_geo(path: Path, opening: list[str]) -> None:
    """Say that a file is a GEO record, after it could not be read as a table."""
    if opening and GEO_LINE.match(opening[0]):
        raise InputError(f"{path} is {GEO}") from None


def refuse_foreign_hdf5(path: Path, root: Any, arrays: list[str]) -> None:
    """Refuse a Loom or BIOM file under another suffix. `arrays` are its arrays of numbers."""
    if "observation/matrix" in root and "sample/matrix" in root:
        raise InputError(f"{path} is {BIOM}")
    if all(member in root for member in ("matrix", "row_attrs", "col_attrs")):
        if len(arrays) > 1:
            raise InputError(f"{path} is {LOOM}")
        warn(f"{path} is read without its names, as it is {LOOM}")
