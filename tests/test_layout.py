"""Rules for the repository's layout. The order of the packages is checked by import-linter, in scripts/lint."""

import shutil
import subprocess
import sys
from collections import Counter
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[1]
MOST_FILES = 18


def crowded_folders(files):
    counts = Counter(Path(file).parent.as_posix() for file in files)
    return {folder: count for folder, count in counts.items() if count > MOST_FILES}


def import_circle(graph):
    """The modules of one circle, or none. Imports for typing and inside functions count too."""
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return set(error.args[1])
    return set()


def test_no_folder_has_too_many_files():
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git clone")
    files = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")[:-1]
    assert "pyproject.toml" in files
    assert crowded_folders(files) == {}


def test_a_folder_with_one_file_too_many_is_found():
    full = [f"a/{number}.py" for number in range(MOST_FILES)]
    assert crowded_folders([*full, "a/b/inner.py"]) == {}
    assert crowded_folders([*full, "a/more.py"]) == {"a": MOST_FILES + 1}


def test_the_source_has_no_import_circle(monkeypatch):
    packages = [f"shardrun.{link.name}" for link in (ROOT / ".namespace/shardrun").iterdir()]
    # grimp would take the installed package, if that were imported already, for the one in the folder of links.
    for name in ("shardrun", *packages):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.syspath_prepend(ROOT / ".namespace")
    graph = grimp.build_graph(*packages, cache_dir=None)
    assert graph.direct_import_exists(
        importer="shardrun.trainer.engine.loop", imported="shardrun.trainer.engine.step"
    )
    assert import_circle(graph) == set()


@pytest.mark.parametrize(
    "closing",
    [
        "def later():\n    from circular import first\n",
        "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from circular import first\n",
    ],
    ids=["in a function", "for typing"],
)
def test_a_circle_that_python_would_accept_is_found(tmp_path, monkeypatch, closing):
    package = tmp_path / "circular"
    package.mkdir()
    (package / "__init__.py").touch()
    (package / "first.py").write_text("from circular import second\n")
    (package / "second.py").write_text(closing)
    monkeypatch.syspath_prepend(tmp_path)
    assert import_circle(grimp.build_graph("circular", cache_dir=None)) == {
        "circular.first",
        "circular.second",
    }
