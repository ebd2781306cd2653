"""Reads the user's suite without importing Great Expectations, which takes about two seconds."""

import json
import re
from collections import Counter
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from grimp_ops.errors import InputError
from grimp_ops.spec import Spec
from grimp_ops.spec.sections import format_validation_error


class Expectation(BaseModel):
    type: str
    kwargs: dict[str, Any] = {}

    @property
    def column_names(self) -> list[str]:
        """The columns whose cells the expectation tests, without those of its `row_condition`."""
        names = [self.kwargs.get(key) for key in ("column", "column_A", "column_B")]
        column_list = self.kwargs.get("column_list")
        if isinstance(column_list, list) and not self.type.startswith("expect_table_"):
            names += column_list
        return [name for name in names if isinstance(name, str)]


class Suite(BaseModel):
    expectations: list[Expectation]
    suite_parameters: dict[str, Any] | None = None

    def build_check_names(self) -> list[str]:
        """Return `type__column` for each expectation, in the characters that Dagster allows, with repeats numbered."""
        count_by_name: Counter[str] = Counter()
        names = []
        for expectation in self.expectations:
            parts = (expectation.type, *expectation.column_names)
            name = "__".join(re.sub("[^A-Za-z0-9]+", "_", part).strip("_") for part in parts)
            count_by_name[name] += 1
            names.append(name if count_by_name[name] == 1 else f"{name}___{count_by_name[name]}")
        return names


def read_suite(spec: Spec) -> Suite:
    """Return the suite at `spec.expectations`, which is empty if that is not set."""
    if spec.expectations is None:
        return Suite(expectations=[])
    from grimp_ops.data.paths import resolve_path

    try:
        return Suite.model_validate(json.loads(resolve_path(spec.expectations, spec).read_bytes()))
    except OSError as error:
        raise InputError(f"Cannot read the suite {spec.expectations}: {error.strerror or 'not found'}.") from None
    except ValidationError as error:
        raise build_suite_error(
            spec, f"it is not a Great Expectations 1.x suite ({format_validation_error(error)})."
        ) from None
    except ValueError as error:
        raise build_suite_error(spec, f"it is not valid JSON ({error}).") from None


@cache
def list_core_types() -> tuple[str, ...]:
    """Return the expectation types that ship with Great Expectations, which has one module for each."""
    package = find_spec("great_expectations")
    assert package and package.origin
    return tuple(path.stem for path in Path(package.origin).parent.glob("expectations/core/expect_*.py"))


def build_suite_error(spec: Spec, cause: str) -> InputError:
    return InputError(f"The suite {spec.expectations} is invalid: {cause}")
