"""The spec of the review page's tests."""

MARKUP = "<img src=x onerror='window.ran=1'>"
SPEC_TEXT = """
source: towns.parquet
target: out/clean.parquet
key: id
fds: [zip -> city]
min_confidence: 0.5
shard_rows: 100
columns: {age: {min: 0, null_means: missing}}
model: {epochs: 2}
"""
