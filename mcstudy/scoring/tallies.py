"""The tallies of a track: their keys, their fields, and the record in which they are stored.

A stored tally is a vector of floats, and a stored key is a JSON list. Both are positional, so reordering the fields
of a dtype or of `TallyKey` corrupts existing results. `kernels/tally.py` defines pairs and averages.
"""

import functools
import json
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray
from mcstudy.kernels.tally import AVERAGE_SIZE, PAIR_SIZE, POWERS, TallyLayout
from mcstudy.scoring.histograms import merge_histograms

THRESHOLDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
PAIRED_DIFFERENCES = ("bias", "squared_error", "coverage", "width", "rejection")
ESTIMATE_COLUMNS = ("replicate", "truth", "estimate", "se", "lower", "upper", "p_value", "failed")

_AVERAGE = np.dtype((float, AVERAGE_SIZE))
_PAIR = np.dtype((float, PAIR_SIZE))
_AVERAGE_FIELDS = np.dtype([("weight", float), ("mean", float), ("sum_of_squares", float)])
# A co-moment is named by its powers: "xxy" is the weighted sum of (x - mean_x)² (y - mean_y).
_PAIR_FIELDS = np.dtype(
    [(name, float) for name in ("weight", "mean_x", "mean_y", *("x" * i + "y" * j for i, j in POWERS))]
)

# A replicate's weight is 1, or its probability where the outcomes are enumerated.
_TALLY_DTYPES = {
    "summary": np.dtype(
        [
            ("drawn_count", float),
            ("failed_count", float),
            ("valid_weight", float),
            ("failed_weight", float),
            ("se_weight", float),  # of the replicates that have a standard error
            ("tested_weight", float),  # of those that have a p value
            ("misses", float, 2),  # intervals wholly below the truth, and wholly above it
            ("rejections", float, 1 + len(THRESHOLDS)),  # at alpha, then at each of THRESHOLDS
            ("truth_mcse", float),
            ("null_distance", float),
            ("errors", _PAIR),  # x is estimate - truth, and y is SE²
            ("widths", _AVERAGE),
            ("truths", _AVERAGE),
            ("null_values", _AVERAGE),
        ]
    ),
    "comparisons": np.dtype(
        [
            ("shared_count", float),  # of the replicates that are valid for both methods
            ("errors", _PAIR),  # x is the method's error, and y is the reference's
            *((name, _AVERAGE) for name in PAIRED_DIFFERENCES),
        ]
    ),
    "extras": np.dtype([("average", _AVERAGE)]),
    "magnitudes": np.dtype([("average", _AVERAGE)]),
    # Tallies merge by sums and maxima, so the minimum replicate number is stored as its reciprocal.
    "failures": np.dtype([("count", float), ("reciprocal_first_replicate", float)]),
    "estimates": np.dtype([(name, float) for name in ESTIMATE_COLUMNS]),
}

# How the floats of each table's tallies merge. Rows of "estimates" are concatenated instead, and "histograms"
# vary in length.
LAYOUTS = {
    "summary": TallyLayout(sums=9 + len(THRESHOLDS), maxima=2, pairs=1, averages=3),
    "comparisons": TallyLayout(sums=1, pairs=1, averages=len(PAIRED_DIFFERENCES)),
    "extras": TallyLayout(averages=1),
    "magnitudes": TallyLayout(averages=1),
    "failures": TallyLayout(sums=1, maxima=1),
}


def view_tallies(table: str, tallies: FloatArray) -> Array:
    """View `tallies`, of shape (..., float), as a structured array of shape (...) with the fields of `table`."""
    return tallies.view(_TALLY_DTYPES[table])[..., 0]


def view_averages(averages: FloatArray) -> Array:
    """View averages of shape (..., AVERAGE_SIZE) with the fields `weight`, `mean` and `sum_of_squares`."""
    return averages.view(_AVERAGE_FIELDS)[..., 0]


