"""The requests that a head holds, and their preprocessing. Both kinds of head use this.

Invariants:
- A request is in the table from its StartRequest until its last response, a StopRequest or a
  Rebind. Only the main thread changes the table.
- Other threads know a request as an object and never by its id. So their result can't be taken
  for that of a later request with the same id.
- Every request that is given to the preprocessor comes back, with its tokens or with an error,
  unless it has ended meanwhile.
"""

import re
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from potluck.core import pictures
from potluck.core.errors import BusyError, InvalidRequestError, PotluckError, UnavailableError
from potluck.core.requests import Tokens
from potluck.core.timing import Activity, RingCost, RoundTrip
from potluck.core.units import MIB, format_size
from potluck.engine.host import note_request_size
from potluck.engine.vocabulary import Vocabulary
from potluck.process.child import Inbox
from potluck.scheduler.sampling import Grammar
from potluck.stage import protocol
from potluck.threads import ThreadPool

if TYPE_CHECKING:
    from potluck.stage.grammar import GrammarCompiler
    from potluck.stage.pictures import Pictures

MAX_GRAMMAR_CHARS = MIB
MAX_COMPILE_S = 10.0
MAX_TOP_LOGPROBS = 100
MAX_TEXT_BYTES = 16 * MIB  # Of detokenised text, so that it fits one message between nodes.
MAX_BIAS = 1e6
# Some of libllama's tokenizers recurse for each character of a word, at some hundred bytes of
# stack each, and llguidance recurses along a schema's references. So the threads get deep stacks,
# and a word that could still overflow one is refused.
MAX_RUN_CHARS = 100_000
_STACK_BYTES = 192 * MIB
_HALF_A_RUN = re.compile(rf"\S{{{MAX_RUN_CHARS // 2}}}|\s{{{MAX_RUN_CHARS // 2}}}")
_TOO_LONG_A_RUN = re.compile(rf"(?<!\S)\S{{{MAX_RUN_CHARS}}}|(?<!\s)\s{{{MAX_RUN_CHARS}}}")
TOKENS_ONLY = ("count", "tokenize", "tokenize as a prompt")  # The preprocessor answers these.
_TURN_S = 0.02
_MAX_PENDING = 256  # For each step of preprocessing.
_TOO_MANY_PROMPTS = "Too many prompts at once. Try again shortly."
_TOO_MANY_SCHEMAS = "Too many schemas are being compiled. Try again shortly."


@dataclass(eq=False)
class HeadRequest:
    """One request at a head."""

    start: protocol.StartRequest
    ended: bool = False  # It has left the table, so work on it can be skipped.
    # The preprocessor fills these in.
    tokens: list[int] = field(default_factory=list)
    tiles: dict[int, tuple[bytes, int]] = field(default_factory=dict)  # Files and places, by key.
    grammar: Grammar | None = None
    response: protocol.Response | None = None  # If that is all that it asks for.
    error: PotluckError | None = None
    # These are for its trace.
    speculation_at_start: tuple[int, int, float, int] = (0, 0, 0.0, 0)
    round_trips: list[RoundTrip] = field(default_factory=list)


class HeadRequestTable:
    """A head's requests by id. It sends each one's last response, and removes it then."""

    def __init__(
        self, preprocessor: "Preprocessor", outbox: protocol.Outbox, on_end: Callable[[str], object]
    ) -> None:
        """`on_end` is called with the id of each request that has left the table."""
        self.by_id: dict[str, HeadRequest] = {}
        self._preprocessor = preprocessor
        self._outbox = outbox
        self._on_end = on_end

    def add(self, start: protocol.StartRequest) -> HeadRequest | None:
        """None if the table has it already."""
        if start.request in self.by_id:
            return None
        request = self.by_id[start.request] = HeadRequest(start)
        note_request_size(_size(start))
        return request

    def take_preprocessed(self) -> Iterator[HeadRequest]:
        """The requests that are ready to run. The others get their response."""
        while self._preprocessor.done:
            request = self._preprocessor.done.popleft()
            if request.ended:
                continue
            if request.error:
                self.refuse(request.start.request, request.error)
            elif request.response:
                self.finish(request.response)
            else:
                yield request

    def finish(self, last: protocol.Response) -> None:
        self._outbox.to_client(self.by_id[last.request].start.client, last)
        self.remove(last.request)

    def refuse(self, id: str, error: PotluckError, prompt_tokens: int | None = None) -> None:
        self.finish(protocol.Refused(id, error.failure(), prompt_tokens))

    def remove(self, id: str) -> None:
        if request := self.by_id.pop(id, None):
            request.ended = True
            self._on_end(id)
            note_request_size(_size(request.start))

    def clear(self) -> None:
        for id in list(self.by_id):
            self.remove(id)

    def report(
        self, activity: Activity, draft_failure: str | None = None, measured: RingCost | None = None
    ) -> None:
        clients = Counter(request.start.client for request in self.by_id.values())
        self._outbox.to_node(protocol.HeadStatus(clients, activity, draft_failure, measured))


