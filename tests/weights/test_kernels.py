"""Compiled kernels against numpy."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ggmlc.weights.bits import pack, spread
from ggmlc.weights.form import Element, Form, Part, Rows, half_bytes
from ggmlc.weights.kernel import Kernel
from ggmlc.weights.lanes import concatenate
from tests.helpers.tiny import seeded

INTEGERS = st.sampled_from([np.uint8, np.int8, np.uint16, np.int16, np.uint32, np.int32])
OPERATORS = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor]


def random_bytes(*shape):
    return seeded("bytes").randint(0, 256, shape, np.uint8)


@settings(max_examples=25)
@given(INTEGERS, INTEGERS, st.sampled_from(OPERATORS), st.integers(0, 7), st.permutations(range(6)))
def test_lanes_compute_as_numpy_does(narrow, wide, combine, shift, order):
    def expression(x, y, join, chosen):
        mixed = combine(x >> shift, y << shift).astype(wide)
        return join([chosen(mixed, np.array(order)), chosen(x, slice(1, 4)).astype(wide)])

    size = 6 * np.dtype(narrow).itemsize
    x, y = random_bytes(2, 9, size)
    kernel = Kernel(
        lambda *each: [expression(*(a.view(narrow) for a in each), concatenate, operator.getitem)], size, size
    )
    expected = expression(x.view(narrow), y.view(narrow), np.hstack, lambda array, index: array[:, index])
    assert np.array_equal(kernel(x, y)[0].view(wide), expected)


@pytest.mark.parametrize("bits", [1, 2, 4])
def test_packing_undoes_spreading_for_any_length(bits):
    kernel = Kernel(lambda x: [pack(spread(x, bits), bits), spread(x, bits)], 16)
    for length in (1, 15, 16, 37):
        packed, fields = kernel(data := random_bytes(3, 2 * length)[:, ::2])
        assert np.array_equal(packed, data)
        assert np.array_equal(fields.reshape(3, length, -1), data[..., None] >> np.arange(0, 8, bits) & 2**bits - 1)


def test_a_kernel_never_reads_past_a_short_input():
    with pytest.raises(ValueError, match="counts of steps"):
        Kernel(lambda x, y: [x + y], 4, 4)(random_bytes(2, 8), random_bytes(1, 8))


def test_threads_may_be_the_first_to_call_a_kernel():
    kernel, data = Kernel(lambda x: [x + 1], 8), random_bytes(8, 1, 4096)
    with ThreadPoolExecutor(8) as pool:
        assert np.array_equal([result for (result,) in pool.map(kernel, data)], data + np.uint8(1))


def test_every_float16_is_read_as_numpy_reads_it():
    halves = np.arange(1 << 16, dtype=np.uint16)[None]
    actual, expected = Element.F16.values(halves.view(np.uint8)), halves.view(np.float16).astype(np.float32)
    assert np.array_equal(actual, expected, equal_nan=True)
    assert np.array_equal(np.signbit(actual), np.signbit(expected))


def test_rounding_to_float16_equals_numpys_at_every_boundary():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = (halves[:-1] + halves[1:]) / 2
    values = np.r_[halves, middles, np.nextafter(middles, 0), np.nextafter(middles, 1e9), 65519, 65520, 1e30]
    values = np.array([values, -values], np.float32)
    with np.errstate(over="ignore"):
        assert np.array_equal(half_bytes(values), values.astype(np.float16).view(np.uint8))


@pytest.mark.parametrize("group", [1, 7, 16, 48, 128, 336])
def test_codes_are_scaled_in_groups_of_any_size(group):
    codes, scales = random_bytes(3, 2 * group), seeded("scales").normal(0, 1, (3, 2)).astype(np.float16)
    rows = Rows(Form(Element.I8, group), {Part.CODES: codes, Part.SCALES: scales.view(np.uint8)})
    assert np.array_equal(rows.floats(), codes.view(np.int8) * scales.astype(np.float32).repeat(group, 1))
