"""The share of llama.cpp's chat templates whose own tool calls, and reasoning, Potluck reads back.

Each template renders an assistant's turn, which is parsed as if the model had written it after
Potluck's prompt. A template counts if any way of giving it the turn shows the call or the
reasoning, or if it has think tags. The ratio is the lower of the two shares.
"""

import json
import os
import re
from datetime import datetime
from itertools import product

from potluck.chat.prompt import build_prompt
from potluck.chat.protocol import RenderRequest, Templates
from potluck.chat.template import ChatTemplate
from potluck.core.errors import PotluckError
from potluck.core.requests import Message, Tool, Tools
from tests.chat.outputs import Output, process, request
from tests.support.llama_source import source_folder

NOW = datetime(2026, 1, 2)
QUESTION, THOUGHT, ANSWER = "Is it wet in Oslo?", "I should look that up.", "It rains today."
PROPERTIES = {
    "city": {"type": "string", "description": "Where"},
    "days": {"type": "integer", "description": "How far ahead"},
    "exact": {"type": "boolean", "description": "Whether by the hour"},
    "hours": {"type": "array", "description": "Which", "items": {"type": "integer"}},
}
TOOLS = (
    Tool("forecast", "The weather", {"type": "object", "properties": PROPERTIES, "required": []}),
    Tool("clock", "The time", {"type": "object", "properties": {}, "required": []}),
)
CALLS = [("forecast", {"city": "Oslo, Norway", "days": 2, "exact": True, "hours": [6, 18]})]
CALLS += [("clock", {})]
TAGS = re.compile(r"</?think>|\[THINK\]")
# A vocabulary would say which tokens are control tokens. Here, those that look like one are.
CONTROL = re.compile(r"(<[|｜][^<>\s]+[|｜]>|<\|\w+>|</s>)")


def turn_after(template, **turn):
    """The rest of the text after the question, with the assistant's turn or its prompt."""
    functions = [
        {"name": each.name, "description": each.description, "parameters": each.parameters}
        for each in TOOLS
    ]
    tools = [{"type": "function", "function": each} for each in functions]
    messages = [{"role": "user", "content": QUESTION}, *[turn | {"role": "assistant"}] * bool(turn)]
    switches = {"enable_thinking": True, "thinking": True, "add_generation_prompt": not turn}
    try:
        return template.render(messages, NOW, tools=tools, **switches).partition(QUESTION)[2]
    except PotluckError:
        return ""


def turns_with_calls(template, thought):
    for count, as_text, content in product((2, 1), (False, True), ("", None)):
        calls = [
            {
                "id": f"abcdefgh{number}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given) if as_text else given},
            }
            for number, (name, given) in enumerate(CALLS[:count])
        ]
        text = turn_after(template, content=content, tool_calls=calls, **thought)
        if "Oslo, Norway" in text and "{'city'" not in text and '\\"city' not in text:
            yield text, CALLS if "clock" in text else CALLS[:1]


def read(source, template, turn, thought):
    """What a client would get, had the model written the turn."""
    asked = request(Message("user", QUESTION), tools=Tools(TOOLS), think=True)
    try:
        prompt = build_prompt(RenderRequest(Templates(source, "<s>", "</s>"), asked, NOW))
    except PotluckError as error:
        return Output(str(error))
    begun, tags = prompt.text.partition(QUESTION)[2], prompt.syntax.tags
    shared = os.path.commonprefix([begun, turn])  # noqa: RUF071 - They are no paths.
    if shared != begun and shared.rfind("<") > shared.rfind(">"):  # It ends inside a tag.
        shared = shared[: shared.rfind("<")]
    output = turn.removeprefix(shared)
    if prompt.syntax.start == "reasoning" and tags.close not in output:
        output = tags.close + output  # The history leaves out what the model must have written.
    # The output stops at the token that ends a turn.
    ending = turn_after(template, content=ANSWER, **thought).partition(ANSWER)[2].strip()
    output = output.rstrip().removesuffix(ending)
    pieces = [piece.encode() for piece in CONTROL.split(output) if piece]
    controls = [piece for piece in pieces if CONTROL.fullmatch(piece.decode())]
    return process(pieces, prompt.syntax, controls=controls, tools=Tools(TOOLS))


def check(source):
    """Whether its calls and its reasoning are read back. None for what it doesn't render."""
    template = ChatTemplate(source, "<s>", "</s>")
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
    calls = reasoning = None
    if calling := next(turns_with_calls(template, thought), None):
        output = read(source, template, calling[0], thought)
        try:
            calls = (output.text.strip(), output.calls) == ("", calling[1])
        except ValueError:
            calls = False
        if THOUGHT in calling[0]:
            reasoning = output.reasoning == THOUGHT
    if THOUGHT in (turn := turn_after(template, content=ANSWER, **thought)):
        output = read(source, template, turn, thought)
        is_right = (output.reasoning, output.text.strip()) == (THOUGHT, ANSWER)
        reasoning = is_right and reasoning is not False
    elif reasoning is None and (tags := TAGS.search(source)):  # It only opens or drops reasoning.
        opener, begun = tags[0].replace("/", ""), turn_after(template)
        closer = opener[0] + "/" + opener[1:]
        turn = f"{begun.partition(opener)[0]}{opener}\n{THOUGHT}{closer}{ANSWER}"
        output = read(source, template, turn, thought)
        reasoning = (output.reasoning, output.text.strip()) == (THOUGHT, ANSWER)
    return calls, reasoning


def run():
    files = sorted((source_folder() / "models/templates").glob("*.jinja"))
    results = {file.stem: check(file.read_text("utf-8")) for file in files}
    figures = {}
    for column, kind in enumerate(("calls", "reasoning")):
        shown = {name: each[column] for name, each in results.items() if each[column] is not None}
        missed = [name for name, is_right in shown.items() if not is_right]
        figures[kind] = {"of": len(shown), "share": 1 - len(missed) / len(shown), "missed": missed}
    return {"ratio": min(each["share"] for each in figures.values())} | figures
