"""The tiny models that embed or rank, and whose results llama.cpp has recorded."""

import string
from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.helpers import cases
from tests.helpers.parts import attention_biases, qk_norms, without
from tests.helpers.tiny import VOCABULARY, Tensor, Type, bias, decoder, gain, seeded, vocabulary_keys

SEQUENCES = [seeded(f"text {length}").randint(0, VOCABULARY - 4, length).tolist() for length in (24, 1, 7, 22, 13)]
RECORDING = Path(__file__).parents[1] / "data" / "llama_cpp_pooled.npz"
MEAN, FIRST, LAST, RANK = range(1, 5)
CONTEXT = 64
RANK_TEMPLATE = "<|im_start|>Query: {query}\nText: {document}<|im_end|>\n"


def word_piece_keys():
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *characters, *(f"▁{each}" for each in characters)]
    tokens += [f"▁{first}{second}" for first in "stabcw" for second in string.ascii_lowercase]
    roles = {"padding": 0, "unknown": 1, "bos": 2, "seperator": 3, "mask": 0}
    keys = {"model": "bert", "tokens": tokens[:VOCABULARY], "token_type": [3] * 4 + [1] * (VOCABULARY - 4)}
    keys |= {"token_type_count": 2} | {f"{role}_token_id": token for role, token in roles.items()}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _norms(*names):
    return {f"{name}.weight": gain(64) for name in names} | {f"{name}.bias": bias(64) for name in names}


def _encoder(architecture, **shape):
    keys = {"context_length": CONTEXT, "attention.causal": False, "pooling_type": MEAN}
    keys |= {"attention.layer_norm_rms_epsilon": None, "attention.layer_norm_epsilon": 1e-5}
    return decoder(architecture, cached_heads=4, tied=True, **shape).with_keys(keys, feature=False)


def _bert_like(architecture):
    model = replace(_encoder(architecture), general=word_piece_keys())
    model = model.with_tensors(without("attn_norm", "ffn_norm") | {"output_norm.weight": None})
    norms = _norms("token_embd_norm", "blk.*.attn_output_norm", "blk.*.layer_output_norm")
    return model.with_tensors(norms | {"token_types.weight": Tensor((2, 64))})


def _fused():
    return without("attn_q", "attn_k", "attn_v") | {"blk.*.attn_qkv.weight": Tensor((192, 64), deviation=0.2)}


def bert():
    biases = {"blk.*.attn_output.bias": bias(64), "blk.*.ffn_up.bias": bias(96), "blk.*.ffn_down.bias": bias(64)}
    model = _bert_like("bert").with_tensors(without("ffn_gate") | attention_biases(64, 64), feature=False)
    return model.with_tensors(biases | {"position_embd.weight": Tensor((CONTEXT, 64))})


def modern_bert():
    model = _encoder("modern-bert", layers=4).with_tensors(without("ffn_gate") | _fused(), feature=False)
    tensors = {"token_embd_norm.weight": gain(64), "blk.*.ffn_up.weight": Tensor((192, 64))}
    model = model.with_tensors(tensors).with_tensors({"blk.0.attn_norm.weight": None})
    keys = {"attention.sliding_window": 6, "rope.freq_base": 500.0, "rope.freq_base_swa": 3.0}
    return model.with_keys(keys).with_general({"tokenizer.ggml.pre": "modern-bert"} | _FRAMED)


def gemma_embedding():
    model = replace(cases.DENSE["gemma3"], architecture="gemma-embedding", features=())
    keys = {"attention.causal": False, "pooling_type": MEAN, "final_logit_softcapping": None}
    keys |= {"dense_2_feat_in": 64, "dense_2_feat_out": 96, "dense_3_feat_in": 96, "dense_3_feat_out": 64}
    tensors = {"dense_2.weight": Tensor((96, 64)), "dense_3.weight": Tensor((64, 96))}
    return model.with_keys(keys, feature=False).with_keys({"attention.sliding_window": 5}).with_tensors(tensors)


def _classifier(model, *, hidden=True):
    tensors = {"cls.output.weight": Tensor((1, 64), deviation=0.4), "cls.output.bias": Tensor((1,), values=[1.5])}
    model = replace(model, features=()).with_keys({"pooling_type": None}, feature=False)
    return model.with_tensors(tensors | ({"cls.weight": Tensor((64, 64))} if hidden else {}))


def qwen3_ranker():
    """GenAI looks "yes" and "no" up, though it needs neither for this model."""
    words = vocabulary_keys()
    tokens = [{"or": "no", "es": "yes"}.get(token, token) for token in words["tokenizer.ggml.tokens"]]
    general = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": words["tokenizer.ggml.merges"][:-2]}
    keys = {"pooling_type": RANK, "classifier.output_labels": ["yes", "no"]}
    model = QWEN3.with_keys(keys, feature=False).with_tensors({"cls.output.weight": Tensor((2, 64))})
    return model.with_general(general | {"tokenizer.chat_template.rerank": RANK_TEMPLATE})


_FRAMED = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.add_eos_token": True}
QWEN3 = decoder("qwen3").with_tensors(qk_norms(16), feature=False)
MODERN_RANKER = _classifier(modern_bert()).with_tensors({"cls.norm.weight": gain(64)})

EMBEDDERS = {
    "bert": bert(),
    "nomic-bert": _bert_like("nomic-bert").with_tensors(_fused(), False).with_keys({"rope.freq_base": 3.0}),
    "modern-bert": modern_bert().with_keys({"pooling_type": FIRST}),
    "gemma-embedding": gemma_embedding(),
    "qwen3-embedding": QWEN3.with_keys({"pooling_type": LAST}).with_general({"tokenizer.ggml.add_eos_token": True}),
}
RANKERS = {
    "bert-ranker": _classifier(bert()).with_tensors({"cls.bias": bias(64)}),
    "modern-bert-ranker": MODERN_RANKER,
    "qwen3-ranker": qwen3_ranker(),
}
MAIN_CASES = EMBEDDERS | RANKERS  # they have every block between them
RANKERS |= {
    "bert-linear-ranker": _classifier(bert(), hidden=False),
    "modern-bert-first-ranker": MODERN_RANKER.with_keys(
        {"classifier.pooling_type": FIRST, "classifier.activation": "tanh"}
    ),
}
CASES = (
    MAIN_CASES
    | RANKERS
    | {
        "bert-Q8_0": replace(bert(), features=()).quantized(Type.Q8_0),
        "modern-bert-silu": replace(modern_bert(), features=()).with_keys({"hidden_activation": "silu"}),
        "llama-two-way": cases.LLAMA.with_keys({"pooling_type": MEAN, "attention.causal": False}),
    }
)


def recorded(name):
    with np.load(RECORDING) as results:
        return results[name]


def error(name, results):
    """Of a graph's own results. A decoder's logit is compared with llama.cpp's probability as a logit."""
    expected = recorded(name)
    if name not in RANKERS:
        return cases.relative_error(results, expected)
    expected = np.log(expected / (1 - expected)) if name.startswith("qwen3") else expected
    return float(abs(results - expected).max() / np.sqrt(np.square(expected).mean()))
