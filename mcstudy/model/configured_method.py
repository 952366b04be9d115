"""A method together with the label and options that a study gives it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mcstudy.model.method import Method
lazy from mcstudy.model.expressions import Expression


@dataclass(frozen=True)
class ConfiguredMethod:
    """A method as one study uses it. The preflight resolves `method` and `estimands` if they are ambiguous or empty.

    Attributes:
        label: The value of the `method` column in result tables.
        method: The declaration.
        options: The options that the study sets.
        estimands: The names or name patterns of the estimands that the method returns.
        candidate_methods: The built-in methods that share the name, until the design's arrays select one.
        default_estimand: The estimand of an Estimate or a (lower, upper) pair that is returned without a name.
        option_expressions: The options that vary between cells. Until `configure_for_cell` evaluates them, `options`
            or the method's `structure` has their text, and the method cannot be called.
        factory: The factory that built `method`, or None.
        factory_options: The constant options that `factory` received.
    """

    label: str
    method: Method
    options: dict[str, Any] = field(default_factory=dict)
    estimands: tuple[str, ...] = ()
    candidate_methods: tuple[Method, ...] = ()
    default_estimand: str = ""
    option_expressions: Mapping[str, Expression] = field(default_factory=dict)
    factory: Method | None = None
    factory_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def innermost(self) -> ConfiguredMethod:
        """The method inside all wrappers, which is this one if it wraps none."""
        return self.method.inner.innermost if self.method.inner else self

    def with_changes(self, **changes: Any) -> ConfiguredMethod:
        """Return a copy with the fields in `changes` replaced."""
        return dataclasses.replace(self, **changes)
