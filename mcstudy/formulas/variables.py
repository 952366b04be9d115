"""The kinds of variable in [model.variables], and their validation."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.formulas.array_expressions import ArrayExpression, parse_array_expression
from mcstudy.formulas.columns import MAX_COLUMNS, Categories
from mcstudy.model.distributions import Distribution, parse_distribution
from mcstudy.model.parameters import OneOf, ParameterSpec

_DRAWN_KEYS = ("distribution", "mean", "sd", "per")
_FACTOR_KEYS = ("levels", "probabilities", "coding", "per")
_VALUES_KEYS = ("values", "probabilities", "per")
_NUMBERS = ParameterSpec(allow_list=True)
_PROBABILITIES = ParameterSpec(above=0, below=1, allow_list=True)
_PROBABILITY_TOLERANCE = 2e-3  # accepts 0.333, 0.333, 0.333


class ContinuousVariable(NamedTuple):
    """`mean` + `sd` × a standardized draw, which is constant within the indices `per`, or None for each row."""

    distribution: Distribution
    mean: ArrayExpression
    sd: ArrayExpression
    per: tuple[str, ...] | None

    @property
    def names(self) -> tuple[str, ...]:
        """The names that the variable depends on."""
        return self.mean.names + self.sd.names


class DiscreteVariable(NamedTuple):
    """One of `values`: drawn with `probabilities`, or without them allocated in rotation.

    A factor has `levels`, and its `values` are the codes 0, 1 and so on.
    """

    values: tuple[float, ...]
    probabilities: tuple[float, ...] | None
    per: tuple[str, ...] | None
    levels: tuple[str, ...] = ()
    is_sum_coded: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """The names that the variable depends on."""
        return ()

    @property
    def categories(self) -> Categories:
        """The levels of a factor, with labels that are valid in a parameter's name."""
        labels = ("_".join(re.findall(r"\w+", level)) or str(code) for code, level in enumerate(self.levels))
        return Categories(tuple(labels), self.values, self.is_sum_coded)


type Variable = ContinuousVariable | DiscreteVariable | ArrayExpression


def is_factor(variable: Variable | None) -> bool:
    """Return whether `variable` has levels."""
    return isinstance(variable, DiscreteVariable) and bool(variable.levels)


def parse_names(key: str, value: object) -> tuple[str, ...]:
    """Parse `value`, one name or a list of distinct names, for the setting `key`."""
    names: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(name, str) and name.isidentifier() for name in names) or len(set(names)) < len(names):
        raise InputError(f"{key} must be distinct names made of letters, digits and underscores, got {value!r:.80}.")
    return tuple(names)


def normalize_probabilities(key: str, probabilities: Sequence[float]) -> tuple[float, ...]:
    """Return `probabilities` scaled to sum to 1, or raise `InputError` unless they do so to within rounding."""
    total = sum(probabilities)
    if abs(total - 1) > _PROBABILITY_TOLERANCE:
        raise InputError(f"{key} must sum to 1, got a sum of {total:g}.")
    return tuple(probability / total for probability in probabilities)


def parse_number_or_expression(key: str, value: object) -> ArrayExpression:
    """Parse `value`, the number or the expression of the setting `key`."""
    text = value if isinstance(value, str) else repr(ParameterSpec().validate_value(key, value))
    return parse_array_expression(key, text)


def _parse_per(key: str, value: object, index: Sequence[str]) -> tuple[str, ...] | None:
    if value is None:
        return None
    names = parse_names(key, [name.strip() for name in value.split(":")] if isinstance(value, str) else value)
    for name in names:
        if name not in index:
            raise build_unknown_name_error(f"index in {key}:", name, index)
    if not names:
        raise InputError(f"{key} is an empty list.")
    return None if len(names) == len(index) else tuple(name for name in index if name in names)


def _parse_continuous(key: str, table: Mapping[str, Any], per: tuple[str, ...] | None) -> ContinuousVariable:
    sd = table.get("sd", 1)
    if not isinstance(sd, str):
        ParameterSpec(above=0).validate_value(f"{key}.sd", sd)
    distribution = table.get("distribution", "normal")
    return ContinuousVariable(
        distribution=ParameterSpec(parse=parse_distribution).validate_value(f"{key}.distribution", distribution),
        mean=parse_number_or_expression(f"{key}.mean", table.get("mean", 0)),
        sd=parse_number_or_expression(f"{key}.sd", sd),
        per=per,
    )


def _require_list(key: str, value: object) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or len(value) < 2:
        raise InputError(f"{key} must be a list of two or more values, got {value!r:.60}.")
    return value


def _parse_discrete(key: str, table: Mapping[str, Any], per: tuple[str, ...] | None) -> DiscreteVariable:
    levels: tuple[str, ...] = ()
    if "levels" in table:
        levels = tuple(str(level) for level in _require_list(f"{key}.levels", table["levels"]))
        if len({level.strip().casefold() for level in levels}) < len(levels) or len(levels) > MAX_COLUMNS:
            raise InputError(f"{key}.levels must be at most {MAX_COLUMNS} distinct labels, got {list(levels)!r:.80}.")
        values = tuple(map(float, range(len(levels))))
    else:
        values = _NUMBERS.validate_value(f"{key}.values", _require_list(f"{key}.values", table["values"]))
    probabilities = None
    if "probabilities" in table:
        name = f"{key}.probabilities"
        probabilities = _PROBABILITIES.validate_value(name, _require_list(name, table["probabilities"]))
        if len(probabilities) != len(values):
            raise InputError(f"{name} must have {len(values)} values, one for each level, got {len(probabilities)}.")
        probabilities = normalize_probabilities(name, probabilities)
    coding_spec = ParameterSpec(parse=OneOf("treatment", "sum"))
    coding = coding_spec.validate_value(f"{key}.coding", table.get("coding", "treatment"))
    return DiscreteVariable(values, probabilities, per, levels, is_sum_coded=coding == "sum")


def parse_variable(name: str, declaration: object, index: Sequence[str]) -> Variable:
    """Parse the `declaration` of the variable `name`, in a layout with the indices `index`."""
    key = f"model.variables.{name}"
    if isinstance(declaration, list | tuple):
        raise InputError(f"{key} is a list. Write {{ levels = [...] }} for a factor, or {{ values = [...] }}.")
    if not isinstance(declaration, Mapping):
        return parse_number_or_expression(key, declaration)
    valid_keys = _FACTOR_KEYS if "levels" in declaration else _VALUES_KEYS if "values" in declaration else _DRAWN_KEYS
    for table_key in declaration:
        if table_key not in valid_keys:
            alternatives = ("levels", "values") if valid_keys is _DRAWN_KEYS else ()
            raise build_unknown_name_error(f"key in {key}:", table_key, (*valid_keys, *alternatives))
    per = _parse_per(f"{key}.per", declaration.get("per"), index)
    return (_parse_continuous if valid_keys is _DRAWN_KEYS else _parse_discrete)(key, declaration, per)
