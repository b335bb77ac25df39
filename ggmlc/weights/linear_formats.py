"""Decoders of the formats whose codes are plain numbers. Field names are those of ggml's block structs."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ggmlc.weights.bits import from_half, pack, spread, to_half
from ggmlc.weights.blocks import Block, Decoded, block_format, half_scales, scaled
from ggmlc.weights.form import Element, Form
from ggmlc.weights.lanes import Lanes, concatenate


def _signed_nibbles(packed: Lanes, run: int) -> Lanes:
    """Flipping its top bit turns an unsigned nibble q into the signed q - 8."""
    return pack(spread(packed, 4, run), 4) ^ 0x88


def _moved_minimum(block: Block, centre: int) -> Lanes:
    return to_half(from_half(block["m"]) + from_half(block["d"]) * centre)


@block_format(32, Form(Element.I4, 32), d=2, qs=16)
def q4_0(block: Block) -> Decoded:
    return _signed_nibbles(block["qs"], 16), block["d"]


@block_format(32, Form(Element.I4, 32, has_offsets=True), d=2, m=2, qs=16)
def q4_1(block: Block) -> Decoded:
    return _signed_nibbles(block["qs"], 16), block["d"], _moved_minimum(block, 8)


def _flags(packed: Lanes, value: int) -> Lanes:
    """A byte for each bit: the value where it is set, and else 0."""
    return (packed.repeat(8) & np.tile(1 << np.arange(8), packed.size)).above(0, value)


def _five_bit_codes(block: Block) -> Lanes:
    return (spread(block["qs"], 4, 16) | _flags(block["qh"], 16)) - 16


@block_format(32, Form(Element.I8, 32), d=2, qh=4, qs=16)
def q5_0(block: Block) -> Decoded:
    return _five_bit_codes(block), block["d"]


@block_format(32, Form(Element.I8, 32, has_offsets=True), d=2, m=2, qh=4, qs=16)
def q5_1(block: Block) -> Decoded:
    return _five_bit_codes(block), block["d"], _moved_minimum(block, 16)


@block_format(32, Form(Element.I8, 32), d=2, qs=32)
def q8_0(block: Block) -> Decoded:
    return block["qs"], block["d"]


def _centred(block: Block, factors: Lanes, minima: Lanes, centre: int) -> Decoded:
    """scale * q - minimum is scale * (q - centre) + offset."""
    scales = scaled(factors, block["d"])
    return to_half(scales), to_half(scales * centre - scaled(minima, block["dmin"]))


@block_format(256, Form(Element.U2, 16, has_offsets=True), scales=16, qs=64, d=2, dmin=2)
def q2_k(block: Block) -> Decoded:
    return pack(spread(block["qs"], 2, 32), 2), *_centred(block, block["scales"] & 15, block["scales"] >> 4, 1)


@block_format(256, Form(Element.I4, 16), hmask=32, qs=64, low_scales=8, high_scales=4, d=2)
def q3_k(block: Block) -> Decoded:
    codes = (spread(block["qs"], 2, 32) | spread(block["hmask"], 1, 32) << 2) - 4
    factors = (spread(block["low_scales"], 4, 8) | spread(block["high_scales"], 2, 4) << 4) - 32
    return pack(codes, 4), half_scales(factors.view(np.int8), block["d"])


def _six_bit_scales(block: Block, centre: int) -> Decoded:
    """Eight scales and minima: the first four whole, the last four split between a nibble and the others' top bits."""
    scales, minima, nibbles = (block["scales"][start : start + 4] for start in (0, 4, 8))

    def all_eight(firsts: Lanes, low_bits: Lanes) -> Lanes:
        return concatenate([firsts & 63, low_bits | firsts >> 6 << 4])

    return _centred(block, all_eight(scales, nibbles & 15), all_eight(minima, nibbles >> 4), centre)


@block_format(256, Form(Element.I4, 32, has_offsets=True), d=2, dmin=2, scales=12, qs=128)
def q4_k(block: Block) -> Decoded:
    return _signed_nibbles(block["qs"], 32), *_six_bit_scales(block, 8)


@block_format(256, Form(Element.I8, 32, has_offsets=True), d=2, dmin=2, scales=12, qh=32, qs=128)
def q5_k(block: Block) -> Decoded:
    return (spread(block["qs"], 4, 32) | spread(block["qh"], 1, 32) << 4) - 16, *_six_bit_scales(block, 16)


@block_format(256, Form(Element.I8, 16), ql=128, qh=64, scales=16, d=2)
def q6_k(block: Block) -> Decoded:
    codes = (spread(block["ql"], 4, 64) | spread(block["qh"], 2, 32) << 4) - 32
    return codes, half_scales(block["scales"].view(np.int8), block["d"])


def _trits(packed: Lanes, count: int) -> Lanes:
    """A byte holds a fraction of 256 whose leading base-3 digits are the codes."""
    fractions = concatenate([packed * 3**place for place in range(count)])
    return fractions.above(512 // 3, 2, fractions.above(256 // 3))


@block_format(256, Form(Element.U2, 256), first=32, second=16, qh=4, d=2)
def tq1_0(block: Block) -> Decoded:
    runs = [_trits(block["first"], 5), _trits(block["second"], 5), _trits(block["qh"], 4)]
    return pack(concatenate(runs), 2), block["d"]


@block_format(256, Form(Element.U2, 256), qs=64, d=2)
def tq2_0(block: Block) -> Decoded:
    return pack(spread(block["qs"], 2, 32), 2), block["d"]


@block_format(32, Form(Element.E2M1, 32, Element.E8M0), e=1, qs=16)
def mxfp4(block: Block) -> Decoded:
    return pack(spread(block["qs"], 4, 16), 4), block["e"]


def _e4m3_as_halves() -> NDArray[np.uint16]:
    """Each byte is the top of a float16, but for an exponent that is 8 too small."""
    codes = np.arange(256, dtype=np.uint16)
    return (((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16) * np.float16(256)).view(np.uint16)


@block_format(64, Form(Element.E2M1, 16), d=4, qs=32)
def nvfp4(block: Block) -> Decoded:
    scales = _e4m3_as_halves() & 0x7FFF
    scales[0x7F] = 0  # as ggml reads that NaN
    return pack(spread(block["qs"], 4, 8), 4), block["d"].looked_up(scales)


@block_format(128, Form(Element.U2, 128), d=2, qs=16)
def q1_0(block: Block) -> Decoded:
    return pack(_flags(block["qs"], 2), 2), block["d"]


@block_format(64, Form(Element.U2, 64), d=2, qs=16)
def q2_0(block: Block) -> Decoded:
    return block["qs"], block["d"]


@block_format(16, Form(Element.F16), bits=16)
def _f8_e4m3(block: Block) -> Decoded:
    halves = _e4m3_as_halves()
    halves.view(np.float16)[[0x7F, 0xFF]] = np.nan
    return (block["bits"].looked_up(halves),)


f8_e4m3 = replace(_f8_e4m3, name="F8_E4M3", block_elements=1, block_size=1)  # its kernel takes many at a step
