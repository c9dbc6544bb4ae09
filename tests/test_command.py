import csv
import json
import os
import random
import subprocess
import sys
from unittest import mock

import pytest
import torch

from solomon import Tokenizer, bits_per_byte, load
from solomon.tools.command import bench, main

TRAINED = "book/trained"


@pytest.fixture(scope="module")
def run(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("run")
    assert main(["train", str(text_file), "--out", str(folder), "--steps", "100"]) == 0
    return folder


def test_a_run_leaves_its_report(run, text_file):
    report = json.loads((run / "report.json").read_text())
    assert report["bits_per_byte"] < report["xz_bits_per_byte"]
    assert report["longest_copy"] in text_file.read_text(encoding="utf-8")
    assert report["longest_copy"] in (run / "samples.txt").read_text(encoding="utf-8")
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    rows = list(csv.DictReader((run / "log.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == list(range(0, 101, 10))
    assert [row["step"] for row in rows if row["held_out_bits_per_byte"]] == [
        "0",
        "100",
    ]


def test_the_last_tenth_is_held_out_from_the_tokenizer(cli, tmp_path, text_file):
    text = text_file.read_text(encoding="utf-8")[:9000] + " zqzq" * 200
    (tmp_path / "t.txt").write_text(text, encoding="utf-8")
    cli(
        "train",
        tmp_path / "t.txt",
        "--out",
        tmp_path / "r",
        "--preset",
        "tiny",
        "--steps",
        1,
    )
    assert load(tmp_path / "r")[1].merges == Tokenizer.train(text[:9000], 512).merges


def test_eval(cli, run, text_file):
    first, second = (cli("eval", run, text_file, "--json")[1] for _ in range(2))
    assert first == second
    expected = bits_per_byte(*load(run), text_file.read_text(encoding="utf-8"))
    assert json.loads(first)["bits_per_byte"] == pytest.approx(expected, abs=1e-4)
    small = json.loads(cli("eval", run, text_file, "--json", "--int8")[1])
    assert 0 < abs(small["bits_per_byte"] / expected - 1) < 0.01


def test_minutes_sets_the_budget(cli, tmp_path, text_file):
    status, _, err = cli("train", text_file, "--out", tmp_path, "--minutes", 0.005)
    assert status == 0 and " left" in err
    assert json.loads((tmp_path / "report.json").read_text())["seconds"] >= 0.3


def test_generate(cli):
    def text(*flags):
        status, out, _ = cli(
            "generate", TRAINED, "--prompt", "And he", "--max-new-tokens", 12, *flags
        )
        assert status == 0 and out.startswith("And he") and len(out) > 20
        return out

    assert (
        text("--greedy")
        == text("--beam", 1)
        == text("--temperature", 0)
        == text("--top-k", 1)
    )
    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert text("--count", 3) != text("--count", 3)
    assert (
        len(set(text("--count", 9, "--int8", "--top-p", 0.9, "--seed", 0).splitlines()))
        == 9
    )
    assert len(text("--count", 2, "--beam", 3).splitlines()) == 2


@pytest.mark.parametrize("prompt", ["", "é🙂", "word " * 400])
def test_odd_prompts(cli, prompt):
    status, out, err = cli(
        "generate", TRAINED, "--prompt", prompt, "--max-new-tokens", 300, "--seed", 0
    )
    assert status == 0 and out.startswith(prompt) and len(out) > len(prompt) + 300
    assert "\ufffd" not in out and ("cut from the left" in err) == (len(prompt) > 1000)


def test_chat_comments_end_by_themselves(cli, tmp_path):
    dice, chat = random.Random(0), tmp_path / "chat.csv"
    plain, paid = ["lol", "good game", "hello, all", "草"], ["[superchat] thank you"]
    messages = [dice.choice(plain + paid) for _ in range(400)] + ["lol, good game"]
    with chat.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("user", "message"), *enumerate(messages)])
    train = (
        "train",
        chat,
        "--field",
        "message",
        "--model",
        "chatgpt-mini",
        "--out",
        tmp_path / "chat",
    )
    assert cli(*train, "--steps", 80)[0] == 0
    _, out, err = cli("generate", tmp_path / "chat", "--count", 20, "--seed", 0)
    assert len(out.splitlines()) == 20 and err == ""
    assert sum(line in plain + paid for line in out.splitlines()) >= 18
    assert (
        cli("generate", tmp_path / "chat", "--prompt", "[superchat]", "--greedy")[1]
        == paid[0] + "\n"
    )
    assert (
        json.loads(cli("eval", tmp_path / "chat", chat, "--json")[1])["bits_per_byte"]
        < 1
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "does not exist"),
        ("", "empty"),
        ("Too short.", "too short"),
        ("\0\1\2\3\4" * 900, "binary"),
    ],
    ids=range(4),
)
def test_unusable_texts(refused, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "t.txt").write_text(text)
    refused(cause, "train", tmp_path / "t.txt", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten(refused, run, text_file, tmp_path):
    before = {path: path.read_bytes() for path in run.iterdir()}
    refused("another run", "train", text_file, "--out", run)
    assert {path: path.read_bytes() for path in run.iterdir()} == before
    (tmp_path / "log.csv").write_text("mine")
    refused("log.csv", "train", text_file, "--out", tmp_path)
    refused("is a file", "train", text_file, "--out", tmp_path / "log.csv")
    assert (tmp_path / "log.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("cause", "line"),
    [
        ("--top-k", f"generate {TRAINED} --greedy --top-k 3"),
        ("--count", f"generate {TRAINED} --count 0"),
        ("no run in", "generate nowhere"),
        ("no run in", "prove nowhere"),
        ("minutes", "train --out nowhere --minutes nan"),
        ("not both", "train --out nowhere --steps 1 --minutes 1"),
        ("seed", "train --out nowhere --seed 99999999999999999999999"),
        ("preset", "train --out nowhere --preset huge"),
        ("device", "train --out nowhere --device abacus"),
        ("not available", "train --out nowhere --device cuda:99"),
        ("--field", "train --out nowhere --field message"),
        ("--encoding", "train --out nowhere --encoding klingon"),
        ("--encoding", "train --out nowhere --encoding base64"),
        ("no run to resume", "train --out nowhere --resume"),
        ("cannot resume", f"train --out {TRAINED} --resume"),
    ],
)
def test_mistakes_get_one_line(refused, cause, line):
    refused(cause, *line.split())


@pytest.mark.parametrize("command", ["generate", "chat"])
@pytest.mark.parametrize(
    "flag",
    [
        *(f"--temperature={value}" for value in ("-1", "nan", "inf", "warm")),
        *(f"--top-k={value}" for value in ("0", "-3", "1.5")),
        *(f"--top-p={value}" for value in ("0", "1.1", "nan")),
    ],
)
def test_a_bad_sampling_flag_is_a_usage_error(cli, command, flag):
    status, out, err = cli(command, "book/assistant", flag)
    [line] = err.splitlines()
    assert status == 2 and out == "" and flag.split("=")[0] in line


def test_the_c_locale(tmp_path):
    (tmp_path / "é.txt").write_text(
        "".join(f"天地玄黄，宇宙洪荒。café\n{n}\n" for n in range(60)),
        encoding="utf-16",
    )
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for line in ("train é.txt --out r --steps 40", "generate r --prompt 天地 --greedy"):
        done = subprocess.run(
            [sys.executable, "-m", "solomon", *line.split()],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            check=True,
        )
    assert done.stdout.decode().startswith("天地玄黄，宇宙洪荒。café\n")


def test_bench_reports_ratios_of_its_own_rates(cli):
    full = bench.SolomonConfig(300, 32, 1, 2, 32)
    small = {
        "SolomonConfig": full,
        "ModelConfig": bench.ModelConfig(300, 32, 1, 2, 32),
        "Recipe": bench.Recipe(config=full, tokens=256),
    }
    makers = {name: mock.Mock(return_value=value) for name, value in small.items()}
    with mock.patch.multiple(bench, **makers):
        found = json.loads(cli("bench", "--json", "--rounds", 1)[1])
    for name, (a, b) in bench.RATIOS.items():
        if a == bench.MIXED and not bench.is_quick_in_bfloat16(torch.device("cpu")):
            assert name not in found["ratios"]
            continue
        expected = found["rates"][a]["median"] / found["rates"][b]["median"]
        assert found["ratios"][name]["median"] == pytest.approx(expected)
