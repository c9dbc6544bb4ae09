"""Resuming, crashes, damage, and runs stored by released versions."""

import io
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock
from torch.overrides import TorchFunctionMode

from solomon import bits_per_byte, fit, load
from solomon.tools.command import main
from solomon.tools.fit import presets
from solomon.tools.fit.loading import unpack
from solomon.tools.fit.presets import preset
from solomon.tools.fit.storage import (
    CHECKPOINT,
    FORMAT,
    read_checkpoint,
    write_checkpoint,
)
from solomon.tools.fuse.objective import FusedObjective

STORED = Path(__file__).parent / "runs"
NARROW = "--width 24"  # for tests in which it does not matter what is learned


def last_weights(folder):
    return read_checkpoint(folder)["training"]["weights"]


def assert_same(a, b):
    torch.testing.assert_close(a, b, atol=0, rtol=0)


def trained(folder, text_file, flags):
    assert main(["train", str(text_file), "--out", str(folder), *flags.split()]) == 0
    return folder


@pytest.fixture(scope="module")
def four_steps(tmp_path_factory, text_file):
    return trained(
        tmp_path_factory.mktemp("four"), text_file, "--preset tiny --steps 4"
    )


@pytest.fixture(scope="module")
def forty_steps(tmp_path_factory, text_file):
    return trained(tmp_path_factory.mktemp("forty"), text_file, f"{NARROW} --steps 40")


@pytest.fixture
def started(four_steps, tmp_path):
    """A run that the test may change."""
    return shutil.copytree(four_steps, tmp_path / "run")


@pytest.mark.parametrize(
    "flags", ["--preset tiny", "--preset quick", "--model chatgpt-mini --lines"]
)
def test_twenty_steps_are_ten_and_ten(cli, tmp_path, text_file, flags):
    command = (
        "train",
        text_file,
        *f"{flags} {NARROW} --vocab 300".split(),
        "--dropout",
        0.1,
        "--seed",
        5,
        "--out",
    )
    cli(*command, tmp_path / "a", "--steps", 20)
    cli(*command, tmp_path / "b", "--steps", 10)
    assert (
        cli("train", text_file, "--out", tmp_path / "b", "--steps", 20, "--resume")[0]
        == 0
    )
    assert_same(last_weights(tmp_path / "a"), last_weights(tmp_path / "b"))


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_the_rest_is_exact(
    cli, tmp_path, text_file, forty_steps, kind
):
    command, calls, real = (
        ("train", text_file, *NARROW.split(), "--steps", 40, "--out"),
        [],
        FusedObjective.forward,
    )

    def interrupting(*args):
        if len(args[1]) > 1:  # one row is only a trial of bfloat16
            calls.append(1)
        if len(calls) == 23:
            signal.raise_signal(kind)
        return real(*args)

    with mock.patch.object(FusedObjective, "forward", interrupting):
        status, _, err = cli(*command, tmp_path / "b")
    assert status == 128 + kind and "saved at step 23" in err
    cli("train", text_file, "--out", tmp_path / "b", "--resume")
    assert_same(last_weights(forty_steps), last_weights(tmp_path / "b"))


@pytest.mark.parametrize(
    "flags",
    [
        "--seed 1",
        "--preset full",
        "--preset quick",
        "--model chatgpt-mini",
        "--lines",
        "--dropout 0.3",
        "--steps 2",
    ],
)
def test_other_settings_are_refused(refused, started, text_file, flags):
    refused(
        flags.split()[0].lstrip("-"),
        "train",
        text_file,
        "--out",
        started,
        "--resume",
        *flags.split(),
    )


def test_a_flag_counts_even_at_its_default_and_a_note_does_not(
    refused, text_file, tmp_path
):
    text = text_file.read_text(encoding="utf-8")
    options = {"out": tmp_path, "notes": {"model": "my second try"}}
    fit(text, preset="tiny", seed=3, steps=1, **options)
    assert fit(text, resume=True, steps=2, **options).log[-1].step == 2
    refused("seed 0", "train", text_file, "--out", tmp_path, "--resume", "--seed", 0)


def test_another_text_is_refused(refused, started, text_file, tmp_path):
    (tmp_path / "other.txt").write_bytes(text_file.read_bytes() + b"!")
    refused(
        "another text", "train", tmp_path / "other.txt", "--out", started, "--resume"
    )


def test_a_folder_in_use_is_refused(refused, started, text_file):
    with FileLock(started / ".lock"):
        refused("another process", "train", text_file, "--out", started, "--resume")


