import pyarrow as pa
import pytest

from grimp_ops.data.schemas import LEDGER_SCHEMA
from grimp_ops.data.shards import Shards
from grimp_ops.detect.state import MeasuredFD
from grimp_ops.model.base import ColumnScore, TrainingSummary
from grimp_ops.profile.inference import infer_profiles
from grimp_ops.report import ReportInput, StepStatus
from grimp_ops.spec import FD, Spec
from grimp_ops.spec.formulas import quote_name
from grimp_ops.statistics.formulas import FittedFormula
from grimp_ops.validate import CheckResult, ValidationResult

MARKUP = "</script></td><img src=x onerror='window.ran=1'><script>window.ran=1</script>"


@pytest.fixture(scope="session")
def markup():
    return MARKUP


@pytest.fixture(scope="session")
def report_input():
    """A finished run in which every cell value holds 4242, and the user's texts hold markup."""
    source = pa.table(
        {
            "id": [424201, 424202, 424203, 424204],
            MARKUP: ["a4242", MARKUP + "4242", None, "x4242" * 500],
            "amount": [4242.5, 4242.25, None, None],
        }
    )
    cells = [
        (2, MARKUP, None, "a4242", "filled", "predicted"),
        (2, "amount", None, "4242.5", "filled", "determined"),
        (3, "amount", None, None, "left_empty", "wide_interval"),
        (1, MARKUP, MARKUP + "4242", "a4242", "repaired", "typo"),
        (3, MARKUP, "x4242" * 500, None, "flagged", "fd"),
    ]
    common_fields = {"confidence": 0.9, "evidence": "near 4242"}
    rows = [
        dict(zip(LEDGER_SCHEMA.names, cell, strict=False)) | common_fields | {"id": 424201 + cell[0]} for cell in cells
    ]
    score_fields = {"lookup": 0.4, "holdout_count": 3}
    scores = [
        ColumnScore(
            name=MARKUP, metric="accuracy", score=0.75, baseline=0.5, attention_weights={"amount": 1}, **score_fields
        ),
        ColumnScore(
            name="amount", metric="nrmse", score=0.25, baseline=1, attention_weights={MARKUP: 1}, **score_fields
        ),
    ]
    fd = FD(left=[MARKUP], right="amount")
    return ReportInput(
        name="orders",
        run_id=MARKUP,
        steps=[StepStatus("extract", "cached"), StepStatus("publish", "ran", 0.5)],
        notes=[MARKUP],
        published_target=MARKUP,
        source=Shards([source[:1], source[1:]]),
        columns=infer_profiles(source, Spec()),
        fds=[MeasuredFD(fd=fd, is_declared=True, holds=False, strength=0.31, violation_count=7, exception_count=2)],
        formulas=[FittedFormula(formula=f"amount = {quote_name(MARKUP)} + id", strength=0.98)],
        training_summary=TrainingSummary(quality=0.75, loss_history=[3, 2, float("nan"), 1], columns=scores),
        ledger=Shards([pa.Table.from_pylist(rows, LEDGER_SCHEMA.insert(1, source.field("id")))]),
        validation_result=ValidationResult(
            checks=[CheckResult(name="same_rows", passed=True, built_in=True, detail=MARKUP)]
        ),
    )
