"""Map library functions to their compiled replacements, and advise on those that have none."""

import sys
from typing import Any

import numpy as np
from numba.core.registry import cpu_target

from mcstudy.model.compiled.array_functions import ARRAY_FUNCTIONS
from mcstudy.model.compiled.reductions import REDUCTIONS
from mcstudy.model.compiled.scipy_functions import (
    DISTRIBUTIONS,
    STATS_FUNCTIONS,
    TAIL_FUNCTIONS,
    define_distribution_method,
    link_special_function,
)

_REPLACEMENTS: dict[Any, Any] = REDUCTIONS | ARRAY_FUNCTIONS | TAIL_FUNCTIONS
ARRAY_METHODS = {
    name: _REPLACEMENTS[getattr(np, name)]
    for name in ("all", "any", "argsort", "clip", "dot", "max", "mean", "min", "prod", "std", "sum", "var")
}
# Numba requires a tuple as the first argument of these, where NumPy also takes a list.
STACKING_FUNCTIONS = (np.column_stack, np.concatenate, np.dstack, np.hstack, np.stack, np.vstack)

_SCIPY_ADVICE = (
    "Compute the statistic with NumPy and return mcstudy.Estimate(estimate, se=..., df=...), from which intervals and "
    "p values follow. From SciPy, compiled code can call scipy.special; rankdata, sem and trim_mean; and cdf, sf, ppf, "
    f"isf and interval of {', '.join(DISTRIBUTIONS)}."
)
_ADVICE_BY_MODULE = {
    "numpy.random": "Draw from the argument rng, as in rng.normal(0, 1, n).",
    "random": "Draw from the argument rng, as in rng.normal(0, 1, n).",
    "scipy": _SCIPY_ADVICE,
    "pandas": "Use NumPy arrays, with a boolean mask to select a group.",
    "statsmodels": "Fit the model with np.linalg.lstsq or np.linalg.solve.",
    "statistics": "Use np.mean, np.median, np.var or np.std.",
}


def find_replacement(value: Any) -> Any:
    """Return the compiled replacement of the library function `value`, or None if it has none."""
    if not callable(value) or value.__hash__ is None:
        return None
    if value in _REPLACEMENTS:
        return _REPLACEMENTS[value]
    name = getattr(value, "__name__", "")
    special = sys.modules["scipy.special"]
    if isinstance(value, np.ufunc) and getattr(special, name, None) is value:
        return link_special_function(name)
    stats = sys.modules.get("scipy.stats")  # importing it is slow, and unnecessary unless the user's code has
    if stats and name in STATS_FUNCTIONS and getattr(stats, name) is value:
        return STATS_FUNCTIONS[name]
    owner = getattr(value, "__self__", None)
    distribution_name = get_distribution_name(owner)
    return define_distribution_method(distribution_name, name) if distribution_name else None


def get_distribution_name(value: Any) -> str | None:
    """Return the name of `value` if it is a `scipy.stats` distribution that has compiled methods."""
    stats = sys.modules.get("scipy.stats")
    return next((name for name in DISTRIBUTIONS if stats and getattr(stats, name) is value), None)


def get_module_name(value: Any) -> str:
    """Return the module that defines `value`, or for a bound method its object's class."""
    owner = getattr(value, "__self__", None)
    if owner is not None and not isinstance(owner, type(sys)):
        return type(owner).__module__
    return getattr(value, "__module__", None) or type(value).__module__


def is_global_generator(value: Any) -> bool:
    """Return whether `value` draws from a generator other than `rng`. Numba would substitute its own."""
    return callable(value) and (get_module_name(value) + ".").startswith(("numpy.random.", "random."))


def is_supported(value: Any) -> bool:
    """Return whether Numba has a type for `value`. This is slow, and meant for explaining an error."""
    try:
        cpu_target.typing_context.resolve_value_type(value)
    except Exception:
        return False
    return True


def advise_on_value(value: Any) -> str:
    """Return what to write in place of the unsupported function or object `value`."""
    module = get_module_name(value) + "."
    advice = (text for prefix, text in _ADVICE_BY_MODULE.items() if module.startswith(f"{prefix}."))
    if callable(value):
        return next(advice, "Write it as a loop over NumPy arrays, in a function of your own.")
    return next(advice, "Use numbers, strings, tuples and NumPy arrays.")
