"""Decoders of the IQ formats, whose codes index a book of small integers. All come out as exact int8."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggmlc.weights.bits import interleaved, joined, spread
from ggmlc.weights.blocks import Block, Decoded, block_format, half_scales
from ggmlc.weights.form import Element, Form
from ggmlc.weights.lanes import Lanes


def _grid(name: str) -> NDArray[Any]:
    """A format's code book, each entry of four or eight int8 as one word."""
    import gguf

    quant = getattr(gguf.quants, name)
    quant.init_grid()
    entries: NDArray[np.int8] = quant.grid.astype(np.int8)
    return entries.view(f"u{entries.shape[-1]}").ravel()


def _signs(bits: int) -> NDArray[np.uint64]:
    """For each field of sign bits, eight bytes of 0 or -1. Seven bits stand for eight of even parity."""
    negative = np.arange(1 << bits)[:, None] >> np.arange(8) & 1
    if bits == 7:
        negative[:, 7] = negative.sum(axis=1) & 1
    signs: NDArray[np.uint64] = (-negative).astype(np.int8).view(np.uint64).ravel()
    return signs


def _signed(name: str, indices: Lanes, signs: Lanes, sign_bits: int) -> Lanes:
    negative = signs.looked_up(_signs(sign_bits)).view(np.int8)
    return (indices.looked_up(_grid(name)).view(np.int8) ^ negative) - negative


def _odd_scales(factors: Lanes, unit: Lanes, share: float) -> Lanes:
    return half_scales(factors * 2 + 1, unit, share)


def _indices(low: Lanes, high: Lanes) -> Lanes:
    return high.astype(np.uint16) << 8 | low.astype(np.uint16)


@block_format(256, Form(Element.I8, 32), d=2, qs=64)
def iq2_xxs(block: Block) -> Decoded:
    words = block["qs"].view(np.uint32)
    indices, tails = words[::2].view(np.uint8), words[1::2]
    return _signed("IQ2_XXS", indices, spread(tails, 7), 7), _odd_scales(tails >> 28, block["d"], 1 / 8)


@block_format(256, Form(Element.I8, 16), d=2, qs=64, scales=8)
def iq2_xs(block: Block) -> Decoded:
    words = block["qs"].view(np.uint16)
    return _signed("IQ2_XS", words & 511, words >> 9, 7), _odd_scales(spread(block["scales"], 4), block["d"], 1 / 8)


@block_format(256, Form(Element.I8, 16), d=2, qs=32, signs=32, qh=8, scales=8)
def iq2_s(block: Block) -> Decoded:
    codes = _signed("IQ2_S", _indices(block["qs"], spread(block["qh"], 2)), block["signs"], 8)
    return codes, _odd_scales(spread(block["scales"], 4), block["d"], 1 / 8)


@block_format(256, Form(Element.I8, 32), d=2, qs=64, tails=32)
def iq3_xxs(block: Block) -> Decoded:
    tails = block["tails"].view(np.uint32)
    return _signed("IQ3_XXS", block["qs"], spread(tails, 7), 7), _odd_scales(tails >> 28, block["d"], 1 / 4)


@block_format(256, Form(Element.I8, 32), d=2, qs=64, qh=8, signs=32, scales=4)
def iq3_s(block: Block) -> Decoded:
    codes = _signed("IQ3_S", _indices(block["qs"], spread(block["qh"], 1)), block["signs"], 8)
    return codes, _odd_scales(spread(block["scales"], 4), block["d"], 1)


def _shifted_grid() -> NDArray[np.uint64]:
    """IQ1's values are -1, 0 or 1, plus or minus an eighth. Here they are in eighths; bit 11 picks the minus."""
    eighths = _grid("IQ1_S").view(np.int8) * np.int8(8)
    return np.concatenate([eighths + 1, eighths - 1]).view(np.uint64)


@block_format(256, Form(Element.I8, 32), d=2, qs=32, qh=16)
def iq1_s(block: Block) -> Decoded:
    words = block["qh"].view(np.uint16)
    codes = _indices(block["qs"], spread(words, 3, count=4) | words >> 12 & 8).looked_up(_shifted_grid())
    return codes, _odd_scales(words >> 12 & 7, block["d"], 1 / 8)


@block_format(256, Form(Element.I8, 16), qs=32, qh=16, scales=8)
def iq1_m(block: Block) -> Decoded:
    words = block["scales"].view(np.uint16)
    unit = joined(words >> 12, 4)  # the block's float16 lies in the top nibbles of its scale words
    codes = _indices(block["qs"], spread(block["qh"], 4)).looked_up(_shifted_grid())
    return codes, _odd_scales(spread(words, 3, count=4), unit, 1 / 8)


def _levels(packed: Lanes) -> Lanes:
    """IQ4's sixteen levels. One look-up gives those of both nibbles of a byte."""
    import gguf

    levels, byte = np.array(gguf.quants.IQ4_NL.kvalues, np.int8), np.arange(256)
    pairs = packed.looked_up(np.stack([levels[byte & 15], levels[byte >> 4]], axis=1).view(np.uint16).ravel())
    return interleaved([pairs.astype(np.uint8), (pairs >> 8).astype(np.uint8)], 16)


@block_format(32, Form(Element.I8, 32), d=2, qs=16)
def iq4_nl(block: Block) -> Decoded:
    return _levels(block["qs"]), block["d"]


@block_format(256, Form(Element.I8, 32), d=2, scales_h=2, scales_l=4, qs=128)
def iq4_xs(block: Block) -> Decoded:
    factors = (spread(block["scales_l"], 4) | spread(block["scales_h"], 2) << 4) - 32
    return _levels(block["qs"]), half_scales(factors.view(np.int8), block["d"])
