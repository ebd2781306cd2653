import pandas as pd
import pytest

from benchmarks import corruption
from benchmarks.error_injection import ERROR_KINDS, inject_errors
from tests.support.detection import build_addresses

CLEAN = pd.DataFrame(build_addresses(300, 8) | {"size": [str(100 + row) for row in range(300)]}, dtype="string")
CLEAN["street"] = "Main Street " + CLEAN["size"]  # some kinds need several words


@pytest.mark.parametrize("kind", ERROR_KINDS)
def test_inject_errors_labels_every_changed_cell(kind):
    dirty, kinds = inject_errors(CLEAN, [kind], 0.1, seed=0)
    is_changed = (dirty != CLEAN).to_numpy(bool)
    assert is_changed.sum() >= 15
    assert set(kinds.to_numpy()[is_changed]) == {kind}


def test_main_reports_held_out_tables_and_kinds_apart(tmp_path, capsys):
    CLEAN.to_csv(tmp_path / "places.csv", index=False)
    corruption.main(["--holdout", str(tmp_path / "places.csv"), "--rates", "0.02", "--kinds", "case"])
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| held out | tuning | case |"))
    assert row.endswith("| 1.000 |")
