"""The command line. It parses and prints; each command imports what it needs, so that --help is instant."""

import gc
import io
import os
import sys
import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ggmlc
from ggmlc.support.errors import GgmlcError, system_errors
from ggmlc.targets import DEVICE_NAMES, EXPORT_FORMATS
from ggmlc.terminal import output
from ggmlc.terminal.parameters import choice, with_options

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  ggmlc {line}" for line in lines)


ModelArgument = Annotated[
    str, Argument(help="A GGUF file, hf://owner/repo/file.gguf, hf://owner/repo:Q4_K_M or ollama://name:tag.")
]
ArtefactArgument = Annotated[Path, Argument(help="A folder that `compile` or `export-ir` wrote.")]
Force = Annotated[bool, Option("--force", help="Replace an earlier output of ggmlc.")]
Json = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]
Texts = Annotated[list[str] | None, Argument(help="With none, each line of standard input is a text.")]
Device = Annotated[
    str | None,
    Option(metavar="NAME", help="Which GPU runs a gpu artefact, such as GPU.0.  [default: the discrete one]"),
]
Truncate = Annotated[
    bool, Option("--truncate", help="Cut the end off a text that is too long, instead of refusing it.")
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ggmlc {ggmlc.__version__}")
        raise typer.Exit


def _print_json(report: object) -> None:
    import json

    import msgspec

    # Through the standard encoder, which escapes every character that a terminal might obey.
    print(json.dumps(msgspec.json.decode(msgspec.json.encode(report)), indent=2))


def _print_rows(rows: Iterable[Any]) -> None:
    """A JSON list, with a line for each row of an array."""
    import msgspec

    sys.stdout.write("[")
    for index, row in enumerate(rows):
        sys.stdout.write(f"{',' * bool(index)}\n{msgspec.json.encode(row.tolist()).decode()}")
    print("\n]")


def _require_task(artefact: Path, task: str) -> None:
    """Says which command an artefact is for, before any input is awaited."""
    from ggmlc.runtime.model import open_artifact, require_task

    require_task(open_artifact(artefact), task)


def _loaded(artefact: Path, **options: Any) -> ggmlc.Model:
    model = ggmlc.load(artefact, **options)
    for note in model.notes:
        output.note(note)
    return model


@app.callback(epilog=_examples("compile model.gguf --target npu", 'run model-npu --prompt "Why is the sky blue?"'))
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile GGUF language models for NPUs, GPUs and CPUs, with their weights exact."""


@app.command(
    epilog=_examples(
        "compile model.gguf --target npu",
        "compile model.gguf --target npu --weights int4 --context 4096",
        "compile hf://owner/repo:Q4_K_M --target cpu -o my-model",
        "compile model-npu --target npu    # finish it where Intel's compiler is",
    ),
    context_settings={"allow_extra_args": True},
)
@with_options
def compile(
    usage: typer.Context,
    model: ModelArgument,
    target: Annotated[
        str | None, choice("target", DEVICE_NAMES, "--target", "-t", help="What it will run on.  [required]")
    ] = None,
    folder: Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="[default: MODEL-TARGET]")] = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Compile a model for a device.

    The default context is the trained length for cpu and gpu, up to 8192 for ascend, and up to 2048 for the others.
    A model that embeds or ranks gets up to 512 on all but cpu and gpu.
    """
    if target is None:  # typer's own message would list no names
        usage.fail(f"Say what it will run on: --target {'|'.join(DEVICE_NAMES)}")
    if usage.args:
        usage.fail("Give one model, in quotes if its path has spaces. Name the folder to write with --output.")
    started = time.perf_counter()
    from ggmlc.terminal.progress import terminal_progress
    from ggmlc.terminal.summaries import artifact_report, print_artifact

    with terminal_progress() as progress:
        artifact = ggmlc.compile(model, target, folder, force=force, progress=progress, **options)
    if json:
        _print_json(artifact_report(artifact, time.perf_counter() - started))
    else:
        print_artifact(artifact, time.perf_counter() - started)


@app.command(
    epilog=_examples(
        "export-ir model.gguf -o model-ir", "export-ir model.gguf --context 1024", "export-ir model.gguf --format text"
    )
)
@with_options
def export_ir(
    model: ModelArgument,
    path: Annotated[
        Path | None, Option("--output", "-o", help="A folder; for text and dot a file, or else the screen.")
    ] = None,
    force: Force = False,
    format: Annotated[str, choice("format", EXPORT_FORMATS, help="What to write.")] = "openvino",
    **options: Any,
) -> None:
    """Write a model's graph, for no device in particular.

    With --context, it writes static graphs for prefill and decoding, whose KV cache has that length.
    """
    started = time.perf_counter()
    from ggmlc.terminal.progress import terminal_progress
    from ggmlc.terminal.summaries import print_artifact

    with terminal_progress() as progress:
        exported = ggmlc.export_ir(model, path, format=format, force=force, progress=progress, **options)
    if not isinstance(exported, str):
        print_artifact(exported, time.perf_counter() - started)
    elif path is None:
        print(exported, end="")


@app.command(
    epilog=_examples("inspect model.gguf", "inspect model.gguf --target npu --context 8192", "inspect model-npu --json")
)
@with_options
def inspect(
    path: Annotated[str, Argument(help="A GGUF file, an artefact folder or a .mindir bundle.")],
    json: Json = False,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor.")] = False,
    target: Annotated[
        str | None, choice("target", DEVICE_NAMES, "--target", "-t", help="Show what it makes of the model.")
    ] = None,
    **options: Any,
) -> None:
    """Describe a model or an artefact, and say whether it compiles."""
    report = ggmlc.inspect(path, tensors=tensors, target=target, **options)
    if json:
        _print_json(report)
    else:
        from ggmlc.terminal.reports import print_report

        print_report(report, options["context"])


@app.command(
    epilog=_examples(
        "run model-npu    # chat",
        'run model-npu --prompt "Why is the sky blue?"',
        'run model-cpu --prompt "Sum this letter up." < letter.txt',
    ),
    context_settings={"allow_extra_args": True},
)
def run(
    usage: typer.Context,
    artefact: ArtefactArgument,
    prompt: Annotated[
        str | None, Option("--prompt", "-p", help="It follows any piped text. With neither: chat.")
    ] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A picture, which comes before the prompt. May be repeated.")
    ] = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")] = None,
    max_tokens: Annotated[int, Option(min=1, metavar="N", help="The longest answer.")] = 4096,
    temperature: Annotated[
        float | None, Option(min=0, metavar="T", help="0, the default, always takes the likeliest token.")
    ] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample from the likeliest tokens that make up this share.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Sample from this many tokens.")] = None,
    repeat_penalty: Annotated[
        float | None, Option(metavar="R", help="Above 1, it makes a token less likely to come again.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. May be repeated.")] = None,
    json_schema: Annotated[Path | None, Option(metavar="FILE", help="Answer with JSON that keeps this schema.")] = None,
    tools: Annotated[Path | None, Option(metavar="FILE", help="Functions to offer, as OpenAI's JSON list.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False,
    prompt_lookup: Annotated[bool, Option("--prompt-lookup", help="Faster where answers quote the prompt.")] = False,
    draft: Annotated[Path | None, Option(metavar="DIR", help="A smaller model's artefact, to guess tokens.")] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Answer a prompt, or chat."""
    from ggmlc.terminal.chat import Conversation, Generate, as_report, show, typed_messages
    from ggmlc.terminal.json_options import read_json
    from ggmlc.terminal.piped import piped_prompt

    if usage.args:
        usage.fail(f"Give the prompt as an option: {output.command('--prompt', ' '.join(usage.args))}")
    _require_task(artefact, "generate")
    forms = {name: read_json(path) for name, path in (("json_schema", json_schema), ("tools", tools)) if path}
    if prompt == "-" or not sys.stdin.isatty():
        prompt = piped_prompt(None if prompt == "-" else prompt, raw)
    if prompt is None and (json or tools):
        usage.fail("--json and --tools are for one answer, and not for a chat. Give a --prompt.")
    model = _loaded(artefact, draft=draft, prompt_lookup=prompt_lookup, device=device)
    if not raw and not model.tokenizer.has_chat_template:
        output.note("The model has no chat template, so it will continue the text.")
    generate: Generate = partial(
        model.generate,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        repeat_penalty=repeat_penalty,
        seed=seed,
        stop=stop,
        raw=raw,
        **forms,
    )
    if prompt is None:
        model.read_pictures(image or ())  # a bad one should not wait for the first message
        remembers = not raw and model.tokenizer.has_chat_template
        Conversation(generate, max_tokens, remembers, system, image or ()).hold(typed_messages())
        return
    generation = generate(prompt, system=system, images=image)
    if json:
        _print_json(as_report(generation))
    else:
        show(generation, max_tokens, wraps=not json_schema)
    if json_schema and generation.finish_reason == "length":
        raise GgmlcError("The JSON was cut short.", "Raise --max-tokens, or limit the schema's texts and lists.")


@app.command(epilog=_examples("serve model-npu", "serve model-npu embedder-npu --port 9000"))
def serve(
    artefacts: Annotated[list[Path], Argument(help="Folders that `compile` wrote. A model's id is its folder's name.")],
    host: Annotated[str, Option(metavar="H", help="Any address but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="K", envvar="GGMLC_API_KEY", help="The key that clients must give.")
    ] = None,
    device: Device = None,
) -> None:
    """Serve models behind OpenAI's API."""
    from ggmlc.support.extras import missing_extra

    try:
        from ggmlc.runtime.server import listener
    except ModuleNotFoundError:
        raise missing_extra("serve") from None

    def ready(address: str, names: Sequence[str]) -> None:
        output.result("Serving", output.one_line(f"{', '.join(names)} at {address}"))

    listener.serve(artefacts, host, port, api_key, device, output.note, ready)


@app.command(epilog=_examples('embed model-npu "A first text." "A second."', "embed model-npu --truncate < lines.txt"))
def embed(artefact: ArtefactArgument, texts: Texts = None, truncate: Truncate = False, device: Device = None) -> None:
    """Print a JSON list with a vector of unit length for each text."""
    from ggmlc.terminal.piped import piped_lines

    _require_task(artefact, "embed")
    texts = texts or piped_lines()
    _print_rows(_loaded(artefact, device=device).embed(texts, truncate=truncate))


@app.command(epilog=_examples('rerank model-npu "Why is the sky blue?" < passages.txt'))
def rerank(
    artefact: ArtefactArgument,
    query: Annotated[str, Argument(help="What the texts should answer.")],
    texts: Texts = None,
    truncate: Truncate = False,
    device: Device = None,
) -> None:
    """Print a JSON list with a score for each text. A higher score is a better answer to the query."""
    from ggmlc.terminal.piped import piped_lines

    _require_task(artefact, "rank")
    texts = texts or piped_lines()
    _print_rows(_loaded(artefact, device=device).rerank(query, texts, truncate=truncate))


@app.command(epilog=_examples("verify model-npu", "verify model-npu --source model-F16.gguf --text mine.txt --json"))
def verify(
    artefact: ArtefactArgument,
    source: Annotated[
        str | None, Option(metavar="FILE", help="The GGUF file if it has moved, or a more precise file of the model.")
    ] = None,
    lora: Annotated[str | None, Option(metavar="FILE", help="The LoRA adapter, if it has moved.")] = None,
    mmproj: Annotated[str | None, Option(metavar="FILE", help="The vision projector, if it has moved.")] = None,
    text: Annotated[Path | None, Option(metavar="FILE", help="Measure on this text, of any length.")] = None,
    max_kl: Annotated[
        float | None,
        Option(min=0, metavar="X", help="Fail unless the logits were compared, and are within this KL divergence."),
    ] = None,
    device: Device = None,
    json: Json = False,
) -> None:
    """Check an artefact's files, and its results against the GGUF file's."""
    from ggmlc.terminal.progress import terminal_progress
    from ggmlc.terminal.summaries import print_verification

    with terminal_progress() as progress:
        report = ggmlc.verify(
            artefact, source, lora=lora, mmproj=mmproj, text=text, max_kl=max_kl, device=device, progress=progress
        )
    (_print_json if json else print_verification)(report)
    if not report.ok:
        raise typer.Exit(1)


@app.command(epilog=_examples("bench model-npu", "bench model-npu --json > figures.json"))
def bench(artefact: ArtefactArgument, device: Device = None, json: Json = False) -> None:
    """Measure an artefact's load time, and its prompt and answer rates, on this machine."""
    from ggmlc.terminal.progress import terminal_progress
    from ggmlc.terminal.summaries import print_benchmark

    with terminal_progress() as progress:
        report = ggmlc.bench(artefact, device=device, progress=progress)
    (_print_json if json else print_benchmark)(report)


def main() -> None:
    gc.set_threshold(100_000)  # imports and tracing make many objects and no garbage
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as under a service manager
            setattr(sys, name, Path(os.devnull).open("r+", encoding="utf-8"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        with system_errors():
            # On Windows, typer would put the values of variables and the names of files into a prompt.
            app(prog_name="ggmlc", windows_expand_args=False)
    except GgmlcError as error:
        output.error(str(error))
        sys.exit(1)
    finally:
        gc.freeze()  # spares the collection at exit
