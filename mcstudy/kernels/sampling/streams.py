"""The random generator that batch code receives as `rng`."""

import functools
import hashlib
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import (
    Array,
    BoolArray,
    FloatArray,
    Function,
    IntArray,
    as_readonly_float_array,
    kernel,
)
from mcstudy.kernels.sampling.continuous import (
    WordArray,
    derive_seeds,
    draw_gamma,
    draw_normal,
    draw_permutations,
    generate_words,
)
from mcstudy.kernels.sampling.discrete import invert_binomial, invert_poisson, invert_table
from mcstudy.kernels.sampling.pair_samplers import draw_by_inversion, draw_exponential, draw_laplace, draw_uniform
from mcstudy.kernels.sampling.quantile_tables import (
    fit_gamma_table,
    fit_lognormal_table,
    fit_t_table,
    fit_weibull_table,
)
from mcstudy.kernels.special.elementary import exp, log

STREAM_VERSION = 2  # increase it with any change to the samples that a seed gives
MAX_VALUES = 10_000_000  # per replicate
type ArrayShape = int | tuple[int, ...] | None
type ScalarOrArray = float | Array


def derive_stream_key(*components: object) -> WordArray:
    """Hash the `repr` of `components` to two 64-bit words."""
    return np.frombuffer(hashlib.blake2b(repr(components).encode(), digest_size=16).digest(), "<u8")


def check_size(value_count: int) -> None:
    """Raise `InputError` if `value_count`, the number of values in one replicate, exceeds `MAX_VALUES`."""
    if value_count > MAX_VALUES:
        raise InputError(f"One replicate would contain {value_count:,} values; the limit is {MAX_VALUES:,}.")


class InversionTable:
    """A discrete distribution, with a guide table for sampling by inversion.

    Attributes:
        values: The support.
        probabilities: The probability of each value: `weights`, normalised to sum to 1.
        cumulative: The cumulative distribution function at each value.
        guide: For each k, the first index at which `cumulative` >= k / len(guide).
    """

    def __init__(self, values: ArrayLike, weights: Array) -> None:
        self.values = as_readonly_float_array(values)
        self.probabilities = as_readonly_float_array(weights / np.sum(weights))
        self.cumulative = np.cumsum(self.probabilities)
        self.cumulative[-1] = 1.0
        # A power of two makes u × guide_size exact, and several entries per value make a second comparison rare.
        guide_size = 1 << min((32 * len(self.values)).bit_length(), 20)
        self.guide = np.searchsorted(self.cumulative, np.arange(guide_size) / guide_size).astype(np.int32)


def _truncate_support(mean: float, variance: float, max_count: float) -> FloatArray:
    """Return the range of counts, up to `max_count`, that contains all but 1e-18 of the probability."""
    half_width = 9 * math.sqrt(variance) + 20
    if half_width > MAX_VALUES:
        raise InputError(f"Counts with a variance of {variance:g} are too large to draw; the limit is 1e12.")
    lowest = max(0, math.floor(mean - half_width))
    highest = min(max_count, math.ceil(mean + half_width))
    return np.arange(lowest, highest + 1, dtype=float)


def _build_table_from_ratios(counts: FloatArray, ratios: FloatArray) -> InversionTable:
    """Build a table from the `ratios` P(k + 1) / P(k), which stay precise where log-gamma functions do not."""
    with np.errstate(divide="ignore"):
        log_weights = np.concatenate([[0.0], np.cumsum(np.log(ratios))])
    return InversionTable(counts, np.exp(log_weights - log_weights.max()))


@functools.lru_cache(maxsize=16)
def build_poisson_table(mean: float) -> InversionTable:
    """Build the inversion table of the Poisson distribution with `mean`."""
    counts = _truncate_support(mean, mean, math.inf)
    return _build_table_from_ratios(counts, mean / counts[1:])


@functools.lru_cache(maxsize=16)
def build_negative_binomial_table(mean: float, dispersion: float) -> InversionTable:
    """Build the inversion table of the negative binomial distribution with variance `dispersion` × `mean`."""
    # The tail is geometric, so the support must extend further than the SD alone implies.
    counts = _truncate_support(mean, (math.sqrt(dispersion * mean) + 5 * dispersion) ** 2, math.inf)
    return _build_table_from_ratios(counts, (mean + counts[:-1] * (dispersion - 1)) / (dispersion * counts[1:]))


