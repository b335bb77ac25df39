"""A session in a child process, because its vendor's runtime can crash. The KV cache stays in that process too."""

from collections.abc import Mapping, Sequence

from ggmlc.ir.node import Array
from ggmlc.support.child import Child
from ggmlc.targets.host_cache import HostCacheSession
from ggmlc.targets.session import Device, Encoder, Session


class ChildSession(Session):
    """It is also its own `Runner`. Only tokens go to the child, and only results come back."""

    prompt_then_singles = False

    def __init__(self, child: Child[HostCacheSession]) -> None:
        self._child = child
        self.tolerance, self.notes, self.slow, self.packages = child.call(_traits)

    def runner(self) -> ChildSession:
        return self

    def encoder(self) -> Encoder:
        return lambda texts: self._child.call(_encode, texts)

    def hardware(self) -> Device | None:
        return self._child.call(HostCacheSession.hardware)

    def rewind(self, length: int) -> int:
        return self._child.call(HostCacheSession.rewind, length)

    def feed(self, tokens: Sequence[int]) -> Array:
        return self._child.call(HostCacheSession.feed, tokens)

    def feed_for_last(self, tokens: Sequence[int]) -> Array:
        return self._child.call(HostCacheSession.feed_for_last, tokens)

    def probe(self, tokens: Sequence[int]) -> Mapping[str, Array]:
        return self._child.call(HostCacheSession.probe, tokens)


def _traits(session: Session) -> tuple[float, Sequence[str], bool, tuple[str, ...]]:
    return session.tolerance, session.notes, session.slow, session.packages


def _encode(session: Session, texts: Sequence[Sequence[int]]) -> Array:
    return session.encoder()(texts)
