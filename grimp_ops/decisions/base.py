"""The interface of a decision store, which reads and writes rows, and does not interpret them."""

from contextlib import AbstractContextManager
from typing import Protocol

import pyarrow as pa

from grimp_ops.data.arrays import BoolArray

REQUIRED_NAMES = ("column", "value")


class DecisionEditor(Protocol):
    """The locked store. `rows` are its rows when it was locked. It commits when its context ends."""

    rows: pa.Table | None

    def append_rows(self, rows: pa.Table) -> None: ...

    def delete_rows(self, mask: BoolArray) -> None: ...


class DecisionStore(Protocol):
    @property
    def label(self) -> str:
        """The location in messages. It contains no password."""

    def read_rows(self) -> pa.Table | None:
        """Return None if the file or table does not exist."""

    def open_editor(self) -> AbstractContextManager[DecisionEditor]: ...
