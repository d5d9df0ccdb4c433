"""Ollama's models, in its registry or its folder: a JSON list of layers, each a blob by digest."""

import hashlib
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from potluck.core.errors import DECODE_ERRORS, BadModelError
from potluck.core.units import MIB
from potluck.models.files import Files
from potluck.models.hub.client import RegistryClient
from potluck.models.hub.repository import get_json
from potluck.models.inspection import Variant, inspect
from potluck.models.manifest import Manifest, model_key
from potluck.models.names import ModelName
from potluck.models.projectors import inspect_projector, optional_projector

MAX_TEXT_BYTES = MIB  # For a list of layers, the parameters and the system prompt.

_ACCEPT = {"Accept": "application/vnd.docker.distribution.manifest.v2+json"}
_KINDS = ("model", "projector", "params", "system")


class Layer(Struct, frozen=True, rename="camel"):
    """One blob of a model."""

    media_type: str
    digest: Annotated[str, Meta(pattern=r"\Asha256[:-][0-9a-f]{64}\Z")]
    size: Annotated[int, Meta(ge=0, le=1 << 48)]

    @property
    def file(self) -> str:
        return self.digest.replace(":", "-")


class Image(Struct, frozen=True):
    """What Ollama calls a manifest."""

    layers: tuple[Layer, ...] | None = None

    def of_kind(self, kind: str) -> list[Layer]:
        media_type = f"application/vnd.ollama.image.{kind}"
        return [layer for layer in self.layers or () if layer.media_type == media_type]

    def sizes(self) -> dict[str, int]:
        """The blobs that Potluck reads."""
        return {layer.file: layer.size for kind in _KINDS for layer in self.of_kind(kind)}

    def revision(self, name: ModelName) -> str:
        """It is the same in the registry and in every member's folder."""
        return hashlib.sha256(msgspec.json.encode([name.tag, *self.sizes()])).hexdigest()[:40]

    def key(self, name: ModelName) -> str:
        models = self.of_kind("model")
        if len(models) != 1 or self.of_kind("adapter"):
            raise BadModelError(
                f"{name} isn't one GGUF file: it runs in Ollama's cloud, has several parts, or has "
                "an adapter. Choose another tag, or a GGUF repository on huggingface.co."
            )
        return model_key(name, self.revision(name), models[0].file, converted=False)


def fetch_image(client: RegistryClient, name: ModelName) -> Image:
    url = f"{client.settings.endpoint}/v2/{name.registry_path}/manifests/{name.tag or 'latest'}"
    return get_json(client, url, Image, headers=_ACCEPT)[0]


def inspect_image(name: ModelName, image: Image, blobs: Files) -> Manifest:
    image.key(name)
    variant = Variant("", (name.tag,), (image.of_kind("model")[0].file,))
    manifest = inspect(name, image.revision(name), variant, blobs)
    defaults: dict[str, Any] = {}
    try:
        for layer in image.of_kind("params"):
            defaults |= msgspec.json.decode(_text(layer, blobs), type=dict[str, Any] | None) or {}
        for layer in image.of_kind("system"):
            defaults["system"] = _text(layer, blobs)
        msgspec.msgpack.encode(defaults)  # JSON has larger integers than a manifest can hold.
    except (*DECODE_ERRORS, OverflowError) as error:
        raise BadModelError(
            f"The parameters or the system prompt of {name} can't be read ({error}). Pull it again."
        ) from error
    for layer in image.of_kind("projector")[:1]:
        with optional_projector(name):
            own = replace(name, tag=""), layer.file[-40:], layer.file
            manifest = replace(manifest, projector=inspect_projector(*own, blobs))
    return replace(manifest, defaults=defaults)


def _text(layer: Layer, blobs: Files) -> str:
    if layer.size > MAX_TEXT_BYTES:
        raise ValueError(f"it is over {MAX_TEXT_BYTES // MIB} MiB")
    data = b"".join(blobs.stream(layer.file, 0, layer.size))
    if hashlib.sha256(data).hexdigest() != layer.digest[-64:]:
        raise ValueError("it doesn't match its digest")
    return data.decode("utf-8-sig")
