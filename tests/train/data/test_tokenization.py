import json
from datetime import datetime

import pytest
import sentencepiece
from tokenizers import Tokenizer, processors

from potluck.chat.prompt import build_prompt
from potluck.chat.protocol import RenderRequest, Templates
from potluck.core.errors import BadModelError, InvalidRequestError
from potluck.core.requests import ChatRequest, Generation, Message
from potluck.train.rows import IGNORED
from tests.engine.chain import vocabulary_of
from tests.support import real_models
from tests.support.safetensors_models import END, edit_json, write_json
from tests.train.data.opening import PLAIN, Opener, chat, epoch, examples, lines

TWO = lines({"messages": chat("q", "x", "r", "y")})
# As Qwen3's does, it shows reasoning in the last answer alone.
FORGETFUL = PLAIN.replace(
    "{{ m.content }}",
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}",
)
# As DeepSeek-R1's does, it opens the reasoning in a prompt and never shows it.
OPENING = PLAIN.replace("[assistant]", "[assistant]<think>").replace(
    "m.content", "m.content.split('</think>')[-1]"
)


def test_smollm2_learns_after_the_tokens_that_serving_gives_it(tmp_path):
    folder = real_models.folder("135M")
    turns = chat("Who rules Zorbia?", "\nQueen Ilsa, since 1204.", "And before? 😀", "Nobody")
    dataset = Opener(tmp_path, model=folder).open(lines({"messages": turns}))
    ((tokens, targets),) = examples(epoch(dataset))

    vocabulary = vocabulary_of(real_models.gguf_path("135M", "Q8_0"))
    templates = Templates(
        json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    )

    def served(count):
        request = ChatRequest("", tuple(Message(**turn) for turn in turns[:count]), Generation())
        text = build_prompt(RenderRequest(templates, request, datetime.now())).text
        assert "You are a helpful AI assistant" in text
        return vocabulary.tokenize(text, add_special=True)

    def learnt(tokens, targets):
        first = next(n for n, target in enumerate(targets) if target != IGNORED)
        return tokens[: first + 1], b"".join(vocabulary.name(t) for t in targets if t != IGNORED)

    assert learnt(tokens, targets) == (
        served(1),
        b"\nQueen Ilsa, since 1204.<|im_end|>Nobody<|im_end|>",
    )
    assert tokens[: len(served(3))] == served(3)


def test_only_answers_and_their_ends_are_learnt(tmp_path):
    assert Opener(tmp_path).shown(TWO) == ["[user]q$\n[assistant]«x$»\n[user]r$\n[assistant]«y$»"]


def test_an_answer_of_weight_zero_is_only_read(tmp_path):
    turns = chat("q", "x", "r", "y")
    turns[1]["weight"] = 0
    shown = Opener(tmp_path).shown(lines({"system": "s", "messages": turns}))
    assert shown == ["[system]s$\n[user]q$\n[assistant]x$\n[user]r$\n[assistant]«y$»"]


def test_a_template_that_rewrites_earlier_turns_gets_an_example_for_each(tmp_path):
    turns = chat("q", "x", "r", "y")
    turns[1]["reasoning_content"] = "hm"
    assert Opener(tmp_path, FORGETFUL).shown(lines({"messages": turns})) == [
        "[user]q$\n[assistant]x$\n[user]r$\n[assistant]«<think></think>y$»",
        "[user]q$\n[assistant]«<think>hm</think>x$»",
    ]


def test_a_template_that_opens_the_reasoning(tmp_path):
    shown = Opener(tmp_path, OPENING).shown(lines(chat("q", "<think>hm</think> x")))
    assert shown == ["[user]q$\n[assistant]<think>«hm\n</think>\n\nx$»"]


def test_a_template_that_closes_the_reasoning(tmp_path):
    opener = Opener(tmp_path, OPENING.replace("<think>", "<think></think>"))
    shown = opener.shown(lines(chat("q", "<think>hm</think> x")))
    assert shown == ["[user]q$\n[assistant]<think></think>«x$»"]


def test_a_model_without_a_template_learns_the_transcript_and_to_stop(tmp_path):
    opener = Opener(tmp_path, None)
    assert opener.shown(TWO) == ["User: q\nAssistant:« x$»User: r\nAssistant:« y$»"]
    template = opener.open(TWO).files["chat_template.jinja"].decode()
    assert Opener(tmp_path, template).shown(TWO) == Opener(tmp_path, None).shown(TWO)
    assert not opener.open("Plain words.", "a.txt").files


def test_a_chosen_template_ends_answers_with_the_models_own_token(tmp_path):
    opener, template = Opener(tmp_path), PLAIN.replace("{{ eos_token }}", "<end>")
    shown = opener.shown(TWO, template=template)
    assert shown == ["[user]q<end>\n[assistant]«x$»end>\n[user]r<end>\n[assistant]«y$»"]
    chosen = opener.open(TWO, template=template)
    assert f"«x{END}»<end>\n[user]r" in chosen.example
    assert chosen.files == {"chat_template.jinja": template.encode()}
    assert chosen.digest != opener.open(TWO, length=chosen.length).digest


