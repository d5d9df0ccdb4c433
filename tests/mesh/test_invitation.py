import textwrap
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.core.errors import InvalidRequestError
from potluck.mesh.addresses import Address
from potluck.mesh.identity import Invitation

INVITATION = Invitation("abcdefghijklmnopqrstuvwx", ("192.168.1.20:8374",))
CODE = INVITATION.code()

hosts = st.sampled_from(["den", "a-b.local", "fe80::1%eth0"]) | st.ip_addresses().filter(
    lambda ip: not (ip.is_multicast or ip.is_unspecified or getattr(ip, "ipv4_mapped", None))
).map(str)
addresses = st.builds(Address, hosts, st.integers(1, 65535)).map(str)


@given(st.text(min_size=8) | st.just(INVITATION.secret), st.lists(addresses, max_size=5))
def test_a_code_is_one_word_that_reads_back(secret, addresses):
    invitation = Invitation(secret, tuple(addresses))
    assert invitation.code().isalnum()
    assert Invitation.parse(invitation.code()) == invitation


def test_the_usual_code_is_short_and_its_repr_is_safe():
    assert len(CODE) <= 50
    assert INVITATION.secret not in repr(INVITATION)


@pytest.mark.parametrize(
    "pasted",
    [
        f' "{CODE}"\r\n',
        f"\u201c{CODE.upper()}\u201d",
        "\n  ".join(textwrap.wrap(CODE, 11)),
        f"potluck up --join {CODE}",
    ],
)
def test_pasting_is_forgiven(pasted):
    assert Invitation.parse(pasted) == INVITATION


def test_every_cut_and_slip_is_caught():
    for index in range(3, len(CODE) - 1):
        slip = "a" if CODE[index] != "a" else "b"
        for bad in CODE[:index], CODE[:index] + slip + CODE[index + 1 :]:
            with pytest.raises(InvalidRequestError, match="cut short or mistyped"):
                Invitation.parse(bad)


@pytest.mark.parametrize(("code", "message"), [("hello", "isn't an inv"), ("pl2abc", "newer")])
def test_other_words_are_named(code, message):
    with pytest.raises(InvalidRequestError, match=message):
        Invitation.parse(code)


@given(st.text())
def test_noise_is_never_an_invitation(text):
    with pytest.raises(InvalidRequestError):
        Invitation.parse("pl1" + text)


@given(st.text("0129af:.[]%- /#?x", max_size=12))
def test_an_address_is_refused_or_reads_back(text):
    address = None
    with suppress(InvalidRequestError):
        address = Address.parse(text, "--peer")
    assert address is None or Address.parse(str(address), "--peer") == address


@pytest.mark.parametrize(
    ("text", "meaning"),
    [(" Den.Local ", "den.local:8374"), ("fd00::2", "[fd00::2]:8374"), ("[::1]:9", "[::1]:9")],
)
def test_addresses_as_people_write_them(text, meaning):
    assert str(Address.parse(text, "--peer")) == meaning
