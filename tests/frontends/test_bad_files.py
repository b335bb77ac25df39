"""Each bad file gets one error that names its cause, and leaves nothing behind."""

import struct
from contextlib import suppress
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ggmlc
from ggmlc.support.errors import GgmlcError
from tests.helpers import cases
from tests.helpers.cases import LLAMA
from tests.helpers.tiny import Tensor, Type


def refusal(path, **options):
    before = set(path.parent.iterdir())
    with pytest.raises(GgmlcError) as caught:
        ggmlc.export_ir(path, path.parent / "out", **options)
    assert set(path.parent.iterdir()) == before
    assert caught.value.next_step
    assert "\n" not in str(caught.value)
    return str(caught.value)


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def entry(name, shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


ROOM = bytes(4096)
BAD_BYTES = {
    "is empty": b"",
    "a web page": b"\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n",
    "safetensors": struct.pack("<Q", 20) + b'{"a":{"dtype":"F32"}}',
    "old GGML": b"tjgg" + ROOM,
    "not a GGUF file": b"PK\x03\x04" + ROOM,
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1": header(version=1),
    "version 4": header(version=4),
    "ends inside its header": header(keys=1),
    "tensors, over the limit": header(tensors=1 << 60),
    "keys, over the limit": header(keys=1 << 60),
    "header of over": header(keys=1) + struct.pack("<Q", 1 << 62),
    "MiB, which is the limit": header(keys=1) + text(b"k") + struct.pack("<IIQQQ", 9, 8, 2, 2**64 - 1, 0),
    "more texts": header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 1 << 40),
    "nested lists": header(keys=1) + text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000,
    "unknown value type 77": header(keys=1) + text(b"k") + struct.pack("<I", 77),
    "key 'k' twice": header(keys=2) + (text(b"k") + struct.pack("<II", 4, 1)) * 2,
    "power of two": header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0),
    "9 dimensions": header(1) + entry(b"t", [1] * 9),
    "impossible shape": header(1) + entry(b"t", [1 << 40] * 4),
    "not whole Q4_0 blocks": header(1) + entry(b"t", [48, 2], kind=2) + ROOM,
    "does not align": header(1) + entry(b"t", [8], offset=4) + ROOM,
    "overlapping tensors, 'a' and 'b'": header(2) + entry(b"a", [64]) + entry(b"b", [8], offset=32) + ROOM,
    "tensor 'a' twice": header(2) + entry(b"a", [8]) + entry(b"a", [8], offset=32) + ROOM,
}
BAD_MODELS = {
    "lacks the tensor 'blk.1.ffn_up.weight'": LLAMA.with_tensors({"blk.1.ffn_up.weight": None}),
    "no place for: 'blk.0.extra.weight'": LLAMA.with_tensors({"blk.0.extra.weight": Tensor((4,))}),
    "no place for: 'blk.1.attn_norm.weight'": LLAMA.with_keys({"block_count": 1}),
    "'blk.0.attn_k.weight' of": LLAMA.with_tensors({"blk.0.attn_k.weight": Tensor((64, 32))}),
    "call for [16, 64]": LLAMA.with_keys({"attention.head_count_kv": 1}),
    "divisor of the head count": LLAMA.with_keys({"attention.head_count_kv": 3}),
    "'llama.attention.head_count' should be at least": LLAMA.with_keys({"attention.head_count": 0}),
    "'llama.block_count' should be between": LLAMA.with_keys({"block_count": 4_000_000_000}),
    "'llama.embedding_length' should be a whole number": LLAMA.with_keys({"embedding_length": "64"}),
    "'llama.context_length' is missing": LLAMA.with_keys({"context_length": None}),
    "a finite number": LLAMA.with_keys({"rope.freq_base": float("nan")}),
    "'llama.attention.novelty'": LLAMA.with_keys({"attention.novelty": 8.0}),
    "rotary scaling 'dynamic'": LLAMA.with_keys({"rope.scaling.type": "dynamic"}),
    "between 0 and 4": LLAMA.with_keys({"pooling_type": 7}),
    "but embeddings for 300": cases.DENSE["gemma"].with_tensors({"token_embd.weight": Tensor((300, 64))}),
    "'output_norm.weight' has a NaN": LLAMA.with_tensors({"output_norm.weight": Tensor((64,), values=[np.nan] * 64)}),
    "architecture 'mamba'": replace(LLAMA, architecture="mamba"),
    "vision projector": replace(LLAMA, architecture="clip"),
    "LoRA adapter, not a model": cases.ADAPTERS["lora-llama"],
    "only a vocabulary": replace(LLAMA, tensors={}),
    "'novel'": LLAMA.with_general({"tokenizer.ggml.pre": "novel"}),
}


