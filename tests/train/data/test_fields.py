"""What each field of a row comes to mean, and what a job says about it."""

import pytest

from potluck.core.errors import InvalidRequestError
from potluck.train.data.fields import Columns
from potluck.train.data.readers import Reading
from tests.train.data.opening import Opener, chat, lines

PAIR = {"prompt": "q", "completion": "x"}
PLAIN = "[user]q$\n[assistant]«x$»"


@pytest.fixture(scope="module")
def opener(tmp_path_factory):
    return Opener(tmp_path_factory.mktemp("data"))


def marked(**mark):
    turns = chat("p", "w", "q", "x")
    return {"messages": [turns[0], turns[1] | mark, *turns[2:]]}


@pytest.mark.parametrize(
    "row, columns, shown",
    [
        ({"instruction": "i", "question": "q", "answer": "x"}, "", PLAIN.replace("q", "i\n\nq")),
        ({"prompt": "i q", "question": "q", "answer": "x"}, "", PLAIN.replace("q", "i q")),
        (PAIR | {"a": 3, "b": 4}, "", PLAIN),
        (PAIR | {"input": "q"}, "", PLAIN.replace("q", "q\n\nq")),
        (PAIR | {"choices": ["x", "y"]}, "", PLAIN.replace("q", "q\n\nx\ny")),
        (PAIR | {"user": "ann", "label": "maths", "reasoning": "off"}, "", PLAIN),
        (PAIR | {"System Prompt": "s"}, "", f"[system]s$\n{PLAIN}"),
        (PAIR | {"history": [["p", "w"]]}, "", f"[user]p$\n[assistant]«w$»\n{PLAIN}"),
        (marked(train=False), "", f"[user]p$\n[assistant]w$\n{PLAIN}"),
        (marked(masked=True), "", f"[user]p$\n[assistant]w$\n{PLAIN}"),
        (marked(loss=True), "", f"[user]p$\n[assistant]«w$»\n{PLAIN}"),
        (PAIR | {"completion": "\n    x\n    y\n"}, "", PLAIN.replace("x", "    x\n    y")),
        ({"prompt": [{"text": "q"}], "completion": [{"text": "x"}]}, "", PLAIN),
        (PAIR | {"completion": " x"}, "", PLAIN),
        ({"text": "\tx"}, "", "\t«x$»"),
        ({"Ask Me": "q", "out": "x", "question": "z"}, "prompt=ask me, completion=OUT", PLAIN),
        ({"t": "i", "b": "q", "answer": "x"}, "prompt=t,prompt=b", PLAIN.replace("q", "i\n\nq")),
        ({"question": "q", "answers": {"text": ["x"]}}, "completion=answers.text.0", PLAIN),
        ({"prompt": "x", "completion": "q"}, "prompt=completion,completion=prompt", PLAIN),
        ({"prompt": "q", "chosen": chat("q", "x"), "rejected": "y"}, "completion=chosen", PLAIN),
        ({"chosen": chat("q", "x"), "rejected": "y"}, "completion=chosen", PLAIN),
        (PAIR | {"label": 0, "image": "a.png"}, "label=,image=", PLAIN),
        (PAIR | {"body": "yz"}, "text=body", "y«z$»"),
        (["x", "q"], "prompt=1,completion=0", PLAIN),
    ],
)
def test_a_rows_meaning(opener, row, columns, shown):
    content = lines([row] if isinstance(row, list) else row)
    assert opener.shown(content, reading=Reading(Columns([columns]))) == [shown]


@pytest.mark.parametrize(
    "content, columns",
    [("in;out\nq;x\n", "prompt=in,completion=out"), ("q;x\n", "prompt=0,completion=1")],
)
def test_any_table_can_be_mapped(opener, content, columns):
    assert opener.shown(content, "a.csv", reading=Reading(Columns([columns]))) == [PLAIN]


@pytest.mark.parametrize(
    "columns, message",
    [("system=sytsem", "names sytsem, which no row fills"), ("query=prompt", "one of text")],
)
def test_columns_that_cannot_be_right(opener, columns, message):
    with pytest.raises(InvalidRequestError, match=message):
        opener.open(lines(PAIR), reading=Reading(Columns([columns])))


def test_a_conversation_that_ends_in_a_preference_is_refused_until_it_is_mapped(opener):
    *asked, chosen = chat("p", "w", "q", "x")
    content = lines({"conversations": asked, "chosen": chosen, "rejected": chosen})
    columns = "prompt=conversations,completion=chosen"
    with pytest.raises(InvalidRequestError, match=f"preference data.* --columns {columns}"):
        opener.open(content)
    shown = opener.shown(content, reading=Reading(Columns([columns])))
    assert shown == [f"[user]p$\n[assistant]w$\n{PLAIN}"]


LETTERED, NUMBERED = "A. x\nB. y\nC. z", "0. x\n1. y\n2. z"
XYZ, ABC = ["x", "y", "z"], {"A": "x", "B": "y", "C": "z"}


