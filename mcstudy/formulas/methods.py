"""Build the methods `fit` and `gee` for a study's design."""

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.estimators.regression_models import (
    RegressionData,
    fit_gee,
    fit_regression,
    split_replicates,
    validate_model,
)
from mcstudy.estimators.regression_models.fitting import list_inferences
from mcstudy.formulas import marginal_truths
from mcstudy.formulas.columns import compute_group_codes
from mcstudy.formulas.design import FormulaDesign
from mcstudy.formulas.estimands import list_coefficient_estimands, list_estimands
from mcstudy.formulas.estimates import FitResults, LazyResults, concatenate_pieces, evaluate_results
from mcstudy.formulas.fitted_model import FittedModel
from mcstudy.formulas.probes import draw_probe, get_layout_key
from mcstudy.formulas.settings import LINKS
from mcstudy.formulas.syntax import parse_formula
from mcstudy.formulas.truths import compute_fitted_truths, expand_in_cell
from mcstudy.model.binding import KeywordFunction
from mcstudy.model.design import Design
from mcstudy.model.estimate import Estimate
from mcstudy.model.method import Method

_INFERENCE_DESCRIPTIONS = {
    "t": "t and F tests",
    "hc3": "t and F tests on HC3 standard errors",
    "satterthwaite": "t and F tests on Satterthwaite's df",
    "kenward_roger": "Kenward and Roger's standard errors and df",
    "wald": "Wald z and chi-square tests",
    "likelihood_ratio": "likelihood ratio tests and profile-likelihood intervals",
}

type LazyEstimates = dict[str, Callable[[], Estimate]]


def require_formula_design(design: Design, method_name: str) -> FormulaDesign:
    """Return `design`, or raise `InputError` if it was not built from a formula."""
    if not isinstance(design, FormulaDesign):
        raise InputError(f'The method {method_name} requires design = "formula", got "{design.name}".')
    return design


def _fit_in_pieces(
    data: RegressionData,
    family: str,
    fit_piece: Callable[[RegressionData, slice], LazyResults],
    needs_refits: bool = False,
) -> LazyResults:
    """Call `fit_piece` with each range of replicates that fits in memory, and with that range."""
    pieces = list(split_replicates(data, family))
    if len(pieces) == 1:
        return fit_piece(pieces[0], slice(None))
    bounds = itertools.pairwise(itertools.accumulate((piece.y.shape[1] for piece in pieces), initial=0))
    results = (fit_piece(piece, slice(*bound)) for piece, bound in zip(pieces, bounds, strict=True))
    # Refits are too slow to run for estimands that the study does not request.
    return concatenate_pieces(list(results if needs_refits else map(evaluate_results, results)))


def _convert_results(results: LazyResults, alternative: str, reports_singular: bool, prefix: str = "") -> LazyEstimates:
    def convert(name: str) -> Estimate:
        return results[name]().to_estimate(alternative, reports_singular)

    return {prefix + name: functools.partial(convert, name) for name in results}


def _run_fit(
    fitted: FittedModel, inference: str | None, quadrature_points: int, arguments: Mapping[str, Any]
) -> LazyEstimates:
    columns, data = fitted.build_data({name: arguments[name] for name in fitted.array_names})

    def fit_piece(piece: RegressionData, replicates: slice) -> LazyResults:
        null_value = arguments.get("null_value")
        if isinstance(null_value, np.ndarray) and null_value.ndim:
            null_value = null_value[replicates]
        fit = fit_regression(piece, fitted.family, inference, quadrature_points)
        if fitted.model.observed is not None and fit.singular.any():  # a study has the extra `singular` for this
            warnings.warn("the fit is singular: an SD is 0, a correlation is ±1, or theta is infinite", stacklevel=1)
        results = FitResults(columns, piece, fit, null_value)
        return results.list_coefficient_results(fitted.model) | results.list_variance_results()

    may_be_singular = bool(columns.random_blocks) or fitted.family == "negative_binomial"
    results = _fit_in_pieces(data, fitted.family, fit_piece, needs_refits=inference == "likelihood_ratio")
    return _convert_results(results, arguments["alternative"], may_be_singular)


def _describe_fit(fitted: FittedModel, inference: str, quadrature_points: int) -> str:
    is_mixed = bool(fitted.formula.random_parts)
    if fitted.family == "gaussian" and inference != "likelihood_ratio":
        estimation = "REML" if is_mixed else "least squares"
    elif fitted.family != "gaussian" and is_mixed:
        integration = f"{quadrature_points} quadrature points" if quadrature_points > 1 else "Laplace's approximation"
        estimation = f"maximum likelihood ({integration})"
    else:
        estimation = "maximum likelihood"
    return f"{fitted.formula.text} ({fitted.family}) by {estimation}, with {_INFERENCE_DESCRIPTIONS[inference]}."


def _compute_fit_truths(fitted: FittedModel, values: Mapping[str, Any]) -> dict[str, Any]:
    columns = expand_in_cell(fitted.model, fitted.formula, fitted.family, values)
    return compute_fitted_truths(fitted.model, columns, fitted.family, values)


