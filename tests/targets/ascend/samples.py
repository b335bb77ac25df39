"""Small bundles, and the judgement that the fuzzer and the property tests share."""

import contextlib
import struct

from ggmlc.support.errors import GgmlcError
from ggmlc.targets.ascend import bundle as names
from ggmlc.targets.ascend.bundle import PORTABLE, Bundle, DynamicCache, RefData, Tensor, attributes_for
from ggmlc.targets.ascend.reader import read_bundle
from ggmlc.targets.ascend.target import TARGETS
from ggmlc.targets.ascend.writer import SPLIT_ABOVE, BundleWriter
from ggmlc.targets.base import Silent


def om(body, *, length=None, short_length=0, header_size=256):
    """An OM's header before any body. No device would load it."""
    header = bytearray(256)
    struct.pack_into("<4sI", header, 0, b"IMOD", header_size)
    struct.pack_into("<I", header, 76, short_length)
    struct.pack_into("<Q", header, 184, len(body) if length is None else length)
    return bytes(header) + body


def write_sample(folder, split=False, state=PORTABLE):
    writer, gain = BundleWriter("graph", SPLIT_ABOVE + split), Tensor("gain", "float16", (3,))
    ref_data = [RefData(Tensor("cache", "float16", (1, 2, 8, 4)), None), RefData(gain, writer.store(gain, b"abcdef"))]
    outputs = [Tensor("logits", "float16", (1, -1, 32)), Tensor("rows", "float16", (1, 2, -1, 4))]
    payload = writer.store_payload(state.payload, om(b"payload"))
    inputs, cache = [Tensor("ids", "int32", (1, -1))], DynamicCache(False, True, "BNSD")
    bundle = Bundle("graph", inputs, outputs, attributes_for(state, outputs), state.payload, payload, ref_data, cache)
    writer.write(bundle, folder, Silent())
    return folder / (names.SPLIT_FILE if split else names.WHOLE_FILE)


def read_or_refuse(path):
    """Whatever the file holds, it is refused with a message, or all that it points at lies in its folder."""
    with contextlib.suppress(GgmlcError):
        bundle = read_bundle(path)
        for file, offset, size in (bundle.payload, *bundle.stored.values()):
            data = (path.parent / file).resolve()
            assert data.is_relative_to(path.parent.resolve())
            assert 0 <= offset <= offset + size <= data.stat().st_size
        TARGETS["ascend"].describe(path)
