"""Rewrite a user's function, and the helpers that it calls, into the subset of Python that Numba compiles."""

import ast
import copy
import functools
import importlib
import inspect
import warnings
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mcstudy.model.compiled import array_functions, fixed_dicts, library, records
from mcstudy.model.compiled.diagnostics import UncompilableError
from mcstudy.model.compiled.estimate_calls import rewrite_estimate_call
from mcstudy.model.compiled.program import Program, Reference, Translation, convert_constant
from mcstudy.model.compiled.source import FunctionNode, unwrap_user_function
from mcstudy.model.estimate import Estimate

ENTRY_NAME = "_run_replicate"
_DTYPES = {bool: np.bool_, int: np.int64, float: np.float64}
_NO_OP_CONTEXTS = (np.errstate, warnings.catch_warnings)
_WARNING_FILTERS = (warnings.simplefilter, warnings.filterwarnings)


class _Static(NamedTuple):
    """The value of an expression that is known before the function runs."""

    value: Any


class ParameterItem(NamedTuple):
    """An item of a dict argument such as `truth`, which compiled code receives as a parameter of its own."""

    parameter_name: str


def _find_local_names(node: FunctionNode) -> set[str]:
    names = set()
    for child in ast.walk(node):
        if isinstance(child, ast.arg):
            names.add(child.arg)
        elif isinstance(child, ast.Name) and not isinstance(child.ctx, ast.Load):
            names.add(child.id)
        elif isinstance(child, ast.FunctionDef) and child is not node:
            names.add(child.name)
    return names


def _may_be_array(index: ast.expr) -> bool:
    operand = index.operand if isinstance(index, ast.UnaryOp) else index
    return not isinstance(operand, ast.Constant | ast.Slice)


def _read_global(function: FunctionType, name: str) -> Any:
    if name in function.__code__.co_freevars:
        assert function.__closure__
        return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    return eval(name, function.__globals__)  # unlike a dict lookup, this resolves a lazy import


