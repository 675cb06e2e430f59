import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clawloop.core.errors import ConfigError
from clawloop.data import files
from clawloop.data.files import read_rows

COLUMNS = ["question", "answer"]
ROWS = [("Café, or tea?", "tea"), ("Why", "007")]
A, B = (json.dumps(dict(zip(COLUMNS, row, strict=True))) for row in ROWS)
QUESTIONS, ANSWERS = zip(*ROWS, strict=True)
CSV = 'question,answer\n"Café, or tea?",tea\nWhy,007\n'


def read(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [tuple(map(row.get, COLUMNS)) for row in read_rows(folder / name, COLUMNS, **options)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r").encode("mac-roman")),
        ("a.csv", CSV.encode("cp1252")),
        ("a.txt", "question\tanswer\nCafé, or tea?\ttea\nWhy\t007".encode("utf-16")),
        ("a.csv", "sep=;\n Question ;ANSWER;;\nCafé, or tea?; tea;;\n;;;\n\nWhy;007;;"),
        ("a.csv", 'Question\n"Exported, today\n\n' + CSV + "question,answer\n"),
        ("a.csv", 'id, answer, question\n1, tea, "Café, or tea?"\n2, 007, Why'),
        ("a.jsonl", f"\ufeff{A}\r\n\r\n{B}"),
        ("a.json", f"{A}\n{B}\n"),
        ("a.jsonl", f"[{A},\n{B}]"),
        ("a.json", f'{{"version": 1, "data": [{A}, {B}]}}'),
        ("a", f"{A}\n{B}"),
        ("a.csv.gz", gzip.compress(CSV.encode("utf-16"), mtime=0)),
        ("a.JSONL.BZ2", bz2.compress(f"{A}\n{B}".encode())),
        ("a.json.xz", lzma.compress(f"[{A}, {B}]".encode())),
        ("a.json", json.dumps({"question": QUESTIONS, "answer": ANSWERS})),
        ("a.json", json.dumps({"question": dict(enumerate(QUESTIONS)), "answer": dict(enumerate(ANSWERS))})),
        ("a.json", f'{{"first": {A}, "second": {B}}}'),
        ("a.json", json.dumps({"columns": COLUMNS, "index": [0, 1], "data": ROWS})),
        ("a.json", json.dumps([COLUMNS, *ROWS])),
        ("a.json", json.dumps({"data": {"train": ROWS[:1], "test": ROWS[1:]}})),
        ("a.json", f'{{"authors": [{{"name": "N"}}], "examples": [{A}, {B}]}}'),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "has no rows"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.csv", 'question,answer\n"a\nb",c\nTea, please,yes\n', "line 4: more cells"),
        ("a.csv", 'question,answer\n"open,a\nb,c\n', "line 2: bad quotes"),
        ("a.csv", "question,answer,Answer\na,b,c", "two columns are named 'answer'"),
        ("a.jsonl", f"{A}\n\n{B[:-1]}\n{A}", "line 3: not valid JSON"),
        ("a.jsonl", f"{A}\n5", "line 2: a row must be an object"),
        ("a.json", f'[{A}, "text"]', "item 2: a row must be an object"),
        ("a.json", '{"question": ' + "[" * 200 + "]" * 200 + "}", "nested more than 100"),
        pytest.param("a.json", "[" * 100_000, "too deep", id="deep"),
        ("a.zip", "PK", "unpack it"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-12], "cannot be unpacked"),
        ("a.csv.gz", CSV, "cannot be unpacked"),
        ("a.csv", bytes(range(256)), "env_config.encoding"),
        ("a.json", "[[1, 2], [1, 2, 3]]", "item 2: more cells"),
        ("a.csv", "question,answer\na,b\nc\0,d", "line 3: holds a NUL byte"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, name, content)


def test_what_a_run_could_not_store_is_cleaned(tmp_path):
    assert read(tmp_path, "a.jsonl", r'{"question": "cut \ud83d", "answer": NaN}') == [("cut ?", None)]


def test_a_tsv_may_start_a_cell_with_a_quotation(tmp_path):
    rows = [('"Hi" he said', "a"), ('"Unclosed', "b"), ('5" nail', "c"), ("Plain", '"d')]
    assert read(tmp_path, "a.tsv", "".join(f"{q}\t{a}\n" for q, a in [COLUMNS, *rows])) == rows


def test_a_decimal_comma_in_every_row_is_no_delimiter(tmp_path):
    (file := tmp_path / "a.csv").write_text("id;score;note;by\na;1,0;;\nb;0,5;Good;\nc;1,0;Fine;Ann\n")
    assert [row.get("score") for row in read_rows(file)] == ["1,0", "0,5", "1,0"]


def test_a_cell_may_be_long(tmp_path):
    assert read(tmp_path, "a.csv", f"question,answer\n{'x' * 200_000},y") == [("x" * 200_000, "y")]


cells = st.text(" ,;|\t\n\"'{}\\é字\u2028a1", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_what_is_written_is_read_back(tmp_path_factory, rows, delimiter):
    folder, table = tmp_path_factory.getbasetemp(), io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([COLUMNS, *rows])
    lines = [json.dumps({"question": q, "answer": a}, ensure_ascii=False) for q, a in rows]
    assert read(folder, "any.csv", table.getvalue()) == read(folder, "any.jsonl", "\n".join(lines)) == rows


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    "cell", ["“hi” – €5", "£½", "\x1b[31mé", '<meta charset="windows-1251">ß', "(*&^%$#@!)"]
)
def test_unicode_is_never_misread(tmp_path, name, encoding, cell):
    quoted = cell.replace('"', '""')
    as_json = json.dumps({"question": cell, "answer": "a"}, ensure_ascii=False)
    content = f'question,answer\n"{quoted}",a' if name == "a.csv" else as_json
    assert read(tmp_path, name, content.encode(encoding)) == [(cell, "a")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("encoding", "question", "answer"),
    [
        ("cp1251", "Где мой заказ? Верните деньги за товар", "возврат"),
        ("koi8-r", "Где мой заказ? Верните деньги за товар", "возврат"),
        ("cp1250", "Gdzie jest moja przesyłka? Proszę o zwrot pieniędzy", "wysyłka"),
        ("cp1252", "“Où est ma commande” – déjà payée 5 €", "expédition"),
        ("cp1253", "Πού είναι η παραγγελία μου", "αποστολή"),
        ("cp1254", "Siparişim nerede? Ürün bozuk çıktı", "İade"),
        ("cp932", "注文はどこですか。返金してください", "返品"),
        ("cp949", "주문이 어디 있나요? 환불해 주세요", "반품"),
        ("gbk", "我的订单在哪里，请退款", "退货"),
    ],
)
def test_a_csv_as_excel_saves_it_in_each_country(tmp_path, caplog, encoding, question, answer):
    content = f"question;answer\r\n{question};{answer}\r\n".encode(encoding)
    assert read(tmp_path, "a.csv", content) == [(question, answer)]
    assert "env_config.encoding" in caplog.text


def test_the_first_accent_may_come_late(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SAMPLE_BYTES", 100)
    content = "question,answer\n" + "a,b\n" * 100 + "Café,上上\n" * 100
    for encoding in ("utf-8", "utf-16", "utf-16-be", "cp1252"):
        assert read(tmp_path, "a.csv", content.encode(encoding, "replace"))[-1][0] == "Café"


def test_one_bad_row_in_utf_8_is_not_garbled_in_silence(tmp_path, caplog):
    content = ("question,answer\n" + "Straße,a\n" * 40).encode() + "Café,b\n".encode("cp1252")
    read(tmp_path, "a.csv", content)
    assert "is not UTF-8, and was read as" in caplog.text
    assert "env_config.encoding" in caplog.text
    with pytest.raises(ConfigError, match="line 42: not utf-8"):
        read(tmp_path, "a.csv", content, encoding="utf-8")


@pytest.mark.parametrize(
    ("cell", "encoding"), [("Łódź", "cp1250"), ("Привет", "cp1251"), ("東京", "shift_jis")]
)
def test_a_named_encoding_is_used_without_a_warning(tmp_path, caplog, cell, encoding):
    content = f"question,answer\n{cell},a".encode(encoding)
    assert read(tmp_path, "a.csv", content, encoding=encoding) == [(cell, "a")]
    assert caplog.text == ""


def test_the_size_limit_holds_for_what_a_file_unpacks_to(tmp_path, monkeypatch):
    content = gzip.compress(CSV.encode() + b"\n" * 1000)
    monkeypatch.setattr(files, "MAX_BYTES", len(CSV.encode()) + 1000)
    assert read(tmp_path, "a.csv.gz", content) == ROWS
    monkeypatch.setattr(files, "MAX_BYTES", files.MAX_BYTES - 1)
    with pytest.raises(ConfigError, match=r"a\.csv\.gz: larger than the limit of .* once unpacked"):
        read(tmp_path, "a.csv.gz", content)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_file_is_not_held_in_memory(tmp_path, name):
    read(tmp_path, "a.csv", CSV)  # imports
    head, line = ("question\n", "%s\n") if name == "a.csv" else ("", '{"question": "%s"}\n')
    (file := tmp_path / name).write_text(head + line % ("x" * 4000) * 3000)
    tracemalloc.start()
    count = sum(1 for _ in read_rows(file, COLUMNS))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 3000
    assert peak < file.stat().st_size / 2


def test_a_json_value_may_span_blocks_and_errors_keep_their_line(tmp_path, monkeypatch):
    monkeypatch.setattr("clawloop.data.files._BLOCK_CHARS", 1)
    pretty = "\n".join(json.dumps(json.loads(row), indent=1) for row in (A, B))
    assert read(tmp_path, "a.json", pretty) == ROWS
    with pytest.raises(ConfigError, match="line 9: not valid JSON"):
        read(tmp_path, "a.json", pretty + "\n{oops}")


@pytest.mark.parametrize(
    "row",
    [
        {"question": [{"role": "user", "content": "Hi"}], "answer": ["Hello"]},
        {"question": {"name": "a", "age": 1}, "answer": {"name": "A", "age": 1}},
    ],
)
def test_a_single_row_is_not_taken_for_columns(tmp_path, row):
    assert read(tmp_path, "a.json", json.dumps(row)) == [tuple(row.values())]


@pytest.mark.parametrize("wanted", [COLUMNS, []])
def test_columns_that_lack_a_cell_are_still_columns(tmp_path, wanted):
    columns = {"question": {0: "a", 1: "b", 2: "c"}, "answer": {1: "B", 2: "C", 3: "D"}}
    (file := tmp_path / "a.json").write_text(json.dumps(columns))
    rows = [tuple(map(row.get, COLUMNS)) for row in read_rows(file, wanted)]
    assert rows == [("a", None), ("b", "B"), ("c", "C"), (None, "D")]
