"""Assets, resources and a YAML component for Dagster."""

from importlib import import_module

try:
    import_module("dagster")
except ImportError as error:
    from grimp_ops.errors import build_missing_extra_error

    raise ModuleNotFoundError(build_missing_extra_error("dagster"), name="dagster") from error

from grimp_ops.dagster.assets import build_cleaning_assets
from grimp_ops.dagster.component import CleaningComponent
from grimp_ops.dagster.resources import StoreResource, WarehouseResource

__all__ = ["CleaningComponent", "StoreResource", "WarehouseResource", "build_cleaning_assets"]
