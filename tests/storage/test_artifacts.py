import json
import stat
from uuid import uuid4

import pyarrow as pa
import pytest

from grimp_ops.errors import GrimpError
from grimp_ops.spec import Spec
from grimp_ops.storage.artifacts import ArtifactStore, ArtifactWriter, CorruptArtifactError

TABLE = pa.table({"a": [1, 2, 3]})


@pytest.fixture(params=["disk", "memory", "s3"])
def store(request, tmp_path):
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        return ArtifactStore(Spec(workdir=f"{s3.create_bucket()}/work", storage_options=s3.storage_options))
    return ArtifactStore(Spec(workdir=tmp_path if request.param == "disk" else f"memory://{uuid4().hex}"))


def store_artifact(store, **fields):
    writer = store.create_writer("step", "fingerprint")
    writer.write_shard(0, table=TABLE)
    store.commit_artifact(writer.build_artifact(**fields))
    return store.open_artifact(writer.name)


def test_commit_artifact_makes_artifact_visible(store):
    writer = store.create_writer("step", "fingerprint")
    writer.write_shard(0, table=TABLE)
    assert not list(store.list_attempts("step", "fingerprint"))
    store.commit_artifact(writer.build_artifact())
    (artifact,) = store.list_attempts("step", "fingerprint")
    assert artifact.read_shard("table", 0) == artifact.open_shards("table").read_shard(0) == TABLE


def test_digest_depends_on_content_only(store):
    first, second, other = store_artifact(store), store_artifact(store), store_artifact(store, details={"a": 1})
    assert first.name != second.name
    assert first.digest == second.digest != other.digest


@pytest.mark.parametrize(
    "read", [lambda a: a.read_shard("table", 0), lambda a: a.open_shards("table"), lambda a: a.get_verified_path()]
)
def test_artifact_accessors_reject_modified_file(store, read):
    artifact = store_artifact(store)
    (artifact.directory / "table/000000.parquet").write_bytes(b"other")
    with pytest.raises(CorruptArtifactError, match=r"table/000000\.parquet"):
        read(artifact)


def test_open_artifact_ignores_modified_manifest(store):
    artifact = store_artifact(store, summary={"passed": False})
    manifest = artifact.directory / "manifest.json"
    manifest.write_text(manifest.read_text().replace("false", "true"))
    assert store.open_artifact(artifact.name) is None


def test_open_artifact_rejects_newer_format(store):
    artifact = store_artifact(store)
    manifest = artifact.directory / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(GrimpError, match=f"{artifact.name}/manifest.json has format version 99"):
        store.open_artifact(artifact.name)


def test_find_missing_shards_includes_corrupt_shard(store):
    writer = store.create_writer("step", "fingerprint")
    writer.write_shard(0, table=TABLE)
    writer.write_shard(1, table=TABLE)
    (writer.directory / "table/000001.parquet").write_bytes(b"")
    assert ArtifactWriter(store.root, writer.name).find_missing_shards(range(3)) == [1, 2]


def test_create_root_makes_new_workdir_private(tmp_path):
    ArtifactStore(Spec(workdir=tmp_path / "work")).create_root()
    assert stat.S_IMODE((tmp_path / "work").stat().st_mode) == 0o700
    assert (tmp_path / "work/.gitignore").read_text() == "*\n"


def test_create_root_changes_only_store_in_nonempty_workdir(tmp_path):
    (tmp_path / ".gitignore").write_text("mine\n")
    tmp_path.chmod(0o755)
    ArtifactStore(Spec(workdir=tmp_path)).create_root()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755
    assert (tmp_path / ".gitignore").read_text() == "mine\n"
    assert stat.S_IMODE((tmp_path / "table.store").stat().st_mode) == 0o700
    assert (tmp_path / "table.store/.gitignore").read_text() == "*\n"
