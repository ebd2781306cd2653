from grimp_ops.cli.spec_template import build_spec_template
from grimp_ops.spec import FD, Spec
from tests.support.detection import build_addresses, run_detection


def test_build_spec_template_returns_loadable_spec(tmp_path):
    addresses = build_addresses(200, 16)
    table = {
        "id": list(range(200)),
        "zip: #": addresses["zip"],
        "town,\nor city": addresses["town"],
        "yes": [1.5] * 200,
    }
    spec = Spec(source="in.csv", min_confidence=0.9, columns={"yes": {"min": 0}})
    text = build_spec_template(run_detection(table).state, spec, {})
    (tmp_path / "spec.yaml").write_text(text)
    loaded = Spec.load(tmp_path / "spec.yaml")
    assert (loaded.key, loaded.min_confidence) == (("id",), 0.9)
    assert loaded.fds == (FD(left=["zip: #"], right="town,\nor city"),)
    assert (loaded.columns["yes"].kind, loaded.columns["yes"].min) == ("number", 0)
    assert "Ashford" not in text


def test_build_spec_template_writes_discovered_formula(tmp_path):
    net, tax = [row * 37 % 101 + 0.5 for row in range(200)], [row * 11 % 17 for row in range(200)]
    table = {"net (EUR)": net, "tax: #": tax, "total": [a + b for a, b in zip(net, tax, strict=True)]}
    (tmp_path / "spec.yaml").write_text(build_spec_template(run_detection(table).state, Spec(), {}))
    assert [str(formula) for formula in Spec.load(tmp_path / "spec.yaml").formulas] == ["total = `net (EUR)` + tax: #"]


def test_build_spec_template_comments_out_fd_with_measurement_key(tmp_path):
    table = build_addresses(400, 40)
    table["reading"] = [int(code[1:]) / 8 for code in table.pop("zip")]
    text = build_spec_template(run_detection(table).state, Spec(), {})
    (tmp_path / "spec.yaml").write_text(text)
    assert "# - reading -> town" in text
    assert Spec.load(tmp_path / "spec.yaml").fds == (FD(left=["town"], right="region"),)
