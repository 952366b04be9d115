"""The versions of the installed libraries that user code imports."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
lazy import importlib.metadata

from mcstudy.model.declaration import Declaration
from mcstudy.study.user_code.snapshot import Snapshot


def _find_global_modules(declaration: Declaration) -> Iterator[str]:
    """Yield the modules of the globals that a function refers to, for one that has no file in the snapshot."""
    function = inspect.unwrap(declaration.function)
    if inspect.isfunction(function):
        for value in map(function.__globals__.get, function.__code__.co_names):
            if type(value) is ModuleType:
                yield value.__name__
            elif inspect.isfunction(value) or type(value) is type:
                yield value.__module__ or ""


def find_library_versions(snapshot: Snapshot, declarations: Iterable[Declaration]) -> dict[str, str]:
    """Return the version of each distribution that the files of `snapshot`, or `declarations`, import directly."""
    imported = {*file.imports for file in snapshot.files.values()}
    imported |= {*_find_global_modules(declaration) for declaration in declarations if not declaration.is_importable}
    names = {name.partition(".")[0] for name in imported} - {"", "mcstudy", "__main__"}
    versions = {}
    renamed = []
    for name in names - snapshot.files.keys() - sys.stdlib_module_names:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            renamed.append(name)
    if renamed:  # such as sklearn, from scikit-learn. The complete mapping takes most of a second.
        distributions = importlib.metadata.packages_distributions()
        for distribution in {*distributions.get(name, ()) for name in renamed}:
            versions[distribution] = importlib.metadata.version(distribution)
    return dict(sorted(versions.items()))
