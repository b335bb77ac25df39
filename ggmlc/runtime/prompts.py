"""Makes the tokens of a prompt from a text or a conversation, within an artefact's limits."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from ggmlc.artifact.manifest import Manifest
from ggmlc.runtime.chat.messages import Message, Tool, read_messages
from ggmlc.runtime.chat.replies import without_reasoning
from ggmlc.runtime.limits import checked_tokens, require_within
from ggmlc.runtime.tokenizer import Tokenizer
from ggmlc.support.errors import GgmlcError, TooLongError

if TYPE_CHECKING:
    from PIL.Image import Image

    from ggmlc.runtime.picture_prompts import PicturePrompts

MAX_PICTURES = 128  # in a conversation; each is held at the model's size, however small it came
_ANSWER_SHARE = 4  # a conversation that is cut leaves this part of the context for the answer


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]  # a picture is one marker
    pictures: Sequence[Image]
    length: int  # with each picture's tokens
    dropped: int = 0  # how many old messages were left out


class Prompts:
    def __init__(self, manifest: Manifest, tokenizer: Tokenizer, pictures: PicturePrompts | None) -> None:
        self._manifest, self._tokenizer, self._pictures = manifest, tokenizer, pictures
        self._limit = min(manifest.limits.prompt, manifest.limits.context - 1)

    def read_pictures(self, images: Any) -> list[Image]:
        """At the size that the model takes."""
        if images is None or (isinstance(images, list | tuple) and not images):
            return []
        if not self._pictures:
            raise GgmlcError("This artefact reads no pictures.", "Compile the model with --mmproj and its projector.")
        return self._pictures.read(images)

    def continuing(self, text: str, pictures: Sequence[Image]) -> Prompt:
        return self._within_limit(self._encoded(self._marked(text, len(pictures)), pictures, whole=True))

    def answering(
        self, given: object, last: Sequence[Image], tools: Sequence[Tool], *, reasons: bool, room: int | None
    ) -> Prompt:
        """`last` come before the last message. With `room` for an answer, the oldest turns are dropped to make it."""
        pictures: list[Image] = []

        def mark(text: str, images: Any) -> str:
            pictures.extend(own := self.read_pictures(images))
            if len(pictures) > MAX_PICTURES:
                raise GgmlcError(f"The messages have over {MAX_PICTURES} pictures, the limit.", "Leave some out.")
            return self._marked(text, len(own))

        *earlier, final = read_messages(given, mark)
        at = len(pictures) - self._picture_count([final])
        pictures[at:at] = last
        messages = [*earlier, final | {"content": self._marked("", len(last)) + final["content"]}]
        kept = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
        starts = [kept, *(index for index in range(kept + 1, len(messages)) if messages[index]["role"] == "user")]

        @cache
        def starting_at(start: int) -> Prompt:
            settings = {} if reasons else {"enable_thinking": False}
            text = self._tokenizer.chat_template().render(messages[:kept] + messages[start:], tools, **settings)
            shown = pictures[: self._picture_count(messages[:kept])] + pictures[self._picture_count(messages[:start]) :]
            prompt = self._encoded(text if reasons else without_reasoning(text), shown, whole=False)
            return replace(prompt, dropped=start - kept)

        def fits(start: int) -> bool:
            context = self._manifest.limits.context
            try:
                return starting_at(start).length <= min(self._limit, context - min(room or 0, context // _ANSWER_SHARE))
            except TooLongError:
                return False

        whole = room is None or fits(kept)
        return self._within_limit(starting_at(kept if whole else starts[bisect_left(starts[:-1], True, key=fits)]))

    def words(self, prompt: Prompt) -> list[int]:
        """Its tokens but for the pictures."""
        marker = self._pictures and self._pictures.marker
        return checked_tokens(self._manifest, (token for token in prompt.ids if token != marker))

    def _marked(self, text: str, count: int) -> str:
        return self._pictures.marked(text, count) if self._pictures else text

    def _picture_count(self, messages: Sequence[Message]) -> int:
        return sum(each["content"].count(self._pictures.vision.marker) for each in messages) if self._pictures else 0

    def _encoded(self, text: str, pictures: Sequence[Image], whole: bool) -> Prompt:
        ids = self._tokenizer.encode(self._pictures.framed(text) if self._pictures else text, whole=whole)
        return Prompt(text, ids, pictures, self._pictures.length(ids, pictures) if self._pictures else len(ids))

    def _within_limit(self, prompt: Prompt) -> Prompt:
        self.words(prompt)
        what = "The text, with its pictures," if prompt.pictures else "The text"
        require_within(self._manifest, prompt.length, self._limit, "prompt limit", what)
        return prompt
