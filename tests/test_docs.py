"""Every `python` and `sh` block of the docs runs, page by page, in a copy of the demo's folder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import cot

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    done = cot("demo", str(folder))
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


def run(language, code):
    command = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    assert done.returncode == 0, f"{code}\n{done.stderr[-2000:]}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda p: p.name)
def test_examples_run(page, demo):
    shutil.copytree(demo[0], ".", dirs_exist_ok=True)
    for language in ("sh", "python"):
        if code := [text for kind, text in blocks(page) if kind == language]:
            run(language, "\n".join(code))


def test_demo_learns_and_its_suggestions_run(demo):
    assert float(re.search(r"Test accuracy: ([\d.]+)%", demo[1])[1]) > 80
    shell, python = (re.findall(r"^  (.*)", part, re.MULTILINE) for part in demo[1].split("Python"))
    shutil.copytree(demo[0], ".", dirs_exist_ok=True)
    run("sh", "\n".join(shell[1:]))
    run("python", "\n".join(python))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    for name in re.findall(r"`(test_\w+_\w+_\w+)`", text):
        assert f"def {name}(" in sources, name
