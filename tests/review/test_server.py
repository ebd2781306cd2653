import shutil
import socket
from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient

from grimp_ops.errors import InputError
from grimp_ops.pipeline import Run, run_all
from grimp_ops.review.server import create_app, serve_review
from grimp_ops.spec import Spec

ORIGIN = "http://127.0.0.1:8765"


class Reviewer:
    def __init__(self, spec):
        self.client = TestClient(create_app(spec, "secret"), ORIGIN, headers={"X-Review-Token": "secret"})
        self.path = f"/api/runs/{self.client.get('/api/runs').json()['runs'][0]['name']}"

    def get_json(self, path, **query):
        return self.client.get(f"{self.path}/{path}", params=query).raise_for_status().json()

    def post_json(self, path, **body):
        return self.client.post(f"{self.path}/{path}", json=body)

    def find_group_id(self, column, old_value):
        groups = self.get_json("groups", column=column)["groups"]
        return next(group["group_id"] for group in groups if group["old_value"] == old_value)


@pytest.mark.parametrize("path", ["/", "/api/runs", "/static/review.js"])
@pytest.mark.parametrize(
    ("token", "headers", "expected_status"),
    [
        ("secret", {"Origin": ORIGIN}, 200),
        ("", {}, 403),
        ("sécret", {}, 403),
        ("secret", {"Origin": "http://127.0.0.1:9"}, 403),
        ("secret", {"Host": "example.test"}, 403),
    ],
)
def test_create_app_needs_the_token_and_its_own_origin(tmp_path, path, token, headers, expected_status):
    client = TestClient(create_app(Spec(workdir=tmp_path), "secret"), ORIGIN)
    assert client.get(path, params={"token": token}, headers=headers).status_code == expected_status


def test_add_decisions_predicts_what_the_next_run_changes(spec_path):
    spec = Spec.load(spec_path)
    reviewer, before = Reviewer(spec), pd.read_parquet(spec.target)
    group_id = reviewer.find_group_id("city", "Housten")
    evidence = reviewer.get_json("evidence", group_id=group_id, row=3)
    assert evidence["matched_names"] == ["zip"]
    assert {row["values"][1] for row in evidence["evidence_rows"]} == {"a77"}
    assert (
        reviewer.post_json("decisions", group_id=group_id, verdict="reject", skipped_rows=[3]).json()["cell_count"] == 2
    )
    reviewer.post_json("decisions", group_id=reviewer.find_group_id("city", None), verdict="accept").raise_for_status()
    assert reviewer.get_json("groups")["effect"]["changed"] == {"city": 2}

    run_all(Run(spec))

    assert pd.read_parquet(spec.target).compare(before)["city", "self"].to_dict() == {0: "Housten", 6: "Housten"}
    reviewer = Reviewer(spec)
    assert reviewer.get_json("groups")["effect"]["changed"] == {}
    assert reviewer.post_json("withdrawals", decision_id=reviewer.get_json("decisions")[-1]["decision_id"]).json() == 1
    assert reviewer.get_json("groups")["effect"]["withdrawn"] == {"city": 1}


def test_add_decisions_of_two_reviewers_lose_nothing(spec_path):
    first, second = Reviewer(Spec.load(spec_path)), Reviewer(Spec.load(spec_path))
    group_id = first.find_group_id("city", "Housten")
    assert second.find_group_id("city", "Housten") == group_id
    saved = first.post_json("decisions", group_id=group_id, row=0, verdict="accept", author="first").json()
    assert second.post_json("decisions", group_id=group_id, row=0, verdict="reject").status_code == 409
    second.post_json("decisions", group_id=group_id, row=3, verdict="reject", author="second").raise_for_status()
    assert first.get_json("groups")["decision_count"] == 2
    first.post_json("withdrawals", decided_at=saved["decided_at"]).raise_for_status()
    second.get_json("groups")
    assert [decision["author"] for decision in second.get_json("decisions")] == ["second"]


@pytest.mark.parametrize(("value", "message"), [("old", "does not fit"), ("-1", "violates the rule")])
def test_add_decisions_rejects_a_value_that_would_fail_the_run(spec_path, value, message):
    reviewer = Reviewer(Spec.load(spec_path))
    response = reviewer.post_json(
        "decisions", group_id=reviewer.find_group_id("age", None), verdict="edit", value=value
    )
    assert (response.status_code, message in response.json()["error"]) == (400, True)
    assert not list(spec_path.parent.glob("out/*decisions*"))


def test_add_decisions_without_a_key_decides_by_value(spec_path):
    reviewer = Reviewer(Spec.load(spec_path).replace(key=()))
    reviewer.post_json("decisions", group_id=reviewer.find_group_id("city", "Housten"), verdict="reject")
    assert reviewer.get_json("groups")["effect"]["changed"] == {"city": 3}
    assert [(row["key"], row["source_value"]) for row in reviewer.get_json("decisions")] == [(None, "Housten")]


def test_list_groups_opens_a_run_of_format_1(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored_formats/format1.zip", tmp_path)
    groups = Reviewer(Spec(name="towns", workdir=tmp_path / "work", key="id")).get_json("groups", column="town")
    assert "Town 2" in [group["proposal"] for group in groups["groups"]]


def test_serve_review_names_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(InputError, match="another --port"):
        serve_review(Spec(workdir=tmp_path), listener.getsockname()[1], print)
