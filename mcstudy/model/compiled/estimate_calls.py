"""Rewrite `Estimate(...)` in users' code as the construction of a `CompiledEstimate`."""

import ast
import copy
from typing import Any, NoReturn, Protocol

from mcstudy.model.compiled.program import EstimateSite, Program
from mcstudy.model.compiled.records import STANDARD_FIELDS, build_compiled_estimate, convert_interval, convert_to_float


class Rewriter(Protocol):
    """The rewriter of the function that contains the call."""

    program: Program

    def visit(self, node: ast.AST) -> Any:
        """Rewrite `node`."""

    def resolve_static(self, node: ast.expr) -> Any:
        """Return a record whose `value` is that of `node`, or None unless it is a constant."""

    def build_call(self, function: Any, *arguments: ast.expr) -> ast.Call:
        """Return a call of `function`."""

    def reject_node(self, node: ast.AST, reason: str, advice: str) -> NoReturn:
        """Raise `UncompilableError` at `node`."""


def _collect_arguments(call: ast.Call, rewriter: Rewriter) -> dict[str, ast.expr]:
    """Return the arguments of `call` by name, without those that are None."""
    is_unpacked = any(isinstance(argument, ast.Starred) for argument in call.args) or not all(
        keyword.arg for keyword in call.keywords
    )
    if is_unpacked or len(call.args) > 3:
        advice = "Name each field: Estimate(estimate, se=se, df=df)."
        rewriter.reject_node(call, "the fields of this Estimate are not known before it runs", advice)
    arguments = dict(zip(STANDARD_FIELDS, call.args, strict=False)) | {
        str(keyword.arg): keyword.value for keyword in call.keywords
    }
    return {
        name: node for name, node in arguments.items() if not (isinstance(node, ast.Constant) and node.value is None)
    }


def _collect_failure_flags(failed: ast.expr | None, rewriter: Rewriter) -> dict[str, ast.expr]:
    if failed is None:
        return {}
    reasons: list[Any] = [key and rewriter.resolve_static(key) for key in getattr(failed, "keys", ())]
    if not (isinstance(failed, ast.Dict) and all(reasons)):
        advice = 'Write it in the call: failed={"no convergence": not converged}.'
        rewriter.reject_node(failed, "the reasons in failed are not constants", advice)
    return {reason.value: flag for reason, flag in zip(reasons, failed.values, strict=True)}


def rewrite_estimate_call(call: ast.Call, rewriter: Rewriter) -> ast.expr:
    """Return the compiled form of the `Estimate(...)` in `call`, and add its site to the program."""
    program = rewriter.program
    arguments = _collect_arguments(call, rewriter)
    flags = _collect_failure_flags(arguments.pop("failed", None), rewriter)
    limits = arguments.pop("limits", None)
    fields = {name: arguments.pop(name) for name in STANDARD_FIELDS if name in arguments}
    site_index = len(program.sites)
    program.sites.append(
        EstimateSite(
            fields=tuple(fields),
            constant_fields=tuple(name for name, node in fields.items() if rewriter.resolve_static(node)),
            extras=tuple(arguments),
            failure_reasons=tuple(flags),
            has_limits=limits is not None,
        )
    )

    def convert_node(node: ast.expr) -> ast.expr:
        return rewriter.build_call(convert_to_float, node)

    standard = [
        convert_node(rewriter.visit(fields[name])) if name in fields else ast.Constant(0.0) for name in STANDARD_FIELDS
    ]
    scalars = [convert_node(rewriter.visit(node)) for node in (*arguments.values(), *flags.values())]
    others: ast.expr = ast.Tuple([ast.Constant(0.0), *scalars])  # never empty
    levels = program.levels if limits else ()
    for level in levels:
        interval = ast.Call(rewriter.visit(copy.deepcopy(limits or call)), [ast.Constant(level)], [])
        others = ast.BinOp(others, ast.Add(), rewriter.build_call(convert_interval, interval))
    padding = ast.Tuple([])
    program.paddings.append((padding, len(scalars) + 2 * len(levels)))
    padded = ast.BinOp(others, ast.Add(), padding)
    return rewriter.build_call(build_compiled_estimate, *standard, padded, ast.Constant(site_index))
