"""`bench`: how fast an artefact runs on this machine. The report names no user, host or path, so it can be shared."""

import platform
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median

import psutil
from msgspec import Struct

from ggmlc import __version__
from ggmlc.driver.source import StrPath
from ggmlc.driver.verify.requests import sample_tokens
from ggmlc.runtime.model import Model, open_intact
from ggmlc.support.errors import GgmlcError, system_errors
from ggmlc.targets.base import Progress, Silent
from ggmlc.targets.openvino.session import device_named
from ggmlc.targets.session import Device, Sampling

PROMPT_TOKENS, ANSWER_TOKENS, ROUNDS = 1024, 64, 3
_EMULATED = 4, 2, 1
_FEWEST_ANSWER_TOKENS = 2  # the first comes with the prompt, so a rate needs another


class Benchmark(Struct):
    model: str
    architecture: str
    parameters: int
    target: str
    weights: str
    context: int
    device: Device  # what really ran it
    processor: str
    memory: int  # of the machine, in bytes
    system: str
    versions: dict[str, str]
    load_seconds: float  # from the folder to a first token, with the check of its files
    prompt_tokens: int
    first_token_seconds: float  # this and the rates are medians over the rounds
    prompt_tokens_per_second: float
    answer_tokens: int
    answer_tokens_per_second: float
    rounds: int
    notes: list[str]


@system_errors()
def bench(path: StrPath, *, progress: Progress | None = None) -> Benchmark:
    """Time an artefact as `generate` runs it. The prompt and the answer are shorter if its limits demand that."""
    progress, started = progress or Silent(), time.perf_counter()
    progress.stage("Loading")
    model = Model(open_intact(Path(path)))
    manifest, limits = model.artifact.manifest, model.artifact.manifest.limits
    if limits.context <= _FEWEST_ANSWER_TOKENS:
        raise GgmlcError("The artefact's context is too short to time.", "Compile it with a larger --context.")
    prompt, answer, rounds = _EMULATED if model.session.slow else (PROMPT_TOKENS, ANSWER_TOKENS, ROUNDS)
    answer = max(min(answer, limits.context // 2), _FEWEST_ANSWER_TOKENS)
    prompt = min(prompt, limits.prompt, limits.context - answer)
    text = sample_tokens(model.tokenizer, prompt)
    # Each prompt starts with another token, so that no cache can serve it.
    prompts = ([(text[0] + number) % manifest.model.vocabulary, *text[1:]] for number in range(rounds + 1))
    loaded = _token_times(model, next(prompts)[:2], 1)[-1] - started
    progress.stage("Timing", rounds)
    waits, rates = [], []
    for tokens in prompts:
        start, first, *later = _token_times(model, tokens, answer)
        waits.append(first - start)
        rates.append(len(later) / (later[-1] - first))
        progress.advance(1)
    return Benchmark(
        manifest.model.name,
        manifest.model.architecture,
        manifest.model.parameters,
        manifest.target,
        manifest.weights.summary,
        limits.context,
        model.session.hardware() or device_named("CPU"),
        device_named("CPU").name,
        psutil.virtual_memory().total,
        f"{platform.system()} {platform.release()} {platform.machine()}",
        {"ggmlc": __version__, "python": platform.python_version(), **_versions(model.session.packages)},
        loaded,
        prompt,
        median(waits),
        prompt / median(waits),
        answer,
        median(rates),
        rounds,
        model.notes,
    )


def _token_times(model: Model, prompt: list[int], count: int) -> list[float]:
    """When it began, and when each token came."""
    times = [time.perf_counter()]

    def emit(token: int) -> bool:
        times.append(time.perf_counter())
        return True

    model.produce(prompt, Sampling(count, temperature=0.0, seed=0, stop_tokens=()), emit)
    return times


def _versions(packages: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for name in packages:
        try:
            found[name] = version(name)
        except PackageNotFoundError:  # the same module comes under several names
            continue
    return found
