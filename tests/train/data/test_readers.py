import csv
import gzip
import io
import json
from datetime import timedelta

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from potluck.core.errors import InvalidRequestError
from potluck.train.data import json_stream, open_dataset
from potluck.train.data.fields import Columns
from potluck.train.data.readers import Reading
from potluck.train.data.records import MAX_ROW_CHARS
from tests.train.data.opening import Opener, chat, lines

PAIRS = [("Café, or thé?", 'Say "thé";\nthen sit.'), ("6 x 7", "42")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
EXPECTED = sorted(f"[user]{prompt}$\n[assistant]«{answer}$»" for prompt, answer in PAIRS)
GOOD = lines(ROWS[1])


def table(header=("prompt", "completion"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def parts(text):
    return [{"type": "text", "text": text}]


SAME = {
    "clean.jsonl": lines(*ROWS),
    "bom-crlf.jsonl": lines(*ROWS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "joined.jsonl": "".join("\ufeff" + lines(row) for row in ROWS),
    "utf16.jsonl": lines(*ROWS).encode("utf-16"),
    "bare-utf16.jsonl": lines(*ROWS).encode("utf-16-be"),
    "ansi.jsonl": lines(*ROWS).encode("cp1252"),
    "packed.jsonl.gz": gzip.compress(lines(*ROWS).encode()),
    "really-jsonl.txt": lines(*ROWS),
    "really-jsonl.csv": lines(*ROWS),
    "list.json": json.dumps(ROWS, indent=2),
    "pretty.jsonl": ",\n".join(json.dumps(row, indent=1) for row in ROWS),
    "pasted.json": f"```json\n// Two rows\n{json.dumps(ROWS)}\n# {GOOD}```",
    "pasted.csv": f"```csv\n{table()}```\n",
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "names.jsonl": lines(*({" Question": q, "ANSWER ": a, "id": 1} for q, a in PAIRS), {}),
    "alpaca.json": json.dumps([{"instruction": q, "input": "", "output": a} for q, a in PAIRS]),
    "number.jsonl": lines(ROWS[0], {"prompt": "6 x 7", "completion": 42}),
    "messages.jsonl": lines(*({"messages": chat(*pair)} for pair in PAIRS)),
    "bare.jsonl": lines(*(chat(*pair) for pair in PAIRS)),
    "parts.jsonl": lines(*({"messages": chat(parts(q), parts(a))} for q, a in PAIRS)),
    "turns.jsonl": lines(*({"prompt": chat(*p)[:1], "completion": chat(*p)[1:]} for p in PAIRS)),
    "sharegpt.jsonl": lines(
        *(
            {"conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]}
            for q, a in PAIRS
        )
    ),
    "clean.csv": table(),
    "excel.csv": ("sep=;\n" + table(delimiter=";")).replace("\n", "\r\n").encode("cp1252"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "titled.CSV": "Text\n,\n" + table((" Prompt ", "COMPLETION")) + ",\n\n",
    "twice.csv": table(rows=PAIRS[:1]) + table(rows=PAIRS[1:]),
    "really-csv.json": table(quoting=csv.QUOTE_ALL),
    "cells.tsv": table(["messages"], [[json.dumps(chat(*pair))] for pair in PAIRS]),
    "plural.csv": table(("Questions", "Answers")),
    "query.jsonl": lines(*({"query": q, "response": a} for q, a in PAIRS)),
    "pandas.json": json.dumps({key: dict(enumerate(r[key] for r in ROWS)) for key in ROWS[0]}),
    "index.json": json.dumps(dict(enumerate(ROWS))),
    "split.json": json.dumps({"columns": list(ROWS[0]), "index": [0, 1], "data": PAIRS}),
    "lists.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "table.md": "# Facts\n\n| **Question** | Answer |\n|:--|--:|\n"
    + "".join(f"| {q} | {a.replace(chr(10), '<br>')} |\n" for q, a in PAIRS),
    "sheets.xlsx": workbook(
        [["Text"], [], [None, "Q", "A"], [None, *PAIRS[0]]],
        [["Notes"], ["Not for training"]],
        [["prompt", "completion", "answer"], [], ["6 x 7", 42, "#N/A"]],
    ),
    "clean.parquet": parquet(ROWS),
    "nested.data": parquet([{"Messages": chat(*pair), "id": 1} for pair in PAIRS]),
}

BAD = [
    ("a.jsonl", GOOD + '{"prompt": "a"\n' + GOOD, "line 2: it isn't JSON .* on line 3"),
    ("a.jsonl", GOOD + '{"prompt": "a', "line 2: it isn't JSON"),
    ("a.jsonl", GOOD + '\n{"prompt": "a"}\n7\n', "line 3: its completion is .*\n.*line 4: it is 7"),
    ("a.jsonl", '{"title": "a"}\n' * 9, "line 5: it needs `text`.*has title.*\nLater rows"),
    ("a.jsonl", '{"text": ["a"]}', "line 1: .* stands where text should"),
    ("a.jsonl", '{"text": "a", }', "line 1: it isn't JSON .*comma before"),
    ("a.jsonl", '{"text": NaN}', "line 1: nan stands where"),
    ("a.jsonl", '{"text": "a", "Text": "b"}', "two fields named text"),
    ("a.jsonl", '{"text": "\\ud83d"}', "line 1: it has a broken character"),
    ("a.jsonl", '{"text": "é"}\n'.encode() + b'{"text": "\xe9"}', "line 2: it has a broken"),
    ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: it nests too deeply"),
    ("a.jsonl", lines({"messages": chat("a")}), "line 1: it has no answer"),
    ("a.jsonl", lines({"messages": chat("a", " ")}), "message 2 is an empty answer"),
    ("a.jsonl", lines({"messages": chat(*"ab" * 501)}), "over 1,000 messages"),
    ("a.jsonl", lines([{"role": "cook", "content": "a"}]), "message 1, the role is 'cook'"),
    ("a.jsonl", lines(chat([{"type": "image_url"}], "a")), "a part is image_url"),
    ("a.json", json.dumps([*ROWS, {"prompt": "a"}], indent=1), r"line 10 \(item 3\)"),
    ("a.json", "[" + GOOD, "line 1: the list that opens here never closes"),
    ("a.json", "[]", "nothing to train on"),
    ("a.csv", table() + "a,b,c\n", "line 5: it has more cells"),
    ("a.csv", table() + '"a,b\nc,d\n', "line 5: its quotes don't match"),
    ("a.csv", "text,Text\na,b\n", "line 1: two columns"),
    ("a.csv", "title,body\na,b\n", "needs a header .* It begins 'title,body'"),
    ("a.parquet", parquet([*ROWS, {"prompt": "a"}]), "row 3: its completion"),
    ("a.parquet", parquet([{"body": "a"}]), "Its columns are body"),
    ("a.parquet", parquet(ROWS)[:-9], "damaged Parquet"),
    ("a.txt", "é\n\n".encode() + b"\xff", "line 3: it has a broken"),
    (
        "a.jsonl",
        lines({"prompt": "a", "chosen": "b", "rejected": "c"}),
        "preference data, as for DPO",
    ),
    ("a.jsonl", lines(ROWS[0] | {"label": True}, ROWS[1] | {"label": False}), "line 2: .* KTO"),
    ("a.csv", "prompt,completion,label\na,b,FALSE\n", "line 2: its `label` is false"),
    ("a.jsonl", lines(ROWS[0] | {"images": ["a.png"]}), "only text can be trained on"),
    ("a.xlsx", workbook([["prompt", "answer"], ["a"]]), "sheet Sheet1, row 2: its completion"),
    ("a.xlsx", workbook([["title", "body"], ["a", "b"]]), "It begins title, body. .*--columns"),
    ("a.xlsx", workbook([["Q", "A"], ["1/0", "#DIV/0!"]]), "row 2: its `A` is the error #DIV/0!"),
    ("a.xlsx", workbook([[*"QABC", "Answer"], ["?", 1, "#N/A", 3, "A"]]), "its `B` is the error"),
    ("a.xlsx", workbook([["Q", "A", "Context"], ["?", 2, "=1+1"]]), "`Context` is a formula with"),
    ("a.jsonl", lines({"chosen": "b", "rejected": "c"}), "add --columns text=chosen"),
    ("a.docx", b"PK\x03\x04...", "an Office file"),
    ("a.txt", " \n", "nothing to train on"),
    ("a.txt.gz", gzip.compress(b"words")[:-9], "can't be read"),
    ("a.xlsx", b"PK\x03\x04...", "can't be read as an Excel"),
    ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is not text"),
]


@pytest.fixture(scope="module")
def opener(tmp_path_factory):
    return Opener(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("name", SAME)
def test_however_it_was_saved_it_reads_the_same(opener, name):
    assert opener.shown(SAME[name], name) == EXPECTED
    assert opener.open(SAME[name], name).digest == opener.open(lines(*ROWS)).digest


@pytest.mark.parametrize("name, content, message", BAD, ids=[message for *_, message in BAD])
def test_a_bad_file_is_refused_by_line(opener, name, content, message):
    with pytest.raises(InvalidRequestError, match=message):
        opener.open(content, name)


@pytest.mark.parametrize("name, start", [("a.jsonl", GOOD + '{"text": "'), ("a.csv", "text\n")])
def test_a_row_past_the_limit_is_refused(opener, name, start):
    with pytest.raises(InvalidRequestError, match="line 2: it is over 8,388,608 characters"):
        opener.open(start + "a" * (MAX_ROW_CHARS + 9), name)


@pytest.mark.parametrize(
    "value, style, shown",
    [
        (0.15, "0%", "15%"),
        (0.145, "0.0 %", "14.5%"),
        (15, '0"%"', "15"),
        (0.15, "General", "0.15"),
        (timedelta(hours=26, seconds=65), "[h]:mm:ss", "26:01:05"),
        (timedelta(minutes=-90), "[h]:mm:ss", "-1:30:00"),
        (timedelta(seconds=9.58), "[ss].00", "0:00:09.58"),
    ],
)
def test_a_workbooks_percentage_or_duration_is_read_as_one(opener, value, style, shown):
    book, file = openpyxl.load_workbook(io.BytesIO(workbook([["q", "a"], ["Tax?"]]))), io.BytesIO()
    book.worksheets[-1].cell(2, 2, value).number_format = style
    book.save(file)
    assert opener.shown(file.getvalue(), "a.xlsx") == [f"[user]Tax?$\n[assistant]«{shown}$»"]


def test_a_merged_cell_stands_in_each_of_its_rows(opener):
    rows = [["Facts"], ["Q", "A", "Context"], ["p", "x", "c"], ["q"], [], ["r", "y"], ["s", "z"]]
    book, file = openpyxl.load_workbook(io.BytesIO(workbook(rows))), io.BytesIO()
    for cells in ("A1:C1", "B3:B4", "C3:C6"):
        book.worksheets[-1].merge_cells(cells)
    book.save(file)
    pairs = [("p\n\nc", "x"), ("q\n\nc", "x"), ("r\n\nc", "y"), ("s", "z")]
    expected = [f"[user]{prompt}$\n[assistant]«{answer}$»" for prompt, answer in pairs]
    assert opener.shown(file.getvalue(), "a.xlsx") == expected


def test_a_parquet_files_duration_is_text(opener):
    rows = parquet([{"q": "How long?", "a": timedelta(minutes=90)}])
    assert opener.shown(rows, "a.parquet") == ["[user]How long?$\n[assistant]«1:30:00$»"]


def test_a_missing_file_is_named(opener):
    options = {"length": None, "max_length": 64, "validation": None, "seed": 0}
    with pytest.raises(InvalidRequestError, match="nowhere doesn't exist"):
        open_dataset(opener.folder / "nowhere", opener.model, scratch=opener.folder, **options)


@pytest.mark.parametrize(
    "prose",
    [
        "[Chapter 1]\nIt rained.",
        "Text\nIt rained.",
        "Text, as we all know\nis, well, text.",
        "Help\n\n| Question | Answer |\n|---|---|\n| a | b |\n\nIt rained.\nIt snowed.\nIt hailed.",
    ],
)
def test_prose_is_not_taken_for_rows(opener, prose):
    assert opener.shown(prose, "a.txt") == [f"{prose[0]}«{prose[1:]}$»"]


@pytest.mark.parametrize(
    "encoding, answer",
    [
        ("cp1250", "Rządzi łaskawa królowa Żaneta, żona księcia."),
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy."),
        ("cp1254", "Kraliçe ağacın altında yaşıyor."),  # noqa: RUF001
        ("cp1251", "Королева Ильза правит страной."),
        ("cp1252", "Il est à la crèmerie près du château."),
        ("cp1252", "Não sei, a informação é do João."),
        ("cp1252", "It is £5."),
        ("cp932", "イルサ女王が国を治めています。"),
        ("gbk", "伊尔莎女王统治这个国家。"),
    ],
)
def test_a_code_page_is_found_and_reported(opener, encoding, answer):
    data = opener.open(table(rows=[("Who?", answer)]).encode(encoding), "a.csv")
    assert answer in data.example and "isn't UTF-8" in data.notes[1]


def test_a_named_encoding_overrules_the_guess(opener):
    content = table(rows=[("Who?", "Königin İlsa")]).encode("cp857")
    assert (
        "Königin İlsa" in opener.open(content, "a.csv", reading=Reading(encoding="cp857")).example
    )


@pytest.mark.parametrize(("encoding", "is_noted"), [("cp1251", True), ("UTF8", False)])
def test_an_encoding_that_garbles_utf8_is_pointed_out(opener, encoding, is_noted):
    content = table(rows=[("Kto rządzi?", "Żaneta")]).encode()
    data = opener.open(content, "a.csv", reading=Reading(encoding=encoding))
    assert any("looks like UTF-8" in note for note in data.notes) == is_noted


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('aé😀"\\\n ', max_size=30),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["text", "messages", "role", "content", "prompt", "completion"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=8,
)


@given(st.lists(VALUES, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_streamed_json_equals_parsing_it_whole(values, block, indent):
    rows = [{"text": value, "id": 1} for value in values]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_BLOCK_CHARS", block)
        for text in (lines(*rows), json.dumps(rows, indent=indent)):
            found = json_stream.json_records(io.StringIO(text), Columns())
            assert [record.value for record in found] == rows
        broken = "".join(lines(row) + '{"text": "cut\n' for row in rows)
        found = json_stream.json_records(io.StringIO(broken), Columns())
        assert [record.value for record in found][::2] == rows


@given(st.sampled_from(sorted(SAME)), st.integers(0, 999), st.binary(max_size=3), VALUES)
def test_damage_gives_rows_or_a_message(opener, name, at, junk, value):
    whole = SAME[name].encode() if isinstance(SAME[name], str) else SAME[name]
    at %= len(whole)
    odd = lines({"messages": [*chat("a"), {"role": "assistant", "tool_calls": value}]}, value)
    for content in (whole[:at] + junk + whole[at + 1 :], odd):
        try:
            assert opener.open(content, name).rows(0, 1).counted
        except InvalidRequestError as error:
            assert name in str(error)
