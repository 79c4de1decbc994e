"""Draws the manual's pictures again, with each page's own code: python -m tests.docs.pictures [PAGE...]"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import matplotlib
from PIL import Image

from tests.docs.pages import DOCS, follow

MAX_SIZE = (800, 480)


def pictures_of(page):
    return re.findall(r"pictures/(\w+\.png)\)", (DOCS / page).read_text("utf-8"))


def draw(page):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), matplotlib.rc_context():
        follow(page, languages=["python"])
        for name in pictures_of(page):
            with Image.open(name) as picture:
                picture.thumbnail(MAX_SIZE)
                small = picture.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
            small.save(DOCS / "pictures" / name, optimize=True)


if __name__ == "__main__":
    matplotlib.use("Agg")
    pages = ["tutorial.md", *(Path("guides", path.name) for path in sorted(DOCS.glob("guides/*.md")))]
    for page in sys.argv[1:] or filter(pictures_of, pages):
        draw(page)
