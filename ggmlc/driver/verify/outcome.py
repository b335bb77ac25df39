"""What a trial of an artefact finds."""

from typing import NamedTuple

from ggmlc.driver.verify.comparison import Comparison, PooledComparison

GENAI = "OpenVINO GenAI's pipeline"


class Fault(NamedTuple):
    text: str
    where: str | None = None


class Outcome(NamedTuple):
    comparison: Comparison | PooledComparison
    faults: list[Fault]
    notes: list[str]
