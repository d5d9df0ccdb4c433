"""Which requests hold a slot of the cache, and which wait for one.

The running requests' known tokens fit in the cache; the youngest is set aside when they don't.
"""

from collections import deque

from potluck.core.errors import BusyError
from potluck.scheduler.cache import Cache, common_length
from potluck.scheduler.request import Request

MAX_WAITING = 64  # Beyond those that have a slot, or could have.
MAX_WAITING_RESUMED = 256  # Several replicas' answers may fall to one.
_HEADROOM = 16  # Cells kept for each running request, so that admitting one doesn't evict another.
_CHECKPOINT_BEFORE_END = 8  # A template often rewrites the last few tokens in the next turn.
_WORTH_SHARING = 8


class Admission:
    def __init__(self, cache: Cache) -> None:
        self.running: list[Request] = []  # Oldest first.
        self.waiting: deque[Request] = deque()
        self._cache = cache
        self._may_admit = False  # Whether anything has changed since the queue was last stuck.
        self._just_read: list[Request] = []

    def find(self, request_id: str) -> Request | None:
        return next((r for r in [*self.running, *self.waiting] if r.id == request_id), None)

    def add(self, request: Request) -> None:
        """An answer that has begun goes before new ones, and before longer ones like it."""
        most = MAX_WAITING_RESUMED if request.output_tokens else MAX_WAITING
        if len(self.running) + len(self.waiting) >= len(self._cache.slots) + most:
            raise BusyError(f"{most} requests are already waiting. Try again shortly.")
        later = (
            place
            for place, other in enumerate(self.waiting)
            if request.output_tokens
            and (not other.output_tokens or len(other.tokens) > len(request.tokens))
        )
        self.waiting.insert(next(later, len(self.waiting)), request)
        self._may_admit = True

    def remove(self, request: Request) -> None:
        self._may_admit = True
        if request.slot is None:
            self.waiting.remove(request)
            return
        keep = request.slot.firm if self._cache.can_trim else request.sent
        self._cache.release(request.slot, keep if request.generation.cache_prompt else 0)
        self.running.remove(request)
        request.slot = None
        request.guesses.clear()
        request.era += 1

    def note_read(self, request: Request) -> None:
        """The last of its prompt rows are in the batch being made."""
        if self._cache.can_trim and request.generation.cache_prompt:
            self._just_read.append(request)

    def free_cells(self) -> int:
        owed = sum(max(0, len(request.tokens) - request.sent) for request in self.running)
        return self._cache.capacity - self._cache.pinned - owed

    def update(self) -> None:
        """Before a batch gets any rows, since a stage applies its edits first."""
        while self._just_read:
            self._share(self._just_read.pop())
        while self.free_cells() < 0:
            youngest = self.running[-1]
            self.remove(youngest)
            self.waiting.appendleft(youngest)
        if self._may_admit:
            self._admit()
        if not self._cache.can_trim:
            self._save_checkpoints()

    def _share(self, read: Request) -> None:
        """Requests that come together, as after a recovery, found none of each other's prompts."""
        if (source := read.slot) is None:
            return
        for request in self.running:
            if request.slot and request.unread and request.generation.cache_prompt:
                most = min(source.firm, len(request.tokens) - 1)
                length = common_length(source.tokens, request.tokens, most)
                if (saved := length - request.sent) >= _WORTH_SHARING:
                    self._cache.adopt(request.slot, source, length)
                    request.cached = min(length, (request.cached or 0) + saved)
                    self._may_admit = True

    def _admit(self) -> None:
        while self.waiting and len(self.running) < len(self._cache.slots):
            request = self.waiting[0]
            reusable = request.tokens[:-1] if request.generation.cache_prompt else []
            source, length = self._cache.match(reusable)
            needed = len(request.tokens) - (length if source and source.busy else 0)
            if self.running and needed + _HEADROOM * len(self.running) > self.free_cells():
                break
            request.slot = self._cache.acquire(source, length)
            if request.cached is None:
                request.cached = length
            checkpoint = request.prompt_length - _CHECKPOINT_BEFORE_END
            if reusable and not self._cache.can_trim and checkpoint >= max(length, 1):
                request.checkpoint = checkpoint
            self.running.append(self.waiting.popleft())
        self._may_admit = False

    def _save_checkpoints(self) -> None:
        for request in self.running:
            if request.slot and request.checkpoint == request.sent:
                self._cache.checkpoint(request.slot)
                request.checkpoint = None
