"""The part of a study that a worker needs in order to simulate any cell."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from mcstudy.estimators.magnitudes import MagnitudeThresholds, SmallestEffect
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.declaration import Declaration
from mcstudy.model.design import Design
from mcstudy.model.estimand import Estimand, match_name, match_numbered_name
from mcstudy.model.method import Method
from mcstudy.study.grid import Cell


@dataclass(frozen=True)
class SimulationSpec:
    """The resolved declarations and scoring settings of a study. Other fields equal the study keys of their names.

    Attributes:
        estimands: Every estimand that a name may refer to, in order of precedence.
        borrowed_estimands: Those of `estimands` that neither the design nor a method of the study declares.
        inferred_kinds: By name, the kinds that the preflight inferred for users' estimands that declare none.
        requested_estimands: The names and patterns of the estimands to score, or None for all.
        scales: The names of the scales, or None for each cell's defaults.
        keep_estimates: Whether each replicate's estimates are stored.
        notices: What the user should be told about how the preflight interpreted the study.
        stored_truths: Simulated true values from earlier runs and the preflight, as `encode_truths` returns them.
        max_truth_replicates: For a slow design, the most replicates from which a true value is simulated.
    """

    design: Design
    configured_methods: tuple[ConfiguredMethod, ...]
    estimands: tuple[Estimand, ...]
    borrowed_estimands: frozenset[Estimand] = frozenset()
    inferred_kinds: dict[str, str] = field(default_factory=dict)
    requested_estimands: tuple[str, ...] | None = None
    scales: tuple[str, ...] | None = None
    levels: tuple[float, ...] = (0.9,)
    alpha: float = 0.05
    alternative: str = "two-sided"
    null_values: dict[str, float] = field(default_factory=dict)
    smallest_effect: dict[str, SmallestEffect] = field(default_factory=dict)
    magnitude_thresholds: MagnitudeThresholds = field(default_factory=MagnitudeThresholds)
    target_width: float | None = None
    equivalence_margins: dict[str, tuple[float, float]] = field(default_factory=dict)
    measures: tuple[str, ...] = ()
    exact: bool = False
    keep_estimates: bool = False
    notices: tuple[str, ...] = ()
    stored_truths: Mapping[str, bytes] = field(default_factory=dict)
    max_truth_replicates: int | None = None

    @functools.cached_property
    def _estimand_cache(self) -> dict[str, Estimand | None]:
        return {}

    def find_estimand(self, name: str) -> Estimand | None:
        """Return the first of `estimands` whose name or pattern matches `name`, or None."""
        if name not in self._estimand_cache:
            # A user's "effect_size" is not one of the catalogue's effect_1, effect_2 and so on.
            matches = (
                estimand
                for estimand in self.estimands
                if (match_numbered_name if estimand in self.borrowed_estimands else match_name)(name, estimand.name)
            )
            self._estimand_cache[name] = next(matches, None)
        return self._estimand_cache[name]

    def get_kind(self, name: str) -> str | None:
        """Return the declared or inferred kind of the estimand `name`, by which its values convert between scales."""
        estimand = self.find_estimand(name)
        return (estimand and estimand.kind) or self.inferred_kinds.get(name)

    def is_requested(self, name: str) -> bool:
        """Return whether the estimand `name` is scored."""
        if self.requested_estimands is None:
            return True
        return any(match_name(name, pattern) for pattern in self.requested_estimands)

    def get_default_scales(self, cell: Cell) -> tuple[str, ...]:
        """Return the names of the scales of `cell` in a study that does not set `scales`."""
        return ("raw", "log") if self.design.uses_percent_units(cell.values) else ("raw",)

    def get_scales(self, cell: Cell) -> tuple[str, ...]:
        """Return the names of the scales on which `cell` is analysed."""
        return self.scales or self.get_default_scales(cell)

    def get_levels(self, configured_method: ConfiguredMethod) -> tuple[float, ...]:
        """Return the confidence levels at which a method is scored: its fixed level if it has one, else the study's."""
        fixed_level = configured_method.method.fixed_level
        return (fixed_level,) if fixed_level else self.levels

    @property
    def declarations(self) -> list[Declaration]:
        """Every declaration that the study may call."""
        methods = [*configured.method.list_wrapped_methods() for configured in self.configured_methods]
        return [self.design, *methods, *self.estimands]

    @property
    def has_iterative_method(self) -> bool:
        """Whether a method has a high cost for each call and for each replicate."""
        return any(configured.method.is_iterative for configured in self.configured_methods)

    @property
    def built_in(self) -> bool:
        """Whether the study calls no user code."""
        return all(declaration.built_in for declaration in self.declarations)

    @property
    def is_pure(self) -> bool:
        """Whether no function of the study can depend on files or global state."""
        return all(declaration.is_pure for declaration in self.declarations)

    @property
    def has_pure_truths(self) -> bool:
        """Whether no true value can depend on files or global state."""
        return self.design.is_pure and all(estimand.is_pure for estimand in self.estimands)

    @property
    def user_functions(self) -> list[Design | Method]:
        """The design and the methods that can depend on files or global state."""
        innermost_methods = (configured.innermost.method for configured in self.configured_methods)
        functions: list[Design | Method] = [self.design, *innermost_methods]
        return [function for function in functions if not function.is_pure]

    def list_user_method_indices(self) -> list[int]:
        """Return the indices of the methods whose tallies can depend on files or global state."""
        methods = enumerate(self.configured_methods)
        return [index for index, configured in methods if not (configured.method.is_pure and self.has_pure_truths)]

    @property
    def needs_timeout(self) -> bool:
        """Whether a function of the study may fail to return."""
        return any(declaration.needs_timeout for declaration in self.declarations)
