"""Resolution of the names and functions in a study to its design, methods and estimands."""

import inspect
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from mcstudy.catalogue import registry
from mcstudy.errors import InputError, build_unknown_name_error
from mcstudy.hashing import compute_digest, to_canonical
from mcstudy.model.binding import StudyStructure, attach_methods, bind_design, bind_method
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.declaration import Declaration, get_arguments, get_required_arguments
from mcstudy.model.design import Design
from mcstudy.model.estimand import Estimand, get_registered_estimands
from mcstudy.model.method import Method
from mcstudy.model.parameters import infer_parameter_spec
from mcstudy.model.varying_options import attach_option_checks, list_operands, parse_option_expressions
from mcstudy.study.settings import StudySettings
from mcstudy.study.user_code.fingerprints import EntryPoint, compute_code_fingerprint, hash_referenced_contents
from mcstudy.study.user_code.snapshot import Snapshot

_FILE_REFERENCE = re.compile(r"\s*(?P<file>.+\.py)\s*(?::\s*(?P<name>\w*))?\s*", re.IGNORECASE)


class _MethodEntry(NamedTuple):
    """One element of the study's `methods`."""

    reference: Any  # a built-in name, "file.py:function" or a function
    options: dict[str, Any]


def _match_file_reference(reference: object) -> re.Match[str] | None:
    return _FILE_REFERENCE.fullmatch(reference) if isinstance(reference, str) else None


def _is_plain_name(reference: object) -> bool:
    return isinstance(reference, str) and not _match_file_reference(reference)


def _parse_method_entry(entry: object) -> _MethodEntry:
    if not isinstance(entry, Mapping):
        return _MethodEntry(entry, {})
    options = dict(entry)
    if "name" not in options:
        raise InputError(f'The method {entry!r:.80} needs a name, as in {{ name = "bootstrap", resamples = 1999 }}.')
    return _MethodEntry(options.pop("name"), options)


def _list_nested_entries(entry: _MethodEntry) -> list[_MethodEntry]:
    """Return `entry` and the entries that it wraps. Only in a built-in method is the option `method` an entry."""
    inner = entry.options.get("method") if _is_plain_name(entry.reference) else None
    return [entry, *(() if inner is None else _list_nested_entries(_parse_method_entry(inner)))]


def _validate_options(
    method: Method, options: Mapping[str, Any], alpha: float, varying_names: Collection[str]
) -> dict[str, Any]:
    """Return the validated `options` of `method`, in a study with the significance level `alpha`.

    The values of `varying_names` are validated in each cell instead.
    """
    validated = dict(options)
    for name, value in options.items():
        if name in method.required_inputs:
            raise InputError(f"To set {name} as an option of {method.name}, give that argument a default.")
        if name not in method.options:
            raise build_unknown_name_error(f"option of {method.name}:", name, method.options)
        if method.has_typed_options and name not in varying_names:
            validated[name] = infer_parameter_spec(get_arguments(method.function)[name]).validate_value(name, value)
    if "alpha" not in options and method.options.get("alpha", alpha) != alpha:
        raise InputError(
            f"{method.name} has alpha={method.options['alpha']} as a default, but the study's alpha is {alpha}. "
            "Remove the default to get the study's, or set alpha as an option of the method."
        )
    return validated


def _find_visible_estimands(declarations: list[Declaration]) -> Iterator[Estimand]:
    """Yield the estimands of the modules that define `declarations`, of `__main__`, and of those modules' imports."""
    namespaces = [getattr(inspect.unwrap(declaration.function), "__globals__", {}) for declaration in declarations]
    module_names = [*(declaration.module for declaration in declarations), "__main__"]
    namespaces += [vars(sys.modules[name]) for name in module_names if name in sys.modules]
    for namespace in namespaces:
        yield from get_registered_estimands(namespace)
    for value in [value for namespace in namespaces for value in namespace.values()]:
        # Not `isinstance`, which would evaluate the `__class__` of any proxy object among the user's globals.
        if type(value) is ModuleType:
            yield from get_registered_estimands(vars(value))
        elif type(value) is Estimand and not value.is_importable:
            yield value


