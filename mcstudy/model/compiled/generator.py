"""The methods of `numpy.random.Generator` in compiled code, with the same values for the same state.

Invalid parameters raise a bare ValueError. The interpreter then runs that replicate, and NumPy gives the message.
"""

# mypy: allow-untyped-defs
# Numba requires an overload and its implementation to have equal signatures, annotations included.

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic, models, overload_method, register_model

from mcstudy.model.compiled.bit_generator import POINTER, fill_normal, get_bit_generator, link_sampler
from mcstudy.model.compiled.memory import export_address
from mcstudy.model.compiled.pipeline import compile_checked, compile_unchecked, define_function

FLOAT, INTEGER = types.float64, types.int64


class GeneratorType(types.Dummy):
    """The type of `rng`. Its state is in `bit_generator`."""


register_model(GeneratorType)(models.OpaqueModel)


@intrinsic
def get_generator(_typing_context):
    """Return the `rng` argument."""
    return GeneratorType("rng")(), lambda context, _builder, _signature, _arguments: context.get_dummy_value()


class _Sampler(NamedTuple):
    """A method's parameters as Python source, the condition for valid values, and the C function's arguments."""

    parameters: str
    condition: str = "True"
    c_arguments: str | None = None  # by default, the parameters
    c_name: str | None = None
    result_type: Any = FLOAT


_SAMPLERS = {
    "beta": _Sampler("a, b", "a > 0 and b > 0"),
    "binomial": _Sampler("n, p", "n >= 0 and n == int(n) and 0 <= p <= 1", result_type=INTEGER),
    "chisquare": _Sampler("df", "df > 0"),
    "exponential": _Sampler("scale=1.0", "scale >= 0"),
    "f": _Sampler("dfnum, dfden", "dfnum > 0 and dfden > 0"),
    "gamma": _Sampler("shape, scale=1.0", "shape >= 0 and scale >= 0"),
    "geometric": _Sampler("p", "0 < p <= 1", result_type=INTEGER),
    "gumbel": _Sampler("loc=0.0, scale=1.0", "scale >= 0"),
    "laplace": _Sampler("loc=0.0, scale=1.0", "scale >= 0"),
    "logistic": _Sampler("loc=0.0, scale=1.0", "scale >= 0"),
    "lognormal": _Sampler("mean=0.0, sigma=1.0", "sigma >= 0"),
    "negative_binomial": _Sampler("n, p", "n > 0 and 1e-12 < p <= 1", result_type=INTEGER),
    "noncentral_chisquare": _Sampler("df, nonc", "df > 0 and nonc >= 0"),
    "normal": _Sampler("loc=0.0, scale=1.0", "scale >= 0"),
    "pareto": _Sampler("a", "a > 0"),
    "poisson": _Sampler("lam=1.0", "0 <= lam < 1e18", result_type=INTEGER),
    "power": _Sampler("a", "a > 0"),
    "random": _Sampler("", c_name="standard_uniform"),
    "rayleigh": _Sampler("scale=1.0", "scale >= 0"),
    "standard_cauchy": _Sampler(""),
    "standard_exponential": _Sampler(""),
    "standard_gamma": _Sampler("shape", "shape >= 0"),
    "standard_normal": _Sampler(""),
    "standard_t": _Sampler("df", "df > 0"),
    "triangular": _Sampler("left, mode, right", "left <= mode <= right and left < right"),
    "uniform": _Sampler("low=0.0, high=1.0", "0 <= high - low < np.inf", c_arguments="low, high - low"),
    "vonmises": _Sampler("mu, kappa", "kappa >= 0"),
    "wald": _Sampler("mean, scale", "mean > 0 and scale > 0"),
    "weibull": _Sampler("a", "a >= 0"),
    "zipf": _Sampler("a", "a > 1", result_type=INTEGER),
}
GENERATOR_METHODS = sorted(
    [*_SAMPLERS, "choice", "integers", "multinomial", "multivariate_normal", "permutation", "shuffle"]
)

_binomial_setup = np.zeros(32, np.int64)  # NumPy's binomial_t, in which it keeps the constants for the last (n, p)
_get_binomial_setup = export_address("mcstudy_binomial_setup", _binomial_setup.ctypes.data)
_sample_binomial = link_sampler("binomial", INTEGER, FLOAT, INTEGER, POINTER)
_sample_multinomial = link_sampler("multinomial", types.void, INTEGER, INTEGER, INTEGER, INTEGER, POINTER)
_sample_masked = link_sampler("interval", INTEGER, INTEGER)
_sample_bounded = link_sampler("bounded_uint64", INTEGER, INTEGER, INTEGER, INTEGER, types.boolean)


@compile_unchecked
def _draw_binomial(bit_generator, n, p):
    return _sample_binomial(bit_generator, p, np.int64(n), _get_binomial_setup())


