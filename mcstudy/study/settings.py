"""The keys of a study, read from TOML or a dict and validated individually."""

import contextlib
import math
import os
import re
import tomllib
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.estimators.magnitudes import MagnitudeThresholds, SmallestEffect
from mcstudy.model.frames import is_frame, normalize_frame
from mcstudy.model.parameters import OneOf, parse_level
from mcstudy.model.scales import SCALES
from mcstudy.output_guard import record_input
from mcstudy.table_io.decoding import read_text

MAX_REPLICATES = 10**12
MEASURE_NAMES = (
    *("mean_estimate", "bias", "relative_bias", "median_bias", "empirical_se", "mse", "rmse", "model_se"),
    *("model_se_error", "coverage", "bias_eliminated_coverage", "miss_low", "miss_high", "width", "median_width"),
    *("rejection", "size", "power", "failure_rate", "truth"),
)
_SD_SUFFIX = re.compile(r"\s*[*×]?\s*sds?\s*$", re.IGNORECASE)
StudySource = str | os.PathLike[str] | Mapping[str, Any]


def is_collection(value: object) -> bool:
    """Return whether `value` is an iterable of values, as opposed to one value such as a string or a table."""
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _to_list(value: Any) -> list[Any]:
    return list(value) if is_collection(value) else [value]


def _list_cell_tables(value: Any) -> list[Any]:
    """Convert `value` to a list. A DataFrame gives a table for each row, in which a missing value is not set."""
    if not is_frame(value):
        return _to_list(value)
    frame = normalize_frame(value, "The DataFrame")
    return [
        {name: item for (name, item), is_set in zip(row.items(), mask, strict=True) if is_set}
        for row, mask in zip(frame.to_dict("records"), frame.notna().to_numpy(), strict=False)
    ]


def _coerce_number(value: Any) -> Any:
    """Reject a boolean, and convert text such as "1e5" or a NumPy scalar to a Python number."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str) and "e" in value.lower():
        return float(value)
    return value.item() if hasattr(value, "item") else value


def _expand_margins(value: Any) -> Any:
    """Convert one number to an interval that is symmetric about 0."""
    return (-abs(value), abs(value)) if isinstance(value, int | float) else value


def parse_smallest_effect(value: Any) -> SmallestEffect:
    """Parse a number, or a number of SDs such as "0.2 sd"."""
    number, suffix_count = _SD_SUFFIX.subn("", value) if isinstance(value, str) else (value, 0)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(float(number)) and not isinstance(number, bool):
            return SmallestEffect(float(number), in_sds=bool(suffix_count))
    raise ValueError(f'expected a number, or a number of SDs such as "0.2 sd", got {value!r:.60}.')


def _normalize_smallest_effect(value: Any) -> float | str:
    smallest_effect = parse_smallest_effect(value)
    return str(smallest_effect) if smallest_effect.in_sds else smallest_effect.value


def _deduplicate_values(values: list[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _build_key_validator(description: str, valid_keys: Collection[str]) -> AfterValidator:
    def validate_keys(table: dict[str, Any]) -> dict[str, Any]:
        for key in table:
            if key not in valid_keys:
                raise build_unknown_name_error(description, key, valid_keys)
        return table

    return AfterValidator(validate_keys)


AsList = BeforeValidator(_to_list)
NonEmpty = Field(min_length=1)
Number = Annotated[float, BeforeValidator(_coerce_number), Field(allow_inf_nan=False)]
Integer = Annotated[int, BeforeValidator(_coerce_number)]
Proportion = Annotated[Number, Field(gt=0, lt=1)]
_Positive = Annotated[Number, Field(gt=0)]
_Level = Annotated[float, BeforeValidator(parse_level)]
_MeasureName = Annotated[str, BeforeValidator(OneOf(*MEASURE_NAMES))]
_ScaleName = Annotated[str, BeforeValidator(OneOf(*SCALES))]


class StudySettings(pydantic.BaseModel):
    """The top-level keys of a study. The field names are public, and are stored in the manifest."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    design: Any
    methods: Annotated[list[Any], AsList, NonEmpty] | None = None
    replicates: Annotated[Integer, Field(ge=1, le=MAX_REPLICATES)] = 100_000
    seed: Integer = 1
    levels: Annotated[list[_Level], AsList, NonEmpty, AfterValidator(_deduplicate_values)] = [0.9]
    alpha: Proportion = 0.05
    alternative: Annotated[str, BeforeValidator(OneOf("two-sided", "less", "greater"))] = "two-sided"
    scales: Annotated[list[_ScaleName], AsList, NonEmpty] | None = None
    estimands: Annotated[list[Any], AsList, NonEmpty] | None = None
    measures: Annotated[list[_MeasureName], AsList, AfterValidator(_deduplicate_values)] = []
    null_values: dict[str, Number] = {}
    reference: Any = None
    tolerance: Annotated[Number, Field(gt=0, le=1)] = 0.1
    smallest_effect: dict[str, Annotated[float | str, BeforeValidator(_normalize_smallest_effect)]] = {}
    magnitude_rules: Annotated[dict[str, _Positive], _build_key_validator("rule", MagnitudeThresholds._fields)] = {}
    priors: dict[str, str] = {}
    target_mcse: Annotated[dict[str, Proportion], _build_key_validator("rate", ("coverage", "rejection"))] = {}
    target_width: _Positive | None = None
    equivalence_margins: dict[str, Annotated[tuple[Number, Number], BeforeValidator(_expand_margins)]] = {}
    exact: bool = False
    common_random_numbers: bool = False
    keep: Annotated[str, BeforeValidator(OneOf("summaries", "estimates"))] = "summaries"
    model: dict[str, Any] | None = None
    parameters: dict[str, Any] = {}
    grid: dict[str, Any] = {}
    cells: Annotated[list[dict[str, Any]], BeforeValidator(_list_cell_tables), NonEmpty] = [{}]
    plan: dict[str, Any] | None = None
    data: dict[str, Any] | None = None

    @property
    def parameter_names(self) -> list[str]:
        """Every name that the study gives a value or a prior."""
        tables = [self.parameters, self.grid, *self.cells, self.priors]
        return list(dict.fromkeys(name.strip() for table in tables for name in table))

    @pydantic.model_validator(mode="after")
    def _derive_equivalence_level(self) -> Self:
        """Default to the level at which an interval inside the margins is two one-sided tests at a stated `alpha`."""
        tests_equivalence = self.equivalence_margins or str((self.plan or {}).get("goal")).lower() == "equivalence"
        if tests_equivalence and "alpha" in self.model_fields_set and "levels" not in self.model_fields_set:
            if self.alpha >= 0.5:
                raise InputError(f"alpha must be below 0.5 for a test of equivalence, not {self.alpha:g}.")
            self.levels[:] = [round(1 - 2 * self.alpha, 12)]
        return self