class _ExpressionRewriter(ast.NodeTransformer):
    """Replaces globals by constants, and library calls by their compiled forms."""

    def __init__(self, program: Program, function: FunctionType, local_names: set[str]) -> None:
        self.program = program
        self.function = function
        self.local_names = local_names
        self.static_names: dict[str, Any] = {}
        self.references: list[Reference] = []

    def reject_node(self, node: ast.AST, reason: str, advice: str) -> NoReturn:
        raise UncompilableError(self.function.__code__.co_filename, getattr(node, "lineno", 0), reason, advice)

    def build_constant(self, value: Any) -> ast.expr:
        if value is None or type(value) in (bool, int, str):
            return ast.Constant(value)
        return ast.Name(self.program.add_constant(value))

    def build_call(self, function: Any, *arguments: ast.expr) -> ast.Call:
        return ast.Call(self.build_constant(function), list(arguments), [])

    def resolve_static(self, node: ast.expr) -> _Static | None:
        """Evaluate a constant, a global, or an attribute or a dict item of one. Return None for anything else."""
        match node:
            case ast.Constant(value):
                return _Static(value)
            case ast.Name(name) if name in self.static_names:
                get_value = functools.partial(self.static_names.get, name)
            case ast.Name(name) if name not in self.local_names:
                get_value = functools.partial(_read_global, self.function, name)
            case ast.Attribute(parent, name) if owner := self.resolve_static(parent):
                if type(owner.value) in (list, tuple, str) or isinstance(owner.value, np.ndarray):
                    return None
                get_value = functools.partial(getattr, owner.value, name)
            case ast.Subscript(parent, index) if (owner := self.resolve_static(parent)) and (
                isinstance(owner.value, Mapping) and (key := self.resolve_static(index))
            ):
                get_value = functools.partial(owner.value.__getitem__, key.value)
            case _:
                return None
        try:
            return _Static(self.program.look_up(get_value))
        except (NameError, AttributeError, LookupError, ValueError) as error:
            self.reject_node(node, f"{ast.unparse(node)} is not defined ({error})", "Correct the name, or define it.")

    def bind_value(self, value: Any, node: ast.expr) -> ast.expr:
        """Return an expression for the compiled form of the global `value`, which `node` refers to."""
        if isinstance(value, ParameterItem):
            return ast.Name(value.parameter_name)
        if helper := unwrap_user_function(value):
            return ast.Name(translate_function(self.program, helper))
        if library.is_global_generator(value):
            self.reject_node(node, f"{ast.unparse(node)} does not use rng", library.advise_on_value(value))
        if (replacement := library.find_replacement(value)) is not None:
            return self.build_constant(replacement)
        value = convert_constant(value)
        self.references.append(Reference(node.lineno, ast.unparse(node), value))
        return self.build_constant(value.copy() if isinstance(value, np.ndarray) else value)

    def visit(self, node: ast.AST) -> Any:
        is_read = isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Load)
        if is_read and isinstance(node, ast.expr) and (static := self.resolve_static(node)):
            return ast.copy_location(self.bind_value(static.value, node), node)
        result = super().visit(node)
        return ast.copy_location(result, node) if isinstance(result, ast.AST) else result

    def visit_Call(self, node: ast.Call) -> Any:
        self._inline_frozen_distribution(node)
        static = self.resolve_static(node.func)
        callee = static.value if static else None
        method_name = node.func.attr if isinstance(node.func, ast.Attribute) and not static else None
        if callee is Estimate:
            return rewrite_estimate_call(node, self)
        if callee is isinstance:
            node.args[0] = self.visit(node.args[0])
            return node
        if any(callee is candidate for candidate in _WARNING_FILTERS):
            return ast.Constant(None)
        if callee is warnings.warn:
            return self.build_call(array_functions.defer_to_interpreter)
        self._adapt_arguments(node, callee, method_name)
        axis_to_keep = self._pop_keepdims(node)
        if callee is np.unique and self._pop_flag(node, "return_counts"):
            return self.build_call(array_functions.count_unique, *map(self.visit, node.args))
        self.generic_visit(node)
        if method_name in library.ARRAY_METHODS and isinstance(node.func, ast.Attribute):
            node.args.insert(0, node.func.value)
            node.func = self.build_constant(library.ARRAY_METHODS[method_name])
        return self.build_call(np.expand_dims, node, self.visit(axis_to_keep)) if axis_to_keep else node

    def _inline_frozen_distribution(self, node: ast.Call) -> None:
        """Rewrite `stats.t(df).ppf(q)` as `stats.t.ppf(q, df)`."""
        match node.func:
            case ast.Attribute(ast.Call(func) as frozen) if static := self.resolve_static(func):
                if library.get_distribution_name(static.value):
                    node.func.value = func
                    node.args += frozen.args
                    node.keywords += frozen.keywords

    def _adapt_arguments(self, node: ast.Call, callee: Any, method_name: str | None) -> None:
        """Replace a list of arrays by a tuple, and a Python type that is used as a dtype by NumPy's."""
        is_stacking = any(callee is candidate for candidate in library.STACKING_FUNCTIONS)
        if is_stacking and node.args and isinstance(arrays := node.args[0], ast.List):
            node.args[0] = ast.copy_location(ast.Tuple(arrays.elts), arrays)

        def convert_dtype(argument: ast.expr) -> ast.expr:
            static = self.resolve_static(argument) if isinstance(argument, ast.Name) else None
            if static is None or not isinstance(static.value, type) or static.value not in _DTYPES:
                return argument
            self.static_names[f"_dtype_{static.value.__name__}"] = _DTYPES[static.value]
            return ast.copy_location(ast.Name(f"_dtype_{static.value.__name__}"), argument)

        if method_name == "astype" or library.get_module_name(callee).startswith("numpy"):
            node.args = [*map(convert_dtype, node.args)]
            for keyword in node.keywords:
                keyword.value = convert_dtype(keyword.value)

    def _pop_flag(self, node: ast.Call, name: str) -> bool:
        """Remove the argument `name=True`, and return whether there was one."""
        flags = [
            keyword
            for keyword in node.keywords
            if keyword.arg == name and getattr(keyword.value, "value", None) is True
        ]
        node.keywords = [keyword for keyword in node.keywords if keyword not in flags]
        return bool(flags)

    def _pop_keepdims(self, node: ast.Call) -> ast.expr | None:
        axis = next((keyword.value for keyword in node.keywords if keyword.arg == "axis"), None)
        return copy.deepcopy(axis) if axis and self._pop_flag(node, "keepdims") else None

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        if isinstance(node.op, ast.MatMult):
            return self.build_call(array_functions.multiply_matrices, node.left, node.right)
        match node:
            case ast.BinOp(op=ast.Pow(), right=ast.UnaryOp(ast.USub(), ast.Constant(int() as exponent))):
                node.right = ast.Constant(-float(exponent))
            case ast.BinOp(op=ast.Pow()) if not isinstance(node.right, ast.Constant):
                return self.build_call(array_functions.raise_to_power, node.left, node.right)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        self.generic_visit(node)
        is_read = isinstance(node.ctx, ast.Load)
        if is_read and isinstance(getattr(node.slice, "value", None), str):
            return self.build_call(fixed_dicts.get_named_item, node.value, node.slice)
        indices = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        if any(isinstance(child, ast.Call) for child in ast.walk(node.value)):  # it must not be evaluated twice
            needs_check = is_read and indices == [node.slice] and _may_be_array(node.slice)
            return self.build_call(array_functions.get_checked_item, node.value, node.slice) if needs_check else node
        axis = 0
        for position, index in enumerate(indices):
            if isinstance(index, ast.Constant) and index.value is Ellipsis:
                break
            if _may_be_array(index):
                container = copy.deepcopy(node.value)
                indices[position] = self.build_call(array_functions.check_index, container, index, ast.Constant(axis))
            axis += not (isinstance(index, ast.Constant) and index.value is None)
        if not isinstance(node.slice, ast.Tuple):
            node.slice = indices[0]
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return self.generic_visit(ast.ListComp(node.elt, node.generators))


