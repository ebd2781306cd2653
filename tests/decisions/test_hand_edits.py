import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from grimp_ops.cli.commands import app
from grimp_ops.errors import InputError
from grimp_ops.pipeline import Run, collect_garbage, run_all
from grimp_ops.spec import Spec, Window
from tests.support.warehouses import SqliteFile

STOP_MESSAGE = r"1 cell\(s\) were edited by hand \(1 in 'city'\).*--adopt-edits.*--discard-edits"


def get_first_id(spec):
    return pq.read_table(spec.source)["line_id"][0].as_py()


def edit_csv(spec, city):
    frame = pd.read_csv(spec.target, dtype=str, keep_default_na=False)
    frame.loc[0, "city"] = city
    frame[::-1].to_csv(spec.target, index=False)


def read_city(spec):
    return pd.read_csv(spec.target).set_index("line_id").loc[get_first_id(spec), "city"]


@pytest.fixture
def csv_spec(warm_spec, tmp_path):
    spec = warm_spec.replace(target=tmp_path / "out/clean.csv")
    run_all(Run(spec))
    return spec


def test_run_stops_at_a_hand_edit_and_then_adopts_it(csv_spec, tmp_path):
    spec_path = tmp_path / "orders.yaml"
    spec_path.write_text(csv_spec.model_dump_json(exclude_defaults=True))
    edit_csv(csv_spec, "Conroe")
    collect_garbage(csv_spec, keep_days=0)
    edited = Path(csv_spec.target).read_bytes()
    with pytest.raises(InputError, match=STOP_MESSAGE) as error:
        run_all(Run(csv_spec))
    assert "Conroe" not in str(error.value)
    assert "would be adopted" in CliRunner().invoke(app, ["run", str(spec_path), "--adopt-edits", "--dry-run"]).output
    assert CliRunner().invoke(app, ["run", str(spec_path), "--dry-run"]).exit_code == 2
    assert Path(csv_spec.target).read_bytes() == edited

    assert "1 hand edit(s) were adopted" in CliRunner().invoke(app, ["run", str(spec_path), "--adopt-edits"]).output

    assert pd.read_parquet(run_all(Run(csv_spec)).changes).query("reason == 'decision'")["new_value"].tolist() == [
        "Conroe"
    ]
    edit_csv(csv_spec, "Waco")
    assert CliRunner().invoke(app, ["run", str(spec_path), "--discard-edits"]).exit_code == 0
    assert read_city(csv_spec) == "Conroe"
    assert len(list(Path(csv_spec.workdir).glob("*/published/*/*"))) == 1


def test_run_all_stops_at_an_added_row_and_restores_a_deleted_one(csv_spec):
    target = Path(csv_spec.target)
    lines = target.read_text().splitlines(keepends=True)
    target.write_text("".join([*lines, "999" + lines[1]]))
    with pytest.raises(InputError, match=r"1 row\(s\) and 0 column\(s\) were added by hand"):
        run_all(Run(csv_spec.replace_hand_edits("adopt")))
    target.write_text("".join(lines[:-1]))
    run_all(Run(csv_spec))
    assert target.read_text() == "".join(lines)


def test_run_all_stops_at_a_hand_edit_without_its_copy(csv_spec):
    edit_csv(csv_spec, "Conroe")
    shutil.rmtree(Path(csv_spec.workdir, "orders.store/published"))
    with pytest.raises(InputError, match=STOP_MESSAGE):  # the same rows are published again
        run_all(Run(csv_spec))
    shutil.rmtree(Path(csv_spec.workdir, "orders.store/published"))
    with pytest.raises(InputError, match=r"no copy of the rows.*--discard-edits"):
        run_all(Run(csv_spec.replace(min_confidence=0.1)))


def test_run_all_does_not_mistake_other_publications_for_edits(csv_spec, tmp_path):
    shutil.copytree(csv_spec.workdir, tmp_path / "other")
    run_all(Run(csv_spec.replace(workdir=tmp_path / "other", min_confidence=0.1)))
    run_all(Run(csv_spec))
    edit_csv(csv_spec, "Other")  # as format 1 publishes: other rows, and a ledger without a footer
    ledger_path = f"{csv_spec.target}.changes.parquet"
    pq.write_table(pq.read_table(ledger_path).replace_schema_metadata(), ledger_path)
    run_all(Run(csv_spec))
    assert read_city(csv_spec) != "Other"


def test_run_all_adopts_exactly_the_edited_cell_of_a_database(warm_spec, database):
    spec = warm_spec.replace(target={"url": database.url, "table": "clean"})
    run_all(Run(spec))
    database.run_sql(f"UPDATE clean SET city = 'Conroe' WHERE line_id = {get_first_id(spec)}")
    with pytest.raises(InputError, match=STOP_MESSAGE):
        run_all(Run(spec))
    run_all(Run(spec.replace_hand_edits("adopt")))
    assert database.run_sql("SELECT line_id, value FROM clean_decisions") == [(get_first_id(spec), "Conroe")]
    assert database.run_sql("SELECT count(*) FROM clean WHERE city = 'Conroe'") == [(1,)]


@pytest.mark.parametrize("strategy", ["merge", "partition"])
def test_run_all_tells_edits_from_source_changes_across_publications(tmp_path, strategy):
    database, source = SqliteFile(tmp_path / "db.sqlite"), tmp_path / "source.parquet"
    settings = {"publish": {"strategy": "merge"}} if strategy == "merge" else {"partition": "day"}
    target = {"url": database.url, "table": "clean"}
    spec = Spec(source=source, target=target, workdir=tmp_path / "work", key="id", model={"epochs": 1}, **settings)

    def publish_day(day, cities, mode=None):
        days = pa.array([f"2027-01-0{day}"] * 2).cast(pa.date32())
        pq.write_table(pa.table({"id": [10 * day, 10 * day + 1], "day": days, "city": cities}), source)
        run_all(Run(spec.replace_hand_edits(mode), window=spec.partition and Window.parse(f"2027-01-0{day}")))

    publish_day(1, ["a", "b"])
    database.run_sql("UPDATE clean SET city = 'edited' WHERE id = 10")
    publish_day(2, ["c", "d"])
    with pytest.raises(InputError, match=STOP_MESSAGE):
        publish_day(1, ["a", "changed"])
    publish_day(1, ["a", "changed"], "adopt")
    assert database.run_sql("SELECT city FROM clean ORDER BY id") == [("edited",), ("changed",), ("c",), ("d",)]
