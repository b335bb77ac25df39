"""Files as Ollama and other converters write them give the logits and the ids of llama.cpp's own conversions."""

from dataclasses import replace

import pytest

import ggmlc
from ggmlc.artifact.options import Options
from ggmlc.driver.source import SourceModel
from ggmlc.frontends.gguf.model_file import open_model
from ggmlc.support.errors import GgmlcError, UnsupportedModelError
from ggmlc.targets import get_target
from tests.helpers import cases
from tests.helpers.graphs import interpreted
from tests.helpers.tiny import Tensor, vocabulary_keys

TOWER = {"v.blk.0.attn_q.weight": Tensor((8, 8)), "mm.projection.weight": Tensor((8, 8))}
TOWER_KEYS = {"vision.block_count": 1, "vision.attention.head_count": 2, "image_token_id": 5}


def source_of(model, folder):
    return SourceModel.for_target(open_model(model.write(folder / "model.gguf")), get_target("cpu"), Options())


def as_ollama(name, architecture=None, keys=None, renamed=None, more=None):
    """A case with some keys and tensors spelled otherwise. `renamed` maps parts of either's names."""
    model = cases.EVERY_CASE[name]

    def spelled(named):
        for old, new in (renamed or {}).items():
            named = {key.replace(old, new): value for key, value in named.items()}
        return named

    fixed = {key: tensor and replace(tensor, values=tensor.data(key)) for key, tensor in model.tensors.items()}
    own, tensors = spelled(model.keys) | (keys or {}), spelled(fixed) | (more or {})
    return name, replace(model, architecture=architecture or model.architecture, keys=own, tensors=tensors)


