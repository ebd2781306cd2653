"""The pipeline as one task group."""

from collections.abc import Mapping
from typing import Any

from airflow.sdk import BaseOperator, TaskGroup, TriggerRule, XComArg

from grimp_ops.airflow import operators
from grimp_ops.pipeline import SHARDED_STEPS
from grimp_ops.pipeline.orchestration import SpecSource, select_steps

_OPERATOR_BY_STEP = {
    "extract": operators.ExtractOperator,
    "detect": operators.DetectOperator,
    "graph": operators.GraphOperator,
    "train": operators.TrainOperator,
    "impute": operators.ImputeOperator,
    "validate": operators.ValidateOperator,
    "publish": operators.PublishOperator,
}
# These signal that a step is complete, so under `spread` only the step's last task receives them.
_COMPLETION_ARGUMENTS = ("outlets", "on_success_callback")


class CleaningTaskGroup(TaskGroup):
    """One task for each step, with the step name as its id. `group.steps["train"]` is that step's operator.

    :param spec: a `Spec`, or the path of its YAML file.
    :param overrides: spec keys to replace; templated.
    :param store_conn_id: the connection of the object store.
    :param partition: the partition to clean, instead of the Dag run's; templated.
    :param whole_table: read all partitions.
    :param until: the last step.
    :param step_args: operator arguments by step, such as `{"train": {"queue": "gpu"}}`.
    :param spread: the maximum number of mapped tasks for each sharded step.
    :param approval: require approval before `publish`; a mapping holds arguments of `ApprovalOperator`.
    :param dry_run: write neither the target nor the partition history.
    :param accept_batch: pass a batch that fails the batch gate, as a real change; templated.
    """

    def __init__(
        self,
        group_id: str = "clean",
        *,
        spec: SpecSource,
        overrides: Mapping[str, Any] | None = None,
        store_conn_id: str | None = None,
        partition: str | None = None,
        whole_table: bool = False,
        until: str = "publish",
        step_args: Mapping[str, Mapping[str, Any]] | None = None,
        spread: int = 0,
        approval: bool | Mapping[str, Any] = False,
        dry_run: bool = False,
        accept_batch: bool | str = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(group_id=group_id, **kwargs)
        step_args = step_args or {}
        common_arguments = {"dag": self.dag, "task_group": self, "spec": spec, "overrides": overrides}
        common_arguments |= {"store_conn_id": store_conn_id, "dry_run": dry_run}
        self.steps: dict[str, operators.StepOperator] = {}
        upstream: list[Any] = []
        for step in select_steps(until, step_args):
            arguments: dict[str, Any] = dict(common_arguments)
            if step == "extract":
                arguments |= {"partition": partition, "whole_table": whole_table, "accept_batch": accept_batch}
            arguments.update(step_args.get(step, {}))
            if spread and step in SHARDED_STEPS:
                upstream = _add_shard_tasks(step, spread, arguments, upstream)
                # If every shard is cached, there are no mapped tasks, and Airflow marks the mapping as skipped.
                arguments["trigger_rule"] = TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS
            if step == "publish" and approval not in (False, None):
                upstream = [self._add_approval_task(approval if isinstance(approval, Mapping) else {})]
            self.steps[step] = _OPERATOR_BY_STEP[step](task_id=step, **arguments)
            self.steps[step].set_upstream(upstream)
            upstream = [self.steps[step]]

    def _add_approval_task(self, arguments: Mapping[str, Any]) -> BaseOperator:
        from airflow.providers.standard.operators.hitl import ApprovalOperator

        validate_task = self.steps["validate"]
        defaults: dict[str, Any] = {
            "subject": f"Publish {validate_task.store['name'] if validate_task.store else 'the table'}?",
            "body": XComArg(validate_task, operators.SUMMARY_XCOM_KEY),
            "execution_timeout": None,  # ApprovalOperator would use that of `default_args` as `response_timeout`
        }
        task = ApprovalOperator(task_id="approve", dag=self.dag, task_group=self, **defaults | dict(arguments))
        task.set_upstream(validate_task)
        return task


def _add_shard_tasks(step: str, max_groups: int, arguments: dict[str, Any], upstream: list[Any]) -> list[Any]:
    """Add and return the tasks `<step>_plan` and `<step>_shards`. A `trigger_rule` applies only to the first."""
    arguments = {name: value for name, value in arguments.items() if name not in _COMPLETION_ARGUMENTS}
    plan_task = operators.PlanShardsOperator(task_id=f"{step}_plan", step=step, max_groups=max_groups, **arguments)
    plan_task.set_upstream(upstream)
    arguments["trigger_rule"] = TriggerRule.ALL_SUCCESS
    shard_task = operators.RunShardsOperator.partial(task_id=f"{step}_shards", step=step, **arguments)
    return [plan_task, shard_task.expand(shards=plan_task.output)]
