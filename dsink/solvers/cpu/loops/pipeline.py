"""Numba's compiler, less the work that the loops do not need.

Left to itself, Numba optimises every function and makes machine code of it, and then does both again in each caller,
up to the outermost. Here a function that is inlined gets neither, and any other gets each once.
"""

import gc
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target

from dsink.solvers.cpu.loops.references import by_reference

# Code that allocates nothing needs no reference counts, and NumPy's error model needs no test before a division.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# The passes that are left out serve closures, generators, `with`, `raise`, array expressions and parallel loops.
PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class Library(JITCodeLibrary):
    """The LLVM code of one function, with that of the functions which it inlines."""

    def __init__(self, codegen: Any, name: str, is_inlined: bool) -> None:
        super().__init__(codegen, name)
        self.enable_object_caching()
        self.is_inlined = is_inlined
        self.calls: list[bytes] = []  # Those that it makes to functions which are compiled apart, pickled.

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.name.startswith("_ZN7cpython"):  # It only unpacks the arguments from Python.
                function.attributes.add("noinline")
                function.attributes.add("optnone")
            for argument in function.args if function.blocks else ():
                if isinstance(target := getattr(argument.type, "pointee", None), ir.LiteralStructType):
                    # A reference's fields may then be read ahead of a loop that might not run.
                    argument.attributes.dereferenceable = target.get_abi_size(self.codegen.target_data)
        super().add_ir_module(module)

    def add_linking_library(self, library: Any) -> None:
        super().add_linking_library(library)
        self.calls += getattr(library, "calls", ())

    def _optimize_functions(self, module: Any) -> None:
        """The passes over the whole module include these."""

    def _optimize_final_module(self) -> None:
        if not self.is_inlined:
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            options.loop_vectorization = True
            options.slp_vectorization = False
            options.loop_unrolling = False
            options.loop_interleaving = False
            builder = llvm.create_pass_builder(self.codegen._tm, options)
            builder.getModulePassManager().run(self._final_module, builder)

    def _finalize_final_module(self) -> None:
        if self.is_inlined:
            self._finalized = True
        else:
            super()._finalize_final_module()


class _Typing:
    """Numba's typing context, with a memory. Numba tries dozens of definitions each time that it types an operator.

    It also takes an array's index to be unsigned, since Numba would test a signed one at each use for being negative.
    """

    def __init__(self) -> None:
        self._signatures: dict[Any, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_target.typing_context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        if function is operator.getitem and isinstance(arguments[0], types.Array):
            arguments = arguments[0], _unsigned(arguments[1])
        key = function, tuple(arguments), tuple(dict(keywords).items())
        if key not in self._signatures:
            self._signatures[key] = cpu_target.typing_context.resolve_function_type(function, arguments, keywords)
        return self._signatures[key]

    def resolve_setitem(self, array: Any, index: Any, value: Any) -> Any:
        return self.resolve_function_type(operator.setitem, (array, _unsigned(index), value), {})


def _unsigned(index: Any) -> Any:
    """The type of an index, with its integers unsigned. A negative constant still counts from the end."""
    if isinstance(index, types.BaseTuple):
        return types.BaseTuple.from_types([_unsigned(part) for part in index])
    return types.uintp if isinstance(index, types.Integer) and getattr(index, "literal_value", 0) >= 0 else index


_TYPING = _Typing()


@contextmanager
def _garbage_kept() -> Iterator[None]:
    """The compiler makes so many objects that Python's collector would go through all of the process's many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Pipeline(CompilerBase):
    """It compiles a function into a `Library`."""

    def define_pipelines(self) -> list[Any]:
        manager = PassManager("dsink")
        for step in PASSES:
            manager.add_pass(step)
        manager.finalize()
        return [manager]

    def compile_extra(self, function: Any) -> Any:
        state = self.state
        given = state.args
        is_inlined = state.flags.forceinline
        state.library = Library(state.targetctx.codegen(), function.__qualname__, is_inlined)
        state.args = given if is_inlined else tuple(map(by_reference, given))
        state.typingctx = _TYPING
        with _garbage_kept():
            result = super().compile_extra(function)
        # A dispatcher looks for the types that it was called with.
        return result._replace(signature=result.signature.replace(args=given), metadata={"calls": state.library.calls})