@functools.lru_cache(maxsize=16)
def build_binomial_table(n: int, p: float) -> InversionTable:
    """Build the inversion table of the binomial distribution with `n` trials and success probability `p`."""
    if p == 1:
        return InversionTable([n], np.ones(1))
    counts = _truncate_support(n * p, n * p * (1 - p), n)
    return _build_table_from_ratios(counts, (n - counts[:-1]) / counts[1:] * (p / (1 - p)))


def compute_binomial_pmf(n: int, p: float) -> FloatArray:
    """Compute P(0), ..., P(n) for `n` trials with success probability `p`."""
    k = np.arange(n + 1.0)
    log_choose = -np.log(n + 1.0) - special.betaln(n - k + 1, k + 1)
    return np.exp(log_choose + special.xlogy(k, p) + special.xlog1py(n - k, -p))


def _validate_parameters(is_valid: bool | BoolArray, requirement: str, **parameters: Any) -> None:
    """Raise `ValueError` with `requirement` and the first invalid values of `parameters`, unless all are valid."""
    if is_valid is True or np.all(is_valid):
        return
    shape = np.shape(is_valid)
    first_invalid = np.argmin(is_valid)
    received = (f"{name}={np.broadcast_to(value, shape).flat[first_invalid]}" for name, value in parameters.items())
    raise ValueError(f"{requirement}, got {', '.join(received)}")


def is_scalar(value: object) -> bool:
    """Return whether `value` is one number, and not an array."""
    return isinstance(value, int | float | np.number)


def _broadcast_flat(parameter: ScalarOrArray, shape: tuple[int, ...]) -> FloatArray:
    return as_readonly_float_array(np.broadcast_to(parameter, shape)).ravel()


@kernel
def _scale_and_shift_rows(values: FloatArray, loc: float, scales: FloatArray) -> None:
    for i in range(len(values)):
        row, scale = values[i], scales[i]
        for r in range(len(row)):
            row[r] = loc + scale * row[r]


def _scale_and_shift(values: FloatArray, loc: ScalarOrArray, scale: ScalarOrArray) -> FloatArray:
    """Replace `values` by loc + scale × values, in place."""
    if values.ndim == 2 and is_scalar(loc) and np.shape(scale) == (len(values), 1):  # one pass instead of two
        _scale_and_shift_rows(values, float(loc), as_readonly_float_array(scale).ravel())
        return values
    if not (is_scalar(scale) and scale == 1):
        values *= scale
    if not (is_scalar(loc) and loc == 0):
        values += loc
    return values


def _compute_covariance_roots(covariances: FloatArray) -> FloatArray:
    """Compute A with A A' equal to each of the (matrix, variable, variable) `covariances`, which may be singular."""
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    if np.isfinite(covariances).all() and (variances >= 0).all():
        sds = np.sqrt(variances)[..., None]
        divisors = np.where(sds > 0, sds, 1.0)
        correlations = covariances / divisors / divisors.mT
        eigenvalues, vectors = np.linalg.eigh(correlations)
        if eigenvalues.min() > -1e-8 and np.abs(correlations - correlations.mT).max() < 1e-8:
            # The symmetric root is unique, whereas the signs of eigenvectors depend on the LAPACK build.
            roots = np.sqrt(np.where(eigenvalues > 1e-14, eigenvalues, 0.0))
            return sds * ((vectors * roots[:, None]) @ vectors.mT)
    raise ValueError("cov must be finite, symmetric and positive semidefinite")


