"""Compile users' per-replicate designs and methods with Numba. The entry point is `function.CompiledFunction`.

Compiled code handles only the normal path. A replicate that raises is run again by the interpreter, which therefore
defines every exception, message and traceback.
"""
