"""How the command line parses its options."""

import re
from collections.abc import Callable, Sequence
from inspect import Parameter, signature
from typing import Annotated, Any

import typer

from ggmlc.artifact.options import FEWEST_TOKENS, WEIGHT_MODES, Flag, Options, Takes, flags_of, spelled
from ggmlc.support.choices import choose
from ggmlc.support.errors import GgmlcError

_METAVARS = {Takes.NAME: "NAME", Takes.NAMES: "NAME", Takes.KEYS: "KEY", Takes.FILE: "FILE", Takes.FOLDER: "DIR"}


def choice(what: str, known: Sequence[str], *flags: str, help: str) -> object:
    def parse(name: str) -> str:
        try:
            return choose(name, known, what)
        except GgmlcError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(*flags, parser=parse, metavar="|".join(known), autocompletion=lambda: list(known), help=help)


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each of the `Options` that the command takes, in place of its `**options`."""
    own = [
        parameter for parameter in signature(command).parameters.values() if parameter.kind is not Parameter.VAR_KEYWORD
    ]
    added = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=getattr(Options(), name), annotation=_annotation(name, flag))
        for name, flag in flags_of(command.__name__).items()
    ]
    command.__signature__ = signature(command).replace(parameters=own + added)  # type: ignore[attr-defined]
    return command


def _annotation(name: str, flag: Flag) -> Any:
    match flag.takes:
        case Takes.NOTHING:
            return Annotated[bool, typer.Option(spelled(name), help=flag.help)]
        case Takes.WEIGHT_MODE:
            return Annotated[str, choice("weight mode", WEIGHT_MODES, help=flag.help)]
        case Takes.TOKENS:
            return Annotated[int | None, typer.Option(parser=_token_count, metavar="N", help=flag.help)]
        case Takes.GROUP_SIZE:
            return Annotated[int | None, typer.Option(metavar="N", help=flag.help)]
    option = typer.Option(spelled(name), metavar=_METAVARS[flag.takes], help=flag.help)
    repeats = flag.takes in (Takes.NAMES, Takes.KEYS)
    return Annotated[list[str] | None, option] if repeats else Annotated[str | None, option]


def _token_count(text: str) -> int:
    written = re.fullmatch(r"(\d{1,9}|\d{1,3}(?:,\d{3}){1,2})(k?)", text.strip().lower())
    if not written or (count := int(written[1].replace(",", "")) * (1024 if written[2] else 1)) < FEWEST_TOKENS:
        raise typer.BadParameter(f"Give a count of at least {FEWEST_TOKENS} tokens, such as 4096 or 4k.")
    return count
