"""How the loops are compiled, and kept on disk.

An `inlined` function becomes part of its caller. Any other is compiled apart, at its first call, and has its own file
in the cache. So a job waits only for the code that it runs, and no code is compiled twice for the same types.
"""

import base64
import hashlib
import inspect
import pickle
import typing
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import njit, typeof, types
from numba.core import cgutils, compiler, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_builtin
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global, signature
from numba.extending import intrinsic

from dsink.devices.code_cache import cached
from dsink.solvers.cpu.loops.pipeline import Pipeline
from dsink.solvers.cpu.loops.references import Reference, by_reference

# Code that allocates nothing needs no reference counts, and NumPy's error model needs no test before a division.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# Compiled code holds functions, named tuples and constants from these two packages, and from no other.
_PACKAGE = Path(__file__).parents[3]
_SOURCES = sorted(path for name in ("solvers", "search") for path in (_PACKAGE / name).rglob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

MAX_KINDS = 64  # The most types of named tuple that one process can put behind a `Dynamic`. The solvers have nine.
_FINDER = "dsink_find_address"  # The symbol by which compiled code knows `_find_address`.
_RESULT_TYPES = {None: types.none, int: types.int64, float: types.float64, bool: types.boolean}

Function = TypeVar("Function", bound=Callable[..., Any])
Interface = TypeVar("Interface", bound=type)

_dispatchers: dict[Any, Any] = {}
_kinds: list[tuple[Any, Any]] = []  # For each type of named tuple that was put behind a `Dynamic`, the two types.


def entry_point(function: Any) -> Any:
    """Compile a function that Python calls."""
    return _dispatcher(function, is_called_from_python=True)


def compiled(function: Function) -> Function:
    """Let compiled code call a function that is compiled apart. Its annotation gives the type of its result."""
    _define(function, partial(_signature_apart, function), partial(_call_apart, function))
    return function


def inlined(function: Function) -> Function:
    """Let compiled code call a function that becomes part of it. Python can still call it too."""
    _define(function, partial(_inlined_signature, function), partial(_call_inlined, function))
    return function


class Dynamic(NamedTuple):
    """A named tuple whose methods are looked up as the code runs, so that one compiled caller serves many types."""

    fields: np.ndarray  # The tuple as compiled code lays it out. Its arrays must be kept alive by other means.
    kind: int  # Its place in `_kinds`.

    @classmethod
    def of(cls, value: Any, dtype: Any) -> "Dynamic":
        """Callers are compiled for each `dtype`, which is the precision that the tuple's methods work in."""
        size, kind = _layout(typeof(value), np.dtype(dtype))
        fields = np.empty(size, np.int64)
        _copy_fields(value, fields)
        return cls(fields.view(dtype), kind)


def dynamic_methods(protocol: Interface) -> Interface:
    """Let compiled code call the methods of a protocol on a `Dynamic`."""
    _define_methods(protocol, Dynamic, _signature_apart, _call_apart)
    return protocol


def inline_methods(owner: type) -> None:
    """Let compiled code call the methods of a named tuple."""
    _define_methods(owner, owner, _inlined_signature, _call_inlined)


def compile_callees() -> None:
    """Compile all that the functions which have run in this process could have called, and did not."""
    seen: set[bytes] = set()
    while calls := {call for call in _known_calls() if call not in seen}:
        seen |= calls
        for function, arguments in map(pickle.loads, sorted(calls)):
            is_dynamic = _is_dynamic_call(function, arguments)
            for kind in [k for k, (_, seen_as) in enumerate(_kinds) if seen_as == arguments[0]] if is_dynamic else [0]:
                _address(function, arguments, kind)


def _known_calls() -> list[bytes]:
    results = [result for dispatcher in list(_dispatchers.values()) for result in dispatcher.overloads.values()]
    return [call for result in results for call in result.metadata["calls"]]


def _dispatcher(function: Any, is_called_from_python: bool = False) -> Any:
    if function not in _dispatchers:
        dispatcher = njit(pipeline_class=Pipeline, no_cpython_wrapper=not is_called_from_python, **_OPTIONS)(function)
        _dispatchers[function] = cached(dispatcher, _SOURCE_HASH)
    return _dispatchers[function]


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
        return types.BoundFunction(templates[name], kind) if name in templates and _class_of(kind) is owner else None

    for key in Reference, types.BaseNamedTuple:
        infer_getattr(type("Methods", (AttributeTemplate,), {"key": key, "generic_resolve": resolve}))


def _class_of(kind: Any) -> Any:
    return getattr(getattr(kind, "target", kind), "instance_class", None)


def _is_dynamic_call(function: Any, arguments: Any) -> bool:
    """Whether the function is a protocol's method, which stands for the method of that name behind a `Dynamic`."""
    return function.__code__.co_varnames[:1] == ("self",) and _class_of(arguments[0]) is Dynamic


@cache
def _compile_inlined(function: Any, arguments: Any) -> Any:
    options = _OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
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


def _result_type(function: Any) -> Any:
    annotation = function.__annotations__["return"]
    if typing.get_origin(annotation) is tuple:
        return types.Tuple([_RESULT_TYPES[part] for part in typing.get_args(annotation)])
    return _RESULT_TYPES[annotation]


def _signature_apart(function: Any, *arguments: Any) -> Any:
    return signature(_result_type(function), *map(by_reference, arguments))


def _call_apart(function: Any, context: Any, builder: Any, called: Any, values: Any) -> Any:
    """Call a function through its address, which the first call from this place asks Python for."""
    call = serialize.dumps((function, called.args))
    getattr(context.active_code_library, "calls", []).append(call)
    is_dynamic = _is_dynamic_call(function, called.args)
    room = ir.ArrayType(cgutils.voidptr_t, MAX_KINDS if is_dynamic else 1)
    addresses = cgutils.add_global_variable(builder.module, room, builder.module.get_unique_name("addresses"))
    addresses.linkage = "internal"
    addresses.initializer = room(None)
    kind = cgutils.intp_t(0)
    if is_dynamic:
        fields, kind = cgutils.unpack_tuple(builder, builder.load(values[0]))
        fields = context.make_array(called.args[0].target[0])(context, builder, fields)
        values = [builder.bitcast(fields.data, values[0].type), *values[1:]]
    place = builder.gep(addresses, [cgutils.intp_t(0), kind])

    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(place))):
        builder.store(_ask_for_address(context, builder, call, kind), place)

    convention = context.call_conv
    callee = builder.bitcast(builder.load(place), convention.get_function_type(called.return_type, called.args).as_pointer())
    status, result = convention.call_function(builder, callee, called.return_type, called.args, values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


def _ask_for_address(context: Any, builder: Any, call: bytes, kind: Any) -> Any:
    """Take the GIL, and call `_find_address`. What it raises, Ctrl-C included, leaves the compiled code."""
    python = context.get_python_api(builder)
    text = cgutils.voidptr_t
    call_function = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(python.pyobj, [python.pyobj, text], var_arg=True), "PyObject_CallFunction"
    )
    finder = builder.module.globals.get(_FINDER) or ir.GlobalVariable(builder.module, python.pyobj.pointee, _FINDER)
    formats = context.insert_const_string(builder.module, "sn")
    pickled = cgutils.make_bytearray(base64.b64encode(call) + b"\0")
    pickled = cgutils.global_constant(builder, builder.module.get_unique_name("call"), pickled)
    gil = python.gil_ensure()
    result = builder.call(call_function, [finder, formats, builder.bitcast(pickled, text), kind])
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
        python.gil_release(gil)
        context.call_conv.return_exc(builder)
    address = python.long_as_voidptr(result)
    python.decref(result)
    python.gil_release(gil)
    return address


