from tests.support.detection import run_detection


def test_detect_issues_flags_outlier_without_masking():
    result = run_detection({"x": [1e7, *range(100, 300)]})
    assert (result.changes, result.flagged) == ({}, {(0, "x"): "outlier"})
    assert result.masked["x"].null_count == 0


def test_detect_issues_ignores_heavy_tail():
    assert len(run_detection({"x": [round(1.05**row) for row in range(300)]}).issues) == 0
