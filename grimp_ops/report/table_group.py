"""The report of a spec with `tables`: an overview, and the report of each table in a frame."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Template

from grimp_ops.data.schemas import Action
from grimp_ops.spec.foreign_keys import ForeignKey


class TableSection(NamedTuple):
    name: str
    is_cleaned: bool  # otherwise it is only evidence
    summary: Mapping[str, Any]  # the fields of its last step's result
    page: str | None


def render_group_report(
    name: str, run_id: str, foreign_keys: Sequence[ForeignKey], sections: Sequence[TableSection], error: str | None
) -> str:
    template = Template(files(__package__).joinpath("templates/tables.html").read_text("utf-8"), autoescape=True)
    actions = [action.value for action in Action]
    return template.render(
        name=name, run_id=run_id, foreign_keys=foreign_keys, sections=sections, error=error, actions=actions
    )
