"""The translated functions of one design or method, with the constants and result layouts that they share."""

import ast
import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from numba.core.dispatcher import Dispatcher

from mcstudy.model.compiled import library
from mcstudy.model.compiled.diagnostics import UncompilableError, get_error_line, summarize_error
from mcstudy.model.compiled.pipeline import compile_checked
from mcstudy.model.compiled.records import UNKNOWN_ERROR, UNNAMED_KEY
from mcstudy.model.compiled.source import SourceStore


class EstimateSite(NamedTuple):
    """The fields that one `Estimate(...)` call sets. `others` holds the extras, then the flags, then the limits.

    Attributes:
        fields: The standard fields.
        constant_fields: Those that are constants, so that a NaN in them is deliberate.
        extras: The names of the extras.
        failure_reasons: The keys of `failed`.
        has_limits: Whether it has a lower and an upper limit for each of the program's levels.
    """

    fields: tuple[str, ...]
    constant_fields: tuple[str, ...]
    extras: tuple[str, ...]
    failure_reasons: tuple[str, ...]
    has_limits: bool


class Reference(NamedTuple):
    """A use of a global `value`, written as `text`, on a line of a translated function."""

    line_number: int
    text: str
    value: Any


class Translation(NamedTuple):
    """The rewritten definition of the user's `function`, and the globals that it uses."""

    function: FunctionType
    node: ast.FunctionDef
    references: list[Reference]


def convert_constant(value: Any) -> Any:
    """Convert a list to a tuple, and a mixture of integers and floats in either to floats, as Numba requires."""
    if type(value) not in (list, tuple):
        return value
    items = tuple(map(convert_constant, value))
    return tuple(map(float, items)) if {*map(type, items)} == {int, float} else items


def describe_value(value: Any) -> object:
    """Return a description that is equal for equal constants, also in another process."""
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype.str, hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, list | tuple):
        return type(value).__qualname__, getattr(value, "_fields", None), [*map(describe_value, value)]
    if isinstance(value, ModuleType):
        return value.__name__
    if hasattr(value, "__qualname__") or isinstance(value, np.ufunc):
        return library.get_module_name(value), getattr(value, "__qualname__", value.__name__)
    return repr(value)


class Program:
    """Collects the output of `translation.translate_function`, and then compiles it.

    Attributes:
        sources: Supplies the functions' syntax trees.
        levels: The levels at which `Estimate(limits=...)` is evaluated.
        keys: The constant keys of returned dicts, by index.
        sites: The `Estimate(...)` calls, by index.
        paddings: For each call, the tuple that pads its `others` to the longest, and the number of its own values.
        names: The generated name of each function that has been, or is being, translated.
        translations: The finished translations.
        has_handlers: Whether a function has a `try` statement, so that a raise need not end a replicate.
        compile_error: The first, and therefore innermost, error in compiling a user's function.
    """

    def __init__(self, sources: SourceStore, levels: tuple[float, ...]) -> None:
        self.sources = sources
        self.levels = levels
        self.keys: list[str | None] = [None] * (UNNAMED_KEY + 1)
        self.sites: list[EstimateSite] = []
        self.paddings: list[tuple[ast.Tuple, int]] = []
        self.names: dict[FunctionType, str] = {}
        self.translations: list[Translation] = []
        self.has_handlers = False
        self.compile_error: UncompilableError | None = None
        self._constants: dict[str, Any] = {}
        self._lookups: list[tuple[Callable[[], Any], Any, object]] = []
        self._raise_count = 0

    def add_constant(self, value: Any) -> str:
        """Return the global name under which translated code finds `value`."""
        name = next((name for name, constant in self._constants.items() if constant is value), None)
        name = name or f"_constant{len(self._constants)}"
        self._constants[name] = value
        return name

    def add_key(self, key: str) -> int:
        """Return the index of the dict key `key`."""
        if key not in self.keys:
            self.keys.append(key)
        return self.keys.index(key)

    def add_raise(self) -> int:
        """Return a new error code for a raise statement."""
        self._raise_count += 1
        return UNKNOWN_ERROR - self._raise_count

    def look_up(self, get_value: Callable[[], Any]) -> Any:
        """Return `get_value()`, which the machine code will treat as a constant."""
        value = get_value()
        self._lookups.append((get_value, value, describe_value(value)))
        return value

    def is_stale(self) -> bool:
        """Return whether a global has changed since it was looked up, as happens between the cells of a notebook."""
        for get_value, value, description in self._lookups:
            try:
                current = get_value()
            except NameError, AttributeError, LookupError:
                return True
            if describe_value(current) != description or (callable(value) and current != value):
                return True
        return False

    @contextlib.contextmanager
    def interpret_kernels(self) -> Iterator[None]:
        """Replace the user's own Numba functions by their Python forms, in which a bad index cannot crash."""
        with contextlib.ExitStack() as stack:
            for translation in self.translations:
                namespace = translation.function.__globals__  # type: ignore[attr-defined]  # not a bound method
                for name in translation.function.__code__.co_names:
                    value = namespace.get(name)
                    if isinstance(value, Dispatcher) and value.py_func in self.names:
                        stack.callback(namespace.__setitem__, name, value)
                        namespace[name] = value.py_func
            yield

    def compile_functions(self) -> tuple[dict[str, Any], str]:
        """Return the dispatchers and constants by name, and a digest of everything that determines their code."""
        width = max((count for _, count in self.paddings), default=0)
        for padding, count in self.paddings:
            padding.elts = [ast.Constant(0.0)] * (width - count)
        contents = (
            [ast.unparse(ast.fix_missing_locations(translation.node)) for translation in self.translations],
            [(name, describe_value(value)) for name, value in self._constants.items()],
        )
        digest = hashlib.sha256(repr(contents).encode()).hexdigest()[:24]
        namespace = {**self._constants, "__name__": __name__}
        for translation in self.translations:  # callees come first, so a default can be one
            name = translation.node.name
            exec(
                compile(ast.Module([translation.node], []), translation.function.__code__.co_filename, "exec"),
                namespace,
            )
            function = namespace[name]
            function.__qualname__ = f"{name}_{digest}"  # cached machine code must not share symbols with other code
            function.on_compile_error = functools.partial(self._record_error, translation)
            namespace[name] = compile_checked(function)
        return namespace, digest

    def _record_error(self, translation: Translation, error: Exception) -> None:
        if self.compile_error:
            return
        code = translation.function.__code__
        line_number = get_error_line(error) or code.co_firstlineno
        reason, advice = summarize_error(error)
        for reference in translation.references:
            if not library.is_supported(reference.value):
                line_number = reference.line_number
                reason = f"{reference.text} is not available in compiled code"
                advice = library.advise_on_value(reference.value)
                break
        self.compile_error = UncompilableError(code.co_filename, line_number, reason, advice)
