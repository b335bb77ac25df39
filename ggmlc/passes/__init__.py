"""A pass is a plain function from a graph to a graph. It may also return several named graphs to replace the one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from ggmlc.ir.graph import Graph
from ggmlc.ir.program import Program
from ggmlc.ir.types import IRError, require

Pass = Callable[[Graph], Graph | Mapping[str, Graph]]
Observer = Callable[[str, Program], None]  # is given the name of each pass, and the program after it


def run_passes(program: Program, passes: Iterable[Pass], observe: Observer | None = None) -> Program:
    """Apply each pass to every graph. The graphs are verified after each pass, and an error names that pass."""
    for apply in passes:
        name = getattr(apply, "func", apply).__name__
        try:
            program = replace(program, graphs=_applied(apply, program.graphs))
        except IRError as error:
            raise IRError(f"after the pass {name}: {error}") from error
        if observe:
            observe(name, program)
    return program


def _applied(apply: Pass, graphs: Mapping[str, Graph]) -> dict[str, Graph]:
    applied: dict[str, Graph] = {}
    for name, before in graphs.items():
        made = apply(before)
        for new_name, after in ({name: made} if isinstance(made, Graph) else made).items():
            if after is not before:
                after.verify()
            require(_result_widths(after) == _result_widths(before), "the results changed their names or widths")
            require(new_name not in applied, f"two graphs are named {new_name}")
            applied[new_name] = after
    return applied


def _result_widths(graph: Graph) -> dict[str, object]:
    return {name: node.shape[-1:] for name, node in graph.results.items()}
