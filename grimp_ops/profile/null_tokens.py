"""The strings that stand for a missing value, and the contexts in which each one does."""

import re
from enum import Flag, auto


class NullContext(Flag):
    ANY_COLUMN = auto()  # never a real value
    NON_PUNCTUATION_COLUMN = auto()  # real only beside other punctuation, as "-" is beside "+"
    NON_NAME_COLUMN = auto()  # real as a name or an abbreviation: "Null" is a surname, and "NA" is Namibia
    NON_LABEL_COLUMN = auto()  # real as a category or as text: "none" for a garage, "unknown" for a gender
    DATE_COLUMN = auto()
    WORD_COLUMN = auto()  # a number in a column whose other values are words
    KIND_INFERENCE = auto()  # ignored when the kind of a column is inferred, with any surrounding punctuation
    UNQUOTED_CSV = auto()  # in upper case, written without quotes even by programs that quote all text


_INFERENCE_AND_CSV = NullContext.KIND_INFERENCE | NullContext.UNQUOTED_CSV
_NON_LABEL = NullContext.NON_LABEL_COLUMN | NullContext.KIND_INFERENCE
_CONTEXTS_BY_TOKENS = {
    ("", "#n/a", "(null)", "<null>", "<na>", "(blank)", "#value!", "#ref!"): NullContext.ANY_COLUMN,
    ("n/a", "n.a.", "n/a."): NullContext.ANY_COLUMN | NullContext.KIND_INFERENCE,
    ("?", "??", "???", "-", "--", "---", "–", "—", "."): NullContext.NON_PUNCTUATION_COLUMN,
    ("nan",): NullContext.NON_NAME_COLUMN | NullContext.KIND_INFERENCE,
    ("na", "null"): NullContext.NON_NAME_COLUMN | _INFERENCE_AND_CSV,
    ("\\n",): NullContext.ANY_COLUMN | _INFERENCE_AND_CSV,
    ("none", "nil", "nat", "unknown", "missing"): _NON_LABEL,
    ("unk", "undefined", "tbd", "tba", "tbc", "blank", "#div/0!", "no data"): _NON_LABEL,
    ("not available", "not applicable", "not known", "not provided", "not reported", "not specified"): _NON_LABEL,
    ("0000-00-00", "0000-00-00 00:00:00", "00/00/0000", "9999-99-99"): NullContext.DATE_COLUMN,
    ("-1", "-9", "-99", "-999", "-9999", "999", "9999", "99999"): NullContext.WORD_COLUMN,
    ("n.a", "inf", "infinity"): NullContext.KIND_INFERENCE,
}


def list_null_tokens(contexts: NullContext) -> tuple[str, ...]:
    """Return the tokens, in lower case, that are null in at least one of `contexts`."""
    return tuple(token for tokens, flags in _CONTEXTS_BY_TOKENS.items() if flags & contexts for token in tokens)


# These may be an answer of their own, which says that no value exists, or an abbreviation.
NOT_APPLICABLE_TOKENS = ("n/a", "n.a.", "n/a.", "na")
UNQUOTED_CSV_NULL_TOKENS = tuple(token.upper() for token in list_null_tokens(NullContext.UNQUOTED_CSV))

# Explicit ranges, because RE2 compiles Unicode classes slowly.
PUNCTUATION_PATTERN = r"[[:punct:]\s\x{a0}-\x{a5}\x{2010}-\x{202f}\x{20a0}-\x{20bf}−]"
_SPREADSHEET_ERROR_PATTERN = "#[a-z/0]+"
_TOKEN_PATTERN = "|".join([*map(re.escape, list_null_tokens(NullContext.KIND_INFERENCE)), _SPREADSHEET_ERROR_PATTERN])
INFERENCE_NULL_PATTERN = f"^{PUNCTUATION_PATTERN}*(?i:{_TOKEN_PATTERN})?{PUNCTUATION_PATTERN}*$"
