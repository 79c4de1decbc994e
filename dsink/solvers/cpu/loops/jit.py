"""How the loops are compiled, and kept on disk.

An `inlined` function becomes part of its caller. Any other is compiled apart, at its first call, and has its own file
in the cache. So a job waits only for the code that it runs, and no code is compiled twice for the same types.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

from numba import types
from numba.core import compiler
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global, signature

from dsink.solvers.cpu.loops.late_binding import Dynamic, call_apart, class_of, dispatcher_of, signature_apart
from dsink.solvers.cpu.loops.pipeline import OPTIONS, Pipeline
from dsink.solvers.cpu.loops.references import Reference

Function = TypeVar("Function", bound=Callable[..., Any])
Interface = TypeVar("Interface", bound=type)


def entry_point(function: Any) -> Any:
    """Compile a function that Python calls."""
    return dispatcher_of(function, is_called_from_python=True)


def compiled(function: Function) -> Function:
    """Let compiled code call a function that is compiled apart. Its annotation gives the type of its result."""
    _define(function, partial(signature_apart, function), partial(call_apart, function))
    return function


def inlined(function: Function) -> Function:
    """Let compiled code call a function that becomes part of it. Python can still call it too."""
    _define(function, partial(_inlined_signature, function), partial(_call_inlined, function))
    return function


def dynamic_methods(protocol: Interface) -> Interface:
    """Let compiled code call the methods of a protocol on a `Dynamic`. A tuple that lacks one gets the protocol's."""
    _define_methods(protocol, Dynamic, signature_apart, call_apart)
    return protocol


def inline_methods(owner: type) -> None:
    """Let compiled code call the methods of a named tuple."""
    _define_methods(owner, owner, _inlined_signature, _call_inlined)


def _define(function: Any, find_signature: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """Tell Numba how to type a call of this function, and how to write its code."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            assert not keywords, f"compiled code must pass the arguments of {function.__name__} by position"
            # A constant has a type of its own, for which the function would be compiled again.
            return find_signature(*map(types.unliteral, arguments))

    infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(emit)


def _define_methods(source: type, owner: type, find_signature: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """The same, for the public methods of `source`, when they are called on a named tuple of the class `owner`."""
    methods = {name: item for name, item in vars(source).items() if inspect.isfunction(item) and name[0] != "_"}

    def template_of(method: Any) -> type:
        class Template(AbstractTemplate):
            key = method

            def generic(self, arguments: Any, keywords: Any) -> Any:
                found = find_signature(method, self.this, *map(types.unliteral, arguments))
                return signature(found.return_type, *found.args[1:], recvr=found.args[0])

        lower_builtin(method, types.VarArg(types.Any))(partial(emit, method))
        return Template

    templates = {name: template_of(method) for name, method in methods.items()}

    def resolve(self: Any, kind: Any, name: str) -> Any:
        return types.BoundFunction(templates[name], kind) if name in templates and class_of(kind) is owner else None

    for key in Reference, types.BaseNamedTuple:
        infer_getattr(type("Methods", (AttributeTemplate,), {"key": key, "generic_resolve": resolve}))


@cache
def _compile_inlined(function: Any, arguments: Any) -> Any:
    options = OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    flags = cpu_target.options.parse_as_flags(compiler.Flags(), options)
    flags.no_compile = True
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, pipeline_class=Pipeline)


def _inlined_signature(function: Any, *arguments: Any) -> Any:
    return _compile_inlined(function, arguments).signature


def _call_inlined(function: Any, context: Any, builder: Any, called: Any, values: Any) -> Any:
    result = _compile_inlined(function, called.args)
    context.add_linking_libs([result.library])
    return context.call_internal(builder, result.fndesc, called, values)