class _FunctionRewriter(_ExpressionRewriter):
    """Also rewrites statements. If `writes_record` is set, a return statement writes its value to the record."""

    writes_record = False

    def rewrite_body(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        module = ast.Module(statements, [])
        self.generic_visit(module)
        return module.body

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        writes_record, self.writes_record = self.writes_record, False
        node.returns = None
        self.generic_visit(node)
        self.writes_record = writes_record
        return node

    def visit_arg(self, node: ast.arg) -> Any:
        return ast.arg(node.arg)

    def visit_Assign(self, node: ast.Assign) -> Any:
        self.generic_visit(node)
        match node.targets:
            case [ast.Tuple([*targets, ast.Starred(ast.Name("_"))]) as pattern]:  # beta, *_ = np.linalg.lstsq(...)
                pattern.elts = targets
                node.value = ast.Subscript(node.value, ast.Slice(upper=ast.Constant(len(targets))))
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.generic_visit(ast.Assign([node.target], node.value)) if node.value else ast.Pass()

    def visit_Import(self, node: ast.Import) -> Any:
        for alias in node.names:
            module = importlib.import_module(alias.name)
            top_level = alias.name.partition(".")[0]
            self.static_names[alias.asname or top_level] = module if alias.asname else __import__(top_level)
        return ast.Pass()

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        names = [alias.name for alias in node.names]
        module = __import__(node.module or "", self.function.__globals__, fromlist=names, level=node.level)
        self.static_names |= {alias.asname or alias.name: getattr(module, alias.name) for alias in node.names}
        return ast.Pass()

    def visit_Global(self, node: ast.Global) -> Any:
        self.reject_node(node, "it assigns to a global", "Return the value as an extra: Estimate(..., name=value).")

    def visit_Raise(self, node: ast.stmt) -> Any:
        # The message is left out: the interpreter builds it, when it runs one replicate that raised here.
        set_error = ast.Expr(self.build_call(records.set_error, ast.Constant(self.program.add_raise())))
        return [
            ast.copy_location(statement, node) for statement in (set_error, ast.Raise(self.build_constant(ValueError)))
        ]

    def visit_Assert(self, node: ast.Assert) -> Any:
        return ast.If(ast.UnaryOp(ast.Not(), self.visit(node.test)), self.visit_Raise(node), [])

    def visit_Try(self, node: ast.Try) -> Any:
        # Handlers run only in the interpreter, which repeats every replicate that raises.
        self.program.has_handlers = True
        if node.finalbody:
            self.reject_node(node.finalbody[0], "it has a finally clause", "Move these statements after the try.")
        return self.rewrite_body([*node.body, *node.orelse])

    def visit_With(self, node: ast.With) -> Any:
        for item in node.items:
            static = self.resolve_static(item.context_expr.func) if isinstance(item.context_expr, ast.Call) else None
            if not static or not any(static.value is candidate for candidate in _NO_OP_CONTEXTS) or item.optional_vars:
                self.reject_node(node, "it has a with statement", "Do this work once, outside the function.")
        return self.rewrite_body(node.body)

    def visit_Return(self, node: ast.Return) -> Any:
        if not self.writes_record:
            self.generic_visit(node)
            keys = tuple(getattr(key, "value", None) for key in getattr(node.value, "keys", ()))
            if isinstance(node.value, ast.Dict) and {*map(type, keys)} == {str}:
                node.value = self.build_call(fixed_dicts.define_fixed_dict(keys), *node.value.values)
            return node
        writes = self._build_writes(ast.Constant(records.UNNAMED_KEY), node.value or ast.Constant(None))
        return [ast.copy_location(statement, node) for statement in (*writes, ast.Return())]

    def _build_writes(self, key: ast.expr, value: ast.expr) -> list[ast.stmt]:
        """Return statements that write `value` without building a dict, or a value of more than one type."""
        statement: ast.stmt
        match value:
            case ast.IfExp(test, body, orelse):
                statement = ast.If(self.visit(test), self._build_writes(key, body), self._build_writes(key, orelse))
            case ast.Lambda(body=body):
                return self._build_writes(key, body)
            case ast.Dict(keys, values) if keys:
                return [
                    *self._build_writes(self._build_key(name), item) for name, item in zip(keys, values, strict=True)
                ]
            case ast.Dict():
                statement = ast.Pass()
            case ast.Call(ast.Name("dict"), [], keywords) if "dict" not in self.local_names:
                names: list[ast.expr | None] = [
                    ast.Constant(keyword.arg) if keyword.arg else None for keyword in keywords
                ]
                return self._build_writes(key, ast.Dict(names, [keyword.value for keyword in keywords]))
            case ast.DictComp(name, item, [ast.comprehension(target, iterable, [])]) if item:
                statement = ast.For(target, self.visit(iterable), self._build_writes(self._build_key(name), item), [])
            case _:
                statement = ast.Expr(self.build_call(records.write_item, key, self.visit(value)))
        return [ast.copy_location(statement, value)]

    def _build_key(self, key: ast.expr | None) -> ast.expr:
        if key is None:  # **mapping
            return ast.Constant(records.UNNAMED_KEY)
        if (static := self.resolve_static(key)) is None:
            return self.build_call(str, self.visit(key))
        if not isinstance(static.value, str):
            self.reject_node(key, f"the key {static.value!r} is not a string", "Name each returned value.")
        return ast.Constant(self.program.add_key(static.value))


def _start_rewrite(program: Program, function: FunctionType) -> tuple[_FunctionRewriter, FunctionNode]:
    node = program.sources.find_node(function)
    code = function.__code__
    if node is None:
        reason = f"the source of {code.co_name} is not available"
        raise UncompilableError(
            code.co_filename, code.co_firstlineno, reason, "Define it in a file or a notebook cell."
        )
    return _FunctionRewriter(program, function, _find_local_names(node)), copy.deepcopy(node)


def _finish_rewrite(rewriter: _FunctionRewriter, node: FunctionNode, name: str, parameters: ast.arguments) -> None:
    body: list[Any] = (
        node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node)]
    )
    definition = ast.copy_location(ast.FunctionDef(name, parameters, rewriter.rewrite_body(body)), node)
    rewriter.program.translations.append(Translation(rewriter.function, definition, rewriter.references))


