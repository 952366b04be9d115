"""Stored keys, samples and defaults do not depend on which module holds the code."""

import json
import shutil
import subprocess
import sys

import pytest
from support import ROOT

import mcstudy
from mcstudy.catalogue import registry
from mcstudy.locations import PACKAGE_DIRECTORY
from mcstudy.study.user_code.fingerprints import hash_source

RELEASED_METHOD_ORDER = json.loads((ROOT / "tests" / "released_method_order.json").read_text("utf-8"))


@pytest.fixture
def package_copy(tmp_path):
    return shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "mcstudy", ignore=shutil.ignore_patterns("__pycache__"))


def test_source_hash_covers_every_directory_outside_presentation_packages(package_copy):
    for path in {path.parent: path for path in sorted(package_copy.rglob("*.py"))}.values():
        before = hash_source(package_copy)
        path.write_text(path.read_text("utf-8") + "\n", "utf-8")
        is_presentation = path.relative_to(package_copy).parts[0] in ("cli", "reporting")
        assert (hash_source(package_copy) == before) == is_presentation, path


@pytest.mark.parametrize("statement", ["from mcstudy.extra import callee", "from mcstudy.extra.callee import VALUE"])
def test_kernel_cache_key_changes_with_an_indirectly_imported_module(package_copy, statement):
    directory = package_copy / "extra"
    directory.mkdir()
    (directory / "__init__.py").touch()
    (directory / "middle.py").write_text(statement)
    (directory / "caller.py").write_text("import mcstudy.extra.middle")
    program = (
        "from mcstudy.kernels.compilation.cache import *; print(hash_module_sources('mcstudy.extra.caller').hex())"
    )
    keys = set()
    for value in (1, 22):
        (directory / "callee.py").write_text(f"VALUE = {value}")
        keys.add(subprocess.check_output([sys.executable, "-c", program], cwd=package_copy.parent))
    assert len(keys) == 2


@pytest.mark.parametrize("design", RELEASED_METHOD_ORDER)
def test_released_methods_keep_their_order(design):
    expected = RELEASED_METHOD_ORDER[design]
    actual = [method.name for method in registry.get_design_methods(registry.get_design(design))]
    assert [name for name in actual if name in expected] == expected
    assert actual[0] == expected[0]


def test_every_identifier_resolves_to_its_declaration():
    for design in registry.get_designs().values():
        for declaration in (design, *registry.get_design_methods(design)):
            assert registry.find_by_identifier(registry.format_identifier(declaration), design.name) is declaration


@pytest.mark.parametrize(("module", "design"), [("ancova", "k_groups"), ("controlled_trial", "controlled_trial")])
def test_format_1_module_identifiers_select_the_method_of_the_design(module, design):
    assert registry.find_by_identifier(f"mcstudy.catalogue.{module}.ancova", design).designs == (design,)


@pytest.mark.parametrize(("plot", "is_redrawn"), [("zip", False), ("histogram", True)])
def test_format_1_results_replay_their_samples_for_plots(plot, is_redrawn):
    results = mcstudy.load(ROOT / "tests" / "format_1" / "study")
    figure = results.plot(plot, where={"n": 5, "method": "welch", "scale": "raw"})
    text = " ".join(" ".join(item.get_text() for item in figure.texts).split())
    # The zip plot has the stored estimates.
    assert ("these are not the samples that mcstudy 0.1.0 scored" in text) == is_redrawn
