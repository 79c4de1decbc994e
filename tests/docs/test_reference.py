"""`make docs` builds the reference. This checks that it leaves nothing out."""

import re
from pathlib import Path

import dsink
import dsink.estimators

REFERENCE = Path(__file__).parents[2] / "docs" / "reference"


def test_every_public_name_has_an_entry():
    pages = "".join(page.read_text("utf-8") for page in REFERENCE.glob("*.md"))
    public = {f"{module.__name__}.{name}" for module in (dsink, dsink.estimators) for name in module.__all__}
    assert public - set(re.findall(r"^::: (\S+)", pages, re.MULTILINE)) == {"dsink.__version__"}
