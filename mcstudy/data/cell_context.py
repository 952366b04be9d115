"""One cell of a study, prepared for `sample` and `analyse`."""

import contextlib
import dataclasses
import functools
import numbers
from collections.abc import Iterator
from typing import Any

from mcstudy.errors import InputError, RunError
from mcstudy.evaluation.evaluator import suppress_warnings
from mcstudy.evaluation.method_call import format_user_traceback
from mcstudy.model.table_layout import TableLayout
from mcstudy.simulation.cell import CellSimulator
from mcstudy.simulation.preflight import resolve_spec_in_cell
from mcstudy.study.settings import MAX_REPLICATES
from mcstudy.study.study import Study


def convert_to_index(name: str, number: Any, maximum: int) -> int:
    """Convert `number`, the argument `name` that counts from 1, to an index from 0."""
    is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not is_number or number % 1 or not 1 <= number <= maximum:
        raise InputError(f"{name} must be an integer from 1 to {maximum:,}, got {number!r}.")
    return int(number) - 1


@contextlib.contextmanager
def report_user_errors() -> Iterator[None]:
    """Convert an exception from the user's design to a RunError that contains its traceback."""
    try:
        with suppress_warnings():
            yield
    except InputError, RunError:
        raise
    except Exception as error:
        raise RunError(f"The study could not be run.\n{format_user_traceback(error)}") from error


class CellContext:
    """A study's cell and replicate, with its methods resolved.

    `cell` and `replicate` count from 1. With `uses_default_methods`, methods that return no requested estimand are
    dropped.
    """

    def __init__(self, study: Study, cell: int, replicate: int, uses_default_methods: bool) -> None:
        self.study = study
        self.design = study.spec.design
        self.cell = study.cells[convert_to_index("cell", cell, len(study.cells))]
        self.replicate_index = convert_to_index("replicate", replicate, MAX_REPLICATES)
        # The replicate is drawn even if the study enumerates the sample space.
        sampling_spec = dataclasses.replace(study.spec, exact=False)
        self.simulator = CellSimulator(resolve_spec_in_cell(sampling_spec, self.cell, uses_default_methods), self.cell)
        self.spec = self.simulator.spec

    @functools.cached_property
    def data_layout(self) -> TableLayout:
        """The layout of real data, which may have a covariate that the cell does not draw."""
        methods = [configured_method.method for configured_method in self.spec.configured_methods]
        inputs = {name for method in methods for name in (*method.required_inputs, *method.optional)}
        return self.simulator.build_layout(inputs)
