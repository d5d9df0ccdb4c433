"""What a user can do with a chat's turns, and what a reload keeps."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.product.browsing import button
from tests.product.test_dashboard import answer_briefly, go_on_and_on, send


@pytest.fixture
def page(visitor, split):
    page = visitor.open(split.node, "#chat")
    answer_briefly(page, split.model, 4)
    return page


def asked(visitor):
    bodies = [r.post_data_json for r in visitor.requests if r.url.endswith("/chat/completions")]
    return [[message["content"] for message in body["messages"]] for body in bodies]


def finished(page, questions):
    expect(page.locator(".question")).to_have_text(questions)
    expect(button(page, "Retry")).to_have_count(len(questions))


def test_every_turn_can_be_retried_edited_and_deleted(visitor, page):
    for count, question in enumerate(("One", "Two", "Three"), 1):
        send(page, question)
        finished(page, ["One", "Two", "Three"][:count])
    with page.expect_response("**/chat/completions"):
        button(page, "Retry").last.click()
    finished(page, ["One", "Two", "Three"])
    assert asked(visitor)[3] == asked(visitor)[2]

    visitor.expects_refusals("/chat/completions$")
    answers = page.locator(".answer").all_inner_texts()
    busy = {"error": {"message": "Too busy."}}
    page.route("**/chat/completions", lambda route: route.fulfill(status=429, json=busy), times=1)
    button(page, "Retry").first.click()
    button(page, "Answer again").click()
    expect(page.get_by_role("alert")).to_contain_text("Too busy.")
    expect(page.locator(".answer")).to_have_text(answers)
    page.reload()
    expect(page.locator(".answer")).to_have_text(answers)

    button(page, "Edit").nth(1).click()
    page.get_by_label("Question", exact=True).fill("Zwei")
    button(page, "Send again").click()
    expect(page.get_by_role("dialog")).to_contain_text("deletes the 1 turn after it")
    button(page, "Answer again").click()
    finished(page, ["One", "Zwei"])
    assert asked(visitor)[5][::2] == ["One", "Zwei"]

    button(page, "Delete this turn").first.click()
    button(page, "Delete").click()
    page.reload()
    finished(page, ["Zwei"])


def test_trying_again_replaces_a_partial_answer(visitor, page):
    chunks = ({"choices": [{"delta": {"content": "Fragm"}}]}, {"error": {"message": "Lost."}})
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    page.route("**/chat/completions", lambda route: route.fulfill(body=body), times=1)
    send(page, "One")
    button(page, "Try again").click()
    expect(page.locator(".turn footer")).to_contain_text("tokens/s")
    finished(page, ["One"])
    send(page, "Two")
    finished(page, ["One", "Two"])
    assert len(asked(visitor)[-1]) == 3 and "Fragm" not in str(asked(visitor))


def test_a_double_click_sends_once_escape_stops_and_a_reload_leaves_it_unfinished(visitor, page):
    visitor.expects_refusals("/chat/completions$")
    page.route("**/chat/completions", go_on_and_on)
    page.get_by_label("Message").fill("Tell me a story.")
    button(page, "Send").dblclick(delay=60)
    expect(page.locator(".answer")).to_contain_text(re.compile(r"(\w+\W+){6}"))
    expect(button(page, "Stop")).to_be_visible()
    page.locator(".question").click()
    page.keyboard.press("Escape")
    expect(page.locator(".turn footer")).to_contain_text("stopped")
    assert len(asked(visitor)) == 1

    button(page, "Retry").click()
    expect(button(page, "Stop")).to_be_visible()
    expect(page.locator(".answer")).to_contain_text(re.compile(r"\w+ \w+"))
    page.reload()
    expect(page.locator(".turn footer")).to_contain_text("Unfinished")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_reload_keeps_the_chat_its_model_and_what_was_typed(page, split):
    send(page, "Older")
    finished(page, ["Older"])
    button(page, "New chat").click()
    page.get_by_label("Model", exact=True).select_option(split.tiny)
    send(page, "Newer")
    finished(page, ["Newer"])
    button(page, "Older").click()
    page.get_by_label("Message").fill("Half a thou")
    page.reload()
    finished(page, ["Older"])
    expect(page.get_by_label("Message")).to_have_value("Half a thou")
    expect(page.get_by_label("Model", exact=True)).to_have_value(split.model)


@pytest.mark.parametrize("text", ["1.5", "0", "-5"])
def test_a_wrong_limit_is_refused_in_place(page, text):
    button(page, "Chat settings").click()
    field = page.get_by_label("Longest answer")
    field.clear()
    field.press_sequentially(text, delay=50)
    expect(page.get_by_role("alert")).to_contain_text("whole number")
    expect(field).to_have_value(text)
    assert page.evaluate("JSON.parse(localStorage['potluck.settings']).max_tokens") == 4
