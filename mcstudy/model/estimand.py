"""Estimands: the population quantities that methods estimate."""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal

from mcstudy.errors import build_unknown_name_error
from mcstudy.model.declaration import Declaration
from mcstudy.model.scales import Scale

KINDS = ("location", "effect", "spread", "variance", "unitless")
# A module global, like `__warningregistry__`. It also holds the estimands that the module's functions define locally.
_MODULE_REGISTRY = "__mcstudy_estimands__"


def _skip_definition() -> None:
    """Substitute for the definition of an estimand whose true value only a design can state."""


class Estimand(Declaration):
    """A population quantity.

    Attributes:
        name: Its name, or a pattern with `*` such as "slope_*".
        kind: One of `KINDS`, which determines how it converts between scales and units, or None.
        null: Its natural null value, or None. The default for an "effect" is 0.
        has_definition: Whether `definition` was given: a function that computes it from a large sample.
        display: "exp" if it is the log of a ratio, for which `analyse` also prints the ratio.
        reference: Returns each replicate's mean that the estimand's percents refer to. Its arguments request batch
            arrays, and `name` for the estimand's name. `mcstudy.model.reference` describes the default.
        is_omnibus: Whether its true value is a distance from a null hypothesis, and so has no direction.
        null_proxy: Another estimand with the same natural null hypothesis. Where this one has no true value, that
            one shows whether the null hypothesis is true.
        description: Its definition in words, for users whose code borrows it by name.
    """

    def __init__(
        self,
        name: str | None,
        kind: str | None = None,
        null: float | None = None,
        definition: Callable[..., float] | None = None,
        *,
        display: Literal["exp"] | None = None,
        reference: Callable[..., Any] | None = None,
        is_omnibus: bool = False,
        null_proxy: str | None = None,
        description: str = "see the catalogue",
    ) -> None:
        super().__init__(definition or _skip_definition, name)
        if kind is not None and kind not in KINDS:
            raise build_unknown_name_error("kind of estimand", kind, KINDS)
        self.kind = kind
        self.null = 0.0 if null is None and kind == "effect" else null
        self.has_definition = definition is not None
        self.display = display
        self.reference = reference
        self.is_omnibus = is_omnibus
        self.null_proxy = null_proxy
        self.description = description

    def get_natural_null(self, scale: Scale) -> float | None:
        """Return `null`, or None for a location that is not positive, which only raw values can equal."""
        if self.kind == "location" and self.null is not None and self.null <= 0 and not scale.has_design_units:
            return None
        return self.null


def estimand(
    function: Callable[..., float] | None = None,
    *,
    null: float | None = None,
    kind: str | None = None,
    name: str | None = None,
) -> Any:
    """Define an estimand for any design. Unless the design states it, its true value is `function` of a large sample.

    Args:
        function: Its argument names request the design's arrays and parameters. The first axis of an array is the
            observation, and there is no replicate axis.
        null: The natural null value.
        kind: "location", "effect", "spread", "variance" or "unitless", for conversion between scales and units.
        name: The estimand's name. The default is the function's name.
    """
    if function is None:
        return functools.partial(estimand, null=null, kind=kind, name=name)
    declaration = Estimand(name, kind, null, function)
    if not declaration.is_importable:
        caller_globals = sys._getframe(1).f_globals
        caller_globals.setdefault(_MODULE_REGISTRY, {})[declaration.name] = declaration
    return declaration


def get_registered_estimands(module_globals: Mapping[str, Any]) -> list[Estimand]:
    """Return the latest estimand of each name that a script, notebook or imported module has defined."""
    return list(module_globals.get(_MODULE_REGISTRY, {}).values())


def match_name(name: str, pattern: str) -> bool:
    """Return whether `name` equals `pattern`, or matches it where `pattern` contains `*`."""
    return name == pattern or ("*" in pattern and fnmatchcase(name, pattern))


def match_numbered_name(name: str, pattern: str) -> bool:
    """Return whether `name` matches `pattern` with a number in place of each `*`."""
    return re.fullmatch(re.escape(pattern).replace(r"\*", r"(\d+|\*)"), name) is not None


def match_either_name(first: str, second: str) -> bool:
    """Return whether either of two names or patterns matches the other."""
    return match_name(first, second) or match_name(second, first)
