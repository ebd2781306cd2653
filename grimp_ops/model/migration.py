"""Converts the files of a format 1 model to the current format, in memory."""

from collections.abc import Mapping

from grimp_ops.storage.migrations import Fields, rename_keys

FORMAT1_NEIGHBOR_DIRECTORY = "votes"

_WEIGHT_NAMES = {"gate_shared": "shared_gates", "gate_own": "column_gates"}
_TRAINING_BUFFER_NAME = "recent_error"
_SCORE_KEYS = {"held_out": "holdout_count", "leaned_on": "attention_weights"}
_ENCODER_KEYS = {
    "scale": "scaler",
    "ordered": "is_ordered",
    "distinct": "distinct_count",
    "tokens": "token_ids",
    "classes": "class_ids",
    "sizes": "class_sizes",
    "shares": "within_class_probabilities",
    "centres": "class_means",
}
_SCALER_KEYS = {"low": "minimum", "high": "maximum", "cuts": "class_bounds"}
_LOOKUP_KEYS = {
    "sources": "group_key",
    "exact": "predicts_values",
    "binding": "overrides_missingness",
    "partial": "is_pruned",
}
_GROUP_KEY_KEYS = {"column": "column_index", "width": "bin_width"}
_LINEAR_KEYS = {"terms": "input_indexes", "in_logs": "is_logarithmic"}
_TREES_KEYS = {"terms": "input_indexes", "formulas": "linear_experts", "text": "booster_text"}
_RIDGE_KEYS = {"starts": "feature_offsets", "shares": "feature_means", "say": "blend_weight"}
_RULE_KEYS = {"column": "column_index", "given": "preconditions"}


def migrate_weight_names[Tensor](tensor_by_name: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename the network's format 1 weights. Current names pass through."""
    return rename_keys({n: t for n, t in tensor_by_name.items() if n != _TRAINING_BUFFER_NAME}, _WEIGHT_NAMES)


def migrate_summary(fields: Fields) -> Fields:
    # Format 1 wrote a loss that is not finite as null.
    losses = [float("nan") if loss is None else loss for loss in fields["curve"]]
    return {
        "quality": fields["quality"],
        "loss_history": losses,
        "columns": _rename_each(fields["columns"], _SCORE_KEYS),
    }


def migrate_model(fields: Fields) -> Fields:
    state, layout = fields["knowledge"], fields["knowledge"]["layout"]
    encoders = _rename_each(layout["codings"], _ENCODER_KEYS)
    for encoder in encoders:
        if scaler := encoder["scaler"]:
            del scaler["usual_range"]
            encoder["scaler"] = rename_keys(scaler, _SCALER_KEYS) | {"is_skewed": False}
    messages, nodes = layout["messages"], layout["messages"]["inboxes"]
    value_sums = {
        "column_indexes": [column["column"] for column in nodes],
        "node_ids": [column["nodes"] for column in nodes],
        "sums": [column["sums"] for column in nodes],
        "row_hashes": messages["senders"],
    }
    fixed_messages = {"value_sums": value_sums, "projection": messages["directions"], "row_mean": messages["centre"]}
    return {
        "structure": {
            "settings": layout["settings"],
            "columns": layout["columns"],
            "encoders": encoders,
            "experts": [_migrate_experts(panel) for panel in layout["panels"]],
            "text_encoders": [
                {"column_index": column["column"], "projection": column["spelling"], "mean": column["spelling_mean"]}
                for column in nodes
            ],
            "fixed_messages": fixed_messages if nodes else None,
            "ridge": layout["ridge"] and rename_keys(layout["ridge"], _RIDGE_KEYS),
            "fds": layout["fds"],
        },
        "calibrations": list(map(_migrate_calibration, state["calibrations"])),
        "missingness": list(map(_migrate_missingness, state["emptiness"])),
    }


def _migrate_calibration(fields: Fields) -> Fields:
    scaling = {"slope": fields["slope"], "offset": fields["offset"]}
    return {"scaling": scaling, "lower_quantile": fields["below"], "upper_quantile": fields["above"]}


def _migrate_missingness(fields: Fields) -> Fields:
    return {
        "null_fraction": fields["share"],
        "rules": _rename_each(fields["rules"], _RULE_KEYS),
        "is_clustered": fields["by_group"],
        "predictor_indexes": [rule["column"] for rule in fields["rules"] if fields["mostly_by_rule"]],
    }


def _migrate_experts(panel: Fields) -> list[Fields]:
    """The order of the experts is the order of their weights, and it salts their group ids."""
    experts = [
        lookup | {"kind": "group_lookup", "group_key": _rename_each(lookup["group_key"], _GROUP_KEY_KEYS)}
        for lookup in _rename_each(panel["voters"], _LOOKUP_KEYS)
    ]
    experts += [linear | {"kind": "linear"} for linear in _rename_each(panel["formulas"], _LINEAR_KEYS)]
    if panel["trees"]:
        trees = rename_keys(panel["trees"], _TREES_KEYS)
        trees["linear_experts"] = _rename_each(trees["linear_experts"], _LINEAR_KEYS)
        experts.append(trees | {"kind": "boosted_trees"})
    return experts


def _rename_each(records: list[Fields], new_name_by_old_name: Mapping[str, str]) -> list[Fields]:
    return [rename_keys(record, new_name_by_old_name) for record in records]
