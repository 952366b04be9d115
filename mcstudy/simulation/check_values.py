"""Check values: a method's results in a few replicates, which show whether code still behaves as it did."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.model.tails import Decision
from mcstudy.scoring.accumulate import ScoredEstimand
from mcstudy.simulation.block import ScaledBlock
from mcstudy.simulation.cell import CellSimulator

CHECK_REPLICATE_COUNT = 4
# Batch code may round differently in blocks of different sizes, so equality is not required.
_RELATIVE_TOLERANCE = 1e-6
_MAGNITUDE_TOLERANCE = 1e-9
_EXTRA_PREFIX = "extra "
_TIMING_NAME = re.compile(r"time|sec|elapsed|duration", re.IGNORECASE)


class CheckValues(NamedTuple):
    """One method's results in consecutive replicates from `start`. `values` is shaped (field, replicate)."""

    start: int
    field_names: tuple[str, ...]
    values: FloatArray

    @property
    def replicate_count(self) -> int:
        """The number of replicates."""
        return self.values.shape[1]

    def select_fields(self, field_names: Iterable[str]) -> CheckValues:
        """Return the values of `field_names`, with NaN for a field that is absent."""
        rows = dict(zip(self.field_names, self.values, strict=True))
        missing = np.full(self.replicate_count, np.nan)
        names = tuple(field_names)
        values = np.array([rows.get(name, missing) for name in names]).reshape(len(names), self.replicate_count)
        return CheckValues(self.start, names, values)

    def drop_extras(self) -> CheckValues:
        """Return the values without the method's extras, which need not be reproducible."""
        return self.select_fields(name for name in self.field_names if not name.startswith(_EXTRA_PREFIX))


type CellChecks = Mapping[int, CheckValues]  # by method index


def find_differing_fields(first: CheckValues, second: CheckValues) -> list[str]:
    """Return the fields that differ in the replicates that `first` and `second`, which have one `start`, share."""
    names = tuple(dict.fromkeys((*first.field_names, *second.field_names)))
    count = min(first.replicate_count, second.replicate_count)
    first_values = first.select_fields(names).values[:, :count]
    second_values = second.select_fields(names).values[:, :count]
    magnitudes = np.abs(first_values).max(axis=1, keepdims=True, initial=0.0, where=np.isfinite(first_values))
    is_close = np.isclose(
        first_values, second_values, rtol=_RELATIVE_TOLERANCE, atol=_MAGNITUDE_TOLERANCE * magnitudes, equal_nan=True
    )
    return [name for name, is_equal in zip(names, is_close.all(axis=1), strict=True) if not is_equal]


def _list_fields(scored: ScoredEstimand, count: int) -> Iterator[tuple[str, Any]]:
    """Yield each field's name, and its values in the valid replicates among the first `count`."""
    row = scored.rows[scored.key]
    valid_mask = scored.result.valid_mask
    valid_indices = np.arange(count) if valid_mask is None else np.flatnonzero(valid_mask[:count])
    valid_count = len(valid_indices)
    inference = row.inference
    yield "validity", 1.0
    for name, values in (("estimate", inference.estimate), ("SE", inference.se)):
        if values is not None:
            yield name, values[:valid_count]
    for level, interval in inference.intervals.items():
        yield f"lower {level} limit", interval.lower[:valid_count]
        yield f"upper {level} limit", interval.upper[:valid_count]
    if isinstance(inference.p_value, Decision):
        yield "decision", inference.p_value.rejected[:valid_count]
    elif inference.p_value is not None:
        yield "p value", np.asarray(inference.p_value[np.arange(valid_count)])
    truth = row.target.truth.value
    yield "true value", truth[valid_indices] if np.ndim(truth) else truth  # type: ignore[index]
    for key, extra in scored.result.returned.extras.items():
        if not _TIMING_NAME.search(key.name):
            yield f"{_EXTRA_PREFIX}{key.name}{f' at {key.level}' if key.level else ''}", extra[valid_indices]


class CheckRecorder:
    """Collects the check values of the first `replicate_count` replicates from `start`, as blocks are scored."""

    def __init__(self, start: int, replicate_count: int = CHECK_REPLICATE_COUNT) -> None:
        self._start = start
        self._replicate_count = replicate_count
        self._fields: dict[int, dict[str, FloatArray]] = {}  # by method index and field name

    def record_scores(self, method_index: int, scores: Sequence[ScoredEstimand]) -> None:
        """Record the `scores` of one method on one scale of a block."""
        fields = self._fields.setdefault(method_index, {})
        for scored in scores:
            offset = scored.start - self._start
            count = min(scored.rows[scored.key].replicates.drawn_count, self._replicate_count - offset)
            if count <= 0:
                return
            valid_mask = scored.result.valid_mask
            selection = slice(None) if valid_mask is None else valid_mask[:count]
            suffix = f" of {scored.key.estimand} on the {scored.key.scale} scale"
            for name, values in _list_fields(scored, count):
                row = fields.setdefault(name + suffix, np.full(self._replicate_count, np.nan))
                row[offset : offset + count][selection] = values

    def get_checks(self, stop: int) -> CellChecks:
        """Return the check values, given that the replicates up to `stop` have been scored."""
        count = min(stop - self._start, self._replicate_count)
        return {
            method_index: CheckValues(
                self._start, tuple(fields), np.array([*fields.values()]).reshape(-1, self._replicate_count)[:, :count]
            )
            for method_index, fields in self._fields.items()
        }


def compute_checks(simulator: CellSimulator, method_indices: Iterable[int], start: int, count: int) -> CellChecks:
    """Compute the check values of some methods in the replicates [start, start + count), as one block."""
    recorder = CheckRecorder(start, count)
    simulator.heartbeat()
    block = simulator.draw_block(start, count)
    scaled_blocks = [ScaledBlock(block, scale) for scale in simulator.get_scales()]
    for method_index in method_indices:
        for scaled_block in scaled_blocks:
            simulator.heartbeat()
            recorder.record_scores(method_index, scaled_block.score(simulator.spec.configured_methods[method_index]))
    return recorder.get_checks(start + count)
