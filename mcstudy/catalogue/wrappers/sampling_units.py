"""The independent sampling units of a design's arrays: subjects, or clusters of them, within groups."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mcstudy.errors import InputError
from mcstudy.kernels.compilation.jit import Array, IntArray
from mcstudy.model.design import Design
from mcstudy.model.missing import partition_by_subjects
from mcstudy.model.schema import Schema

EVENT_TARGET = "events"  # the parameter at whose event a time-to-event design ends
_DEFAULT_CLUSTER_ARRAYS = ("cluster", "cluster1", "cluster2", "subject")


class Stratum(NamedTuple):
    """Exchangeable units, in order of first appearance.

    Attributes:
        rows: The row indices, ordered by unit.
        sizes: Each unit's number of rows.
    """

    rows: IntArray
    sizes: IntArray

    @property
    def starts(self) -> IntArray:
        """The index in `rows` of each unit's first row."""
        return np.cumsum(self.sizes) - self.sizes


class RowSet(NamedTuple):
    """Arrays whose first axes index the same subjects.

    Attributes:
        names: The names of the arrays.
        cluster_name: The one that identifies clusters, or None if each row is a unit.
        strata: The groups within those rows.
    """

    names: list[str]
    cluster_name: str | None
    strata: list[Stratum]


def _encode_labels(labels: Array) -> IntArray:
    """Number the labels of a (row, replicate) array from 0, in order of first appearance."""
    if labels.strides[-1] and (labels != labels[:, :1]).any():
        # The evaluator then bisects the batch.
        raise ValueError("the group and cluster labels differ between the replicates of a batch")
    _, first_rows, codes = np.unique(labels[:, 0], return_index=True, return_inverse=True)
    ranks: IntArray = np.argsort(np.argsort(first_rows))
    return ranks[codes]


def _build_strata(row_count: int, group_labels: list[Array], cluster_labels: Array | None) -> list[Stratum]:
    units = np.arange(row_count) if cluster_labels is None else _encode_labels(cluster_labels)
    if not group_labels and cluster_labels is None:
        return [Stratum(units, np.ones(row_count, np.int64))]
    groups = np.zeros(row_count, np.int64)
    for codes in map(_encode_labels, group_labels):
        groups = groups * (codes.max() + 1) + codes
    if np.unique([units, groups], axis=1).shape[1] > units.max() + 1:  # a cluster spans groups
        groups[:] = 0
    strata = []
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        sizes = np.unique(units[rows], return_counts=True)[1]
        strata.append(Stratum(rows[np.argsort(units[rows], kind="stable")], sizes))
    return strata


class SamplingUnits:
    """Finds the units in a design's arrays, from its schema or else from their names.

    Attributes:
        label_names: The arrays that identify groups and clusters, if the design has them.
    """

    def __init__(self, design: Design) -> None:
        self._schema = design.schema
        self._stratum_names = ["group"]
        self._cluster_names = list(_DEFAULT_CLUSTER_ARRAYS)
        if schema := design.schema:
            # Where no parameter is the number of rows, a built-in design fixes the size of each category.
            fixed_kinds = ("category", "text") if design.built_in and not schema.size_parameters else ()
            self._stratum_names = [
                *variable.arrays
                for variable in schema.variables
                if variable.role in ("group", "sequence")
                or (variable.role == "measurement" and variable.kind in fixed_kinds)
            ]
            cluster = schema.find_role("cluster")
            self._cluster_names = list(cluster.arrays) if cluster else []
        self.label_names = [*self._stratum_names, *self._cluster_names]

    def list_row_sets(self, arrays: Mapping[str, Array], *, infers_groups: bool) -> list[RowSet]:
        """Partition `arrays` into independent sets of rows.

        Args:
            arrays: Shaped (observation, ..., replicate).
            infers_groups: Whether, without a schema, y1 and y2 of equal length are two groups, and not paired.

        Raises:
            InputError: If there are no arrays other than labels.
        """
        if all(name in self.label_names for name in arrays):
            raise InputError(
                "The wrapped method takes no array with a row for each subject, so there are no subjects to resample "
                "and no order of arrival."
            )
        shapes = {name: values.shape[:-1] for name, values in arrays.items()}
        uses_names = self._schema is None and (infers_groups or "cluster2" in arrays)
        row_sets = []
        for names in partition_by_subjects(shapes, None if uses_names else self._schema or Schema()):
            row_count = len(arrays[names[0]])
            label_names = [name for name in names if arrays[name].ndim == 2]
            cluster_name = next((name for name in self._cluster_names if name in label_names), None)
            group_labels = [arrays[name] for name in self._stratum_names if name in label_names]
            strata = _build_strata(row_count, group_labels, arrays[cluster_name] if cluster_name else None)
            row_sets.append(RowSet(names, cluster_name, strata))
        return row_sets
