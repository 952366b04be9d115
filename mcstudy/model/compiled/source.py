"""Find the syntax trees of users' functions, also for worker processes that have no copy of a notebook's cells."""

import ast
import contextlib
import functools
import inspect
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from mcstudy.model.declaration import Declaration

type FunctionNode = ast.FunctionDef | ast.Lambda
type _CodeKey = tuple[str, str, tuple[tuple[int | None, ...], ...]]

_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))


def unwrap_user_function(value: Any) -> FunctionType | None:
    """Return the Python function behind `value`, or None if it has none or belongs to a library."""
    if isinstance(value, Declaration):
        value = value.function
    if isinstance(value, functools._lru_cache_wrapper):
        value = value.__wrapped__
    if type(value).__module__.startswith("numba."):  # recompiled, so that its indices are checked too
        value = getattr(value, "py_func", None)
    if not isinstance(value, FunctionType):
        return None
    path = Path(value.__code__.co_filename)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return None if is_installed or any(map(path.is_relative_to, _LIBRARY_DIRECTORIES)) else value


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _matches_code(node: FunctionNode, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = (node.decorator_list[0] if node.decorator_list else node).lineno
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    body = node.body  # several lambdas can share a line
    return code.co_name == "<lambda>" and (
        (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset) in code.co_positions()
        or (isinstance(body, ast.IfExp | ast.BoolOp) and node.lineno == code.co_firstlineno)
    )


class SourceStore:
    """The syntax tree of each function that has been looked up. It is pickled together with the function."""

    def __init__(self) -> None:
        self._nodes: dict[_CodeKey, FunctionNode] = {}

    def find_node(self, function: FunctionType) -> FunctionNode | None:
        """Return the definition of `function`, or None if Python has not kept its source."""
        code = function.__code__
        key = (code.co_filename, code.co_qualname, tuple(code.co_positions()))
        if key not in self._nodes:
            try:
                tree = ast.parse("".join(inspect.findsource(code)[0]))
            except OSError, SyntaxError:
                return None
            nodes = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
            if (node := next((node for node in nodes if _matches_code(node, code)), None)) is None:
                return None
            self._nodes[key] = node
        return self._nodes[key]

    def add_reachable(self, root: Any) -> None:
        """Look up `root` and every user's function that it refers to, directly or transitively."""
        visited = set()
        pending = [root]
        while pending:
            function = unwrap_user_function(pending.pop())
            if function is None or function in visited:
                continue
            visited.add(function)
            self.find_node(function)
            pending += [function.__globals__.get(name) for name in _iterate_names(function.__code__)]
            pending += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    pending.append(cell.cell_contents)
