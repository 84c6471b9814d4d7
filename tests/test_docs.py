"""The examples in the README and the docs run, and their links lead somewhere.

A page's `python` blocks run in order, as one program. A fragment that cannot run is marked `py` instead.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def with_examples():
    """Each page takes a process, so only the README runs by default. `.ci/run` runs them all."""
    return [pytest.param(page, marks=[pytest.mark.slow] * (page != "README.md")) for page in PAGES if examples(page)]


@pytest.mark.parametrize("page", with_examples())
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples(page)))
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\((docs/[^)#]+)", PAGES["README.md"].read_text()))
    assert {page for page in PAGES if Path(page).parent == Path("docs")} - listed == set()


def test_every_environment_variable_is_documented():
    sources = "".join(path.read_text() for path in ROOT.glob("src/**/*.py"))
    used = set(re.findall(r'"(TILAX_[A-Z_]+)"', sources))
    assert used == set(re.findall(r"`(TILAX_[A-Z_]+)`", PAGES["docs/configuration.md"].read_text()))
