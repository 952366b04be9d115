"""The base class of designs, estimands and methods: a function whose arguments are supplied by name."""

import annotationlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self, SupportsIndex

from mcstudy.errors import InputError

USER_MODULE_PREFIX = "_mcstudy_user_"
_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@functools.lru_cache(maxsize=1024)
def get_arguments(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the arguments of `function` by name, without `*args` and `**kwargs`."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # an annotation imported only for type checkers
        signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    return {name: argument for name, argument in signature.parameters.items() if argument.kind not in _VARIADIC_KINDS}


def get_required_arguments(function: Callable[..., Any]) -> list[str]:
    """Return the names of the arguments of `function` that have no default."""
    return [name for name, argument in get_arguments(function).items() if argument.default is argument.empty]


def call_with_available(function: Callable[..., Any], available: Mapping[str, Any]) -> Any:
    """Call `function` with the values in `available` whose keys are among its argument names."""
    return function(**{name: available[name] for name in get_arguments(function) if name in available})


def _import_attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


class Declaration:
    """A decorated function. Calling the declaration calls the function.

    Attributes:
        function: The undecorated function.
        compiled: Its `CompiledFunction` if it is declared with compile=True, and otherwise None.
        attribute: The function's own name.
        name: The name in studies and result tables.
        module: The name of the module that defines the function.
        is_factory: Whether the function builds a declaration from a study's structure; see `mcstudy.model.binding`.
        structure: For a declaration that a factory built, the settings that rebuild it: a design's [model] table, or
            a method's options. They enter the keys of stored work and the manifest.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str | None,
        *,
        bind: bool = False,
        structure: Mapping[str, Any] | None = None,
    ) -> None:
        self.is_factory = bind
        self.structure = structure
        unwrapped = function.func if isinstance(function, functools.partial) else function
        self.function = function
        self.compiled: Any = None
        self.attribute: str = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        self.name = name or self.attribute
        self.module: str = getattr(unwrapped, "__module__", None) or ""
        self.__doc__ = inspect.getdoc(unwrapped) or ""

    def set_compilation(self, is_compiled: bool, is_batch: bool) -> None:
        """Apply the setting `compile`, which is only for per-replicate code."""
        if is_compiled and (is_batch or self.is_factory):
            raise InputError(
                f"{self.name}: compile=True is for per-replicate code, and cannot be combined with batch or bind. "
                "In batch code, compile a helper with @mcstudy.kernel."
            )
        if is_compiled:
            # Imported by name: the compiler depends on this module, and is slow to import.
            compiler = _import_attribute("mcstudy.model.compiled.function", "CompiledFunction")
            self.compiled = compiler(self.function, f"{type(self).__name__} '{self.name}'")

    @property
    def built_in(self) -> bool:
        """Whether the function is part of this package. To ask what follows from that, use a specific property."""
        return self.module.startswith("mcstudy.")

    @property
    def is_from_user_file(self) -> bool:
        """Whether the function is in a file that a study names as "file.py:function"."""
        return self.module.startswith(USER_MODULE_PREFIX)

    @property
    def is_importable(self) -> bool:
        """Whether workers can import the function's module, from this package or from the snapshot."""
        return self.built_in or self.is_from_user_file

    @property
    def is_versioned(self) -> bool:
        """Whether the package's source hash covers the function, so that it needs no fingerprint of its own."""
        return self.built_in

    @property
    def is_pure(self) -> bool:
        """Whether the result is known to depend only on the arguments, and not on files or global state."""
        return self.built_in

    @property
    def needs_timeout(self) -> bool:
        """Whether a call may fail to return."""
        return not self.built_in

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the undecorated function."""
        return self.function(*args, **kwargs)

    def __replace__(self, **changes: Any) -> Self:
        replaced = object.__new__(type(self))
        vars(replaced).update(vars(self) | changes)
        return replaced

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        # Pickle by reference where workers can import the declaration, and otherwise by value.
        if self.is_importable and getattr(sys.modules.get(self.module), self.attribute, None) is self:
            return _import_attribute, (self.module, self.attribute)
        return super().__reduce_ex__(protocol)
