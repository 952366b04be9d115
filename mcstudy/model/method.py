"""Methods: functions that analyse one sample."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, override

from mcstudy.errors import InputError
from mcstudy.model.declaration import Declaration, get_arguments, get_required_arguments
from mcstudy.model.estimand import Estimand
from mcstudy.model.parameters import OneOf, parse_level
from mcstudy.model.scales import SCALES

if TYPE_CHECKING:
    from mcstudy.model.configured_method import ConfiguredMethod

# The engine supplies these even if they have a default: a stale `level=0.95` must never be scored as a 90% interval.
_ALWAYS_SUPPLIED = frozenset({"level", "alternative", "null_value", "rng"})
# With a default these are options, since `alpha` is also a common name for a penalty.
_SUPPLIED_IF_REQUIRED = frozenset({"alpha", "truth"})


class Method(Declaration):
    """An analysis function and its metadata. `method` describes the arguments.

    Attributes:
        is_default: Whether the built-in designs in `designs` run it if a study lists no methods.
        requested_arguments: The arguments that the engine supplies, such as `level` and `rng`.
        required_inputs: The design's arrays and parameters that the function requires.
        options: The default of each remaining argument.
        inner: The method that it wraps, or None; see `mcstudy.evaluation.wrapping`.
        reads_masks: False for a wrapper that is `masked` only because `inner` is.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        batch: bool = False,
        deferred: bool = False,
        masked: bool = False,
        padded: bool = False,
        all_arrays: bool = False,
        compile: bool = False,
        level: float | None = None,
        name: str | None = None,
        estimands: Sequence[Estimand | str] = (),
        designs: Sequence[str] = (),
        usual: bool = True,
        optional: Sequence[str] = (),
        for_data: bool | None = None,
        order: int = 0,
        ordinal: bool = False,
        scales: Sequence[str] = SCALES,
        decides_equivalence: bool = False,
        bind: bool = False,
        structure: Mapping[str, Any] | None = None,
        check: Callable[..., None] | None = None,
        truth: Callable[..., Mapping[str, Any]] | None = None,
        has_true_values: bool = True,
        iterative: bool = False,
    ) -> None:
        super().__init__(function, name, bind=bind, structure=structure)
        self.inner: ConfiguredMethod | None = None
        self.reads_masks = masked
        self.check = check
        self.truth = truth
        self.has_true_values = has_true_values
        self.is_iterative = iterative
        self.batch = batch
        self.deferred = deferred
        self.masked = masked
        self.padded = padded
        self.takes_all_arrays = all_arrays
        if masked and compile:
            raise InputError(
                f"{self.name}: masked=True cannot be combined with compile=True; Numba has no masked arrays."
            )
        if padded and (masked or not (batch and deferred)):
            raise InputError(
                f"{self.name}: padded=True requires batch=True and deferred=True, and excludes masked=True."
            )
        self.set_compilation(compile, batch)
        self.level = None if level is None else parse_level(level, f"The level of {self.name}")
        self.estimands = tuple(estimands)
        self.designs = tuple(designs)
        self.is_default = usual
        self.optional = tuple(optional)
        self.for_data = usual if for_data is None else for_data
        self.order = order
        self.is_ordinal = ordinal
        self.scales = tuple(map(OneOf(*SCALES), [scales] if isinstance(scales, str) else scales))
        self.decides_equivalence = decides_equivalence

        arguments = {name: argument for name, argument in get_arguments(function).items() if name not in self.optional}
        required = [name for name in get_required_arguments(function) if name in arguments]
        self.requested_arguments = (set(arguments) & _ALWAYS_SUPPLIED) | (set(required) & _SUPPLIED_IF_REQUIRED)
        self.required_inputs = tuple(name for name in required if name not in self.requested_arguments)
        self.options = {
            name: argument.default
            for name, argument in arguments.items()
            if name not in required and name not in self.requested_arguments
        }

    @property
    @override
    def built_in(self) -> bool:
        """Whether the function, and any method that it wraps, is part of this package."""
        return self.inner.method.built_in if self.inner else super().built_in

    @property
    @override
    def is_importable(self) -> bool:
        return bool(self.inner) or super().is_importable

    def list_arrays(self, available: Sequence[str]) -> list[str]:
        """Return the arrays that the method receives from a sample that has those `available`."""
        if self.takes_all_arrays:
            return list(available)
        return [name for name in (*self.required_inputs, *self.optional) if name in available]

    def list_wrapped_methods(self) -> list[Method]:
        """Return this method and those that it wraps, outermost first."""
        return [self, *(self.inner.method.list_wrapped_methods() if self.inner else ())]

    @property
    def estimand_names(self) -> tuple[str, ...]:
        """The names or name patterns of the declared estimands."""
        return tuple(estimand if isinstance(estimand, str) else estimand.name for estimand in self.estimands)

    @property
    def fixed_level(self) -> float | None:
        """The only level at which it gives intervals, or None if it gives them at any."""
        return None if "level" in self.requested_arguments else self.level

    @property
    def has_typed_options(self) -> bool:
        """Whether the values of options are validated against the function's annotations."""
        return self.built_in

    @property
    def has_two_sided_limits(self) -> bool:
        """Whether its confidence intervals are known to be two-sided for every value of `alternative`."""
        return self.built_in or "alternative" not in self.requested_arguments


