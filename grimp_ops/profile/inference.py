"""Inference of each column's profile from a sample of the table."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from grimp_ops.data.arrays import (
    SECONDS_PER_DAY,
    FloatArray,
    ValueCounts,
    compute_empty_row_mask,
    decode_array,
    factorize_array,
    is_numeric_type,
    is_supported_type,
    is_text_type,
    to_text,
)
from grimp_ops.data.schemas import UNNAMED_COLUMN_PREFIX, get_field_kind
from grimp_ops.data.shards import Shards
from grimp_ops.errors import InputError
from grimp_ops.profile.column import CONTINUOUS_KINDS, ColumnProfile
from grimp_ops.profile.dates import ISO_TIMESTAMP_FORMAT, DateFormat, find_step_seconds
from grimp_ops.profile.numbers import MAX_EXACT_INTEGER, count_decimals
from grimp_ops.profile.rules import check_tolerance, mask_declared_nulls
from grimp_ops.profile.text_inference import TextProfiler, infer_label_kind
from grimp_ops.spec import ColumnSpec, Kind, Spec

_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_CELL_COUNT = 60_000, 3_000_000  # heuristic: bounds the time of inference
_MAX_FLOAT_DIGIT_COUNT = 17  # significant digits of a float64

# Words of a column name that tell codes from quantities.
_CODE_WORD_PATTERN = re.compile(
    r".*(code|zip|phone|sku|barcode|isbn)|id|key|[pfs]k|postal|plz|cep|tel|fax|mobile|msisdn|imei"
    r"|ean|upc|gtin|ssn|ein|npi|fips|iban|naics|sic|mcc|cod|codigo|cd"
)
_ID_SUFFIX_PATTERN = re.compile(r".+(id|key)")
_ID_SUFFIX_EXCEPTION_PATTERN = re.compile(
    r".*(paid|valid|solid|acid|liquid|fluid|grid|hybrid|humid|covid|rapid|lipid|oid|turkey|hockey|whiskey)"
    r"|(max|min|high|low|last|best)?(bid|mid|kid|aid)"
)
_NUMBER_WORD_PATTERN = re.compile(r".*(number|nummer|numero|nbr)|no|nr|num|#|ref|account|ticket|invoice")
_SERIAL_WORD_PATTERN = re.compile(r"index|idx|row|order|serial|seq|unnamed|")
_QUANTITY_WORD_PATTERN = re.compile(r"of|per|by|in|n|num|number|count|total|sum|avg|mean|distinct|unique")

# Heuristics that tell codes from quantities by their values.
_MIN_CODE_COUNT = 20  # values
_MAX_NEGATIVE_FRACTION = 0.3  # of the cells
_MAX_ORDINAL = 100  # a column named "number" whose values are smaller, and fewer, holds counts or ranks
_MIN_LONG_CODE = 1e7  # eight digits
_MAX_ROUND_FRACTION_BY_DIVISOR = {10: 0.5, 100: 0.3}  # quantities are often multiples of these, and codes are not
_MIN_LABEL_CODE_DIGIT_COUNT = 4
_MIN_LABEL_CODE_DENSITY = 0.7  # distinct values, divided by their range
_MIN_LABEL_AGREEMENT = 0.95  # the fraction of cells that have their code's label
_MIN_YEAR, _MAX_YEAR = 1000, 2100


def sample_nonempty_rows(shards: Shards) -> pa.Table:
    """Return a sample for `infer_profiles`, without rows whose cells are all null."""
    row_count = min(_MAX_SAMPLE_ROW_COUNT, _MAX_SAMPLE_CELL_COUNT // len(shards.schema))
    sample = shards.sample_rows(row_count).combine_chunks()
    is_empty = compute_empty_row_mask(sample)
    return sample.take(np.flatnonzero(~is_empty)) if is_empty.any() else sample


def infer_profiles(sample: pa.Table, spec: Spec) -> list[ColumnProfile]:
    """Return one profile for each column of `sample`, in order."""
    rules_by_name = {field.name: _get_rules(field, spec) for field in sample.schema}
    arrays = {
        name: mask_declared_nulls(decode_array(array), name, rules_by_name[name])
        for name, array in zip(sample.column_names, sample.columns, strict=True)
        if is_supported_type(array.type) and rules_by_name[name].kind != Kind.IGNORE
    }
    text_values = {
        name: ValueCounts.from_texts(to_text(array))
        for name, array in arrays.items()
        if is_text_type(array.type) or (is_numeric_type(array.type) and rules_by_name[name].date_format is not None)
    }
    text_profiler = TextProfiler(text_values, rules_by_name, spec)

    def infer_profile(field: pa.Field) -> ColumnProfile:
        name, rules = field.name, rules_by_name[field.name]
        if name not in arrays and rules.kind not in (None, Kind.IGNORE):
            raise _build_kind_error(name, field.type, rules)
        if name not in arrays or (rules.kind is None and _is_trailing_separator_column(name, arrays[name])):
            return ColumnProfile(name=name, kind=Kind.IGNORE)
        if types.is_dictionary(field.type) and not (rules.kind in CONTINUOUS_KINDS or rules.date_format):
            return ColumnProfile(name=name, kind=rules.kind or Kind.CATEGORY)
        return text_profiler.infer_profile(name) if name in text_values else _profile_array(name, arrays[name], rules)

    columns = [infer_profile(field) for field in sample.schema]
    label_names = [column.name for column in columns if column.kind == Kind.CATEGORY and column.name in text_values]
    label_columns = [(arrays[name], len(text_values[name])) for name in label_names]
    formula_names = {name for formula in spec.formulas for name in formula.column_names}
    for index, column in enumerate(columns):
        rules = rules_by_name[column.name]
        if column.name in arrays and arrays[column.name].null_count < len(sample):
            check_tolerance(column, rules)
        is_declared = rules.kind is not None or rules.tolerance is not None or column.name in formula_names
        if column.kind == Kind.NUMBER and column.decimals == 0 and not is_declared:
            numbers = column.to_numbers(arrays[column.name])
            if _is_code(column.name, numbers[~np.isnan(numbers)]) or _determines_label(numbers, label_columns):
                columns[index] = column.model_copy(update={"kind": Kind.CODE})
    return columns


def _get_rules(field: pa.Field, spec: Spec) -> ColumnSpec:
    rules = spec.get_column_spec(field.name)
    return rules if rules.kind else rules.model_copy(update={"kind": get_field_kind(field)})


def _is_trailing_separator_column(name: str, array: pa.Array) -> bool:
    return name.startswith(UNNAMED_COLUMN_PREFIX) and array.null_count == len(array)


def _profile_array(name: str, array: pa.Array, rules: ColumnSpec) -> ColumnProfile:
    """Return the profile of a column that is not text."""
    data_type, kind = array.type, rules.kind
    if kind and kind not in CONTINUOUS_KINDS:
        return ColumnProfile(name=name, kind=kind)
    if is_numeric_type(data_type) and kind in (None, Kind.NUMBER):
        numbers = _to_finite_numbers(array, Kind.NUMBER)
        if kind is None and _exceeds_float_precision(array, numbers):
            return ColumnProfile(name=name, kind=Kind.CODE)
        decimals = 0 if types.is_integer(data_type) else count_decimals(numbers) if len(numbers) else None
        return ColumnProfile(name=name, kind=Kind.NUMBER, decimals=decimals)
    if types.is_date(data_type) and kind != Kind.NUMBER:
        return ColumnProfile(name=name, kind=kind or Kind.DATE)
    if types.is_timestamp(data_type) and kind != Kind.NUMBER:
        step_seconds = find_step_seconds(_to_finite_numbers(array, Kind.TIMESTAMP))
        step_seconds = SECONDS_PER_DAY if kind == Kind.DATE and not data_type.tz else step_seconds
        date_format = DateFormat(format=ISO_TIMESTAMP_FORMAT + ".%f" * (step_seconds < 1) + "%z" * bool(data_type.tz))
        return ColumnProfile(name=name, kind=kind or Kind.TIMESTAMP, step_seconds=step_seconds, date_format=date_format)
    if types.is_null(data_type):
        return ColumnProfile(name=name, kind=kind or Kind.CATEGORY)
    if kind:
        raise _build_kind_error(name, data_type, rules)
    kind = Kind.BOOLEAN if types.is_boolean(data_type) else infer_label_kind(ValueCounts.from_texts(to_text(array)))
    return ColumnProfile(name=name, kind=kind)


def _to_finite_numbers(array: pa.Array, kind: Kind) -> FloatArray:
    numbers = ColumnProfile(name="", kind=kind).to_numbers(array)
    return numbers[~np.isnan(numbers)]


def _exceeds_float_precision(array: pa.Array, numbers: FloatArray) -> bool:
    if types.is_decimal(array.type):
        digits = pc.utf8_trim(pc.replace_substring(to_text(array), ".", ""), "-0")
        return (pc.max(pc.binary_length(digits)).as_py() or 0) > _MAX_FLOAT_DIGIT_COUNT
    return types.is_integer(array.type) and bool(np.abs(numbers).max(initial=0) >= MAX_EXACT_INTEGER)


def _build_kind_error(name: str, data_type: pa.DataType, rules: ColumnSpec) -> InputError:
    hint = " Give its 'date_format'." if is_numeric_type(data_type) else ""
    return InputError(f"The column {name!r} has the type {data_type}, so it cannot be of kind '{rules.kind}'.{hint}")


def _is_code(name: str, integers: FloatArray) -> bool:
    """Return whether the column `name`, with the finite values `integers`, holds identifiers."""
    if not len(integers) or (integers < 0).mean() > _MAX_NEGATIVE_FRACTION:
        return False
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", re.sub(r"\(.*\)", " ", name))
    *first_words, last_word = re.findall(r"[^\W\d_]+|#", name.casefold()) or [""]
    if any(map(_QUANTITY_WORD_PATTERN.fullmatch, first_words)):
        return False
    if _CODE_WORD_PATTERN.fullmatch(last_word) or first_words[:1] in (["id"], ["cod"]):
        return True
    if _ID_SUFFIX_PATTERN.fullmatch(last_word) and not _ID_SUFFIX_EXCEPTION_PATTERN.fullmatch(last_word):
        return True
    minimum, maximum = integers.min(), integers.max()
    if _NUMBER_WORD_PATTERN.fullmatch(last_word):
        return bool(minimum >= _MAX_ORDINAL or (minimum > 0 and len(np.unique(integers)) >= _MAX_ORDINAL))
    if _SERIAL_WORD_PATTERN.fullmatch(last_word) and len(np.unique(integers)) == len(integers) >= _MIN_CODE_COUNT:
        return True
    # Long integers of a fixed width are phone numbers, accounts or dates such as 20270131.
    if minimum < _MIN_LONG_CODE or _count_digits(minimum) != _count_digits(maximum) or len(integers) < _MIN_CODE_COUNT:
        return False
    is_unix_time = any(minimum >= 1e9 * ticks and maximum < 2e9 * ticks for ticks in (1, 1e3))  # 2001 to 2033
    return not is_unix_time and not _is_often_round(integers, 100)


def _determines_label(integers: FloatArray, label_columns: Sequence[tuple[pa.Array, int]]) -> bool:
    """Return whether `integers` (NaN for null) identify the values of a text column, as a store number does its name.

    `label_columns` holds each text column with its number of distinct values.
    """
    is_known = ~np.isnan(integers)
    if not label_columns or not is_known.any() or (minimum := integers[is_known].min()) < 0:
        return False
    distinct, code_indexes = np.unique(integers[is_known], return_inverse=True)
    is_dense = len(distinct) >= _MIN_LABEL_CODE_DENSITY * (distinct[-1] - minimum)
    is_year = minimum >= _MIN_YEAR and distinct[-1] <= _MAX_YEAR
    is_fixed_width = _count_digits(minimum) == _count_digits(distinct[-1]) >= _MIN_LABEL_CODE_DIGIT_COUNT
    is_code_like = is_dense or (is_fixed_width and not _is_often_round(distinct, 10))
    if not _MIN_CODE_COUNT <= len(distinct) <= is_known.sum() / 2 or is_year or not is_code_like:
        return False
    for texts, label_count in label_columns:
        if abs(label_count - len(distinct)) <= len(distinct) / 2:
            labels = factorize_array(texts)[0][is_known]
            codes, labels = code_indexes[labels >= 0], labels[labels >= 0]
            label_by_code = np.zeros(len(distinct), dtype=labels.dtype)
            label_by_code[codes] = labels
            if len(codes) >= 2 * len(distinct) and (label_by_code[codes] == labels).mean() >= _MIN_LABEL_AGREEMENT:
                return True
    return False


def _is_often_round(integers: FloatArray, divisor: int) -> bool:
    return bool((integers % divisor == 0).mean() >= _MAX_ROUND_FRACTION_BY_DIVISOR[divisor])


def _count_digits(integer: float) -> int:
    return len(f"{integer:.0f}")


def infer_profiles_leniently(sample: pa.Table, spec: Spec) -> list[ColumnProfile]:
    """Like `infer_profiles`, but a column whose kind cannot be inferred is a category, and raises no error."""
    with suppress(InputError):
        return infer_profiles(sample, spec)
    if sample.num_columns == 1:
        return [ColumnProfile(name=sample.column_names[0], kind=Kind.CATEGORY)]
    return [column for name in sample.column_names for column in infer_profiles_leniently(sample.select([name]), spec)]