def _find_address(call: str, kind: int) -> int:
    return _address(*pickle.loads(base64.b64decode(call)), kind)


llvm.add_symbol(_FINDER, id(_find_address))


@global_compiler_lock
def _address(function: Any, arguments: Any, kind: int) -> int:
    """Where a function's code for these types is, once it has been loaded or compiled."""
    result_type = _result_type(function)
    if _is_dynamic_call(function, arguments):
        receiver = _kinds[kind][0]
        function = getattr(receiver.instance_class, function.__name__)
        arguments = Reference(receiver), *arguments[1:]
    dispatcher = _dispatcher(function)
    dispatcher.compile(result_type(*arguments))
    result = dispatcher.overloads[arguments]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name))


@cache
@global_compiler_lock
def _layout(kind: Any, dtype: Any) -> tuple[int, int]:
    """The number of 64-bit words that a named tuple of this type takes, and its place in `_kinds`."""
    context = cpu_target.target_context
    assert len(_kinds) < MAX_KINDS
    _kinds.append((kind, Reference(typeof(Dynamic(np.empty(0, dtype), 0)))))
    return -(-context.get_abi_sizeof(context.get_value_type(kind)) // 8), len(_kinds) - 1


@entry_point
def _copy_fields(value: Any, fields: np.ndarray) -> None:
    _copy(value, fields)


@intrinsic
def _copy(typer: Any, value: Any, fields: Any) -> Any:
    def emit(context: Any, builder: Any, called: Any, values: Any) -> None:
        room = context.make_array(fields)(context, builder, values[1]).data
        size = context.get_abi_sizeof(values[0].type.pointee)
        cgutils.raw_memcpy(builder, room, values[0], cgutils.intp_t(size), 1)

    return types.void(value, fields), emit
