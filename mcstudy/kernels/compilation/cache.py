"""A disk cache for compiled kernels, with one file for each kernel, signature and source text.

Numba's own cache is not invalidated by a change to a callee in another file, and its shared index has a race condition
between processes.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import stat
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core import caching, compiler, serialize
from numba.core.runtime import rtsys

from mcstudy.locations import KERNEL_CACHE_NAME, find_module_source

_CHECKSUM_SIZE = hashlib.sha256().digest_size  # a cache file is the payload's checksum, then the payload
_CODE_GENERATION_SETTINGS = (
    "BOUNDSCHECK",
    "DEBUGINFO_DEFAULT",
    "ENABLE_AVX",
    "LLVM_REFPRUNE_FLAGS",
    "LLVM_REFPRUNE_PASS",
    "LOOP_VECTORIZE",
    "OPT",
    "SLP_VECTORIZE",
    "USING_SVML",
)
_USER_ID = os.getuid() if os.name == "posix" else None


@functools.cache
def _find_imports(module: str) -> frozenset[str]:
    """Return the package's modules that `module` imports at its top level.

    The names come from its cached bytecode, because parsing every source file would slow each start.
    """
    code = SourceFileLoader(module, str(find_module_source(module))).get_code(module)
    names = code.co_names if code else ()
    imported = {name for name in names if name.partition(".")[0] == "mcstudy"}
    packages = [name for name in imported if (path := find_module_source(name)) and path.stem == "__init__"]
    imported.update(f"{package}.{name}" for package in packages for name in names if name.isidentifier())
    # The root package only lists lazy imports of everything else.
    return frozenset(name for name in imported - {"mcstudy"} if find_module_source(name))


@functools.cache
def hash_module_sources(module: str) -> bytes:
    """Hash the source of `module` and of every module of the package that it imports, directly or transitively."""
    modules = {module}
    while added := set().union(*map(_find_imports, modules)) - modules:
        modules |= added
    paths = filter(None, map(find_module_source, sorted(modules)))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).digest()


def _is_trusted(status: os.stat_result) -> bool:
    """Return whether only this user can have written the file with `status`. Unpickling it runs its code."""
    return _USER_ID is None or (status.st_uid == _USER_ID and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


class KernelCache(caching.NullCache):
    """A replacement for a dispatcher's cache. If its directory is not writable, each process compiles separately."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def _get_path(self, signature: Any, context: Any) -> Path:
        platform = (sys.version, numba.__version__, context.codegen().magic_tuple())
        settings = [getattr(numba.config, name) for name in _CODE_GENERATION_SETTINGS]
        source_hash = hash_module_sources(self._function.__module__)
        key = hashlib.sha256(source_hash + repr((platform, settings, tuple(map(str, signature)))).encode()).hexdigest()[
            :32
        ]
        cache_directory = platformdirs.user_cache_dir()
        if numba.config.CACHE_DIR:  # several users may share it
            cache_directory = os.path.join(numba.config.CACHE_DIR, f"user-{_USER_ID}")
        return Path(cache_directory, KERNEL_CACHE_NAME, f"{self._function.__name__}-{key}")

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Load the compiled code for `signature`, or return None if its file is missing, corrupt or untrusted."""
        try:
            with self._get_path(signature, context).open("rb") as file:
                contents = file.read() if _is_trusted(os.fstat(file.fileno())) else b""
        except OSError:
            return None
        checksum = contents[:_CHECKSUM_SIZE]
        payload = contents[_CHECKSUM_SIZE:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        # Numba would refresh the whole context here, which costs more than a small study. Loading needs only this.
        rtsys.initialize(context)
        return compiler.CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        """Write the `compile_result` for `signature` atomically. Write errors are ignored."""
        if compile_result.library.has_dynamic_globals:  # addresses that are invalid in another process
            return
        payload = serialize.dumps(compile_result._reduce())
        path = self._get_path(signature, compile_result.target_context)
        temporary_path = path.with_name(f".{os.urandom(8).hex()}")
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            temporary_path.touch(mode=0o600, exist_ok=False)
            temporary_path.write_bytes(hashlib.sha256(payload).digest() + payload)
            temporary_path.replace(path)
