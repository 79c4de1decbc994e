"""Users' files, and the objects of other libraries, as arrays with their labels."""

from dsink.readers.dispatch import is_path
from dsink.readers.hints import Hints
from dsink.readers.histograms import Draft, read
from dsink.readers.table import Table

__all__ = ["Draft", "Hints", "Table", "is_path", "read"]
