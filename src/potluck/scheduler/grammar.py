"""What the scheduler needs of a grammar."""

from typing import Protocol

from potluck.scheduler.sampling import Mask


class Grammar(Protocol):
    """A place in a grammar. One that can't go on raises InvalidRequestError."""

    @property
    def complete(self) -> bool:
        """Whether nothing more may follow."""

    def allowed(self) -> Mask:
        """At least one token. The end tokens are among them wherever the text may end."""

    def accepts(self, token: int) -> bool: ...

    def forced(self) -> list[int]:
        """The tokens that must come next, if any."""

    def advance(self, token: int) -> None: ...

    def fork(self) -> "Grammar":
        """A copy to try guesses on. Nothing that happens to it affects this one."""
