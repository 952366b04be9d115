"""A small run imports no optional library, and leaves the garbage collector enabled."""

import subprocess
import sys

SCRIPT = """
import gc, sys
from mcstudy.cli.main import app
app(["run", "study.toml", "--quiet", "--jobs", "1"], standalone_mode=False)
print(gc.isenabled(), *sorted({"bs4", "matplotlib", "scipy.stats"} & set(sys.modules)))
"""


def test_small_run_imports_no_optional_library(tmp_path):
    (tmp_path / "study.toml").write_text('design = "two_groups"\nmethods = ["welch"]\nreplicates = 10\n')
    process = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout.split() == ["True"]
