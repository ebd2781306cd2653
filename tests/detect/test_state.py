import json

import pytest
from pydantic import ValidationError
from upath import UPath

from grimp_ops.data.shards import Shards
from grimp_ops.detect.engine import detect_issues, fit_detectors
from grimp_ops.detect.state import STATE_FILE_NAME, DetectionState
from grimp_ops.errors import GrimpError
from grimp_ops.spec import Spec
from tests.detect.format1_table import FDS, build_table

FORMAT1_DIRECTORY = UPath(__file__).parent / "format1_findings"  # written by release 0.1 for build_table()


@pytest.fixture
def state_directory(tmp_path):
    fit_detectors(Shards([build_table()]), Spec(fds=FDS), UPath(tmp_path))
    return UPath(tmp_path)


def update_state_file(directory, **fields):
    path = directory / STATE_FILE_NAME
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_load_migrates_format1():
    state = DetectionState.load(FORMAT1_DIRECTORY)
    _, issues = detect_issues(build_table(), 0, state, Spec(fds=FDS))
    assert [str(fd) for fd in state.holding_fds] == FDS
    assert [str(formula) for formula in state.formulas] == ["total = net + tax"]
    assert [(issue["reason"], issue["proposal"]) for issue in issues.to_pylist()] == [
        ("fd_violation", "Z1259"),
        ("fd_violation", "Ashford"),
        ("typo", "Birmingham"),
        ("variant", "Carlisle"),
        ("disguised_null", None),
        ("format", "12"),
        ("outlier", None),
        ("formula", str(build_table()["net"][6].as_py() + build_table()["tax"][6].as_py())),
    ]


def test_load_rejects_later_format(state_directory):
    update_state_file(state_directory, format_version=3)
    with pytest.raises(GrimpError, match="format version 3"):
        DetectionState.load(state_directory)


def test_load_rejects_unknown_key(state_directory):
    update_state_file(state_directory, habits={})
    with pytest.raises(ValidationError, match="habits"):
        DetectionState.load(state_directory)
