"""The paper's experiments. `architecture: paper` is slow, so it runs on the --small tables only."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from benchmarks.markdown import print_table
from benchmarks.methods import PAPER_VARIANTS
from benchmarks.missingness import PATTERNS
from benchmarks.protocol import SCORE_HEADER, Score, Task, aggregate_scores, run_method
from benchmarks.tables import (
    add_scoring_options,
    build_table_parser,
    find_tables,
    list_table_fds,
    load_table,
    parse_names,
    parse_rates,
)
from grimp_ops.evaluate.metrics import FrequencyStatistics, average_frequency_statistics, compute_frequency_statistics

EXPERIMENTS = ("missing", "heads", "ablations", "fds", "typos", "correlation", "patterns")
Cases = dict[str, list[Task]]  # the tasks of each result row, by the row's label


def main(argv: list[str]) -> None:
    parser = build_table_parser("paper", __doc__)
    add_scoring_options(parser)
    parser.add_argument("--experiments", type=parse_names, default=EXPERIMENTS, help=f"of {', '.join(EXPERIMENTS)}")
    parser.add_argument("--small", type=parse_names, help="default: the three smallest tables")
    parser.add_argument("--rates", type=parse_rates, default="0.05,0.2,0.5", help="for missing, heads and fds")
    parser.add_argument("--peers", type=parse_names, default="missforest,mode", help="for missing, typos and patterns")
    options = parser.parse_args(argv)
    if unknown := set(options.experiments) - set(EXPERIMENTS):
        parser.error(f"unknown experiments: {', '.join(sorted(unknown))}")
    experiments = Experiments(options)
    for name in options.experiments:
        getattr(experiments, f"run_{name}")()


class Experiments:
    def __init__(self, options: Namespace) -> None:
        self.options = options
        self.tables = find_tables(options.directory, options.tables)
        self.small = find_tables(options.directory, options.small) if options.small else self.tables[:3]
        self.default_and_peers = ["grimp_ops", *options.peers]
        self._scores: dict[str, dict[Task, Score]] = {}

    def run_missing(self) -> None:
        self._print_experiment("Missing cells", self.default_and_peers, self._build_cases_by_rate(self.tables))
        self._print_experiment(
            "Missing cells", ["grimp_ops", "paper", "paper-embdi"], self._build_cases_by_rate(self.small)
        )

    def run_heads(self) -> None:
        self._print_experiment(
            "Attention against linear heads (Table 2)", ["paper", "paper-linear"], self._build_cases_by_rate(self.small)
        )

    def run_ablations(self) -> None:
        self._print_experiment(
            "Ablations and variants", list(PAPER_VARIANTS), {"20% hidden": self._build_tasks(self.small, 0.2)}
        )

    def run_fds(self) -> None:
        cases = {
            f"{path.stem}, {rate:.0%} hidden": [Task(path, rate, self.options.seed, fds)]
            for path in self.tables
            for rate in self.options.rates
            if (fds := list_table_fds(path, self.options))
        }
        if cases:
            self._print_experiment(
                "Given FDs (Table 3)", ["fd-repair", "missforest", "funforest", "paper", "grimp_ops"], cases
            )
        else:
            print("Table 3 needs FDs: give --fd or --fds.\n")

    def run_typos(self) -> None:
        for methods, tables in ((self.default_and_peers, self.tables), (["paper"], self.small)):
            tasks = self._build_tasks(tables, 0.05)
            cases = {"no typos": tasks, "10% typos": [task._replace(typos=0.1) for task in tasks]}
            self._print_experiment("Typos, with 5% hidden", methods, cases)

    def run_correlation(self) -> None:
        tasks = self._build_tasks(self.tables, 0.5)
        scores = self._score_method("grimp_ops", tasks)
        shapes = [
            average_frequency_statistics(compute_frequency_statistics(column) for _, column in load_table(path).items())
            for path in self.tables
        ]
        measures = pd.DataFrame(map(dict, shapes), [path.stem for path in self.tables], dtype=float)
        measures["accuracy"] = [scores[task].accuracy for task in tasks]
        pearson = measures.corr()["accuracy"][list(FrequencyStatistics.model_fields)]
        print_table(
            ["table", "skew", "kurtosis", "F+", "N+", "accuracy"],
            [*measures.itertuples(), ["**correlation with accuracy**", *pearson, None]],
            "Value frequencies and accuracy, with 50% hidden (Table 4)",
        )

    def run_patterns(self) -> None:
        tasks = self._build_tasks(self.tables, 0.2)
        cases = {pattern: [task._replace(pattern=pattern) for task in tasks] for pattern in PATTERNS}
        self._print_experiment("Missing not at random, with 20% hidden", self.default_and_peers, cases)

    def _build_tasks(self, tables: Sequence[Path], rate: float) -> list[Task]:
        return [Task(path, rate, self.options.seed) for path in tables]

    def _build_cases_by_rate(self, tables: Sequence[Path]) -> Cases:
        return {f"{rate:.0%} hidden": self._build_tasks(tables, rate) for rate in self.options.rates}

    def _score_method(self, method: str, tasks: Sequence[Task]) -> dict[Task, Score]:
        """Return the scores of `method`. A task that several experiments share runs once."""
        scores = self._scores.setdefault(method, {})
        if pending := [task for task in tasks if task not in scores]:
            scores |= run_method(method, pending, self.options.codes)
        return scores

    def _print_experiment(self, title: str, methods: Sequence[str], cases: Cases) -> None:
        tasks = [task for case in cases.values() for task in case]

        def generate_rows() -> Iterator[list[object]]:
            for method in methods:
                scores = self._score_method(method, tasks)
                for label, case in cases.items():
                    yield [method, label, *aggregate_scores([scores[task] for task in case]).format_cells()]

        tables = ", ".join(sorted({task.path.stem for task in tasks}))
        print_table(["method", "case", *SCORE_HEADER], generate_rows(), f"{title}: {tables}")
