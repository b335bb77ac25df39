"""The network from token ids to text.

It keeps SentencePiece's leading space, because GenAI and Model Server decode each line of a stream afresh.
"""

from pathlib import Path

import numpy as np

from ggmlc.tokenizer.openvino.network import ROWS_OF_STRINGS, STRINGS, TextNetwork
from ggmlc.tokenizer.spelling import decoded_texts
from ggmlc.tokenizer.vocabulary import Kind, Vocabulary


def detokenizer_network(vocabulary: Vocabulary) -> TextNetwork:
    net = TextNetwork("detokenizer", vocabulary)
    ids = net.convert(net.parameter("input_ids", "i64", [None, None]), "i32")
    # GenAI empties this list for skip_special_tokens=False. An id past the last keeps it from starting empty.
    hidden = net.integers([*np.flatnonzero(vocabulary.kinds == Kind.CONTROL).tolist(), vocabulary.size])
    texts = net.strings(decoded_texts(vocabulary))
    *edges, data = net.extension("VocabDecoder", [ids, *texts, hidden], ROWS_OF_STRINGS, skip_tokens="")
    strings = [*net.extension("FuzeRagged", edges, STRINGS[:2]), data]
    # Streamers wait while the text ends in a replacement character.
    strings = net.extension("UTF8Validate", strings, STRINGS, replace_mode=True)
    net.result("string_output", net.op("StringTensorPack", 15, *strings, element="string"))
    return net


def read_token_texts(folder: Path) -> tuple[list[bytes], list[int]]:
    """From a saved network: what each token adds to a text, and the ids of the control tokens, which add nothing."""
    from xml.etree import ElementTree

    net = ElementTree.parse(folder / "openvino_detokenizer.xml")
    data = (folder / "openvino_detokenizer.bin").read_bytes()
    (decoder,) = net.iterfind("layers/layer[@type='VocabDecoder']")

    def constant(port: int) -> bytes:
        (edge,) = net.iterfind(f"edges/edge[@to-layer='{decoder.get('id')}'][@to-port='{port}']")
        (place,) = net.iterfind(f"layers/layer[@id='{edge.get('from-layer')}']/data")
        return data[(start := int(place.attrib["offset"])) : start + int(place.attrib["size"])]

    texts = constant(3)
    begins, ends, hidden = (np.frombuffer(constant(port), np.int32).tolist() for port in (1, 2, 4))
    return [texts[begin:end] for begin, end in zip(begins, ends, strict=True)], hidden[:-1]
