"""Counter-based random words, and continuous variates from them, with one stream per replicate.

Word i of a stream is SplitMix64's finaliser of seed + i·γ (Steele, Lea and Flood 2014). The generator is stateless, so
SIMD lanes can be replicates or observations, and a smaller sample is a prefix of a larger one. Stored results depend on
every constant and every operation here: tests/kernels/sampling/test_streams.py pins them.
"""

import math

import numpy as np
from numpy.typing import NDArray

from mcstudy.kernels.compilation.intrinsics import cast_to_bits, cast_to_float, fma
from mcstudy.kernels.compilation.jit import FloatArray, allocate_aligned, inline, kernel
from mcstudy.kernels.special.elementary import (
    compute_exp,
    compute_log_unchecked,
    evaluate_polynomial,
    evaluate_reduced_log,
    reduce_log_argument,
)

type WordArray = NDArray[np.uint64]

U64 = np.uint64
_GOLDEN_GAMMA = U64(0x9E3779B97F4A7C15)
_MIN_LANE_COUNT = 8  # blocks with fewer replicates are vectorised over observations instead
# Chebyshev fits in t² for |t| <= 1/2, highest power first: sin(πt) / t and cos(πt). Their error, under 1e-9, would
# take 1e18 draws to detect.
_SINE_COEFFICIENTS = (
    -0.007028303855203096, 0.08205035020147247, -0.599252186531583,
    2.550163317938427, -5.167712764593, 3.141592653536132,
)  # fmt: skip
_COSINE_COEFFICIENTS = (
    -0.024395932097550446, 0.2349370685950865, -1.3352119493905503,
    4.058709154763134, -4.934802136928946, 0.999999999779154,
)  # fmt: skip


@inline
def generate_word(seed: np.uint64, index: int) -> np.uint64:
    """Return the 64 random bits at `index` in the stream identified by `seed`."""
    z = seed + U64(index) * _GOLDEN_GAMMA
    z = (z ^ (z >> U64(30))) * U64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> U64(27))) * U64(0x94D049BB133111EB)
    return z ^ (z >> U64(31))


@inline
def convert_to_uniform(bits: np.uint64) -> float:
    """Convert the top 52 of `bits` to a uniform value in the open interval (0, 1)."""
    return cast_to_float((bits >> U64(12)) | U64(0x3FF0000000000000)) - (1.0 - 2.0**-53)


@inline
def _convert_to_unit_vector(bits: np.uint64) -> tuple[float, float]:
    """Convert the low 24 of `bits` to a point on the unit circle: one selects the half-plane, and 23 the angle.

    The radius uses the other 40, which extend to 7.4 SD. Each fills its least significant bits with the other's.
    """
    t = convert_to_uniform((bits << U64(41)) | (bits >> U64(23))) - 0.5
    sign_bit = (bits << U64(40)) & U64(1 << 63)
    sine = t * evaluate_polynomial(_SINE_COEFFICIENTS, t * t)
    cosine = evaluate_polynomial(_COSINE_COEFFICIENTS, t * t)
    return sine, cast_to_float(cast_to_bits(cosine) ^ sign_bit)


@inline
def convert_to_normal_pair(bits: np.uint64, log_uniform: float, mean: float, sd: float) -> tuple[float, float]:
    """Convert `bits` to two independent normal values. `log_uniform` is ln `convert_to_uniform(bits)`."""
    radius = sd * math.sqrt(-2.0 * log_uniform)
    x, y = _convert_to_unit_vector(bits)
    return fma(radius, x, mean), fma(radius, y, mean)


@kernel
def derive_seeds(key: WordArray, call_number: int, first_replicate: int, replicate_count: int) -> WordArray:
    """Derive a stream seed per replicate for the draw numbered `call_number`. `key` is two 64-bit words."""
    inner_seed, outer_mask = generate_word(key[0], call_number), generate_word(key[1], call_number)
    out = allocate_aligned(replicate_count).view(U64)
    for r in range(replicate_count):
        out[r] = generate_word(generate_word(inner_seed, first_replicate + r) ^ outer_mask, 0)
    return out


@kernel
def generate_words(seeds: WordArray, n: int) -> WordArray:
    """Generate the first `n` words of each stream in `seeds`, with shape (n, replicate)."""
    replicate_count = len(seeds)
    out = allocate_aligned(n * replicate_count).view(U64).reshape(n, replicate_count)
    if replicate_count < _MIN_LANE_COUNT:
        for r in range(replicate_count):
            seed = seeds[r]
            for i in range(n):
                out[i, r] = generate_word(seed, i)
    else:
        for i in range(n):
            row = out[i]
            for r in range(replicate_count):
                row[r] = generate_word(seeds[r], i)
    return out


