"""Check that a user's design and method give the same results however the replicates are split into blocks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.evaluation.batch_estimate import BatchEstimate, PartialEstimate, combine_partial_estimates
from mcstudy.kernels.compilation.jit import Array
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.simulation.block import ScaledBlock
from mcstudy.simulation.cell import CellSimulator

REQUIREMENTS = "It must draw only from `rng` (not np.random), keep no state, and in batch code reduce with axis=0."


class _Run(NamedTuple):
    samples: list[dict[str, Array]]  # by replicate
    estimates: dict[str, BatchEstimate]  # by estimand


def check_reproducibility(
    simulator: CellSimulator, configured_method: ConfiguredMethod, count: int, heartbeat: Callable[[], None]
) -> None:
    """Raise `InputError` unless the first `count` replicates are the same in one block as in two."""
    whole = _run_blocks(simulator, configured_method, [range(count)], heartbeat)
    halves = _run_blocks(simulator, configured_method, [range(count // 2), range(count // 2, count)], heartbeat)
    for first, second in zip(whole.samples, halves.samples, strict=True):
        if not all(_is_close(np.asarray(first[name]), np.asarray(second[name])) for name in first):
            raise InputError(
                f"Design '{simulator.design.name}' returned two different samples for one replicate. {REQUIREMENTS}"
            )
    missing = np.full(count, np.nan)
    for name, estimate in whole.estimates.items():
        first = _get_compared_fields(estimate)
        second = _get_compared_fields(halves.estimates[name])
        if not all(_is_close(first.get(key, missing), second.get(key, missing)) for key in first | second):
            raise InputError(
                f"Method '{configured_method.label}' returned two different results for one sample. {REQUIREMENTS}"
            )


def _run_blocks(
    simulator: CellSimulator,
    configured_method: ConfiguredMethod,
    ranges: Sequence[range],
    heartbeat: Callable[[], None],
) -> _Run:
    samples = []
    parts: dict[str, list[PartialEstimate]] = {}
    for indices in filter(None, ranges):
        heartbeat()
        block = simulator.draw_block(indices.start, len(indices))
        samples += block.sample.replicates
        for name, result in ScaledBlock(block, simulator.get_scales()[0]).evaluate(configured_method).items():
            # The fields of a failed replicate are placeholders, which depend on the rest of its block.
            valid_mask = np.ones(len(indices), bool) if result.valid_mask is None else result.valid_mask
            part = PartialEstimate(np.array(indices)[valid_mask], result.returned.select_replicates(valid_mask))
            parts.setdefault(name, []).append(part)
    estimates = {name: combine_partial_estimates(parts[name], len(samples)) for name in parts}
    return _Run(samples=samples, estimates=estimates)


def _get_compared_fields(estimate: BatchEstimate) -> dict[str, Array]:
    """Return the numeric fields by name. Extras are omitted, because one may be a timing."""
    # A replicate without df has infinite df if another in its block has df.
    df = None if estimate.df is None else np.where(np.isinf(estimate.df), np.nan, estimate.df)
    fields = {
        "estimate": estimate.estimate,
        "se": estimate.se,
        "df": df,
        "p": estimate.p_value,
        "rejected": estimate.rejected,
    }
    for level, interval in estimate.intervals.items():
        fields |= {f"lower {level}": interval.lower, f"upper {level}": interval.upper}
    return {name: np.asarray(values) for name, values in fields.items() if values is not None}


def _is_close(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype.kind not in "fc":
        return first.dtype == object or np.array_equal(first, second)
    magnitude = np.abs(first[np.isfinite(first)]).max(initial=0.0)
    return np.allclose(first, second, rtol=1e-6, atol=1e-9 * magnitude + 1e-300, equal_nan=True)
