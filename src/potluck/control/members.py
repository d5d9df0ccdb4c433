"""Finding the member that a user has named."""

from potluck.cluster.state import Cluster
from potluck.core.errors import InvalidRequestError


def member_named(cluster: Cluster, text: str) -> str:
    """Its id. `text` is that id, or its name as `status` shows it, in any letter case."""
    names = cluster.names()
    exact = [id for id, name in names.items() if text in (id, name)]
    if found := exact or [id for id, name in names.items() if name.casefold() == text.casefold()]:
        return found[0]
    raise InvalidRequestError(
        f"No member that is here now is called {text[:80]!r}. "
        f"These are: {', '.join(sorted(names.values()))}."
    )
