"""Seeded GGUF models, written with the `gguf` package and without any of ggmlc's code."""

import zlib
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cache

import gguf
import numpy as np

Type = gguf.GGMLQuantizationType
SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "i n", "e r", "Ġ a", "o n", "r e", "a t", "e n", "o r", "e s"]
VOCABULARY = 256 + len(MERGES) + len(SPECIALS)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# For the types with offsets: which float16 of a block is its scale, and the multiple of it that centres the values.
_CENTRES = {
    Type.Q4_1: (0, -7.3),
    Type.Q5_1: (0, -15.3),
    Type.Q2_K: (40, 1.5),
    Type.Q4_K: (0, 7.5),
    Type.Q5_K: (0, 15.5),
}


class NewType(IntEnum):
    """The types that the `gguf` package cannot decode yet."""

    Q1_0, Q2_0, F8_E4M3 = 41, 42, 43


gguf.GGML_QUANT_SIZES.update({NewType.Q1_0: (128, 18), NewType.Q2_0: (64, 18), NewType.F8_E4M3: (1, 1)})


def new_blocks(name, shape, kind, deviation):
    random, (elements, size) = seeded(name), gguf.GGML_QUANT_SIZES[kind]
    blocks = random.randint(0, 256, (int(np.prod(shape)) // elements, size), np.uint8)
    if kind is NewType.F8_E4M3:
        blocks &= 0x9F  # of either sign, and up to 0.12
    else:
        blocks[:, :2] = (deviation * random.uniform(-1.3, 1.3, (len(blocks), 1))).astype(np.float16).view(np.uint8)
    return blocks.reshape(*shape[:-1], -1)


def seeded(name):
    # RandomState's streams are frozen, so recorded logits hold for every version of numpy.
    return np.random.RandomState(zlib.crc32(name.encode()))


@cache
def _block_pool(kind, deviation):
    """Random bytes are a valid block of any type. Keep those that look trained: centred, with this deviation."""
    blocks = seeded(kind.name).randint(0, 256, (1 << 15, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind is Type.NVFP4:
        blocks[:, :4] %= 16  # four independent scales are almost never all small
    with np.errstate(all="ignore"):
        if kind in _CENTRES:
            at, centre = _CENTRES[kind]
            halves = blocks.view(np.float16)
            halves[:, at + 1] = halves[:, at] * np.float16(centre)
        values = gguf.dequantize(blocks, kind)
        spread = values.std(axis=1)
        return blocks[(spread > deviation / 2) & (spread < deviation * 1.5) & (abs(values.mean(axis=1)) < spread / 2)]


def random_blocks(name, shape, kind, deviation):
    pool = _block_pool(kind, deviation)
    count = int(np.prod(shape)) // gguf.GGML_QUANT_SIZES[kind][0]
    return pool[seeded(name).randint(0, len(pool), count)].reshape(*shape[:-1], -1)


@dataclass(frozen=True)
class Tensor:
    shape: tuple
    mean: float = 0.0
    deviation: float | None = None  # by default what keeps activations near one
    kind: Type = Type.F32
    values: object = None

    def data(self, name):
        if self.values is not None:
            return np.asarray(self.values, np.float32)
        deviation = self.shape[-1] ** -0.5 if self.deviation is None else self.deviation
        if isinstance(self.kind, NewType):
            return new_blocks(name, self.shape, self.kind, deviation)
        if gguf.GGML_QUANT_SIZES[self.kind][0] > 1:
            return random_blocks(name, self.shape, self.kind, deviation)
        return gguf.quantize(seeded(name).normal(self.mean, deviation, self.shape).astype(np.float32), self.kind)


def gain(width):
    return Tensor((width,), 1.0, 0.3)


def bias(*shape):
    return Tensor(shape, 0.0, 0.5)


def vocabulary_keys():
    characters = list(gguf.vocab.bytes_to_unicode().values())
    tokens = [*characters, *(merge.replace(" ", "") for merge in MERGES), *SPECIALS]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIALS else 1 for token in tokens],
        "tokenizer.ggml.merges": MERGES,
        "tokenizer.ggml.bos_token_id": tokens.index("<s>"),
        "tokenizer.ggml.eos_token_id": tokens.index("</s>"),
        "tokenizer.chat_template": TEMPLATE,
    }


@dataclass(frozen=True)
class Model:
    """`keys` lie under the architecture's name, and `general` are whole keys. A value of None leaves one out."""

    architecture: str
    keys: dict
    tensors: dict
    general: dict = field(default_factory=vocabulary_keys)
    features: tuple = ()  # the keys and tensors whose absence must show in the logits

    def with_keys(self, keys, feature=True):
        return replace(self, keys=self.keys | keys, features=self.features + (tuple(keys) if feature else ()))

    def with_general(self, keys):
        return replace(self, general=self.general | keys)

    def with_tensors(self, tensors, feature=True):
        """A name that starts with `blk.*` stands for that tensor in every layer."""
        layers = range(self.keys["block_count"])
        named = {name.replace("*", str(i)): tensor for name, tensor in tensors.items() for i in layers}
        features = tuple(name for name, tensor in tensors.items() if feature and tensor)
        return replace(self, tensors=self.tensors | named, features=self.features + features)

    def quantized(self, *kinds):
        """With the matrices in these types, by turns."""
        floats = ("bias", "ffn_gate_inp", "conv1d", "token_types", "position_embd")  # as llama.cpp leaves them
        matrices = [
            name for name, t in self.tensors.items() if t and len(t.shape) > 1 and not any(map(name.count, floats))
        ]
        changed = {name: replace(self.tensors[name], kind=kinds[i % len(kinds)]) for i, name in enumerate(matrices)}
        return replace(self, tensors=self.tensors | changed)

    def write(self, path, **writer_options):
        writer = gguf.GGUFWriter(path, self.architecture, **writer_options)
        for key, value in ({f"{self.architecture}.{k}": v for k, v in self.keys.items()} | self.general).items():
            if key == "general.alignment":
                writer.add_custom_alignment(value)
            elif type(value) is int:
                writer.add_uint32(key, value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            if tensor:
                writer.add_tensor(name, tensor.data(name), raw_dtype=tensor.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def decoder(architecture, *, width=64, heads=4, cached_heads=2, head_size=None, hidden=96, layers=2, tied=False):
    """A plain llama decoder under any architecture's name."""
    size = head_size or width // heads
    keys = {
        "block_count": layers,
        "context_length": 4096,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": cached_heads,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }
    tensors = {
        "token_embd.weight": Tensor((VOCABULARY, width)),
        "output_norm.weight": gain(width),
        "output.weight": None if tied else Tensor((VOCABULARY, width)),
        "blk.*.attn_norm.weight": gain(width),
        "blk.*.attn_q.weight": Tensor((heads * size, width)),
        "blk.*.attn_k.weight": Tensor((cached_heads * size, width)),
        "blk.*.attn_v.weight": Tensor((cached_heads * size, width)),
        "blk.*.attn_output.weight": Tensor((width, heads * size)),
        "blk.*.ffn_norm.weight": gain(width),
        "blk.*.ffn_gate.weight": Tensor((hidden, width)),
        "blk.*.ffn_up.weight": Tensor((hidden, width)),
        "blk.*.ffn_down.weight": Tensor((width, hidden)),
    }
    return Model(architecture, keys, {}).with_tensors(tensors, feature=False)
