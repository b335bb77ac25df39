"""A graph is defined by its outputs. It contains exactly the ops and inputs that they depend on."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from ggmlc.ir.node import Op, Result
from ggmlc.ir.ops import Input
from ggmlc.ir.state import RecurrentState, State
from ggmlc.ir.types import require
from ggmlc.weights.weight import Weight

IDS, PRESENT, POSITIONS = "input_ids", "attention_mask", "position_ids"


@dataclass(frozen=True)
class Graph:
    results: Mapping[str, Op]
    states: tuple[State, ...] = ()
    layers: tuple[Op, ...] = ()  # the output of each layer

    @property
    def result(self) -> Op:
        """The first result, which for most graphs is the only one."""
        return next(iter(self.results.values()))

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(state, RecurrentState) for state in self.states)

    @cached_property
    def outputs(self) -> dict[str, Op]:
        """The results first, then the states."""
        return {**self.results, **{state.output: state.value for state in self.states}}

    @cached_property
    def inputs(self) -> dict[str, Input]:
        """The token inputs first, and the states last."""
        found = {node.name: node for node in self.nodes if isinstance(node, Input)}
        states = dict.fromkeys(state.input for state in self.states)
        order = [IDS, PRESENT, POSITIONS, *(name for name in found if name not in states), *states]
        return {name: found[name] for name in order if name in found}

    @cached_property
    def nodes(self) -> tuple[Op, ...]:
        """Each op after its operands, layer by layer. A large model is too deep for a recursive walk."""
        done: dict[Op, None] = {}
        stack = [*reversed(list(self.outputs.values())), *reversed(self.layers)]
        while stack:
            if waiting := [operand for operand in stack[-1].operands.values() if operand not in done]:
                stack += reversed(waiting)
            else:
                done[stack.pop()] = None
        # A result that only an output needs still belongs beside its op.
        places = {node: place for place, node in enumerate(done)}
        return tuple(sorted(done, key=lambda node: places[node.source if type(node) is Result else node]))

    @cached_property
    def layer_of(self) -> dict[Op, int]:
        """The first layer that needs each op. What comes after the last layer has the number `len(layers)`."""
        numbers, layer = {}, 0
        for node in self.nodes:
            numbers[node] = layer
            layer += layer < len(self.layers) and node is self.layers[layer]
        return numbers

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(dict.fromkeys(weight for node in self.nodes if (weight := weight_of(node))))

    def has(self, kind: type[Op]) -> bool:
        return any(isinstance(node, kind) for node in self.nodes)

    def rewritten(self, rule: Callable[[Op], Op]) -> Graph:
        """Apply a rule to every op. The rule sees the op with its operands already rewritten."""
        new: dict[Op, Op] = {}
        for node in self.nodes:
            new[node] = rule(node.with_operands(new.__getitem__))
        return self if all(map(operator.is_, new, new.values(), strict=True)) else self.mapped(new.__getitem__)

    def mapped(self, new: Callable[[Op], Op]) -> Graph:
        """The graph with each of its results, states and layer outputs replaced."""
        results = {name: new(node) for name, node in self.results.items()}
        return Graph(results, tuple(state.mapped(new) for state in self.states), tuple(map(new, self.layers)))

    def verify(self) -> None:
        """An op checks its own operands when it is made. This checks what must hold between ops."""
        names = [node.name for node in self.nodes if isinstance(node, Input)]
        names += [*self.results, *(state.output for state in self.states)]
        require(len(set(names)) == len(names), "two inputs or outputs have the same name")
        for state in self.states:
            require(state.input in self.inputs, f"the state {state.input} is never read")
            require(state.fits(self.inputs[state.input]), f"{state.output} cannot continue {state.input}")


def weight_of(node: Op) -> Weight | None:
    return getattr(node, "weight", None)
