"""`bench`: how fast an artefact runs on this machine. The report names no user, host or path, so it can be shared."""

import platform
import time
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import Any

import psutil
from msgspec import Struct
from msgspec.structs import asdict

from ggmlc import __version__
from ggmlc.driver.source import StrPath
from ggmlc.driver.verify.requests import sample_tokens
from ggmlc.runtime.model import Model, open_intact
from ggmlc.support.errors import GgmlcError, system_errors
from ggmlc.support.processor import processor_name
from ggmlc.targets.base import Progress, Silent
from ggmlc.targets.session import Device, Sampling

PROMPT_TOKENS, ANSWER_TOKENS, ROUNDS = 1024, 64, 3
TEXT_LENGTHS, _TIMED_TOKENS = (32, 512), 2048
_EMULATED = 4, 2, 1
_FEWEST_ANSWER_TOKENS = 2  # the first comes with the prompt, so a rate needs another


class Setting(Struct):
    """What was timed, and on what."""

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
    notes: list[str]
    rounds: int  # each time and rate is the median over them
    load_seconds: float  # from the folder to a first result, with the check of its files


class Benchmark(Setting):
    prompt_tokens: int
    first_token_seconds: float
    prompt_tokens_per_second: float
    answer_tokens: int
    answer_tokens_per_second: float


class PooledBenchmark(Setting):
    """For a model that embeds or ranks."""

    texts_per_second: dict[int, float]  # by the tokens of each text


@system_errors()
def bench(path: StrPath, *, device: str | None = None, progress: Progress | None = None) -> Benchmark | PooledBenchmark:
    """Time an artefact as users run it. The texts are shorter if its limits demand that."""
    progress, started = progress or Silent(), time.perf_counter()
    progress.stage("Loading")
    model = Model(open_intact(Path(path)), device=device)
    return (_time_pooling if model.artifact.manifest.pooled else _time_generation)(model, started, progress)


def _time_generation(model: Model, started: float, progress: Progress) -> Benchmark:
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
    wait = median(waits)
    return Benchmark(
        **_setting(model, rounds, loaded),
        prompt_tokens=prompt,
        first_token_seconds=wait,
        prompt_tokens_per_second=prompt / wait,
        answer_tokens=answer,
        answer_tokens_per_second=median(rates),
    )


def _time_pooling(model: Model, started: float, progress: Progress) -> PooledBenchmark:
    lengths = sorted({min(length, model.artifact.manifest.limits.context) for length in TEXT_LENGTHS})
    model.pool([sample_tokens(model.tokenizer, lengths[0])])
    loaded, rounds, rates = time.perf_counter() - started, 1 if model.session.slow else ROUNDS, {}
    progress.stage("Timing", len(lengths))
    for length in lengths:
        texts = [sample_tokens(model.tokenizer, length)] * (1 if model.session.slow else _TIMED_TOKENS // length)
        rates[length] = len(texts) / median(repeat(partial(model.pool, texts), number=1, repeat=rounds))
        progress.advance(1)
    return PooledBenchmark(**_setting(model, rounds, loaded), texts_per_second=rates)


def _setting(model: Model, rounds: int, load_seconds: float) -> dict[str, Any]:
    manifest, processor = model.artifact.manifest, processor_name()
    setting = Setting(
        manifest.model.name,
        manifest.model.architecture,
        manifest.model.parameters,
        manifest.target,
        manifest.weights.summary,
        manifest.limits.context,
        model.session.hardware() or Device("CPU", processor),
        processor,
        psutil.virtual_memory().total,
        f"{platform.system()} {platform.release()} {platform.machine()}",
        {"ggmlc": __version__, "python": platform.python_version(), **_versions(model.session.packages)},
        model.notes,
        rounds,
        load_seconds,
    )
    return asdict(setting)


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
