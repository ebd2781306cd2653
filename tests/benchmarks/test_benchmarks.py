import sys

import pandas as pd
import pytest

from benchmarks import paper, protocol
from benchmarks.__main__ import main
from benchmarks.ablation import ABLATIONS
from benchmarks.methods import PAPER_VARIANTS
from benchmarks.missingness import PATTERNS, add_typos
from benchmarks.resource_usage import run_command
from grimp_ops.demo import generate
from grimp_ops.spec import ModelSpec


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    for seed, names in enumerate((["sku", "category"], ["city", "state"], ["status", "weight_class"])):
        table = generate(300, seed=seed).truth.select([*names, "unit_price", "customer_id"])
        table.to_pandas().to_csv(directory / f"{names[0]}.csv", index=False)
    return directory


def read_last_row(capsys):
    return [cell.strip() for cell in capsys.readouterr().out.strip().splitlines()[-1].strip("|").split("|")]


def test_imputation_benchmark_prints_table(directory, capsys):
    main(["imputation", str(directory), "--tables", "sku", "--methods", "mode", "--codes", "customer_id"])
    table, method, accuracy, error, _, megabytes = read_last_row(capsys)
    assert (table, method) == ("**all**", "mode")
    assert 0 < float(accuracy) < 0.5 < float(error) < 1.5
    assert int(megabytes) > 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["miceforest", "lightgbm", "lightgbm-lookups", "grimp_ops"])
def test_score_task_exceeds_mode_accuracy(directory, method):
    task = protocol.Task(directory / "sku.csv", 0.1)
    assert protocol.score_task(method, task, ()).accuracy > protocol.score_task("mode", task, ()).accuracy + 0.2


def test_fills_benchmark_prints_summary(directory, capsys):
    main(["fills", str(directory), "--tables", "sku", "--fd", "sku: sku -> category", "--rate", "0.1"])
    _, hidden, _, right, confidence, recovered, *_ = read_last_row(capsys)
    assert 40 < int(hidden) < 130
    assert min(float(right), float(confidence)) > 0.95
    assert float(recovered) > 0.2


def test_latency_benchmark_prints_timings(directory, capsys):
    main(["latency", str(directory), "--tables", "sku", "--rows", "50"])
    assert read_last_row(capsys)[:2] == ["sku", "4"]


def test_paper_benchmark_prints_every_experiment(directory, capsys, monkeypatch):
    """The mode replaces the methods, which have their own tests and would take minutes."""
    requested = []

    def run_mode(method, tasks, codes):
        requested.extend((method, task) for task in tasks)
        return {task: protocol.score_task("mode", task, codes) for task in tasks}

    monkeypatch.setattr(paper, "run_method", run_mode)
    main(["paper", str(directory), "--rates", "0.2", "--small", "sku", "--fd", "city: city -> state"])
    printed = capsys.readouterr().out
    assert all(title in printed for title in ("Table 2", "Table 3", "Table 4", "Ablations", "Typos", "not at random"))
    assert len(requested) == len(set(requested))
    assert {task.fds for method, task in requested if method == "funforest"} == {("city -> state",)}


@pytest.mark.parametrize("variant", PAPER_VARIANTS)
def test_paper_variant_is_valid_model_spec(variant):
    assert ModelSpec(architecture="paper", **PAPER_VARIANTS[variant]).architecture == "paper"


def test_patterns_hide_equal_fractions_of_different_cells():
    table = pd.DataFrame({"up": range(10_000), "down": range(10_000, 0, -1)})
    hidden = {name: pattern(table, 0.2, 0)["up"] for name, pattern in PATTERNS.items()}
    assert [cells.mean() for cells in hidden.values()] == pytest.approx([0.2] * 3, abs=0.015)
    assert [table["up"][cells].mean() for cells in hidden.values()] == pytest.approx([5000, 3333, 6667], rel=0.05)


def test_add_typos_corrupts_requested_fraction():
    table = pd.DataFrame({"word": ["word"] * 2000, "number": 1})
    assert (add_typos(table, 0.1, 0) != table).mean().tolist() == pytest.approx([0.1, 0], abs=0.02)


def test_run_command_measures_peak_memory():
    _, usage = run_command([sys.executable, "-c", "import time; held = b'x' * 100_000_000; time.sleep(0.3)"])
    assert 100 < usage.peak_mb < 200


def test_ablation_benchmark_shows_the_loss_of_each_part(tmp_path, capsys):
    """Only a lookup can predict a column with more values than a head has classes."""
    customers = [(f"customer-{index % 100}", f"name-{index % 100}") for index in range(600)]
    pd.DataFrame(customers, columns=["customer", "name"]).to_csv(tmp_path / "customers.csv", index=False)
    main(["ablation", str(tmp_path)])
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[4:-1]]
    use_counts, points_lost = ({row[0]: float(row[index]) for row in rows} for index in (1, 4))
    assert list(use_counts) == ["nothing", *ABLATIONS]
    assert use_counts["trees"] == points_lost["trees"] == 0
    assert use_counts["neighbor statistics"] == 1
    assert points_lost["neighbor statistics"] > 1
