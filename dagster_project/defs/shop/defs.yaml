type: grimp_ops.dagster.CleaningComponent

attributes:
  spec: shop.yaml
  assets:
    deps: [exported_shop]
