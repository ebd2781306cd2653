from datetime import date, datetime

import pyarrow as pa
import pytest

from grimp_ops.errors import InputError
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.profile.rules import find_rule_violations
from grimp_ops.spec import Spec


def list_violations(values, **rules):
    spec, table = Spec(columns={"x": rules}), pa.table({"x": values})
    violations = find_rule_violations(table["x"], infer_profiles(table, spec)[0], spec.get_column_spec("x"))
    return {rule: cells.nonzero()[0].tolist() for rule, cells in violations.items()}


@pytest.mark.parametrize(
    ("values", "rules", "expected"),
    [
        ([-1, 0, None, 11], {"min": 0, "max": 10}, {"min": [0], "max": [3]}),
        ([float("nan"), float("inf"), 1.0], {"max": 10}, {"max": [1]}),
        (pa.array([0.1, 0.2], pa.float32()), {"max": 0.1}, {"max": [1]}),
        (["1", "two", None, "-3"], {"kind": "number", "min": 0}, {"kind": [1], "min": [3]}),
        (["2024-01-01", "2023-12-31"], {"min": date(2024, 1, 1)}, {"min": [1]}),
        ([datetime(2024, 1, 1, 23), datetime(2024, 1, 2, 1)], {"max": date(2024, 1, 1)}, {"max": [1]}),
        (pa.array([0, 2**62], pa.timestamp("us")), {"max": date(2024, 1, 1)}, {"max": [1]}),
        (["1.0", "2", "3"], {"allowed": [1, 2]}, {"allowed": [2]}),
        (["yes", "no", "maybe"], {"allowed": [True, False]}, {"allowed": [2]}),
        (["AB-1", "AB-12", "xAB-1", None], {"pattern": r"[A-Z]{2}-\d"}, {"pattern": [1, 2]}),
    ],
)
def test_find_rule_violations_returns_violating_cells(values, rules, expected):
    assert list_violations(values, **rules) == expected


def test_find_rule_violations_rejects_bound_of_wrong_kind():
    with pytest.raises(InputError, match="must be dates"):
        list_violations([date(2024, 1, 1)], min=5)
