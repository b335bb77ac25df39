"""What a user may choose about an artefact. The command line, the Python API and the manifest all derive from this."""

import os
from collections.abc import Mapping
from enum import Enum, auto
from typing import Annotated, Any, Literal, get_args

from msgspec import Struct
from msgspec.structs import replace

from ggmlc.support.choices import choose
from ggmlc.support.errors import GgmlcError

WeightMode = Literal["exact", "int8", "int4"]
WEIGHT_MODES: tuple[WeightMode, ...] = get_args(WeightMode)
FEWEST_TOKENS = 2
SMALLEST_GROUP = 32  # of weights that share a scale. Every group is a multiple of it.
NO_CALIBRATION = "none"

_WRITERS = ("compile", "export_ir")


class Takes(Enum):
    NOTHING = auto()
    WEIGHT_MODE = auto()
    TOKENS = auto()
    GROUP_SIZE = auto()
    NAME = auto()
    NAMES = auto()  # kept as one text, joined by commas
    KEYS = auto()  # likewise
    FILE = auto()
    FOLDER = auto()


class Flag(Struct, frozen=True):
    takes: Takes
    help: str
    commands: tuple[str, ...] = ("compile",)
    common: bool = False  # it applies to every target; each target names the other options that it accepts
    finishes: bool = False  # it may be given to finish an artefact


class Options(Struct, frozen=True, omit_defaults=True):
    """None leaves the choice to the target."""

    weights: Annotated[
        WeightMode,
        Flag(Takes.WEIGHT_MODE, "Keep the weights, or requantise them with loss.", (*_WRITERS, "inspect"), common=True),
    ] = "exact"
    group_size: Annotated[
        int | None,
        Flag(
            Takes.GROUP_SIZE,
            "int4, int8: a scale for each N weights, not the target's fastest layout.",
            (*_WRITERS, "inspect"),
            common=True,
        ),
    ] = None
    calibration: Annotated[
        str | None,
        Flag(Takes.FILE, "int4, int8: a text to fit the weights to, or `none` to skip that.", _WRITERS, common=True),
    ] = None
    context: Annotated[
        int | None,
        Flag(Takes.TOKENS, "The most tokens of a prompt and its answer together.", (*_WRITERS, "inspect"), common=True),
    ] = None
    prompt_limit: Annotated[int | None, Flag(Takes.TOKENS, "The most tokens of a prompt.")] = None
    prefill_chunk: Annotated[
        int | None, Flag(Takes.TOKENS, "How many tokens of a prompt a static graph takes at a time.", _WRITERS)
    ] = None
    stateless: Annotated[bool, Flag(Takes.NOTHING, "Make the KV cache inputs and outputs.", ("export_ir",))] = False
    lora: Annotated[str | None, Flag(Takes.FILE, "A LoRA adapter in GGUF form.", _WRITERS, common=True)] = None
    mmproj: Annotated[
        str | None,
        Flag(Takes.FILE, "cpu, gpu, npu: a vision projector, or `auto` for the model's own.", ("compile", "inspect")),
    ] = None
    chat_template: Annotated[
        str | None, Flag(Takes.FILE, "A Jinja chat template, in place of the model's.", _WRITERS, common=True)
    ] = None
    ignore_key: Annotated[
        str | None,
        Flag(
            Takes.KEYS,
            "Compile the file as if it lacked this key. May be repeated.",
            (*_WRITERS, "inspect"),
            common=True,
        ),
    ] = None
    platform: Annotated[
        str | None,
        Flag(
            Takes.NAMES,
            "npu: one or more of 3720, 4000, 5010, lunar-lake and so on. gpu: xmx or no-xmx.",
            finishes=True,
        ),
    ] = None
    soc: Annotated[
        str | None, Flag(Takes.NAME, "qnn, ascend: the chip, like SM8650, X1E80100 or Ascend310P3.", finishes=True)
    ] = None
    om: Annotated[str | None, Flag(Takes.FILE, "ascend: the OM that ATC made of this model.", finishes=True)] = None
    share_weights: Annotated[
        bool, Flag(Takes.NOTHING, "qnn: one binary for prefill and decode. Only the device can load it.")
    ] = False
    dump_ir: Annotated[
        str | None, Flag(Takes.FOLDER, "Write ggmlc's IR after each pass into this new folder.", _WRITERS, common=True)
    ] = None

    @classmethod
    def of_call(cls, command: str, keywords: Mapping[str, Any]) -> Options:
        """From the keyword arguments of a function of the Python API."""
        for name in keywords.keys() - flags_of(command).keys():
            raise TypeError(f"{command}() got an unexpected keyword argument {name!r}")
        options = cls(**{name: _normalized(name, value) for name, value in keywords.items() if value is not None})
        if options.weights == "exact" and command in _WRITERS:
            for name in sorted(options.chosen().keys() & {"group_size", "calibration"}):
                raise GgmlcError(f"{spelled(name)} applies only to lossy weights.", "Add --weights int4 or int8.")
        return options

    @property
    def calibrates(self) -> bool:
        return self.weights != "exact" and (self.calibration or "").lower() != NO_CALIBRATION

    def chosen(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        return {name: value for name in FLAGS if (value := getattr(self, name)) != getattr(Options(), name)}

    def without_paths(self) -> Options:
        """A path means nothing on another machine, and a manifest must not be able to make ggmlc open one."""
        return replace(self, **{name: None for name, flag in FLAGS.items() if flag.takes in (Takes.FILE, Takes.FOLDER)})


FLAGS: dict[str, Flag] = {name: get_args(hint)[1] for name, hint in Options.__annotations__.items()}


def flags_of(command: str) -> dict[str, Flag]:
    return {name: flag for name, flag in FLAGS.items() if command in flag.commands}


def spelled(name: str) -> str:
    """An option as the command line has it."""
    return "--" + name.replace("_", "-")


def _normalized(name: str, value: Any) -> Any:
    match FLAGS[name].takes:
        case Takes.WEIGHT_MODE:
            return choose(value, WEIGHT_MODES, "weight mode")
        case Takes.TOKENS if value < FEWEST_TOKENS:
            raise GgmlcError(f"{spelled(name)} is {value}.", f"Give a count of at least {FEWEST_TOKENS} tokens.")
        case Takes.GROUP_SIZE if value < SMALLEST_GROUP or value % SMALLEST_GROUP:
            raise GgmlcError(
                f"{spelled(name)} is {value}.",
                f"Give a multiple of {SMALLEST_GROUP}, such as 128, or leave it out for the target's fastest layout.",
            )
        case Takes.NAMES | Takes.KEYS if not isinstance(value, str):
            return ",".join(value) or None
        case Takes.FILE | Takes.FOLDER:
            return os.fspath(value) or None
    return value
