"""Accuracy and NRMSE of the default model with each of its parts disabled in turn."""

import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple
from unittest.mock import patch

import pandas as pd

from benchmarks.markdown import print_table
from benchmarks.protocol import Task, score_fills
from benchmarks.tables import add_scoring_options, build_table_parser, find_tables, list_table_fds, load_table
from grimp_ops import GrimpImputer
from grimp_ops.evaluate.metrics import sample_holdout_mask
from grimp_ops.model import trainer
from grimp_ops.model.experts.base import EXPERT_REGISTRY
from grimp_ops.model.networks.base import ModelStructure
from grimp_ops.model.networks.features import TextEncoder
from grimp_ops.model.networks.ridge import RidgeEnsemble

FULL_MODEL = "nothing"
HEADER = ("disabled", "tables that use it", "accuracy", "NRMSE", "points lost", "NRMSE added")


class Ablation(NamedTuple):
    is_used: Callable[[ModelStructure], bool]
    disable_part: Callable[[], AbstractContextManager[object]]


def _build_expert_ablation(kind: str) -> Ablation:
    return Ablation(
        lambda structure: any(expert.kind == kind for experts in structure.experts for expert in experts),
        lambda: patch.object(EXPERT_REGISTRY.load_factory(kind), "fit_experts", return_value={}),
    )


ABLATIONS = {
    "message passing": Ablation(
        lambda structure: structure.convolution is not None,
        lambda: patch.object(trainer, "fit_convolution", return_value=None),
    ),
    "trigram features": Ablation(
        lambda structure: bool(structure.text_encoders),
        lambda: patch.object(TextEncoder, "fit_encoders", return_value=[]),
    ),
    "neighbor statistics": _build_expert_ablation("group_lookup"),
    "linear experts": _build_expert_ablation("linear"),
    "trees": _build_expert_ablation("boosted_trees"),
    "ridge ensemble": Ablation(
        lambda structure: structure.ridge is not None,
        lambda: patch.object(RidgeEnsemble, "fit_ensemble", return_value=None),
    ),
}


def main(argv: list[str]) -> None:
    parser = build_table_parser("ablation", __doc__)
    add_scoring_options(parser)
    parser.add_argument("--rate", type=float, default=0.2, help="the fraction of cells to hide")
    options = parser.parse_args(argv)
    records = []
    for path in find_tables(options.directory, options.tables):
        task = Task(path, options.rate, options.seed, list_table_fds(path, options))
        for part, is_used, accuracy, nrmse in score_ablations(task, options.codes):
            print(path.stem, part, f"{accuracy:.4f} {nrmse:.4f}", file=sys.stderr, flush=True)
            records.append((part, is_used, accuracy, nrmse))
    scores = pd.DataFrame(records, columns=["part", "is_used", "accuracy", "nrmse"]).groupby("part", sort=False)
    summary = scores.agg({"is_used": "sum", "accuracy": "mean", "nrmse": "mean"})
    _, full_accuracy, full_nrmse = summary.loc[FULL_MODEL]
    rows = [
        [part, count, accuracy, nrmse, f"{100 * (full_accuracy - accuracy):.2f}", f"{nrmse / full_nrmse - 1:.1%}"]
        for part, count, accuracy, nrmse in summary.itertuples()
    ]
    print_table(HEADER, rows, f"Ablations, {options.rate:.0%} hidden")


def score_ablations(task: Task, codes: Collection[str]) -> Iterator[tuple[str, bool, float, float]]:
    """Yield each part's name, whether the full model uses it, and the accuracy and the NRMSE without it."""
    truth = load_table(task.path)
    hidden = sample_holdout_mask(truth, task.rate, task.seed)
    masked, imputer = truth.mask(hidden), GrimpImputer(fds=list(task.fds))
    full_scores = score_fills(truth, imputer.fit_transform(masked), hidden, codes)
    structure = imputer.model_.structure
    yield FULL_MODEL, True, *full_scores
    for part, ablation in ABLATIONS.items():
        if ablation.is_used(structure):
            with ablation.disable_part():
                filled = imputer.fit_transform(masked)
            yield part, True, *score_fills(truth, filled, hidden, codes)
        else:
            yield part, False, *full_scores
