"""Infer the kind of a user's estimand from how its definition responds to a change of the outcome's units."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mcstudy.model.declaration import call_with_available
from mcstudy.model.estimand import Estimand

_FACTOR = 4.0  # a power of 2, so that multiplication is exact
_TOLERANCE = 1e-6


def infer_kind(estimand: Estimand, arguments: Mapping[str, Any], outcome: Sequence[str]) -> str | None:
    """Return the kind of `estimand`, or None if its definition follows no kind's rule.

    `arguments` has the parameters and the arrays of a pooled sample, of which `outcome` names those that have units.
    A spread is returned as "effect", since the two convert alike.
    """
    names = [name for name in outcome if name in arguments]

    def evaluate(factor: float, shift: float) -> float:
        transformed = {name: arguments[name] * factor + shift for name in names}
        return float(call_with_available(estimand.function, {**arguments, **transformed}))

    try:
        shift = 1 + float(abs(arguments[names[0]]).max())
        value, scaled, shifted = evaluate(1, 0), evaluate(_FACTOR, 0), evaluate(1, shift)
    except Exception:  # the preflight reports the exception when it computes the true value
        return None
    if not value:  # 0 follows every rule
        return None
    if math.isclose(shifted, value, rel_tol=_TOLERANCE):
        factors = {"unitless": 1.0, "effect": _FACTOR, "variance": _FACTOR**2}
    else:
        factors = {"location": _FACTOR} if math.isclose(shifted, value + shift, rel_tol=_TOLERANCE) else {}
    return next(
        (kind for kind, factor in factors.items() if math.isclose(scaled, factor * value, rel_tol=_TOLERANCE)), None
    )
