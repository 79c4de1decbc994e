"""Passing a named tuple to compiled code by its address.

Numba passes a tuple as all the numbers in it, which are several hundred for a workspace. The time to compile a
function grows with those, whether it uses them or not. Compiled code may read a reference's fields by name, and pass
it on. It may not unpack it.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_cast, lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, models, register_model, unbox


class Reference(types.Type):
    """The address of a named tuple, which does not change while the function that was given it runs."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"&{target}")

    @property
    def key(self) -> Any:
        return self.target

    @property
    def mangling_args(self) -> tuple[str, tuple[int]]:
        return self.target.instance_class.__name__, (self._code,)


def by_reference(kind: Any) -> Any:
    """The type in which a value of this type is passed."""
    return Reference(kind) if isinstance(kind, types.BaseNamedTuple) else kind


@register_model(Reference)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Reference) -> None:
        super().__init__(manager, kind, manager.lookup(kind.target).get_value_type().as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = Reference

    def generic_resolve(self, kind: Reference, name: str) -> Any:
        fields = kind.target.fields
        return by_reference(kind.target[fields.index(name)]) if name in fields else None


@lower_getattr_generic(Reference)
def _read_field(context: Any, builder: Any, kind: Reference, address: Any, name: str) -> Any:
    number = kind.target.fields.index(name)
    place = cgutils.gep_inbounds(builder, address, 0, number)
    if isinstance(kind.target[number], types.BaseNamedTuple):
        return place
    return _read_constant(builder, place)


def _read_constant(builder: Any, place: Any) -> Any:
    value = builder.load(place)
    # LLVM would otherwise read it again after every store to an array.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


@lower_cast(types.BaseNamedTuple, Reference)
def _take_address(context: Any, builder: Any, given: Any, wanted: Reference, value: Any) -> Any:
    return cgutils.alloca_once_value(builder, value)


@unbox(Reference)
def _unbox(kind: Reference, obj: Any, unboxer: Any) -> Any:
    native = unboxer.unbox(kind.target, obj)
    return NativeValue(cgutils.alloca_once_value(unboxer.builder, native.value), native.is_error, native.cleanup)
