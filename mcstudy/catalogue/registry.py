"""Discovery and lookup of the catalogue's declarations."""

import functools
import importlib
import pkgutil
from collections.abc import Iterable
from pathlib import Path

from mcstudy.errors import build_unknown_name_error
from mcstudy.model.declaration import Declaration
from mcstudy.model.design import Design
from mcstudy.model.estimand import Estimand
from mcstudy.model.method import Method

_PREFIX = "mcstudy.catalogue."
_ANY_DESIGN = "any"  # the owner of a wrapper, which lists no design


@functools.cache
def _discover_declarations() -> tuple[Declaration, ...]:
    """Import every catalogue module, and return its declarations by module name and then in order of definition."""
    names = sorted(module.name for module in pkgutil.walk_packages([str(Path(__file__).parent)], _PREFIX))
    modules = [importlib.import_module(name) for name in names]
    return tuple(
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, Declaration) and value.module == module.__name__
    )


def _select_declarations[T: Declaration](declaration_type: type[T]) -> list[T]:
    return [declaration for declaration in _discover_declarations() if isinstance(declaration, declaration_type)]


def get_designs() -> dict[str, Design]:
    """Return the built-in designs by name, in alphabetical order."""
    return dict(sorted((design.name, design) for design in _select_declarations(Design)))


def get_design(name: str) -> Design:
    """Return the built-in design `name`, ignoring letter case, or raise `InputError`."""
    designs = get_designs()
    if design := designs.get(name.strip().lower()):
        return design
    raise build_unknown_name_error("design", name, designs)


def get_methods() -> list[Method]:
    """Return the built-in methods, sorted by the first design that each lists."""
    return sorted(_select_declarations(Method), key=lambda method: method.designs[:1])


def get_design_methods(design: Design) -> list[Method]:
    """Return the methods that list `design`, by their `order` and then in order of definition."""
    if not design.built_in:
        return []
    methods = [method for method in _select_declarations(Method) if design.name in method.designs]
    return sorted(methods, key=lambda method: method.order)


def collect_estimands(methods: Iterable[Method]) -> list[Estimand]:
    """Return the distinct `Estimand` objects that `methods` declare, in order."""
    estimands = (estimand for method in methods for estimand in method.estimands if isinstance(estimand, Estimand))
    return list(dict.fromkeys(estimands))


def format_identifier(declaration: Declaration) -> str:
    """Return the manifest's identifier of a built-in declaration. It does not depend on the declaration's module."""
    owner = (*declaration.designs, _ANY_DESIGN)[0] if isinstance(declaration, Method) else declaration.name
    return f"{_PREFIX}{owner}.{declaration.attribute}"


def format_method_reference(method: Method, identifier: str) -> str:
    """Return the name by which a study selects the built-in `method` that a manifest's `identifier` refers to."""
    owner = identifier.removeprefix(_PREFIX).rpartition(".")[0]
    if owner in method.designs:
        return f"{owner}.{method.name}"
    return method.name if method.is_factory else f"{method.designs[0]}.{method.name}"


def find_by_identifier(identifier: str, design_name: str) -> Design | Method | None:
    """Return the built-in design or method that a manifest identifies, or None for user code.

    In format 1 the owner in `identifier` may be a module name, so the study's `design_name` also selects a method.
    """
    if not identifier.startswith(_PREFIX):
        return None
    owner, _, attribute = identifier.removeprefix(_PREFIX).rpartition(".")
    if attribute == design_name and attribute in get_designs():
        return get_designs()[attribute]
    if attribute.startswith("bootstrap_"):  # format 1 declared it once for each design
        attribute = "bootstrap"
    candidates = [method for method in get_methods() if method.attribute == attribute]
    return max(candidates, key=lambda method: (owner in method.designs, design_name in method.designs), default=None)
