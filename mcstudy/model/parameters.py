"""The valid values of parameters. A design declares them by annotating its arguments."""

import dataclasses
import inspect
import math
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, TypeAliasType, get_args, get_origin

import numpy as np

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.model.distributions import Distribution, parse_distribution

_SIZE_NAME = re.compile(r"[nN]\d*|(n|num)_\w+|nobs|((sample|group|cluster)_)?size|clusters|subjects")


class SameAs(NamedTuple):
    """A default that equals the value of the parameter `name`."""

    name: str


def same_as(name: str) -> Any:
    """Return a default that equals the parameter `name`, as `n2` equals `n`. It type-checks under any annotation."""
    return SameAs(name)


class MomentParameters(NamedTuple):
    """The parameters that default to the mean and to the SD of pilot data, where the design has them."""

    mean: tuple[str, ...] = ()
    sd: tuple[str, ...] = ()


@dataclass(frozen=True)
class ParameterSpec:
    """The type and range of a parameter or option.

    Attributes:
        kind: "location", "effect" or "spread" for a parameter in the outcome's units, which percent units convert.
        is_integer: Whether values must be integers.
        at_least: The inclusive lower bound.
        above: The exclusive lower bound.
        at_most: The inclusive upper bound.
        below: The exclusive upper bound.
        allow_list: Whether a list is valid. The function receives it as a tuple.
        parse: The parser of a parameter that takes text. Such text is never evaluated as arithmetic.
        is_untyped: Whether any value is valid. The function receives an integral number as an int.
        moment_parameters: For a distribution, the parameters that pilot data set.
        replaces: Another parameter, which is None in a cell that sets this one. Setting both is an error.
    """

    kind: str | None = None
    is_integer: bool = False
    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf
    allow_list: bool = False
    parse: Callable[[Any], Any] | None = None
    is_untyped: bool = False
    moment_parameters: MomentParameters | None = None
    replaces: str | None = None

    @property
    def is_distribution(self) -> bool:
        """Whether the value is a distribution, and so may be pilot data."""
        return self.parse is parse_distribution

    def validate_value(self, name: str, value: Any, computed: bool = False) -> Any:
        """Return the normalized `value` of the parameter `name`, or raise `InputError`.

        If `computed` is true, `value` is the result of an expression, and is rounded up for an integer parameter.
        """
        if self.parse and not (self.allow_list and isinstance(value, list | tuple)):
            try:
                return self.parse(value)
            except InputError as error:
                raise InputError(f"{name}: {error}") from None
        if isinstance(value, list | tuple | range | np.ndarray) and (self.allow_list or self.is_untyped):
            if not len(value) and not self.is_untyped:
                raise InputError(f"{name} is an empty list.")
            return tuple(self.validate_value(name, element, computed) for element in value)
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            return self._validate_number(name, value, computed)
        if self.is_untyped:
            return value.item() if isinstance(value, np.generic) else value
        advice = " To try several values, put it under [grid]." if isinstance(value, list | tuple) else ""
        raise InputError(f"{name} must be a number, not {value!r}.{advice}")

    def _validate_number(self, name: str, value: Any, computed: bool) -> float:
        # Compare before converting, since float() overflows on a very large int.
        if not -1e300 < value < 1e300 and not (self.is_untyped and value in (math.inf, -math.inf)):
            raise InputError(f"{name} must be a finite number.")
        number = float(value) + 0.0  # converts -0.0 to 0.0
        if self.is_integer and not number.is_integer():
            if not computed:
                raise InputError(f"{name} must be an integer, not {number:.15g}.")
            number = float(math.ceil(round(number, 9)))  # 1.1 × 10 is 11, not 12
        self.check_range(name, number)
        return int(number) if (self.is_integer or self.is_untyped) and number.is_integer() else number

    def check_range(self, name: str, number: float) -> None:
        """Raise `InputError` if `number` is outside the bounds of the parameter `name`."""
        for relation, bound, is_violated in (
            ("at least", self.at_least, number < self.at_least),
            ("above", self.above, number <= self.above),
            ("at most", self.at_most, number > self.at_most),
            ("below", self.below, number >= self.below),
        ):
            if is_violated and math.isfinite(bound):
                raise InputError(f"{name} must be {relation} {bound:,.15g}, not {number:,.15g}.")