class BatchGenerator:
    """Random draws for a block of replicates, with the method names of `numpy.random.Generator`.

    Every result has the shape `size` plus a last axis of replicates. A parameter is a scalar, or an array whose last
    axis is the replicate (or has length 1). Each call uses a separate stream in each replicate, so the values depend
    only on the key, the replicate's index and the order of the calls.

    Args:
        key: The result of `derive_stream_key`.
        first_replicate: The index of the block's first replicate.
        replicate_count: The number of replicates in the block.
        indices: The replicates to draw for, as indices within the block. None selects all.

    Attributes:
        first_replicate: The index of the block's first replicate.
        replicates: The length of the last axis of every result.
        allows_deferred: Whether the design that receives this generator may return a `DeferredArray`.
        needs_only_moments: Whether the study is unlikely to read that design's observations. No value depends on it.
    """

    allows_deferred = False
    needs_only_moments = False

    def __init__(
        self, key: WordArray, first_replicate: int, replicate_count: int, indices: IntArray | None = None
    ) -> None:
        self._key = key
        self.first_replicate = first_replicate
        self._block_size = replicate_count
        self._indices = indices
        self._call_count = 0
        self.replicates = replicate_count if indices is None else len(indices)

    def seeds(self) -> WordArray:
        """Start a new stream in each replicate and return the seeds, for kernels that call `generate_word`."""
        self._call_count += 1
        seeds = derive_seeds(self._key, self._call_count, self.first_replicate, self._block_size)
        return seeds if self._indices is None else seeds[self._indices]

    def _resolve_shape(self, size: ArrayShape, *parameters: ScalarOrArray) -> tuple[int, ...]:
        """Return the shape of a result: `size`, or by default that of `parameters`, with the replicate axis last."""
        if size is None:
            leading_shape = np.broadcast_shapes(*map(np.shape, parameters))[:-1]
        else:
            leading_shape = tuple(size) if isinstance(size, tuple | list) else (size,)
        if not all(isinstance(length, int | np.integer) and length >= 0 for length in leading_shape):
            raise ValueError(f"size must be a non-negative integer or a tuple of them, got size={size}")
        check_size(math.prod(leading_shape))
        return (*leading_shape, self.replicates)

    def _generate_flat_words(self, shape: tuple[int, ...]) -> WordArray:
        return generate_words(self.seeds(), math.prod(shape[:-1])).ravel()

    def run_sampler(self, sampler: Function, parameters: tuple[Any, ...], size: ArrayShape) -> FloatArray:
        """Draw with one of the kernels in `pair_samplers`, whose `parameters` are the same in every replicate."""
        shape = self._resolve_shape(size)
        values: FloatArray = sampler(self.seeds(), math.prod(shape[:-1]), parameters)
        return values.reshape(shape)

    def draw_scaled(
        self, sampler: Function, loc: ScalarOrArray, scale: ScalarOrArray, size: ArrayShape, *tables: FloatArray
    ) -> FloatArray:
        """Draw `loc` + `scale` × X with a `sampler` whose parameters are any `tables`, a location and a scale."""
        if is_scalar(loc) and is_scalar(scale):
            return self.run_sampler(sampler, (*tables, float(loc), float(scale)), size)
        values = self.run_sampler(sampler, (*tables, 0.0, 1.0), self._resolve_shape(size, loc, scale)[:-1])
        return _scale_and_shift(values, loc, scale)

    def random(self, size: ArrayShape = None) -> FloatArray:
        """Draw uniform values in the open interval (0, 1)."""
        return self.run_sampler(draw_uniform, (0.0, 1.0), size)

    def uniform(self, low: ScalarOrArray = 0.0, high: ScalarOrArray = 1.0, size: ArrayShape = None) -> FloatArray:
        """Draw uniform values between `low` and `high`."""
        return self.draw_scaled(draw_uniform, low, high - low, size)

    def normal(self, loc: ScalarOrArray = 0.0, scale: ScalarOrArray = 1.0, size: ArrayShape = None) -> FloatArray:
        """Draw normal values with mean `loc` and SD `scale`."""
        _validate_parameters(scale >= 0, "scale must be non-negative", scale=scale)
        shape = self._resolve_shape(size, loc, scale)
        if not (is_scalar(loc) and is_scalar(scale)):
            return _scale_and_shift(self.normal(size=shape[:-1]), loc, scale)
        if scale == 0:  # designs disable a random component this way; it still consumes a stream
            self._call_count += 1
            return np.full(shape, float(loc))
        return draw_normal(self.seeds(), math.prod(shape[:-1]), float(loc), float(scale)).reshape(shape)

    def standard_normal(self, size: ArrayShape = None) -> FloatArray:
        """Draw normal values with mean 0 and SD 1."""
        return self.normal(size=size)

    def multivariate_normal(self, mean: ArrayLike, cov: ArrayLike, size: ArrayShape = None) -> FloatArray:
        """Draw normal vectors, shaped (*size, variable, replicate).

        `mean` is shaped (variable,) and `cov` (variable, variable). Either may also have a last axis of replicates.
        """
        means, covariances = np.asarray(mean, float), np.asarray(cov, float)
        count = len(means) if means.ndim else 0
        last_axes = ((), (1,), (self.replicates,))
        has_valid_shapes = covariances.shape[:2] == (count, count) and covariances.shape[2:] in last_axes
        if not (count and has_valid_shapes and means.shape[1:] in last_axes):
            raise ValueError(
                "mean must have shape (variable,) and cov (variable, variable), each with an optional last axis of "
                f"replicates, got {means.shape} and {covariances.shape}"
            )
        roots = _compute_covariance_roots(covariances.reshape(count, count, -1).T)
        z = self.normal(size=(*self._resolve_shape(() if size is None else size)[:-1], count))
        values: FloatArray = roots[0] @ z if len(roots) == 1 else np.einsum("rij,...jr->...ir", roots, z, order="C")
        values += means.reshape(count, -1)
        return values

    def lognormal(self, mean: ScalarOrArray = 0.0, sigma: ScalarOrArray = 1.0, size: ArrayShape = None) -> FloatArray:
        """Draw values whose logarithm is normal with `mean` and SD `sigma`."""
        if is_scalar(mean) and is_scalar(sigma) and (table := fit_lognormal_table(float(sigma))) is not None:
            return self.draw_scaled(draw_by_inversion, 0.0, np.exp(mean), size, table)
        return exp(self.normal(mean, sigma, size))

    def exponential(self, scale: ScalarOrArray = 1.0, size: ArrayShape = None) -> FloatArray:
        """Draw exponential values with mean `scale`."""
        _validate_parameters(scale >= 0, "scale must be non-negative", scale=scale)
        return self.draw_scaled(draw_exponential, 0.0, scale, size)

    def laplace(self, loc: ScalarOrArray = 0.0, scale: ScalarOrArray = 1.0, size: ArrayShape = None) -> FloatArray:
        """Draw Laplace values with mean `loc` and mean absolute deviation `scale`."""
        _validate_parameters(scale >= 0, "scale must be non-negative", scale=scale)
        return self.draw_scaled(draw_laplace, loc, scale, size)

    def weibull(self, a: ScalarOrArray, size: ArrayShape = None) -> FloatArray:
        """Draw Weibull values with shape `a` and scale 1."""
        _validate_parameters(a > 0, "a must be positive", a=a)
        if is_scalar(a) and (table := fit_weibull_table(float(a))) is not None:
            return self.draw_scaled(draw_by_inversion, 0.0, 1.0, size, table)
        return exp(log(self.exponential(size=self._resolve_shape(size, a)[:-1])) / a)

    def gamma(self, shape: ScalarOrArray, scale: ScalarOrArray = 1.0, size: ArrayShape = None) -> FloatArray:
        """Draw gamma values with mean `shape` × `scale`."""
        is_valid = (shape > 0) & (shape < math.inf) & (scale >= 0)
        _validate_parameters(
            is_valid, "shape must be positive and finite, and scale non-negative", shape=shape, scale=scale
        )
        if is_scalar(shape) and (table := fit_gamma_table(float(shape))) is not None:
            return self.draw_scaled(draw_by_inversion, 0.0, scale, size, table)
        result_shape = self._resolve_shape(size, shape, scale)
        values = draw_gamma(self._generate_flat_words(result_shape), _broadcast_flat(shape, result_shape))
        return _scale_and_shift(values.reshape(result_shape), 0, scale)

    def chisquare(self, df: ScalarOrArray, size: ArrayShape = None) -> FloatArray:
        """Draw chi-square values with `df` degrees of freedom."""
        return self.gamma(df / 2, 2.0, size)

    def beta(self, a: ScalarOrArray, b: ScalarOrArray, size: ArrayShape = None) -> FloatArray:
        """Draw beta values with shape parameters `a` and `b`."""
        size = self._resolve_shape(size, a, b)[:-1]
        x = self.gamma(a, size=size)
        return x / (x + self.gamma(b, size=size))

    def standard_t(self, df: ScalarOrArray, size: ArrayShape = None) -> FloatArray:
        """Draw Student's t values with `df` degrees of freedom."""
        if is_scalar(df) and (table := fit_t_table(float(df))) is not None:
            return self.draw_scaled(draw_by_inversion, 0.0, 1.0, size, table)
        variances = self.gamma(df / 2, 2 / df, size)
        return np.divide(self.normal(size=variances.shape[:-1]), np.sqrt(variances, out=variances), out=variances)

    def from_table(
        self, table: InversionTable, size: ArrayShape = None, loc: ScalarOrArray = 0.0, scale: ScalarOrArray = 1.0
    ) -> FloatArray:
        """Draw `loc` + `scale` × X, where X has the discrete distribution `table`."""
        if not (is_scalar(loc) and is_scalar(scale)):
            return _scale_and_shift(self.from_table(table, size), loc, scale)
        uniforms = self.random(size)
        invert_table(uniforms.ravel(), table.cumulative, table.guide, table.values, float(loc), float(scale))
        return uniforms

    def poisson(self, lam: ScalarOrArray = 1.0, size: ArrayShape = None) -> FloatArray:
        """Draw Poisson counts with mean `lam`, as floats."""
        _validate_parameters((lam >= 0) & (lam <= 1e12), "lam must be in [0, 1e12]", lam=lam)
        if is_scalar(lam):
            return self.from_table(build_poisson_table(float(lam)), size)
        shape = self._resolve_shape(size, lam)
        return invert_poisson(self.random(shape[:-1]).ravel(), _broadcast_flat(lam, shape)).reshape(shape)

    def binomial(self, n: ScalarOrArray, p: ScalarOrArray, size: ArrayShape = None) -> FloatArray:
        """Draw binomial counts for `n` trials with success probability `p`, as floats."""
        is_integer = n % 1 == 0 if is_scalar(n) else n - np.floor(n) == 0  # the modulo of an array is slow
        is_valid = (n >= 0) & is_integer & (p >= 0) & (p <= 1)
        _validate_parameters(is_valid, "n must be a non-negative integer, and p in [0, 1]", n=n, p=p)
        if is_scalar(n) and is_scalar(p) and n != 1:
            return self.from_table(build_binomial_table(int(n), float(p)), size)
        shape = self._resolve_shape(size, n, p)
        uniforms = self.random(shape[:-1])
        if is_scalar(n) and n == 1:
            return np.less(uniforms, p, out=uniforms)
        return invert_binomial(uniforms.ravel(), _broadcast_flat(n, shape), _broadcast_flat(p, shape)).reshape(shape)

    def negative_binomial(self, n: ScalarOrArray, p: ScalarOrArray, size: ArrayShape = None) -> FloatArray:
        """Draw the number of failures before `n` successes of probability `p`, as floats."""
        return self.poisson(self.gamma(n, (1 - p) / p, size))

    def integers(self, low: int | Array, high: int | Array | None = None, size: ArrayShape = None) -> IntArray:
        """Draw uniform integers in [`low`, `high`), or in [0, `low`) if `high` is None."""
        if high is None:
            low, high = 0, low
        is_valid = (high > low) & (high - low <= 2**32)
        _validate_parameters(is_valid, "high must exceed low, by at most 2**32", low=low, high=high)
        return low + self.uniform(0, high - low, size).astype(np.int64)

    def permutation(self, x: int | ArrayLike) -> Array:
        """Permute the first axis of `x`, or range(x) if it is an integer, independently in each replicate.

        `x` is a vector, or an array shaped (observation, ..., replicate).
        """
        values = np.arange(self._resolve_shape(x)[0]) if is_scalar(x) else np.asarray(x)  # type: ignore[arg-type]
        if not values.ndim or (values.ndim > 1 and values.shape[-1] not in (1, self.replicates)):
            raise ValueError(
                f"x must be an integer, a vector or an array whose last axis is the replicate, got shape {values.shape}"
            )
        check_size(len(values))
        order = np.ascontiguousarray(draw_permutations(self.seeds(), len(values)).T)
        if values.ndim == 1:
            return values[order]
        return np.take_along_axis(values, np.expand_dims(order, tuple(range(1, values.ndim - 1))), axis=0)

    def choice(self, a: Any, size: ArrayShape = None, p: ArrayLike | None = None) -> Array:
        """Draw with replacement from `a`, or from range(a) if it is an integer, with probabilities `p`."""
        values = np.arange(a) if is_scalar(a) else np.asarray(a)
        if p is None:
            return values[self.integers(len(values), size=size)]
        probabilities = np.asarray(p, dtype=float)
        has_valid_shape = probabilities.shape == (len(values),)
        if not (has_valid_shape and (probabilities >= 0).all() and abs(probabilities.sum() - 1) < 1e-8):
            raise ValueError(f"p must be {len(values)} non-negative probabilities that sum to 1, got p={probabilities}")
        table = InversionTable(np.arange(len(values)), probabilities)
        return values[self.from_table(table, size).astype(np.int64)]
