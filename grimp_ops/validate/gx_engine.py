"""Runs expectations on a frame in Great Expectations' pandas engine."""

import warnings
from collections.abc import Sequence
from functools import cache
from threading import Lock
from typing import NamedTuple

import pandas as pd
from great_expectations.core.batch import Batch
from great_expectations.data_context import EphemeralDataContext
from great_expectations.data_context.types.base import (
    DataContextConfig,
    InMemoryStoreBackendDefaults,
    ProgressBarsConfig,
)
from great_expectations.execution_engine import PandasExecutionEngine
from great_expectations.expectations.expectation_configuration import ExpectationConfiguration
from great_expectations.validator.validator import Validator

from grimp_ops.validate.suite_file import Expectation

# These arguments could put cell values into a result or an exception, or select another batch.
IGNORED_ARGUMENTS = ("result_format", "catch_exceptions", "batch_id")
_WARNING_FILTER_LOCK = Lock()  # all threads share the warning filters


class ExpectationResult(NamedTuple):
    """The parts of a Great Expectations result that hold no cell value."""

    passed: bool
    is_evaluated: bool = True
    unexpected_count: int | None = None
    tested_count: int = 0
    unexpected_indexes: Sequence[int] = ()  # only with the result format COMPLETE


def run_expectations(
    expectations: Sequence[Expectation], frame: pd.DataFrame, result_format: str = "BASIC"
) -> list[ExpectationResult]:
    """Return one result for each of `expectations`, in their order."""
    configurations = [build_configuration(expectation, index) for index, expectation in enumerate(expectations)]
    # Great Expectations gives all quantile expectations on one column the quantiles of the first.
    groups = [[item] for item in configurations if "_quantile_" in item.type]
    groups.append([item for item in configurations if "_quantile_" not in item.type])
    validation_results = []
    with _WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore"):  # a pandas warning may quote a cell
        for group in filter(None, groups):
            validator = Validator(PandasExecutionEngine(), data_context=_get_context(), batches=[Batch(data=frame)])
            validation_results += validator.graph_validate(group, {"result_format": result_format})
    results = [ExpectationResult(passed=False, is_evaluated=False)] * len(expectations)
    for validation_result in validation_results:
        configuration, fields = validation_result.expectation_config, validation_result.result
        if validation_result.success or fields:
            assert configuration and configuration.meta
            results[configuration.meta["index"]] = ExpectationResult(
                passed=bool(validation_result.success),
                unexpected_count=fields.get("unexpected_count"),
                tested_count=(fields.get("element_count") or 0) - (fields.get("missing_count") or 0),
                unexpected_indexes=fields.get("unexpected_index_list") or (),
            )
    return results


def build_configuration(expectation: Expectation, index: int) -> ExpectationConfiguration:
    kwargs = {name: value for name, value in expectation.kwargs.items() if name not in IGNORED_ARGUMENTS}
    return ExpectationConfiguration(expectation.type, kwargs, meta={"index": index})  # results come back unordered


@cache
def _get_context() -> EphemeralDataContext:
    """Return a context that writes no file and sends no analytics. `gx.get_context` would replace the caller's."""
    return EphemeralDataContext(
        DataContextConfig(
            store_backend_defaults=InMemoryStoreBackendDefaults(init_temp_docs_sites=False),
            analytics_enabled=False,
            progress_bars=ProgressBarsConfig(globally=False),
        )
    )


def select_domain_rows(expectation: Expectation, frame: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `frame` that satisfy the `row_condition` of `expectation`."""
    if not expectation.kwargs.get("row_condition"):
        return frame
    with _WARNING_FILTER_LOCK, warnings.catch_warnings(action="ignore"):
        domain = build_configuration(expectation, 0).to_domain_obj().configuration.get_domain_kwargs()
        engine = PandasExecutionEngine(batch_data_dict={"rows": frame})
        return engine.get_domain_records({name: domain.get(name) for name in ("row_condition", "condition_parser")})