def _build_hooks(design: FormulaDesign, check: Callable[..., None], truth: Callable[..., Any]) -> dict[str, Any]:
    """Return a method's `check` and `truth`. Real data have no cells and no true values."""
    if design.binding.observed is not None:
        return {}
    return {
        "check": KeywordFunction(check, design.function_parameters),
        "truth": KeywordFunction(truth, [*design.function_parameters, "population"]),
    }


def build_fit_method(
    design: Design, formula: str | None, family: str | None, inference: str | None, quadrature_points: int
) -> Method:
    """Build the method that fits `formula` in `family`, which default to the generating ones."""
    design = require_formula_design(design, "fit")
    model = design.model
    fitted = FittedModel(model, model.formula if formula is None else parse_formula(formula), family or model.family)
    columns = fitted.expand()
    if fitted.family == "ordinal" and not columns.fixed:
        raise InputError(f'"{fitted.formula.text}" has no estimand: an ordinal model needs a predictor.')
    inference = inference or list_inferences(fitted.family, bool(columns.random_blocks))[0]
    validate_model(fitted.family, inference, quadrature_points, [len(block.columns) for block in columns.random_blocks])
    if quadrature_points > 1 and columns.random_blocks[0].columns[0].parts:
        raise InputError(f"quadrature_points = {quadrature_points} requires a random intercept, not a random slope.")
    options = {"formula": fitted.formula.text, "family": fitted.family, "inference": inference}
    argument_names = [*fitted.array_names, "alternative", *(["null_value"] if inference == "likelihood_ratio" else [])]
    return Method(
        KeywordFunction(
            functools.partial(_run_fit, fitted, inference, quadrature_points),
            argument_names,
            _describe_fit(fitted, inference, quadrature_points),
        ),
        batch=True,
        masked=bool(model.missing),
        estimands=list_estimands(model, fitted.formula, fitted.family),
        structure=options | {"quadrature_points": quadrature_points},
        iterative=bool(columns.random_blocks) or fitted.family != "gaussian",
        has_true_values=LINKS[fitted.family] == LINKS[model.family],
        **_build_hooks(design, fitted.validate_cell, functools.partial(_compute_fit_truths, fitted)),
    )


def _run_gee(
    fitted: FittedModel, cluster: list[str], options: Mapping[str, str], arguments: Mapping[str, Any]
) -> LazyEstimates:
    columns, data = fitted.build_data({name: arguments[name] for name in fitted.array_names})
    clusters = compute_group_codes(cluster, {name: np.ma.getdata(arguments[name]) for name in cluster}, len(data.y))

    def fit_piece(piece: RegressionData, _: slice) -> LazyResults:
        fit = fit_gee(piece, clusters, fitted.family, **options)
        return FitResults(columns, piece, fit).list_coefficient_results(fitted.model)

    results = _fit_in_pieces(data, fitted.family, fit_piece)
    return _convert_results(results, arguments["alternative"], reports_singular=False, prefix=marginal_truths.PREFIX)


def _validate_gee_cell(fitted: FittedModel, cluster: list[str], values: Mapping[str, Any]) -> None:
    fitted.validate_cell(values)
    probe = draw_probe(fitted.model, get_layout_key(fitted.model, values))
    if not compute_group_codes(cluster, probe.arrays, probe.row_count).any():
        raise InputError(f"gee needs two or more clusters, but {':'.join(cluster)} has one level.")


def _resolve_cluster(design: FormulaDesign, cluster: str | None) -> list[str]:
    """Return the variables whose combinations are the clusters: by default the first grouping, or the first index."""
    model = design.model
    if cluster is None:
        groups = [*(part.group for part in model.formula.random_parts), *([name] for name in model.index)]
        if not groups:
            raise InputError('gee needs clusters. Give [model] an index, and set { name = "gee", cluster = "..." }.')
        return list(groups[0])
    names = [name.strip() for name in cluster.split(":")]
    valid_names = [name for name in model.array_names[:-1] if name not in model.drawn_names]
    for name in names:
        if name not in valid_names:
            raise build_unknown_name_error("cluster of gee:", name, valid_names)
    return names


def build_gee_method(design: Design, cluster: str | None, correlation: str, correction: str) -> Method:
    """Build the method that fits the generating formula's fixed effects by GEE."""
    design = require_formula_design(design, "gee")
    model = design.model
    if model.family == "ordinal" or model.formula.trials:
        raise InputError("gee supports neither the ordinal family nor an outcome written as cbind(...).")
    # The sandwich covariance allows for overdispersion, so negative binomial counts need only the Poisson equations.
    family = "poisson" if model.family == "negative_binomial" else model.family
    fitted = FittedModel(model, model.formula._replace(random_parts=()), family)
    cluster_names = _resolve_cluster(design, cluster)
    options = {"correlation": correlation, "correction": correction}
    argument_names = dict.fromkeys([*fitted.array_names, *cluster_names, "alternative"])
    return Method(
        KeywordFunction(functools.partial(_run_gee, fitted, cluster_names, options), list(argument_names)),
        batch=True,
        masked=bool(model.missing),
        estimands=list_coefficient_estimands(model, fitted.formula, family, marginal_truths.PREFIX),
        iterative=True,
        structure={"cluster": ":".join(cluster_names), **options},
        **_build_hooks(
            design,
            check=functools.partial(_validate_gee_cell, fitted, cluster_names),
            truth=functools.partial(marginal_truths.compute_marginal_truths, model),
        ),
    )