@compile_unchecked
def _draw_integer(low, high):
    """Draw from `low` to `high`, inclusive."""
    return _sample_bounded(get_bit_generator(), low, high - low, 0, False)


def _is_omitted(argument):
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


def _write_sampler_body(name: str, sampler: _Sampler, names: list[str], array_names: list[str], has_size: bool) -> str:
    """Return the statements of one method, for the parameters in `array_names` being arrays."""
    validation = f"if not ({sampler.condition}): raise ValueError"
    draw = f"sample(get_bit_generator(), {sampler.c_arguments or ', '.join(names)})"
    if not (has_size or array_names):
        return f"    {validation}\n    return {draw}"
    lines = [f"{array}_array = np.asarray({array})" for array in array_names]
    shapes = ", ".join(f"{array}_array.shape" for array in array_names)
    lines.append(f"result = np.empty({'size' if has_size else f'np.broadcast_shapes({shapes})'}, result_type)")
    lines.append("values = result.reshape(-1)")
    lines += [f"{array}_flat = np.broadcast_to({array}_array, result.shape).flatten()" for array in array_names]
    if array_names:
        elements = ", ".join(
            f"{parameter}_flat[index]" if parameter in array_names else parameter for parameter in names
        )
        lines.append(f"for index in range(len(values)): values[index] = draw_one(rng, {elements})")
    elif name in ("normal", "standard_normal"):
        lines += [validation, f"fill_normal(values, {'float(loc), float(scale)' if names else '0.0, 1.0'})"]
    else:
        lines += [validation, f"for index in range(len(values)): values[index] = {draw}"]
    return "\n".join(f"    {line}" for line in [*lines, "return result"])


def _register_sampler(name: str, sampler: _Sampler) -> None:
    names = [parameter.partition("=")[0].strip() for parameter in sampler.parameters.split(",") if parameter]
    header = f"def draw_{name}({', '.join(filter(None, ['rng', sampler.parameters, 'size=None']))}):"
    # Linked now, because machine code that is loaded from the cache needs the symbol and runs no overload.
    c_function = link_sampler(sampler.c_name or name, sampler.result_type, *[FLOAT] * len(names))

    def implement_method(size, *parameter_types):
        sequence_types = types.Array | types.BaseTuple | types.List
        array_names = [
            parameter
            for parameter, kind in zip(names, parameter_types, strict=True)
            if isinstance(kind, sequence_types)
        ]
        namespace = {
            "np": np,
            "fill_normal": fill_normal,
            "get_bit_generator": get_bit_generator,
            "result_type": sampler.result_type,
            "sample": _draw_binomial if name == "binomial" else c_function,
        }
        scalar_source = f"{header}\n{_write_sampler_body(name, sampler, names, [], False)}"
        namespace["draw_one"] = compile_unchecked(define_function(scalar_source, f"draw_{name}", namespace))
        body = _write_sampler_body(name, sampler, names, array_names, not _is_omitted(size))
        return define_function(f"{header}\n{body}", f"draw_{name}", namespace)

    source = f"{header} return implement_method(size, {', '.join(names)})"
    overload_method(GeneratorType, name)(
        define_function(source, f"draw_{name}", {"implement_method": implement_method})
    )


for _name, _sampler in _SAMPLERS.items():
    _register_sampler(_name, _sampler)


@compile_unchecked
def _draw_integers(low, high, size):
    if low > high:
        raise ValueError
    if size is None:
        return _draw_integer(low, high)
    result = np.empty(size, np.int64)
    values = result.reshape(-1)
    for index in range(len(values)):
        values[index] = _draw_integer(low, high)
    return result


@overload_method(GeneratorType, "integers")
def _implement_integers(rng, low, high=None, size=None, endpoint=False):
    if _is_omitted(high):
        return lambda rng, low, high=None, size=None, endpoint=False: _draw_integers(0, int(low) - 1 + endpoint, size)
    return lambda rng, low, high=None, size=None, endpoint=False: _draw_integers(
        int(low), int(high) - 1 + endpoint, size
    )


@compile_unchecked
def _draw_permutation(count):
    order = np.arange(count)
    for index in range(count - 1, 0, -1):
        other = _sample_masked(get_bit_generator(), index)
        order[index], order[other] = order[other], order[index]
    return order


@overload_method(GeneratorType, "permutation")
def _implement_permutation(rng, x):
    if isinstance(x, types.Integer):
        return lambda rng, x: _draw_permutation(x)
    return lambda rng, x: np.asarray(x)[_draw_permutation(len(x))]


@overload_method(GeneratorType, "shuffle")
def _implement_shuffle(rng, x):
    def shuffle_array(rng, x):
        x[:] = x[_draw_permutation(len(x))]

    return shuffle_array if isinstance(x, types.Array) else None


