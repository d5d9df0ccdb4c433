"""Any number of named tensors between two processes, with only a few in memory at a time."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from potluck.core.units import MIB
from potluck.jobs.channel import Address, Channel
from potluck.jobs.pytorch import pack, unpack

_BUNDLE_BYTES = 16 * MIB
_UNREAD_BUNDLES = 2
_PATIENCE_S = 0.2


def send_tensors(
    post: Channel, to: Address, topic: str, tensors: Iterable[tuple[str, Tensor]]
) -> None:
    sent = 0
    for sent, bundle in enumerate(_bundles(tensors), 1):
        if sent > _UNREAD_BUNDLES:
            post.receive(f"{topic}/read", to)
        post.send(to, topic, pack(bundle))
    post.send(to, topic, b"")
    for _ in range(min(sent, _UNREAD_BUNDLES)):
        post.receive(f"{topic}/read", to)


def receive_tensors(
    post: Channel, sender: Address, topic: str, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[dict[str, Tensor]]:
    """`meanwhile` is called several times a second while nothing comes."""
    while True:
        try:
            body = post.receive(topic, sender, _PATIENCE_S).body
        except TimeoutError:
            meanwhile()
            continue
        if not body:
            return
        yield unpack(body)
        post.send(sender, f"{topic}/read", b"")


def _bundles(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bundle: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bundle and size + tensor.nbytes > _BUNDLE_BYTES:
            yield bundle
            bundle, size = {}, 0
        bundle[name] = tensor
        size += tensor.nbytes
    if bundle:
        yield bundle
