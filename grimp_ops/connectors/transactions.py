"""Publishes several tables, with one transaction for the targets in each database."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from grimp_ops.connectors.base import Destination, PublishReceipt, PublishRequest
from grimp_ops.spec import Database


class Publication(NamedTuple):
    destination: Destination
    request: PublishRequest


def publish_together(publications: Sequence[Publication]) -> list[PublishReceipt]:
    """Return a receipt for each of `publications`. Databases go first, because their constraints can reject rows."""
    receipts: dict[int, PublishReceipt] = {}
    for group in _group_by_database(publications):
        from grimp_ops.connectors.sql.connector import publish_in_transaction

        receipts |= dict(zip(group, publish_in_transaction(list(group.values())), strict=True))
    return [
        receipts[index] if index in receipts else destination.publish_table(request)
        for index, (destination, request) in enumerate(publications)
    ]


def check_together(publications: Sequence[Publication]) -> list[PublishReceipt]:
    """Raise InputError if `publish_together` would violate a constraint. Commit nothing, and return empty receipts."""
    for group in _group_by_database(publications):
        from grimp_ops.connectors.sql.connector import check_in_transaction

        check_in_transaction(list(group.values()))
    return [PublishReceipt({}) for _ in publications]


def _group_by_database(publications: Sequence[Publication]) -> list[dict[int, Publication]]:
    groups = defaultdict[object, dict[int, Publication]](dict)
    for index, publication in enumerate(publications):
        if isinstance(database := getattr(publication.destination, "database", None), Database):
            groups[database.build_connection_url()][index] = publication
    return list(groups.values())
