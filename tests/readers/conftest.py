import gzip

import anndata
import pandas as pd
import pytest


@pytest.fixture
def saved(tmp_path):
    """Write text to a file, and give its path."""

    def save(text, name="table.csv", encoding="utf-8"):
        data = text.encode(encoding)
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return tmp_path / name

    return save


@pytest.fixture(autouse=True)
def writable_strings():
    """Some releases of AnnData cannot write the strings that pandas 3 makes by default."""
    with (
        anndata.settings.override(allow_write_nullable_strings=True),
        pd.option_context("mode.string_storage", "python"),
    ):
        yield
