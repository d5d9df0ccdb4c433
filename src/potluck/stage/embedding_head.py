"""The loop of an embedding model's only stage."""

import time
from itertools import islice
from typing import NoReturn

import numpy as np
from msgspec.structs import replace

from potluck.core.errors import BadModelError, BusyError, ContextExceededError, InvalidRequestError
from potluck.core.timing import Activity
from potluck.engine.encoder import Encoder
from potluck.process.child import Inbox
from potluck.stage import protocol
from potluck.stage.requests import TOKENS_ONLY, HeadRequestTable, Preprocessor
from potluck.stage.watchdog import Watchdog

_MAX_INPUTS = 1024


class EmbeddingHead:
    """Takes the same requests as a Head, one for each input, and embeds what waits in batches."""

    def __init__(
        self,
        setup: protocol.Setup,
        head: protocol.HeadSetup,
        inbox: Inbox,
        outbox: protocol.Outbox,
        watchdog: Watchdog,
    ) -> None:
        self._watchdog = watchdog
        watchdog.expect(head.cost.stages[-1], setup.options.context)
        self._context = setup.options.context
        self._inbox = inbox
        self._outbox = outbox
        self._encoder = Encoder(setup.file, setup.options, outbox.report_loading)
        self._waiting: dict[str, list[int]] = {}  # The accepted requests' tokens, oldest first.
        self._preprocessor = Preprocessor(self._encoder.vocabulary, head.trained_context, inbox)
        self._requests = HeadRequestTable(
            self._preprocessor, outbox, on_end=lambda id: self._waiting.pop(id, None)
        )
        self._bind(setup.placement)

    def run(self) -> NoReturn:
        while True:
            for _, envelope in self._inbox.take(wait=not self._waiting):
                self._receive(envelope)
            if self._waiting:
                self._report_status()
                self._embed_batch()
            self._report_status()

    def _bind(self, placement: str) -> None:
        self._requests.clear()
        self._activity = Activity()
        self._outbox.bind(placement)

    def _receive(self, envelope: bytes) -> None:
        if not envelope:  # The preprocessor has finished with a request.
            for request in self._requests.take_preprocessed():
                self._submit(request.start, request.tokens)
            return
        message = protocol.read_message(envelope, protocol.STAGE_INPUTS)
        if isinstance(message, protocol.StartRequest):
            self._start(message)
        elif isinstance(message, protocol.StopRequest):
            self._requests.remove(message.request)
        elif isinstance(message, protocol.Rebind):
            self._bind(message.placement)

    def _start(self, start: protocol.StartRequest) -> None:
        if (request := self._requests.add(start)) is None:
            return
        if start.task == "generate":
            why = "This is an embedding model, so it can't continue a prompt. Choose a chat model."
            self._requests.refuse(start.request, InvalidRequestError(why))
        elif len(self._requests.by_id) > _MAX_INPUTS:
            why = "Too many inputs at once. Try again shortly."
            self._requests.refuse(start.request, BusyError(why))
        elif isinstance(start.prompt, str) or start.task in TOKENS_ONLY:
            self._preprocessor.submit(request)
        else:
            self._submit(start, list(start.prompt))

    def _submit(self, start: protocol.StartRequest, tokens: list[int]) -> None:
        id = start.request
        if start.task == "embed truncated":
            tokens = self._encoder.truncated(tokens)
        if len(tokens) > self._context:
            self._requests.refuse(id, ContextExceededError("The input is too long."), len(tokens))
            return
        try:
            self._encoder.check(tokens)
        except InvalidRequestError as error:
            self._requests.refuse(id, error)
        else:
            self._waiting[id] = tokens
            self._outbox.to_client(start.client, protocol.Accepted(id, len(tokens)))

    def _embed_batch(self) -> None:
        size = self._encoder.batch_size(self._waiting.values())
        batch = dict(islice(self._waiting.items(), size))
        started_s = time.perf_counter()
        self._watchdog.start(sum(map(len, batch.values())))
        vectors = self._encoder.embed(list(batch.values()))
        self._watchdog.stop()
        elapsed_s = time.perf_counter() - started_s
        for id, vector in zip(batch, vectors, strict=True):
            if np.isfinite(vector).all():
                self._requests.finish(protocol.Embedded(id, vector.astype("<f4").tobytes()))
            else:
                why = "The model's numbers overflowed on it. Choose another quantisation."
                self._requests.refuse(id, BadModelError(why))
        self._activity = Activity(
            prompt_tokens=self._activity.prompt_tokens + sum(map(len, batch.values())),
            tokens=self._activity.tokens + size,
            tokens_per_s=size / elapsed_s,
            stages_s=(elapsed_s,),
        )

    def _report_status(self) -> None:
        rate = self._activity.tokens_per_s if self._requests.by_id else 0.0
        activity = replace(self._activity, waiting=len(self._waiting), tokens_per_s=rate)
        self._requests.report(activity)
