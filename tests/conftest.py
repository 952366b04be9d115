import os
import sys

import pytest
from hypothesis import settings
from support import ROOT

# Commands run in other directories must test this checkout, whatever is installed.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run the command line in this process and an empty directory. A call returns (status, stdout, stderr)."""
    from mcstudy.cli.main import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["mcstudy", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run_command
