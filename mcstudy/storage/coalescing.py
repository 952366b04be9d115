"""Merge the records of consecutive tasks, so that stored ranges grow in number only with the log of a run's length."""

import functools
import itertools
from collections import defaultdict

import numpy as np

from mcstudy.kernels.compilation.jit import FloatArray
from mcstudy.kernels.tally import merge_tallies
from mcstudy.scoring.histograms import merge_histograms
from mcstudy.scoring.tallies import LAYOUTS, TallyRecord, decode_tally_key

# A merged range is at most this fraction of the replicates before it. That bounds the replicates that are recomputed
# when a study asks for a number that ends within the range.
_MAX_RELATIVE_LENGTH = 0.25
_MAX_ESTIMATES_BYTES = 1 << 18  # of a merged range whose rows are concatenated


def merge_records(records: list[TallyRecord]) -> TallyRecord:
    """Merge `records` of one cell and track, whose ranges are consecutive, from left to right."""
    if len(records) == 1:
        return records[0]
    row_labels = [*record.labels for record in records]
    row_messages = [*record.messages for record in records]
    row_offsets = np.cumsum([0] + [*record.lengths for record in records])
    values = np.frombuffer(b"".join([record.values for record in records]))
    rows_by_label = defaultdict(list)
    for row, label in enumerate(row_labels):
        rows_by_label[label].append(row)

    labels_by_table = defaultdict(list)
    for label in rows_by_label:
        labels_by_table[decode_tally_key(label).table].append(label)
    tallies: dict[str, FloatArray] = {}
    for table, labels in labels_by_table.items():
        if layout := LAYOUTS.get(table):
            rows = [*rows_by_label[label] for label in labels]
            group_indices = np.repeat(np.arange(len(labels)), [len(rows_by_label[label]) for label in labels])
            unmerged = values[row_offsets[rows, None] + np.arange(layout.size)]
            tallies.update(zip(labels, merge_tallies(layout, group_indices, len(labels), unmerged), strict=True))
            continue
        for label in labels:
            pieces = [values[row_offsets[row] : row_offsets[row + 1]] for row in rows_by_label[label]]
            tallies[label] = merge_histograms(pieces).ravel() if table == "histograms" else np.concatenate(pieces)
    return records[0]._replace(
        stop=records[-1].stop,
        labels=list(rows_by_label),
        messages=[row_messages[rows[0]] for rows in rows_by_label.values()],
        lengths=[len(tallies[label]) for label in rows_by_label],
        values=b"".join([tallies[label].tobytes() for label in rows_by_label]),
    )


@functools.lru_cache(maxsize=1024)
def _has_estimates(labels: tuple[str, ...]) -> bool:
    return any(decode_tally_key(label).table == "estimates" for label in labels)


class RecordSequence:
    """The records of one cell and track in the replicates [start, stop), which may arrive in any order.

    They are merged strictly in replicate order, so the result does not depend on the order of arrival.
    """

    def __init__(self, start: int, stop: int) -> None:
        self._next_start = start
        self._stop = stop
        self._head: list[TallyRecord] = []  # the consecutive records that end at _next_start and may still grow
        self._estimates_bytes = 0  # in _head
        self._pending_by_start: dict[int, TallyRecord] = {}

    def add_record(self, record: TallyRecord) -> None:
        """Add `record`, which overlaps no earlier one."""
        self._pending_by_start[record.start] = record

    def pop_closed_records(self) -> list[TallyRecord]:
        """Merge the records that have become consecutive, and remove and return those that cannot grow further."""
        closed = []
        while record := self._pending_by_start.pop(self._next_start, None):
            estimates_bytes = len(record.values) if _has_estimates(tuple(record.labels)) else 0
            if self._head and (
                record.stop > self._head[0].start * (1 + _MAX_RELATIVE_LENGTH)
                or self._estimates_bytes + estimates_bytes > _MAX_ESTIMATES_BYTES
            ):
                closed.append(self._pop_head())
            self._head.append(record)
            self._estimates_bytes += estimates_bytes
            self._next_start = record.stop
        if self._head and self._next_start == self._stop:
            closed.append(self._pop_head())
        elif self._head:
            self._head = [merge_records(self._head)]
        return closed

    def list_open_records(self) -> list[TallyRecord]:
        """Return the records that may still be merged."""
        return list(itertools.chain(self._head, self._pending_by_start.values()))

    def _pop_head(self) -> TallyRecord:
        record = merge_records(self._head)
        self._head = []
        self._estimates_bytes = 0
        return record
