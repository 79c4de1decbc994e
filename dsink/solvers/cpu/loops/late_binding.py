"""Calls to functions that are compiled apart from their callers.

Each such call goes through an address that is kept beside it. The first time, the address is missing, and the compiled
code asks Python for it, which loads the function from the cache or compiles it.
"""

import base64
import hashlib
import pickle
import typing
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import njit, typeof, types
from numba._dispatcher import compute_fingerprint
from numba.core import cgutils, serialize
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.templates import signature
from numba.extending import intrinsic

from dsink.devices.code_cache import cached
from dsink.solvers.cpu.loops.pipeline import OPTIONS, Pipeline
from dsink.solvers.cpu.loops.references import Reference, by_reference

# Compiled code holds functions, named tuples and constants from these two packages, and from no other.
_PACKAGE = Path(__file__).parents[3]
_SOURCES = sorted(path for name in ("solvers", "search") for path in (_PACKAGE / name).rglob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]

MAX_KINDS = 64  # The most types of named tuple that one process can put behind a `Dynamic`. The solvers have seven.
_FINDER = "dsink_find_address"  # The symbol by which compiled code knows `_find_address`.
_RESULT_TYPES = {None: types.none, int: types.int64, float: types.float64, bool: types.boolean}

_dispatchers: dict[Any, Any] = {}
_layouts: dict[Any, tuple[int, int]] = {}
_kinds: list[tuple[Any, Any]] = []  # For each type of named tuple that was put behind a `Dynamic`, the two types.


class Dynamic(NamedTuple):
    """A named tuple whose methods are looked up as the code runs, so that one compiled caller serves many types."""

    fields: np.ndarray  # The tuple as compiled code lays it out. Its arrays must be kept alive by other means.
    kind: int  # Its place in `_kinds`.

    @classmethod
    def of(cls, value: Any, dtype: Any) -> "Dynamic":
        """Callers are compiled for each `dtype`, which is the precision that the tuple's methods work in."""
        key = compute_fingerprint(value), dtype  # `typeof` would take as long as a small pair does.
        if key not in _layouts:
            _layouts[key] = _layout(typeof(value), np.dtype(dtype))
        size, kind = _layouts[key]
        fields = np.empty(size, np.int64)
        _copy_fields(value, fields)
        return cls(fields.view(dtype), kind)


def dispatcher_of(function: Any, is_called_from_python: bool = False) -> Any:
    """What holds a function's code for each signature, in memory and on disk."""
    if function not in _dispatchers:
        dispatcher = njit(pipeline_class=Pipeline, no_cpython_wrapper=not is_called_from_python, **OPTIONS)(function)
        _dispatchers[function] = cached(dispatcher, _SOURCE_HASH)
    return _dispatchers[function]


def signature_apart(function: Any, *arguments: Any) -> Any:
    """A call's types. They are found without compiling the function."""
    return signature(_result_type(function), *map(by_reference, arguments))


def call_apart(function: Any, context: Any, builder: Any, called: Any, values: Any) -> Any:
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
    callee = builder.bitcast(
        builder.load(place), convention.get_function_type(called.return_type, called.args).as_pointer()
    )
    status, result = convention.call_function(builder, callee, called.return_type, called.args, values)
    with cgutils.if_unlikely(builder, status.is_error):
        convention.return_status_propagate(builder, status)
    return result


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


def _result_type(function: Any) -> Any:
    annotation = function.__annotations__["return"]
    if typing.get_origin(annotation) is tuple:
        return types.Tuple([_RESULT_TYPES[part] for part in typing.get_args(annotation)])
    return _RESULT_TYPES[annotation]


def class_of(kind: Any) -> Any:
    """The class of the named tuple that this type stands for or refers to, if any."""
    return getattr(getattr(kind, "target", kind), "instance_class", None)


def _is_dynamic_call(function: Any, arguments: Any) -> bool:
    """Whether the function is a protocol's method, which stands for the method of that name behind a `Dynamic`."""
    return function.__code__.co_varnames[:1] == ("self",) and class_of(arguments[0]) is Dynamic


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
        function = getattr(receiver.instance_class, function.__name__, function)
        arguments = Reference(receiver), *arguments[1:]
    dispatcher = dispatcher_of(function)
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


@partial(dispatcher_of, is_called_from_python=True)
def _copy_fields(value: Any, fields: np.ndarray) -> None:
    _copy(value, fields)


@intrinsic
def _copy(typer: Any, value: Any, fields: Any) -> Any:
    def emit(context: Any, builder: Any, called: Any, values: Any) -> None:
        room = context.make_array(fields)(context, builder, values[1]).data
        size = context.get_abi_sizeof(values[0].type.pointee)
        cgutils.raw_memcpy(builder, room, values[0], cgutils.intp_t(size), 1)

    return types.void(value, fields), emit
