"""How a block format is declared: its fields in file order, its canonical form, and a decoder between the two."""

from collections.abc import Callable, Mapping
from itertools import accumulate

import numpy as np

from ggmlc.weights.bits import from_half, to_half
from ggmlc.weights.form import Bytes, Form, Part
from ggmlc.weights.kernel import Kernel
from ggmlc.weights.lanes import Lanes
from ggmlc.weights.weight import BlockFormat

Block = Mapping[str, Lanes]  # the bytes of each field
Decoded = tuple[Lanes, ...]  # codes, then scales and offsets if the form has them


def block_format(elements: int, form: Form, **field_sizes: int) -> Callable[[Callable[[Block], Decoded]], BlockFormat]:
    ends = dict(zip(field_sizes, accumulate(field_sizes.values()), strict=True))
    size = sum(field_sizes.values())

    def declare(decoder: Callable[[Block], Decoded]) -> BlockFormat:
        def decode_block(block: Lanes) -> Decoded:
            return decoder({field: block[end - field_sizes[field] : end] for field, end in ends.items()})

        def decode(rows: Bytes) -> dict[Part, Bytes]:
            return dict(zip(form.parts, kernel(rows), strict=True))

        kernel = Kernel(decode_block, size)
        return BlockFormat(decoder.__name__.upper(), elements, size, form, decode)

    return declare


def scaled(factors: Lanes, unit: Lanes) -> Lanes:
    """Small integers times the block's float16, as float32."""
    return factors.astype(np.float32) * from_half(unit)


def half_scales(factors: Lanes, unit: Lanes, share: float = 1) -> Lanes:
    return to_half(scaled(factors, unit) * share)
