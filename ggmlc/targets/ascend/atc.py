"""ATC, CANN's compiler, which makes an OM of an ONNX graph."""

import re
import shutil
import subprocess
from pathlib import Path

from onnx import ModelProto

from ggmlc.artifact.manifest import HostCache, Limits
from ggmlc.formats.onnx import shape_of
from ggmlc.ir.program import MAIN
from ggmlc.ir.types import PAST, TOKENS
from ggmlc.support.child import log_ending
from ggmlc.support.errors import DamagedArtifactError, GgmlcError, quoted
from ggmlc.targets.onnx.files import onnx_name

EXAMPLE_SOC = "Ascend310P3"
_ONNX_FRAMEWORK = 5
_SHORT_CACHE_SHARE = 8
_WORDS = re.compile("PRO|PREMIUM|LITE")  # the rest of a chip's name is in capitals


def find() -> Path | None:
    return Path(found).absolute() if (found := shutil.which("atc")) else None


def soc_version(name: str) -> str:
    """Huawei's list of chips is open, so only the form is checked."""
    if not (match := re.fullmatch(r"ascend(\d[\w-]{0,30})", name, re.IGNORECASE | re.ASCII)):
        raise GgmlcError(
            f"{quoted(name)} is not an Ascend chip.",
            f"Give Ascend and the name that `npu-smi info` shows, such as {EXAMPLE_SOC} or Ascend910B4. On an Atlas A3 "
            "or later, join the Chip Name and the NPU Name of `npu-smi info -t board`, as in Ascend910_9391.",
        )
    return "Ascend" + _WORDS.sub(lambda word: word[0].title(), match[1].upper())


def cache_lengths(cache: HostCache, limits: Limits) -> list[int]:
    """An OM has a few fixed shapes, called gears. A dynamic KV cache also gets a short gear, for short texts."""
    if cache.length or not cache.entries:
        return [cache.length or 0]
    return sorted({limits.context // _SHORT_CACHE_SHARE or 1, limits.context})


def arguments(model: ModelProto, cache: HostCache, limits: Limits, soc: str) -> list[str]:
    """A gear has a length for each open axis. Up to CANN 7.0, ATC's manual allows only four."""
    shapes = {value.name: shape_of(value) for value in model.graph.input}
    if strays := [name for name in shapes if not name.isidentifier()]:
        raise DamagedArtifactError(f"The ONNX graph has an input named {quoted(strays[0])}.")
    spelled = {name: ",".join("-1" if isinstance(n, str) else str(n) for n in shape) for name, shape in shapes.items()}
    open_lengths = [length for shape in shapes.values() for length in shape if isinstance(length, str)]
    gears = [
        ",".join(str(_evaluated(length, {str(TOKENS): tokens, str(PAST): past})) for length in open_lengths)
        for past in cache_lengths(cache, limits)
        for tokens in (1, limits.prefill_chunk or 1)
    ]
    return [
        f"--model={onnx_name(MAIN)}",
        f"--framework={_ONNX_FRAMEWORK}",
        f"--output={MAIN}",
        f"--soc_version={soc}",
        "--input_format=ND",
        "--input_shape=" + ";".join(f"{name}:{shape}" for name, shape in spelled.items()),
        "--dynamic_dims=" + ";".join(gears),
        "--precision_mode_v2=origin",
    ]


def run(atc: Path, arguments: list[str], folder: Path) -> Path:
    """Compile the graph in `folder`, where ATC also leaves its by-products. Returns the OM."""
    log = folder / "atc.log"
    with log.open("wb") as file:
        status = subprocess.call([atc, *arguments], cwd=folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    made = sorted(folder.glob(f"{MAIN}*.om"))  # ATC may add the host's system to the name
    if status or not made:
        with log.open(encoding="utf-8", errors="replace") as file:
            raise GgmlcError(
                (f"ATC failed with status {status}." if status else "ATC wrote no OM.") + log_ending(file),
                "Check --soc, and that CANN is 8.0 or later, with its operator package, and its set_env.sh sourced.",
            )
    return made[0]


def _evaluated(length: str, named: dict[str, int]) -> int:
    try:
        return sum(named[term] if term in named else int(term) for term in length.split("+"))
    except ValueError:
        raise DamagedArtifactError(f"The ONNX graph has an input of the unknown length {quoted(length)}.") from None
