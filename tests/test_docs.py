"""The `python` and `bash` examples of each page run, in order, in a directory that holds only examples/."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import leastwise as lw

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_examples(page):
    return re.findall(r"^```(python|bash)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {}
    for language, code in extract_examples(page):
        if language == "python":
            exec(code, names)
        else:
            result = subprocess.run(["bash", "-euc", code], capture_output=True, encoding="utf-8")
            assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_public_signatures_can_be_inspected():
    """help() and notebooks evaluate annotations, so a name that is imported for type checking alone would fail."""
    methods = [member for cls in (lw.Model, lw.GroupedModel) for member in vars(cls).values()]
    functions = list(filter(inspect.isfunction, [*methods, *(getattr(lw, name) for name in lw.__all__)]))
    assert len(functions) > 40
    for function in functions:
        assert "return" in inspect.get_annotations(function)
