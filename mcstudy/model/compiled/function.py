"""Run a user's per-replicate function, compiled, on a block of replicates."""

import functools
import linecache
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numba.core.errors import NumbaError

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, IntArray
from mcstudy.model.compiled.block_loop import BlockLoop, Rows, infer_type
from mcstudy.model.compiled.diagnostics import UncompilableError, summarize_error
from mcstudy.model.compiled.program import Program, convert_constant
from mcstudy.model.compiled.records import UNKNOWN_ERROR, Item, iterate_layouts, read_records
from mcstudy.model.compiled.source import SourceStore, unwrap_user_function
from mcstudy.model.compiled.translation import ParameterItem, translate_entry
from mcstudy.model.declaration import get_arguments
from mcstudy.warning_capture import capture_warnings

# The preflight and `analyse` run only replicates below this index, and every cell starts with them.
_VERIFIED_REPLICATE_COUNT = 32
_VERIFICATION_SECONDS = 0.005  # for each block, after its first replicate
_MAX_PROGRAM_COUNT = 16


class ResultGroup(NamedTuple):
    """Replicates that returned the same keys, fields and shapes, or that raised.

    Attributes:
        indices: Their indices in the block.
        items: What they returned, by key; the key of a bare value is None. None if they raised.
        shares_exception: Whether all raised at one of the user's statements, so that one shows the exception of all.
    """

    indices: IntArray
    items: dict[str | None, Item] | None
    shares_exception: bool = False


class _CompiledProgram(NamedTuple):
    program: Program
    namespace: dict[str, Any]
    digest: str
    loops: dict[tuple[Any, ...], BlockLoop]  # by argument types


def select_verified_indices(start: int, indices: Iterable[int]) -> Iterator[int]:
    """Yield those of `indices`, in a block that begins at replicate `start`, to compare with the uncompiled code."""
    deadline = time.process_time() + _VERIFICATION_SECONDS
    for index in indices:
        if start + index >= _VERIFIED_REPLICATE_COUNT:
            return
        yield int(index)
        if time.process_time() > deadline:
            return


