"""The steps, in execution order. This module imports none of them, so that defining a DAG stays fast."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from grimp_ops.errors import InputError, suggest_name
from grimp_ops.registry import Registry

if TYPE_CHECKING:
    from grimp_ops.pipeline.steps.base import Step


class StepDefinition(NamedTuple):
    import_path: str  # relative to this package
    input_names: tuple[str, ...]  # the steps whose output digests enter its fingerprint
    code_version: int  # increment it with any change to the step's output, which invalidates its cache
    is_sharded: bool = False


STEP_DEFINITIONS = {
    "extract": StepDefinition("extract:ExtractStep", (), 2),
    "detect": StepDefinition("detect:DetectStep", ("extract",), 2, is_sharded=True),
    "graph": StepDefinition("graph:GraphStep", ("detect",), 2, is_sharded=True),
    "train": StepDefinition("train:TrainStep", ("graph",), 2),
    "impute": StepDefinition("impute:ImputeStep", ("extract", "detect", "train"), 2, is_sharded=True),
    "validate": StepDefinition("validate:ValidateStep", ("extract", "detect", "train", "impute"), 2),
    "publish": StepDefinition("publish:PublishStep", ("extract", "impute", "validate"), 2),
}
STEP_REGISTRY: Registry[Callable[[], Step]] = Registry(
    {name: f"{__name__}.{definition.import_path}" for name, definition in STEP_DEFINITIONS.items()}
)
STEPS = tuple(STEP_DEFINITIONS)
LINK_ARTIFACT = "links"  # what a table takes from related tables, stored like the artifact of a step
SHARDED_STEPS = tuple(name for name, definition in STEP_DEFINITIONS.items() if definition.is_sharded)


def get_code_version(step: str) -> str:
    return str(STEP_DEFINITIONS[step].code_version)


def check_step_name(step: str, valid_names: tuple[str, ...] = STEPS) -> None:
    if step not in valid_names:
        raise InputError(
            f"The step must be one of {', '.join(valid_names)}, not {step!r}.{suggest_name(step, valid_names)}"
        )
