"""From a traced program to a target's plan: the passes that every target shares, and the choice of layouts."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial

from msgspec.structs import replace

from ggmlc.artifact.manifest import Weights
from ggmlc.artifact.options import Options, WeightMode
from ggmlc.driver import samples
from ggmlc.driver.source import SourceModel
from ggmlc.ir.program import Program
from ggmlc.passes import Observer, Pass, run_passes
from ggmlc.passes.float16 import STREAM_DIVISOR, is_pre_norm, shrink_stream
from ggmlc.passes.layout import apply_layouts, choose_layouts
from ggmlc.passes.requantize import calibrate, requantize
from ggmlc.support.units import byte_size
from ggmlc.targets.base import Job, Plan, Target
from ggmlc.weights.loss import relative_error

Encode = Callable[[str], list[int]]

_NOTABLE_GROWTH = 1.5
_NOTABLE_SPEEDUP = 1.5


def weight_passes(program: Program, weights: WeightMode, encode: Encode | None) -> list[Pass]:
    """Without `encode`, lossy weights are not calibrated."""
    if weights == "exact":
        return []
    importance = calibrate(program.main, encode(samples.CALIBRATION)) if encode and weights == "int4" else {}
    return [partial(requantize, mode=weights, importance=importance)]


def stream_passes(divisor: int) -> list[Pass]:
    return [partial(shrink_stream, divisor=divisor)] if divisor > 1 else []


class Planner:
    """What a target makes of a model under some options. Calibration changes values, but no size or layout."""

    def __init__(
        self,
        source: SourceModel,
        target: Target,
        options: Options,
        encode: Encode | None = None,
        observe: Observer | None = None,
    ) -> None:
        self._source, self._target, self._options, self._observe = source, target, options, observe
        program, divisor = source.program, source.traced.stream_divisor
        may_overflow = target.computes_in_float16 and is_pre_norm(program.main)
        self.stream_divisor = max(divisor, STREAM_DIVISOR if may_overflow else 1)
        if observe:
            observe("traced", program)
        program = run_passes(program, weight_passes(program, options.weights, encode), observe)
        self.layouts = choose_layouts(program, partial(target.layouts, options=options))
        self._program = run_passes(program, [partial(apply_layouts, layouts=self.layouts)], observe)

    @cached_property
    def plan(self) -> Plan:
        options, limits = self._options, self._source.limits
        passes = [*stream_passes(self.stream_divisor), *self._target.passes(options, limits)]
        legal = run_passes(self._program, passes, self._observe)
        return self._target.plan(Job(options, limits, self._program, legal))

    @cached_property
    def token_ms(self) -> dict[str, float]:
        return self._target.token_ms(self._program, self._options, self._source.limits)

    @property
    def memory(self) -> int:
        """The bytes that the weights take while the model runs."""
        return self.plan.size + sum(layout.scratch for layout in self.layouts.values())

    def in_mode(self, weights: WeightMode, encode: Encode | None = None) -> "Planner":
        return Planner(self._source, self._target, replace(self._options, weights=weights), encode)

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
        return Weights(False, f"lossy ({forms}), with {error:.2%} of error added", error)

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
            theirs = self.in_mode(mode).token_ms
            low, *_, high = sorted(2 * [own / theirs[platform] for platform, own in self.token_ms.items()])
            if high >= _NOTABLE_SPEEDUP:
                times = " to ".join(dict.fromkeys([f"{low:.1f}", f"{high:.1f}"]))
                gains.append(f"{times} times as fast with --weights {mode}")
        if not gains:
            return None
        return f"By estimate, this model would decode {', and '.join(gains)}. That adds error, which `verify` measures."
