"""Whole models through Qualcomm's compiler and emulator, against llama.cpp."""

import gguf
import numpy as np
import onnx
import pytest

import ggmlc
from ggmlc.ir import ops
from ggmlc.passes.layout import Use
from ggmlc.targets.qnn import blocks
from ggmlc.targets.qnn.socs import SOCS
from ggmlc.weights.form import Part
from tests.helpers.cases import ARCHITECTURES, TOKENS, TYPES
from tests.helpers.graphs import traced
from tests.helpers.marks import slow_except
from tests.helpers.smollm2 import PROSE, kl
from tests.helpers.tiny import NewType, Type
from tests.targets.onnx.helpers import excess_error

SMALL = {"soc": "SM8650", "context": 32, "prefill_chunk": 16}
STEPS = [23, 1]  # a prompt of two chunks, of which the second is padded, and a step of the decode graph
BLOCKED = [kind.name for kind in Type if kind.name in TYPES and gguf.GGML_QUANT_SIZES[kind][0] > 1]
# A type for each form of weight. The stored codes of all are checked without the emulator.
FORMS = ["F32", "F16", "Q8_0", "Q2_K", "TQ2_0", "NVFP4", "mixed", "experts-Q4_K", "experts-MXFP4"]
# Architectures that only rearrange the ops of others. They pass through the same lowering for Ascend.
REARRANGED = {"qwen2", "phi3", "gemma", "gemma3", "olmo2", "smollm3", "qwen2vl", "qwen3vl", "qwen35-equal-heads"}
MODELS = [
    *(name for name in ARCHITECTURES if name not in REARRANGED),
    *FORMS,
    "llama-tied-odd-heads",
    "rope-partial",
    "lora-llama",
    "lora-mixtral",
]


@pytest.mark.parametrize("name", slow_except(MODELS, ["mixed"]))
def test_a_model_matches_llama_cpp(case_file, case_lora, tmp_path, name):
    artifact = ggmlc.compile(case_file(name), "qnn", tmp_path / "out", lora=case_lora(name), **SMALL)
    assert artifact.manifest.weights.exact == (name in (*BLOCKED, "F16", *NewType.__members__))
    assert excess_error(ggmlc.load(artifact).logits(TOKENS, steps=STEPS), name, case_file(name), case_lora(name)) < 2


@pytest.mark.slow
def test_a_model_in_parts_keeps_its_interface_and_its_logits(case_file, tmp_path, monkeypatch):
    name = "nemotron_h_moe"
    monkeypatch.setattr("ggmlc.targets.qnn.target.PART_SIZE", 100_000)
    artifact = ggmlc.compile(case_file(name), "qnn", tmp_path / "out", **SMALL)
    for wrapper in ("prefill.onnx", "decode.onnx"):
        graph = onnx.load(artifact.path / wrapper).graph
        assert 2 * len(graph.node) == sum(file.endswith("_qnn.bin") for file in artifact.manifest.files) > 2
        assert [port.name for port in graph.input] == [port.name for port in artifact.manifest.interface.inputs]
    assert excess_error(ggmlc.load(artifact).logits(TOKENS, steps=STEPS), name, case_file(name)) < 2


@pytest.mark.parametrize("name", BLOCKED)
def test_the_stored_codes_and_scales_are_the_files(case_file, name):
    original = next(node.weight for node in traced(case_file(name)).nodes if isinstance(node, ops.Linear))
    weight = blocks.layout(original, Use.PRODUCT).weight
    rows, block, bits = weight.rows, blocks.block_size(weight), weight.form.code.bits
    packed = blocks.unsigned_codes(weight).read(0, rows).parts[Part.CODES]
    codes = (np.stack([packed & 15, packed >> 4], -1) if bits == 4 else packed).astype(np.float32) - (1 << bits - 1)
    values = codes.reshape(rows, -1, block) * blocks.half_scales(weight, block).floats(0, rows)[..., None]
    if weight.form.has_offsets:
        values += weight.read(0, rows).values(Part.OFFSETS)[..., None]
    assert np.array_equal(values.reshape(rows, -1), original.floats(0, rows))


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_requantised_weights_verify(case_file, tmp_path, weights):
    report = ggmlc.verify(ggmlc.compile(case_file("F32"), "qnn", tmp_path / "out", weights=weights, **SMALL).path)
    assert report.verdict == "lossy"
    assert any("emulator, which is slow" in note for note in report.notes)


@pytest.mark.slow
@pytest.mark.parametrize("soc", [soc.name for soc in SOCS])
def test_every_known_soc_compiles_and_verifies(case_file, tmp_path, soc):
    artifact = ggmlc.compile(case_file("mixed"), "qnn", tmp_path / "out", **SMALL | {"soc": soc.lower()})
    assert artifact.manifest.details == {"soc": soc}
    assert ggmlc.verify(artifact.path).ok


@pytest.mark.slow
def test_smollm2_matches_llama_cpp_on_the_emulator(smollm2, tmp_path):
    from tests.helpers import llama

    artifact = ggmlc.compile(smollm2("Q4_0"), "qnn", tmp_path / "out", soc="SM8650", context=16, prefill_chunk=8)
    assert artifact.manifest.weights.exact
    model = ggmlc.load(artifact)
    tokens = model.tokenizer.encode(PROSE)[:9]
    assert kl(llama.logits(smollm2("Q4_0"), tokens), model.logits(tokens, steps=[8, 1])) < 2e-3
