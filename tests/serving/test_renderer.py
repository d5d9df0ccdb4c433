"""The real child processes, given templates that never end."""

import asyncio
from datetime import datetime

import psutil
import pytest

from potluck.chat.protocol import RenderRequest, Templates
from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import Message
from potluck.serving.renderer import Renderer
from tests.chat.outputs import request

ECHO = "{{ messages[0].content }}"
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = (
    "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}"
)


async def render(renderer, source, text="hi", **options):
    to_render = RenderRequest(
        Templates(source), request(Message("user", text), **options), datetime.now()
    )
    return (await renderer.render(source, to_render)).text


def run(scenario, cpu_s):
    async def main():
        renderer = Renderer(cpu_s)
        try:
            await scenario(renderer)
        finally:
            renderer.stop_idle()

    before = set(psutil.Process().children())
    asyncio.run(main())
    assert not psutil.wait_procs(set(psutil.Process().children()) - before, timeout=30)[1]


@pytest.mark.parametrize(
    ("source", "cpu_s", "limit"),
    [
        (LOOPS, 0.2, "0.2 s"),
        ("{{ 9 ** (9 ** 9) }}", 0.2, "0.2 s"),  # Computed while compiling.
        ("{{ 'x' * 10 ** 10 }}", 30, "512 MiB"),
        (DOUBLING, 30, "512 MiB"),
    ],
    ids=["loops", "power", "repetition", "doubling"],
)
def test_a_template_past_a_limit_is_refused_and_the_next_is_served(source, cpu_s, limit):
    async def scenario(renderer):
        with pytest.raises(BadModelError, match=f"chat template took over {limit}"):
            await render(renderer, source)
        assert await render(renderer, ECHO) == "hi"

    run(scenario, cpu_s)


def test_other_models_are_served_while_a_template_hangs():
    async def scenario(renderer):
        hanging = [asyncio.create_task(render(renderer, LOOPS)) for _ in range(6)]
        await asyncio.sleep(0)
        texts = [str(number) for number in range(20)]
        assert await asyncio.gather(*(render(renderer, ECHO, text) for text in texts)) == texts
        assert all(task.cancel() for task in hanging)
        await asyncio.wait(hanging)

    run(scenario, 200)


def test_odd_values_and_refusals_cross_the_pipe():
    async def scenario(renderer):
        assert await render(renderer, ECHO, "a\ud800", schema={"title": 10**30}) == "a?"
        with pytest.raises(InvalidRequestError, match="over 8,388,608 characters"):
            await render(renderer, "{{ 'x' * 9000000 }}")

    run(scenario, 30)


def test_a_schema_that_crashes_the_compiler_is_the_callers_error():
    chain = {f"n{n}": {"items": {"$ref": f"#/$defs/n{n + 1}"}} for n in range(20_000)}
    schema = {"$ref": "#/$defs/n0", "$defs": chain | {"n20000": {}}}

    async def scenario(renderer):
        with pytest.raises(InvalidRequestError, match="chema"):
            await render(renderer, ECHO, schema=schema)

    run(scenario, 30)
