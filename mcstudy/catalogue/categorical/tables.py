"""Two-way tables of counts: their population parameter, sampling and enumeration."""

from typing import Annotated, Any

import numpy as np

from mcstudy.catalogue.shared.rounding import round_negligible_to_zero
from mcstudy.errors import require
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.multinomial import draw_multinomial, enumerate_multinomial
from mcstudy.kernels.sampling.streams import BatchGenerator
from mcstudy.model.parameters import ParameterSpec

EMPTY_MARGIN = "a row or a column of the table is empty"

FrequencyTable = Annotated[tuple[tuple[float, ...], ...], ParameterSpec(at_least=0, allow_list=True)]


def normalize_table(table: Any) -> FloatArray:
    """Validate a `table` of relative frequencies, and return its cell probabilities, shaped (row, column)."""
    rows = table if isinstance(table, tuple) and all(isinstance(row, tuple) for row in table) else ()
    is_numeric = all(isinstance(cell, float | int) for row in rows for cell in row)
    is_rectangular = len({len(row) for row in rows}) == 1
    require(
        is_numeric and is_rectangular and len(rows) > 1 and len(rows[0]) > 1,
        "table must be two or more equally long lists of two or more numbers, as in [[1, 2], [2, 1]].",
    )
    require(np.sum(rows) > 0, "table must not be all 0.")
    return np.array(rows) / np.sum(rows)


def draw_table(rng: BatchGenerator, n: int, probabilities: FloatArray) -> Array:
    """Draw counts (row, column, replicate) of `n` subjects. With priors, `probabilities` has a replicate axis too."""
    counts = draw_multinomial(rng, n, probabilities.reshape(-1, *probabilities.shape[2:]))
    return counts.reshape(*probabilities.shape[:2], -1)


def enumerate_tables(array_name: str, n: int, probabilities: FloatArray) -> tuple[dict[str, Array], FloatArray]:
    """Return every table of `n` subjects as the batch array `array_name`, and the probability of each table."""
    counts, table_probabilities = enumerate_multinomial(n, probabilities.ravel())
    return {array_name: counts.reshape(*probabilities.shape, -1)}, table_probabilities


def round_table_effect(effect: float) -> float:
    """Return an `effect` computed from cell probabilities, or exactly 0 if it is only their rounding error."""
    return round_negligible_to_zero(effect, 1.0, tolerance=1e-14)
