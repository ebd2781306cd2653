"""Writes errors of known kinds into a clean table of texts."""

import re
import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

_NUMBER_PATTERN = r"-?\d+(\.\d+)?"
_JUNK_TOKENS = ("xxx", "see notes", "#REF!", "asdf")
_NULL_TOKENS = ("N/A", "?", "unknown", "null")
_SIMILAR_CHARACTERS = dict(zip("0158OlSoeim", "OlSB0150cln", strict=True))
_UNIT_FACTOR = 2.54  # centimeters per inch
_MIN_EDITED_LENGTH = 3  # characters


class Cell(NamedTuple):
    text: str
    column_texts: Sequence[str]  # the column's non-null cells
    random: np.random.Generator

    def draw_index(self) -> int:
        return int(self.random.integers(max(len(self.text) - 1, 1)))

    def draw_item(self, items: Sequence[str]) -> str:
        return items[self.random.integers(len(items))]


def _edit_character(cell: Cell) -> str:
    index, letter = cell.draw_index(), cell.draw_item(string.ascii_lowercase)
    replacement = cell.draw_item(["", letter, letter + cell.text[index]])
    return cell.text[:index] + replacement + cell.text[index + 1 :]


def _transpose_characters(cell: Cell) -> str:
    text, index = cell.text, cell.draw_index()
    return text[:index] + text[index + 1 : index + 2] + text[index] + text[index + 2 :]


def _repeat_character(cell: Cell) -> str:
    index = cell.draw_index()
    return cell.text[: index + 1] + cell.text[index:]


def _confuse_character(cell: Cell) -> str:
    """Replace one character with a similar one, as optical character recognition does."""
    old = cell.draw_item([character for character in cell.text if character in _SIMILAR_CHARACTERS] or [""])
    return cell.text.replace(old, _SIMILAR_CHARACTERS.get(old, ""), 1)


def _replace_digit(cell: Cell) -> str:
    index = int(cell.random.choice([match.start() for match in re.finditer(r"\d", cell.text)]))
    return cell.text[:index] + cell.draw_item("123456789") + cell.text[index + 1 :]


def _scale_number(text: str, factor: float) -> str:
    decimals = len(text.partition(".")[2])
    return f"{float(text) * factor:.{decimals}f}"


class ErrorKind(NamedTuple):
    is_holdout: bool  # never used for tuning
    is_numeric: bool | None  # whether it applies to numeric columns or to the others; None: to all
    corrupt_cell: Callable[[Cell], str] | None  # None: the cell is swapped with the next column's


ERROR_KINDS = {
    "typo": ErrorKind(False, False, _edit_character),
    "case": ErrorKind(False, False, lambda cell: cell.text.swapcase()),
    "junk": ErrorKind(False, None, lambda cell: cell.draw_item(_JUNK_TOKENS)),
    "replacement": ErrorKind(False, None, lambda cell: cell.draw_item(cell.column_texts)),
    "power_of_ten": ErrorKind(False, True, lambda cell: _scale_number(cell.text, 100)),
    "digit": ErrorKind(False, True, _replace_digit),
    "swap": ErrorKind(False, None, None),
    "transposition": ErrorKind(False, None, _transpose_characters),
    "truncation": ErrorKind(False, False, lambda cell: cell.text[: max(2, len(cell.text) * 2 // 3)]),
    "suffix": ErrorKind(False, False, lambda cell: cell.text + "."),
    "null_token": ErrorKind(False, None, lambda cell: cell.draw_item(_NULL_TOKENS)),
    "unit": ErrorKind(False, True, lambda cell: _scale_number(cell.text, _UNIT_FACTOR)),
    "keystroke": ErrorKind(False, True, _edit_character),
    "repetition": ErrorKind(True, None, _repeat_character),
    "recognition": ErrorKind(True, None, _confuse_character),
    "word_order": ErrorKind(True, False, lambda cell: " ".join(reversed(cell.text.split(" ")))),
    "separator": ErrorKind(True, False, lambda cell: cell.text.replace(" ", cell.draw_item(["", "_", "  "]), 1)),
    "encoding": ErrorKind(True, False, lambda cell: cell.text + "\u00a0".encode().decode("latin-1")),
    "sign": ErrorKind(True, True, lambda cell: _scale_number(cell.text, -1) if float(cell.text) else cell.text),
}


def inject_errors(
    clean: pd.DataFrame, kind_names: Sequence[str], rate: float, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `clean` with errors in about `rate` of its cells, and the kind of each cell's error, or null.

    Each column gets two of the kinds that apply to it, because a real column has few causes of errors.
    """
    random, dirty = np.random.default_rng(seed), clean.copy()
    kinds = pd.DataFrame(None, clean.index, clean.columns, object)
    for index, name in enumerate(clean.columns):
        texts = clean[name].dropna()
        is_numeric, column_texts = bool(texts.str.fullmatch(_NUMBER_PATTERN).all()), texts.tolist()
        applicable = [kind for kind in kind_names if ERROR_KINDS[kind].is_numeric in (None, is_numeric)]
        selected = random.permutation(applicable)[:2].tolist()
        for row in texts.index[random.random(len(texts)) < rate] if selected else ():
            kind = selected[random.integers(len(selected))]
            corrupt_cell, text = ERROR_KINDS[kind].corrupt_cell, texts[row]
            if corrupt_cell is None:
                names = [name, clean.columns[(index + 1) % clean.shape[1]]]
                if clean.loc[row, names].notna().all() and kinds.loc[row, names].isna().all():
                    dirty.loc[row, names], kinds.loc[row, names] = clean.loc[row, names[::-1]].to_numpy(), kind
            elif pd.isna(kinds.at[row, name]) and (is_numeric or len(text) >= _MIN_EDITED_LENGTH):
                dirty.at[row, name], kinds.at[row, name] = corrupt_cell(Cell(text, column_texts, random)), kind
    return dirty, kinds
