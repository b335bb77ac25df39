"""The closing lines of `compile`, `export-ir`, `verify` and `bench`."""

from typing import TYPE_CHECKING

from ggmlc.artifact.folder import Artifact
from ggmlc.support.units import byte_size, count
from ggmlc.targets.base import OWN_FOLDER
from ggmlc.terminal import output

if TYPE_CHECKING:
    from ggmlc.driver.bench import Benchmark, PooledBenchmark
    from ggmlc.driver.verify.verification import Verification

_COMMANDS = {"generate": "ggmlc run {}", "embed": "ggmlc embed {} TEXT", "rank": "ggmlc rerank {} QUERY TEXT"}


def print_artifact(artifact: Artifact, seconds: float) -> None:
    manifest, path = artifact.manifest, str(artifact.path)
    output.result("Wrote  ", f"{path} ({manifest.target}, {byte_size(artifact.size)}) in {seconds:.1f} s")
    output.result("Weights", manifest.weights.summary)
    limit = (
        f", of which a prompt may take {manifest.limits.prompt:,}"
        if manifest.limits.prompt < manifest.limits.context
        else ""
    )
    output.result("Context", f"{manifest.limits.context:,} tokens{limit}")
    argument = output.command(f"./{path}" if path.startswith("-") else path)
    for note in artifact.notes:
        output.result("Note   ", note.replace(OWN_FOLDER, argument), prose=OWN_FOLDER not in note)
    output.result("Run it ", _COMMANDS[manifest.task].format(argument))


def artifact_report(artifact: Artifact, seconds: float) -> dict[str, object]:
    notes = [note.replace(OWN_FOLDER, output.command(str(artifact.path))) for note in artifact.notes]
    facts = {"path": str(artifact.path), "size": artifact.size, "seconds": round(seconds, 3)}
    return facts | {"notes": notes, "manifest": artifact.manifest}


def print_verification(report: Verification) -> None:
    from ggmlc.driver.verify.comparison import PooledComparison

    for note in report.notes:
        output.note(note)
    output.result("Files     ", f"all {report.files} match their checksums")
    results = "logits"
    if isinstance(measured := report.comparison, PooledComparison):
        results, limit = "scores" if measured.least_cosine is None else "vectors", f"limit {measured.error_limit:.2g}"
        output.result("Error     ", f"at most {measured.relative_error:.2g} over {measured.texts:,} texts ({limit})")
        if measured.least_cosine is not None:
            output.result("Cosine    ", f"at least {measured.least_cosine:.6f}")
    elif measured:
        output.result(
            "KL        ", f"{measured.kl:.2g} over {measured.positions:,} positions (limit {measured.kl_limit:.2g})"
        )
        output.result("Top-1     ", f"{measured.top1_agreement:.0%} agreement")
        change = measured.perplexity / measured.source_perplexity - 1
        output.result(
            "Perplexity",
            f"{measured.perplexity:.2f}, against the file's {measured.source_perplexity:.2f} ({change:+.1%})",
        )
    verdicts = {
        "match": f"passed: the artefact gives the file's {results}",
        "lossy": "passed: the artefact differs from the file only by the expected effect of less precise weights",
        "intact": "the files are intact; the results were not checked",
    }
    for fault in report.faults:
        output.error(fault)
    if report.ok:
        output.result("Verdict   ", verdicts[report.verdict])


def print_benchmark(report: Benchmark | PooledBenchmark) -> None:
    from ggmlc.driver.bench import PooledBenchmark

    for note in report.notes:
        output.note(note)
    device = report.device
    lines = {
        "Model": f"{report.model} ({report.architecture}, {count(report.parameters)} parameters) for {report.target}",
        "Weights": report.weights,
        "Device": f"{device.kind}: {device.name}" + (f", driver {device.driver}" if device.driver else ""),
        "Machine": f"{report.processor}, {byte_size(report.memory)}, {report.system}",
        "Versions": ", ".join(f"{name} {version}" for name, version in report.versions.items()),
        "Load": f"{report.load_seconds:.2f} s",
    }
    if isinstance(report, PooledBenchmark):
        lines["Texts"] = "; ".join(f"{rate:,.1f} a second of {n} tokens" for n, rate in report.texts_per_second.items())
    else:
        wait = f"{report.first_token_seconds:.3g} s to the first token after {report.prompt_tokens:,}"
        lines["Prompt"] = f"{report.prompt_tokens_per_second:,.1f} tokens/s: {wait}"
        lines["Answer"] = f"{report.answer_tokens_per_second:,.1f} tokens/s, over {report.answer_tokens} tokens"
    for label, line in lines.items():
        output.result(label.ljust(8), output.one_line(line))
