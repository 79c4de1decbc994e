"""Matrix products on a card."""

import numpy as np
import pytest

from dsink.devices.cublas import SUM_TERMS
from dsink.solvers.stopping import Precision
from tests.device_fixtures import one_card  # noqa: F401
from tests.emulation.machine import Machine


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("sizes", [(3, 5, 4), (1, 5, 4), (3, 1, 4), (3, 5, 1), (1, 1, 1), (2, 2 * SUM_TERMS + 1, 3)])
def test_every_layout_gives_the_product(one_card, sizes, dtype):  # noqa: F811
    rng = np.random.default_rng(0)
    left = rng.random(sizes[:2], dtype)
    stack = rng.random((3, *sizes[1:]), dtype)
    upload = one_card.upload

    def check(found, expected):
        np.testing.assert_allclose(one_card.download(found), expected, rtol=100 * np.finfo(dtype).eps)

    for first in upload(left), upload(left.T).T:
        for second in upload(stack[0]), upload(stack[0].T).T:
            check(one_card.multiply(first, second), left @ stack[0])
        check(one_card.multiply(first, upload(stack), add_to=upload(left @ stack)), 2 * left @ stack)


def test_a_long_sum_stays_within_the_stopping_rule_even_if_cublas_adds_its_terms_in_order():
    machine = Machine()
    machine.cublas.product = lambda left, right: np.cumsum(left[..., None] * right[:, None], axis=2)[:, :, -1]
    device = machine.device()
    pixels = np.argwhere(np.ones((64, 64)))
    kernel = np.exp(-np.linalg.norm(pixels[:, None] - pixels[::41], axis=2) / 3.6).astype(np.float32)
    u = np.random.default_rng(0).random((1, 4096), np.float32)
    true = u.astype(float) @ kernel

    def error(found):
        return np.abs(found / true - 1).mean()

    allowed = Precision.of(np.float32).rounding / 2  # An iteration has two products.
    assert error(machine.cublas.product(u[None], kernel[None])) > 4 * allowed
    assert error(device.download(device.multiply(device.upload(u), device.upload(kernel)))) < allowed
