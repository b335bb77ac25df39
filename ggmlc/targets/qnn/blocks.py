"""Quantised weights with their own codes and scales, in the layout of ONNX Runtime's MatMulNBits."""

import math
from dataclasses import replace

import numpy as np

from ggmlc.passes.layout import Layout, Use
from ggmlc.targets.onnx.storage import HALF, half_layout
from ggmlc.weights.form import Bytes, Element, Part, Rows
from ggmlc.weights.views import Repacked, in_half_scales, in_plain_integers
from ggmlc.weights.weight import Weight

SMALLEST_BLOCK = 16
LARGEST_BLOCKS = {Element.I4: 128, Element.I8: 32}  # that the Hexagon compiler takes
_SIGN_BITS = {Element.I4: 0x88, Element.I8: 0x80}


def is_blocked(weight: Weight) -> bool:
    return weight.form.group > 0 and weight.form.group % SMALLEST_BLOCK == 0


def layout(weight: Weight, use: Use) -> Layout:
    """Codes of 4 or 8 bits if the weight has blocks, and float16 if not. A lookup needs a copy of its own."""
    if not is_blocked(weight):
        return half_layout(weight)
    stored = in_plain_integers(weight)
    forms = [replace(stored.form, group=block_size(stored))] if Use.PRODUCT in use else []
    forms += [stored.form] if Use.LOOKUP in use else []
    return Layout(stored, str(forms[0]), sum(form.size(weight.rows, weight.columns) for form in forms))


def stored_size(weight: Weight) -> int:
    """Once, in the form for a product."""
    form = replace(weight.form, group=block_size(weight)) if is_blocked(weight) else HALF
    return form.size(weight.rows, weight.columns)


def block_size(weight: Weight) -> int:
    return math.gcd(weight.form.group, LARGEST_BLOCKS[weight.form.code])


def unsigned_codes(weight: Weight) -> Weight:
    """MatMulNBits subtracts half the codes' range, which flipping the sign bit of each adds."""
    signs = np.uint8(_SIGN_BITS[weight.form.code])
    size = weight.form.code.size(weight.columns)
    return Repacked(weight, ".codes", Element.I8, size, lambda rows: rows.parts[Part.CODES] ^ signs)


def table_bytes(weight: Weight) -> Weight:
    """Unsigned codes for a lookup. 4-bit ones pair a row's first half with its second, so a Concat unpacks them."""
    if weight.form.code is Element.I8:
        return unsigned_codes(weight)

    def paired(rows: Rows) -> Bytes:
        low, high = np.hsplit(rows.values(Part.CODES).view(np.uint8) + np.uint8(8), 2)
        return np.asarray(low | high * np.uint8(16))

    return Repacked(weight, ".codes", Element.I8, weight.columns // 2, paired)


def half_scales(weight: Weight, block: int) -> Weight:
    """A group of several blocks gives its scale to each."""

    def scales(rows: Rows) -> Bytes:
        return rows.in_steps(block)[1].view(np.uint8)

    return Repacked(in_half_scales(weight), ".scales", Element.F16, weight.columns // block, scales)
