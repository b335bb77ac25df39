"""Whether a saved tokenizer is that of a vocabulary."""

import filecmp
from pathlib import Path
from tempfile import TemporaryDirectory

from ggmlc.driver import samples
from ggmlc.driver.tasks import Evidence
from ggmlc.driver.verify.outcome import Fault
from ggmlc.runtime.model import Model
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.tokenizer.files import Portability, portability
from ggmlc.tokenizer.saving import save_tokenizer
from ggmlc.tokenizer.vocabulary import Vocabulary

_BATCH = 4096  # tokens


def tokenizer_fault(evidence: Evidence, model: Model) -> Fault | None:
    vocabulary = (evidence.origin or evidence.source).saved_vocabulary
    if not (difference := tokenizer_difference(vocabulary, model.artifact.path, model.tokenizer)):
        return None
    text = f"The artefact's tokenizer is not the file's: {difference}. Check --source, or compile it anew."
    return Fault(text, "the tokenizer")


def tokenizer_difference(vocabulary: Vocabulary, folder: Path, saved: Tokenizer) -> str | None:
    """How the tokenizer in `folder` differs, as a clause. The chat template is not compared: users may replace it."""
    if saved.stop_tokens[: len(vocabulary.stop_tokens)] != vocabulary.stop_tokens:  # Ollama's store may add some
        return "it stops at other tokens"
    with TemporaryDirectory() as name:
        save_tokenizer(vocabulary, fresh := Path(name), portable=portability(folder) is not Portability.NONE)
        files = [path.name for path in fresh.glob("*tokenizer*")]
        if filecmp.cmpfiles(fresh, folder, files, shallow=False)[0] == files:
            return None
        # Another release may have written the same tokenizer otherwise, so it is judged by what it does.
        return _behaviour_difference(Tokenizer(fresh), saved, vocabulary)


def _behaviour_difference(expected: Tokenizer, saved: Tokenizer, vocabulary: Vocabulary) -> str | None:
    texts = [samples.VERIFICATION]
    for start in range(0, vocabulary.size, _BATCH):
        ids = range(start, min(start + _BATCH, vocabulary.size))
        if (text := expected.decode(ids)) != saved.decode(ids):
            return "it spells tokens otherwise"
        texts += [text, " ".join(vocabulary.tokens[token].decode(errors="replace") for token in ids)]
    return None if all(expected.encode(text) == saved.encode(text) for text in texts) else "it splits text otherwise"
