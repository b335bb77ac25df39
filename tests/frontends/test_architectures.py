"""The traced graph against llama.cpp's logits, and that those logits depend on each feature."""

from dataclasses import replace

import msgspec
import pytest

from ggmlc.frontends.gguf.model_file import open_model
from ggmlc.frontends.models.architectures import ARCHITECTURES
from ggmlc.frontends.models.blocks.attention import Attention
from ggmlc.frontends.models.blocks.feed_forward import FeedForward
from ggmlc.frontends.models.blocks.rotary import Rotary
from ggmlc.frontends.models.blocks.wiring import Chain
from ggmlc.frontends.models.decoder import Decoder
from ggmlc.frontends.models.layers import pre_norm
from ggmlc.frontends.tracing import read_config
from ggmlc.ir import ops
from ggmlc.support.errors import GgmlcError, UnsupportedModelError
from tests.helpers import cases
from tests.helpers.graphs import interpreted, traced
from tests.helpers.tiny import Tensor

DESCRIBED = cases.ARCHITECTURES | cases.VARIANTS | cases.OTHERS


def error_of(path, name, lora=None):
    return cases.relative_error(interpreted(traced(path, lora)), cases.recorded(name))


def is_noticed(path, name):
    try:
        return error_of(path, name) > 0.1
    except GgmlcError:
        return True


def test_every_architecture_has_a_case():
    assert {model.architecture for model in DESCRIBED.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", cases.EVERY_CASE)
def test_the_interpreter_gives_llama_cpps_logits(case_file, case_lora, name):
    assert error_of(case_file(name), name, case_lora(name)) < cases.TOLERANCE


@pytest.mark.parametrize("name", DESCRIBED)
def test_dropping_any_key_or_tensor_shows(tmp_path, name):
    model, unnoticed = cases.EVERY_CASE[name], []
    for feature in model.features:
        dropped = model.with_keys({feature: None}) if feature in model.keys else model.with_tensors({feature: None})
        if not is_noticed(dropped.write(tmp_path / "dropped.gguf"), name):
            unnoticed.append(feature)
    assert unnoticed == []


def with_defaults(value, reset):
    """A copy of a description, in which each field that `reset(type, name)` picks has its default."""
    if isinstance(value, list | tuple):
        return [with_defaults(item, reset) for item in value]
    if isinstance(value, Chain):
        return type(value)(*with_defaults(value.blocks, reset))
    if not isinstance(value, msgspec.Struct):
        return value
    changed = {}
    for field in msgspec.structs.fields(value):
        own = getattr(value, field.name)
        resets = not field.required and own != field.default and reset(type(value), field.name)
        changed[field.name] = field.default if resets else with_defaults(own, reset)
    return type(value)(**changed)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_dropping_any_setting_of_a_block_shows(case_file, monkeypatch, architecture):
    describe, settings = ARCHITECTURES[architecture], set()
    names = [name for name, model in (DESCRIBED).items() if model.architecture == architecture]
    for name in names:
        with_defaults(describe(read_config(open_model(case_file(name)))), lambda *setting: settings.add(setting))

    def shows(dropped):
        reset = lambda config: with_defaults(describe(config), lambda *setting: setting == dropped)  # noqa: E731
        monkeypatch.setitem(ARCHITECTURES, architecture, reset)
        return any(is_noticed(case_file(name), name) for name in names)

    exempt = ("stream_divisor", "unused_tensors", "for_layers")  # no layer can be traced without the last
    assert [each for each in settings if each[1] not in exempt and not shows(each)] == []


@pytest.mark.parametrize("name", cases.ADAPTERS)
def test_dropping_the_adapter_shows(case_file, name):
    assert error_of(case_file(name), name) > 0.1


def test_experts_in_separate_tensors_equal_stacked_ones(tmp_path):
    model, separate = cases.MIXTRAL, {}
    for name, tensor in model.tensors.items():
        if "_exps" in name:
            matrices = enumerate(tensor.data(name))
            separate |= {name.replace("_exps", f".{i}"): Tensor(m.shape, values=m) for i, m in matrices} | {name: None}
    assert error_of(model.with_tensors(separate).write(tmp_path / "old.gguf"), "mixtral") < cases.TOLERANCE


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("smollm3", {"attention.rope_pattern": [True, True, True, False], "vocab_size": 272}),
        ("gpt-oss", {"rope.scaling.yarn_truncate": False, "rope.scaling.yarn_beta_fast": 32.0}),
        ("llama", {"ssm.state_size": 8, "pooling_type": 2**32 - 1, "attention.max_alibi_bias": 8.0}),
        ("gemma3", {"expert_count": 0, "expert_used_count": 0}),
        (
            "granite",
            {
                "deepstack_mapping": [-1, 0],
                "ssm.conv_kernel": 4,
                "ssm.state_size": 256,
                "expert_count": 0,
                "expert_used_count": 0,
            },
        ),
    ],
)
def test_keys_that_converters_write_and_llama_cpp_passes_over(tmp_path, name, keys):
    assert error_of(cases.EVERY_CASE[name].with_keys(keys).write(tmp_path / "model.gguf"), name) < cases.TOLERANCE


def test_a_new_architecture_can_bring_its_own_block(tmp_path, monkeypatch):
    """Here the block undoes a factor in the weights, so the model is still llama."""

    def rescale(scope, x):
        return ops.scaled(x, scope.keys.number("attention.output_scale"))

    def newcomer(config):
        return Decoder([pre_norm(Chain(Attention(Rotary(interleaved=True)), rescale), FeedForward())] * config.layers)

    tensors = {name: each for name, each in cases.LLAMA.tensors.items() if "attn_output" in name}
    doubled = {name: Tensor(each.shape, values=2 * each.data(name)) for name, each in tensors.items()}
    model = replace(cases.LLAMA, architecture="newcomer").with_keys({"attention.output_scale": 0.5})
    path = model.with_tensors(doubled).write(tmp_path / "new.gguf")
    with pytest.raises(UnsupportedModelError, match="'newcomer' is not supported"):
        traced(path)
    monkeypatch.setitem(ARCHITECTURES, "newcomer", newcomer)
    assert error_of(path, "llama") < cases.TOLERANCE


def test_a_tied_embedding_is_one_weight(case_file):
    nodes = traced(case_file("gemma")).nodes
    (lookup,) = (node for node in nodes if isinstance(node, ops.Embedding))
    assert nodes[-1].weight is lookup.weight


@pytest.mark.slow
def test_the_recording_is_what_llama_cpp_gives():
    from tests.helpers import llama

    for name in cases.EVERY_CASE:
        assert cases.relative_error(llama.case_logits(name), cases.recorded(name)) < cases.TOLERANCE, name
