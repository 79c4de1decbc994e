"""Writing a result as AnnData: a new .h5ad file, or a copy of the user's with the result added."""

import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dsink.errors import InputError, escaped
from dsink.extras import optional
from dsink.labels import as_text, listed, natural_order
from dsink.readers.annotated import index_of
from dsink.readers.files import parsing
from dsink.samples.annotations import Annotation

RESERVED_HEADINGS = ("", ".", "_index", "n_points")


class Samples(Protocol):
    """What is known of the rows of the collections `x` and `y`. A store's `Inputs` are of this kind."""

    def ids(self, side: str) -> np.ndarray: ...

    def annotations(self, side: str) -> list[Annotation] | None: ...

    def sizes(self, side: str) -> np.ndarray: ...


class _DeferringFile(io.FileIO):
    """A file whose first failed write is raised only on request, or when its block ends.

    HDF5 cannot close a file once a write to it has failed. It prints tracebacks, and may crash as the process exits.
    It also reads back what it wrote, and may crash if that is missing. So the writes from then on are kept in memory.
    """

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []  # Each with its position in the file.

    def write(self, data: Any) -> int:
        position = self.tell()
        whole = memoryview(data).cast("B")
        left = whole
        with self._deferring():
            while left and not self._error:
                left = left[super().write(left) :]
        if self._error:
            self._unwritten.append((position, bytes(whole)))
        return len(whole)

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        target = memoryview(buffer).cast("B")
        count = super().readinto(target) or 0
        target[count:] = bytes(len(target) - count)
        for position, data in self._unwritten:
            first = max(start, position)
            last = min(start + len(target), position + len(data))
            if first < last:
                target[first - start : last - start] = data[first - position : last - position]
        return len(target)

    def truncate(self, size: int | None = None) -> int:
        with self._deferring():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _deferring(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._error = self._error or error

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def __exit__(self, *_: object) -> None:
        self.close()
        self.raise_if_failed()


@contextmanager
def h5ad_file(
    path: Path, inputs: Samples, has_columns: bool, base: str | os.PathLike[str] | None
) -> Iterator[tuple[Any, Callable[[], None]]]:
    """An open .h5ad file with an observation for each row of a job, and if it `has_columns` a variable for each column.

    With `base` it begins as a copy of that file. It comes with a function that raises if a write has failed. Call that
    between large writes, or they fill the memory once the disk is full.
    """
    h5py = optional("h5py", "formats")
    if base is not None:
        _require_cells(Path(base).expanduser(), _texts(inputs.ids("x")))
        shutil.copyfile(Path(base).expanduser(), path)
    mode = "w" if base is None else "r+"
    with _DeferringFile(path, "w+" if base is None else mode) as raw, h5py.File(raw, mode) as file:
        if base is None:
            file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
            obs = sample_table(inputs, "x")
            put(file, "obs", obs)
            put(file, "var", sample_table(inputs, "y") if has_columns else obs.iloc[:0, :0])
        for group in ("obsp", "uns"):
            if group not in file:
                put(file, group, {})
        yield file, raw.raise_if_failed


def sample_table(inputs: Samples, side: str) -> Any:
    """A DataFrame with a row for each sample. Clouds bring their sizes, and the columns that describe them."""
    pandas = optional("pandas", "formats")
    index = pandas.Index(_texts(inputs.ids(side)), dtype=object)
    annotations = inputs.annotations(side)
    if annotations is None:
        return pandas.DataFrame(index=index)
    columns: dict[str, Any] = {}
    for name in dict.fromkeys(name for annotation in annotations for name in annotation.columns):
        heading = _texts([name])[0].replace("/", "_")  # HDF5 would take a slash for a folder.
        while heading in (*columns, *RESERVED_HEADINGS):
            heading += "_"
        columns[heading] = _column([annotation.columns.get(name) for annotation in annotations])
    return pandas.DataFrame({**columns, "n_points": inputs.sizes(side)}, index)


def _texts(labels: Iterable[Any]) -> list[str]:
    """The labels as HDF5 can hold them, which is without a NUL."""
    return [text.replace("\0", escaped("\0")) for text in as_text(labels)]


def _column(values: list[Any]) -> Any:
    """Numbers or truth values as such, and anything else as the categories by which Scanpy colours a plot."""
    pandas = optional("pandas", "formats")
    types = {type(value) for value in values if value is not None}
    if types == {bool}:
        return pandas.array(values, "boolean") if None in values else np.array(values)
    if types <= {int, float}:
        return np.array(values, None if types == {int} and None not in values else float)
    texts = [None if value is None else _texts([value])[0] for value in values]
    categories = sorted({text for text in texts if text is not None}, key=natural_order)
    return pandas.Categorical(texts, pandas.Index(categories, dtype=object))


def require_key(key: str) -> None:
    if not key or "/" in key:
        raise InputError(f"key must be a name without a slash, not {key!r}")


def put(file: Any, place: str, element: Any) -> None:
    """Write anything that AnnData can hold, such as a sparse matrix at obsp/distances."""
    _refuse_taken(file, place)
    group, _, name = place.rpartition("/")  # AnnData takes no slash in a name.
    optional("anndata.io", "formats").write_elem(file[group] if group else file, name, element)


def create_dense(file: Any, place: str, shape: tuple[int, int], dtype: np.dtype) -> Any:
    """An empty array at `place`, which the caller fills a part at a time."""
    _refuse_taken(file, place)
    array = file.create_dataset(place, shape, dtype)
    array.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    return array


def _refuse_taken(file: Any, place: str) -> None:
    # Old files keep their neighbours in uns, and AnnData reads those over anything of the same name in obsp.
    if place in file or (place.startswith("obsp/") and place.replace("obsp", "uns/neighbors", 1) in file):
        raise InputError(f"the file to annotate already has {place}; choose another name with --key (key=)")


def _require_cells(base: Path, ids: list[str]) -> None:
    with parsing(base, "AnnData", KeyError), optional("h5py", "formats").File(base, "r") as file:
        cells = index_of(file["obs"])
    if cells != ids:
        at = next((at for at, (cell, id) in enumerate(zip(cells, ids, strict=False)) if cell != id), 0)
        raise InputError(
            f"{base} has {len(cells):,} cells and the result {len(ids):,} rows, and from row {at} they are "
            f"{listed(cells[at:], 1)} against {listed(ids[at:], 1)}; annotate the file that the job read"
        )
