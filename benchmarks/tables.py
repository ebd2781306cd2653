"""Command line options that select tables, and the table reader."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import pandas as pd

from grimp_ops.errors import suggest_name


def parse_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def parse_rates(text: str) -> list[float]:
    return [float(rate) for rate in parse_names(text)]


def build_table_parser(name: str, description: str | None) -> ArgumentParser:
    parser = ArgumentParser(prog=f"python -m benchmarks {name}", description=description)
    parser.add_argument("directory", type=Path, help="a directory of CSV and Parquet tables")
    parser.add_argument("--tables", type=parse_names, help="their names, with commas between (default: all)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the hidden cells")
    return parser


def add_scoring_options(parser: ArgumentParser) -> None:
    parser.add_argument("--codes", type=parse_names, default=[], help="numeric columns to leave out of NRMSE")
    parser.add_argument("--fd", action="append", default=[], help="'TABLE: zip -> city'; repeatable")
    parser.add_argument("--fds", type=Path, help="a file of such lines")


def find_tables(directory: Path, table_names: list[str] | None) -> list[Path]:
    """Return the paths, smallest table first, so that a larger table does not inflate a later peak memory."""
    path_by_name = {path.stem: path for path in directory.glob("*") if path.suffix in (".csv", ".parquet")}
    for name in table_names or ():
        if name not in path_by_name:
            raise SystemExit(f"There is no table {name!r} in {directory}.{suggest_name(name, path_by_name)}")
    if not path_by_name:
        raise SystemExit(f"There is no CSV or Parquet table in {directory}.")
    return sorted(
        (path_by_name[name] for name in table_names or sorted(path_by_name)), key=lambda path: load_table(path).size
    )


def list_table_fds(path: Path, options: Namespace) -> tuple[str, ...]:
    lines = [*options.fd, *(options.fds.read_text().splitlines() if options.fds else ())]
    parts = [line.partition(":") for line in lines]
    return tuple(fd.strip() for table, _, fd in parts if table.strip() == path.stem)


def load_table(path: Path) -> pd.DataFrame:
    """Read a table. Only an empty field is null: `NA` and `None` can be values."""
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, keep_default_na=False, na_values=[""])