def test_indentation_outlasts_a_template_that_trims(tmp_path):
    opener = Opener(tmp_path, PLAIN.replace("m.content", "m.content | trim"))
    assert opener.shown(lines(chat("q", "    x\n    y"))) == [
        "[user]q$\n[assistant]«    x\n    y$»"
    ]


SWITCHED = PLAIN.replace(
    "[assistant]", "[assistant]{{ '' if enable_thinking else '<think></think>' }}"
)
SWITCHED = SWITCHED.replace(
    "{{ m.content }}",
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}",
)


@pytest.mark.parametrize(
    "template, answer, note",
    [
        (FORGETFUL, "«<think>hm</think>x$»", "cot (as reasoning)"),
        (SWITCHED, "«<think>hm</think>x$»", "thinking turned on"),
        (PLAIN, "«<think>\nhm\n</think>\n\nx$»", "learnt between <think>"),
        (OPENING.replace("<think>", ""), "«<think>\nhm\n</think>\n\nx$»", "learnt between"),
        (OPENING.replace("<think>", "<think></think>"), "<think></think>«x$»", "no room"),
    ],
)
def test_reasoning_is_learnt_or_its_loss_is_reported(tmp_path, template, answer, note):
    data = Opener(tmp_path, template).open(lines({"prompt": "q", "cot": "hm", "answer": "x"}))
    assert data.example == f"[user]q{END}\n[assistant]{answer}".replace("$", END)
    assert note in "\n".join(data.notes)


def test_a_token_never_spans_the_start_of_an_answer(tmp_path):
    opener = Opener(tmp_path, "{% for m in messages %}{{ m.content }}{% endfor %}")
    assert opener.shown(lines(chat("a", "b"))) == ["a«b$»"]  # "ab" is one token.


@pytest.mark.parametrize("template", [PLAIN, "{{ bos_token }}" + PLAIN])
def test_the_first_token_comes_once(tmp_path, template):
    opener = Opener(tmp_path, template)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 258)])
    tokenizer.enable_truncation(3)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    shown = opener.shown(lines(chat("q", "x"), {"text": "hello"}))
    assert shown == ["<s>[user]q$\n[assistant]«x$»", "<s>«hello$»"]


def test_a_sentencepiece_model_alone(tmp_path):
    words = ["the queen rules the land", "who rules the sea"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words),
        model_prefix=str(tmp_path / "tokenizer"),
        model_type="bpe",
        vocab_size=290,
        byte_fallback=True,
        minloglevel=2,
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write_json(
        tmp_path / "tokenizer_config.json", settings | {"bos_token": "<s>", "eos_token": "</s>"}
    )
    ids = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(words[0])
    dataset = Opener(tmp_path, model=tmp_path).open(words[0], "a.txt")
    assert examples(epoch(dataset)) == [([1, *ids], [*ids, 2])]


def test_tool_calls_are_learnt_and_their_results_are_not(tmp_path):
    call = {"id": "1", "function": {"name": "look", "arguments": '{"at": "é"}'}}
    openai = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "rain"},
    ]
    anthropic = [
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "name": "look", "input": {"at": "é"}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "content": "rain"}]},
    ]
    ask, answer = chat("q", "x")
    tools = [{"type": "function", "function": {"name": "look", "description": "Peers out"}}]
    rows = ({"messages": [ask, *middle, answer], "tools": tools} for middle in (openai, anthropic))
    one, other = Opener(tmp_path).shown(lines(*rows))
    assert one == other
    opening, called, answered = one.split("«")
    assert "Peers out" in opening and answered == "x$»"
    assert '{"name": "look", "arguments": {"at": "é"}}' in called.split("»")[0]
    assert "rain" in called.split("»")[1]


@pytest.mark.parametrize(
    "template, message",
    [
        ("{{ raise_exception('Take turns') }}", "line 1: .* refuses these messages: Take turns"),
        ("{{ messages.__class__.__mro__ }}", "line 1: the model's chat template doesn't work"),
        ("{{ messages[0].content }}", "line 1: .* doesn't show its answer"),
    ],
)
def test_a_template_that_fails_names_the_row(tmp_path, template, message):
    with pytest.raises(InvalidRequestError, match=message):
        Opener(tmp_path, template).open(TWO)


def test_a_tokenizer_that_does_not_suit_is_refused(tmp_path):
    opener = Opener(tmp_path)
    with pytest.raises(BadModelError, match="gives token 257, but the model has only 257"):
        opener.open(TWO, vocabulary=257)
    edit_json(tmp_path / "tokenizer_config.json", eos_token=END + "?")
    with pytest.raises(BadModelError, match="names no end token"):
        opener.open(TWO)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(BadModelError, match=r"has no tokenizer\.json"):
        opener.open(TWO)
