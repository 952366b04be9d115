"""Multiple imputation, as a wrapper of any method."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

from mcstudy.catalogue.missing_data.longitudinal_methods import complete_cases
from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.estimators.imputation import ImputationSettings, impute_arrays, pool_estimates, repeat_replicates
from mcstudy.evaluation.evaluator import EstimandResult
from mcstudy.evaluation.wrapping import InnerMethod, WrappedCall, build_wrapper, forward_failures, require_inner_method
from mcstudy.kernels.compilation.jit import Array, BoolArray, IntArray
from mcstudy.kernels.sampling.continuous import WordArray
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.design import Design
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import Method, method
from mcstudy.model.missing import partition_by_subjects
from mcstudy.model.parameters import ParameterSpec
from mcstudy.model.schema import LATENT_PREFIX, Schema

_CHUNK_VALUE_COUNT = 2**20
_GROUP_INDICATORS = "group indicators"
_NO_ESTIMATE = "Rubin's rules need an estimate, and the method returns none"

PositiveCount = Annotated[int, ParameterSpec(is_integer=True, at_least=1, at_most=1000)]
Flag = Annotated[Any, ParameterSpec(is_untyped=True)]
Names = Annotated[Any, ParameterSpec(is_untyped=True)]


class _ImputationPlan(NamedTuple):
    settings: ImputationSettings
    inner: Method
    schema: Schema | None
    variable_names: Sequence[str] | None
    pools_groups: bool


def _select_model_arrays(plan: _ImputationPlan, arrays: Mapping[str, Array]) -> list[list[str]]:
    """Return the sets of arrays that are imputed together: each group's, without identifiers and latent values."""
    analysed_names = plan.inner.list_arrays(list(arrays))
    shapes = {}
    for name, values in arrays.items():
        variable = plan.schema.find_variable(name) if plan.schema else None
        if variable:
            is_eligible = variable.role not in ("cluster", "latent")
        else:
            is_eligible = name != "cluster" and not name.startswith(LATENT_PREFIX)
        if plan.variable_names is not None:
            is_eligible = name in plan.variable_names
        if is_eligible:
            shapes[name] = values.shape[:-1]
        elif name in analysed_names and np.ma.is_masked(values):
            raise InputError(
                f"The array '{name}' has missing values, so list it in the variables of multiple_imputation."
            )
    if plan.pools_groups:
        return [list(shapes)]
    # Without a schema, y1 and y2 may be two variables of the same subjects. If not, using one for the other is valid.
    return partition_by_subjects(shapes, plan.schema or Schema())


def _impute_groups_together(
    plan: _ImputationPlan, arrays: Mapping[str, Array], seeds: WordArray
) -> tuple[dict[str, Array], dict[str, BoolArray]]:
    """Impute the stacked `arrays` of all groups from one model, in which each group has its own intercept."""
    assert plan.schema
    members = [item.arrays for item in plan.schema.variables if item.group_arrays and arrays.keys() >= set(item.arrays)]
    if not members:
        return {}, {}
    sizes = [len(arrays[name]) for name in members[0]]
    stacked: dict[str, Array] = {names[0]: np.ma.concatenate([arrays[name] for name in names]) for names in members}
    groups = np.repeat(np.eye(len(sizes))[:, 1:], sizes, axis=0)
    stacked[_GROUP_INDICATORS] = np.broadcast_to(groups[..., None], (*groups.shape, len(seeds)))
    imputed, failures = impute_arrays(stacked, plan.settings, seeds)
    completed: dict[str, Array] = {}
    for names in members:
        if names[0] in imputed:
            completed |= zip(names, np.split(imputed[names[0]], np.cumsum(sizes)[:-1]), strict=True)
    return completed, failures


def _pool_result(result: EstimandResult, imputation_count: int, failed: Mapping[str, BoolArray]) -> Estimate:
    returned = result.returned
    failed = {**failed, **forward_failures(result, imputation_count)}
    if returned.estimate is None:
        return Estimate(failed={**failed, _NO_ESTIMATE: True})
    estimates = returned.estimate.reshape(-1, imputation_count)
    if returned.se is None:
        pooled = Estimate(estimates.mean(axis=1))
    else:
        df = np.broadcast_to(np.inf if returned.df is None else returned.df, estimates.size)
        pooled = pool_estimates(
            estimates, returned.se.reshape(estimates.shape), df.reshape(estimates.shape).mean(axis=1)
        )
    pooled.failed = failed
    return pooled


def _analyse_chunk(
    plan: _ImputationPlan, call: WrappedCall, seeds_by_set: Sequence[tuple[list[str], WordArray]], chunk: IntArray
) -> dict[str, Estimate]:
    count = plan.settings.imputation_count
    selection = slice(chunk[0], chunk[-1] + 1)
    completed: dict[str, Array] = {}
    failed: dict[str, BoolArray] = {}
    for names, seeds in seeds_by_set:
        arrays = {name: call.arrays[name][..., selection] for name in names}
        if plan.pools_groups:
            imputed, failures = _impute_groups_together(plan, arrays, seeds[selection])
        else:
            imputed, failures = impute_arrays(arrays, plan.settings, seeds[selection])
        completed |= imputed
        failed |= {reason: mask | failed.get(reason, False) for reason, mask in failures.items()}
    inputs = {
        name: completed[name]
        if name in completed
        else repeat_replicates(np.ma.getdata(call.arrays[name])[..., selection], count)
        for name in plan.inner.list_arrays(list(call.arrays))
    }
    results = call.evaluate(inputs, "imputations", replicates=chunk, repeats=count, levels=())
    return {name: _pool_result(result, count, failed) for name, result in results.items()}


