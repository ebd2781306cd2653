"""Renders a DetectionState as the commented spec that `grimp-ops init` prints."""

from collections.abc import Mapping
from typing import Any

import yaml

from grimp_ops.detect.formats import ColumnFormats
from grimp_ops.detect.state import DetectionState, MeasuredFD
from grimp_ops.impute.null_meanings import NullFinding
from grimp_ops.profile.column import ColumnProfile
from grimp_ops.spec import FD, Kind, Spec
from grimp_ops.statistics.fd_discovery import has_measurement_key

MIN_DECLARED_STRENGTH = 0.98  # heuristic, in mu+: a declared FD has a stronger prior, so a weaker FD stays a comment
MIN_DECLARED_FORMULA_STRENGTH = 0.95  # heuristic: a fraction of rows
EXCLUDED_SETTINGS = {"name", "source", "target", "key", "fds", "formulas", "columns", "workdir", "storage_options"}


def build_spec_template(state: DetectionState, spec: Spec, null_findings: Mapping[str, NullFinding]) -> str:
    """Return YAML for `Spec.load`. It has column names, and no cell values."""
    lines = [f"# Inferred from {state.record.row_count:,} rows. Review it before use."]
    settings = {key: value for key in ("name", "source", "target") if isinstance(value := getattr(spec, key), str)}
    settings |= spec.model_dump(mode="json", exclude_defaults=True, exclude=EXCLUDED_SETTINGS)
    lines += [f"{key}: {_format_value(value)}" for key, value in settings.items()]
    lines += ["", *_format_key(state, spec), "", *_format_fds(state), ""]
    lines += [*_format_formulas(state, spec), ""]
    lines += [
        "# A column may also have min, max, allowed, pattern, null_values, `fill: false` and `repair: false`.",
        "# null_means: `missing` fills a null where the value is very likely right, and `not_applicable` never does.",
        "# Less certain values are suggested in the ledger. `fill: estimates` writes them, as does a `tolerance`.",
        "# A declared number, date or boolean is a rule: a cell that does not parse is repaired, or else set to null.",
        "columns:" if state.columns else "columns: {}",
        *(_format_column(column, state, spec, null_findings.get(column.name)) for column in state.columns),
    ]
    return "\n".join(lines) + "\n"


def _format_value(value: Any) -> str:
    """Return `value` as YAML on one line."""
    text = yaml.safe_dump([value], default_flow_style=True, width=2**30, allow_unicode=True, sort_keys=False)
    if text.count("\n") > 1:
        text = yaml.safe_dump([value], default_flow_style=True, width=2**30, default_style='"')
    return text.strip()[1:-1]


def format_comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def choose_key(state: DetectionState) -> list[str]:
    """Return the first unique column that looks like an identifier, if there is one."""
    names = state.record.unique_column_names
    return [n for n in names if state.column_by_name[n].kind == Kind.CODE or n == state.columns[0].name][:1]


def _format_key(state: DetectionState, spec: Spec) -> list[str]:
    if spec.key:
        return [f"key: {_format_value(list(spec.key))}"]
    names = state.record.unique_column_names
    if key := choose_key(state):
        return ["# Unique in the sample.", f"key: {_format_value(key)}"]
    if names:
        return [
            "# Unique in the sample, but perhaps no identifier.",
            format_comment(f"key: {_format_value(names[:1])}"),
        ]
    return ["# No single column is unique.", "# key: []"]


def _format_fds(state: DetectionState) -> list[str]:
    def is_enabled(measured: MeasuredFD) -> bool:
        is_strong = measured.strength >= MIN_DECLARED_STRENGTH
        return measured.is_declared or (is_strong and not has_measurement_key(measured.fd, state.column_by_name))

    lines = [
        "# Rows with an equal left side have an equal right side. Strength is 0 for independence, 1 for an exact FD."
    ]
    lines.append("fds:" if any(map(is_enabled, state.fds)) else "fds: []")
    for measured in state.fds:
        line = (
            f"- {_format_fd(measured.fd)}  # strength {measured.strength:.2f}, {measured.violation_count:,} violations"
        )
        line += "" if measured.holds else ": it does not hold"
        lines.append(f"  {line if is_enabled(measured) else format_comment(line)}")
    return lines


def _format_formulas(state: DetectionState, spec: Spec) -> list[str]:
    """A declared formula flags every exception, so a discovered one with many exceptions stays a comment."""
    fitted_by_formula = {fitted.formula: fitted for fitted in state.formulas}
    lines, has_enabled = [], False
    for formula in dict.fromkeys([*spec.formulas, *fitted_by_formula]):
        line, is_enabled = f"- {_format_value(formula.text)}", formula in spec.formulas
        if fitted := fitted_by_formula.get(formula):
            line += f"  # in {fitted.strength:.1%} of rows"
            is_enabled |= fitted.strength >= MIN_DECLARED_FORMULA_STRENGTH
        lines.append(f"  {line if is_enabled else format_comment(line)}")
        has_enabled |= is_enabled
    header = "# Each formula gives any one of its columns from the others. Every run also discovers formulas."
    return [header, "formulas:" if has_enabled else "formulas: []", *lines]


def _format_fd(fd: FD) -> str:
    is_plain = all(n and "," not in n and "->" not in n and n == n.strip() for n in (*fd.left, fd.right))
    return _format_value(str(fd) if is_plain else {"left": list(fd.left), "right": fd.right})


def _format_column(column: ColumnProfile, state: DetectionState, spec: Spec, finding: NullFinding | None) -> str:
    rules = spec.get_column_spec(column.name).model_dump(exclude_defaults=True)
    rules = {key: list(value) if isinstance(value, tuple) else value for key, value in rules.items()}
    formats = state.get_detector_state("formats", dict[str, ColumnFormats]).get(column.name, ColumnFormats())
    # A declared kind would null the column's frequent tokens, or remove its unit.
    if "kind" not in rules and (formats.frequent_tokens or any(map(str.isalpha, column.number_format.suffix))):
        remarks = [f"{column.kind}, with words"]
    else:
        rules, remarks = rules | {"kind": column.kind.value}, []
    if finding and spec.get_null_meaning(column.name) == "auto":
        rules, remarks = rules | {"null_means": finding.meaning}, [*remarks, finding.evidence]
    comment = f"  {format_comment('; '.join(remarks))}" if remarks else ""
    return f"  {_format_value(column.name)}: {_format_value(rules)}{comment}"
