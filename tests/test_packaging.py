"""A wheel, and an install from git, each work outside the checkout. Dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run_command(*command, cwd):
    environment = os.environ | {"PYTHONPATH": ""}
    process = subprocess.run([*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def build_wheel(directory):
    run_command(sys.executable, "-m", "pip", "wheel", *OFFLINE, ROOT, cwd=directory)
    return next(directory.glob("*.whl"))


def build_repository(directory):
    """Return the URL of a new repository with the checkout's files, uncommitted edits included."""
    clone = directory / "clone"
    for name in run_command("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "Snapshot"]):
        run_command("git", *arguments, cwd=clone)
    return f"git+{clone.as_uri()}"


@pytest.mark.parametrize("build", [build_wheel, build_repository])
def test_installed_package_runs_demo_and_clean(tmp_path, build):
    environment = tmp_path / "venv"
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    # A directory named in a .pth file has its own .pth files ignored, so the editable install stays out.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    run_command(
        environment / "bin/python",
        "-m",
        "pip",
        "install",
        *OFFLINE,
        "--ignore-installed",
        build(tmp_path),
        cwd=tmp_path,
    )

    module_path = run_command(
        environment / "bin/python", "-c", "import grimp_ops; print(grimp_ops.__file__)", cwd=tmp_path
    )
    assert Path(module_path.strip()).is_relative_to(packages)
    assert (packages / "grimp_ops/py.typed").exists()
    (tmp_path / "in.csv").write_text("zip,city\n" + "A1,Ash\nB2,Elm\n" * 30 + "A1,\n")
    commands = ["demo", "--rows", "300", "--json"], ["clean", "in.csv", "-o", "out.csv"]
    with ThreadPoolExecutor() as pool:
        demo, _ = pool.map(
            lambda arguments: run_command(environment / "bin/grimp-ops", *arguments, cwd=tmp_path), commands
        )
    assert json.loads(demo)["scores"]["empty"]["right"] > 0
    assert Path(json.loads(demo)["report"]).exists()
    assert (tmp_path / "out.csv").read_text().endswith("B2,Elm\nA1,Ash\n")
