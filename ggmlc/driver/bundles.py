"""Gives a model the defaults that Ollama's store keeps beside its file."""

from dataclasses import replace

from ggmlc.frontends.gguf.model_file import Bundle
from ggmlc.tokenizer.chat_formats import FORMAT_WITH_MARKER, named_template, with_system_prompt
from ggmlc.tokenizer.vocabulary import Vocabulary


def with_bundle(vocabulary: Vocabulary, bundle: Bundle) -> Vocabulary:
    """Ollama's own template is not Jinja, but its markers show which format it writes."""
    special = {vocabulary.tokens[token].decode(errors="replace"): int(token) for token in vocabulary.special_tokens}
    template = vocabulary.chat_template
    if not template:
        # Ollama's newer models name a renderer in its code, and their template shows nothing.
        markers = [marker for marker in FORMAT_WITH_MARKER if marker in bundle.template]
        markers = markers or [marker for marker in FORMAT_WITH_MARKER if marker in special and bundle.has_renderer]
        template = named_template(FORMAT_WITH_MARKER[markers[0]]) if markers else None
    if template and bundle.system_prompt:
        template = with_system_prompt(template, bundle.system_prompt)
    stop_tokens = (*vocabulary.stop_tokens, *(special[text] for text in bundle.stop_texts if text in special))
    stop_texts = [text for text in bundle.stop_texts if text and text not in special]
    defaults = {**vocabulary.generation, **bundle.sampling, **({"stop_strings": stop_texts} if stop_texts else {})}
    return replace(
        vocabulary, chat_template=template, stop_tokens=tuple(dict.fromkeys(stop_tokens)), generation=defaults
    )
