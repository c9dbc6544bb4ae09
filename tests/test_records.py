"""The recorded experiments belong to the code as it is."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import pytest

from book.experiments import (
    cases,
    choices,
    departures,
    experts,
    llama,
    pronouncing,
    puzzles,
    record,
)
from book.helpers.records import RESULTS, SEEDS, changes, read_runs, with_changes
from book.helpers.sweeps import Sweep
from book.tools.chapters import ROOT
from book.workshop.dictionary import short_batch
from book.workshop.pronouncing import train_on_pairs
from book.workshop.translator import TRANSLATORS
from solomon import SolomonConfig
from solomon.generation.wrapper import as_language_model
from solomon.train.loop import Budget


def recorded(study, settings, seed):
    [run] = [
        r for r in read_runs(study) if (r["settings"], r["seed"]) == (settings, seed)
    ]
    return run


@pytest.mark.parametrize("study", record.STUDIES)
def test_a_study_has_each_run_that_it_asks_for_once_and_no_other(study):
    runs = [r for r in read_runs(study) if r["settings"].get("text", "kjv") == "kjv"]
    asked = list(record.STUDIES[study].jobs(runs))
    assert all(recorded(study, *job) for job in asked)
    assert len(asked) == len(runs)


def test_only_a_deleted_run_is_made_again(tmp_path, capsys, monkeypatch):
    # A thread in place of a new process, which would have to import PyTorch.
    monkeypatch.setattr(record, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    lines = (RESULTS / "memory.jsonl").read_text().splitlines(keepends=True)
    easy = '"self-attention", "distance": 3, "lr": 0.01}, "seed": 2'
    kept = [line for line in lines if easy not in line]
    (tmp_path / "memory.jsonl").write_text("".join(kept))
    record.main(["--results", str(tmp_path), "--only", "memory"])
    assert capsys.readouterr().out.count("made memory") == 1
    made = read_runs("memory", tmp_path)
    assert len(made) == len(lines)
    assert set(kept) < set((tmp_path / "memory.jsonl").read_text().splitlines(True))


@pytest.mark.parametrize(
    "change",
    [
        {"positions": "sinusoidal", "matched": True},
        {"h": 1, "scaled": False},
        {"smoothing": 0.1},
        choices.DEEP | {"norm": "post", "warmup": 200},
    ],
)
def test_the_first_steps_of_a_choice(change):
    runs = read_runs("choices")
    run = Sweep.of(runs, choices.key(**change), "bits_per_byte").runs[0]
    _, losses = choices.start(cases.case(**run["settings"]), run["seed"])
    assert list(islice(losses, 4)) == pytest.approx(run["first_losses"], abs=1e-3)


@pytest.mark.parametrize("model", TRANSLATORS)
def test_the_first_steps_of_each_translator(model):
    setting = {"model": model, "steps": pronouncing.STEPS}
    run = Sweep.of(read_runs("pronouncing"), setting, "validation_loss").runs[0]
    new = pronouncing.start(run["settings"], run["seed"])
    losses = train_on_pairs(new, short_batch, Budget(steps=4), run["settings"]["lr"])
    assert losses == pytest.approx(run["first_losses"], abs=1e-3)


def test_the_first_steps_of_the_long_run_of_spelling_to_sound():
    settings = pronouncing.LONG
    new = pronouncing.start(settings, 0)
    batches = pronouncing.long_batch
    losses = train_on_pairs(new, batches, Budget(steps=4), settings["lr"])
    wanted = recorded("pronouncing", settings, 0)["first_losses"]
    assert losses == pytest.approx(wanted, abs=1e-3)


def test_a_whole_run_of_a_puzzle():
    settings = {"puzzle": "three back", "lr": 0.0025}  # slow, and so not chaotic
    wanted = recorded("puzzles", settings, 0)["bits"]
    assert puzzles.run(settings, 0, "cpu")["bits"] == pytest.approx(wanted, abs=0.05)


def test_the_first_steps_of_the_quick_recipe():
    settings = departures.plan()[0]
    trainer = departures.start(settings, 2, "cpu")
    steps = trainer.steps(Budget(trainer.recipe.steps))
    losses = [step.loss for step in islice(steps, 4)]
    wanted = recorded("departures", settings, 2)["first_losses"]
    assert losses == pytest.approx(wanted, abs=1e-3)


@pytest.fixture
def short_last_score(monkeypatch):
    """`fit` ends by scoring the validation text, which these tests do not look at."""
    monkeypatch.setattr("solomon.tools.fit.fitting.MOST_SCORED", 2000)


def test_the_first_steps_of_llama(short_last_score):
    wanted = recorded("llama", {"model": "all four"}, 1)
    found = llama.measures(llama.trained("all four", 10, 1, "cpu"))
    assert found["parameters"] == wanted["parameters"]
    assert found["first_loss"] == pytest.approx(wanted["first_loss"], abs=0.01)


def test_the_first_steps_of_the_experts(short_last_score):
    wanted = recorded("experts", {"model": "experts"}, 1)
    fitted = experts.trained("experts", 10, 1, "cpu")
    assert fitted.log[1].loss == pytest.approx(wanted["first_loss"], abs=0.01)
    assert as_language_model(fitted.model) is fitted.model  # so it writes with a cache


@pytest.mark.parametrize("page", ["book/manual/chat.md", "notebooks/28_chat.py"])
def test_the_advised_repeat_gives_well_formed_superchats_and_no_more_copies(page):
    def counts(times, measure):
        runs = [recorded("superchats", {"times": times}, seed) for seed in SEEDS]
        return [run["trained"][measure] for run in runs]

    text = (ROOT / page).read_text(encoding="utf-8")
    advised = {int(n) for n in re.findall(r"--repeat \S+=(\d+)", text)}
    assert advised
    for times in advised:
        assert sum(counts(times, "copied")) <= sum(counts(1, "copied"))
        assert min(counts(times, "well formed")) >= 90


def test_a_new_option_voids_no_recorded_run():
    @dataclass
    class WithOption(SolomonConfig):
        activation: str = "relu"

    base = cases.Case(config=WithOption(**vars(cases.base_config())))
    for settings, _ in choices.plan():
        assert changes(with_changes(base, **settings), base) == settings
    assert changes(with_changes(base, activation="gelu"), base) == {
        "activation": "gelu"
    }
