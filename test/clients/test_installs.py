"""The Python package, installed outside the checkout from its wheel and by the repository's URL."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tools.cache import SOURCE
from tools.examples import Shop

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
WITHOUT_EXTRAS = """
import sys
extras = "pandas pyarrow tqdm sqlalchemy django ray pyspark langchain_core llama_index"
sys.modules.update(dict.fromkeys(extras.split()))
import batchivf
with batchivf.open_search(dsn, "items", "embedding", k=5) as session:
    [found] = session.map_batches(queries)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the files as they are now, committed or not."""
    root = tmp_path_factory.mktemp("source") / "batchivf"
    shutil.copytree(SOURCE, root, ignore=shutil.ignore_patterns(".git", "dist", "*.o", "*.so"))
    git = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, *command], check=True)
    return root


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", "--no-deps", "-w", folder, repository / "python"], check=True)
    [made] = folder.glob("*.whl")
    return made


def install_and_search(cluster, folder, requirement):
    site = folder / "site"
    subprocess.run([*PIP, "install", "--no-deps", "-t", site, requirement], check=True)
    shop = Shop(cluster, folder)
    result = (
        "[batchivf.__file__, batchivf.__version__, np.c_[found.query_index, found['id']].tolist()]"
    )
    environment = {"PYTHONPATH": str(site)}
    path, version, found = shop.run(WITHOUT_EXTRAS, result=result, environment=environment)
    assert Path(path).is_relative_to(site)
    assert found == shop.expected()
    query = "SELECT default_version FROM pg_available_extensions WHERE name = 'batchivf'"
    assert cluster.execute(query) == [(version,)]
    assert (site / f"batchivf-{version}.dist-info").exists()
    assert (site / "batchivf" / "py.typed").exists()
    return site


def test_wheel(cluster, tmp_path, wheel):
    install_and_search(cluster, tmp_path, wheel)


def test_git_url(cluster, tmp_path, repository, wheel):
    site = install_and_search(cluster, tmp_path, f"git+{repository.as_uri()}")

    # The root's pyproject.toml and that of python/ make the same package.
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"batchivf"}
    with zipfile.ZipFile(wheel) as archive:
        for name in archive.namelist():
            if not name.endswith("/RECORD"):
                assert (site / name).read_bytes() == archive.read(name), name
