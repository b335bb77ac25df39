"""The properties of NPUW, the NPU plugin's pipeline. It makes static prefill and decode models of a stateful one."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from ggmlc.artifact.folder import Artifact
from ggmlc.artifact.manifest import Limits
from ggmlc.ir.graph import Graph
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.support.json_files import write_json
from ggmlc.targets.npu.partitioning import DEFAULT_REPEATS, can_be_partitioned, least_repeats
from ggmlc.targets.openvino.serving import save_server_graph

type Properties = Mapping[str, str]

CONFIG_FILE = "npu_config.json"
_ALIGNMENT = 64  # the pipeline rounds its lengths up to this
DEFAULT_CAPACITY = 1152  # the slots of its KV cache when GenAI is given no lengths
_DEFAULT_CHUNK = 1024  # each chunk dequantises every weight again, but a short prompt pays for a whole chunk

# The pipeline chooses these by itself only when it sees a device.
COMPRESSED_WEIGHTS = {
    "NPUW_DQ": "YES",
    "NPUW_DQ_FULL": "NO",
    "NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES",
    "NPUW_DCOFF_TYPE": "",
    "NPUW_DCOFF_SCALE": "NO",
}
UNCUT = {"NPUW_ONLINE_PIPELINE": "NONE"}
_REPEATS = "NPUW_ONLINE_KEEP_BLOCKS"
_WHOLE_ATTENTION = {"NPUW_LLM_OPTIMIZE_V_TENSORS": "NO"}
CONTINUOUS_PREFILL = "NPUW_LLM_ENABLE_CONTINUOUS_PREFILL"  # a compiled model reports whether it can
_FASTER = {
    # Our choice of partitioning applies to every stage. It would split the output layer into programs that pass its
    # whole matrix to one another.
    "++NPUW_LLM_SHARED_HEAD_CONFIG": "{NPUW_ONLINE_PIPELINE:NONE}",
    # The caller says how much of the last text to keep. The pipeline's prefix cache would decide that by a weak hash,
    # under which a crafted prompt can stand in for another request's.
    CONTINUOUS_PREFILL: "YES",
}
# With a device present, the pipeline might choose otherwise for decoding.
_ROUTED = {"NPUW_LLM_PREFILL_MOE_HINT": "HOST_ROUTED", "NPUW_LLM_GENERATE_MOE_HINT": "HOST_ROUTED"}
_NO_HOST_GATHER = {"NPUW_HOST_GATHER": "NO"}
# For the CPU in the NPU's place, where looking embeddings up on the host crashes.
ON_CPU = {"NPUW_DEVICES": "CPU", **_NO_HOST_GATHER}
# For a graph that reads whole texts, which needs none of NPUW's handling of language models. Weights become inputs.
WHOLE_TEXTS = {"NPU_USE_NPUW": "YES", "NPUW_FOLD": "YES", "NPUW_FUNCALL_FOR_ALL": "YES", **_NO_HOST_GATHER}
WHOLE_TEXTS |= UNCUT | COMPRESSED_WEIGHTS


def generates(properties: Properties) -> bool:
    return "NPUW_LLM" in properties


def text_length(properties: Properties, limits: Limits) -> int | None:
    """What a model's inputs have to be fixed at. NPUW fixes those of a language model by itself."""
    return None if generates(properties) else limits.context


def aligned_limits(context: int, prompt: int, chunk: int | None) -> Limits:
    """A prompt that fits in one chunk is prefilled whole."""
    whole = _round_up(prompt, _ALIGNMENT)
    if chunk and chunk < whole and chunk.bit_count() != 1:
        raise GgmlcError(
            f"--prefill-chunk is {chunk}, and Intel's NPU pipeline needs a power of two.",
            f"Give {1 << (chunk.bit_length() - 1)}, say.",
        )
    return Limits(context, prompt, min(chunk or _DEFAULT_CHUNK, whole))


def capacity(limits: Limits) -> int:
    """The slots of NPUW's KV cache, which are the context rounded up."""
    return sum(_lengths(limits))


