"""ollama://name:tag, from a store that the tests lay out as Ollama does."""

import hashlib
import json

import pytest

import ggmlc
from ggmlc.support.errors import GgmlcError
from ggmlc.support.openvino_library import genai
from tests.helpers import cases, projectors

GO_TEMPLATE = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
SYSTEM = 'Say "yes" {{ or }} {% no %}\\ é.\nThat is undefined.'


@pytest.fixture
def store(tmp_path, monkeypatch):
    root = tmp_path / "store"
    (root / "blobs").mkdir(parents=True)
    monkeypatch.setenv("OLLAMA_MODELS", str(root))
    monkeypatch.chdir(tmp_path)

    def add(path, model=cases.LLAMA, **texts):
        layers = []
        for kind, content in {"model": model, **texts}.items():
            data = content.encode() if isinstance(content, str) else content.write(tmp_path / "part").read_bytes()
            digest = hashlib.sha256(data).hexdigest()
            (root / "blobs" / f"sha256-{digest}").write_bytes(data)
            layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
        (manifest := root / "manifests" / path).parent.mkdir(parents=True, exist_ok=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return manifest

    return add


@pytest.mark.parametrize(
    ("path", "typed", "folder"),
    [
        ("registry.ollama.ai/library/llama3.2/1b", "llama3.2:1B", "llama3.2-1b"),
        ("registry.ollama.ai/library/tiny/latest", "tiny", "tiny"),
        ("registry.ollama.ai/someone/tiny/q4", "someone/tiny:q4", "tiny-q4"),
        ("hf.co/owner/Repo-GGUF/Q4_K_M", "hf.co/owner/Repo-GGUF:Q4_K_M", "Repo-GGUF-Q4_K_M"),
    ],
)
def test_a_model_is_found_and_names_its_folder(store, path, typed, folder):
    store(path)
    artifact = ggmlc.export_ir(f"ollama://{typed}")
    assert artifact.path.name.lower() == f"{folder}-openvino".lower()
    assert ggmlc.inspect(f"ollama://{typed}").layers == 2


@pytest.mark.parametrize("own_template", [True, False])
@pytest.mark.slow
def test_the_system_prompt_and_the_parameters_become_defaults(store, own_template):
    parameters = {
        "temperature": 0.6,
        "top_k": 20,
        "num_ctx": 512,
        "num_predict": -1,
        "stop": ["<s>", "User:"],
        "other": 1,
    }
    model = cases.LLAMA if own_template else cases.LLAMA.with_general({"tokenizer.chat_template": None})
    store(
        "registry.ollama.ai/library/tiny/latest",
        model,
        system=SYSTEM,
        template=GO_TEMPLATE,
        params=json.dumps(parameters),
    )
    artifact = ggmlc.compile("ollama://tiny", "cpu")
    assert (artifact.manifest.limits.context, artifact.notes, ggmlc.verify(artifact).verdict) == (512, (), "match")
    pipeline = genai.LLMPipeline(artifact.path, "CPU")
    config, render = pipeline.get_generation_config(), pipeline.get_tokenizer().apply_chat_template
    assert (round(config.temperature, 3), config.top_k, config.stop_strings) == (0.6, 20, {"User:"})
    assert model.general["tokenizer.ggml.bos_token_id"] in config.stop_token_ids
    question, rest = (
        {"role": "user", "content": "Hi"},
        "<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n",
    )
    assert render([question], True) == f"<|im_start|>system\n{SYSTEM}{rest}"
    assert render([{"role": "system", "content": "Own"}, question], True) == f"<|im_start|>system\nOwn{rest}"
    assert str(ggmlc.load(artifact).generate("Hi", max_tokens=3)) == str(
        ggmlc.load(artifact).generate("Hi", max_tokens=3)
    )


def test_its_projector_is_found_or_mentioned(store):
    model, projector, _ = projectors.CASES["llava"]
    store("registry.ollama.ai/library/llava/latest", model, projector=projector)
    assert "--mmproj auto" in ggmlc.inspect("ollama://llava").notes[-1]
    assert ggmlc.compile("ollama://llava", "cpu", mmproj="auto").manifest.vision.projector == "mlp"


def test_its_adapter_is_applied(store):
    store("registry.ollama.ai/library/tuned/latest", cases.CASES["lora-llama"], adapter=cases.ADAPTERS["lora-llama"])
    logits = ggmlc.load(ggmlc.export_ir("ollama://tuned")).logits(cases.TOKENS)
    assert cases.relative_error(logits, cases.recorded("lora-llama")) < cases.TOLERANCE


@pytest.mark.parametrize(
    ("typed", "change", "cause"),
    [
        ("ollama://other", None, "has no 'other'.*ollama pull"),
        ("ollama://../../tiny", None, "not the name of a model"),
        ("tiny:latest", None, "write 'ollama://tiny:latest'"),
        ("ollama://tiny", lambda text: text[:30], "damaged"),
        ("ollama://tiny", lambda text: text.replace("sha256:", "sha256:../"), "damaged"),
        ("ollama://tiny", lambda text: text.replace("image.model", "image.tensor"), "has no GGUF file"),
    ],
)
def test_what_cannot_be_found_is_named(store, typed, change, cause):
    manifest = store("registry.ollama.ai/library/tiny/latest")
    manifest.write_text((change or str)(manifest.read_text()))
    with pytest.raises(GgmlcError, match=cause):
        ggmlc.inspect(typed)
