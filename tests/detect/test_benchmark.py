import pandas as pd

from benchmarks import repair
from tests.support.detection import build_addresses, replace_values


def test_repair_benchmark_counts_correct_wrong_and_missed_cells(tmp_path, capsys):
    clean = build_addresses(200, 8) | {"size": [str(row * 7 % 31) for row in range(200)]}
    # Two cells can be repaired, and the other two look like any size.
    dirty = clean | {
        "town": replace_values(clean["town"], {0: "Ashfxrd", 1: "Birmingam"}),
        "size": replace_values(clean["size"], {2: "3", 3: "4", 4: "28.0"}),
    }
    (tmp_path / "places").mkdir()
    for name, table in (("clean", clean), ("dirty", dirty)):
        pd.DataFrame(table).to_csv(tmp_path / "places" / f"{name}.csv", index=False)
    repair.main(["--dirty", str(tmp_path), "--clean", str(tmp_path / "places"), "--only", "places", "dirty"])
    printed = capsys.readouterr().out
    assert "| places | nothing | 4 | 0.667 | 1.000 | 0.500 | 2 | 1.000 | 1.000 | 0.500 |" in printed
    assert "| dirty | 800 | 2 | 25.000 | 0 |" in printed
