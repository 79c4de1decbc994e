"""A folder of images, one histogram each. Brightness is mass, and colour is refused until a channel is chosen."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dsink.errors import InputError
from dsink.extras import optional
from dsink.labels import natural_order
from dsink.readers.files import files_below, note_left_out, parsing, refuse_name
from dsink.readers.table import Table
from dsink.samples.histograms import Origin

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".webp", ".pgm", ".ppm", ".pbm")
CHANNELS = ("brightness", "red", "green", "blue")
BITS_PER_SAMPLE = 258  # The number of that TIFF tag.


def read_images(folder: Path, name: str | None, channel: str | None) -> Table:
    """The images in `folder` and below, with 2.png before 10.png. Their ids are their paths within it."""
    refuse_name(folder, name)
    if channel not in (None, *CHANNELS):
        raise InputError(f"channel (--channel) must be one of {', '.join(CHANNELS)}, not {channel!r}")
    files = sorted(files_below(folder), key=natural_order)
    ids = [file for file in files if file.lower().endswith(SUFFIXES)]
    if not ids:
        raise InputError(
            f"{folder} holds no images, matrix.mtx or Zarr array; name the file to read, or if each file is a sample "
            "of points, give --clouds (dsink.Clouds.from_files)"
        )
    others = [file for file in files if not file.lower().endswith(SUFFIXES)]
    note_left_out(folder, "files that are not images", others)
    return Table(ImageStack([folder / file for file in ids], channel), ids, origin=Origin(are_images=True))


class ImageStack:
    """An N x height x width array whose images are decoded as they are sliced."""

    dtype = np.dtype(np.float32)
    ndim = 3

    def __init__(self, paths: list[Path], channel: str | None) -> None:
        self.paths = paths
        self.channel = channel
        with _opened(paths[0]) as image:
            self.shape = (len(paths), image.height, image.width)
        self._masses(paths[0])  # A fault that all the images share is then found at once.

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.stack([self._masses(path) for path in self.paths[rows]])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def _masses(self, path: Path) -> np.ndarray:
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
            pixels = np.asarray(colours)[..., :3]
            if self.channel is None and (np.ptp(pixels, axis=2) * opacity).any():
                raise InputError(
                    f"{path} is in colour, and a histogram has one mass for each pixel; give --channel (channel= in "
                    f"dsink.read) one of {', '.join(CHANNELS)}"
                )
            if self.channel in CHANNELS[1:]:
                return pixels[..., CHANNELS.index(self.channel) - 1] * opacity
            return np.asarray(colours.convert("RGB").convert("F")) * opacity


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """An open image, rotated as its EXIF tag asks, which is how a viewer shows it."""
    pillow = optional("PIL.Image", "formats")
    operations = optional("PIL.ImageOps", "formats")
    with parsing(path, "an image", SyntaxError, pillow.DecompressionBombError), pillow.open(path) as image:
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":  # A camera's JPEG may hold a preview.
            raise InputError(f"{path} has {image.n_frames} frames; save each as an image, or all as one .npy")
        if image.mode[0] not in "IF" and _has_deep_channels(image):
            raise InputError(
                f"{path} has several channels of more than 8 bits, and only 8 of them can be read; save one channel "
                "as a 16-bit grey image, or all the images as one .npy"
            )
        yield operations.exif_transpose(image)


def _has_deep_channels(image: Any) -> bool:
    """Whether the file holds more than 8 bits a channel, as its decoder's arguments or its TIFF tags show."""
    if not image.tile:
        return False
    codec, _, _, arguments = image.tile[0]
    if codec.startswith("ppm") and image.mode != "1":
        return bool(arguments[-1] > 255)
    bits = getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, 8)
    return bool(np.max(bits) > 8) or (image.format == "PNG" and ";16" in str(arguments))
