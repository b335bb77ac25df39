"""Puts pictures into prompts."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from PIL import Image
from xxhash import xxh3_128_digest

from ggmlc.ir.vision import Vision
from ggmlc.runtime.pictures import Picture, read_pictures
from ggmlc.runtime.sight import fitted, picture_tokens, token_grid
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.errors import GgmlcError
from ggmlc.targets.feeds import Execute, PictureToken


class PicturePrompts:
    """In a text, each picture is first one marker. That gains its frame, is encoded, and then becomes its tokens."""

    def __init__(self, vision: Vision, tokenizer: Tokenizer, execute: Execute) -> None:
        self.vision, self._tokenizer, self._execute = vision, tokenizer, execute
        self._last: dict[bytes, list[PictureToken]] = {}

    @cached_property
    def marker(self) -> int:
        return self._tokenizer.encode(self.vision.marker, whole=False)[-1]

    def read(self, pictures: Iterable[Picture] | Picture) -> list[Image.Image]:
        return [fitted(picture, self.vision) for picture in read_pictures(pictures)]

    def marked(self, text: str, count: int) -> str:
        """The pictures come before the text."""
        if self.vision.marker in text:
            raise GgmlcError(
                f"The prompt has {self.vision.marker} in it, which stands for a picture.", "Leave that out."
            )
        return self.vision.marker * count + text

    def framed(self, prompt: str) -> str:
        """This comes after the chat template, which might trim the line breaks of a frame."""
        return prompt.replace(self.vision.marker, self.vision.before + self.vision.marker + self.vision.after)

    def length(self, ids: Sequence[int], pictures: Sequence[Image.Image]) -> int:
        """What `expanded` will give, without the work."""
        if ids.count(self.marker) != len(pictures):
            raise GgmlcError("The chat template leaves a picture out, or repeats one.", "Give it in a user's message.")
        grids = (token_grid(picture, self.vision) for picture in pictures)
        return len(ids) + sum(rows * columns - 1 for rows, columns in grids)

    def expanded(self, ids: Sequence[int], pictures: Sequence[Image.Image]) -> list[int]:
        """A chat gives its pictures again at each turn, so those of the last prompt are kept."""
        keys = [xxh3_128_digest(f"{picture.size}".encode() + picture.tobytes()) for picture in pictures]
        self._last = {
            key: self._last.get(key) or picture_tokens(picture, self.vision, self._execute, self.marker)
            for key, picture in dict(zip(keys, pictures, strict=True)).items()
        }
        waiting = map(self._last.__getitem__, keys)
        return [each for token in ids for each in (next(waiting) if token == self.marker else [token])]