def method(function: Callable[..., Any] | None = None, **settings: Any) -> Any:
    """Declare a method: a function that returns {estimand: Estimate}.

    Its argument names request the design's arrays and parameters, and `level`, `alpha`, `alternative`, `null_value`,
    `rng` or `truth`. Any other argument with a default is an option.

    Args:
        function: The function, when the decorator is used without arguments.
        **settings: Any of the following.

    Keyword Args:
        batch: If true, arrays are shaped (observation, replicate), and each field of an Estimate (replicate,).
        deferred: If true, a batch method may receive a `DeferredArray`, and shares statistics with other such methods.
            It must pass its arrays only to NumPy and `mcstudy.kernels`, and not modify what those return.
        masked: If true, it receives NumPy masked arrays, with NaN under the mask. Otherwise it receives the subjects
            who have every array that it takes.
        padded: If true, a `deferred` method receives those complete cases as `PaddedArray`s, a whole block at a time.
        all_arrays: If true, it receives every array of the design, as keyword arguments.
        compile: If true, the per-replicate function is compiled with Numba. Its results do not change.
        level: The fixed confidence level of its own intervals, if it has no `level` argument.
        name: The method's name. The default is the function's name.
        estimands: The estimands that it returns. By default the preflight discovers them.
        designs: The built-in designs that list it.
        usual: Whether those designs run it by default.
        optional: Arrays, such as a covariate, that it receives only if the design has them. Give each a default.
        for_data: Whether `analyse` runs it by default, which requires nominal coverage. The default is `usual`.
        order: Its position among a built-in design's methods. Equal values keep their order within a module.
        ordinal: Whether its result depends on the order of the categories, so that `analyse` must be given one.
        scales: The scales on which it applies; by default all. A study runs it on those of its own that are listed.
        decides_equivalence: Whether it returns the extra `equivalence` by its own rule, in place of the study's
            `equivalence_margins`.
        bind: If true, the function takes the study's `design` and its own options, and returns the method.
        check: A function of the design's parameters that raises ValueError for a cell in which the method cannot run.
        truth: Like a design's `truth`. Its keys are the method's estimands in a cell, and its values apply where
            the design states none.
        has_true_values: If false, its estimates are in other units than the true values, so only tests are scored.
        iterative: If true, it fits a model by iteration, so it gets larger blocks and a plan uses fewer replicates.
    """
    if function is None:
        return functools.partial(method, **settings)
    return Method(function, **settings)
