"""The sparsity pattern of a mixed model's cross-products, which all replicates share.

A node is one level of one grouping factor, with one variable for each of the factor's columns of Z. Nodes are
eliminated in order, the factors with most variables first. The trailing columns (X and y, or a right-hand side) follow.
A node's panel holds its rows of the symmetric matrix: its diagonal block, then its later neighbours' variables, then
the trailing columns. Only the upper triangle of a diagonal block is used.

Levels whose rows of Z'Z are equal are exchangeable. A reflection turns them into their scaled mean and contrasts, and
the contrasts have no neighbours. In a balanced design that leaves the strata of the analysis of variance.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mcstudy.kernels.compilation.jit import Array, FloatArray, IntArray

PANEL_START, NEIGHBOR_COUNT, PAIRS_START, FIRST_VARIABLE, IS_NEIGHBOR = range(5)  # columns of `Pattern.nodes`
POSITION, LEFT_COLUMN, RIGHT_COLUMN, ROWS_START, ROWS_STOP = range(5)  # columns of `AssemblyPlan.entries`


class Factor(NamedTuple):
    """A grouping factor and its columns of Z."""

    levels: IntArray  # (row,): consecutive integers from 0
    width: int
    shared_columns: FloatArray | None = None  # (column, row), if Z'Z is the same in all replicates


class Pattern(NamedTuple):
    """The storage of the matrix, including the fill-in of its elimination."""

    factor_starts: Array  # (factor + 1,): each factor's first node
    widths: Array  # (factor,)
    nodes: Array  # (node, 5); NEIGHBOR_COUNT counts variables, the trailing ones included
    pairs: Array  # for each node, the (neighbour, neighbour) table of positions that its elimination updates
    variables: Array  # (position,): the variable of that position's column
    trailing_start: int  # the position of the dense (trailing, trailing) block
    trailing_count: int


class AssemblyPlan(NamedTuple):
    """The sums over rows that fill the matrix. Columns are numbered as in [Z, trailing]."""

    entries: Array  # (entry, 5), those of Z'Z first
    weights: FloatArray  # (entry,)
    rows: Array
    random_entry_count: int
    reflection_starts: Array  # (reflection + 1,): ranges of `reflection_positions`
    reflection_positions: Array


class _Cells(NamedTuple):
    """The rows in each occupied combination of two nodes, or in each node."""

    left_nodes: IntArray
    right_nodes: IntArray
    rows: IntArray
    starts: IntArray  # (cell + 1,): ranges of `rows`


def _group_rows(left_nodes: IntArray, right_nodes: IntArray) -> _Cells:
    rows = np.lexsort((right_nodes, left_nodes))
    left, right = left_nodes[rows], right_nodes[rows]
    starts = np.flatnonzero(np.r_[True, (left[1:] != left[:-1]) | (right[1:] != right[:-1])])
    return _Cells(left[starts], right[starts], rows, np.r_[starts, len(rows)])


def _find_representatives(factors: Sequence[Factor], row_nodes: Sequence[IntArray], node_count: int) -> IntArray:
    """Return, for each node, the first node of the same factor that has the same row of Z'Z."""
    columns = [factor.shared_columns for factor in factors if factor.shared_columns is not None]
    if len(columns) < len(factors) or len(factors) == 1:
        return np.arange(node_count)
    signatures: list[list[bytes]] = [[] for _ in range(node_count)]
    for left, right in itertools.product(range(len(factors)), repeat=2):
        cells = _group_rows(row_nodes[left], row_nodes[right])
        products = (columns[left][:, None] * columns[right]).reshape(-1, len(cells.rows))[:, cells.rows]
        # Sorting a cell's terms makes its sum independent of the order of the rows, so sums can be compared exactly.
        cell_indices = np.repeat(np.arange(len(cells.left_nodes)), np.diff(cells.starts))
        sums = [np.add.reduceat(terms[np.lexsort((terms, cell_indices))], cells.starts[:-1]) for terms in products]
        labels = np.full(len(cells.left_nodes), -1 - left) if left == right else cells.right_nodes
        records = np.column_stack([labels, *sums]) + 0.0
        nodes, starts = np.unique(cells.left_nodes, return_index=True)
        for node, block in zip(nodes.tolist(), np.split(records, starts[1:]), strict=True):
            signatures[node].append(block.tobytes())
    first_nodes: dict[tuple[bytes, ...], int] = {}
    return np.array([first_nodes.setdefault(tuple(signature), node) for node, signature in enumerate(signatures)])


