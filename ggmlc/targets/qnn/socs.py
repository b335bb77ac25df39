"""The Snapdragons that Qualcomm's compiler knows, and the names that they are sold under."""

import re
from typing import NamedTuple

from ggmlc.support.errors import GgmlcError, quoted

_FIRST_TO_SHARE_WEIGHTS = 73
# What Windows and shops add to a name. A plus sign stays, because it tells chips apart.
_DECORATION = re.compile(r"QUALCOMM\S* ORYON.*|QUALCOMM|SNAPDRAGON|\((R|TM)\)|FOR GALAXY|MOBILE PLATFORM|[^A-Z0-9+]")


class Soc(NamedTuple):
    name: str
    model: int  # Qualcomm's number for it
    hexagon: int  # the version of its NPU
    sold_as: str
    part_numbers: str | None = None  # a pattern for those of laptop processors, without their dashes
    has_float16: bool = True

    @property
    def shares_weights(self) -> bool:
        return self.hexagon >= _FIRST_TO_SHARE_WEIGHTS

    def is_called(self, plain_name: str) -> bool:
        names = "|".join(re.escape(_plain(name)) for name in (self.name, *self.sold_as.split("/")))
        numbers = self.part_numbers or self.name + r"\w\w"  # a phone's has a suffix, as SM8650-AB does
        return bool(re.fullmatch(f"{names}|({names})?{numbers}", plain_name))


_KNOWN = (
    Soc("SM8450", 36, 69, "8 Gen 1"),
    Soc("SM8475", 42, 69, "8+ Gen 1"),
    Soc("SM8550", 43, 73, "8 Gen 2"),
    Soc("SM8650", 57, 75, "8 Gen 3"),
    Soc("SM8750", 69, 79, "8 Elite"),
    Soc("SM8850", 87, 81, "8 Elite Gen 5"),
    Soc("SC8380XP", 60, 73, "X Elite / X Plus / X", r"X1[EP]?\d\d1\w\w"),
    Soc("SC8440XP", 94, 81, "X2 Elite", r"X2E(?!9[46])\d\d100"),
    Soc("SC8480XP", 88, 81, "X2 Elite Extreme", r"X2E9[46]100"),
    Soc("SM8635", 68, 73, "8s Gen 3", has_float16=False),
    Soc("SM7675", 70, 73, "7+ Gen 3", has_float16=False),
)
SOCS = tuple(soc for soc in _KNOWN if soc.has_float16)


def soc_named(name: str | None) -> Soc:
    """By its code, the name on the box or a part number, whatever their case and punctuation."""
    soc = next((soc for soc in _KNOWN if soc.is_called(_plain(name or ""))), None)
    if soc and soc.has_float16:
        return soc
    if soc:
        cause = f"The NPU of the Snapdragon {soc.sold_as} cannot compute in float16, which ggmlc's graphs need."
    else:
        cause = f"{quoted(name)} is not an SoC that ggmlc knows." if name else "A QNN binary is compiled for one SoC."
    raise GgmlcError(cause, f"Give --soc with one of {', '.join(f'{soc.name} ({soc.sold_as})' for soc in SOCS)}.")


def _plain(name: str) -> str:
    return _DECORATION.sub("", name.upper().replace("PLUS", "+"))