@kernel
def draw_permutations(seeds: WordArray, n: int) -> NDArray[np.int64]:
    """Draw a permutation of range(`n`) from each stream in `seeds`, by Fisher-Yates, with shape (replicate, n)."""
    out = np.zeros((len(seeds), n), np.int64)
    for r, seed in enumerate(seeds):
        for i in range(n):
            j = U64(convert_to_uniform(generate_word(seed, i)) * (i + 1))
            out[r, i] = out[r, j]
            out[r, j] = i
    return out


@kernel
def draw_normal(seeds: WordArray, n: int, mean: float, sd: float) -> FloatArray:
    """Draw (n, replicate) normal values by the Box-Muller (1958) transform, which is branch-free and so vectorises."""
    replicate_count = len(seeds)
    pair_count = (n + 1) // 2
    out = allocate_aligned(2 * pair_count * replicate_count).reshape(2 * pair_count, replicate_count)
    is_narrow = replicate_count < _MIN_LANE_COUNT
    lane_count = pair_count if is_narrow else replicate_count
    bits = allocate_aligned(lane_count).view(U64)
    exponents = allocate_aligned(lane_count)
    logs = allocate_aligned(lane_count)
    # Four short loops, because short dependency chains overlap better than one long one.
    for outer in range(replicate_count if is_narrow else pair_count):
        if is_narrow:
            seed = seeds[outer]
            for pair in range(pair_count):
                bits[pair] = generate_word(seed, pair)
        else:
            for r in range(replicate_count):
                bits[r] = generate_word(seeds[r], outer)
        for lane in range(lane_count):
            exponents[lane], logs[lane] = reduce_log_argument(convert_to_uniform(bits[lane]))
        for lane in range(lane_count):
            logs[lane] = evaluate_reduced_log(exponents[lane], logs[lane])
        if is_narrow:
            for pair in range(pair_count):
                normal_pair = convert_to_normal_pair(bits[pair], logs[pair], mean, sd)
                out[2 * pair, outer], out[2 * pair + 1, outer] = normal_pair
        else:
            even_row, odd_row = out[2 * outer], out[2 * outer + 1]
            for r in range(replicate_count):
                even_row[r], odd_row[r] = convert_to_normal_pair(bits[r], logs[r], mean, sd)
    return out[:n]


@inline
def evaluate_gamma_proposal(z: float, uniform: float, d: float) -> float:
    """Return the gamma value of shape `d` + 1/3 that the normal `z` proposes, or -1 if `uniform` rejects it."""
    cube_root = 1.0 + z / math.sqrt(9.0 * d)
    v = cube_root * cube_root * cube_root
    log_bound = 0.5 * z * z + d * (1.0 - v + compute_log_unchecked(abs(v)))
    return d * v if (cube_root > 0.0) & (compute_log_unchecked(uniform) < log_bound) else -1.0


@inline
def try_gamma_proposal(seed: np.uint64, attempt: int, shape: float) -> float:
    """Run one round of Marsaglia and Tsang's (2000) rejection sampler. Returns -1 if the proposal is rejected."""
    d = (shape + 1.0 if shape < 1.0 else shape) - 1.0 / 3.0
    bits = generate_word(seed, 4 * attempt)
    z = convert_to_normal_pair(bits, compute_log_unchecked(convert_to_uniform(bits)), 0.0, 1.0)[0]
    return evaluate_gamma_proposal(z, convert_to_uniform(generate_word(seed, 4 * attempt + 2)), d)


@inline
def retry_gamma_proposal(first_result: float, seed: np.uint64, shape: float) -> float:
    """Return `first_result` if it was accepted, and otherwise the first accepted result of the later attempts."""
    gamma = first_result
    attempt = 1
    while gamma < 0.0:
        gamma = try_gamma_proposal(seed, attempt, shape)
        attempt += 1
    return gamma


@kernel
def draw_gamma(seeds: WordArray, shapes: FloatArray) -> FloatArray:
    """Draw one gamma value of scale 1 from each stream in `seeds`. Both arrays are flat, and `shapes` are positive."""
    out = allocate_aligned(len(seeds))
    small_shape_count = 0
    for i in range(len(out)):
        out[i] = try_gamma_proposal(seeds[i], 0, shapes[i])
        small_shape_count += shapes[i] < 1.0
    for i in range(len(out)):
        out[i] = retry_gamma_proposal(out[i], seeds[i], shapes[i])
    if small_shape_count:  # Gamma(a) is distributed as Gamma(a + 1) × U^(1/a)
        for i in range(len(out)):
            factor = compute_exp(compute_log_unchecked(convert_to_uniform(generate_word(seeds[i], 3))) / shapes[i])
            out[i] *= factor if shapes[i] < 1.0 else 1.0
    return out
