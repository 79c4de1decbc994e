"""Users' files, and the objects of other libraries, as arrays with their labels."""

from dsink.readers.dispatch import is_path, read
from dsink.readers.table import Table
from dsink.readers.text.layout import Hints

__all__ = ["Hints", "Table", "is_path", "read"]