@pytest.mark.parametrize("cause", BAD_BYTES)
def test_bad_bytes(tmp_path, cause):
    (path := tmp_path / "model.gguf").write_bytes(BAD_BYTES[cause])
    assert cause in refusal(path)


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_bad_models(tmp_path, cause):
    assert cause in refusal(BAD_MODELS[cause].write(tmp_path / "model.gguf"))


def test_a_short_download_says_how_much_is_missing(tmp_path, case_file):
    (path := tmp_path / "model.gguf").write_bytes(case_file("llama").read_bytes()[:-1234])
    assert "cut short by 1,234 bytes" in refusal(path)


def test_an_infinite_scale_names_its_tensor(tmp_path):
    path = LLAMA.quantized(Type.Q8_0).write(tmp_path / "model.gguf")
    tensor = next(t for t in gguf.GGUFReader(path, "r+").tensors if t.name == "blk.1.ffn_down.weight")
    tensor.data[3, :2] = np.array([np.inf], np.float16).view(np.uint8)
    assert "'blk.1.ffn_down.weight' has a scale that is NaN" in refusal(path)


@pytest.mark.parametrize(
    ("cause", "adapter"),
    [
        ("is not a LoRA adapter", LLAMA),
        ("adapts a 'phi3' model", cases.ADAPTERS["lora-phi3"]),
        ("no place for: 'blk.0.ffn_up_exps.weight.lora_a'", cases.ADAPTERS["lora-mixtral"]),
    ],
)
def test_bad_adapters(tmp_path, cause, adapter):
    assert cause in refusal(LLAMA.write(tmp_path / "model.gguf"), lora=adapter.write(tmp_path / "lora.gguf"))


def test_inspect_describes_what_cannot_be_compiled(tmp_path):
    path = LLAMA.write(tmp_path / "model.gguf")
    known = entry(b"output.weight", [64, 272])[:-8]
    path.write_bytes(path.read_bytes().replace(known, known[:-4] + struct.pack("<I", 99)))
    report = ggmlc.inspect(path)
    assert {share.type for share in report.types} == {"F32", "type 99"}
    assert "'output.weight' is of type 99" in report.blockers[0]
    report = ggmlc.inspect(BAD_MODELS["architecture 'mamba'"].write(path))
    assert (report.architecture, report.tokenizer.tokens) == ("mamba", 272)
    assert "'mamba' is not supported" in report.blockers[0]


@settings(max_examples=150)
@given(
    st.sampled_from(["llama", "gemma4", "qwen35"]),
    st.lists(st.tuples(st.integers(0, 9000), st.integers(0, 255)), max_size=3),
)
def test_a_damaged_header_is_refused_or_read_but_never_crashes(tmp_path_factory, case_file, name, changes):
    data = bytearray(case_file(name).read_bytes())
    for place, byte in changes:
        data[place] = byte
    (path := tmp_path_factory.getbasetemp() / "damaged.gguf").write_bytes(data)
    with suppress(GgmlcError):
        assert ggmlc.inspect(path).size == len(data)
