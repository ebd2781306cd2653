"""The YAML component."""

import dagster as dg
from dagster.components.resolved.core_models import ResolvedAssetAttributes
from pydantic import Field

from grimp_ops.dagster.assets import build_cleaning_assets

_FIRST_RETRY_DELAY_SECONDS = 30  # heuristic: about the time of a server restart


class CleaningComponent(dg.Component, dg.Model, dg.Resolvable):
    """Detects errors, imputes missing values, validates and publishes a table, with one asset for each step."""

    spec: str = Field(description="The spec's YAML file, relative to this one.")
    key_prefix: str | list[str] = Field([], description="The prefix of the asset keys, before the spec's name.")
    assets: ResolvedAssetAttributes = Field(
        {}, description="Attributes of every asset, such as group_name, deps or partitions_def."
    )
    store: str | None = Field(None, description="The resource key of a StoreResource.")
    until: str = Field("publish", description="The last step.")
    pools: dict[str, str] = Field({}, description="A concurrency pool by step.")
    retries: int = Field(0, description="The maximum number of retries after a transient error.")
    spread: int = Field(0, description="The maximum number of dynamic outputs for each sharded step.")
    dry_run: bool = Field(False, description="Write neither the target nor the partition history.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        retry_policy = dg.RetryPolicy(self.retries, delay=_FIRST_RETRY_DELAY_SECONDS, backoff=dg.Backoff.EXPONENTIAL)
        assets = build_cleaning_assets(
            context.path / self.spec,
            key_prefix=self.key_prefix,
            store=self.store,
            until=self.until,
            step_args={step: {"pool": pool} for step, pool in self.pools.items()},
            spread=self.spread,
            dry_run=self.dry_run,
            retry_policy=retry_policy if self.retries else None,
            **self.assets,
        )
        return dg.Definitions(assets=assets)
