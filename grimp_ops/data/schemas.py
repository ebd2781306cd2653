"""The schemas of the issue table and the ledger, and the requirements on a source's schema."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum

import pyarrow as pa

from grimp_ops.errors import InputError
from grimp_ops.spec import Kind

MAX_COLUMN_COUNT = 2_000
UNNAMED_COLUMN_PREFIX = "Unnamed: "  # followed by the column's index, as in pandas
_KIND_METADATA_KEY = b"grimp.kind"


class IssueHandling(StrEnum):
    """What the write policy does with a cell that has an issue. Except for `FLAG`, the cell is masked."""

    EMPTY = "empty"  # a disguised null: filled like a null, or else nulled
    INVALID = "invalid"  # violates a declared rule: repaired, or else nulled
    SUSPECT = "suspect"  # repaired with enough confidence, or else unchanged and flagged
    FLAG = "flag"  # never changed


class IssueReason(StrEnum):
    DISGUISED_NULL = "disguised_null"
    RULE = "rule"
    FORMAT = "format"
    VARIANT = "variant"
    TYPO = "typo"
    FD = "fd_violation"
    FORMULA = "formula"
    OUTLIER = "outlier"
    CONDITIONAL_RULE = "conditional_rule"
    TRUSTED_COLUMN = "trusted_column"
    ORDER = "order_violation"
    SWAP = "swap"
    UNLIKELY_VALUE = "unlikely_value"
    ORPHAN = "orphan"
    RELATED_TABLE = "related_table"


# The probability of such an issue already includes the row's other cells.
ROW_LEVEL_REASONS = (
    *(IssueReason.FD, IssueReason.FORMULA, IssueReason.CONDITIONAL_RULE, IssueReason.TRUSTED_COLUMN),
    *(IssueReason.ORDER, IssueReason.SWAP, IssueReason.UNLIKELY_VALUE, IssueReason.ORPHAN, IssueReason.RELATED_TABLE),
)


class Action(StrEnum):
    FILLED = "filled"
    REPAIRED = "repaired"
    NULLED = "nulled"
    FLAGGED = "flagged"
    LEFT_EMPTY = "left_empty"


DECISION_REASON = "decision"  # the ledger's reason for a cell whose value a person has stated
CHANGING_ACTIONS = (Action.FILLED, Action.REPAIRED, Action.NULLED)

ISSUE_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "column": pa.string(),
        "treatment": pa.string(),  # an IssueHandling
        "reason": pa.string(),
        "confidence": pa.float64(),  # the probability that the cell is wrong
        "proposal": pa.string(),  # the detector's repair, or null
        "evidence": pa.string(),
        "support": pa.float64(),  # the probability that `proposal` is right, given that the cell is wrong
    }
)

# A ledger also has the key columns, in their own types, after `row`.
LEDGER_SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "column": pa.string(),
        "old_value": pa.string(),
        "new_value": pa.string(),
        "action": pa.string(),
        "reason": pa.string(),
        "confidence": pa.float64(),
        "lower": pa.float64(),
        "upper": pa.float64(),
        "evidence": pa.string(),
        "suggested_value": pa.string(),  # the best value that was not written; a format 1 ledger lacks this column
    }
)


def get_ledger_key_name(name: str) -> str:
    """Return the ledger's name for the key column `name`, which is prefixed if it collides with a ledger field."""
    return f"key_{name}" if name.casefold() in LEDGER_SCHEMA.names else name


def set_field_kind(field: pa.Field, kind: Kind | None) -> pa.Field:
    """Return `field` with `kind` in its metadata, for a source that knows the kind, as of a UUID column."""
    return field.with_metadata({_KIND_METADATA_KEY: kind.value}) if kind else field


def get_field_kind(field: pa.Field) -> Kind | None:
    value = (field.metadata or {}).get(_KIND_METADATA_KEY)
    return Kind(value.decode()) if value else None


def check_column_names(names: Sequence[str], hint: str = "") -> None:
    """Raise InputError if `names` is empty, too long or has a duplicate. `hint` extends the advice on duplicates."""
    if not names:
        raise InputError("The table has no columns.")
    if len(names) > MAX_COLUMN_COUNT:  # no count in the message, since a reader may pass a truncated header
        raise InputError(f"The table has more than {MAX_COLUMN_COUNT:,} columns, which is the limit.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        numbers = [str(number) for number, other in enumerate(names, 1) if other == name]
        raise InputError(f"The columns {' and '.join(numbers[:2])} have the same name. Rename one{hint}.")
