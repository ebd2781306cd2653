"""A job that Dagster's child processes can import. One group of shards fails on its first try."""

import dagster as dg

from grimp_ops import TransientError
from grimp_ops.dagster import StoreResource, build_cleaning_assets

FAILING_STEP_KEY = "orders__impute.orders__impute_shards[2_to_2]"


class FlakyStore(StoreResource):
    def configure_spec(self, spec):
        context = dg.OpExecutionContext.get()
        if context.get_step_execution_context().step.key == FAILING_STEP_KEY and not context.retry_number:
            raise TransientError("The store is unavailable.")
        return super().configure_spec(spec)


def build_impute_job(spec):
    """Select only `impute`, because each op starts a process."""
    assets = build_cleaning_assets(spec, spread=2, store="store", retry_policy=dg.RetryPolicy(max_retries=1))
    executor = dg.multiprocess_executor.configured({"max_concurrent": 2})
    job = dg.define_asset_job("impute", selection="orders/impute", executor_def=executor)
    return dg.Definitions(assets, jobs=[job], resources={"store": FlakyStore()}).resolve_job_def("impute")