def properties_for(graph: Graph, limits: Limits, routed: bool) -> Properties:
    """A graph whose experts are `routed` is cut at each of its mixtures, which no recurrent layer's loop spans."""
    if not graph.states:
        return WHOLE_TEXTS
    if routed:
        return _required_properties(limits) | _FASTER | _ROUTED
    partitioning = {_REPEATS: str(least_repeats(graph))} if can_be_partitioned(graph) else UNCUT
    return _required_properties(limits) | _FASTER | partitioning


def for_genai(properties: Properties) -> dict[str, str | int]:
    """GenAI and Model Server refuse long prompts by their own name for the limit."""
    return {**properties, "MAX_PROMPT_LEN": int(properties["NPUW_LLM_MAX_PROMPT_LEN"])}


def alternatives(properties: Properties) -> list[Properties]:
    """The properties, then slower ones to fall back on, because Intel's compiler fails on some shapes."""
    found: list[Properties] = [properties]
    uncut = [] if _ROUTED.items() <= properties.items() else [UNCUT, _WHOLE_ATTENTION | UNCUT]  # every expert would run
    for change in [_WHOLE_ATTENTION, *uncut] if generates(properties) else []:
        if (changed := {**properties, **change}) not in found:
            found.append(changed)
    return found


def save_properties(properties: Properties, folder: Path, sees: bool) -> None:
    if not generates(properties):  # there is then only one set of them
        return
    (folder / CONFIG_FILE).unlink(missing_ok=True)
    write_json(folder / CONFIG_FILE, properties)
    save_server_graph(folder, "NPU", paged=False, properties=for_genai(properties), sees=sees)


def read_properties(artifact: Artifact) -> Properties:
    """Accepts only what ggmlc itself would write, because other properties can name files to read and write."""
    if artifact.manifest.pooled:
        return WHOLE_TEXTS
    try:
        properties = msgspec.json.decode(artifact.file(CONFIG_FILE).read_bytes(), type=dict[str, str])
    except (ValueError, msgspec.DecodeError) as error:
        raise DamagedArtifactError(f"{CONFIG_FILE} is damaged: {quoted(str(error), 200)}.") from None
    required = _required_properties(artifact.manifest.limits)
    allowed = required.items() | (_FASTER | _ROUTED | UNCUT | _WHOLE_ATTENTION | _NO_HOST_GATHER).items()
    allowed |= {(_REPEATS, str(count)) for count in range(DEFAULT_REPEATS, artifact.manifest.model.layers)}
    if foreign := sorted(properties.items() - allowed):
        name, value = map(quoted, foreign[0])
        raise DamagedArtifactError(f"{CONFIG_FILE} sets {name} to {value}, which ggmlc did not write.")
    if absent := sorted(required.keys() - properties.keys()):
        raise DamagedArtifactError(f"{CONFIG_FILE} lacks {absent[0]}.")
    return properties


def _required_properties(limits: Limits) -> dict[str, str]:
    prompt, response = _lengths(limits)
    return {
        "NPU_USE_NPUW": "YES",
        "NPUW_LLM": "YES",
        "NPUW_LLM_BATCH_DIM": "0",
        "NPUW_LLM_SEQ_LEN_DIM": "2",
        "NPUW_LLM_MAX_PROMPT_LEN": str(prompt),
        "NPUW_LLM_MIN_RESPONSE_LEN": str(response),
        "NPUW_LLM_PREFILL_CHUNK_SIZE": str(limits.prefill_chunk or prompt),
        # The default shortens attention for early chunks, and gave wrong logits with a sliding window in most layers.
        "NPUW_LLM_PREFILL_ATTENTION_HINT": "STATIC",
        # The default makes partitions that Intel's compiler refuses.
        "NPUW_ONLINE_PIPELINE": "REP",
        **COMPRESSED_WEIGHTS,
    }


def _lengths(limits: Limits) -> tuple[int, int]:
    """NPUW's lengths for the prompt and the response. Even the longest prompt must leave room for one token."""
    prompt = _round_up(_round_up(limits.prompt, _ALIGNMENT), limits.prefill_chunk or 1)
    return prompt, _round_up(max(limits.context - prompt, 1), _ALIGNMENT)


def _round_up(length: int, step: int) -> int:
    return length + -length % step
