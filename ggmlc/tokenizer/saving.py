"""Writes the tokenizer's files."""

from pathlib import Path

from ggmlc.support.json_files import write_json
from ggmlc.tokenizer.chat_template import TEMPLATE_FILE, saved_template
from ggmlc.tokenizer.files import PORTABILITY_KEY, TOKENIZER_CONFIG, TOKENIZER_JSON, Portability
from ggmlc.tokenizer.openvino.detokenizer_network import detokenizer_network
from ggmlc.tokenizer.openvino.tokenizer_network import tokenizer_network
from ggmlc.tokenizer.portable.document import tokenizer_json
from ggmlc.tokenizer.vocabulary import SentencePiece, Unigram, Vocabulary, WordPiece


def save_tokenizer(vocabulary: Vocabulary, folder: Path, context: int | None = None, *, portable: bool = False) -> None:
    """Every folder gets the networks for OpenVINO GenAI. A `portable` one can also be used without OpenVINO."""
    for build in (tokenizer_network, detokenizer_network):
        network = build(vocabulary)
        (folder / f"openvino_{network.name}.xml").write_bytes(network.xml())
        network.data.write(folder / f"openvino_{network.name}.bin")
    ids = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos, "pad_token": vocabulary.padding}
    roles = {role: token for role, token in ids.items() if token is not None}
    texts = {role: vocabulary.tokens[token].decode(errors="replace") for role, token in roles.items()}
    model = vocabulary.model
    prefixed = isinstance(model, WordPiece) or (isinstance(model, SentencePiece | Unigram) and model.space_prefix)
    portability = {PORTABILITY_KEY: _save_json(vocabulary, folder)} if portable else {}
    write_json(folder / TOKENIZER_CONFIG, {**texts, "add_prefix_space": prefixed, **portability})
    numbers = {f"{role}_id": token for role, token in roles.items()}
    length = {"max_length": context} if context else {}
    write_json(
        folder / "generation_config.json",
        {**numbers, "eos_token_id": vocabulary.stop_tokens, **length, **vocabulary.generation},
    )
    if template := saved_template(vocabulary):
        (folder / TEMPLATE_FILE).write_bytes(template.encode())


def _save_json(vocabulary: Vocabulary, folder: Path) -> Portability:
    document = tokenizer_json(vocabulary)
    if not document.exact:
        return Portability.IMPOSSIBLE
    (folder / TOKENIZER_JSON).write_bytes(document.data)
    return Portability.EXACT
