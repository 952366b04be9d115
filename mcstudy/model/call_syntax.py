"""Parsing of text such as "t(5)" or "beta(1, 1)", which names a distribution and its numeric arguments."""

import inspect
import math
import re
from collections.abc import Callable, Mapping

from mcstudy.errors import InputError, build_unknown_name_error, require

_CALL = re.compile(r"([\w ]+?)\s*(?:\((.*)\))?")


def _bind_arguments(signature: inspect.Signature, text: str) -> tuple[float, ...]:
    """Return the value of every argument of `signature`, given comma-separated `text` such as "1, b=2"."""
    positional = []
    by_keyword = {}
    for part in text.split(",") if text.strip() else []:
        keyword, _, number = part.rpartition("=")
        if keyword:
            by_keyword[keyword.strip()] = float(number)
        else:
            positional.append(float(number))
    bound = signature.bind(*positional, **by_keyword)
    bound.apply_defaults()
    require(all(map(math.isfinite, bound.args)), "arguments must be finite")
    return bound.args


def parse_call[T](description: str, text: str, factories: Mapping[str, Callable[..., T]]) -> tuple[T, str]:
    """Call the factory that `text` names, and return its result and the canonical form of `text`.

    Args:
        description: What the factories build, such as "prior", for error messages.
        text: A name with optional arguments.
        factories: The factory for each valid name. Each raises ValueError for invalid arguments.
    """
    match = _CALL.fullmatch(text.strip().lower())
    if not match or match[1] not in factories:
        raise build_unknown_name_error(description, match[1] if match else text, factories)
    name = match[1]
    signature = inspect.signature(factories[name])
    try:
        arguments = _bind_arguments(signature, match[2] or "")
    except TypeError, ValueError:
        usage = f"{name}({', '.join(signature.parameters)}), with numbers" if signature.parameters else name
        raise InputError(f"'{text}' should be written as {usage}.") from None
    try:
        result = factories[name](*arguments)
    except ValueError as error:
        raise InputError(f"in '{text}', {error}.") from None
    if not arguments:
        return result, name
    return result, f"{name}({', '.join(f'{number:.15g}' for number in arguments)})"
