"""The Numba pipeline for users' code: bounds are checked, and an exception frees the function's arrays."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import analysis, callconv, compiler, compiler_machinery, lowering, typed_passes, untyped_passes

from mcstudy.kernels.compilation.jit import Function

_SUCCESS_CODES = (callconv.RETCODE_OK.constant, callconv.RETCODE_NONE.constant)


class _ReleasingLower(lowering.Lower):
    """Releases every live variable before an exception propagates. Numba alone leaks them in each failed replicate."""

    @property
    def _disable_sroa_like_opt(self) -> bool:
        return True  # every variable then has a stack slot, which is zero while the variable is not live

    def lower_function_body(self) -> Any:
        entry_block = super().lower_function_body()
        if self.generator_info:
            return entry_block
        for block in list(self.function.blocks):
            terminator = block.terminator
            if (
                isinstance(terminator, ir.Ret)
                and getattr(terminator.return_value, "constant", "") not in _SUCCESS_CODES
            ):
                self.builder.position_before(terminator)
                for name, slot in self.varmap.items():
                    if self.context.data_model_manager[self.typeof(name)].contains_nrt_meminfo():
                        self.decref(self.typeof(name), self.builder.load(slot))
        return entry_block


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _ReleasingLowering(typed_passes.NativeLowering):
    _name = "mcstudy_releasing_lowering"

    @property
    def lowering_class(self) -> type:
        return _ReleasingLower


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _NoneBranchPrune(untyped_passes.DeadBranchPrune):
    """Also removes the branch `argument is None` if the argument cannot be None, which Numba does only for literals."""

    _name = "mcstudy_none_branch_prune"

    def run_pass(self, state: Any) -> bool:
        may_be_none = types.NoneType | types.Omitted | types.Optional
        stand_ins = [
            argument_type if isinstance(argument_type, may_be_none) else types.literal(0)
            for argument_type in state.args
        ]
        analysis.dead_branch_prune(state.func_ir, stand_ins)
        return True


_REPLACED_PASSES = {typed_passes.NativeLowering: _ReleasingLowering, untyped_passes.DeadBranchPrune: _NoneBranchPrune}


class _Compiler(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_REPLACED_PASSES.get(compiler_pass, compiler_pass), description)
            for compiler_pass, description in manager.passes
        ]
        manager.finalize()
        return [manager]

    def compile_extra(self, function: Function) -> Any:
        try:
            return super().compile_extra(function)
        except Exception as error:
            # Numba reduces a callee's error to text in its caller's, so report it while it still has its location.
            if on_error := getattr(function, "on_compile_error", None):
                on_error(error)
            raise


def compile_checked(function: Function) -> Any:
    """Compile `function` for calls from compiled code. A bad index and a scalar division by zero raise."""
    return numba.njit(
        function, pipeline_class=_Compiler, boundscheck=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
    )


def compile_unchecked(function: Function) -> Any:
    """Compile `function`, which validates its own indices, for calls from compiled code."""
    return numba.njit(
        function, pipeline_class=_Compiler, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )


def specialize_name(suffix: str) -> Callable[[Function], Function]:
    """Return a decorator that appends `suffix` to a closure's name, so that cached machine code has unique symbols."""

    def rename_function(function: Function) -> Function:
        function.__qualname__ += f"_{suffix}"
        return function

    return rename_function


def define_function(source: str, name: str, namespace: dict[str, Any]) -> Function:
    """Execute `source` in a copy of `namespace`, and return the function `name` that it defines."""
    namespace = {**namespace, "__name__": __name__}
    exec(source, namespace)
    function: Function = namespace[name]
    return function
