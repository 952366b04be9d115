"""Help text and study templates, generated from the catalogue's declarations and docstrings."""

import inspect
import json
import re
import textwrap
from collections.abc import Mapping
from typing import Any

from mcstudy.catalogue import registry
from mcstudy.formatting import format_value
from mcstudy.model.binding import bind_design
from mcstudy.model.declaration import Declaration, get_arguments
from mcstudy.model.design import Design
from mcstudy.model.distributions import DISTRIBUTIONS
from mcstudy.model.method import Method
from mcstudy.model.parameters import SameAs

_LINE_WIDTH = 100
_MAX_NAME_WIDTH = 36
_COMMENT_COLUMN = 30
_SHARED_DESCRIPTIONS = {
    "distribution": "the distribution of the random terms",
    "distribution2": "the same for the second group",
    "units": '"raw", or "percent" for a geometric mean with SDs and effects in percent',
    "rounding": "round the outcome to multiples of this, so that ties arise; 0 for none",
}


def get_description(declaration: Declaration) -> str:
    """Return the docstring of `declaration` on one line, without its `argument: description` lines."""
    arguments = get_arguments(declaration.function)
    lines = (declaration.__doc__ or "").splitlines()
    return " ".join(word for line in lines if line.partition(": ")[0] not in arguments for word in line.split())


def get_parameter_descriptions(design: Design) -> dict[str, str]:
    """Return each parameter's description, from the lines of the form `name: description` in the docstring."""
    descriptions = _SHARED_DESCRIPTIONS | dict(re.findall(r"^(\w+): (.+)$", design.__doc__ or "", re.MULTILINE))
    return {name: descriptions.get(name, "") for name in design.parameters}


def get_initial_values(design: Design) -> dict[str, Any]:
    """Return the value that each parameter has in a study that sets none."""
    return {**design.defaults, **design.get_presets({})}


def _format_non_numeric(value: object) -> str:
    return "none" if value is None else json.dumps(value, default=str)


def format_toml_value(value: Any) -> str:
    """Format a default `value` as TOML, or in words if it is None or equals another parameter."""
    if isinstance(value, SameAs):
        return f"the same as {value.name}"
    return format_value(value, format_other=_format_non_numeric)


def _format_inline(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{key} = {_format_inline(item)}' for key, item in value.items())} }}"
    return json.dumps(value)


def _format_table(heading: str, table: Mapping[str, Any]) -> str:
    """Format `table` as TOML, with a section for each table that is directly within it."""
    sections: dict[str, Mapping[str, Any]] = {
        heading: {key: value for key, value in table.items() if not isinstance(value, Mapping)}
    }
    sections |= {f"{heading}.{key}": value for key, value in table.items() if isinstance(value, Mapping)}
    return "\n\n".join(
        "\n".join([f"[{name}]", *(f"{key} = {_format_inline(value)}" for key, value in section.items())])
        for name, section in sections.items()
    )


def _format_rows(rows: list[tuple[str, str]]) -> str:
    """Format (name, description) `rows` as two columns."""
    indent = min(max(len(name) for name, _ in rows), _MAX_NAME_WIDTH) + 4
    wrapper = textwrap.TextWrapper(_LINE_WIDTH, subsequent_indent=" " * indent)
    return "\n".join(wrapper.fill(f"  {name}  ".ljust(indent) + description) for name, description in rows)


def _describe_method(method: Method) -> tuple[str, str]:
    description = ": ".join(filter(None, [", ".join(method.estimand_names), get_description(method)]))
    if method.options:
        options = ", ".join(f"{name} = {format_toml_value(value)}" for name, value in method.options.items())
        description += f" Options: {options}."
    return f"{method.name} *" if method.is_default else method.name, description


def _describe_distributions() -> str:
    signatures = []
    for name, factory in DISTRIBUTIONS.items():
        arguments = inspect.signature(factory).parameters
        signatures.append(f"{name}({', '.join(arguments)})" if arguments else name)
    return textwrap.fill(f"Distributions: {', '.join(signatures)}, or FILE:COLUMN for pilot data.", _LINE_WIDTH)


def _describe_design(design: Design) -> str:
    parameter_rows = [
        (f"{name} = {format_toml_value(get_initial_values(design)[name])}", description)
        for name, description in get_parameter_descriptions(design).items()
    ]
    method_rows = [_describe_method(method) for method in registry.get_design_methods(design)]
    sections = [
        textwrap.fill(f"{design.name}: {get_description(design)}", _LINE_WIDTH),
        *(
            [f"The default structure\n{textwrap.indent(_format_table('model', design.structure), '  ')}"]
            if design.structure
            else []
        ),
        f"Parameters\n{_format_rows(parameter_rows)}",
        f"Methods, with their estimands (* runs by default)\n{_format_rows(method_rows)}",
    ]
    if any(spec.is_distribution for spec in design.parameters.values()):
        sections.append(_describe_distributions())
    return "\n\n".join(sections)


def designs(name: str | None = None) -> str:
    """List the built-in designs, or describe the parameters and methods of the design `name`."""
    if name is None:
        return _format_rows([(design.name, get_description(design)) for design in registry.get_designs().values()])
    return _describe_design(bind_design(registry.get_design(name)))


def _format_methods_line(design: Design) -> str:
    methods = registry.get_design_methods(design)
    line = f"methods = {json.dumps([method.name for method in methods if method.is_default])}"
    other_names = [method.name for method in methods if not method.is_default]
    return f"{line}  # also: {', '.join(other_names)}" if other_names else line


def _format_parameter_line(name: str, default: Any, description: str) -> str:
    if default is None or isinstance(default, SameAs):
        suffix = "" if default is None else f" (default: {format_toml_value(default)})"
        return f"# {name} = ...".ljust(_COMMENT_COLUMN) + f"  # {description}{suffix}"
    return f"{name} = {format_toml_value(default)}".ljust(_COMMENT_COLUMN) + f"  # {description}"


def new(name: str) -> str:
    """Return a commented study file for the built-in design `name`, which runs without edits."""
    design = bind_design(registry.get_design(name))
    parameter_lines = [
        _format_parameter_line(parameter, get_initial_values(design)[parameter], description)
        for parameter, description in get_parameter_descriptions(design).items()
    ]
    lines = [
        *textwrap.wrap(get_description(design), _LINE_WIDTH, initial_indent="# ", subsequent_indent="# "),
        f'design = "{design.name}"',
        _format_methods_line(design),
        "replicates = 100_000",
        "seed = 1",
        "levels = [0.90]",
        "alpha = 0.05",
        "",
        *([_format_table("model", design.structure), ""] if design.structure else []),
        "# The same in every cell. Text is arithmetic on other names.",
        "[parameters]",
        *parameter_lines,
        "",
        '# Every combination. Move a parameter here and give it a list or a range: "10..40 by 10".',
        "[grid]",
    ]
    return "\n".join(lines)
