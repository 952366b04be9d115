"""The design `formula`, and its methods `fit` and `gee`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from mcstudy.model.binding import StudyStructure
from mcstudy.model.design import Design, design
from mcstudy.model.method import Method, method
from mcstudy.model.parameters import Count, OneOf, ParameterSpec
lazy from mcstudy.formulas.design import build_design
lazy from mcstudy.formulas.methods import build_fit_method, build_gee_method

Text = Annotated[str | None, ParameterSpec(parse=str)]
Family = Annotated[
    str | None, ParameterSpec(parse=OneOf("gaussian", "binomial", "poisson", "negative_binomial", "ordinal"))
]
Inference = Annotated[
    str | None, ParameterSpec(parse=OneOf("t", "satterthwaite", "kenward_roger", "wald", "likelihood_ratio", "hc3"))
]


@design(bind=True)
def formula(
    model: Mapping[str, Any] | None,
    parameter_names: Collection[str],
    method_options: Sequence[Mapping[str, Any]],
    data: Mapping[str, Any] | None,
    base_directory: Path,
    table: Any,
) -> Design:
    """Any regression or mixed model, from a formula in the study's [model] table (arrays named as its variables).

    The formula generates the parameters, and `mcstudy run --dry-run` lists them.
    """
    return build_design(StudyStructure(model, parameter_names, method_options, data, base_directory, table))


@method(bind=True, batch=True, designs=["formula"])
def fit(
    design: Design,
    formula: Text = None,
    family: Family = None,
    inference: Inference = None,
    quadrature_points: Count = 1,
) -> Method:
    """A regression or mixed model, by least squares, REML or maximum likelihood.

    Its estimands are the coefficients, SDs, correlations, contrasts and omnibus tests of `formula`. That and `family`
    default to the generating ones. `inference` is by default t for a linear model, Satterthwaite for a linear mixed
    model and otherwise Wald z; or "wald", "kenward_roger", "likelihood_ratio" or "hc3". The extra `singular` is the
    rate of boundary fits.
    """
    return build_fit_method(design, formula, family, inference, quadrature_points)


@method(bind=True, batch=True, designs=["formula"], usual=False)
def gee(
    design: Design,
    cluster: Text = None,
    correlation: Literal["exchangeable", "independence"] = "exchangeable",
    correction: Literal["none", "mancl_derouen"] = "none",
) -> Method:
    """Generalised estimating equations for the fixed effects, with sandwich SEs and Wald z.

    Its estimands are population-averaged, as in marginal_b_x. `cluster` defaults to the first grouping variable.
    """
    return build_gee_method(design, cluster, correlation, correction)