@pytest.mark.parametrize(
    "fields, answer, columns, choices",
    [
        ({"choices": XYZ}, 1, "", NUMBERED),
        ({"choices": XYZ}, 1.0, "", NUMBERED),
        ({"choices": '["x", "y", "z"]'}, "1", "", NUMBERED),
        ({"choices": ["1", "0"]}, 0, "", "0. 1\n1. 0"),
        ({"choices": [41, 2]}, 2, "", "41\n2"),
        ({"choices": ["B", "O"]}, "B", "", "B\nO"),
        ({"choices": "x or y"}, "y", "", "x or y"),
        ({"options": XYZ}, "(b)", "", LETTERED),
        ({"options": ["A)x", "B)y"]}, "B", "", "A)x\nB)y"),
        ({"options": ["1. x", "2. y"]}, 2, "", "1. x\n2. y"),
        ({"options": ABC | {"D": None}}, "B", "", LETTERED),
        ({"choices": {"text": XYZ, "label": [*ABC]}}, "B", "", LETTERED),
        (ABC, "B", "", LETTERED),
        (ABC, 1, "", NUMBERED),
        (ABC, "y", "", LETTERED),
        ({"A": 2, "B": 4, "C": 6}, 2, "", "A. 2\nB. 4\nC. 6"),
        (ABC | {"C": "", "D": None}, "B", "", "A. x\nB. y"),
        (ABC | {"B": ""}, "C", "", "A. x\nC. z"),
        ({"A": "x", "B": "y"}, "B", "", "A. x\nB. y"),
        ({f"Option {letter}": text for letter, text in ABC.items()}, "B", "", LETTERED),
        (ABC, "B", "completion=answer", LETTERED),
        ({"endings": XYZ}, 1, "choices=endings", NUMBERED),
        ({"i": "x", "j": "y", "k": "z"}, "B", "choices=i,choices=j,choices=k", LETTERED),
        ({"article": "p", "options": XYZ}, "B", "context=article", f"p\n\n{LETTERED}"),
    ],
)
def test_choices_get_the_labels_that_the_answer_uses(opener, fields, answer, columns, choices):
    content = lines({"question": "q", "answer": answer} | fields)
    shown = opener.shown(content, reading=Reading(Columns([columns])))
    assert shown == [f"[user]q\n\n{choices}$\n[assistant]«{answer}$»"]


@pytest.mark.parametrize(
    "fields, answer",
    [(ABC, "D"), ({"choices": XYZ}, "E"), (ABC | {"B": ""}, "B"), (ABC | {"B": ""}, 1)],
)
def test_an_answer_that_is_none_of_the_choices_is_a_bad_row(opener, fields, answer):
    with pytest.raises(InvalidRequestError, match=f"line 1: its answer, {answer}, is none of"):
        opener.open(lines({"question": "q", "answer": answer} | fields))


def test_choices_that_are_counted_from_one_refuse_the_whole_file(opener):
    content = lines(*({"question": "q", "choices": XYZ, "answer": n} for n in (1, 3)))
    with pytest.raises(InvalidRequestError, match=r"line 2: its answer is 3 .* from 1"):
        opener.open(content, reading=Reading(skip_bad_rows=True))


def test_the_first_choice_is_not_taken_for_the_answer(opener):
    with pytest.raises(InvalidRequestError, match=r"but has question, A, B, C, right.*--columns"):
        opener.open("question,A,B,C,right\nq,x,y,z,B\n", "a.csv")


def test_a_markdown_table_in_a_cell_is_text(opener):
    answer = "a | b\n--|--\n1 | 2"
    assert opener.shown(f'prompt,answer\nq,"{answer}"\n', "a.csv") == [PLAIN.replace("x", answer)]


def test_every_field_is_accounted_for(opener):
    rows = [{"Query": "q", "response": "x", "ID": n, "answer": "y"} for n in (1, 2)]
    assert (
        opener.open(lines(*rows, marked(score=3)))
        .notes[1]
        .startswith(
            "Fields used: Query (as prompt), response (as completion), messages. "
            "Ignored: ID (in 2 rows), answer (in 2 rows), a message's score (in 1 row)."
        )
    )


def test_bad_rows_are_skipped_only_on_request_and_counted(opener):
    content = '{"prompt": "cut\n' + lines(PAIR, *[PAIR | {"label": False}] * 7)
    with pytest.raises(InvalidRequestError, match="--skip-bad-rows leaves such rows out"):
        opener.open(content)
    skipping = Reading(skip_bad_rows=True)
    assert opener.shown(content, reading=skipping) == [PLAIN]
    assert "8 bad rows were skipped" in opener.open(content, reading=skipping).notes[2]
    with pytest.raises(InvalidRequestError, match="line 1: its completion is empty"):
        opener.open(lines({"prompt": "q", "answer": ""}), reading=skipping)
