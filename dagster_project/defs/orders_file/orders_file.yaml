source: ../../data/orders.csv
target: ../../data/clean/orders.parquet
workdir: ../../data/work
key: [line_id]
fds: ["zip -> city, state", "sku -> category, weight_class"]
expectations: suite.json
columns:
  unit_price: {min: 0, null_values: [-999]}
  status: {allowed: [open, shipped, cancelled, returned]}
