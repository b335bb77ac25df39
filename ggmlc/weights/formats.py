"""ggml's tensor types, by their number in a GGUF file."""

from ggmlc.weights import codebook_formats as codebook
from ggmlc.weights import linear_formats as linear
from ggmlc.weights.form import Element, Form, Part
from ggmlc.weights.weight import BlockFormat


def _floats(element: Element) -> BlockFormat:
    return BlockFormat(element.name, 1, element.size(1), Form(element), lambda rows: {Part.CODES: rows})


FORMATS: dict[int, BlockFormat] = {
    0: _floats(Element.F32),
    1: _floats(Element.F16),
    2: linear.q4_0,
    3: linear.q4_1,
    6: linear.q5_0,
    7: linear.q5_1,
    8: linear.q8_0,
    10: linear.q2_k,
    11: linear.q3_k,
    12: linear.q4_k,
    13: linear.q5_k,
    14: linear.q6_k,
    16: codebook.iq2_xxs,
    17: codebook.iq2_xs,
    18: codebook.iq3_xxs,
    19: codebook.iq1_s,
    20: codebook.iq4_nl,
    21: codebook.iq3_s,
    22: codebook.iq2_s,
    23: codebook.iq4_xs,
    29: codebook.iq1_m,
    30: _floats(Element.BF16),
    34: linear.tq1_0,
    35: linear.tq2_0,
    39: linear.mxfp4,
    40: linear.nvfp4,
    41: linear.q1_0,
    42: linear.q2_0,
    43: linear.f8_e4m3,
}
