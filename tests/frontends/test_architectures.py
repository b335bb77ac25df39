"""The traced graph against llama.cpp's logits, and that those logits depend on each feature."""

from dataclasses import fields, replace

import pytest

from ggmlc.frontends.models.architectures import ARCHITECTURES, Architecture
from ggmlc.ir import ops
from ggmlc.support.errors import GgmlcError, UnsupportedModelError
from tests.helpers import cases
from tests.helpers.graphs import interpreted, traced
from tests.helpers.tiny import Tensor


def error_of(path, name, lora=None):
    return cases.relative_error(interpreted(traced(path, lora)), cases.recorded(name))


def is_noticed(path, name):
    try:
        return error_of(path, name) > 0.1
    except GgmlcError:
        return True


def test_every_architecture_has_a_case():
    assert {model.architecture for model in cases.ARCHITECTURES.values()} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", cases.CASES)
def test_the_interpreter_gives_llama_cpps_logits(case_file, case_lora, name):
    assert error_of(case_file(name), name, case_lora(name)) < cases.TOLERANCE


@pytest.mark.parametrize("name", cases.ARCHITECTURES | cases.VARIANTS)
def test_dropping_any_key_or_tensor_shows(tmp_path, name):
    model, unnoticed = cases.CASES[name], []
    for feature in model.features:
        dropped = model.with_keys({feature: None}) if feature in model.keys else model.with_tensors({feature: None})
        if not is_noticed(dropped.write(tmp_path / "dropped.gguf"), name):
            unnoticed.append(feature)
    assert unnoticed == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_dropping_any_field_of_a_record_shows(case_file, monkeypatch, architecture):
    record, unnoticed = ARCHITECTURES[architecture], []
    names = [
        name for name, model in (cases.ARCHITECTURES | cases.VARIANTS).items() if model.architecture == architecture
    ]
    for field in fields(Architecture):
        if getattr(record, field.name) != field.default and field.name != "stream_divisor":
            monkeypatch.setitem(ARCHITECTURES, architecture, replace(record, **{field.name: field.default}))
            if not any(is_noticed(case_file(name), name) for name in names):
                unnoticed.append(field.name)
    assert unnoticed == []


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
        ("granite", {"ssm.conv_kernel": 4, "ssm.state_size": 256, "expert_count": 0, "expert_used_count": 0}),
    ],
)
def test_keys_that_converters_write_and_llama_cpp_passes_over(tmp_path, name, keys):
    assert error_of(cases.CASES[name].with_keys(keys).write(tmp_path / "model.gguf"), name) < cases.TOLERANCE


def test_a_new_llama_variant_is_one_line(tmp_path, monkeypatch):
    path = replace(cases.LLAMA, architecture="newcomer").write(tmp_path / "new.gguf")
    with pytest.raises(UnsupportedModelError, match="'newcomer' is not supported"):
        traced(path)
    monkeypatch.setitem(ARCHITECTURES, "newcomer", Architecture(interleaved_rotary=True))
    assert error_of(path, "llama") < cases.TOLERANCE


def test_a_tied_embedding_is_one_weight(case_file):
    nodes = traced(case_file("gemma")).nodes
    (lookup,) = (node for node in nodes if isinstance(node, ops.Embedding))
    assert nodes[-1].weight is lookup.weight


@pytest.mark.slow
def test_the_recording_is_what_llama_cpp_gives():
    from tests.helpers import llama

    for name in cases.CASES:
        assert cases.relative_error(llama.case_logits(name), cases.recorded(name)) < cases.TOLERANCE, name