class DeclarationResolver:
    """The declarations that a study names. Constructing it loads the user's files.

    Attributes:
        snapshot: The source of the user's files.
        requested_estimands: The names and patterns in the study's `estimands`, or None for all.
        estimands: Every estimand that a name may refer to, in order of precedence.
        borrowed_estimands: The last of those: the catalogue's, which a name can refer to without any declaration.
    """

    def __init__(self, settings: StudySettings, base_directory: Path, table: Any = None) -> None:
        self.snapshot = Snapshot()
        self._study_names = settings.parameter_names
        self._entry_points: dict[Declaration, EntryPoint] = {}
        method_entries = [_parse_method_entry(entry) for entry in settings.methods or ()]
        estimand_references = settings.estimands or []
        nested_entries = [*_list_nested_entries(entry) for entry in method_entries]
        references = [settings.design, *(entry.reference for entry in nested_entries), *estimand_references]
        files = [match["file"] for match in map(_match_file_reference, references) if match]
        self._module_names = {file: self.snapshot.add_file((base_directory / file).resolve()) for file in files}
        self._load_modules()

        declared_design = self._resolve_design(settings.design)
        structure = StudyStructure(
            model=settings.model,
            parameter_names=settings.parameter_names,
            method_options=[entry.options for entry in nested_entries],
            data=settings.data,
            base_directory=base_directory,
            table=table,
        )
        self.design = self._inherit_entry_point(bind_design(declared_design, structure), declared_design)
        self.configured_methods = self._configure_methods(method_entries or self._get_default_entries(), settings.alpha)
        self.design = self._inherit_entry_point(self._attach_methods(), declared_design)
        requested = [
            reference if _is_plain_name(reference) else self._resolve_user_declaration(reference, Estimand)
            for reference in estimand_references
        ]
        self.requested_estimands: tuple[str, ...] | None = (
            tuple(entry.strip() if isinstance(entry, str) else entry.name for entry in requested) or None
        )
        requested_definitions = [entry for entry in requested if isinstance(entry, Estimand)]
        declared = dict.fromkeys([*requested_definitions, *self._collect_estimands()])
        borrowed = [
            estimand for estimand in registry.collect_estimands(registry.get_methods()) if estimand not in declared
        ]
        self.borrowed_estimands = frozenset(borrowed)
        self.estimands = (*declared, *borrowed)

    def compute_fingerprint(self, declaration: Declaration) -> str:
        """Compute a text that changes whenever the code of `declaration` may have changed."""
        if isinstance(declaration, Method) and (inner := declaration.inner) and not declaration.is_versioned:
            return compute_digest(
                registry.format_identifier(declaration),
                to_canonical(declaration.structure),
                self.compute_fingerprint(inner.method),
                hash_referenced_contents(inner.options),
            )
        return compute_code_fingerprint(declaration, self.snapshot, self._entry_points.get(declaration))

    def is_resumable(self, declaration: Declaration) -> bool:
        """Return whether `declaration` has the same fingerprint in a later process."""
        if isinstance(declaration, Method):
            declaration = declaration.list_wrapped_methods()[-1]
        return declaration.is_versioned or declaration in self._entry_points

    def _inherit_entry_point[T: Declaration](self, derived: T, original: Declaration) -> T:
        """Return `derived`, which from now on has the code fingerprint of `original`."""
        if original in self._entry_points:
            self._entry_points[derived] = self._entry_points[original]
        return derived

    def _attach_methods(self) -> Design:
        """Return the design with the true values and the checks of the methods."""
        methods = [
            # The checks of a method whose options vary are built in each cell.
            configured.method.__replace__(check=None, inner=None) if list_operands(configured) else configured.method
            for configured in self.configured_methods
        ]
        return attach_option_checks(attach_methods(self.design, methods), self.configured_methods)

    def _load_modules(self) -> None:
        if self._module_names:
            self.snapshot.install()
        for module_name in self._module_names.values():
            self.snapshot.import_module(module_name)

    def _resolve_user_declaration(self, reference: Any, declaration_type: type) -> Any:
        """Return the declaration for "file.py:name" or a function, which needs no decorator."""
        description = declaration_type.__name__.lower()
        value = reference
        entry_point = None
        if match := _match_file_reference(reference):
            entry_point = EntryPoint(module=self._module_names[match["file"]], name=match["name"] or "")
            attributes = vars(self.snapshot.import_module(entry_point.module))
            if entry_point.name not in attributes:
                functions = [f"{match['file']}:{name}" for name, attribute in attributes.items() if callable(attribute)]
                raise build_unknown_name_error(description, reference, functions)
            value = attributes[entry_point.name]
        if not callable(value) or (isinstance(value, Declaration) and not isinstance(value, declaration_type)):
            raise InputError(
                f'{value!r:.60} is not a {description}. Give a built-in name, "file.py:function" or a function.'
            )
        if not isinstance(value, declaration_type):
            name = entry_point.name if entry_point else None
            value = (
                Estimand(name, definition=value) if declaration_type is Estimand else declaration_type(value, name=name)
            )
        if entry_point:
            self._entry_points[value] = entry_point
        return value

    def _resolve_design(self, reference: Any) -> Design:
        if _is_plain_name(reference):
            return registry.get_design(reference)
        design: Design = self._resolve_user_declaration(reference, Design)
        for name in get_required_arguments(design.truth):
            if name not in (*design.function_parameters, "population"):
                description = f"argument of the truth of {design.name}:"
                raise build_unknown_name_error(description, name, design.function_parameters)
        return design

    def _get_default_entries(self) -> list[_MethodEntry]:
        if not self.design.built_in:
            raise InputError(
                f'A study of your own design, {self.design.name}, must list its methods: methods = ["..."].'
            )
        return [_MethodEntry(method, {}) for method in registry.get_design_methods(self.design) if method.is_default]

    def _configure_methods(self, entries: list[_MethodEntry], alpha: float) -> tuple[ConfiguredMethod, ...]:
        configured_methods = tuple(self._configure_method(entry, alpha) for entry in entries)
        for label, count in Counter(configured.label for configured in configured_methods).items():
            if count > 1:
                raise InputError(
                    f'The method {label} is listed twice; give one a label: {{ name = "...", label = "..." }}.'
                )
        return configured_methods

    def _configure_method(self, entry: _MethodEntry, alpha: float) -> ConfiguredMethod:
        if _is_plain_name(entry.reference):
            methods = self._find_built_in_methods(entry.reference)
        else:
            methods = [self._resolve_user_declaration(entry.reference, Method)]
        options = dict(entry.options)
        label = str(options.pop("label", methods[0].name))
        candidates = tuple(method for method in methods if options.keys() <= method.options.keys())
        method = (candidates or methods)[0]
        expressions = parse_option_expressions(method, options, self.design, self._study_names)
        options = _validate_options(method, options, alpha, expressions)
        factory = method if method.is_factory else None
        factory_options = {}
        if factory:
            # Until a cell gives their values, the options that vary have their defaults.
            expression_texts = {name: options.pop(name) for name in expressions}
            alternatives = self._resolve_inner_method(factory, entry, options, alpha)
            factory_options = alternatives[0]
            candidates = self._bind_factory(factory, entry, alternatives)
            for bound in candidates:
                bound.structure = {**(bound.structure or {}), **expression_texts}
            method, options = candidates[0], {}
        return ConfiguredMethod(
            label=label,
            method=method,
            options=options,
            estimands=method.estimand_names,
            candidate_methods=candidates if len(candidates) > 1 else (),
            option_expressions=expressions,
            factory=factory,
            factory_options=factory_options,
        )

    def _bind_factory(
        self, factory: Method, entry: _MethodEntry, alternatives: list[dict[str, Any]]
    ) -> tuple[Method, ...]:
        """Return the methods that `factory` builds from each of the options in `alternatives`.

        If some are for the design that `entry` names, only those are returned.
        """
        candidates = tuple(
            self._inherit_entry_point(bound, factory)
            for options in alternatives
            for bound in bind_method(factory, self.design, options)
        )
        prefix = entry.reference.strip().lower().rpartition(".")[0] if _is_plain_name(entry.reference) else ""
        design_name = prefix or (self.design.built_in and self.design.name)
        return tuple(bound for bound in candidates if design_name in bound.designs) or candidates

    def _resolve_inner_method(
        self, factory: Method, entry: _MethodEntry, options: dict[str, Any], alpha: float
    ) -> list[dict[str, Any]]:
        """Return `options` with a wrapper's `method` resolved, once for each built-in method that it may name."""
        reference = entry.options.get("method", factory.options.get("method"))
        if reference is None or not _is_plain_name(entry.reference):
            return [options]
        inner_entry = _parse_method_entry(reference)
        if "label" in inner_entry.options:
            raise InputError(f"The method that {factory.name} wraps takes no label. Set the label of {factory.name}.")
        inner = self._configure_method(inner_entry, alpha)
        if _is_plain_name(inner_entry.reference):  # with any design prefix, which replay needs
            inner = inner.with_changes(label=inner_entry.reference.strip().lower())
        return [
            options
            | {"method": inner.with_changes(method=method, estimands=method.estimand_names, candidate_methods=())}
            for method in inner.candidate_methods or [inner.method]
        ]

    def _find_built_in_methods(self, name: str) -> list[Method]:
        """Return the methods called `name`: the design's if it has one. "one_sample.t" selects another design's."""
        design_name, _, method_name = name.strip().lower().rpartition(".")
        design_methods = registry.get_design_methods(registry.get_design(design_name) if design_name else self.design)
        fallback_methods = [] if design_name else registry.get_methods()
        for methods in (design_methods, fallback_methods):
            if matches := [method for method in methods if method.name == method_name]:
                return matches
        wrappers = [method for method in fallback_methods if "method" in method.options]
        valid_names = dict.fromkeys(method.name for method in [*(design_methods or fallback_methods), *wrappers])
        raise build_unknown_name_error("method", name, valid_names)

    def _collect_estimands(self) -> Iterator[Estimand]:
        """Yield estimands by precedence: users' code, the design, its methods, and the study's methods."""
        for module_name in self._module_names.values():
            for name, value in vars(self.snapshot.import_module(module_name)).items():
                if isinstance(value, Estimand):
                    self._entry_points[value] = EntryPoint(module=module_name, name=name)
                    yield value
        methods = [configured.method.list_wrapped_methods()[-1] for configured in self.configured_methods]
        if passed_as_values := [item for item in (self.design, *methods) if not self.is_resumable(item)]:
            yield from _find_visible_estimands(passed_as_values)
        yield from self.design.estimands
        yield from registry.collect_estimands([*registry.get_design_methods(self.design), *methods])
