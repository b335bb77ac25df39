"""Tiny models whose answers are known beforehand."""

import numpy as np

from tests.helpers.tiny import TEMPLATE, VOCABULARY, Tensor, decoder, vocabulary_keys

WIDTH = 64
CONTROL, MARKER = 3, 4


def scripted(successors, first, added=None, template=TEMPLATE, keys=None):
    """Its layers add nothing, so each token decides the next. Tokens are named by their text.

    `successors` gives a token's logits for the next, and `first` gives those after every other token.
    """
    general, added = vocabulary_keys(), added or {}
    tokens = [*general["tokenizer.ggml.tokens"], *added]
    embedding, output = np.zeros((2, len(tokens), WIDTH))
    embedding[:, 0] = 1
    for step, (token, logits) in enumerate([(None, first), *successors.items()]):
        if token is not None:
            embedding[tokens.index(token)] = np.eye(WIDTH)[step]
        for following, logit in logits.items():
            output[tokens.index(following), step] = logit / WIDTH**0.5
    tensors = {
        "token_embd.weight": Tensor(embedding.shape, values=embedding),
        "output.weight": Tensor(output.shape, values=output),
        "output_norm.weight": Tensor((WIDTH,), values=np.ones(WIDTH)),
        "blk.*.attn_output.weight": Tensor((WIDTH, WIDTH), values=np.zeros((WIDTH, WIDTH))),
        "blk.*.ffn_down.weight": Tensor((WIDTH, 96), values=np.zeros((WIDTH, 96))),
    }
    general |= {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": general["tokenizer.ggml.token_type"][:VOCABULARY] + list(added.values()),
        "tokenizer.chat_template": template,
    }
    return decoder("llama", layers=1).with_tensors(tensors).with_general(general | (keys or {}))


def saying(*answer, control=(), unsaid=(), template=TEMPLATE):
    """It gives these distinct texts to any prompt, each as one token."""
    known = vocabulary_keys()["tokenizer.ggml.tokens"]
    added = {text: CONTROL if text in control else MARKER for text in (*answer, *unsaid) if text not in known}
    successors = {token: {following: 30} for token, following in zip(answer, [*answer[1:], "</s>"], strict=True)}
    return scripted(successors, {answer[0]: 30}, added, template)
