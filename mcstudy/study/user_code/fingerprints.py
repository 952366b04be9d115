"""Fingerprints of code. Stored tallies are reused only if the code that computed them is unchanged."""

import ast
import copy
import functools
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numba
import numpy
import scipy

from mcstudy.catalogue.registry import format_identifier
from mcstudy.hashing import compute_digest
from mcstudy.locations import PACKAGE_DIRECTORY
from mcstudy.model.declaration import USER_MODULE_PREFIX, Declaration
from mcstudy.study.user_code.file_tracking import hash_file
from mcstudy.study.user_code.snapshot import Snapshot, find_imported_names
from mcstudy.version import __version__

_PRESENTATION_PACKAGES = ("cli", "reporting")
_WORD = re.compile(r"\w+")
_REFLECTION_NAMES = {"globals", "locals", "vars", "eval", "exec", "modules", "__dict__", "__globals__"}
_SIDE_EFFECT_FREE_DECORATOR = re.compile(r"(\w+\.)?(method|design|estimand|kernel|njit|jit|cache|lru_cache)\b")
_PROCESS_NONCE = os.urandom(16).hex()


class EntryPoint(NamedTuple):
    """The snapshot module and the attribute through which a study refers to a declaration."""

    module: str
    name: str


def hash_source(package_directory: Path) -> str:
    """Hash every module under `package_directory`, except those that only present results."""
    paths = sorted(package_directory.rglob("[!.]*.py"), key=Path.as_posix)
    included = (path for path in paths if path.relative_to(package_directory).parts[0] not in _PRESENTATION_PACKAGES)
    return hashlib.sha256("".join(path.read_text("utf-8") for path in included).encode()).hexdigest()[:16]


@functools.cache
def get_versions() -> dict[str, str]:
    """Return the versions that determine results. `source` changes with any edit to the code that computes them."""
    libraries = {library.__name__: library.__version__ for library in (numpy, scipy, numba)}
    return {"mcstudy": __version__, "source": hash_source(PACKAGE_DIRECTORY), **libraries}


def get_source_version() -> tuple[str, str]:
    """Return the versions that enter the keys of stored work. Check values decide on the other libraries."""
    return __version__, get_versions()["source"]


def _find_bound_names(statement: ast.stmt, local_modules: set[str]) -> set[str] | None:
    """Return the names that `statement` binds, or None if it may have another side effect."""
    if isinstance(statement, ast.FunctionDef):
        decorators = map(ast.unparse, statement.decorator_list)
        return {statement.name} if all(map(_SIDE_EFFECT_FREE_DECORATOR.match, decorators)) else None
    if local_modules.intersection(find_imported_names(statement)):  # importing a local module executes it
        return None
    if isinstance(statement, ast.Import | ast.ImportFrom) and statement.names[0].name != "*":
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign | ast.Expr):
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        has_side_effects = any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(statement.value))
        names = {target.id for target in targets if isinstance(target, ast.Name)}
        return names if not has_side_effects and len(names) == len(targets) else None
    return None


def _split_imports(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield `statements` with one import for each name, so that importing another name changes no fingerprint."""
    for statement in statements:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            yield statement
            continue
        for alias in statement.names:
            single_import = copy.copy(statement)
            single_import.names = [alias]
            yield single_import


def _slice_module(name: str, tree: ast.Module, local_modules: set[str]) -> ast.Module:
    """Return the statements of `tree` that can affect `name`, so that editing another function keeps its tallies."""
    statements = list(_split_imports(tree.body))
    excluded = {index: _find_bound_names(statement, local_modules) for index, statement in enumerate(statements)}
    words = {name}
    while reached := [index for index, names in excluded.items() if names is None or names & words]:
        for index in reached:
            del excluded[index]
            words.update(_WORD.findall(ast.unparse(statements[index])))
    if words & _REFLECTION_NAMES:
        return ast.Module(statements, [])
    return ast.Module([statement for index, statement in enumerate(statements) if index not in excluded], [])


def hash_function(function: Any) -> str:
    """Hash a `function` that is passed as a value, or return "" if the fingerprint of its file covers it."""
    if str(getattr(function, "__module__", "")).startswith(USER_MODULE_PREFIX):
        return ""
    return compute_digest(_PROCESS_NONCE, cloudpickle.dumps(function))


def hash_referenced_contents(value: Any) -> Any:
    """Hash the file or function that `value` refers to. A container gives a list of hashes, and no reference ""."""
    if isinstance(value, Mapping):
        return hash_referenced_contents([value[key] for key in sorted(value, key=str)])
    if isinstance(value, list | tuple):
        return list(filter(None, map(hash_referenced_contents, value))) or ""
    if isinstance(value, str | os.PathLike):
        return hash_file(value)
    return hash_function(value) if callable(value) else ""


def compute_code_fingerprint(declaration: Declaration, snapshot: Snapshot, entry_point: EntryPoint | None) -> str:
    """Hash the code that can affect `declaration`. User code with no `entry_point` gets a new value on every call."""
    if entry_point is None:
        return format_identifier(declaration) if declaration.is_versioned else os.urandom(16).hex()
    entry_file = snapshot.files[entry_point.module]
    trees = {"": _slice_module(entry_point.name, ast.parse(entry_file.source), set(snapshot.files))}
    imported = set(find_imported_names(trees[""]))
    while unparsed := (imported & snapshot.files.keys()) - trees.keys():
        for module in unparsed:
            trees[module] = ast.parse(snapshot.files[module].source)
            imported |= snapshot.files[module].imports
    return compute_digest(entry_point.name, [(module, ast.unparse(tree)) for module, tree in sorted(trees.items())])


def is_installed(path: str | Path) -> bool:
    """Return whether `path` is in an installed distribution."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