@compile_unchecked
def _shuffle_tail(values, first):
    for index in range(len(values) - 1, first - 1, -1):
        other = _draw_integer(0, index)
        values[index], values[other] = values[other], values[index]


@compile_unchecked
def _draw_distinct_indices(population, count):
    """Sample without replacement as NumPy does: by a partial shuffle, or by Floyd's algorithm and a shuffle."""
    if count > population:
        raise ValueError
    if population > 10_000 and count > population // 50:
        indices = np.arange(population)
        _shuffle_tail(indices, max(population - count, 1))
        return indices[population - count :].copy()
    indices = np.empty(count, np.int64)
    is_selected = np.zeros(population, np.bool_)
    for position in range(count):
        limit = population - count + position
        index = _draw_integer(0, limit)
        indices[position] = limit if is_selected[index] else index
        is_selected[indices[position]] = True
    _shuffle_tail(indices, 1)
    return indices


@compile_checked
def _draw_indices(rng, population, count, replace, p):
    if p is None:
        return _draw_integers(0, population - 1, count) if replace else _draw_distinct_indices(population, count)
    cumulative = np.asarray(p).astype(np.float64)
    total = 0.0
    for index in range(len(cumulative)):
        if not cumulative[index] >= 0:
            raise ValueError
        total += cumulative[index]
        cumulative[index] = total
    # Weighted sampling without replacement is left to the interpreter.
    if len(cumulative) != population or not abs(total - 1) < 1e-8 or not replace:
        raise ValueError
    return np.searchsorted(cumulative / total, rng.random(count), side="right")


@overload_method(GeneratorType, "choice")
def _implement_choice(rng, a, size=None, replace=True, p=None):
    def choose_index(rng, a, size=None, replace=True, p=None):
        return _draw_indices(rng, a, 1, replace, p)[0]

    def choose_indices(rng, a, size=None, replace=True, p=None):
        result = np.empty(size, np.int64)
        return _draw_indices(rng, a, result.size, replace, p).reshape(result.shape)

    def choose_element(rng, a, size=None, replace=True, p=None):
        return np.asarray(a)[rng.choice(len(a), None, replace, p)]

    def choose_elements(rng, a, size=None, replace=True, p=None):
        population = np.asarray(a)
        indices = rng.choice(len(a), size, replace, p)
        return population[indices.reshape(-1)].reshape(indices.shape + population.shape[1:])

    if isinstance(a, types.Integer):
        return choose_index if _is_omitted(size) else choose_indices
    return choose_element if _is_omitted(size) else choose_elements


@compile_checked
def _allocate_vectors(size, length, dtype):
    """Return zeros of shape `size` + (`length`,)."""
    if size is None:
        return np.zeros(length, dtype)
    return np.zeros(np.empty(size, np.bool_).shape + (length,), dtype)  # noqa: RUF005


@overload_method(GeneratorType, "multinomial")
def _implement_multinomial(rng, n, pvals, size=None):
    def draw_multinomial(rng, n, pvals, size=None):
        weights = np.asarray(pvals).astype(np.float64)
        if n < 0 or not (weights.min() >= 0 and weights.max() <= 1 and weights[:-1].sum() <= 1 + 1e-12):
            raise ValueError
        result = _allocate_vectors(size, len(weights), np.int64)
        for row in result.reshape(-1, len(weights)):
            addresses = np.int64(row.ctypes.data), np.int64(weights.ctypes.data)
            _sample_multinomial(get_bit_generator(), n, *addresses, len(weights), _get_binomial_setup())
        # Using `weights` here keeps it allocated while NumPy reads it by address.
        return result.reshape(result.shape[:-1] + weights.shape)

    return draw_multinomial


@overload_method(GeneratorType, "multivariate_normal")
def _implement_multivariate_normal(rng, mean, cov, size=None):
    def draw_multivariate_normal(rng, mean, cov, size=None):
        means = np.asarray(mean).astype(np.float64)
        covariance = np.asarray(cov).astype(np.float64)
        length = len(means)
        if covariance.shape != (length, length):
            raise ValueError
        left, singular_values, right = np.linalg.svd(covariance)
        result = _allocate_vectors(size, length, np.float64)
        fill_normal(result.reshape(-1), 0.0, 1.0)
        for i in range(length):
            if singular_values[i] > 1e-8 and np.abs(left[:, i] - right[i]).max() > 1e-6:
                raise ValueError  # not positive semidefinite, about which NumPy warns
            left[:, i] *= np.sqrt(singular_values[i])
        normals = np.empty(length)
        for row in result.reshape(-1, length):
            for i in range(length):
                normals[i] = row[i]
            for i in range(length):
                total = 0.0
                for j in range(length):
                    total += normals[j] * left[i, j]
                row[i] = means[i] + total
        return result

    return draw_multivariate_normal
