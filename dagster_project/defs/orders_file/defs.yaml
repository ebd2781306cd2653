type: grimp_ops.dagster.CleaningComponent

attributes:
  spec: orders_file.yaml
  retries: 2
  assets:
    deps: [exported_orders]
