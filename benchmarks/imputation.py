"""Accuracy, NRMSE, time and peak memory of each method on each table, with cells hidden at random."""

from benchmarks.markdown import print_table
from benchmarks.methods import METHODS
from benchmarks.protocol import SCORE_HEADER, Task, aggregate_scores, run_method
from benchmarks.tables import (
    add_scoring_options,
    build_table_parser,
    find_tables,
    list_table_fds,
    parse_names,
    parse_rates,
)


def main(argv: list[str]) -> None:
    parser = build_table_parser("imputation", __doc__)
    add_scoring_options(parser)
    default = "grimp_ops,missforest,miceforest,lightgbm-lookups"
    parser.add_argument("--methods", type=parse_names, default=default, help=f"of {', '.join(METHODS)}")
    parser.add_argument("--rates", type=parse_rates, default="0.2", help="the fractions of cells to hide")
    options = parser.parse_args(argv)
    if unknown := set(options.methods) - set(METHODS):
        parser.error(f"unknown methods: {', '.join(sorted(unknown))}")
    paths = find_tables(options.directory, options.tables)
    tasks = [Task(path, rate, options.seed, list_table_fds(path, options)) for path in paths for rate in options.rates]
    scores = {method: run_method(method, tasks, options.codes) for method in options.methods}
    for rate in options.rates:
        rate_tasks = sorted(task for task in tasks if task.rate == rate)
        rows = [
            [task.path.stem, method, *scores[method][task].format_cells()] for task in rate_tasks for method in scores
        ]
        rows += [
            ["**all**", method, *aggregate_scores([scores[method][t] for t in rate_tasks]).format_cells()]
            for method in scores
        ]
        print_table(["table", "method", *SCORE_HEADER], rows, f"{rate:.0%} hidden")
