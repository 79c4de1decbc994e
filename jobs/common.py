"""What the reproductions share: downloads, results that survive a kill, and exit codes."""

import hashlib
import json
import os
import sys
import urllib.request
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

import dsink


class Download(NamedTuple):
    """A public data file, and the checksum that it must have."""

    url: str
    sha256: str

    def into(self, folder: Path) -> Path:
        """The file, which is fetched unless it is already there."""
        path = folder / self.url.rpartition("/")[2]
        if not path.exists():
            print(f"downloading {self.url}", file=sys.stderr)
            fix = "try again, or fetch it yourself and give it with --data"
            try:
                with urllib.request.urlopen(self.url, timeout=60) as response:
                    content = b"".join(iter(lambda: response.read(2**20), b""))
            except OSError as error:
                raise dsink.InputError(f"could not download {self.url} ({error}); {fix}") from None
            if hashlib.sha256(content).hexdigest() != self.sha256:
                raise dsink.InputError(f"{self.url} did not arrive whole, or has changed; {fix}")
            write_whole(path, content)
        return path


def write_whole(path: Path, content: bytes) -> None:
    """Write a file so that a kill leaves it either complete or absent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def read_arrays(path: Path, *choices: tuple[str, ...]) -> list[np.ndarray]:
    """The arrays of the first of `choices` whose names are all in the .npz file."""
    try:
        with path.open("rb") as handle, np.lib.npyio.NpzFile(handle) as file:
            for names in choices:
                if set(names) <= set(file):
                    return [file[name] for name in names]
            found = ", ".join(file)
    except (OSError, ValueError, BadZipFile) as error:
        raise dsink.InputError(f"{path} cannot be read as a .npz file: {error}") from None
    raise dsink.InputError(f"{path} holds {found}, but needs {', or '.join(map(' and '.join, choices))}")


class Folder:
    """A run's stores and results. Whatever is finished in it is not computed again."""

    def __init__(self, path: Path, **execution: Any) -> None:
        self.path = path
        self.execution = execution

    def matrix(self, name: str, x: Any, y: Any = None, **settings: Any) -> dsink.Result:
        """`dsink.pairwise` into the store of this name, which it resumes if it exists."""
        (self.path / "stores").mkdir(parents=True, exist_ok=True)
        return dsink.pairwise(x, y, out=self.path / "stores" / f"{name}.zarr", **settings, **self.execution)

    def result(self, name: str, compute: Callable[[], Any]) -> Any:
        """What `compute` returns, kept as JSON under this name so that it is called only once."""
        path = self.path / "results" / f"{name}.json"
        if not path.exists():
            print(f"computing {name}", file=sys.stderr)
            write_whole(path, json.dumps(compute()).encode())
        return json.loads(path.read_bytes())

    def require_data(self, *arrays: np.ndarray) -> None:
        """Refuse to mix results from two data sets."""
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        if self.result("data", lambda: digest) != digest:
            raise dsink.InputError(f"{self.path} holds results for other data; give that data, or another --out")


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> str:
    """A Markdown table."""
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def require_packages(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise dsink.InputError(
            f"this job needs {', '.join(missing)}; in the clone, run pip install '.[formats,plot,sklearn]'"
        )


def exit_code(run: Callable[[], None]) -> int:
    """Call `run`, print any error as one line, and return the exit code that the `dsink` command would."""
    try:
        run()
    except (dsink.DsinkError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, dsink.InputError) else 1
    except KeyboardInterrupt:
        print("interrupted. Finished work is kept, and the same command continues.", file=sys.stderr)
        return 130
    return 0