class CompiledFunction:
    """The compiled form of `function`. `description`, such as "Method 'welch'", begins its error messages."""

    def __init__(self, function: Callable[..., Any], description: str) -> None:
        self._function = function
        self._description = description
        self._sources = SourceStore()
        self._programs: dict[str, _CompiledProgram] = {}

    def __getstate__(self) -> dict[str, Any]:
        self._sources.add_reachable(getattr(self._function, "func", self._function))
        return vars(self) | {"_programs": {}}

    def run_block(
        self, start: int, count: int, arguments: Mapping[str, Any], seeds: Array | None, levels: tuple[float, ...] = ()
    ) -> tuple[Program, list[ResultGroup]]:
        """Call the function for each of `count` replicates, and return its program and its results.

        Args:
            start: The index of the first replicate in its cell.
            count: The number of replicates.
            arguments: The arguments other than `rng`. One that differs between replicates is a `Rows`.
            seeds: The states of `rng`, shaped (4, replicate), or None if the function does not take it.
            levels: The levels at which to evaluate `Estimate(limits=...)`.

        Raises:
            InputError: If the function cannot be compiled.
        """
        dynamic, static = self._split_arguments(arguments)
        try:
            compiled = self._get_program(list(dynamic), static, levels, may_be_stale=start < _VERIFIED_REPLICATE_COUNT)
            loop = self._get_loop(compiled, dynamic)
        except UncompilableError as error:
            raise self._build_refusal(error) from None
        words, offsets, layouts = loop.run_replicates(count, list(dynamic.values()), seeds)
        groups = []
        for indices in iterate_layouts(layouts):
            layout = layouts[indices[0]]
            if layout >= 0:
                groups.append(ResultGroup(indices, read_records(words, offsets, indices, compiled.program.keys)))
            else:
                groups.append(ResultGroup(indices, None, layout != UNKNOWN_ERROR and not compiled.program.has_handlers))
        return compiled.program, groups

    def build_mismatch_error(self, replicate: int, difference: str) -> InputError:
        """Return the error for a `difference` between the compiled and the uncompiled function in `replicate`."""
        return InputError(
            f"{self._description} gives different results with compile=True: in replicate {replicate + 1}, "
            f"{difference}. It must draw only from `rng`, keep no state, keep integers within 64 bits, and not depend "
            "on rounding error or on the order of tied values. Otherwise remove compile=True."
        )

    def _split_arguments(self, arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the arguments that the machine code receives, and those that it is specialised for."""
        parameters = get_arguments(self._function)
        defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if parameter.default is not parameter.empty
        }
        dynamic: dict[str, Any] = {}
        static: dict[str, Any] = {}
        for name, value in (defaults | dict(arguments)).items():
            if name == "rng":
                continue
            if name == "truth" and isinstance(value, Mapping):
                items = {key: ParameterItem(f"_truth{index}") for index, key in enumerate(value)}
                dynamic |= {items[key].parameter_name: value[key] for key in value}
                static[name] = items
            elif value is None or isinstance(value, int | float | str | list | tuple | np.ndarray | np.generic):
                dynamic[name] = convert_constant(value)
            else:
                static[name] = value
        return dynamic, static

    def _get_program(
        self, names: list[str], static: dict[str, Any], levels: tuple[float, ...], may_be_stale: bool
    ) -> _CompiledProgram:
        key = repr((names, static))
        for candidate in (key, f"{key} at {levels}"):
            compiled = self._programs.get(candidate)
            if compiled and not (may_be_stale and compiled.program.is_stale()):
                return compiled
        function = self._function
        if isinstance(function, functools.partial) and not function.args:
            function = function.func
        if (entry := unwrap_user_function(function)) is None:
            raise InputError(f"{self._description} has compile=True, which requires a function written with def.")
        program = Program(self._sources, levels)
        translate_entry(program, entry, [*names, "rng" if "rng" in get_arguments(entry) else "_rng"], static)
        if len(self._programs) >= _MAX_PROGRAM_COUNT:
            self._programs.clear()
        compiled = _CompiledProgram(program, *program.compile_functions(), loops={})
        self._programs[f"{key} at {levels}" if any(site.has_limits for site in program.sites) else key] = compiled
        return compiled

    def _get_loop(self, compiled: _CompiledProgram, arguments: dict[str, Any]) -> BlockLoop:
        key = tuple([(isinstance(value, Rows), self._infer_type(name, value)) for name, value in arguments.items()])
        if key not in compiled.loops:
            compiled.program.compile_error = None
            try:
                with capture_warnings():  # Numba's own are not the method's
                    compiled.loops[key] = BlockLoop(compiled.namespace, compiled.digest, list(arguments.values()))
            except Exception as error:
                code = compiled.program.translations[-1].function.__code__
                fallback = UncompilableError(code.co_filename, code.co_firstlineno, *summarize_error(error))
                raise compiled.program.compile_error or fallback from error
        return compiled.loops[key]

    def _infer_type(self, name: str, value: Any) -> Any:
        try:
            return infer_type(value)
        except ValueError, NotImplementedError, NumbaError:
            received = f"an array of dtype {value.values.dtype}" if isinstance(value, Rows) else f"{value!r:.50}"
            raise InputError(
                f"{self._description} cannot be compiled, because its argument {name} is {received}. "
                "Pass numbers, strings, tuples and numeric arrays, or remove compile=True."
            ) from None

    def _build_refusal(self, error: UncompilableError) -> InputError:
        line = linecache.getline(error.filename, error.line_number).strip()
        return InputError(
            f"{self._description} cannot be compiled: {error.reason}.\n"
            f"{error.filename}, line {error.line_number}{f': {line}' if line else ''}\n"
            f"{error.advice} Or remove compile=True."
        )


def is_close(compiled: Any, uncompiled: Any) -> bool:
    """Return whether two numbers or arrays have one shape, and are equal up to the rounding error of an iteration."""
    if np.shape(compiled) != np.shape(uncompiled):
        return False
    if np.array_equal(compiled, uncompiled):
        return True
    magnitude = np.abs(np.asarray(uncompiled, float)[np.isfinite(uncompiled)]).max(initial=0.0)
    return bool(np.allclose(compiled, uncompiled, rtol=1e-6, atol=1e-9 * magnitude + 1e-12, equal_nan=True))