def translate_function(program: Program, function: FunctionType) -> str:
    """Add the helper `function` to `program` unless it is there already, and return its name in the program."""
    if function in program.names:
        return program.names[function]
    name = program.names[function] = f"_{function.__name__.strip('<>')}_{len(program.names)}"
    rewriter, node = _start_rewrite(program, function)
    if node.args.kwarg:
        rewriter.reject_node(node, f"{function.__name__} takes **{node.args.kwarg.arg}", "Name each parameter.")
    parameters = ast.arguments(vararg=ast.arg(node.args.vararg.arg) if node.args.vararg else None)
    for parameter in inspect.signature(function, follow_wrapped=False).parameters.values():
        if parameter.kind is not parameter.VAR_POSITIONAL:
            parameters.args.append(ast.arg(parameter.name))
        if parameter.default is not parameter.empty:
            parameters.defaults.append(
                rewriter.bind_value(parameter.default, ast.Name(parameter.name, lineno=node.lineno))
            )
        elif parameters.defaults and parameter.kind is parameter.KEYWORD_ONLY:
            parameters.defaults.append(ast.Constant(None))
    _finish_rewrite(rewriter, node, name, parameters)
    return name


def translate_entry(
    program: Program, function: FunctionType, parameter_names: list[str], static_values: Mapping[str, Any]
) -> None:
    """Add the design or method `function` to `program` as `ENTRY_NAME`, which writes its result to the record.

    It takes `parameter_names` in order. Its other parameters have the `static_values`; an item of one that is a
    `ParameterItem` is read from the parameter that it names.
    """
    rewriter, node = _start_rewrite(program, function)
    rewriter.writes_record = True
    rewriter.static_names |= static_values
    _finish_rewrite(rewriter, node, ENTRY_NAME, ast.arguments(args=[*map(ast.arg, parameter_names)]))