def _concatenate_estimates(parts: Sequence[tuple[IntArray, Estimate]], replicate_count: int) -> Estimate:
    def join_values(values: Sequence[Any], fill: Any) -> Any:
        if all(value is None for value in values):
            return None
        joined = np.full(replicate_count, fill)
        for (chunk, _), value in zip(parts, values, strict=True):
            joined[chunk] = fill if value is None else value
        return joined

    def join_mappings(mappings: Sequence[Mapping[str, Any]], fill: Any) -> dict[str, Any]:
        keys = dict.fromkeys(key for mapping in mappings for key in mapping)
        return {key: join_values([mapping.get(key) for mapping in mappings], fill) for key in keys}

    fields = [{"estimate": part.estimate, "se": part.se, "df": part.df, **part.extras} for _, part in parts]
    return Estimate(
        **join_mappings(fields, np.nan), failed=join_mappings([part.failed or {} for _, part in parts], False)
    )


def _impute_and_pool(plan: _ImputationPlan, call: WrappedCall) -> dict[str, Estimate]:
    for name in plan.variable_names or ():
        if name not in call.arrays and not plan.schema:
            raise build_unknown_name_error("array in the variables of multiple_imputation:", name, list(call.arrays))
    seeds_by_set = [(names, call.rng.seeds()) for names in _select_model_arrays(plan, call.arrays)]
    value_count = plan.settings.imputation_count * sum(math.prod(values.shape[:-1]) for values in call.arrays.values())
    chunk_count = min(call.replicate_count, 1 + call.replicate_count * value_count // _CHUNK_VALUE_COUNT)
    parts: dict[str, list[tuple[IntArray, Estimate]]] = {}
    for chunk in np.array_split(np.arange(call.replicate_count), chunk_count):
        for name, estimate in _analyse_chunk(plan, call, seeds_by_set, chunk).items():
            parts.setdefault(name, []).append((chunk, estimate))
    return {
        name: _concatenate_estimates(estimand_parts, call.replicate_count) for name, estimand_parts in parts.items()
    }


def _resolve_variables(option: Any, schema: Schema | None) -> list[str] | None:
    """Return the arrays that the option `variables` names, as arrays or as variables of `schema`."""
    if option is None:
        return None
    names = [option] if isinstance(option, str) else option
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"The variables of multiple_imputation must be a list of names, got {option!r:.60}.")
    if schema is None:
        return list(names)
    arrays = {name: (name,) for variable in schema.variables for name in variable.arrays}
    arrays_by_name = arrays | {variable.column: variable.arrays for variable in schema.variables}
    for name in names:
        if name not in arrays_by_name:
            raise build_unknown_name_error("variable in the variables of multiple_imputation:", name, arrays_by_name)
    return [array for name in names for array in arrays_by_name[name]]


@method(bind=True, batch=True, designs=["longitudinal_trial"], usual=False, order=10)
def multiple_imputation(
    design: Design,
    method: InnerMethod = None,
    imputations: PositiveCount = 20,
    imputer: Literal["normal", "pmm", "stochastic", "regression"] = "normal",
    iterations: PositiveCount = 10,
    variables: Names = None,
    by_group: Flag = None,
) -> Method:
    """Any `method` on data completed by chained equations, pooled by Rubin's rules with Barnard and Rubin's df.

    Each of `variables`, by default all, is imputed from the others. `imputer` is Bayesian linear regression or
    predictive mean matching; a binary variable uses logistic regression. The comparator "stochastic" omits the
    uncertainty of the coefficients, and "regression" also the residual. Groups that have their own arrays are imputed
    separately if `by_group`. That is the default except in longitudinal_trial, where `method` also has a default: the
    last visit adjusted for the baseline.
    """
    is_longitudinal = design.built_in and design.name == "longitudinal_trial"
    if by_group is not None and not (isinstance(by_group, bool) and design.schema and design.schema.group_count):
        raise InputError(
            f"by_group must be true or false, in a design whose schema has arrays for each group; got {by_group!r}."
        )
    # The arms of that design share their covariance matrix, so one model is valid and more efficient.
    pools_groups = is_longitudinal if by_group is None else not by_group
    if method is None and is_longitudinal:
        method = ConfiguredMethod(label=complete_cases.name, method=complete_cases, estimands=("effect",))
    inner = require_inner_method("multiple_imputation", method)
    declared = design.schema.variables if design.schema else ()
    discrete = [variable for variable in declared if variable.kind != "number"]
    nominal = [variable for variable in discrete if variable.kind == "category" or len(variable.labels) > 2]
    settings = ImputationSettings(
        imputation_count=imputations,
        imputer=imputer,
        iteration_count=iterations,
        discrete_names={name for variable in discrete for name in variable.arrays} if declared else {"group"},
        nominal_names={name for variable in nominal for name in variable.arrays} if declared else {"group"},
    )
    plan = _ImputationPlan(
        settings, inner.method, design.schema, _resolve_variables(variables, design.schema), pools_groups
    )
    names = [name for variable in declared if variable.role != "latent" for name in variable.arrays]
    return build_wrapper(
        functools.partial(_impute_and_pool, plan),
        inner,
        optional=names if plan.variable_names is None else plan.variable_names,
        takes_rng=True,
        masked=True,
        all_arrays=design.schema is None,
        iterative=True,
    )
