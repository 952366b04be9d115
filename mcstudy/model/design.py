"""Designs: data-generating processes that map parameters to named arrays."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.model.declaration import Declaration, call_with_available, get_arguments
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import OneOf, ParameterSpec, infer_parameter_spec
from mcstudy.model.scales import convert_percent_to_log
from mcstudy.model.schema import Schema

REQUIRED = ...  # the default of a parameter that has none
_UNIT_PARAMETERS = {"units": ParameterSpec(parse=OneOf("raw", "percent")), "rounding": ParameterSpec(at_least=0)}
_UNIT_DEFAULTS = {"units": "raw", "rounding": 0.0}


class Crossed(NamedTuple):
    """An array of counts that cross-classifies subjects by two variables.

    Attributes:
        first: The column of the first variable in a table with a row for each subject.
        second: The column of the second variable.
        paired: Whether both variables have the same categories.
        yes_no: Whether those categories are no and yes, in that order.
    """

    first: str
    second: str
    paired: bool = False
    yes_no: bool = False


class Binding(NamedTuple):
    """What a design that a factory built may tell the engine. Each function takes any of the design's parameters.

    Attributes:
        presets: Returns values, such as a pilot study's estimates, that apply unless the study sets them. Unlike
            defaults, they enter a cell's keys. Its arguments may still be unevaluated expressions.
        count_values: Returns the approximate number of values in one replicate.
        describe: Returns the text that `--dry-run` prints about a cell.
        summary: A few words that tell this structure from others, for a sentence that names the design.
        notes: Sentences that tell the user how their data were interpreted.
        observed: The arrays, without a replicate axis, of the table that `analyse` was given.
        option_operands: The names that the options of the study's methods use in expressions.
    """

    presets: Callable[..., Mapping[str, Any]] | None = None
    count_values: Callable[..., int] | None = None
    describe: Callable[..., str] | None = None
    summary: str = ""
    notes: Sequence[str] = ()
    observed: Mapping[str, Any] | None = None
    option_operands: tuple[str, ...] = ()


class Design(Declaration):
    """A data-generating function and its metadata. `design` describes the arguments.

    Attributes:
        function_parameters: The names of the function's arguments other than `rng`.
        parameters: The specification of each parameter, including `units` and `rounding` if `has_units` is true.
        defaults: The default of each parameter, or `REQUIRED`.
        has_units: Whether the design has an outcome and a parameter in the outcome's units.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        batch: bool = False,
        deferred: bool = False,
        compile: bool = False,
        truth: Callable[..., Mapping[str, Any]] | Mapping[str, float] | None = None,
        outcome: Sequence[str] | str = (),
        pool_ranks: bool = True,
        outcomes: Callable[..., tuple[Mapping[str, Any], Any]] | None = None,
        check: Callable[..., None] | None = None,
        counts: Mapping[str, str | Crossed] | None = None,
        schema: Schema | None = None,
        estimands: Sequence[Estimand] = (),
        null_parameters: Mapping[str, Sequence[str]] | None = None,
        name: str | None = None,
        bind: bool = False,
        structure: Mapping[str, Any] | None = None,
        binding: Binding | None = None,
    ) -> None:
        super().__init__(function, name, bind=bind, structure=structure)
        self.binding = binding or Binding()
        self.batch = batch
        self.deferred = deferred
        self.set_compilation(compile, batch)
        self.truth = truth if callable(truth) else lambda: truth or {}
        self.outcome = (outcome,) if isinstance(outcome, str) else tuple(outcome)
        self.pools_ranks = pool_ranks
        self.outcomes = outcomes
        self.check = check
        self.counts = dict(counts or {})
        self.schema = schema
        self.estimands = tuple(estimands)

        arguments = {} if bind else dict(get_arguments(function))
        if arguments.pop("rng", None) is None and not bind:
            raise InputError(f"The design {self.name} must take an argument called rng, and draw only from it.")
        self.function_parameters = tuple(arguments)
        self.parameters = {name: infer_parameter_spec(argument) for name, argument in arguments.items()}
        self.defaults: dict[str, Any] = {
            name: REQUIRED if argument.default is argument.empty else argument.default
            for name, argument in arguments.items()
        }
        self.has_units = bool(self.outcome) and any(spec.kind for spec in self.parameters.values())
        if self.has_units:
            self.parameters |= _UNIT_PARAMETERS
            self.defaults |= _UNIT_DEFAULTS

        self.null_parameters = {
            pattern: (names,) if isinstance(names, str) else tuple(names)
            for pattern, names in (null_parameters or {}).items()
        }
        for parameter in [*names for names in self.null_parameters.values()]:
            if parameter not in self.function_parameters:
                raise build_unknown_name_error("parameter in null_parameters:", parameter, self.function_parameters)

    @property
    def states_all_truths(self) -> bool:
        """Whether a catalogue estimand that `truth` omits, and that has no definition, does not apply to the design."""
        return self.built_in

    def get_presets(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the presets of a cell for which the study sets `values`."""
        return call_with_available(self.binding.presets, {**self.defaults, **values}) if self.binding.presets else {}

    def uses_percent_units(self, values: Mapping[str, Any]) -> bool:
        """Return whether the cell with the parameter `values` is in percent units."""
        return self.has_units and values["units"] == "percent"

    def get_latent_arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the function's arguments for a cell's `values`, with percent units converted to 100·ln."""
        arguments = {name: values[name] for name in self.function_parameters}
        if self.uses_percent_units(values):
            for name, value in arguments.items():
                if (kind := self.parameters[name].kind) and value is not None:
                    arguments[name] = convert_percent_to_log(kind, value)
        return arguments


def design(function: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Declare a design: a function of `rng` and its parameters that returns {name: array} or a DataFrame.

    Args:
        function: The function, when the decorator is used without arguments.
        **settings: Any of the following.

    Keyword Args:
        batch: If true, `rng` is the engine's batch generator, and the last axis of every array is the replicate.
        deferred: If true, a batch design may draw sufficient statistics; see `mcstudy.model.subjects`.
        compile: If true, the per-replicate function is compiled with Numba. Its results do not change.
        truth: A function of any of the parameters that returns {estimand: true value}. If it also takes
            `population`, it gives the true values on every scale; see `mcstudy.model.population`.
        outcome: The arrays that a scale transforms. The first is the reference for percent effects.
        pool_ranks: Whether the rank scale ranks the `outcome` arrays together. Use false for different variables.
        outcomes: For `exact`: a function of the parameters that returns every possible sample, as batch arrays, and
            the probability of each.
        check: A function of the parameters that raises ValueError for an invalid combination of values.
        counts: For `sample` and `analyse`, if arrays count subjects: {array: the parameter that is its total}, with
            an array for each group, or {array: Crossed(...)}.
        schema: The meaning of each array; see `mcstudy.model.schema`. By default `sample` and `analyse` infer it.
        estimands: The design's own estimands, which take precedence over those that methods declare.
        null_parameters: For `plan`: {estimand: the parameters to change first to make its null hypothesis true}. It is
            needed only if the default, which prefers `Effect` parameters, would change the wrong one.
        name: The design's name. The default is the function's name.
        bind: If true, the function takes any field of `StudyStructure`, such as `model`, and returns the design.
    """
    if function is None:
        return functools.partial(design, **settings)
    return Design(function, **settings)
