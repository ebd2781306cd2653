import json

import pytest
from pydantic import ValidationError
from upath import UPath

from grimp_ops.storage.artifacts import Manifest
from grimp_ops.storage.records import compute_digest, read_record, read_records, write_record


def write_format1_record(path, **fields):
    fields["format_version"] = 1
    path.write_text(json.dumps(fields | {"checksum": compute_digest(fields)}))


def test_read_record_verifies_checksum_and_migrates_format1(tmp_path):
    path = UPath(tmp_path / "manifest.json")
    write_format1_record(path, files={}, facts={"passed": False})
    assert read_record(path, Manifest) == Manifest(files={}, summary={"passed": False})
    path.write_text(path.read_text().replace("false", "true"))
    assert read_record(path, Manifest) is None


def test_read_record_rejects_unknown_key(tmp_path):
    write_format1_record(tmp_path / "manifest.json", files={}, unknown=1)
    with pytest.raises(ValidationError, match="unknown"):
        read_record(UPath(tmp_path / "manifest.json"), Manifest)


def test_read_records_skips_missing_and_corrupt_files(tmp_path):
    directory = UPath(tmp_path / "[a]")
    write_record(directory / "valid.json", Manifest(files={}))
    (directory / "corrupt.json").write_text("{")
    names = ["missing.json", "corrupt.json", "valid.json"]
    assert read_records(directory, names, Manifest) == {"valid.json": Manifest(files={})}
