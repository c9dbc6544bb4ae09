import gc
import json
import os
from pathlib import Path

import kernels
import pytest
import torch
from rendered import browser, offline, shared, site, visit  # noqa: F401 (fixtures)

from solomon import ChatGPTMini, ModelConfig, SolomonConfig, SolomonLM, default_corpus
from solomon.tools.command import main

# Runs are equal bit for bit on a CPU only, so no test is shown a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"

# Look for garbage less often, here and in each program that a test starts.
gc.set_threshold(100_000)
STARTUP = str(Path(__file__).parent / "startup")
INHERITED = os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, INHERITED]))

KINDS = ["sinusoidal", "learned", "rotary", "gpt"]
# Workers take whole files. With the long ones first and the short ones last, they end
# together. `test_pages` builds the site, so the others that need it start later.
FIRST = """
    test_pages 08_one_file 25_reasoning 24_instructions test_diagnose
    26_bugs 23_fine_tuning test_views 13_training 20_long_context 21_experts 22_scaling
    test_fit 17_inside test_runs test_lab test_workbook 16_experiments test_changes
    28_chat 07_layers test_models test_command 27_fit 05_positions 06_heads 14_encoder
    test_blank_file test_downloads test_export test_gguf test_marks test_readers_edits
    test_processes
"""
LAST = """
    03_tokenizer 10_cache 01_gradients 00_map 32_exact test_templates test_experiments
    test_stamps test_data test_texts test_releases test_golden test_tokenizer
    test_scoreboard
"""


def pytest_configure(config):
    config.pluginmanager.register(kernels)  # this file's own hooks miss `notebooks`


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        order = [*FIRST.split(), "the rest", *LAST.split()]
        places = {name: place for place, name in enumerate(order)}
        items.sort(key=lambda item: places.get(item.path.stem, places["the rest"]))


def pytest_collection_finish():
    """What has been imported so far is never garbage, so stop looking through it."""
    gc.freeze()


def golden(name):
    return json.loads((Path(__file__).parent / "golden" / f"{name}.json").read_text())


def small_model(kind, vocab=11, max_len=16, dropout=0.1):
    """A model whose weights are all random, so that biases and gains matter too."""
    torch.manual_seed(0)
    if kind == "gpt":
        model = ChatGPTMini(ModelConfig(vocab, 24, 2, 2, 40, max_len, dropout))
    else:
        options = {"post": {"norm": "post"}, "untied": {"tied": False}}.get(
            kind, {"positions": kind}
        )
        model = SolomonLM(
            SolomonConfig(vocab, 24, 2, 2, 40, max_len, dropout, **options)
        )
    for weight in model.parameters():
        weight.data += 0.15 * torch.randn_like(weight)
    return model.eval()


@pytest.fixture(params=KINDS)
def model(request):
    return small_model(request.param)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "genesis.txt"
    path.write_text(default_corpus()[:30_000], encoding="utf-8")
    return path


@pytest.fixture(autouse=True)
def plots_not_drawn(monkeypatch):
    """Drawing `loss.png` takes longer than most runs here, so it is left blank.

    Its figure is still made. Runs from a wider fixture or another process draw theirs.
    """
    monkeypatch.setattr("solomon.tools.fit.folder.png_of", lambda figure: b"")


@pytest.fixture
def cli(capsys):
    """Run the command in this process: (status, standard output, standard error)."""

    def run(*args):
        capsys.readouterr()
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def refused(cli):
    """Assert that the command fails with one line that holds `cause`."""

    def run(cause, *args):
        status, out, err = cli(*args)
        assert status != 0 and out == ""
        assert len(err.splitlines()) == 1 and cause in err, err

    return run
