# For a server, write `connection: warehouse` in place of each `url`, and add that connection to Airflow.
source: {url: ../data/nightly.duckdb, table: raw_orders}
target: {url: ../data/nightly.duckdb, table: clean_orders}
workdir: ../data/work
partition: ordered_at
key: [line_id]
fds: ["zip -> city, state", "sku -> category, weight_class"]
columns:
  unit_price: {min: 0, null_values: [-999]}
  status: {allowed: [open, shipped, cancelled, returned]}