def save_at_every_step(args):
    sys.stderr = io.StringIO()
    with mock.patch.object(
        presets,
        "preset",
        lambda *a, **k: replace(preset(*a, **k), check_every=1, tokens=64),
    ):
        main(args)


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and kill -9")
def test_twenty_kills(cli, tmp_path, text_file):
    context, dice = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(
        ["solomon.tools.command.train", "torch._dynamo", "pytest"]
    )
    flags = f"--preset tiny --layers 1 {NARROW} --dropout 0.1 --encoding utf-8 --out"
    args = ["train", str(text_file), *flags.split()]
    folder, reached = tmp_path / "killed", [0]
    for _ in range(20):
        resume = ["--resume"] * folder.exists()
        saved = folder / CHECKPOINT
        before = saved.stat().st_mtime_ns if resume else None
        process = context.Process(
            target=save_at_every_step,
            args=([*args, str(folder), "--steps", "9999", *resume],),
        )
        process.start()
        while not saved.exists() or saved.stat().st_mtime_ns == before:
            assert process.is_alive()
            time.sleep(0.01)
        time.sleep(dice.uniform(0, 0.1))
        process.kill()
        process.join()
        state = read_checkpoint(folder)
        unpack(state)
        reached.append(state["training"]["step"]["number"])
    assert reached == sorted(reached) and reached[-1] >= 19
    end = ["--steps", str(reached[-1] + 2)]
    assert cli(*args, folder, "--resume", *end)[0] == 0
    with mock.patch.object(
        presets, "preset", lambda *a: replace(preset(*a), tokens=64)
    ):
        cli(*args, tmp_path / "straight", *end)
    assert_same(last_weights(folder), last_weights(tmp_path / "straight"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk(cli, started, text_file):
    before = (started / CHECKPOINT).read_bytes()
    (started / f".{CHECKPOINT}.partial").symlink_to("/dev/full")
    resume = ("train", text_file, "--out", started, "--resume", "--steps", 8)
    status, _, err = cli(*resume)
    assert status == 1 and "No space left" in err.splitlines()[-1]
    assert (started / CHECKPOINT).read_bytes() == before
    assert cli(*resume)[0] == 0


def test_a_loss_that_is_not_finite_keeps_the_last_good_weights(cli, started, text_file):
    before, real = last_weights(started), FusedObjective.forward
    with mock.patch.object(FusedObjective, "forward", lambda *a: real(*a) * math.inf):
        status, _, err = cli(
            "train", text_file, "--out", started, "--resume", "--steps", 8
        )
    assert status == 1 and "stopped being finite at step 5" in err
    assert_same(last_weights(started), before)


def train_with_scores(cli, scores, *args):
    """Train with a save at every second step, which gets these validation scores."""
    with (
        mock.patch("solomon.tools.fit.run.score", side_effect=scores),
        mock.patch.object(
            presets, "preset", lambda *a: replace(preset(*a), check_every=2)
        ),
    ):
        assert cli("train", *args, "--preset", "tiny")[0] == 0


def test_load_gives_the_best_weights(cli, tmp_path, text_file):
    command = (text_file, "--out", tmp_path)
    train_with_scores(cli, [5.0, 4.0, 3.0], *command, "--steps", 4)
    best = last_weights(tmp_path)
    train_with_scores(cli, [7.0, 3.5], *command, "--resume", "--steps", 8)
    model, _ = load(tmp_path)
    assert_same(model.state_dict(), best)
    assert not model.training and model.generator.proj.weight is model.embed.lut.weight
    assert not torch.equal(
        last_weights(tmp_path)["embed.lut.weight"], best["embed.lut.weight"]
    )


def test_an_extended_run_has_the_best_weights_of_a_longer_one(cli, tmp_path, text_file):
    longer, extended = tmp_path / "longer", tmp_path / "extended"
    train_with_scores(cli, [5.0, 4.0, 4.5], text_file, "--out", longer, "--steps", 4)
    train_with_scores(cli, [5.0, 4.0, 3.0], text_file, "--out", extended, "--steps", 3)
    assert read_checkpoint(extended)["best"]["step"] == 3
    train_with_scores(
        cli, [4.5], text_file, "--out", extended, "--steps", 4, "--resume"
    )
    assert read_checkpoint(extended)["best"]["step"] == 2
    assert_same(load(extended)[0].state_dict(), load(longer)[0].state_dict())


def test_untrained_weights_are_never_the_best(cli, tmp_path, text_file):
    train_with_scores(cli, [5.0, 6.0, 7.0], text_file, "--out", tmp_path, "--steps", 4)
    assert_same(load(tmp_path)[0].state_dict(), last_weights(tmp_path))


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_bad_checkpoints_get_one_line(refused, started):
    path, state = started / CHECKPOINT, read_checkpoint(started)
    good = path.read_bytes()
    at = good.index(state["best"]["weights"]["embed.lut.weight"][9].numpy().tobytes())
    for data in (
        b"",
        good[: len(good) // 2],
        good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :],
    ):
        path.write_bytes(data)
        refused("damaged", "generate", started)
    for change, cause in [
        ({"format": FORMAT + 1}, "newer"),
        ({"log": Trap(started / "sprung")}, "could run code"),
        ({"best": {}}, "damaged"),
    ]:
        write_checkpoint(started, state | change)
        refused(cause, "generate", started)
    assert not (started / "sprung").exists()


@pytest.mark.parametrize("name", json.loads((STORED / "expected.json").read_text()))
def test_stored_runs_open_and_resume(cli, tmp_path, name):
    """These folders were written by released versions. Never make them again."""
    expected = json.loads((STORED / "expected.json").read_text())[name]
    folder = shutil.copytree(STORED / name, tmp_path / name)
    for flags, bits in zip([(), ("--steps", 40)], expected):
        assert (
            cli("train", STORED / "text.txt", "--out", folder, "--resume", *flags)[0]
            == 0
        )
        found = json.loads(cli("eval", folder, STORED / "text.txt", "--json")[1])
        assert found["bits_per_byte"] == pytest.approx(bits, abs=1e-3)


def test_an_old_run_that_records_no_text_opens(cli, refused, tmp_path, text_file):
    old = torch.load(STORED / "format-1-noam" / CHECKPOINT, weights_only=True)
    write_checkpoint(tmp_path, old | {"settings": {}})
    assert cli("generate", tmp_path, "--prompt", "And")[1].startswith("And")
    assert "bits per byte" in cli("eval", tmp_path, text_file)[1]
    refused("not record its text", "train", text_file, "--out", tmp_path, "--resume")


def test_format_1_gives_trained_weights_even_if_it_preferred_random_ones(tmp_path):
    old = torch.load(STORED / "format-1-noam" / CHECKPOINT, weights_only=True)
    zeros = {name: 0 * weight for name, weight in old["best"]["weights"].items()}
    old["best"] = {"weights": zeros, "step": 0, "bits_per_byte": 1.0}
    write_checkpoint(tmp_path, old)
    assert_same(load(tmp_path)[0].state_dict(), old["training"]["weights"])


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("d_model", 2**15),
        ("d_ff", 2**24),
        ("N", 10**6),
        ("max_len", 10**8),
        ("vocab", 10**8),
    ],
)
def test_a_wrong_shape_is_refused_before_it_is_built(started, name, size):
    state = read_checkpoint(started)
    write_checkpoint(started, state | {"config": state["config"] | {name: size}})
    filled = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func.__name__ in ("uniform_", "kaiming_uniform_", "normal_", "arange"):
                filled.append(result.numel())
            return result

    with Watch(), pytest.raises(ValueError, match="damaged"):
        load(started)
    assert sum(filled) < 10**6