class SymbolicFactorization:
    """The neighbours of each node at its elimination. `factors` must be in elimination order."""

    def __init__(self, factors: Sequence[Factor], trailing_count: int) -> None:
        level_counts = [int(factor.levels.max()) + 1 for factor in factors]
        self._trailing_count = trailing_count
        self._widths = np.array([factor.width for factor in factors])
        self._factor_starts = np.r_[0, np.cumsum(level_counts)]
        self._node_widths = np.repeat(self._widths, level_counts)
        self._first_variables = np.r_[0, np.cumsum(self._node_widths)]
        self._row_nodes = [start + factor.levels for start, factor in zip(self._factor_starts, factors, strict=False)]
        self._representatives = _find_representatives(factors, self._row_nodes, len(self._node_widths))
        self._cells = {
            (left, right): _group_rows(*(self._representatives[self._row_nodes[index]] for index in (left, right)))
            for left, right in itertools.combinations(range(len(factors)), 2)
        }
        self._neighbors: list[tuple[int, ...]] = []

    def get_row_variables(self, factor: int) -> IntArray:
        """Return the first variable of each row's node of `factor`."""
        return self._first_variables[self._row_nodes[factor]]

    def find_neighbors(self, max_cost: float) -> bool:
        """Compute the fill-in. Stop and return False if an elimination takes over `max_cost` multiplications."""
        widths = self._node_widths.tolist()
        neighbors: list[set[int]] = [set() for _ in widths]
        for cells in self._cells.values():
            for left, right in zip(cells.left_nodes.tolist(), cells.right_nodes.tolist(), strict=True):
                neighbors[left].add(right)
        cost = 0
        for node, width in enumerate(widths):
            ordered = tuple(sorted(neighbors[node]))
            cost += width * (self._trailing_count + sum(widths[other] for other in ordered)) ** 2
            if cost > max_cost:
                return False
            if ordered:
                neighbors[ordered[0]].update(ordered[1:])
            self._neighbors.append(ordered)
        return True

    def build_tables(self) -> tuple[Pattern, AssemblyPlan]:
        """Return the index tables for the kernels, after `find_neighbors`."""
        variable_count = self._first_variables[-1]
        total_count = variable_count + self._trailing_count
        trailing = np.arange(variable_count, total_count)
        own = [np.arange(start, stop) for start, stop in itertools.pairwise(self._first_variables)]
        later = {key: np.concatenate([*(own[node] for node in key), trailing]) for key in set(self._neighbors)}
        panels = [(rows, np.concatenate([rows, later[key]])) for rows, key in zip(own, self._neighbors, strict=True)]
        panels.append((trailing, trailing))
        keys = np.concatenate([(rows[:, None] * total_count + columns).ravel() for rows, columns in panels])
        panel_starts = np.cumsum([0, *(len(rows) * len(columns) for rows, columns in panels[:-1])])

        def find_positions(left: IntArray, right: IntArray) -> IntArray:
            return np.searchsorted(keys, np.minimum(left, right) * total_count + np.maximum(left, right))

        tables = {key: find_positions(rows[:, None], rows).ravel().astype(np.uint32) for key, rows in later.items()}
        table_starts = dict(zip(tables, itertools.accumulate(map(len, tables.values()), initial=0), strict=False))
        nodes = np.zeros((len(own), 5), np.uint32)
        nodes[:, PANEL_START] = panel_starts[:-1]
        nodes[:, NEIGHBOR_COUNT] = [len(later[key]) for key in self._neighbors]
        nodes[:, PAIRS_START] = [table_starts[key] for key in self._neighbors]
        nodes[:, FIRST_VARIABLE] = self._first_variables[:-1]
        nodes[list(set().union(*later)), IS_NEIGHBOR] = 1
        pattern = Pattern(
            factor_starts=self._factor_starts.astype(np.uint32),
            widths=self._widths.astype(np.uint32),
            nodes=nodes,
            pairs=np.concatenate(list(tables.values())),
            variables=(keys % total_count).astype(np.uint32),
            trailing_start=int(panel_starts[-1]),
            trailing_count=self._trailing_count,
        )
        return pattern, self._plan_assembly(find_positions)

    def _plan_assembly(self, find_positions: Callable[[IntArray, IntArray], IntArray]) -> AssemblyPlan:
        first_columns = np.r_[0, np.cumsum(self._widths)]
        class_sizes = np.bincount(self._representatives)
        cell_groups = {(index, index): _group_rows(nodes, nodes) for index, nodes in enumerate(self._row_nodes)}
        cell_groups |= self._cells
        random_entries, trailing_entries, weights = [], [], []
        for group, ((left, right), cells) in enumerate(cell_groups.items()):
            bounds = group * len(cells.rows) + cells.starts
            left_variables = self._first_variables[cells.left_nodes]
            right_variables = self._first_variables[cells.right_nodes]
            random_block, trailing_block = [], []
            for a in range(self._widths[left]):
                for b in range(a if left == right else 0, self._widths[right]):
                    positions = find_positions(left_variables + a, right_variables + b)
                    columns = (first_columns[left] + a, first_columns[right] + b)
                    random_block.append(np.broadcast_arrays(positions, *columns, bounds[:-1], bounds[1:]))
                for b in range(self._trailing_count if left == right else 0):
                    positions = find_positions(left_variables + a, self._first_variables[-1] + b)
                    columns = (first_columns[left] + a, first_columns[-1] + b)
                    trailing_block.append(np.broadcast_arrays(positions, *columns, bounds[:-1], bounds[1:]))
            # A cell's entries are adjacent, so that its rows are still in the cache.
            random_entries.append(np.transpose(random_block, (2, 0, 1)).reshape(-1, 5))
            if left == right:
                trailing_entries.append(np.transpose(trailing_block, (2, 0, 1)).reshape(-1, 5))
                weights.append(np.ones(len(random_entries[-1])))
            else:
                sizes = class_sizes[cells.left_nodes] * class_sizes[cells.right_nodes]
                weights.append(np.repeat(1 / np.sqrt(sizes), len(random_block)))
        reflections = self._list_reflections(find_positions)
        return AssemblyPlan(
            entries=np.concatenate(random_entries + trailing_entries).astype(np.uint32, order="C"),
            weights=np.concatenate([*weights, np.ones(sum(map(len, trailing_entries)))]),
            rows=np.concatenate([cells.rows for cells in cell_groups.values()]).astype(np.uint32),
            random_entry_count=sum(map(len, random_entries)),
            reflection_starts=np.cumsum([0, *map(len, reflections)]).astype(np.uint32),
            reflection_positions=np.concatenate([[], *reflections]).astype(np.uint32),
        )

    def _list_reflections(self, find_positions: Callable[[IntArray, IntArray], IntArray]) -> list[IntArray]:
        """List the positions of each trailing entry over each class of exchangeable nodes."""
        classes = _group_rows(self._representatives, self._representatives)
        return [
            find_positions(self._first_variables[members] + a, self._first_variables[-1] + b)
            for members in np.split(classes.rows, classes.starts[1:-1])
            if len(members) > 1
            for a in range(self._node_widths[members[0]])
            for b in range(self._trailing_count)
        ]
