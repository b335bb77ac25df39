"""Generates with OpenVINO GenAI."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggmlc.support.errors import ActivationOverflowError
from ggmlc.support.openvino_library import genai, ov
from ggmlc.targets.session import Emit, Sampling

# After an overflow the logits are NaN, or all equal. GenAI then picks token 0 if it is greedy, and any if it samples.
_SUSPECT = 0
_SUSPECTS_IN_A_ROW = 4
_COLD, _MOST_TIES = 1e-3, 20  # at this temperature, sound logits leave a chance to at most so many tokens
_EVERY_TOKEN = 2**63 - 1
# GenAI would take these from the folder's generation_config.json.
NO_FOLDER_DEFAULTS: dict[str, object] = {
    "top_k": _EVERY_TOKEN,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "stop_strings": set(),
}


def as_batch(tokens: Sequence[int]) -> Any:
    return ov.Tensor(np.array([tokens], np.int64))


class PipelineGenerator:
    def __init__(self, pipeline: Any, settings: Mapping[str, int], may_overflow: bool) -> None:
        self._pipeline, self._settings, self._may_overflow = pipeline, settings, may_overflow

    def __call__(self, prompt: Sequence[int], sampling: Sampling, emit: Emit) -> None:
        text, end = list(prompt), len(prompt) + sampling.max_tokens
        while len(text) < end:
            streamer = _Streamer(emit)
            config = self._config(
                max_new_tokens=end - len(text),
                do_sample=sampling.temperature > 0,
                temperature=sampling.temperature or 1.0,
                top_k=sampling.top_k or _EVERY_TOKEN,
                top_p=sampling.top_p,
                min_p=sampling.min_p,
                repetition_penalty=sampling.repeat_penalty,
                rng_seed=sampling.seed,
                stop_token_ids=set(sampling.stop_tokens),
                ignore_eos=not sampling.stop_tokens,
            )
            self._pipeline.generate(as_batch(text), config, streamer)
            text += streamer.tokens
            if streamer.withheld or (sampling.temperature and self._may_overflow):
                self._require_sound(text[: max(len(text) - 1, len(prompt))])
            interrupted = streamer.withheld >= _SUSPECTS_IN_A_ROW
            if not (streamer.release() and interrupted):
                return

    def _require_sound(self, text: Sequence[int]) -> None:
        config = self._config(max_new_tokens=1, do_sample=True, temperature=_COLD)
        if not self._pipeline.generate(as_batch(text), config).scores[0] > -math.log(_MOST_TIES):
            raise ActivationOverflowError

    def _config(self, **settings: object) -> Any:
        config = self._pipeline.get_generation_config()
        config.update_generation_config(**NO_FOLDER_DEFAULTS | settings, **self._settings)
        return config


class _Streamer(genai.StreamerBase):  # type: ignore[misc]
    """Withholds a run of suspect tokens until another token follows it, and interrupts a long run."""

    def __init__(self, emit: Emit) -> None:
        super().__init__()
        self.tokens: list[int] = []
        self.withheld = 0
        self._emit = emit

    def write(self, tokens: int | Sequence[int]) -> Any:
        for token in [tokens] if isinstance(tokens, int) else tokens:
            self.tokens.append(token)
            self.withheld += 1
            if token != _SUSPECT and not self.release():
                return genai.StreamingStatus.CANCEL
        return genai.StreamingStatus.RUNNING if self.withheld < _SUSPECTS_IN_A_ROW else genai.StreamingStatus.CANCEL

    def release(self) -> bool:
        """Emit the withheld tokens. Returns whether the caller wants more."""
        count, self.withheld = self.withheld, 0
        return all(map(self._emit, self.tokens[len(self.tokens) - count :]))

    def end(self) -> None: ...
