"""Arrays that NumPy computes, but that are as strict as a GPU's about where their data is."""

import enum
import operator

import numpy as np

from tests.emulation.cublas import pointer_to
from tests.emulation.signatures import check_call, check_name, checked


class MixedError(TypeError):
    """Host and device data met, or those of two cards."""


class DeviceArray:
    __array_ufunc__ = None  # so NumPy's operators defer to the reflected ones here, and its ufuncs refuse

    def __init__(self, machine, data, allocation):
        self._machine, self._data, self._allocation = machine, data, allocation

    data = property(pointer_to)
    shape, strides, ndim, size, itemsize, dtype = (
        property(operator.attrgetter(f"_data.{name}"))
        for name in ("shape", "strides", "ndim", "size", "itemsize", "dtype")
    )

    @checked("ndarray.get")
    def get(self, out, blocking):
        assert not blocking and (out.shape, out.dtype) == (self.shape, self.dtype)
        self._machine.stream.copy_later(out, self._machine.data_of(self))

    @checked("ndarray.set")
    def set(self, arr, stream):
        assert stream is not self._machine.stream, "it would wait for the kernel that it is to stop"
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        self._machine.data_of(self)[...] = arr

    def __array__(self, *_, **__):
        raise MixedError("a device array reached NumPy; download it first")

    def __array_function__(self, *_):
        self.__array__()

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        check_name(f"ndarray.{name}")
        found = getattr(self._data, name)
        if not callable(found):
            return to_device(self._machine, found, [self]) if isinstance(found, np.ndarray) else found

        def method(*args, **kwargs):
            check_call(f"ndarray.{name}", 1 + len(args), tuple(kwargs))
            if name in ("item", "tolist"):
                return getattr(self._machine.read(self), name)(*args)
            return compute(self._machine, getattr(np.ndarray, name), self, *args, **kwargs)

        return method

    def __len__(self):
        return len(self._data)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def __bool__(self):
        return bool(self._machine.read(self))

    def __int__(self):
        return int(self._machine.read(self))

    def __float__(self):
        return float(self._machine.read(self))

    def __repr__(self):
        return f"DeviceArray({self._data!r})"


def _define(name, function):
    setattr(DeviceArray, f"__{name}__", lambda self, *others: compute(self._machine, function, self, *others))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"):
    _function = getattr(operator, f"__{_name}__")
    _define(_name, _function)
    _define(f"i{_name}", getattr(operator, f"__i{_name}__"))
    _define(f"r{_name}", lambda right, left, function=_function: function(left, right))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "getitem", "setitem"):
    _define(_name, getattr(operator, _name))


def compute(machine, function, *args, **kwargs):
    """Call a NumPy function as CuPy's would be: on device arrays and scalars only, giving device arrays."""
    operands = []
    args, values = _unwrapped(machine, (args, tuple(kwargs.values())), operands)
    with np.errstate(all="ignore"):
        result = function(*args, **dict(zip(kwargs, values, strict=True)))
    result = to_device(machine, result, operands)
    is_view = isinstance(result, DeviceArray) and any(result._allocation is part._allocation for part in operands)
    machine.operations += not is_view or function.__name__.startswith("i") or "out" in kwargs
    return result


def _unwrapped(machine, given, operands):
    if isinstance(given, DeviceArray):
        operands.append(given)
        return machine.data_of(given)
    if isinstance(given, np.ndarray):
        raise MixedError("a host array was used on the device; upload it first")
    if isinstance(given, enum.Enum):
        raise TypeError("CuPy takes plain numbers, and not members of an enumeration")
    if type(given) in (tuple, list):
        return type(given)([_unwrapped(machine, part, operands) for part in given])
    return given


def to_device(machine, result, operands=()):
    if isinstance(result, tuple | list):
        return tuple(to_device(machine, part, operands) for part in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    data = np.asarray(result)  # a reduction gives CuPy an array with no axes, never a scalar
    for operand in operands:
        if np.may_share_memory(data, operand._data):
            return DeviceArray(machine, data, operand._allocation)
    return DeviceArray(machine, data, machine.allocate(data.nbytes))
