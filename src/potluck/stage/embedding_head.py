"""The only stage of an embedding model. It speaks the head's protocol, and batches what waits."""

import time
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NoReturn

import msgspec
import numpy as np
from msgspec.structs import replace

from potluck.core.errors import (
    BadModelError,
    BusyError,
    ContextExceededError,
    InvalidRequestError,
    PotluckError,
)
from potluck.core.timing import Activity
from potluck.engine.encoder import Encoder
from potluck.process.child import Parent
from potluck.stage import protocol
from potluck.stage.preprocessing import Tokenised, Tokeniser

_MAX_INPUTS = 1024

_Incoming = (
    protocol.Rebind | protocol.StartRequest | protocol.StopRequest | Tokenised | protocol.Refused
)


class EmbeddingHead:
    def __init__(self, setup: protocol.Setup, parent: Parent) -> None:
        self._setup = setup
        self._parent = parent
        self._encoder = Encoder(
            Path(setup.path),
            setup.options,
            lambda fraction: parent.send(protocol.Loading(fraction)),
        )
        self._tokeniser = Tokeniser(self._encoder.vocabulary, setup.options.context, parent)
        self._starts: dict[str, protocol.StartRequest] = {}
        self._waiting: dict[str, list[int]] = {}  # Those that were accepted, oldest first.
        self._activity = Activity()

    def run(self) -> NoReturn:
        decode = msgspec.msgpack.Decoder(_Incoming).decode
        self._begin(self._setup.placement)
        while True:
            for _, body in self._parent.inbox.take(wait=not self._waiting):
                self._receive(decode(body))
            if self._waiting:
                self._report_load()
                self._embed_batch()
            self._report_load()

    def _begin(self, placement: str) -> None:
        for request in list(self._starts):
            self._forget(request)
        self._activity = Activity()
        self._parent.send(protocol.Ready(placement))

    def _receive(self, message: _Incoming) -> None:
        if isinstance(message, protocol.Rebind):
            self._begin(message.placement)
        elif isinstance(message, protocol.StartRequest):
            self._start(message)
        elif message.request not in self._starts:
            pass  # It ended while this message was on its way.
        elif isinstance(message, protocol.StopRequest):
            self._forget(message.request)
        elif isinstance(message, protocol.Refused):
            self._end(message)
        else:
            self._submit(message.request, message.tokens)

    def _start(self, start: protocol.StartRequest) -> None:
        self._starts[start.request] = start
        if start.task == "answer":
            why = "This is an embedding model, so it can't continue a prompt. Choose a chat model."
            self._refuse(start.request, InvalidRequestError(why))
        elif len(self._starts) > _MAX_INPUTS:
            self._refuse(start.request, BusyError("Too many inputs at once. Try again shortly."))
        elif isinstance(start.prompt, str):
            self._tokeniser.submit(start)
        else:
            self._submit(start.request, list(start.prompt))

    def _submit(self, request: str, tokens: list[int]) -> None:
        task = self._starts[request].task
        if task == "count":
            self._end(protocol.Accepted(request, len(tokens)))
            return
        if task == "embed truncated":
            tokens = self._encoder.truncated(tokens)
        if len(tokens) > self._setup.options.context:
            self._refuse(request, ContextExceededError("The input is too long."), len(tokens))
            return
        try:
            self._encoder.check(tokens)
        except InvalidRequestError as error:
            self._refuse(request, error)
        else:
            self._waiting[request] = tokens
            self._tell(protocol.Accepted(request, len(tokens)))

    def _embed_batch(self) -> None:
        size = self._encoder.batch_size(self._waiting.values())
        batch = dict(islice(self._waiting.items(), size))
        started_s = time.perf_counter()
        vectors = self._encoder.embed(list(batch.values()))
        elapsed_s = time.perf_counter() - started_s
        for request, vector in zip(batch, vectors, strict=True):
            if np.isfinite(vector).all():
                self._end(protocol.Embedded(request, vector.astype("<f4").tobytes()))
            else:
                why = "The model's numbers overflowed on it. Choose another quantisation."
                self._refuse(request, BadModelError(why))
        self._activity = Activity(
            prompt_tokens=self._activity.prompt_tokens + sum(map(len, batch.values())),
            tokens=self._activity.tokens + size,
            tokens_per_s=size / elapsed_s,
            stages_s=(elapsed_s,),
        )

    def _refuse(self, request: str, error: PotluckError, length: int | None = None) -> None:
        self._end(protocol.Refused(request, error.failure(), length))

    def _end(self, last: protocol.Response) -> None:
        self._tell(last)
        self._forget(last.request)

    def _tell(self, answer: protocol.Response) -> None:
        client = self._starts[answer.request].client
        self._parent.send(protocol.ForClient(client, answer.request, protocol.encode(answer)))

    def _forget(self, request: str) -> None:
        del self._starts[request]
        self._waiting.pop(request, None)
        self._tokeniser.forget(request)

    def _report_load(self) -> None:
        rate = self._activity.tokens_per_s if self._starts else 0.0
        activity = replace(self._activity, waiting=len(self._waiting), tokens_per_s=rate)
        self._parent.send(
            protocol.HeadStatus(Counter(s.client for s in self._starts.values()), activity)
        )
