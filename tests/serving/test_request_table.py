"""The choice of a replica. The cluster's simulator tests the rest of the table."""

from potluck.core.requests import Message
from potluck.serving.request_table import ReplicaRouter


def test_a_chat_returns_to_its_replica_unless_that_one_is_much_busier():
    router, system = ReplicaRouter(), Message("system", "Be brief.")
    chat = [system, Message("user", "one " * 300)]
    assert router.choose({"x": 1, "y": 0}, chat) == "y"
    assert router.choose({"x": 0, "y": 1}, [system, Message("user", "two")]) == "x"
    assert router.choose({"x": 1, "y": 0}, [system, Message("user", "two")]) == "y"
    chat += [Message("assistant", "1"), Message("user", "more")]
    assert router.choose({"x": 0, "y": 1}, chat) == "y"
    assert router.choose({"x": 0, "y": 3}, chat) == "x"
