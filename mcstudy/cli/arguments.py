"""Arguments that several commands share."""

import itertools
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from mcstudy.errors import InputError
lazy from mcstudy.study.settings import StudySettings, read_source

StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help="A TOML file, or the name of a design.")]
AssignmentsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="Parameters or study keys; commas make an axis.")
]
DirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A results directory.")]
OutputDirectoryOption = Annotated[
    Path | None, typer.Option("--out", help="The results directory.  [default: results/<study's name>]")
]
JobsOption = Annotated[int | None, typer.Option("--jobs", help="Worker processes.  [default: every available core]")]
QuietOption = Annotated[bool, typer.Option("--quiet", "-q", help="Print no progress and no table.")]
MeasuresOption = Annotated[
    list[str] | None, typer.Option("--measures", metavar="NAME,NAME", help="The measures to show, as in bias,coverage.")
]


class StudyArguments(NamedTuple):
    """A study as the command line specifies it."""

    keys: dict[str, Any]
    base_directory: Path  # relative file names in `keys` start here
    default_output_directory: Path


def _split_at_commas(text: str) -> list[str]:
    """Split `text` at each comma that is outside all brackets."""
    depths = itertools.accumulate((character in "([{") - (character in ")]}") for character in text)
    commas = [index for index, depth in enumerate(depths) if text[index] == "," and depth <= 0]
    return [text[start + 1 : stop] for start, stop in itertools.pairwise([-1, *commas, len(text)])]


def _parse_value(text: str) -> Any:
    """Parse `text` as a TOML value, or else as a string or a bracketed list of unquoted values."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        return [_parse_value(part) for part in _split_at_commas(text[1:-1])]
    return text


def _require_table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{name} is not a table of name = value.")
    return value


def _remove_key(table: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != name}


def _set_parameter(keys: dict[str, Any], name: str, values: list[Any], is_axis: bool) -> None:
    """Replace every setting of the parameter `name` in `keys`."""
    for table in ("parameters", "grid"):
        keys[table] = _remove_key(_require_table(keys.get(table, {}), table), name)
    if isinstance(keys.get("cells"), list):  # cells that differed only in this parameter become one
        cells = [_remove_key(_require_table(cell, "cells"), name) for cell in keys["cells"]]
        keys["cells"] = list({repr(cell): cell for cell in cells}.values())
    if is_axis:
        keys["grid"][name] = values
    else:
        keys["parameters"][name] = values[0]


def _apply_assignment(keys: dict[str, Any], name: str, text: str) -> None:
    values = _parse_values(text)
    study_key, dot, inner_key = name.partition(".")
    if study_key.lower() not in StudySettings.model_fields:
        _set_parameter(keys, name, values, is_axis=len(values) > 1 or bool(re.search(r"\d\s*\.\.", text)))
        return
    value = values if len(values) > 1 else values[0]
    if dot:
        value = _require_table(keys.get(study_key.lower(), {}), study_key) | {inner_key: value}
    keys[study_key.lower()] = value


def _split_assignments(assignments: list[str] | None) -> dict[str, str]:
    """Return the text of each of the NAME=VALUE `assignments`, by name."""
    texts = {}
    for assignment in assignments or ():
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals and text):
            raise InputError(f"'{assignment}' should be NAME=VALUE, with no spaces, as in n=10,20.")
        if name in texts:
            raise InputError(f"{name} is given twice. Commas make an axis: {name}=1,2.")
        texts[name] = text
    return texts


def _parse_values(text: str) -> list[Any]:
    return [_parse_value(part) for part in _split_at_commas(text)]


def parse_filters(assignments: list[str] | None) -> dict[str, list[Any]]:
    """Return the values that the NAME=VALUE `assignments` select, by name."""
    return {name: _parse_values(text) for name, text in _split_assignments(assignments).items()}


def parse_study_arguments(study: str, assignments: list[str] | None) -> StudyArguments:
    """Read `study`, a file or a design's name, and apply the NAME=VALUE `assignments` to it."""
    if Path(study).is_file() or not re.fullmatch(r"\w+|.+\.py:\w+", study):
        keys, base_directory = read_source(study)
        study_name = Path(study).stem
    else:
        keys = {"design": study}
        base_directory = Path.cwd()
        study_name = study.rpartition(":")[2].lower()
    for name, text in _split_assignments(assignments).items():
        _apply_assignment(keys, name, text)
    return StudyArguments(keys, base_directory, Path("results", study_name))
