"""Decoders of the formats whose codes are plain numbers. Field names are those of ggml's block structs."""

import numpy as np

from ggmlc.weights.bits import pack, pair_nibbles, split, spread, to_half
from ggmlc.weights.blocks import Blocks, Decoded, block_format, scaled
from ggmlc.weights.form import Bytes, Element, Form

_LESS_EIGHT = 0x88  # flipping its top bit turns an unsigned nibble q into the signed q - 8
_NIBBLE_SHIFTS = np.array([[0], [4]], np.uint32)


@block_format(32, Form(Element.I4, 32), d=2, qs=16)
def q4_0(blocks: Blocks) -> Decoded:
    return pair_nibbles(blocks["qs"], 16, _LESS_EIGHT), blocks["d"]


@block_format(32, Form(Element.I4, 32, has_offsets=True), d=2, m=2, qs=16)
def q4_1(blocks: Blocks) -> Decoded:
    return pair_nibbles(blocks["qs"], 16, _LESS_EIGHT), blocks["d"], to_half(blocks.half("m") + 8 * blocks.half("d"))


def _five_bit_codes(blocks: Blocks) -> Bytes:
    codes = np.unpackbits(blocks["qh"], bitorder="little")
    codes *= 16
    codes |= spread(blocks["qs"], 4, 16)
    codes -= 16
    return codes


@block_format(32, Form(Element.I8, 32), d=2, qh=4, qs=16)
def q5_0(blocks: Blocks) -> Decoded:
    return _five_bit_codes(blocks), blocks["d"]


@block_format(32, Form(Element.I8, 32, has_offsets=True), d=2, m=2, qh=4, qs=16)
def q5_1(blocks: Blocks) -> Decoded:
    return _five_bit_codes(blocks), blocks["d"], to_half(blocks.half("m") + 16 * blocks.half("d"))


@block_format(32, Form(Element.I8, 32), d=2, qs=32)
def q8_0(blocks: Blocks) -> Decoded:
    return blocks["qs"], blocks["d"]


def _centred(factors: Bytes, blocks: Blocks, centre: int) -> Decoded:
    """scale * q - minimum is scale * (q - centre) + offset. `factors` has all the scales', then all the minima's.

    Scales and minima are processed in one array, because each numpy call makes threads wait for the GIL.
    """
    products = scaled(factors, blocks.half("d_and_dmin").reshape(-1, 2).T).reshape(2, -1)
    np.subtract(products[0] * centre, products[1], out=products[1])
    return tuple(to_half(products))


@block_format(256, Form(Element.U2, 16, has_offsets=True), scales=16, qs=64, d_and_dmin=4)
def q2_k(blocks: Blocks) -> Decoded:
    factors = blocks["scales"]
    return pack(spread(blocks["qs"], 2, 32), 2), *_centred(np.concatenate([factors & 15, factors >> 4]), blocks, 1)


@block_format(256, Form(Element.I4, 16), hmask=32, qs=64, low_scales=8, high_scales=4, d=2)
def q3_k(blocks: Blocks) -> Decoded:
    negative = spread(~blocks["hmask"], 1, 32)
    negative *= 0b1100  # a clear mask bit takes four off, which sets both top bits of the nibble
    negative |= spread(blocks["qs"], 2, 32)
    high = split(blocks["high_scales"].reshape(-1, 4), 2, 4).transpose(0, 2, 1).ravel()
    factors = (spread(blocks["low_scales"], 4, 8) | high << 4).view(np.int8) - 32
    return pack(negative, 4), to_half(scaled(factors, blocks.half("d")))


def _six_bit_scales(blocks: Blocks, centre: int) -> Decoded:
    """Eight scales and minima: the first four whole, the last four split between a nibble and the others' top bits."""
    words = blocks["scales"].view(np.uint32).reshape(-1, 3).T.copy()
    firsts, nibbles = words[:2], words[2] >> _NIBBLE_SHIFTS
    factors = np.empty((*firsts.shape, 2), np.uint32)
    np.bitwise_and(firsts, 0x3F3F3F3F, out=factors[..., 0])
    np.bitwise_or(nibbles & 0x0F0F0F0F, firsts >> 2 & 0x30303030, out=factors[..., 1])
    return _centred(factors.view(np.uint8), blocks, centre)


