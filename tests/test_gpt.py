"""The one-file GPT, as a program. Its chapter trains it on the whole Bible."""

import ast
import math
import random
import re
import shutil
import subprocess
import sys

import pytest
import torch

from book import gpt
from book.helpers.your_gpt import CHECKPOINT, PROGRAM
from solomon import default_corpus

TEXT = default_corpus()[:10_000]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Call `main` in an empty folder, with a small model, and give what it prints."""
    monkeypatch.chdir(tmp_path)
    small = {"vocab": 300, "context": 8, "d_model": 8, "blocks": 1, "steps": 3}
    train_on = gpt.train_on
    monkeypatch.setattr(gpt, "train_on", lambda p, _: train_on(p, gpt.Config(**small)))

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpt.py", *arguments])
        gpt.main()
        return capsys.readouterr().out

    return call


def test_it_imports_only_pytorch_and_the_standard_library():
    modules = set()
    for node in ast.walk(ast.parse(PROGRAM.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            modules |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            modules.add(node.module.partition(".")[0])
    assert modules - sys.stdlib_module_names == {"torch"}


def test_a_copy_trains_on_a_short_text_for_few_steps(tmp_path):
    shutil.copy(PROGRAM, tmp_path)
    (tmp_path / "short.txt").write_text(default_corpus()[:15_000], encoding="utf-8")
    command = [sys.executable, "-X", "utf8", "gpt.py", "short.txt"]
    printed = subprocess.check_output(command, cwd=tmp_path, encoding="utf-8")
    assert len(re.findall(r"\d\.\d\d bits per byte", printed)) == 1
    model, tokenizer = gpt.load(tmp_path / "gpt-1.pt")
    assert model.config.steps == 6
    assert model.config.vocab == len(tokenizer.spellings) < 2048


def test_the_books_checkpoint_has_the_default_configuration():
    """Chapter 13 scores it, beside counting."""
    assert gpt.load(CHECKPOINT)[0].config == gpt.Config()


def test_any_text_comes_back_from_the_tokenizer():
    rng = random.Random(0)
    parts = [
        " ",
        "   ",
        "\t",
        "\r\n",
        "\n",
        "é",
        "🙂",
        "中",
        "\0",
        "_",
        "the",
        "'",
        "7",
    ]
    texts = ["".join(rng.choices(parts, k=30)) for _ in range(200)]
    tokenizer = gpt.Tokenizer(gpt.learn_merges("".join(texts[:100]), 400))
    for text in [*texts, "", "x" * 1000]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_commonest_pair_is_merged_until_none_is_left():
    a, b, c = b"abc"
    assert gpt.learn_merges("ab\nabc\nab\nbc", 300) == [(a, b), (b, c), (256, c)]
    assert gpt.learn_merges("", 300) == []


@pytest.mark.parametrize("length", [1, 7, 8, 9, 30])
def test_each_token_is_scored_once(length):
    model = gpt.GPT(gpt.Config(vocab=256, context=8, d_model=8))
    torch.nn.init.zeros_(model.to_logits.weight)
    torch.nn.init.zeros_(model.to_logits.bias)
    score = gpt.bits_per_byte(model, gpt.Tokenizer([]), "é" * length)
    assert score == pytest.approx(math.log2(256))


def test_a_second_run_keeps_the_first_checkpoint_and_either_writes(run, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    (tmp_path / "b.txt").write_text(TEXT.upper(), encoding="utf-8")
    assert "saved as gpt-1.pt" in run("a.txt")
    first = (tmp_path / "gpt-1.pt").read_bytes()
    assert "saved as gpt-2.pt" in run("b.txt")
    assert (tmp_path / "gpt-1.pt").read_bytes() == first
    assert run("gpt-1.pt", "And", "God").startswith("And God")
    assert run("gpt-2.pt").strip()


def test_a_file_from_windows_gives_the_same_run(run, tmp_path):
    (tmp_path / "plain.txt").write_bytes(TEXT.encode())
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert run("plain.txt") == run("windows.txt").replace("gpt-2", "gpt-1")


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ([], b"", "To train"),
        (["missing.txt"], b"", "no file called missing.txt"),
        (["a.txt"], b"", "too short"),
        (["a.txt"], b"Hello.", "too short"),
        (["a.txt"], TEXT.encode("utf-16"), "not UTF-8"),
        (["a.txt", "--steps", "5"], b"", "edit Config"),
    ],
    ids=["nothing", "missing", "empty", "short", "utf-16", "flag"],
)
def test_a_mistake_gets_a_message(run, tmp_path, arguments, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(*arguments)
    assert not list(tmp_path.glob("*.pt"))


def test_a_space_after_the_prompt_changes_nothing():
    model, tokenizer = gpt.load(CHECKPOINT)
    texts = []
    for prompt in ("And the king said", "And the king said "):
        torch.manual_seed(0)
        texts.append(gpt.write(model, tokenizer, prompt, count=5))
    assert texts[0] == texts[1]
