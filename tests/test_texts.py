"""Files as people save them give the clean file's text, or a message."""

import gzip
import json
import random
import unicodedata

import pytest

from solomon.command.texts import LIMIT, read_text

pytestmark = pytest.mark.filterwarnings("ignore:.*(Windows-1252|left out)")

TEXT = "Café “naïve” – déjà vu\n\nsecond line\n"
MESSAGES = ["hello, world", 'she said "hi"; then left', "café", "007"]
CSV = 'id,message,amount\n1,"hello, world",\n'
CSV += '2,"she said ""hi""; then left",5\n3,café,\n4,007,\n'
JSONL = "".join(json.dumps({"id": 1, "message": m}) + "\n" for m in MESSAGES)


@pytest.fixture
def read(tmp_path):
    def run(data, name="text.txt", **options):
        (tmp_path / name).write_bytes(
            data if isinstance(data, bytes) else data.encode()
        )
        return read_text([str(tmp_path / name)], **options)

    return run


@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    assert read(saved(TEXT)) == TEXT
    assert read(saved(TEXT), lines=True) == ["Café “naïve” – déjà vu", "second line"]
    assert read(saved(CSV), "chat.csv", field="message") == MESSAGES


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_chinese_on_one_line(read, encoding):
    assert (
        read(("天地玄黄，宇宙洪荒。" * 50).encode(encoding))
        == "天地玄黄，宇宙洪荒。" * 50
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: unicodedata.normalize("NFD", text),
        lambda text: text.replace(" ", "\xa0"),
        lambda text: text.replace("vu", "vu\0"),
        lambda text: text.replace("vu", "\x1b[32mvu\x1b[0m"),
    ],
)
def test_differences_that_cannot_be_seen(read, change):
    assert read(change(TEXT)) == TEXT
    assert read(json.dumps({"m": change("déjà vu")}), field="m") == ["déjà vu"]


@pytest.mark.parametrize(
    "text",
    [
        'id;message\n1;hello, world\n2;"she said ""hi""; then left"\n3;café\n4;007',
        "id\tmessage\n1\thello, world\n"
        '2\t"she said ""hi""; then left"\n3\tcafé\n4\t007',
        'message\nhello, world\nshe said "hi"; then left\ncafé\n007',
        "Chat export, March\n\n" + CSV,
        "Message,,\n" + CSV,
        "sep=,\n" + CSV,
        CSV.replace("\n", "\n,,\n\n"),
        CSV.replace("message", " MESSAGE "),
        CSV.replace("hello, world", "hello,\nworld"),
        CSV + "id,message,amount\n5,,\n",
        JSONL,
        JSONL.replace("message", "Message").replace("\n", "\n\n"),
        JSONL.replace("caf\\u00e9", "cafe\\u0301"),
        JSONL + '{"event": "joined"}\n{"message": null}\n',
        json.dumps([{"message": m} for m in MESSAGES], indent=2),
    ],
)
def test_tables(read, text):
    assert read(text, field="message") == MESSAGES


def test_nested_fields_and_numbers(read):
    assert read('{"a": {"b": "x"}}\n{"a": {"b": 1.50}}', field="a.b") == ["x", "1.50"]


@pytest.mark.parametrize(
    ("data", "field", "cause"),
    [
        (b"", None, "empty"),
        (b"\xef\xbb\xbf \r\n", None, "empty"),
        (random.Random(0).randbytes(5000), None, "binary"),
        (gzip.compress(TEXT.encode()), None, "binary"),
        (b"%PDF-1.4\n" + b"text " * 100, None, "binary"),
        (TEXT.encode() + b"\xff more", None, "broken character on line 4"),
        (("天地玄黄宇宙洪荒" * 30).encode("gbk"), None, "unsupported encoding"),
        (
            ("Привет, как дела сегодня? " * 30).encode("cp1251"),
            None,
            "unsupported encoding",
        ),
        (CSV, "text", "no column 'text'"),
        (CSV + '5,"never closed,\n6,x,\n', "message", "line 6"),
        (CSV + "5,one, two, three,4\n", "message", "more cells"),
        ("message,message\na,b\n", "message", "2 columns"),
        (JSONL, "text", "no field 'text'"),
        (JSONL + '{"message": "cut', "message", "line 5"),
        ('{"message": ["a"]}', "message", "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_the_cause_is_named(read, data, field, cause):
    with pytest.raises(ValueError, match=cause):
        read(data, field=field)


def test_files_and_folders(tmp_path):
    files = {
        "b.txt": b"two",
        "a.txt": b"one\r\n",
        "c/d.md": b"three",
        ".hidden": b"no",
        "e.png": b"\x89PNG",
        "run/checkpoint.pt": b"",
        "run/log.csv": b"no",
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
    with pytest.warns(match="e.png, which is binary"):
        assert read_text([str(tmp_path)]) == "one\ntwo\nthree"
    assert read_text([str(tmp_path / "b.txt"), str(tmp_path / "a.txt")]) == "two\none\n"


def test_a_text_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(LIMIT + 1)
    with pytest.raises(ValueError, match="limit of 200 MB"):
        read_text([str(tmp_path / "huge.txt")])