def flatten_value(value: Any) -> tuple[Any, ...]:
    """Return the numbers in a parameter's `value`, which is a number or a tuple nested to any depth."""
    if isinstance(value, tuple):
        return tuple(number for element in value for number in flatten_value(element))
    return (value,)


class OneOf:
    """A parser that accepts one of `choices`, ignoring letter case and treating "-" as "_"."""

    def __init__(self, *choices: str) -> None:
        self.choices = choices

    def __call__(self, value: object) -> str:
        """Return the choice that `value` matches, or raise `InputError`."""
        normalized = str(value).strip().lower().replace("-", "_")
        for choice in self.choices:
            if normalized == choice.lower().replace("-", "_"):
                return choice
        raise build_unknown_name_error("value", value, self.choices)


def _parse_boolean(value: object) -> bool:
    return OneOf("true", "false")(value) == "true"


def _accept_value(value: object) -> object:
    return value


Size = Annotated[int, ParameterSpec(is_integer=True, at_least=2)]
Count = Annotated[int, ParameterSpec(is_integer=True, at_least=1)]
Location = Annotated[float, ParameterSpec("location")]
Effect = Annotated[float, ParameterSpec("effect")]
Spread = Annotated[float, ParameterSpec("spread", above=0)]
SpreadOrZero = Annotated[float, ParameterSpec("spread", at_least=0)]
Probability = Annotated[float, ParameterSpec(at_least=0, at_most=1)]
Correlation = Annotated[float, ParameterSpec(above=-1, below=1)]
Positive = Annotated[float, ParameterSpec(above=0)]
# `Shape` infers from the argument's name which parameters pilot data set. The next two declare them.
Shape = Annotated[Distribution, ParameterSpec(parse=parse_distribution)]
OutcomeDistribution = Annotated[
    Distribution,
    ParameterSpec(parse=parse_distribution, moment_parameters=MomentParameters(mean=("mean", "means"), sd=("sd",))),
]
SecondDistribution = Annotated[
    Distribution, ParameterSpec(parse=parse_distribution, moment_parameters=MomentParameters(sd=("sd2",)))
]


def _infer_moment_parameters(name: str) -> MomentParameters:
    """Apply the naming convention of users' designs, in which `error_distribution` sets `error_sd`."""
    if "distribution" not in name:
        return MomentParameters()
    return MomentParameters(
        mean=(name.replace("distribution", "mean"), name.replace("distribution", "means")),
        sd=(name.replace("distribution", "sd"),),
    )


def infer_parameter_spec(argument: inspect.Parameter) -> ParameterSpec:
    """Return the specification in the annotation of `argument`, or infer one from its type, default and name."""
    annotation = argument.annotation
    default = argument.default
    while isinstance(annotation, TypeAliasType):
        annotation = annotation.__value__
    if get_origin(annotation) is Annotated and isinstance(spec := annotation.__metadata__[-1], ParameterSpec):
        if spec.is_distribution and spec.moment_parameters is None:
            return dataclasses.replace(spec, moment_parameters=_infer_moment_parameters(argument.name))
        return spec
    if get_origin(annotation) is Literal and all(isinstance(choice, str) for choice in get_args(annotation)):
        return ParameterSpec(parse=OneOf(*get_args(annotation)))
    if annotation is bool or isinstance(default, bool):
        return ParameterSpec(parse=_parse_boolean)
    if annotation is str or isinstance(default, str):
        return ParameterSpec(parse=_accept_value)
    allow_list = annotation not in (int, float)
    if annotation is int or (type(default) is int and _SIZE_NAME.fullmatch(argument.name)):
        return ParameterSpec(is_integer=True, allow_list=allow_list)
    if annotation is float or isinstance(default, float):
        return ParameterSpec(allow_list=allow_list)
    return ParameterSpec(is_untyped=True)


def parse_level(value: Any, name: str = "levels") -> float:
    """Convert a confidence level written as 0.9, 90 or "90%" to 0.9. `name` is the setting that an error names."""
    try:
        number = float(value.strip().removesuffix("%") if isinstance(value, str) else value)
    except TypeError, ValueError:
        number = math.nan
    level = round(number / 100 if number > 1 or "%" in str(value) else number, 12)
    if not 0 < level < 1:
        raise InputError(f'{name} must lie between 0 and 1, as in 0.9, 90 or "90%", not {value!r}.')
    return level