def _describe_toml_error(error: tomllib.TOMLDecodeError) -> str:
    """Return advice on the character or the line at which parsing stopped."""
    character = error.doc[error.pos : error.pos + 1]
    line = error.doc.split("\n")[error.lineno - 1].strip()
    if line.startswith("```"):
        return "Remove the lines of ``` around the study."
    if "\\" in line.partition('"')[2]:
        return 'A backslash within double quotes starts an escape, so write a path as "C:/data/pilot.csv".'
    if character and not character.isascii() and character not in "“”‘’„«":
        name = unicodedata.name(character, "unknown character").lower()
        return f"That is a {name} (U+{ord(character):04X}); retype it as plain ASCII, or put the text in quotes."
    if line.endswith("="):
        return f"'{line[:60]}' has no value."
    return 'Text needs straight quotes, as in "welch".'


def _read_toml(path: Path) -> dict[str, Any]:
    record_input(path)
    try:
        return tomllib.loads(read_text(path))
    except OSError as error:
        raise InputError(f"Cannot read the study file {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}. {_describe_toml_error(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def read_source(source: StudySource) -> tuple[dict[str, Any], Path]:
    """Return the unvalidated keys of `source` in lower case, and the directory that its paths are relative to."""
    if isinstance(source, Mapping):
        keys = source
        base_directory = Path.cwd()
    elif isinstance(source, str | os.PathLike):
        keys = _read_toml(Path(source))
        base_directory = Path(source).absolute().parent
    else:
        raise InputError(f"A study is a path to a TOML file or a dict, not a {type(source).__name__}.")
    normalized = {str(key).strip().lower(): value for key, value in keys.items()}
    if len(normalized) < len(keys):
        raise InputError("The study gives one key twice, in different letter case.")
    return normalized, base_directory


def _format_validation_error(errors: pydantic.ValidationError, table: str) -> str:
    error = errors.errors()[0]
    path = ".".join(part for part in error["loc"] if isinstance(part, str) and "[" not in part)
    key = f"{table}.{path}" if table else path
    if error["type"] == "missing":
        return f"The study needs the key '{key}'."
    if error["type"] == "value_error":
        message = str(error["ctx"]["error"])
        return message if message.startswith(key) else f"{key}: {message}"
    reason = error["msg"].replace("dictionary", "table of name = value").replace(" after validation", "")
    return f"{key} = {error['input']!r:.60}: {reason[0].lower()}{reason[1:]}."


def validate_table[T: pydantic.BaseModel](model: type[T], keys: Mapping[str, Any], table: str = "") -> T:
    """Build `model` from the `keys` of the TOML `table`, or raise an `InputError` that names the first invalid key."""
    for key in keys:
        if key not in model.model_fields:
            raise build_unknown_name_error(f"key in [{table}]" if table else "key", key, model.model_fields)
    try:
        return model(**keys)
    except pydantic.ValidationError as errors:
        raise InputError(_format_validation_error(errors, table)) from None
