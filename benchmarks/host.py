"""What a token costs the host on Qualcomm and Ascend devices: `python -m benchmarks.host`.

The device's execution is stubbed out. All else runs: the child process, the masks, the KV cache, sampling and decoding.
"""

import statistics
import time
from functools import partial
from itertools import pairwise
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

import ggmlc
from benchmarks.inputs import FOLDER, model
from ggmlc.ir.graph import IDS
from ggmlc.support.child import Child
from ggmlc.targets import get_target
from ggmlc.targets.child_session import ChildSession
from ggmlc.targets.onnx.session import Float16Session

CONTEXT, VOCABULARY, PROMPT, ANSWER = 2048, 128_256, 1024, 500


def stubbed(artifact):
    """Each result is a fresh array, as a runtime's is."""
    logits = np.random.default_rng(0).standard_normal((1, 32, VOCABULARY)).astype(np.float16)
    logits[..., 300] = 9  # a word, so that the answer goes on

    def execute(graph, feeds):
        tokens, entries = feeds[IDS].shape[1], artifact.manifest.host_cache.entries
        rows = {entry.output: np.ones((1, entry.heads, tokens, entry.size), np.float16) for entry in entries}
        return rows | {"logits": logits[:, :tokens].copy()}

    return Float16Session(artifact, execute, tolerance=0)


def milliseconds(target, **options):
    """For the prompt, and for each later token."""
    from benchmarks.host import stubbed  # by a name that the child can import

    def load(artifact):
        return ChildSession(Child("The stub", partial(stubbed, artifact), next_step=""))

    with TemporaryDirectory(dir=FOLDER) as folder, patch("ggmlc.targets.qnn.target.build"):
        artifact = ggmlc.compile(model("1B", "Q4_0", VOCABULARY), target, f"{folder}/out", context=CONTEXT, **options)
        with patch.object(get_target(target), "load", load):
            loaded = ggmlc.load(artifact)
            answer = loaded.generate("1" * PROMPT, raw=True, max_tokens=ANSWER)
            times = [time.perf_counter(), *(time.perf_counter() for _ in answer)]
    prompt, *tokens = (1000 * (later - earlier) for earlier, later in pairwise(times))
    return prompt, statistics.median(tokens)


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    print(f"| Target | A prompt of {PROMPT:,} tokens | Each later token |\n|---|---|---|")
    for target, options in {"qnn": {"soc": "X Elite"}, "ascend": {}}.items():
        print("| `{}` | {:.0f} ms | {:.2f} ms |".format(target, *milliseconds(target, **options)))
