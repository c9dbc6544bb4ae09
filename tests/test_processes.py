"""Two processes under the real `torchrun` train as one does."""

import json
import subprocess
import sys

import torch

from solomon import default_corpus
from solomon.tools.fit.storage import read_checkpoint

# The first command joins the other process by itself. The rest find that done already.
SCRIPT = """
import json, os, sys
import torch.distributed as dist
from solomon.tools.command import main

first, *others = json.loads(sys.argv[1])
assert main(first) == 0
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", store=dist.FileStore("store"), rank=rank, world_size=2)
assert not any(map(main, others))
dist.destroy_process_group()
"""
# Short lines of many lengths: batches have padding, and an odd number of rows.
CLAUSES = default_corpus()[:12_000].replace(", ", "\n")


def torchrun(folder, commands):
    (folder / "script.py").write_text(SCRIPT)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    launch += ["--standalone", "--local-addr", "127.0.0.1"]  # as in the manual
    launch += ["script.py", json.dumps(commands)]
    return subprocess.run(
        launch, cwd=folder, capture_output=True, encoding="utf-8", timeout=300
    )


def training(folder, text, *flags):
    """The command that trains on `text`, in the folder's `two`."""
    folder.mkdir()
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
    """It is one test, because three processes are slow to start."""
    roles = ["user", "assistant"]
    clauses = filter(None, CLAUSES.splitlines())
    turns = [{"role": roles[i % 2], "content": x} for i, x in enumerate(clauses)]
    records = [{"messages": turns[i : i + 4]} for i in range(0, 60, 4)]
    commands = [
        training(tmp_path / "text", CLAUSES),
        training(tmp_path / "lines", CLAUSES, "--lines", "--model", "chatgpt-mini"),
        training(tmp_path / "chat", json.dumps(records), "--chat"),
    ]
    done = torchrun(tmp_path, commands)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Samples") == done.stderr.count("parameters") == 3
    for command in commands:
        check_against_one_process(cli, command)
