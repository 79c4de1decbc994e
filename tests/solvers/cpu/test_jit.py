"""Functions are compiled apart, at their first call, and once for all the callers that give them the same types."""

import gc
from typing import NamedTuple, Protocol

import numpy as np
import pytest
from numba.core import config

from dsink.solvers.cpu.loops import late_binding
from dsink.solvers.cpu.loops.jit import compiled, dynamic_methods, entry_point, inlined
from dsink.solvers.cpu.loops.late_binding import Dynamic


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """The cache does not notice a change to this file."""
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))


def times_compiled(function):
    return len(late_binding.dispatcher_of(function).overloads)


class Inner(NamedTuple):
    flag: bool
    numbers: np.ndarray


class Outer(NamedTuple):
    factor: float
    inner: Inner


@inlined
def first_number(inner):
    return inner.numbers[0]


@compiled
def scaled(outer, count) -> tuple[float, bool]:
    return outer.factor * first_number(outer.inner) * count, outer.inner.flag


@compiled
def rarely_needed(outer) -> float:
    return -outer.factor


@entry_point
def run(outer):
    if not outer.inner.flag:
        return rarely_needed(outer)
    return scaled(outer, 1)[0] + scaled(outer, 2)[0]


def test_a_function_is_compiled_at_its_first_call_and_not_for_each_constant():
    assert run(Outer(2.0, Inner(True, np.array([5.0])))) == 30
    assert (times_compiled(scaled), times_compiled(rarely_needed)) == (1, 0)
    assert run(Outer(2.0, Inner(False, np.array([5.0])))) == -2
    assert times_compiled(rarely_needed) == 1
    assert gc.isenabled()


@entry_point
def add_last(numbers, index):
    numbers[index] += numbers[-1]


def test_only_a_constant_index_counts_from_the_end():
    """Any other is not tested for being negative, so here it reaches the entry before the slice."""
    numbers = np.array([1, 20, 300])
    add_last(numbers[1:], -1)
    assert numbers.tolist() == [301, 20, 300]


@dynamic_methods
class Shape(Protocol):
    def area(self, scale) -> float:
        return 0.0


class Segment(NamedTuple):
    length: float


class Square(NamedTuple):
    side: float

    def area(self, scale):
        return scale * self.side * self.side


class Rectangle(NamedTuple):
    sides: np.ndarray

    def area(self, scale):
        return scale * self.sides[0] * self.sides[1]


@entry_point
def doubled_area(shape):
    return shape.area(2)


def test_one_caller_serves_every_type_behind_a_dynamic():
    shapes = Square(3.0), Rectangle(np.array([2, 5])), Square(1.0), Rectangle(np.array([0.5, 3.0]))
    assert [doubled_area(Dynamic.of(shape, np.float64)) for shape in shapes] == [18, 20, 2, 3]
    assert doubled_area(Dynamic.of(Segment(1.0), np.float64)) == 0
    assert len(doubled_area.overloads) == 1


@compiled
def halved(number) -> float:
    return number / 2


@entry_point
def call_halved(number):
    return halved(number)


def test_ctrl_c_while_a_callee_is_compiled_leaves_the_loop_and_spoils_nothing(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(late_binding, "_address", interrupted)
        with pytest.raises(KeyboardInterrupt):
            call_halved(3)
    assert call_halved(3) == 1.5
