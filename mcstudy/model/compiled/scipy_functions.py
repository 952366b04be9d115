"""SciPy's special functions and common distributions, and `mcstudy.tails`, in compiled code."""

# mypy: allow-untyped-defs

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import get_cython_function_address, overload
from scipy import special
from scipy.special import cython_special

from mcstudy.model import tails
from mcstudy.model.compiled.memory import link_function
from mcstudy.model.compiled.pipeline import compile_checked, define_function
from mcstudy.model.compiled.reductions import as_vector, compute_mean, compute_std

_get_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))


@functools.cache
def link_special_function(name: str) -> Callable[..., Any] | None:
    """Return `scipy.special.name` for numbers and arrays, or None if SciPy has no C version of it for floats."""
    ufunc = getattr(special, name, None)
    if not isinstance(ufunc, np.ufunc):
        return None
    c_signature = f"double ({'double, ' * ufunc.nin}int __pyx_skip_dispatch)".encode()
    symbols = (name, *(f"__pyx_fuse_{variant}{name}" for variant in ("0", "1", "2", "1_1")))
    capsules = cython_special.__pyx_capi__
    symbol = next(
        (
            candidate
            for candidate in symbols
            if candidate in capsules and _get_capsule_name(capsules[candidate]) == c_signature
        ),
        "",
    )
    if not symbol:
        return None
    address = get_cython_function_address(cython_special.__name__, symbol)
    c_function = link_function(symbol, address, types.float64(*[types.float64] * ufunc.nin, types.intc))
    names = [f"x{index}" for index in range(ufunc.nin)]
    header = f"def {name}({', '.join(names)}):"
    scalar_source = f"{header} return c_function({', '.join(f'float({parameter})' for parameter in names)}, 0)"
    array_source = f"""{header}
    arrays = np.broadcast_arrays({", ".join(f"np.asarray({parameter}).astype(np.float64)" for parameter in names)})
    result = np.empty(arrays[0].shape)
    for index in np.ndindex(result.shape):
        result[index] = c_function({", ".join(f"arrays[{index}][index]" for index in range(ufunc.nin))}, 0)
    return result"""

    def implement_function(*argument_types):
        is_scalar = all(isinstance(argument_type, types.Number | types.Boolean) for argument_type in argument_types)
        return define_function(scalar_source if is_scalar else array_source, name, {"np": np, "c_function": c_function})

    stub = define_function(f"{header} ...", name, {})
    overload(stub)(
        define_function(f"{header} return implement({', '.join(names)})", name, {"implement": implement_function})
    )
    return stub


class _Distribution(NamedTuple):
    """The shape parameters of a `scipy.stats` distribution, and its standardised functions as Python expressions."""

    shapes: str
    cdf: str
    sf: str
    ppf: str
    isf: str


DISTRIBUTIONS = {
    "norm": _Distribution("", "ndtr(z)", "ndtr(-z)", "ndtri(q)", "-ndtri(q)"),
    "t": _Distribution("df,", "stdtr(df, z)", "stdtr(df, -z)", "stdtrit(df, q)", "-stdtrit(df, q)"),
    "chi2": _Distribution(
        "df,", "chdtr(df, maximum(z, 0))", "chdtrc(df, maximum(z, 0))", "2 * gammaincinv(df / 2, q)", "chdtri(df, q)"
    ),
    "f": _Distribution(
        "dfn, dfd,",
        "fdtr(dfn, dfd, maximum(z, 0))",
        "fdtrc(dfn, dfd, maximum(z, 0))",
        "fdtri(dfn, dfd, q)",
        "1 / fdtri(dfd, dfn, q)",
    ),
    "beta": _Distribution(
        "a, b,", "betainc(a, b, z)", "betaincc(a, b, z)", "betaincinv(a, b, q)", "betainccinv(a, b, q)"
    ),
    "gamma": _Distribution(
        "a,", "gammainc(a, maximum(z, 0))", "gammaincc(a, maximum(z, 0))", "gammaincinv(a, q)", "gammainccinv(a, q)"
    ),
}


