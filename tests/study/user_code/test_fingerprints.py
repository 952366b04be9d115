"""An edit to user code changes the fingerprints of exactly the functions that it can affect."""

import pytest

from mcstudy.simulation.track_keys import compute_base_keys
from mcstudy.study.study import Study

CODE = """
import math
import mcstudy
from sibling import get_increment

SHIFT = 1
UNUSED = 2
TABLE = {}
TABLE["scale"] = 3
OFFSET = float(open(__file__.replace("code.py", "offset.txt")).read())

def helper(y):
    return y.mean() + SHIFT

@mcstudy.method
def user_method(y):
    return mcstudy.Estimate(helper(y) * TABLE["scale"] + get_increment() + OFFSET)

def other(y):
    return 4
"""
FILES = {"code.py": CODE, "sibling.py": "def get_increment():\n    return 5\n", "offset.txt": "6"}


def compute_fingerprint(directory, files):
    for name, text in files.items():
        (directory / name).write_text(text)
    study = Study({"design": "one_sample", "methods": ["code.py:user_method"]}, directory)
    return study.resolver.compute_fingerprint(study.spec.configured_methods[0].method)


@pytest.mark.parametrize(
    ("old", "new", "is_relevant"),
    [
        ("SHIFT = 1", "SHIFT = 7", True),
        ("y.mean()", "y.max()", True),
        ('"] = 3', '"] = 7', True),
        ("return 5", "return 7", True),
        ("UNUSED = 2", "UNUSED = print()", True),
        ("UNUSED = 2", "UNUSED = 7  # a comment", False),
        ("return 4", "return 7", False),
        ("import math", "import math, json\ndef another(y):\n    return json", False),
    ],
)
def test_fingerprint_changes_only_for_a_relevant_edit(old, new, is_relevant, tmp_path):
    before = compute_fingerprint(tmp_path, FILES)
    after = compute_fingerprint(tmp_path, {name: text.replace(old, new) for name, text in FILES.items()})
    assert (before != after) == is_relevant


def test_fingerprint_of_reflective_code_covers_the_entire_file(tmp_path):
    code = CODE.replace("helper(y) *", 'globals()["oth" + "er"](y) *')
    before = compute_fingerprint(tmp_path, FILES | {"code.py": code})
    assert compute_fingerprint(tmp_path, {"code.py": code.replace("return 4", "return 7")}) != before


def test_track_keys_cover_function_options(tmp_path):
    (tmp_path / "code.py").write_text("def user_method(y, convert=float):\n    return {'mean': convert(y[0])}")

    def compute_keys(convert):
        study = Study(
            {"design": "one_sample", "methods": [{"name": "code.py:user_method", "convert": convert}]}, tmp_path
        )
        return compute_base_keys(study, study.spec, {"user_method": ""})

    assert compute_keys(lambda value: 1.0) != compute_keys(lambda value: 2.0)
