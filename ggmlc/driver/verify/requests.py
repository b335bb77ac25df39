"""The text that `verify` gives an artefact, and the requests in which it does so."""

from collections.abc import Iterable
from itertools import cycle, islice
from typing import NamedTuple

from ggmlc.artifact.manifest import Limits
from ggmlc.driver import samples
from ggmlc.ir import ops
from ggmlc.ir.graph import Graph
from ggmlc.runtime.tokenizer import Tokenizer

_TOKENS, _LOSSY_TOKENS = 48, 192  # at the start of the text, whose logits are compared
_PAST_BOUNDARY, _TAIL = 32, 16  # the text goes this far past a window or a chunk, and its tail is compared
_EMULATED_TOKENS, _EMULATED_WORK = 12, 200_000_000  # an emulator gets this many tokens, or tokens times parameters


class Request(NamedTuple):
    """The start of the text, fed as a prompt, then as single tokens, then as a further run of tokens."""

    prompt: int
    length: int
    compared_from: int


def sample_tokens(tokenizer: Tokenizer, count: int) -> list[int]:
    return list(islice(cycle(tokenizer.encode(samples.VERIFICATION)), count))


def requests_for(limits: Limits, graph: Graph, lossy: bool) -> tuple[Request, Request]:
    """A request that crosses every sliding window and a prefill chunk, then a short one."""
    boundaries = [node.window for node in graph.nodes if isinstance(node, ops.CausalMask) and node.window]
    boundaries += [limits.prefill_chunk] if limits.prefill_chunk and limits.prefill_chunk < limits.prompt else []
    long = min(max(boundaries, default=0) + _PAST_BOUNDARY, limits.context)
    short, tail = min(_LOSSY_TOKENS if lossy else _TOKENS, limits.context), min(_TAIL, long - 1)
    return Request(min(long - tail, limits.prompt), long, long - tail - 1), Request(
        min(short // 2, limits.prompt), short, 0
    )


def for_emulator(requests: tuple[Request, Request], limits: Limits, parameters: int) -> tuple[Request, Request]:
    """Shorter requests, which compare some of the same positions."""
    long, short = (request.length for request in requests)
    if long > (affordable := max(_EMULATED_WORK // max(parameters, 1), 2)):
        long = min(affordable, short)
    short = min(short, _EMULATED_TOKENS)
    return Request(min(long - 1, limits.prompt), long, long - 2), Request(min(short - 1, limits.prompt), short, 0)


def compared_positions(requests: Iterable[Request]) -> list[int]:
    return sorted({position for request in requests for position in range(request.compared_from, request.length)})
