"""Two processes under the real `torchrun` train as one does."""

import json
import subprocess
import sys

import torch

from solomon import default_corpus
from solomon.tools.fit.storage import read_checkpoint

# A reader's own script, which joins the other process itself and then trains twice.
SCRIPT = """
import json, sys
import torch.distributed as dist
from solomon.tools.command import main

dist.init_process_group("gloo")
statuses = [main(command) for command in json.loads(sys.argv[1])]
dist.destroy_process_group()
sys.exit(max(statuses))
"""
# Short lines of many lengths: batches have padding, and an odd number of rows.
CLAUSES = default_corpus()[:12_000].replace(", ", "\n")


def torchrun(*args, runs):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--standalone", "--local-addr", "127.0.0.1"]  # as in the manual
    command = [*launch, *map(str, args)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Samples") == done.stderr.count("parameters") == runs


def training(folder, text, *flags):
    """The command that trains on `text`, in the folder's `two`."""
    folder.mkdir(exist_ok=True)
    (folder / "text.txt").write_text(text, encoding="utf-8")
    options = ["--preset", "tiny", "--steps", "12", *flags]
    return ["train", str(folder / "text.txt"), *options, "--out", str(folder / "two")]


def check_against_one_process(cli, command):
    *start, folder = command
    assert cli(*start, f"{folder}-alone")[0] == 0
    one, two = read_checkpoint(f"{folder}-alone"), read_checkpoint(folder)
    torch.testing.assert_close(
        two["training"]["weights"], one["training"]["weights"], atol=1e-5, rtol=0
    )
    assert [row[2] for row in two["log"]] == [row[2] for row in one["log"]]
    assert cli(*command[:2], "--out", folder, "--resume", "--steps", 13)[0] == 0


def test_two_processes_give_the_weights_of_one(cli, tmp_path):
    command = training(tmp_path, CLAUSES)
    torchrun("-m", "solomon", *command, runs=1)
    check_against_one_process(cli, command)


def test_so_they_do_for_documents_and_chats_in_a_script(cli, tmp_path):
    roles = ["user", "assistant"]
    clauses = filter(None, CLAUSES.splitlines())
    turns = [{"role": roles[i % 2], "content": x} for i, x in enumerate(clauses)]
    records = [{"messages": turns[i : i + 4]} for i in range(0, 60, 4)]
    commands = [
        training(tmp_path / "lines", CLAUSES, "--lines", "--model", "chatgpt-mini"),
        training(tmp_path / "chat", json.dumps(records), "--chat"),
    ]
    (tmp_path / "script.py").write_text(SCRIPT)
    torchrun(tmp_path / "script.py", json.dumps(commands), runs=2)
    for command in commands:
        check_against_one_process(cli, command)
