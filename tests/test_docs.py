"""Every example in the manual runs, in order, in an empty directory.

A block whose first line, after any #!, is a comment naming a file is saved under that name instead.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest
from support import ROOT

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_page_examples_run(page, command, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {"__name__": "__main__"}
    for language, text in BLOCK.findall(page.read_text("utf-8")):
        if file := re.match(r"(#!.*\n)?# (\S+\.\w+)\n", text):
            Path(file[2]).write_text((file[1] or "") + text[file.end() :], encoding="utf-8")
        elif language == "python":
            exec(compile(text, str(page), "exec"), names)
        elif language == "sql":
            assert duckdb.sql(text).fetchall()
        elif language == "r":
            has_arrow = shutil.which("Rscript") and not subprocess.call(["Rscript", "-e", "library(arrow)"])
            assert not has_arrow or not subprocess.call(["Rscript", "-e", text])
        elif language == "sh":
            for line in text.replace("\\\n", "").splitlines():
                if line.startswith("mcstudy ") and not re.search(r" [|>] ", line):
                    status, _, errors = command(*shlex.split(line, comments=True)[1:])
                    assert status == 0, f"{line}: {errors}"
                else:
                    subprocess.run(line, shell=True, check=True)
        else:
            assert language == "text", f"{page.name} has a {language} block that is neither saved nor run"


def test_readme_output_matches_its_command(command):
    command_line, *expected = dict(BLOCK.findall(PAGES[0].read_text("utf-8")))["text"].splitlines()
    assert [line.rstrip() for line in command(*command_line.split()[2:])[1].splitlines()] == expected


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text("utf-8"))
    assert [target for target in targets if "://" not in target and not (page.parent / target).exists()] == []