def view_pairs(pairs: FloatArray) -> Array:
    """View pairs of shape (..., PAIR_SIZE) with the fields `weight`, `mean_x`, `mean_y`, `xx`, `xy` and so on."""
    return pairs.view(_PAIR_FIELDS)[..., 0]


def get_first_replicates(failure_tallies: FloatArray) -> IntArray:
    """Return the number, from 1, of the first failed replicate of each of `failure_tallies`."""
    return np.rint(1 / view_tallies("failures", failure_tallies)["reciprocal_first_replicate"]).astype(np.int64)


class TallyKey(NamedTuple):
    """The table and the row to which a tally belongs."""

    table: str
    scale: str
    estimand: str
    against: str | None = None
    level: float | None = None
    group: str | None = None  # the type of magnitude inference, or "failure" or "warning"
    name: str | None = None  # the extra, the inference's outcome, or the failure's key


@functools.lru_cache(maxsize=65536)
def encode_tally_key(key: TallyKey) -> str:
    """Return the stored form of `key`."""
    return json.dumps(key)


@functools.lru_cache(maxsize=65536)
def decode_tally_key(text: str) -> TallyKey:
    """Return the key whose stored form is `text`."""
    return TallyKey(*json.loads(text))


class Track(NamedTuple):
    """One method's tallies, or its comparison with a reference. Each track is stored and resumed separately."""

    key: str
    method_index: int  # into the study's configured methods
    reference_index: int | None = None
    estimands: tuple[str, ...] = ()  # the patterns of the estimands that are compared


class TallyRecord(NamedTuple):
    """The serialized tallies of one track over the replicates [start, stop) of one cell."""

    cell: str
    track: str
    start: int
    stop: int
    labels: list[str]  # the encoded keys
    messages: list[str | None]
    lengths: list[int]  # the number of floats of each tally in `values`
    values: bytes


class TallyAccumulator:
    """The tallies of one track while blocks are added to them."""

    def __init__(self) -> None:
        self.tallies: dict[TallyKey, Array] = {}
        self.messages: dict[TallyKey, str] = {}

    def get_tally(self, key: TallyKey) -> Array:
        """Return the tally of `key` as a mutable structured array of shape (), which starts at zero."""
        if key not in self.tallies:
            self.tallies[key] = np.zeros((), _TALLY_DTYPES[key.table])
        return self.tallies[key]

    def record_failures(self, key: TallyKey, message: str, count: int, first_replicate: int) -> None:
        """Add `count` failures or warnings. The message of the lowest `first_replicate`, from 1, is kept."""
        tally = self.get_tally(key)
        tally["count"] += count
        if 1 / first_replicate > tally["reciprocal_first_replicate"]:
            tally["reciprocal_first_replicate"] = 1 / first_replicate
            self.messages[key] = message

    def append_estimates(self, key: TallyKey, rows: FloatArray) -> None:
        """Append `rows`, of shape (replicate, len(ESTIMATE_COLUMNS)), to the estimates stored under `key`."""
        self.tallies[key] = np.concatenate([self.tallies[key], rows]) if key in self.tallies else rows

    def add_histogram(self, key: TallyKey, histogram: FloatArray) -> None:
        """Merge `histogram` into the one stored under `key`."""
        self.tallies[key] = merge_histograms([self.tallies[key], histogram]) if key in self.tallies else histogram

    def to_record(self, cell: str, track: str, start: int, stop: int) -> TallyRecord:
        """Serialize the tallies as the record of the replicates [start, stop)."""
        # A range that has no tallies must still be recorded as complete.
        tallies = self.tallies or {TallyKey("nothing", "", ""): np.zeros(0)}
        return TallyRecord(
            cell=cell,
            track=track,
            start=start,
            stop=stop,
            labels=[encode_tally_key(key) for key in tallies],
            messages=[self.messages.get(key) for key in tallies],
            lengths=[tally.nbytes // 8 for tally in tallies.values()],
            values=b"".join([tally.tobytes() for tally in tallies.values()]),
        )
