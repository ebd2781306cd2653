# For `dg dev` on the example in dagster_project/.
telemetry:
  enabled: false
nux:
  enabled: false # the sign-up dialog
concurrency:
  pools:
    default_limit: 1 # a DuckDB file has one writer
    granularity: op
