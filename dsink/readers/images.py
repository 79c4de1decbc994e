"""A folder of images, one histogram each. Brightness is mass."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dsink.errors import InputError, warn
from dsink.extras import optional
from dsink.labels import natural_order
from dsink.readers.files import files_below, note_left_out, parsing, refuse_name
from dsink.readers.table import Table

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm", ".pbm")


def read_images(folder: Path, name: str | None) -> Table:
    """The images in `folder` and below, with 2.png before 10.png. Their ids are their paths within it."""
    refuse_name(folder, name)
    files = sorted(files_below(folder), key=natural_order)
    ids = [file for file in files if file.lower().endswith(SUFFIXES)]
    if not ids:
        raise InputError(
            f"{folder} holds no images, matrix.mtx or Zarr array; name the file to read, or if each file is a sample "
            "of points, give --clouds (dsink.Clouds.from_files)"
        )
    others = [file for file in files if not file.lower().endswith(SUFFIXES)]
    note_left_out(folder, "files that are not images", others)
    return Table(ImageStack([folder / file for file in ids]), ids)


class ImageStack:
    """An N x height x width array whose images are decoded as they are sliced."""

    dtype = np.dtype(np.float32)
    ndim = 3

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        with _opened(paths[0]) as image:
            self.shape = (len(paths), image.height, image.width)
            has_grey_mode = image.mode[0] in "1LIF" and image.mode != "LAB"
            if not has_grey_mode and np.ptp(np.asarray(image.convert("RGB")), axis=2).any():
                warn(f"{paths[0]} is in colour; only brightness is compared")

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.stack([self._brightness(path) for path in self.paths[rows]])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _brightness(self, path: Path) -> np.ndarray:
        with _opened(path) as image:
            if (image.height, image.width) != self.shape[1:]:
                raise InputError(
                    f"{path} is {image.width} x {image.height} pixels, and {self.paths[0]} is {self.shape[2]} x "
                    f"{self.shape[1]}; resize the images to one size"
                )
            if image.mode[0] in "IF":  # These modes have more than 8 bits, which a conversion would clip.
                return np.asarray(image, np.float32)
            colours = image.convert("RGBA")
            opacity = np.asarray(colours.getchannel("A"), np.float32) / 255
            return np.asarray(colours.convert("RGB").convert("F")) * opacity


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """An open image, rotated as its EXIF tag asks, which is how a viewer shows it."""
    pillow = optional("PIL.Image", "formats")
    operations = optional("PIL.ImageOps", "formats")
    with parsing(path, "an image", SyntaxError, pillow.DecompressionBombError), pillow.open(path) as image:
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # A camera's JPEG may hold a preview.
            raise InputError(f"{path} has {image.n_frames} frames; save each as an image, or all as one .npy")
        yield operations.exif_transpose(image)
