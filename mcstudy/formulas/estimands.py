"""The estimands of a fitted formula. Where its levels depend on the cell, a name is a pattern."""

from collections.abc import Collection, Mapping, Sequence

from mcstudy.errors import InputError
from mcstudy.formulas.columns import ANY_LEVEL, ModelColumns
from mcstudy.formulas.model import FormulaModel
from mcstudy.formulas.parameters import get_coefficient_kind
from mcstudy.formulas.references import build_reference
from mcstudy.formulas.syntax import Formula
from mcstudy.model.estimand import Estimand, match_name


def _find_pattern(name: str, columns: ModelColumns) -> str | None:
    """Return the most specific key of `columns.fixed` that the coefficient `name` matches."""
    return max((pattern for pattern in columns.fixed if match_name(name, pattern)), key=len, default=None)


def _get_contrast_kind(model: FormulaModel, weights: Mapping[str, float]) -> str | None:
    """Return "effect" if the weights of the means sum to 0, "location" if they sum to 1, and otherwise None."""
    columns = model.expand(model.formula, model.family)
    total = sum(weight for name, weight in weights.items() if _find_pattern(name, columns) in columns.location_names)
    return {0.0: "effect", 1.0: "location"}.get(round(total, 12))


def list_coefficient_estimands(model: FormulaModel, formula: Formula, family: str, prefix: str = "") -> list[Estimand]:
    """Return the coefficients, the contrasts and the omnibus tests of `formula`, with `prefix` before each name."""
    columns = model.expand(formula, family)

    def build_estimand(name: str, kind: str | None, coefficients: Collection[str]) -> Estimand:
        if model.family != "gaussian":
            return Estimand(prefix + name, "unitless", null=0.0, display="exp")
        patterns = filter(None, (_find_pattern(coefficient, columns) for coefficient in coefficients))
        terms = [columns.fixed[pattern].term for pattern in patterns]
        reference = build_reference(model, formula, terms) if kind == "effect" else None
        return Estimand(prefix + name, kind, null=0.0, reference=reference)

    estimands = [
        *(build_estimand(name, get_coefficient_kind(model, columns, name), [name]) for name in columns.fixed),
        *(build_estimand(name, _get_contrast_kind(model, row), row) for name, row in model.contrasts.items()),
        *(Estimand(prefix + name, "unitless", null=0.0, is_omnibus=True) for name in columns.joint_terms),
    ]
    return _sort_by_precedence(estimands)


def _sort_by_precedence(estimands: Sequence[Estimand]) -> list[Estimand]:
    """Put exact names first, and then the longer patterns."""
    return sorted(estimands, key=lambda estimand: 1 / len(estimand.name) if ANY_LEVEL in estimand.name else 0)


def list_estimands(model: FormulaModel, formula: Formula, family: str) -> list[Estimand]:
    """Return the estimands of a fit of `formula` in `family`."""
    columns = model.expand(formula, family)
    sd_kind = "spread" if model.family == "gaussian" else "unitless"
    estimands = [
        *list_coefficient_estimands(model, formula, family),
        *(Estimand(name, sd_kind) for name in columns.sd_names),
        *(Estimand(name, "unitless") for name in columns.correlation_names),
        *([Estimand("sd", sd_kind)] if family == "gaussian" else []),
        *([Estimand("theta", "unitless")] if family == "negative_binomial" else []),
    ]
    for name in model.contrasts:
        is_repeated = sum(match_name(name, estimand.name) for estimand in estimands) > 1
        if is_repeated or name.startswith(("b_", "joint_", "marginal_")):
            raise InputError(
                f"model.contrasts.{name}: the name of a contrast must not be that of a parameter, "
                "or start with b_, joint_ or marginal_."
            )
    return _sort_by_precedence(estimands)
