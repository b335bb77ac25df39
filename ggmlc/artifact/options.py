"""What a user may choose about an artefact."""

from typing import Literal

from msgspec import Struct

WeightMode = Literal["exact", "int8", "int4"]


class Options(Struct, frozen=True, omit_defaults=True):
    """Each target names the options that it accepts. None leaves the choice to the target."""

    weights: WeightMode = "exact"
    context: int | None = None
    prompt_limit: int | None = None
    prefill_chunk: int | None = None
    stateless: bool = False
    platform: str | None = None  # several are joined by commas
    soc: str | None = None
    om: str | None = None
    share_weights: bool = False

    def chosen(self) -> list[str]:
        """The names of the options that are not at their defaults."""
        return [name for name in self.__struct_fields__ if getattr(self, name) != getattr(Options(), name)]
