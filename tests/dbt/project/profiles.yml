shop:
  target: test
  outputs:
    test: {type: duckdb, path: shop.duckdb, schema: analytics}
