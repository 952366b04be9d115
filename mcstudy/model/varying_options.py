"""Options of a method that are expressions in a cell's values, as in { name = "bootstrap", resamples = "B" }."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from mcstudy.errors import InputError
from mcstudy.model.binding import KeywordFunction, bind_method
from mcstudy.model.configured_method import ConfiguredMethod
from mcstudy.model.declaration import call_with_available, get_arguments
from mcstudy.model.design import Design
from mcstudy.model.method import Method
from mcstudy.model.parameters import ParameterSpec, infer_parameter_spec
lazy from mcstudy.model.expressions import Expression

_UNTYPED_SPEC = ParameterSpec(is_untyped=True)


def parse_option_expressions(
    method: Method, options: Mapping[str, Any], design: Design, study_names: Collection[str]
) -> dict[str, Expression]:
    """Return those `options` of `method` that are expressions. `study_names` are the names that the study sets."""
    expressions = {}
    for name, text in options.items():
        if not isinstance(text, str) or name not in method.options:
            continue
        argument = get_arguments(method.function)[name]
        spec = infer_parameter_spec(argument)
        if method.has_typed_options and not (spec.parse or spec.is_untyped):
            expressions[name] = Expression(f"{method.name}: {name}", text)
            continue
        with contextlib.suppress(InputError):
            expression = Expression(f"{method.name}: {name}", text)
            if _is_intended_as_arithmetic(expression.names, argument, design, study_names):
                expressions[name] = expression
    return expressions


def _is_intended_as_arithmetic(
    operands: Sequence[str], argument: inspect.Parameter, design: Design, study_names: Collection[str]
) -> bool:
    """Return whether text with these `operands` is an expression, for an `argument` that may also take text."""
    if not operands or not {*operands} <= {*study_names, *design.parameters}:
        return False
    return type(argument.default) in (int, float) or any(name not in design.parameters for name in operands)


def list_operands(configured_method: ConfiguredMethod) -> list[str]:
    """Return the names that the options of a method, and of any that it wraps, use."""
    inner = configured_method.method.inner
    own_names = [*expression.names for expression in configured_method.option_expressions.values()]
    return list(dict.fromkeys([*own_names, *(list_operands(inner) if inner else ())]))


def _evaluate_option(method: Method, name: str, expression: Expression, values: Mapping[str, Any]) -> Any:
    operands = {operand: values[operand] for operand in expression.names}
    # 3 × 0.1 must equal a typed 0.3.
    number = _UNTYPED_SPEC.validate_value(name, float(f"{expression.evaluate(operands):.15g}"))
    spec = infer_parameter_spec(get_arguments(method.function)[name])
    try:
        return spec.validate_value(name, number, computed=expression.text.strip() not in operands)
    except InputError as error:
        raise InputError(f"{method.name}: {error}") from None


def configure_for_cell(
    configured_method: ConfiguredMethod,
    design: Design,
    values: Mapping[str, Any],
    adapt_innermost: Callable[[ConfiguredMethod], ConfiguredMethod] = lambda method: method,
) -> ConfiguredMethod:
    """Return the method with its options evaluated in the cell that has `values`.

    `adapt_innermost` may replace the method that wraps no other. Any wrappers are then rebuilt around the result.
    """
    method = configured_method.method
    declaration = configured_method.factory or method
    options = {
        name: _evaluate_option(declaration, name, expression, values)
        for name, expression in configured_method.option_expressions.items()
    }
    if method.inner:
        inner = configure_for_cell(method.inner, design, values, adapt_innermost)
        if options or inner is not method.inner:
            return _rebind_method(configured_method, design, options | {"method": inner})
        return configured_method
    if options and configured_method.factory:
        configured_method = _rebind_method(configured_method, design, options)
    elif options:
        configured_method = configured_method.with_changes(options=configured_method.options | options)
    return adapt_innermost(configured_method)


def _rebind_method(configured_method: ConfiguredMethod, design: Design, options: dict[str, Any]) -> ConfiguredMethod:
    assert configured_method.factory
    selected = configured_method.method
    candidates = bind_method(configured_method.factory, design, {**configured_method.factory_options, **options})
    bound = max(
        candidates,
        key=lambda candidate: (
            candidate.designs == selected.designs,
            candidate.required_inputs == selected.required_inputs,
        ),
    )
    has_user_truth = bound.truth and not configured_method.factory.built_in
    if has_user_truth or bound.estimand_names != selected.estimand_names:
        raise InputError(
            f"The options of method '{configured_method.label}' cannot be expressions, because its estimands or "
            "true values may depend on them. List the method once for each value, with a label."
        )
    return configured_method.with_changes(method=bound)


def attach_option_checks(design: Design, configured_methods: Sequence[ConfiguredMethod]) -> Design:
    """Return `design` with a `check` that also validates, in each cell, the methods whose options vary."""
    varying_methods = list(filter(list_operands, configured_methods))
    if not varying_methods:
        return design
    operands = tuple(dict.fromkeys([*list_operands(method) for method in varying_methods]))

    def run_checks(values: dict[str, Any]) -> None:
        if design.check:
            call_with_available(design.check, values)
        for configured_method in varying_methods:
            for layer in configure_for_cell(configured_method, design, values).method.list_wrapped_methods():
                if layer.check:
                    call_with_available(layer.check, values)

    check = KeywordFunction(run_checks, list(dict.fromkeys([*design.parameters, *operands])))
    return design.__replace__(check=check, binding=design.binding._replace(option_operands=operands))
