"""What the tokenizer's and the detokenizer's networks share."""

from collections.abc import Sequence

import numpy as np

from ggmlc.artifact.datafile import DataFile
from ggmlc.formats.openvino_ir import Attribute, Network, Port
from ggmlc.support.strings import Strings
from ggmlc.tokenizer.vocabulary import Vocabulary

# The element types of the ports that make up one value of OpenVINO's tokenizer ops.
STRINGS = ("i32", "i32", "u8")  # begins, ends, bytes
ROWS_OF_STRINGS = ("i32", "i32", *STRINGS)  # where each row begins and ends among the strings, then the strings
ROWS_OF_IDS = ("i32", "i32", "i32")


class TextNetwork(Network):
    def __init__(self, name: str, vocabulary: Vocabulary) -> None:
        super().__init__(name, DataFile())
        ids = {"bos_token_id": vocabulary.bos, "eos_token_id": vocabulary.eos, "pad_token_id": vocabulary.padding}
        self.runtime_info.update({key: token for key, token in ids.items() if token is not None})
        # Without a version GenAI ignores add_special_tokens and its other options.
        self.runtime_info["openvino_tokenizers_version"] = "2026.4.1"

    def extension(
        self, kind: str, inputs: Sequence[Port], elements: Sequence[str], **attributes: Attribute
    ) -> list[Port]:
        """Add an op of the openvino-tokenizers library."""
        return self.layer(kind, "extension", inputs, elements, attributes)

    def integers(self, values: int | Sequence[int]) -> Port:
        return self.constant(values, np.int32)

    def text(self, text: str | bytes) -> Port:
        return self.constant(np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8))

    def strings(self, strings: Strings) -> list[Port]:
        return [self.constant(strings.begins), self.constant(strings.ends), self.text(strings.data)]
