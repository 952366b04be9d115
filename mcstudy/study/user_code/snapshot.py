"""A copy of the user's Python files from the start of the run. Workers import from it, never from the disk."""

import ast
import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, override

from mcstudy.errors import InputError
from mcstudy.hashing import compute_digest
from mcstudy.model.declaration import USER_MODULE_PREFIX
from mcstudy.study.user_code.numba_cache import disable_numba_cache

import_state_lock = threading.RLock()  # held while a thread depends on which snapshot is installed


class SourceFile(NamedTuple):
    """A module's path, its source and the names of the modules that it may import."""

    path: str
    source: bytes
    imports: set[str]


def find_imported_names(tree: ast.AST, package: str = "") -> Iterator[str]:
    """Yield each module that `tree` may import, and its parent packages. Relative imports resolve in `package`."""
    for node in ast.walk(tree):
        names: list[str] = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        for parts in (name.split(".") for name in names):
            yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _read_source_file(name: str, path: Path) -> SourceFile:
    """Read the module `name`. A missing `__init__.py` is a namespace package, and has empty source."""
    is_package = path.name == "__init__.py"
    try:
        source = b"" if is_package and not path.exists() else path.read_bytes()
        tree = ast.parse(source, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}.") from None
    package = name if is_package else name.rpartition(".")[0]
    return SourceFile(path=str(path), source=source, imports=set(find_imported_names(tree, package)))


def _has_module_elsewhere(name: str, root: Path) -> bool:
    spec = importlib.machinery.PathFinder.find_spec(name, [entry for entry in sys.path if Path(entry) != root])
    return spec is not None and spec.origin is not None


def _find_local_module(name: str, root: Path) -> Path | None:
    """Return the source path of the module `name` under `root`, by the precedence of Python's import system."""
    top_level = name.partition(".")[0]
    if top_level == "mcstudy" or top_level in sys.stdlib_module_names:
        return None
    directory = root.joinpath(*name.split("."))
    initializer = directory / "__init__.py"
    for path in (initializer, directory.with_suffix(".py")):
        if path.is_file():
            return path
    is_namespace_package = any(directory.glob("*.py")) and not _has_module_elsewhere(top_level, root)
    return initializer if is_namespace_package else None


class Snapshot(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """An importer of in-memory source files.

    Attributes:
        files: Each file by its module name.
        identifier: Equal only for copies of this snapshot.
    """

    def __init__(self) -> None:
        self.files: dict[str, SourceFile] = {}
        self.identifier = os.urandom(8)
        self._modules: dict[str, ModuleType] = {}  # those that it had imported when it was last replaced

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_modules": {}}

    def add_file(self, path: Path) -> str:
        """Copy the file at `path` and the local modules that it imports, and return its module name."""
        # A generated name, since users' files are called `code.py` or `statistics.py`, like standard modules.
        name = f"{USER_MODULE_PREFIX}{compute_digest(str(path))[:8]}"
        self._add_module(name, path, path.parent)
        return name

    def _add_module(self, name: str, path: Path, root: Path) -> None:
        if name in self.files:
            return
        self.files[name] = _read_source_file(name, path)
        for imported in sorted(self.files[name].imports):
            if imported_path := _find_local_module(imported, root):
                self._add_module(imported, imported_path, root)

    def install(self) -> None:
        """Put this snapshot first in `sys.meta_path`, with its modules in place of those of the previous snapshot."""
        with import_state_lock:
            previous = [finder for finder in sys.meta_path if isinstance(finder, Snapshot)]
            for snapshot in previous:
                snapshot._modules = {name: sys.modules[name] for name in snapshot.files if name in sys.modules}
                # Generated names cannot clash, and another thread may be unpickling a reference to one.
                for name in snapshot._modules:
                    if not name.startswith(USER_MODULE_PREFIX):
                        del sys.modules[name]
            for name in self.files:
                sys.modules.pop(name, None)
            sys.modules.update(self._modules)
            sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder not in previous)]

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Keep this snapshot installed, although a study in another thread may have replaced it or be about to."""
        with import_state_lock:
            if self.files and self not in sys.meta_path:
                self.install()
            yield

    @override
    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname not in self.files or target:  # `importlib.reload` passes a target, and must read the current file
            return None
        location = self.files[fullname].path
        return importlib.util.spec_from_file_location(
            fullname,
            location,
            loader=self,  # type: ignore[arg-type]  # the stub requires load_module, which Python has removed
            submodule_search_locations=[] if location.endswith("__init__.py") else None,
        )

    @override
    def exec_module(self, module: ModuleType) -> None:
        path, source, _ = self.files[module.__name__]
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[path] = len(source), None, lines, path  # so that tracebacks show the copied source
        with disable_numba_cache():
            exec(compile(source, path, "exec"), vars(module))

    def import_module(self, name: str) -> ModuleType:
        """Import the module `name`, and convert any exception to an `InputError` that gives the line."""
        try:
            module = importlib.import_module(name)
            for attribute in list(vars(module)):  # resolves lazy imports, which may bind an estimand or a method
                getattr(module, attribute)
            return module
        except (Exception, SystemExit) as error:
            path = self.files[name].path
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
            raise InputError(f"{path}, line {lines[-1] if lines else 1}: {type(error).__name__}: {error}") from error
