"""The tables of `inspect`."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ggmlc.artifact.manifest import Manifest, Port
from ggmlc.driver.inspection import ArtifactReport, FileReport, TargetReport
from ggmlc.ir.vision import Vision
from ggmlc.support.units import byte_size, count
from ggmlc.terminal.output import one_line

_EXAMPLE_CONTEXT = 4096
_PORTS_SHOWN = 6


def print_report(report: FileReport | ArtifactReport, context: int | None = None) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 1000  # a script reads whole lines
    tables = _file_tables(report, context) if isinstance(report, FileReport) else _artifact_tables(report)
    for index, table in enumerate(tables):
        if index:
            console.line()
        with console.capture() as captured:
            console.print(table)
        print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _table(rows: Iterable[Sequence[object]], *headers: str) -> Table:
    table = Table(box=None, show_header=bool(headers), pad_edge=False)
    for index, header in enumerate(headers or ("", "")):
        table.add_column(header, overflow="fold", style="bold" if not headers and not index else "")
    for row in rows:
        table.add_row(*(Text(one_line(str(cell))) for cell in row))
    return table


def _file_tables(report: FileReport, context: int | None) -> list[Table]:
    parts = f" in {report.parts} parts" if report.parts > 1 else ""
    shape = f", {report.layers} layers, trained on {report.trained_context:,} tokens" if report.layers else ""
    facts = [
        ("Name", report.name),
        ("File", f"GGUF v{report.gguf_version}, {byte_size(report.size)}{parts}"),
        ("Architecture", report.architecture[:200] + shape),
        *([("Task", report.task)] if report.task else []),
        *_pictures(report.vision),
        ("Parameters", count(report.parameters)),
    ]
    if tokenizer := report.tokenizer:
        template = "a chat template" if tokenizer.has_chat_template else "no chat template"
        facts.append(("Tokenizer", f"{tokenizer.kind}, {tokenizer.tokens:,} tokens, {template}"))
    if memory := report.memory:
        longest = report.target.context if report.target else report.trained_context or _EXAMPLE_CONTEXT
        context = context or min(longest, _EXAMPLE_CONTEXT)
        state = memory.recurrent_state + context * memory.cache_per_token
        cache = f", {byte_size(state)} of KV cache for {context:,} tokens" if state else ""
        facts.append(("Memory", f"{byte_size(memory.weights)} of weights{cache}"))
    facts += [("Note", note) for note in report.notes]
    target = f" for {report.target.name}" if report.target else ""
    facts += [(f"Compiles{target}", f"no. {reason}") for reason in report.blockers] or [(f"Compiles{target}", "yes")]
    tables = [_table(facts)]
    if report.types:
        shares = ((share.type, share.tensors, byte_size(share.size), f"{share.share:.1%}") for share in report.types)
        tables.append(_table(shares, "Type", "Tensors", "Size", "Share"))
    if report.target:
        tables += _target_tables(report.target)
    if report.tensors:
        tensors = ((tensor.name, tensor.type, list(tensor.shape), byte_size(tensor.size)) for tensor in report.tensors)
        tables.append(_table(tensors, "Tensor", "Type", "Shape", "Size"))
    return tables


def _target_tables(target: TargetReport) -> list[Table]:
    ops = ((row.op, row.nodes, row.support, row.how) for row in target.ops)
    tables = [_table(ops, "Op", "Nodes", "Support", "As")]
    if target.size is not None:
        weights = ((row.type, row.treatment, row.form) for row in target.weights)
        tables += [_table(weights, "Weights", "Treatment", "As"), _mode_table(target)]
    return tables


def _mode_table(target: TargetReport) -> Table:
    platforms = list(target.modes[0].estimated_token_ms)
    rows = (
        (
            mode.weights,
            byte_size(mode.size),
            byte_size(mode.memory),
            *(f"{mode.estimated_token_ms[name]:,.1f}" for name in platforms),
        )
        for mode in target.modes
    )
    speeds = (f"Estimated ms a token, {name}" for name in platforms)
    return _table(rows, "--weights", "Expected size", f"Memory for {target.context:,} tokens", *speeds)


def _artifact_tables(report: ArtifactReport) -> list[Table]:
    tables = _manifest_tables(report.manifest, report.size) if report.manifest else []
    contents = [(name.replace("_", " ").capitalize(), _brief(value)) for name, value in report.contents.items()]
    tables += [_table(contents)] if contents else []
    for estimate in report.estimates:
        programs = (
            (each.stage, each.name, each.calls, f"{each.call_ms:,.2f}", f"{each.share:.1%}")
            for each in estimate.programs
        )
        tables += [
            _table([(f"Intel's estimate for the NPU {estimate.platform}", estimate)]),
            _table(programs, "Stage", "Program", "Calls", "Estimated ms a call", "Share"),
        ]
    return tables


def _brief(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(name if isinstance(item, dict) else f"{name}={item}" for name, item in value.items())
    if isinstance(value, list) and len(value) > _PORTS_SHOWN:
        value = [*value[:_PORTS_SHOWN], f"and {len(value) - _PORTS_SHOWN} more"]
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if not value else "; ".join(map(str, value)) if isinstance(value, list) else str(value)


def _manifest_tables(manifest: Manifest, size: int) -> list[Table]:
    model, limits, interface = manifest.model, manifest.limits, manifest.interface
    facts = [
        ("Model", f"{model.name} ({model.architecture}, {count(model.parameters)} parameters)"),
        ("Task", manifest.task),
        *_pictures(manifest.vision),
        ("Target", manifest.target),
        ("Made by", f"ggmlc {manifest.ggmlc}, format {manifest.format}"),
        ("Source", manifest.source.name + (f" with {manifest.lora.name}" if manifest.lora else "")),
        ("Size", f"{byte_size(size)} in {len(manifest.files)} files"),
        ("Weights", manifest.weights.summary),
        ("Limits", f"{limits.context:,} tokens of context, {limits.prompt:,} of prompt"),
        *((name.replace("_", " ").capitalize(), _brief(value)) for name, value in manifest.details.items()),
        *(("Defect", defect.text) for defect in manifest.defects),
        *(("Checked", line) for line in manifest.checked),
        *(("Not checked", line) for line in manifest.not_checked),
    ]
    ports = [
        *_ports("input", interface.inputs),
        *_ports("output", interface.outputs),
        *_ports("state", interface.state),
    ]
    return [_table(facts), _table(ports, "Role", "Name", "Type")]


def _pictures(vision: Vision | None) -> list[tuple[str, str]]:
    if not vision:
        return []
    tokens = f"{'' if vision.side else 'up to '}{vision.most_tokens:,} tokens"
    return [("Pictures", f"{tokens} each, by a projector of the type {vision.projector}")]


def _ports(role: str, ports: list[Port]) -> list[tuple[str, str, str]]:
    rows = [(role, port.name, port.type) for port in ports]
    if len(rows) <= _PORTS_SHOWN + 1:
        return rows
    return [*rows[:_PORTS_SHOWN], (role, f"and {len(rows) - _PORTS_SHOWN} more", "")]
