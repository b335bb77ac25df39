"""A vendor compiler's estimate of an artefact's speed. It comes from a simulation, and is no measurement."""

from typing import Literal

from msgspec import Struct

Stage = Literal["prefill", "decode", "head"]


class ProgramEstimate(Struct, frozen=True):
    stage: Stage
    name: str
    calls: int  # for one token, or for one chunk of a prompt
    call_ms: float
    share: float  # of the time for a token; in the prefill stage, of the time for a chunk


class Estimate(Struct, frozen=True):
    platform: str
    token_ms: float
    prompt_ms: float
    prompt_tokens: int
    short_prompt_ms: float  # for a prompt that fits in one chunk
    programs: list[ProgramEstimate]

    def __str__(self) -> str:
        prompt = f"{self.prompt_ms:,.0f} ms for a prompt of {self.prompt_tokens:,} tokens"
        short = f" ({self.short_prompt_ms:,.0f} ms for a short one)" if self.short_prompt_ms < self.prompt_ms else ""
        return f"{self.token_ms:,.1f} ms a token, and {prompt}{short}"
