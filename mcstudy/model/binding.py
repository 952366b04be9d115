"""Designs and methods that are built from a study's structure, before its grid expands.

With `bind=True`, the decorated function is a factory. It returns an ordinary `Design` or `Method`, so the engine needs
no knowledge of the structure.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.declaration import Declaration, call_with_available, get_required_arguments
from mcstudy.model.design import Design
from mcstudy.model.method import Method
from mcstudy.model.population import SimulatedPopulation


class StudyStructure(NamedTuple):
    """What the factory of a design may request, by argument name.

    Attributes:
        model: The study's [model] table, or None.
        parameter_names: Every name that the study gives a value or a prior.
        method_options: The options of each entry of the study's `methods`.
        data: The study's [data] table, or None.
        base_directory: The directory that file names are relative to.
        table: The real data that `analyse` was given, or None.
    """

    model: Mapping[str, Any] | None = None
    parameter_names: Collection[str] = ()
    method_options: Sequence[Mapping[str, Any]] = ()
    data: Mapping[str, Any] | None = None
    base_directory: Path = Path()
    table: Any = None


class KeywordFunction:
    """A function whose argument names are known only at run time. It calls `function` with a dict of its arguments.

    Attributes:
        function: A function of {argument name: value}.
    """

    def __init__(
        self, function: Callable[[dict[str, Any]], Any], arguments: Sequence[str | inspect.Parameter], doc: str = ""
    ) -> None:
        self.function = function
        self.__doc__ = doc
        self._arguments = [
            declare_argument(argument) if isinstance(argument, str) else argument for argument in arguments
        ]

    @property
    def __signature__(self) -> inspect.Signature:
        # Built on demand, since unpickling a signature rejects a required argument that follows an optional one.
        return inspect.Signature(self._arguments, __validate_parameters__=False)

    def __call__(self, /, **arguments: Any) -> Any:
        """Call `function` with `arguments`."""
        return self.function(arguments)


def declare_argument(name: str, annotation: Any = inspect.Parameter.empty, default: Any = ...) -> inspect.Parameter:
    """Declare an argument of a `KeywordFunction`, which is required if `default` is `...`."""
    # Only this kind of argument may be named like a Python keyword, as a variable called `class` is.
    argument = inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY, annotation=annotation)
    return argument if default is ... else argument.replace(default=default)


def _call_factory[T: Declaration](factory: T, available: Mapping[str, Any]) -> list[T]:
    for name in get_required_arguments(factory.function):
        if name not in available:
            raise InputError(f"{factory.name} takes '{name}', but bind=True supplies only: {', '.join(available)}.")
    returned = call_with_available(factory.function, available)
    candidates = returned if isinstance(returned, list) and isinstance(factory, Method) else [returned]
    if not candidates or any(not isinstance(bound, type(factory)) or bound.is_factory for bound in candidates):
        raise InputError(f"{factory.name} has bind=True, so it must return a {type(factory).__name__}.")
    identity = {"name": factory.name, "attribute": factory.attribute, "module": factory.module}
    return [bound.__replace__(**identity) for bound in candidates]


def bind_design(design: Design, structure: StudyStructure | None = None) -> Design:
    """Return the design that the factory `design` builds for `structure`, or `design` itself if it is no factory."""
    structure = structure or StudyStructure()
    if not design.is_factory:
        if structure.model is not None:
            raise InputError(f'The design {design.name} takes no [model] table. To use one, set design = "formula".')
        return design
    (bound,) = _call_factory(design, structure._asdict())
    bound.__doc__ = f"{design.__doc__}\n{bound.__doc__}"  # the summary, then the parameters' descriptions
    if bound.structure is None:
        bound.structure = structure.model
    return bound


def _describe_inner_method(inner: ConfiguredMethod) -> str | dict[str, Any]:
    """Return the value of the option `method` that selects `inner`. It omits the defaults of user code."""
    method = inner.method
    options = {**(method.options if method.built_in else {}), **inner.options, **(method.structure or {})}
    return {"name": inner.label, **options} if options else inner.label


def bind_method(method: Method, design: Design, options: Mapping[str, Any]) -> list[Method]:
    """Return the method that the factory `method` builds for the bound `design` and its validated `options`.

    A factory may return several candidates, among which the design's name or arrays then select.
    """
    candidates = _call_factory(method, {"design": design, **options})
    for bound in candidates:
        bound.designs = bound.designs or method.designs
        bound.__doc__ = bound.__doc__ or method.__doc__
        if bound.structure is None:
            bound.structure = method.options | dict(options)
        if bound.inner:
            bound.structure = {**bound.structure, "method": _describe_inner_method(bound.inner)}
    return candidates


def takes_arrays(entry: Any) -> bool:
    """Return whether an `entry` of a truth function's result is a function of the sample, and not a lazy value."""
    # Not `get_required_arguments`, whose cache would retain each lazy value's closure.
    return callable(entry) and entry.__code__.co_argcount > len(entry.__defaults__ or ())


def _merge_entries(name: str, entries: Sequence[Any]) -> Any:
    """Return one lazy true value for the methods' `entries` for the estimand `name`, which raises if they differ."""
    if len(entries) == 1 or any(map(takes_arrays, entries)):
        return entries[0]

    def evaluate_entries() -> Any:
        values = [entry() if callable(entry) else entry for entry in entries]
        numbers = [value for value in values if isinstance(value, int | float | np.ndarray)]
        if not all(np.allclose(number, numbers[0], rtol=1e-7, atol=1e-12, equal_nan=True) for number in numbers):
            raise InputError(
                f"Two methods imply different true values for the estimand '{name}', which the design does not define. "
                "Run them in separate studies, or omit it from `estimands`."
            )
        return values[0]

    return evaluate_entries


def attach_methods(design: Design, methods: Sequence[Method]) -> Design:
    """Return `design` with the `check` and `truth` of each of `methods` added to its own."""
    checks = [layer.check for method in methods for layer in method.list_wrapped_methods() if layer.check]
    truths = [method.truth for method in methods if method.truth]
    if not checks and not truths:
        return design

    def run_checks(values: dict[str, Any]) -> None:
        for check in filter(None, [design.check, *checks]):
            call_with_available(check, values)

    def merge_truths(arguments: dict[str, Any]) -> dict[str, Any]:
        merged = dict(call_with_available(design.truth, arguments))
        entries: dict[str, list[Any]] = {}
        for truth in truths:
            for name, value in call_with_available(truth, arguments).items():
                if name not in merged:
                    entries.setdefault(name, []).append(value)
        # Simulated values differ by Monte Carlo error, so only exact ones are compared.
        is_exact = not isinstance(arguments.get("population"), SimulatedPopulation)
        return merged | {
            name: _merge_entries(name, values) if is_exact else values[0] for name, values in entries.items()
        }

    truth_arguments = dict.fromkeys(name for truth in (design.truth, *truths) for name in get_required_arguments(truth))
    return copy.replace(
        design,
        check=KeywordFunction(run_checks, list(design.parameters)),
        truth=KeywordFunction(merge_truths, list(truth_arguments)) if truths else design.truth,
    )
