"""The imputers by name. Each imports its libraries only in its own process."""

from collections.abc import Sequence

import pandas as pd

# Options of `architecture: paper`. Its default is GRIMP-FT: subword features, attention heads.
PAPER_VARIANTS = {
    "paper": {},
    "paper-embdi": {"features": "embdi"},
    "paper-random": {"features": "random"},
    "paper-linear": {"head": "linear"},
    "paper-gcn": {"convolution": "gcn"},
    "paper-focal": {"loss": "focal"},
    "paper-k-diagonal": {"attention": "diagonal"},
    "paper-k-target": {"attention": "target"},
    "paper-k-weak-diagonal": {"attention": "weak_diagonal"},
    "gnn-mc": {"features": "embdi", "head": "single"},
    "embdi-mc": {"features": "embdi", "head": "single", "convolution": "none"},
}
PEERS = ("missforest", "funforest", "fd-repair", "mode", "miceforest", "lightgbm", "lightgbm-lookups")
METHODS = ("grimp_ops", *PEERS, *PAPER_VARIANTS)


def impute_table(method: str, table: pd.DataFrame, fds: Sequence[str] = ()) -> pd.DataFrame:
    import grimp_ops

    if method not in PEERS:
        model = {"architecture": "paper", **PAPER_VARIANTS[method]} if method in PAPER_VARIANTS else {}
        return grimp_ops.GrimpImputer(fds=list(fds), model=model).fit_transform(table)
    if method in ("missforest", "funforest"):
        from grimp_ops.evaluate.baselines import impute_funforest

        return impute_funforest(table, grimp_ops.Spec(fds=fds).fds if method == "funforest" else ())
    if method in ("fd-repair", "mode"):
        from grimp_ops.evaluate.baselines import impute_fd_repair, impute_mode_or_mean

        return impute_mode_or_mean(table) if method == "mode" else impute_fd_repair(table, grimp_ops.Spec(fds=fds).fds)
    from benchmarks import peers

    return (
        peers.impute_with_miceforest(table)
        if method == "miceforest"
        else peers.impute_with_lightgbm(table, use_lookups=method != "lightgbm")
    )
