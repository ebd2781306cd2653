"""The parts of dbt's `manifest.json` that describe relations and their tests."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from grimp_ops.errors import InputError, suggest_name

_RELATION_TYPES = ("model", "seed", "snapshot", "source")


class Constraint(BaseModel):
    type: str
    columns: list[str] = []  # of a constraint on the model


class Column(BaseModel):
    quote: bool | None = None
    constraints: list[Constraint] = []


class GenericTest(BaseModel):
    name: str
    namespace: str | None = None
    kwargs: dict[str, Any] = {}


class Node(BaseModel):
    """A model, seed, snapshot, source or test."""

    unique_id: str
    resource_type: str
    name: str
    source_name: str | None = None
    database: str | None = None
    schema_name: str | None = Field(None, alias="schema")
    alias: str | None = None
    identifier: str | None = None  # a source's alias
    relation_name: str | None = None  # None for an ephemeral model
    columns: dict[str, Column] = {}
    constraints: list[Constraint] = []
    config: dict[str, Any] = {}
    depends_on: dict[str, Any] = {}
    test_metadata: GenericTest | None = None
    attached_node: str | None = None

    @property
    def selector(self) -> str:
        """The node's name in `--select`."""
        return f"{self.source_name}.{self.name}" if self.source_name else self.name

    @property
    def parent_ids(self) -> list[str]:
        return list(self.depends_on.get("nodes", ()))


class Metadata(BaseModel):
    dbt_schema_version: str = Field(pattern="manifest")
    adapter_type: str | None = None
    project_name: str | None = None


class Manifest(BaseModel):
    metadata: Metadata
    nodes: dict[str, Node]
    sources: dict[str, Node] = {}

    def get_node(self, unique_id: str) -> Node:
        return self.nodes.get(unique_id) or self.sources[unique_id]

    def find_relation(self, selector: str) -> Node:
        """Return the node with the name, `source.table` or unique id `selector`. A model precedes a source."""
        nodes = [n for n in (*self.nodes.values(), *self.sources.values()) if n.resource_type in _RELATION_TYPES]
        if selector.startswith("source:"):
            nodes, selector = list(self.sources.values()), selector.removeprefix("source:")
        matches = [node for node in nodes if selector in (node.selector, node.unique_id)]
        matches = matches or [node for node in nodes if node.name == selector]
        if not matches:
            suggestion = suggest_name(selector, (node.selector for node in nodes))
            raise InputError(f"The manifest has no model, seed, snapshot or source {selector!r}.{suggestion}")
        if len(matches) > 1:
            raise InputError(f"{selector!r} is ambiguous. Select one of {', '.join(n.unique_id for n in matches)}.")
        if not matches[0].relation_name:
            raise InputError(f"The model {selector!r} is ephemeral, so it has no table or view to read.")
        return matches[0]

    def list_tests(self, relation: Node) -> Iterator[Node]:
        """Yield the generic tests that are declared on `relation`, in the order of their ids."""
        for _, node in sorted(self.nodes.items()):
            if node.test_metadata and relation.unique_id in node.parent_ids:
                # A source's test has no `attached_node`, and names the source in its argument `model`.
                source_call = f"source('{relation.source_name}', '{relation.name}')"
                if node.attached_node == relation.unique_id or source_call in node.test_metadata.kwargs.get(
                    "model", ""
                ):
                    yield node


def read_manifest(path: Path) -> Manifest:
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. `dbt parse` writes target/manifest.json.") from None
    except ValidationError:
        raise InputError(f"{path} is not a dbt manifest. `dbt parse` writes target/manifest.json.") from None
