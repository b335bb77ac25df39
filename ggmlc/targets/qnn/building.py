"""Has Qualcomm's compiler build context binaries, one run of layers at a time."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import ModelProto

from ggmlc.formats.onnx import read_model
from ggmlc.ir.graph import Graph
from ggmlc.support.child import Child, log_ending
from ggmlc.targets.base import Progress
from ggmlc.targets.onnx import files
from ggmlc.targets.onnx.builder import Models, value_infos
from ggmlc.targets.qnn.hexagon import Hexagon
from ggmlc.targets.qnn.socs import Soc

_NEXT_STEP = "Try a smaller --context or --prefill-chunk, or a smaller model."


def build(
    graphs: Mapping[str, Graph], parts: Sequence[Models], soc: Soc, shared: bool, folder: Path, progress: Progress
) -> None:
    """Each graph ends as one ONNX file, which has a node for each part's binary."""
    wrappers: dict[str, list[ModelProto]] = {name: [] for name in graphs}
    for index, part in enumerate(parts):
        suffix = f"-{index + 1}-of-{len(parts)}" if len(parts) > 1 else ""
        _compile(
            Models({name + suffix: model for name, model in part.by_name.items()}, part.planes),
            soc,
            shared,
            folder,
            progress,
        )
        for name in part.by_name:
            wrappers[name].append(read_model(path := folder / files.onnx_name(name + suffix)))
            path.unlink()
    for name, graph in graphs.items():
        (folder / files.onnx_name(name)).write_bytes(_chained(wrappers[name], graph).SerializeToString())


def _compile(models: Models, soc: Soc, shared: bool, folder: Path, progress: Progress) -> None:
    """Graphs that share weights are compiled in one process. Others get one each, which lowers the peak memory."""
    names = list(models.by_name)
    with TemporaryDirectory(dir=folder) as scratch:
        files.save(models, Path(scratch), progress)
        for together in [names] if shared else [[name] for name in names]:
            # Only the log names the nodes that the compiler refused.
            with Child(
                "Qualcomm's compiler", partial(Hexagon, soc, shared), next_step=_NEXT_STEP, explain=log_ending
            ) as child:
                for name in together:
                    progress.stage(f"Compiling the {name} graph for {soc.name}")
                    file = files.onnx_name(name)
                    child.call(Hexagon.compile, Path(scratch, file), folder / file, last=name == together[-1])


def _chained(wrappers: Sequence[ModelProto], whole: Graph) -> ModelProto:
    """A part's outputs have the names of the later parts' inputs, which is all that connects them."""
    chain, *later = wrappers
    for wrapper in wrappers:
        chain.graph.value_info.extend(value for value in wrapper.graph.output if value.name not in whole.outputs)
    chain.graph.node.extend(node for wrapper in later for node in wrapper.graph.node)
    for ports, nodes in ((chain.graph.input, whole.inputs), (chain.graph.output, whole.outputs)):
        del ports[:]
        ports.extend(value_infos(nodes))
    return chain
