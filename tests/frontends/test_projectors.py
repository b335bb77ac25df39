"""Vision towers and the language models that read their results, judged by llama.cpp's recorded results."""

import re
from dataclasses import replace

import numpy as np
import pytest

import ggmlc
from ggmlc.ir import ops
from ggmlc.support.errors import GgmlcError
from tests.helpers import cases, encoders
from tests.helpers.marks import slow_except
from tests.helpers.projectors import CASES, Case
from tests.helpers.seeing import errors, interpreted, program_of
from tests.helpers.tiny import Tensor, decoder


@pytest.mark.parametrize("name", CASES)
def test_vectors_and_the_logits_after_them_are_llama_cpps(name, tmp_path):
    assert max(errors(name, *interpreted(program_of(CASES[name], tmp_path), CASES[name].parts))) < cases.TOLERANCE


def feature_of(tensor):
    return re.sub(r"blk\.\d+", "blk", tensor)


@pytest.mark.parametrize(
    "name", slow_except(["gemma3", "gemma4", "gemma4-unified", "qwen2.5-vl", "qwen3-vl", "llava"], ["llava"])
)
def test_dropping_any_tensor_shows(name, tmp_path):
    """A bias of the keys shifts all of a query's scores alike, unless they are rotated."""
    case, unnoticed = CASES[name], []
    for feature in {feature_of(tensor) for tensor in case.projector.tensors if not tensor.endswith("attn_k.bias")}:
        kept = {tensor: value for tensor, value in case.projector.tensors.items() if feature_of(tensor) != feature}
        try:
            program = program_of(case._replace(projector=replace(case.projector, tensors=kept)), tmp_path)
        except GgmlcError:
            continue
        if max(errors(name, *interpreted(program, case.parts))) < 10 * cases.TOLERANCE:
            unnoticed.append(feature)
    assert unnoticed == []


def without_two_way(node):
    return node.mask if isinstance(node, ops.WithinPictures) else node


def with_one_axis(node):
    return ops.Row(node.x, node.x.size(0) - 3) if isinstance(node, ops.Row) else node


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("gemma3", without_two_way),
        ("gemma4", without_two_way),
        ("qwen2.5-vl", with_one_axis),
        ("qwen3-vl", with_one_axis),
    ],
)
def test_the_language_models_handling_of_pictures_shows(name, rule, tmp_path):
    program = program_of(CASES[name], tmp_path)
    changed = replace(program, graphs={key: graph.rewritten(rule) for key, graph in program.graphs.items()})
    assert errors(name, *interpreted(changed, CASES[name].parts))[1] > 4 * cases.TOLERANCE


OLLAMA_NAMES = {
    "gemma3": {
        "patch_embd": "patch_embedding",
        "position_embd": "position_embedding",
        "post_ln": "post_layernorm",
        ".ln": ".layer_norm",
        "attn_out": "attn_output",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        "mm.": "mm.mm_",
    },
    "gemma4": {},
    "qwen2.5-vl": {
        "patch_embd.weight.1": "patch_embd_1.weight",
        "patch_embd.": "patch_embd_0.",
        "post_ln": "merger.ln_q",
        "mm.": "v.merger.mlp.",
    },
    "qwen3-vl": {
        "patch_embd": "patch_embed",
        "position_embd": "pos_embed",
        "post_ln": "merger.norm",
        "mm.0": "v.merger.linear_fc1",
        "mm.2": "v.merger.linear_fc2",
        ".ln": ".norm",
        "deepstack": "deepstack_merger",
        ".fc": ".linear_fc",
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    },
}


def as_ollama_keeps_it(name):
    model, projector, _ = CASES[name]
    values = {tensor: each.data(tensor) for tensor, each in projector.tensors.items()}
    keys = {key: value for key, value in projector.keys.items() if key.startswith("vision.")}
    if name == "qwen3-vl":
        frames = np.stack([values["v.patch_embd.weight"], values.pop("v.patch_embd.weight.1")], 2)
        values["v.patch_embd.weight"], keys["vision.deepstack_visual_indexes"] = frames.reshape(-1, 2, 4, 4), [0, 1]
        for tensor in [tensor for tensor in values if "qkv" in tensor]:
            values |= zip((tensor.replace("qkv", part) for part in "qkv"), np.split(values.pop(tensor), 3), strict=True)
    if name == "qwen2.5-vl":
        model, keys["vision.fullatt_block_indexes"] = replace(model, architecture="qwen25vl"), [1]
        del keys["vision.n_wa_pattern"]
    tensors = {}
    for tensor, array in values.items():
        for old, new in OLLAMA_NAMES[name].items():
            tensor = tensor.replace(old, new)
        tensors[tensor] = Tensor(array.shape, values=array)
    return model.with_keys(keys).with_tensors(tensors)


@pytest.mark.parametrize("name", OLLAMA_NAMES)
def test_a_tower_in_ollamas_own_file(name, tmp_path):
    whole = as_ollama_keeps_it(name)
    program = program_of(Case(whole, whole, ()), tmp_path)
    assert max(errors(name, *interpreted(program, CASES[name].parts))) < cases.TOLERANCE
    assert "--mmproj auto" in ggmlc.inspect(tmp_path / "model.gguf").notes[-1]
    report = ggmlc.inspect(tmp_path / "model.gguf", mmproj="auto")
    assert report.vision == program.vision and not any("left out" in note for note in report.notes)


LLAVA, GEMMA3, QWEN3 = (CASES[name] for name in ("llava", "gemma3", "qwen3-vl"))
REFUSED = {
    "projector for 'gemma3' models, and not for 'llama'": (LLAVA.model, GEMMA3.projector),
    "projector of another model: it gives 1 x 64": (decoder("llama", width=32), LLAVA.projector),
    "this model takes 2 x 64": (QWEN3.model.with_keys({"n_deepstack_layers": 1}), QWEN3.projector),
    "type 'pixtral' is not supported": (LLAVA.model, LLAVA.projector.with_keys({"projector_type": "pixtral"})),
    "LLaVA 1.6": (LLAVA.model, LLAVA.projector.with_keys({"vision.image_grid_pinpoints": [16, 32]})),
    "is not a vision projector": (LLAVA.model, LLAVA.model),
    "is a vision projector. Give its language model": (LLAVA.projector, LLAVA.projector),
    "for sound": (LLAVA.model, replace(LLAVA.projector, keys={"audio.embedding_length": 8})),
    "no token '<start_of_image>'": (cases.DENSE["gemma3"], GEMMA3.projector),
    "no place for: 'mm.3.weight'": (
        LLAVA.model,
        replace(LLAVA.projector, tensors=LLAVA.projector.tensors | {"mm.3.weight": Tensor((4, 4))}),
    ),
    "embeds or ranks": (encoders.CASES["llama-two-way"], LLAVA.projector),
    "image_std' should be positive": (LLAVA.model, LLAVA.projector.with_keys({"vision.image_std": [0.0] * 3})),
    "A picture takes 16 tokens": (LLAVA.model.with_keys({"context_length": 16}), LLAVA.projector),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_does_not_fit_is_refused_by_name(cause, tmp_path):
    model, mmproj = Case(*REFUSED[cause], ()).write(tmp_path)
    with pytest.raises(GgmlcError, match=re.escape(cause)):
        ggmlc.compile(model, "cpu", tmp_path / "out", mmproj=mmproj)
    assert not (tmp_path / "out").exists()


def test_auto_needs_a_source_that_has_a_projector(case_file):
    with pytest.raises(GgmlcError, match="No projector was found"):
        ggmlc.inspect(case_file("llama"), mmproj="auto")
