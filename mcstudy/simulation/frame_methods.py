"""Adapt a method that asks for `data` to one that takes the design's arrays, so that the engine sees only arrays."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

lazy import pandas as pd

from mcstudy.errors import InputError
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.design import Crossed, Design
from mcstudy.model.frames import build_frame
lazy from mcstudy.model.count_tables import expand_counts
lazy from mcstudy.model.table_layout import TableLayout

DATA_ARGUMENT = "data"


@dataclasses.dataclass(frozen=True)
class FrameCall:
    """Calls `function` with the DataFrame `data` in place of the arguments `frame_only_names`.

    Attributes:
        function: The user's function.
        build_columns: Converts the arguments to the columns of `data`.
        dtypes: The types of the columns that have one besides that of their array, such as categorical ones.
        frame_only_names: The arrays and parameters that `function` does not take by name.
    """

    function: Callable[..., Any]
    build_columns: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    dtypes: Mapping[str, Any]
    frame_only_names: frozenset[str]

    def __call__(self, /, **arguments: Any) -> Any:
        """Call `function` on one replicate."""
        own_arguments = {name: value for name, value in arguments.items() if name not in self.frame_only_names}
        return self.function(data=build_frame(self.build_columns(arguments), self.dtypes), **own_arguments)


def takes_frame(configured_method: ConfiguredMethod, design: Design) -> bool:
    """Return whether the innermost method requires `data`, and the design has no parameter of that name."""
    innermost = configured_method.method.list_wrapped_methods()[-1]
    return DATA_ARGUMENT in innermost.required_inputs and DATA_ARGUMENT not in design.parameters


def adapt_to_arrays(
    configured_method: ConfiguredMethod, design: Design, layout: TableLayout | None
) -> ConfiguredMethod:
    """Return the method with the observable arrays in place of `data`. `layout` is None for a design of counts."""
    if not takes_frame(configured_method, design):
        return configured_method
    method = configured_method.method
    if method.batch or method.compiled:
        raise InputError(
            f"Method '{configured_method.label}' takes `data`, the DataFrame of one replicate, so it cannot have "
            f"{'batch' if method.batch else 'compile'}=True. Remove that setting, or take the arrays by name."
        )
    build_columns: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    dtypes: dict[str, Any] = {}
    if layout:
        observable = layout.drop_latent_variables()
        names = [*variable.arrays for variable in observable.variables]
        build_columns = observable.build_columns
        dtypes = {
            column: pd.CategoricalDtype(list(variable.labels))
            for variable in observable.variables
            if variable.labels
            for column in variable.columns
        }
        dtypes |= layout.frame_dtypes
    else:
        names = [*design.counts, *(size for size in design.counts.values() if not isinstance(size, Crossed))]

        def build_columns(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
            return expand_counts(design, arguments, arguments)

    if hidden_names := sorted(method.options.keys() & names):
        raise InputError(
            f"Method '{configured_method.label}' takes `data`, and has an option named like its column "
            f"{hidden_names[0]}. Rename the option."
        )
    own_names = [name for name in method.required_inputs if name != DATA_ARGUMENT]
    frame_only_names = frozenset(names).difference(own_names, method.optional, method.requested_arguments)
    adapted = copy.replace(
        method,
        function=FrameCall(method.function, build_columns, dtypes, frame_only_names),
        required_inputs=tuple(dict.fromkeys([*names, *own_names])),
        optional=tuple(name for name in method.optional if name not in names),
    )
    return configured_method.with_changes(method=adapted)