def _compile_source(source: str, name: str) -> Any:
    names = define_function(source, name, {}).__code__.co_names
    namespace = {candidate: function for candidate in names if (function := link_special_function(candidate))}
    return compile_checked(define_function(source, name, namespace | {"maximum": np.maximum, "require": _require}))


def _require(is_valid): ...


@overload(_require)
def _implement_require(is_valid):
    """Leave the replicate to the interpreter unless every element of `is_valid` is true."""

    def require_scalar(is_valid):
        if not is_valid:
            raise ValueError

    return (lambda is_valid: _require(is_valid.all())) if isinstance(is_valid, types.Array) else require_scalar


@functools.cache
def define_distribution_method(distribution_name: str, method_name: str) -> Any:
    """Return `scipy.stats.<distribution_name>.<method_name>`, or None if it has no compiled version."""
    distribution = DISTRIBUTIONS.get(distribution_name)
    if distribution is None or method_name not in ("cdf", "sf", "ppf", "isf", "interval"):
        return None
    name = f"{distribution_name}_{method_name}"
    checks = [f"require({parameter} > 0)" for parameter in f"{distribution.shapes} scale".split(",")]
    if method_name == "interval":
        first = "confidence"
        statements = ["q = (1 - confidence) / 2", f"lower = {distribution.ppf}", "q = (1 + confidence) / 2"]
        statements.append(f"return lower * scale + loc, {distribution.ppf} * scale + loc")
    elif method_name in ("cdf", "sf"):
        first = "x"
        statements = [
            "z = (x - loc) / scale",
            f"p = {getattr(distribution, method_name)}",
            "require(p == p)",
            "return p",
        ]
    else:
        first = "q"
        statements = ["require((q > 0) & (q < 1))", f"return {getattr(distribution, method_name)} * scale + loc"]
    header = f"def {name}({first}, {distribution.shapes} loc=0.0, scale=1.0):"
    return _compile_source(f"{header} {'; '.join(checks + statements)}", name)


_stdtr, _chdtr, _chdtrc, _fdtr, _fdtrc = map(link_special_function, ("stdtr", "chdtr", "chdtrc", "fdtr", "fdtrc"))


@compile_checked
def _select_tail(lower, upper, alternative):
    if alternative == "two-sided":
        return np.minimum(2 * np.minimum(lower, upper), 1.0)
    return upper if alternative == "greater" else lower


@compile_checked
def _compute_t_tail(statistic, df, alternative="two-sided"):
    if alternative == "two-sided":
        return np.minimum(2 * _stdtr(df, -abs(statistic)), 1.0)
    return _stdtr(df, -statistic if alternative == "greater" else statistic)


@compile_checked
def _compute_chi_square_tail(statistic, df, alternative="greater"):
    return _select_tail(_chdtr(df, statistic), _chdtrc(df, np.maximum(statistic, 0)), alternative)


@compile_checked
def _compute_f_tail(statistic, top_df, bottom_df, alternative="greater"):
    upper = _fdtrc(top_df, bottom_df, np.maximum(statistic, 0))
    return _select_tail(_fdtr(top_df, bottom_df, statistic), upper, alternative)


@compile_checked
def _compute_midranks(a):
    values = as_vector(a)
    _require(values == values)
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right") + 1) / 2


@compile_checked
def _compute_trimmed_mean(a, proportiontocut):
    cut = int(proportiontocut * len(a))
    _require(cut >= 0)
    return compute_mean(np.sort(a)[cut : len(a) - cut], 0)


@compile_checked
def _compute_standard_error(a, ddof=1):
    return compute_std(a, 0, None, None, ddof) / len(a) ** 0.5


TAIL_FUNCTIONS = {
    tails.t: _compute_t_tail,
    tails.normal: compile_checked(
        lambda statistic, alternative="two-sided": _compute_t_tail(statistic, np.inf, alternative)
    ),
    tails.chi_square: _compute_chi_square_tail,
    tails.f: _compute_f_tail,
}
STATS_FUNCTIONS = {"rankdata": _compute_midranks, "sem": _compute_standard_error, "trim_mean": _compute_trimmed_mean}
