"""What a request gets where it sets nothing.

Its alias's values come first, then those of the model's manifest from Ollama, then the author's.
"""

from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from potluck.control.model_manager import ModelManager
from potluck.core.aliases import Alias, Parameters
from potluck.core.errors import InvalidRequestError, PotluckError
from potluck.core.requests import ChatRequest, Message
from potluck.models.library import Library, Manifest
from potluck.threads import SingleFlight, in_thread


class Defaults:
    """Finds a model's defaults. A loaded model's manifest is read only once."""

    def __init__(self, library: Library, models: ModelManager) -> None:
        self._models = models
        self._by_key = lru_cache(maxsize=64)(lambda key: defaults_of(library.manifest(key)))
        self._reading = SingleFlight[Alias]()

    async def of(self, model: str, alias: Alias | None) -> Alias:
        """For a name in the cluster's spelling."""
        own = Alias(model, model)
        with suppress(PotluckError):  # Serving meets the same error, and may wait for it to pass.
            own = await self._reading.run(model, partial(self._read, model))
        own = replace(own, name=model, model=model)
        return alias.over(own) if alias else own

    async def _read(self, model: str) -> Alias:
        if deployment := self._models.running_as(model):
            return await in_thread(partial(self._by_key, deployment.model.key))
        return defaults_of(await self._models.manifest(model))


def defaults_of(manifest: Manifest) -> Alias:
    """An option that is unknown or out of range is passed over, since no user wrote it."""
    values: dict[str, Any] = {}
    for name, value in (*manifest.header.sampling().items(), *manifest.defaults.items()):
        with suppress(InvalidRequestError):
            values |= Parameters.of({name: value}).given()
    system = manifest.defaults.get("system")
    system = system if isinstance(system, str) else None
    return Alias(manifest.name, manifest.name, system, Parameters(**values))


def with_defaults(request: ChatRequest, defaults: Alias) -> ChatRequest:
    given, generation, messages = defaults.parameters, request.generation, request.messages
    values = {name: value for name, value in given.given().items() if name in request.unset}
    if values.get("top_k") == -1:
        values["top_k"] = 0
    if values.get("seed") == -1:  # The request has a random one already.
        del values["seed"]
    generation = replace(generation, sampling=replace(generation.sampling, **values))
    if generation.max_tokens is None and (given.num_predict or 0) > 0:
        generation = replace(generation, max_tokens=given.num_predict)
    if defaults.system and messages and all(message.role != "system" for message in messages):
        messages = (Message("system", defaults.system), *messages)
    return replace(
        request,
        model=defaults.model,
        messages=messages,
        generation=generation,
        stop=request.stop or given.stop or (),
        context=request.context or given.num_ctx,
    )
