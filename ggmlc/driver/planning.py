"""From a traced program to a target's plan: the passes that every target shares, and the choice of layouts."""

from collections import Counter
from functools import cached_property, partial
from typing import NamedTuple

from msgspec.structs import replace

from ggmlc.artifact.manifest import Manifest, Weights
from ggmlc.artifact.options import Options, WeightMode
from ggmlc.driver.source import SourceModel
from ggmlc.ir.program import Program
from ggmlc.passes import Observer, Pass, run_passes
from ggmlc.passes.float16 import STREAM_DIVISOR, is_pre_norm, shrink_stream
from ggmlc.passes.layout import apply_layouts, choose_layouts
from ggmlc.passes.requantize import requantize
from ggmlc.support.units import byte_size
from ggmlc.targets import get_target
from ggmlc.targets.base import Job, Plan, Target
from ggmlc.weights.form import Element
from ggmlc.weights.loss import relative_error

_CODES = {"int8": Element.I8, "int4": Element.I4}
_NOTABLE_GROWTH = 1.5
_NOTABLE_SPEEDUP = 1.5
_COARSE_BITS = 5  # for each weight of a 4-bit type, with its scales


class Calibrated(NamedTuple):
    program: Program
    stream_divisor: int
    text: str  # its name
    loss: float  # a KL divergence, or for a model that embeds or ranks a relative error


def weight_passes(target: Target, options: Options, calibrates: bool) -> list[Pass]:
    """Those that come before calibration. Without calibration, rotating would add to the error."""
    if options.weights == "exact":
        return []
    from ggmlc.passes.equalize import equalize_columns
    from ggmlc.passes.rotate import rotate_stream, rotate_values

    return [*([rotate_stream, rotate_values] if calibrates else []), equalize_columns, _requantizer(target, options)]


def _requantizer(target: Target, options: Options) -> Pass:
    code = _CODES[options.weights]
    return partial(
        requantize, code=code, groups={**target.blocks, **({code: options.group_size} if options.group_size else {})}
    )


def stream_passes(divisor: int) -> list[Pass]:
    return [partial(shrink_stream, divisor=divisor)] if divisor > 1 else []


def as_compiled(program: Program, manifest: Manifest) -> Program:
    """With the weights and the residual stream of an artefact that was not calibrated."""
    passes = weight_passes(get_target(manifest.target), manifest.options, calibrates=False)
    return run_passes(program, passes + stream_passes(manifest.stream_divisor))


class Planner:
    """What a target makes of a model under some options. Calibration changes values, but no size or layout."""

    def __init__(
        self,
        source: SourceModel,
        target: Target,
        options: Options,
        observe: Observer | None = None,
        calibrated: Calibrated | None = None,
    ) -> None:
        self._source, self._target, self._options, self._calibrated = source, target, options, calibrated
        self.observe = observe
        if calibrated:
            self.weighted, self.stream_divisor = calibrated.program, calibrated.stream_divisor
        else:
            may_overflow = target.computes_in_float16 and is_pre_norm(source.program.main)
            self.stream_divisor = max(source.traced.stream_divisor, STREAM_DIVISOR if may_overflow else 1)
            if observe:
                observe("traced", source.program)
            self.weighted = run_passes(source.program, weight_passes(target, options, options.calibrates), observe)
        self.layouts = choose_layouts(self.weighted, partial(target.layouts, options=options))
        self._program = run_passes(self.weighted, [partial(apply_layouts, layouts=self.layouts)], observe)

    @cached_property
    def plan(self) -> Plan:
        options, limits = self._options, self._source.limits
        passes = [*stream_passes(self.stream_divisor), *self._target.passes(options, limits)]
        legal = run_passes(self._program, passes, self.observe)
        return self._target.plan(Job(options, limits, self._program, legal))

    @cached_property
    def token_ms(self) -> dict[str, float]:
        return self._target.token_ms(self._program, self._options, self._source.limits)

    @property
    def memory(self) -> int:
        """The bytes that the weights take while the model runs."""
        return self.plan.size + sum(layout.scratch for layout in self.layouts.values())

    def in_mode(self, weights: WeightMode) -> Planner:
        return Planner(self._source, self._target, replace(self._options, weights=weights))

    def after(self, calibrated: Calibrated) -> Planner:
        return Planner(self._source, self._target, self._options, self.observe, calibrated)

    @property
    def exact(self) -> bool:
        return self._options.weights == "exact" and not any(layout.lossy for layout in self.layouts.values())

    def describe_weights(self) -> Weights:
        """The error is known once the weights have been written."""
        counts: Counter[str] = Counter()
        for weight, layout in self.layouts.items():
            counts[layout.form] += weight.rows * weight.columns
        forms = ", ".join(form for form, _ in counts.most_common())
        if self.exact:
            return Weights(True, f"exact ({forms})")
        asked_for = relative_error(self.layouts)
        forced = relative_error(layout.weight for layout in self.layouts.values() if layout.lossy)
        error = (asked_for**2 + forced**2) ** 0.5
        if not (calibrated := self._calibrated):
            return Weights(False, f"lossy ({forms}), with {error:.2%} of error added", error)
        pools, loss = not self.weighted.main.states, calibrated.loss
        measured = f"{loss:.2%} of error in its results" if pools else f"a KL divergence of {loss:.2g}"
        summary = f"lossy ({forms}), with {measured} on text that calibration did not see"
        return Weights(False, summary, error, calibrated.text, None if pools else loss, loss if pools else None)

    def source_note(self) -> str | None:
        """Requantising adds its error to that which the file has."""
        if self._options.weights == "exact":
            return None
        sizes: Counter[bool] = Counter()
        for weight in self.layouts:
            if format := weight.file_format:
                sizes[8 * format.block_size <= _COARSE_BITS * format.block_elements] += weight.rows * weight.columns
        if sizes[True] <= sizes[False]:
            return None
        return "This file has lost precision already, at 4 bits or fewer. An F16 or Q8_0 file gives a better result."

    def growth_note(self, file_size: int) -> str | None:
        if self.plan.size < _NOTABLE_GROWTH * file_size:
            return None
        reason = "has no smaller form that keeps their values"
        if self.token_ms:
            reason += " and runs as fast"
        return f"The weights grow from {byte_size(file_size)} to {byte_size(self.plan.size)}: the target {reason}."

    def speed_note(self) -> str | None:
        """What the lossy modes would gain, where that is much."""
        if self._options.weights != "exact" or not self.token_ms:
            return None
        gains = []
        for mode in ("int8", "int4"):
            # Rounding alone decides the speed, and takes a fraction of the time of all the passes.
            program = run_passes(
                self._source.program, [_requantizer(self._target, replace(self._options, weights=mode))]
            )
            theirs = self._target.token_ms(program, self._options, self._source.limits)
            low, *_, high = sorted(2 * [own / theirs[platform] for platform, own in self.token_ms.items()])
            if high >= _NOTABLE_SPEEDUP:
                times = " to ".join(dict.fromkeys([f"{low:.1f}", f"{high:.1f}"]))
                gains.append(f"{times} times as fast with --weights {mode}")
        if not gains:
            return None
        return f"By estimate, this model would decode {', and '.join(gains)}. That adds error, which `verify` measures."
