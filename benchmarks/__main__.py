"""python -m benchmarks NAME [OPTIONS]: each prints its results as Markdown, and has its own --help."""

import argparse
from importlib import import_module

BENCHMARKS = {
    "imputation": "accuracy, time and peak memory beside MissForest, miceforest and LightGBM with lookups",
    "relational": "several tables with foreign keys, beside joins and aggregates with LightGBM",
    "ablation": "what each part of the default model adds to accuracy and NRMSE",
    "fills": "coverage, precision and calibration of the default settings",
    "formulas": "exact recovery of the columns that formulas determine",
    "latency": "`transform` of one row and of many, with a saved model",
    "paper": "the paper's experiments",
    "repair": "detection and repair on dirty tables",
    "learning": "repair after decisions on the rows that the product selects",
    "corruption": "repair of errors that are injected into clean tables",
    "batch_gate": "real days and injected faults that fail the batch gate",
    "nightly": "the repairs of daily runs beside those of a backfill",
    "scale": "time and memory of whole runs, up to ten million rows",
    "steps": "time and memory of extract, decisions, validation, publish and the report",
    "warehouse": "PostgreSQL beside psql, and a nightly partition",
    "formats": "Delta Lake, Iceberg, Polars and DuckDB beside Parquet",
    "interfaces": "the cost of each front end",
    "review": "the review page with a million ledger rows",
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:<12}{description}" for name, description in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME")
    parser.add_argument("options", nargs=argparse.REMAINDER, metavar="OPTIONS")
    arguments = parser.parse_args(argv)
    import_module(f"benchmarks.{arguments.name}").main(arguments.options)


if __name__ == "__main__":
    main()
