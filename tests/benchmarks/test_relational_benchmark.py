import json

from benchmarks.__main__ import main
from grimp_ops.demo.shop import FOREIGN_KEYS, KEYS, generate_shop


def test_relational_benchmark_scores_joins_and_reports_orphans(tmp_path, capsys):
    def run_benchmark(*options):
        main(["relational", str(tmp_path), *options])
        return [line.strip("| ").split(" | ") for line in capsys.readouterr().out.strip().splitlines()[2:]]

    for name, table in generate_shop(300).items():
        table.drop(columns=["ordered_at", "email"], errors="ignore").to_parquet(tmp_path / f"{name}.parquet")
    (tmp_path / "schema.json").write_text(json.dumps({"keys": KEYS, "foreign_keys": FOREIGN_KEYS}))
    alone, joined = run_benchmark("--methods", "alone:mode,joined:lightgbm-lookups")
    assert float(joined[-3]) < 0.8 * float(alone[-3])  # NRMSE
    for _, corrupted_count, reported_count, repaired_count, correct_count in run_benchmark("--orphans"):
        assert corrupted_count == reported_count != "0" and repaired_count == correct_count