@block_format(256, Form(Element.I4, 32, has_offsets=True), d_and_dmin=4, scales=12, qs=128)
def q4_k(blocks: Blocks) -> Decoded:
    return pair_nibbles(blocks["qs"], 32, _LESS_EIGHT), *_six_bit_scales(blocks, 8)


@block_format(256, Form(Element.I8, 32, has_offsets=True), d_and_dmin=4, scales=12, qh=32, qs=128)
def q5_k(blocks: Blocks) -> Decoded:
    codes = spread(blocks["qs"], 4, 32)
    codes |= spread(blocks["qh"], 1, 32, at=4)
    codes -= 16
    return codes, *_six_bit_scales(blocks, 16)


@block_format(256, Form(Element.I8, 16), ql=128, qh=64, scales=16, d=2)
def q6_k(blocks: Blocks) -> Decoded:
    codes = spread(blocks["ql"], 4, 64)
    codes |= spread(blocks["qh"], 2, 32, at=4)
    codes -= 32
    return codes, to_half(scaled(blocks["scales"].view(np.int8), blocks.half("d")))


def _trits(packed: Bytes, run: int, count: int) -> Bytes:
    """A byte holds a fraction of 256 whose leading base-3 digits are the codes."""
    digits = np.empty((packed.size // run, count), f"V{run}")
    for place in range(count):
        thirds = (packed > 256 // 3).view(np.uint8)
        thirds += (packed > 512 // 3).view(np.uint8)
        digits[:, place] = thirds.view(digits.dtype)
        packed *= 3
    return digits.view(np.uint8)


@block_format(256, Form(Element.U2, 256), first=32, second=16, qh=4, d=2)
def tq1_0(blocks: Blocks) -> Decoded:
    runs = [_trits(blocks["first"], 32, 5), _trits(blocks["second"], 16, 5), _trits(blocks["qh"], 4, 4)]
    return pack(np.concatenate(runs, axis=1).ravel(), 2), blocks["d"]


@block_format(256, Form(Element.U2, 256), qs=64, d=2)
def tq2_0(blocks: Blocks) -> Decoded:
    return pack(spread(blocks["qs"], 2, 32), 2), blocks["d"]


@block_format(32, Form(Element.E2M1, 32, Element.E8M0), e=1, qs=16)
def mxfp4(blocks: Blocks) -> Decoded:
    return pair_nibbles(blocks["qs"], 16), blocks["e"]


@block_format(64, Form(Element.E2M1, 16), d=4, qs=32)
def nvfp4(blocks: Blocks) -> Decoded:
    # Unsigned E4M3 is the top of a float16 whose exponent is 8 too small. ggml reads its NaN, 0x7F, as zero.
    codes = np.arange(256, dtype=np.uint16)
    scales = ((codes & 0x7F) << 7).view(np.float16) * np.float16(256)
    scales[0x7F] = 0
    return pair_nibbles(blocks["qs"], 8), scales.take(blocks["d"])


@block_format(128, Form(Element.U2, 128), d=2, qs=16)
def q1_0(blocks: Blocks) -> Decoded:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8), bitorder="little")
    return pack(bits * np.uint8(2), 2).view(np.uint16).take(blocks["qs"]), blocks["d"]


@block_format(64, Form(Element.U2, 64), d=2, qs=16)
def q2_0(blocks: Blocks) -> Decoded:
    return blocks["qs"], blocks["d"]


@block_format(1, Form(Element.F16), bits=1)
def f8_e4m3(blocks: Blocks) -> Decoded:
    """Each value is exact in float16, whose top it is but for an exponent that is 8 too small."""
    codes = np.arange(256, dtype=np.uint16)
    halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16) * np.float16(256)
    halves[[0x7F, 0xFF]] = np.nan
    return (halves.take(blocks["bits"]),)
