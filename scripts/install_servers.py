"""Install the programs that the tests start, unless they are installed already.

Packages from conda-forge go into the directory given as the argument, and need no root. conda-forge has neither
the MariaDB server nor Chromium, so those come from Debian.
"""

import asyncio
import os
import shutil
import subprocess
import sys
from pathlib import Path

import rattler

CONDA_PACKAGE_BY_PROGRAM = {"initdb": "postgresql", "minio": "minio-server", "redis-server": "redis-server"}
DEBIAN_PACKAGE_BY_PROGRAM = {"chromedriver": "chromium-driver", "chromium": "chromium", "mariadbd": "mariadb-server"}
SYSTEM_DIRECTORIES = ["/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]


def list_missing_packages(package_by_program: dict[str, str]) -> list[str]:
    search_path = os.pathsep.join([os.environ["PATH"], *SYSTEM_DIRECTORIES])
    return [package for program, package in package_by_program.items() if not shutil.which(program, path=search_path)]


async def install_conda_packages(packages: list[str], prefix: str) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


def install_debian_packages(packages: list[str]) -> None:
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        print(f"Some tests are skipped until root installs these Debian packages: {' '.join(packages)}")
        return
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    for arguments in (["update"], ["install", "-y", "--no-install-recommends", *packages]):
        subprocess.run(["apt-get", "-qq", *arguments], check=True, env=environment, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    if conda_packages := list_missing_packages(CONDA_PACKAGE_BY_PROGRAM):
        asyncio.run(install_conda_packages(conda_packages, sys.argv[1]))
    if debian_packages := list_missing_packages(DEBIAN_PACKAGE_BY_PROGRAM):
        install_debian_packages(debian_packages)
