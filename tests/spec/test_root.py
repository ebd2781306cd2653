import pytest

from grimp_ops import InputError, Spec
from grimp_ops.spec import FD


def test_load_resolves_paths_and_equals_python_spec(tmp_path):
    (tmp_path / "my orders.yaml").write_text("source: data/in.csv\nkey: id\nfds: ['a, b -> c, d']\n")
    fds = [FD(left=("a", "b"), right="c"), {"left": ["a", "b"], "right": "d"}]
    expected = Spec(name="my_orders", source=tmp_path / "data/in.csv", workdir=tmp_path / ".grimp", key=["id"], fds=fds)
    assert Spec.load(tmp_path / "my orders.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sorce: a.csv", "unknown key 'sorce'. Did you mean 'source'?"),
        ("columns: {a: {alowed: [1]}}", "columns.a: unknown key 'alowed'. Did you mean 'allowed'?"),
        ("fds: [a => b]", "not of the form"),
        ("fds: ['a, -> b']", "lacks a column name"),
        ("file: {header_row: 0}", "file.header_row"),
        ("fds: [a -> a]", "on both sides"),
        ("min_confidence: 80", "min_confidence"),
        ("columns: {a: {tolerance: -1}}", "columns.a.tolerance: '-1' is not a non-negative number"),
        ("- a list", "must be a mapping"),
        ("source: {url: 'postgresql://me:secret@host", "not valid YAML at line 1"),
    ],
)
def test_load_explains_invalid_spec(tmp_path, text, message):
    (tmp_path / "spec.yaml").write_text(text)
    with pytest.raises(InputError) as error:
        Spec.load(tmp_path / "spec.yaml")
    assert message in str(error.value)
    assert "secret" not in str(error.value)


def test_check_columns_suggests_nearest_name():
    with pytest.raises(InputError, match=r"'ZIP' in the FD 'ZIP -> city'\. Did you mean 'zip'"):
        Spec(fds=["ZIP -> city"]).check_columns(["zip", "city"])


def test_load_accepts_header_row_none(tmp_path):
    (tmp_path / "spec.yaml").write_text("file: {header_row: none}")
    assert Spec.load(tmp_path / "spec.yaml").file.header_row == "none"


def test_is_protected_column_covers_key_and_partition():
    spec = Spec(key="id", partition="day")
    assert [name for name in ("id", "day", "amount") if spec.is_protected_column(name)] == ["id", "day"]
