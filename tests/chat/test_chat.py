from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from potluck.chat.template import ChatTemplate
from potluck.chat.text import AnswerText
from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import Message
from tests.support import real_models

NOW = datetime(2026, 1, 2)
HELLO = [Message("user", "hi")]


def render(source, messages=HELLO):
    return ChatTemplate(source, "<s>", "</s>").render(messages, NOW)


@given(st.text("ab é😀", max_size=30), st.text("ab😀", min_size=1, max_size=3), st.integers(1, 5))
def test_pieces_cut_anywhere_give_the_text_up_to_the_stop_string(text, stop, size):
    data, answer, released = text.encode(), AnswerText([stop]), ""
    for start in range(0, len(data), size):
        if not answer.stopped:
            released += answer.feed(data[start : start + size], last=start + size >= len(data))
    assert (released, answer.stopped) == (text.split(stop)[0], stop in text)


def test_a_models_own_template_renders_as_transformers_does():
    tokenizer = AutoTokenizer.from_pretrained(real_models.folder("135M"))
    turns = [("user", "{{ 7 * 7 }} <b>"), ("assistant", "Hm.\n"), ("user", "  and 😀?")]
    expected = tokenizer.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        tokenize=False,
        add_generation_prompt=True,
    )
    assert render(tokenizer.chat_template, [Message(*turn) for turn in turns]) == expected


def test_templates_get_what_transformers_gives_them():
    source = (
        "{{ bos_token }}{{ strftime_now('%Y') }}{% for m in messages %}{% generation %}"
        "{{ '<é>' | tojson }}{% endgeneration %}{% break %}{% endfor %}{{ eos_token }}"
    )
    assert render(source) == '<s>2026"<é>"</s>'
    assert render(None) == "User: hi\nAssistant:"


def test_a_templates_refusal_is_the_callers_error():
    with pytest.raises(InvalidRequestError, match="Roles must alternate"):
        render("{{ raise_exception('Roles must alternate') }}")


@pytest.mark.parametrize(
    "source",
    ["{% if %}", "{{ messages.__class__.__mro__ }}", "{{ 1 / 0 }}", "x" * 300_000],
    ids=["syntax", "sandbox", "arithmetic", "size"],
)
def test_a_broken_template_is_the_models_error(source):
    with pytest.raises(BadModelError, match="chat template"):
        render(source)