class Preprocessor:
    """Tokenises prompts and compiles grammars on other threads, so that decoding carries on.

    A request that is ready, or has failed, is put in `done`, and an empty message in the inbox
    wakes the main thread. Grammars have their own queue, so a slow one delays no plain prompt.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        trained_context: int,
        inbox: Inbox,
        reader: "Pictures | PotluckError | None" = None,
    ) -> None:
        """`reader` takes pictures, or is why they are refused."""
        self._reader = reader
        self.done: deque[HeadRequest] = deque()
        self._vocabulary = vocabulary
        self._most_tokens = trained_context + protocol.UNSETTLED_TOKENS
        self._inbox = inbox
        # This holds for every thread that the process starts from now on, which are those of these
        # pools. Only the part of a stack that is used takes memory.
        threading.stack_size(_STACK_BYTES)
        self._prompts = ThreadPool("prompts", threads=1, backlog=_MAX_PENDING)
        self._grammars = ThreadPool("grammars", threads=1, backlog=_MAX_PENDING)
        # A compilation can't be interrupted. So it runs here while the thread above times it, and
        # one that is past its time keeps a thread until it is over.
        self._compilations = ThreadPool("compilations", threads=2, backlog=_MAX_PENDING)

    def submit(self, request: HeadRequest) -> None:
        self._queue(self._check, request)

    def _queue(self, step: Callable[[HeadRequest], None], request: HeadRequest) -> None:
        if not self._prompts.post(partial(self._run, step, request)):
            self._finish(request, BusyError(_TOO_MANY_PROMPTS))

    def _run(self, step: Callable[[HeadRequest], None], request: HeadRequest) -> None:
        try:
            if not request.ended:
                step(request)
        except PotluckError as error:
            self._finish(request, error)
        except Exception as error:
            traceback.print_exc()
            why = f"Unexpected {error!r} while preparing the request. Try again, or change it."
            self._finish(request, PotluckError(why))

    def _check(self, request: HeadRequest) -> None:
        start = request.start
        self._check_options(start)
        if isinstance(start.prompt, tuple):
            self._vocabulary.check(start.prompt, "The prompt")
            self._tokenize(iter([list(start.prompt)]), request)
        elif any(map(_has_too_long_a_run, (start.prompt, start.suffix or ""))):
            raise InvalidRequestError(
                f"The prompt has a run of {MAX_RUN_CHARS:,} characters that is all spaces, or has "
                "none. Break it up, or leave it out."
            )
        elif start.suffix is not None:
            self._tokenize(self._vocabulary.fill_in_steps(start.prompt, start.suffix), request)
        else:
            files = {pictures.digest(file): file for file in start.pictures}
            picture = partial(self._picture_tokens, request, files) if files else None
            special = start.task != "tokenize"
            self._tokenize(
                self._vocabulary.tokenize_in_steps(start.prompt, special, picture), request
            )

    def _picture_tokens(
        self, request: HeadRequest, files: dict[str, bytes], digest: str
    ) -> list[int]:
        if not (file := files.get(digest)):
            return []
        if self._reader is None or isinstance(self._reader, PotluckError):
            raise self._reader or UnavailableError(
                "The model was loaded without its projector, which reads pictures. The log of its "
                "last node says why. Unload it, and ask again."
            )
        tokens, tiles = self._reader.tokens(file)
        request.tiles |= {key: (file, place) for key, place in tiles.items()}
        return tokens

    def _tokenize(self, steps: Iterator[list[int]], request: HeadRequest) -> None:
        """A long prompt takes turns with the others."""
        start, turn_ends_s = request.start, time.perf_counter() + _TURN_S
        for request.tokens in steps:
            if len(request.tokens) > self._most_tokens and start.task not in TOKENS_ONLY:
                break
            if time.perf_counter() > turn_ends_s:
                return self._queue(partial(self._tokenize, steps), request)
        if request.tokens and request.tokens[-1] < 0:
            raise InvalidRequestError("A prompt can't end with a picture. Add some text after it.")
        if start.task == "count":
            request.response = protocol.Accepted(start.request, len(request.tokens))
        elif start.task in TOKENS_ONLY:
            pieces = list(map(cache(self._vocabulary.name), request.tokens))
            if sum(map(len, pieces)) > MAX_TEXT_BYTES:
                limit = format_size(MAX_TEXT_BYTES)
                raise InvalidRequestError(f"These tokens make over {limit} of text. Send fewer.")
            request.response = protocol.Tokenized(start.request, Tokens(request.tokens, pieces))
        if start.task != "generate" or start.generation.grammar is None:
            self._finish(request)
        elif not self._grammars.post(partial(self._run, self._compile, request)):
            raise BusyError(_TOO_MANY_SCHEMAS)
        return None

    def _check_options(self, start: protocol.StartRequest) -> None:
        generation, bias = start.generation, start.generation.sampling.logit_bias
        self._vocabulary.check(start.output_tokens, "The answer so far")
        self._vocabulary.check([token for token, _ in bias], "logit_bias")
        if not all(abs(amount) <= MAX_BIAS for _, amount in bias):
            raise InvalidRequestError("A logit_bias is far too large. Use -100 to 100.")
        if not 0 <= (generation.logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise InvalidRequestError(f"Ask for 0 to {MAX_TOP_LOGPROBS} top logprobs.")
        if start.task == "generate" and len(generation.grammar or "") > MAX_GRAMMAR_CHARS:
            raise InvalidRequestError(
                f"The schemas and tools come to more than {format_size(MAX_GRAMMAR_CHARS)}. Send "
                "fewer or smaller ones."
            )

    def _compile(self, request: HeadRequest) -> None:
        source, output_tokens = request.start.generation.grammar, request.start.output_tokens
        assert source is not None
        try:
            future = self._compilations.submit(
                partial(self._compiler.compile, source, output_tokens)
            )
            request.grammar = future.result(MAX_COMPILE_S)
        except TimeoutError:
            if future.cancel():  # It never began, since slow ones hold both threads.
                raise BusyError(_TOO_MANY_SCHEMAS) from None
            raise InvalidRequestError(
                f"The schema took more than {MAX_COMPILE_S:.0f} s to compile. Simplify it."
            ) from None
        except PotluckError:
            raise
        except BaseException as error:  # A panic in Rust is not an Exception.
            why = f"llguidance failed: {error!r}. Ask without a schema or tools."
            raise PotluckError(why) from error
        self._finish(request)

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        from potluck.stage.grammar import GrammarCompiler  # Most heads never need llguidance.

        return GrammarCompiler(self._vocabulary)

    def _finish(self, request: HeadRequest, error: PotluckError | None = None) -> None:
        request.error = error
        self.done.append(request)
        self._inbox.post(b"")


def _size(start: protocol.StartRequest) -> int:
    return len(start.prompt) + sum(map(len, start.pictures))


def _has_too_long_a_run(text: str) -> bool:
    """A search holds up decoding, and a look at a few places nearly always saves it."""
    places = range(0, len(text), MAX_RUN_CHARS // 2)
    return any(_HALF_A_RUN.match(text, at) for at in places) and bool(_TOO_LONG_A_RUN.search(text))
