"""One large sample of a cell's predictors, for questions about the structure of its columns."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mcstudy.formulas.columns import Column
from mcstudy.formulas.layout import count_rows
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.sampling import draw_predictors
from mcstudy.kernels.compilation.jit import Array, FloatArray
from mcstudy.kernels.sampling.streams import BatchGenerator, derive_stream_key

_POOLED_ROW_COUNT = 20_000  # so that a rare level of a drawn factor occurs
_MAX_REPLICATES = 256


class Probe(NamedTuple):
    """Predictors, with each array shaped (row, replicate) or (row, 1)."""

    arrays: Mapping[str, Array]
    row_count: int
    replicate_count: int

    def build_matrix(self, columns: Iterable[Column]) -> FloatArray:
        """Return `columns` as (row × replicate, column)."""
        shape = (self.row_count, self.replicate_count)
        values = [np.broadcast_to(column.evaluate(self.arrays, self.row_count), shape).ravel() for column in columns]
        return np.reshape(values, (len(values), shape[0] * shape[1])).T


def get_layout_key(model: FormulaModel, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the hashable part of a cell's `values` that the predictors depend on, apart from their correlations."""
    selected = {name: values[name] for name in (*model.size_names, *model.expression_parameters)}
    # Of a prior's draws, any one shows the structure.
    return frozendict({name: item[0] if isinstance(item, np.ndarray) else item for name, item in selected.items()})


@functools.lru_cache(maxsize=2)
def draw_probe(model: FormulaModel, layout_key: Mapping[str, Any]) -> Probe:
    """Draw the predictors of the cells that have `layout_key`."""
    row_count = count_rows(model, layout_key)
    replicate_count = min(max(_POOLED_ROW_COUNT // row_count, 1), _MAX_REPLICATES) if model.drawn_names else 1
    rng = BatchGenerator(derive_stream_key("formula probe"), 0, replicate_count)
    return Probe(draw_predictors(model, layout_key, rng), row_count, replicate_count)