DIALECTS = {
    "ollama create": as_ollama("llama-tied-odd-heads", keys={"attention.head_dim": 24, "rope.dimension_count": 16}),
    "gemma3 1B": as_ollama(
        "gemma3", keys={"rope.local.freq_base": 1e4}, renamed={"rope.freq_base": "rope.global.freq_base"}
    ),
    "gemma3 with its tower": as_ollama("gemma3", keys=TOWER_KEYS | {"mm.tokens_per_image": 256}, more=TOWER),
    "gemma4": as_ollama(
        "gemma4-moe",
        keys=TOWER_KEYS | {"audio.block_count": 1},
        renamed={"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
        more=TOWER | {"a.conv.weight": Tensor((8, 8))},
    ),
    "gptoss": as_ollama(
        "gpt-oss",
        "gptoss",
        {"rope.scaling.type": None},
        {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"},
    ),
    "mistral-small": as_ollama(
        "mistral3",
        keys={"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0, "rope.scaling.mscale": 1.0}
        | {"spatial_merge_size": 2, "image_token_index": 10, "mm.projector_bias": False},
        renamed={"yarn_log_multiplier": "mscale_all_dim", "attention.temperature_scale": "rope.scaling_beta"},
        more=TOWER,
    ),
    "qwen3.5": as_ollama(
        "qwen35moe",
        keys=TOWER_KEYS
        | {"attention.head_count_kv": [0, 2, 0, 2], "full_attention_interval": None, "ssm.v_head_reordered": True}
        | {"rope.dimension_sections": [3, 0, 1], "mrope_sections": [3, 0, 1], "rope.mrope_interleaved": True}
        | {"norm_top_k_prob": True, "rope.scaling.type": "default"},
        renamed={"ssm_dt.bias": "ssm_dt"},
        more=TOWER | {"mtp.fc.weight": Tensor((8, 8))},
    ),
    "olmo3": as_ollama("olmo3", "olmo3"),
    "lfm2": as_ollama("lfm2", keys={"feed_forward_length": 12288}, renamed={"token_embd_norm": "output_norm"}),
    "nemotron": as_ollama("nemotron_h_moe", renamed={"latent_down": "latent_in", "latent_up": "latent_out"}),
    "qwen2vl with an output bias": as_ollama("qwen2vl", more={"output.bias": Tensor((272,), 0.0, 1.0)}),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_logits_are_those_of_llama_cpps_own_file(tmp_path, dialect):
    name, model = DIALECTS[dialect]
    source = source_of(model, tmp_path)
    assert cases.relative_error(interpreted(source.program.main), cases.recorded(name)) < cases.TOLERANCE
    assert any("reads only text" in note for note in source.notes) == (TOWER.keys() <= model.tensors.keys())


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("mistral3", {"rope.scaling.beta_fast": 0.1}, {"rope.scaling.yarn_beta_fast": 0.1}),
        ("qwen3moe", {"norm_top_k_prob": False}, None),
        ("qwen35", {"ssm.v_head_reordered": False}, None),
    ],
)
def test_a_key_of_ollamas_can_change_the_answers(tmp_path, name, theirs, ours):
    logits = interpreted(source_of(cases.CASES[name].with_keys(theirs), tmp_path).program.main)
    assert cases.relative_error(logits, cases.recorded(name)) > 0.05
    if ours:
        assert (logits == interpreted(source_of(cases.CASES[name].with_keys(ours), tmp_path).program.main)).all()


def test_gemma3_gets_what_ollamas_engine_assumes(tmp_path):
    def frequencies(layers, keys):
        bare = {"rope.freq_base": None, "rope.scaling.factor": None, "rope.scaling.type": None}
        graph = source_of(cases.gemma3(layers).with_keys(bare | keys), tmp_path).program.main
        return {node.frequencies for node in graph.nodes if node.kind_name == "RotaryTable"}, graph.result.kind_name

    theirs = {"mm.tokens_per_image": 256, "attention.layer_norm_rms_epsilon": None}
    assert frequencies(34, theirs) == frequencies(34, {"rope.freq_base": 1e6, "rope.scaling.factor": 8.0})
    assert frequencies(26, theirs | {"final_logit_softcapping": 30.0}) == frequencies(26, {"rope.freq_base": 1e6})


def test_an_unknown_key_is_refused_until_it_is_named(cli, tmp_path):
    path = cases.LLAMA.with_keys({"attention.novelty": 2, "rope.novelty": 3}).write(tmp_path / "model.gguf")
    with pytest.raises(UnsupportedModelError, match=r"'llama.rope.novelty'.*--ignore-key"):
        ggmlc.export_ir(path, tmp_path / "out", ignore_key="attention.novelty")
    with pytest.raises(GgmlcError, match=r"has no key 'rope.novlety'"):
        ggmlc.export_ir(path, tmp_path / "out", ignore_key=["rope.novlety"])
    result = cli(
        "export-ir", path, "-o", "out", "--ignore-key", "llama.attention.novelty", "--ignore-key", "rope.novelty"
    )
    assert result.returncode == 0, result.stderr
    assert ggmlc.verify(tmp_path / "out").verdict == "match"


def with_specials(model, *specials, **keys):
    tokens = [*vocabulary_keys()["tokenizer.ggml.tokens"][: -len(specials)], *specials]
    return model.with_general({f"tokenizer.ggml.{key}": value for key, value in {"tokens": tokens, **keys}.items()})


PIECES = ["<unk>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁user", "us", "er", "user", "▁user"]
PIECES += ["<start_of_turn>", "a", "b", "c"]
SENTENCE_PIECE = {"model": "llama", "pre": None, "tokens": PIECES, "bos_token_id": 1, "eos_token_id": 2}
SENTENCE_PIECE |= {"token_type": [2, 3, 3] + [6] * 256 + [1] * 13, "merges": ["u s", "e r", "us er", "▁ user"]}
LLAMA3 = ("<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>")


@pytest.mark.parametrize(
    ("model", "wrong", "right", "title"),
    [
        (with_specials(cases.LLAMA, *LLAMA3), {"pre": None}, {"pre": "llama-bpe"}, "Llama 3"),
        (with_specials(cases.LLAMA, *LLAMA3), {"pre": "default"}, {"pre": "llama-bpe"}, "Llama 3"),
        (cases.QWEN3, {"pre": None}, {"pre": "qwen2"}, "Qwen"),
        (cases.gemma4(), SENTENCE_PIECE | {"pre": "gemma4"}, SENTENCE_PIECE | {"model": "gemma4"}, "Gemma 4"),
        (cases.gemma3(), SENTENCE_PIECE, SENTENCE_PIECE | {"add_space_prefix": False}, "Gemma"),
    ],
    ids=["no-pre", "default-pre", "qwen", "gemma4", "gemma3"],
)
def test_a_well_known_vocabulary_is_mended(tmp_path, model, wrong, right, title):
    def exported(keys, folder):
        path = model.with_general({f"tokenizer.ggml.{k}": v for k, v in keys.items()}).write(
            tmp_path / f"{folder}.gguf"
        )
        artifact = ggmlc.export_ir(path, tmp_path / folder)
        return (
            artifact.manifest.files["openvino_tokenizer.bin"],
            artifact.manifest.files["openvino_tokenizer.xml"],
            artifact.notes,
        )

    (*mended, notes), (*sound, no_notes) = exported(wrong, "wrong"), exported(right, "right")
    assert mended == sound
    assert (len(notes), f"vocabulary of {title}," in notes[0], no_notes) == (1, True, ())


def test_an_unknown_vocabulary_without_a_rule_is_said_to_be_doubtful(tmp_path):
    (note,) = source_of(cases.LLAMA.with_general({"tokenizer.ggml.pre": None}), tmp_path).notes
    assert "llama.cpp's default" in note
