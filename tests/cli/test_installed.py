"""The product as a wheel installs it, away from this checkout."""

import ast
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import COMMAND, ROOT, assert_same, run_cli

import mcstudy
from mcstudy.study.user_code.snapshot import find_imported_names

ARGUMENTS = ["run", "one_sample", "methods=t", "--replicates", "1000"]


def test_concurrent_first_runs_of_a_wheel_agree_with_and_without_a_writable_cache(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    (tmp_path / "file").touch()  # no one, not even root, can make a folder in a file
    environment = {
        name: value for name, value in os.environ.items() if name not in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR")
    }
    environment["PYTHONPATH"] = str(tmp_path / "site")
    runs = [
        subprocess.Popen(
            [*COMMAND, *ARGUMENTS, "--out", str(index)],
            cwd=tmp_path,
            env=environment | {"HOME": str(tmp_path / home)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for index, home in enumerate(["home"] * 4 + ["file"])
    ]
    notices = [process.communicate()[1] for process in runs]
    assert [process.returncode for process in runs] == [0] * 5, notices
    assert "Compiling" in notices[-1]
    for index in range(5):
        assert_same(
            mcstudy.load(tmp_path / str(index)), mcstudy.run({"design": "one_sample", "methods": "t"}, replicates=1000)
        )
    warm = subprocess.run(
        [*COMMAND, *ARGUMENTS], cwd=tmp_path, env=environment | {"HOME": str(tmp_path / "home")}, capture_output=True
    )
    assert (warm.returncode, b"Compiling" in warm.stderr) == (0, False)


PLAIN_INSTALL_PROGRAM = """
import sys

class ModuleBlocker:
    def find_spec(self, name, path=None, target=None):
        if name in {blocked_modules}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

sys.meta_path.insert(0, ModuleBlocker())
"""


def find_plain_install_distributions():
    """Return the distributions that the project's dependencies install, without its extras."""
    pending = [(text, "") for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]]
    names = set()
    while pending:
        text, extra = pending.pop()
        requirement = Requirement(text)
        if not requirement.marker or requirement.marker.evaluate({"extra": extra}):
            for required_extra in ("", *requirement.extras):
                if (key := (canonicalize_name(requirement.name), required_extra)) not in names:
                    names.add(key)
                    pending += [(child, required_extra) for child in metadata.requires(requirement.name) or ()]
    return {name for name, _ in names}


def test_worker_processes_run_and_exit_without_the_extras_or_pgrep(tmp_path):
    installed = find_plain_install_distributions() | {"mcstudy"}
    blocked_modules = {
        module
        for module, distributions in metadata.packages_distributions().items()
        if installed.isdisjoint(map(canonicalize_name, distributions))
    }
    assert {"distributed", "statsmodels", "pytest"} <= blocked_modules
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(PLAIN_INSTALL_PROGRAM.format(blocked_modules=blocked_modules))
    (tmp_path / "code.py").write_text("import mcstudy\ndef mean(y):\n    return {'mean': mcstudy.Estimate(y.mean())}")
    environment = os.environ | {"PATH": "", "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT)])}
    process = run_cli("run", "one_sample", "methods=code.py:mean", "--replicates=20", cwd=tmp_path, env=environment)
    assert process.returncode == 0, process.stderr

    # Lazy imports are resolved only on use, so every import statement is checked too.
    imported = {*find_imported_names(ast.parse(path.read_bytes())) for path in (ROOT / "mcstudy").rglob("*.py")}
    assert imported & blocked_modules <= {"distributed", "IPython"}  # only with --scheduler, and in a notebook