def test_a_save_waits_for_a_scanner(started):
    state, real = read_checkpoint(started), os.replace
    busy = PermissionError(13, "The file is in use")
    attempts = iter([busy, busy])

    def replace_when_free(*paths):
        if error := next(attempts, None):
            raise error
        real(*paths)

    with mock.patch("time.sleep"):
        with mock.patch("os.replace", replace_when_free):
            write_checkpoint(started, state | {"log": []})
        with (
            mock.patch("os.replace", side_effect=busy),
            pytest.raises(ValueError, match="in use"),
        ):
            write_checkpoint(started, state)
    assert read_checkpoint(started)["log"] == []


def bigram(vocab):
    return torch.nn.Sequential(torch.nn.Embedding(vocab, 4), torch.nn.Linear(4, vocab))


def test_a_stored_run_of_a_custom_model_opens_and_resumes(tmp_path):
    folder = shutil.copytree(STORED / "format-2-custom", tmp_path / "run")
    text = (STORED / "text.txt").read_text(encoding="utf-8")
    before = bits_per_byte(*load(folder, build=bigram), text)
    fit(text, out=folder, build=bigram, resume=True, steps=40)
    after = bits_per_byte(*load(folder, build=bigram), text)
    assert [before, after] == pytest.approx([2.0791, 2.0536], abs=1e-3)


def test_an_old_run_on_documents_keeps_its_split(cli, tmp_path):
    folder = shutil.copytree(STORED / "format-1-muon", tmp_path / "run")
    lines = (STORED / "text.txt").read_text(encoding="utf-8").splitlines()
    for steps in (31, 32):  # the second time, from the file as it was saved again
        run = fit(lines, out=folder, resume=True, steps=steps)
        assert run.validation_text == lines[len(lines) * 9 // 10 :]


@pytest.mark.parametrize("name", json.loads((STORED / "losses.json").read_text()))
def test_a_stored_run_resumes_with_the_losses_of_the_release(tmp_path, name):
    expected = json.loads((STORED / "losses.json").read_text())[name]
    folder = shutil.copytree(STORED / name, tmp_path / name)
    text = (STORED / "text.txt").read_text(encoding="utf-8")
    if name == "format-1-muon" or "documents" in name:
        text = text.splitlines()
    build = bigram if "custom" in name else None
    log = fit(text, out=folder, build=build, resume=True, steps=60).log[1:]
    assert [row.step for row in log] == [step for step, _ in expected]
    losses = [loss for _, loss in expected]
    assert [row.loss for row in log] == pytest.approx(losses, abs=1e-3)
