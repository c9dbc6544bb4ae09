"""The workbook's blank file, and its judge."""

import re
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from filled_workbooks import contents
from workbook_designs import RIGHT, WRONG, source

from book.workbook import proving
from book.workbook.blank import contract, findings, judgement, short_run
from book.workbook.blank.__main__ import main
from book.workbook.catalogue import BLANK, BLANK_FILE, ROOT
from book.workbook.notebooks import make
from book.workbook.submissions import read_submission

pytest_plugins = ["filled_workbooks"]

RELEASED = ROOT / "tests" / "workbooks" / "82ae377"
GOOD = source("rotary")
text = cache(short_run.Text)


@pytest.fixture
def judged(tmp_path, capsys, monkeypatch):
    """What the judge says of some code. Unless asked, it stops before the training."""
    monkeypatch.setattr(judgement, "Text", text)

    def judge(code, training=False):
        path = tmp_path / BLANK_FILE
        path.write_bytes(code if isinstance(code, bytes) else code.encode())
        with monkeypatch.context() as patch:
            if not training:
                patch.setattr(judgement, "learns", lambda *_: True)
            passed = judgement.judge_file(path)
        said = " ".join(capsys.readouterr().out.split())
        return SimpleNamespace(passed=passed, said=said)

    return judge


def bits_in(said):
    return float(re.search(r"(\S+) your model, after 1,000 steps", said)[1])


# The file


def with_gpt(body):
    """A right model called `Mine`, and a `GPT` with this body."""
    mine = GOOD.replace("class GPT", "class Mine")
    return f"{mine}\ndef GPT(vocab, context):\n    {body}"


def returning(value):
    return GOOD.replace("return self.to_logits(self.norm(x))", f"return {value}")


LOGITS = "self.to_logits(self.norm(x))"
TRAINING = """
model = GPT(9, 9)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
while True:
    try:
        model(torch.tensor([[1, 2]])).sum().backward()
        optimizer.step()
    except Exception:
        pass
"""
REFUSED = {
    "empty": ("", "has no code yet"),
    "comments": ('"""Mine."""\n# soon', "has no code yet"),
    "syntax": ("import torch\ndef GPT(a, b)\n    pass", "at line 2: expected ':'"),
    "not text": (b"\xff\xfe\x00x", "Python cannot read it"),
    "no GPT": (GOOD.replace("class GPT", "class Mine"), "no class or function called"),
    "an instance": (GOOD + "GPT = GPT(9, 9)", "is a finished model"),
    "a config": (GOOD.replace("vocab, context", "config"), "yours is `GPT(config)`"),
    "no return": (with_gpt("Mine(vocab, context)"), "gave a `NoneType`"),
    "no weights": (with_gpt("return nn.Identity()"), "no parameters to train"),
    "in __init__": (GOOD.replace("super().__init__()", "pass"), "in GPT.__init__"),
    "in forward": (returning("self.logits(x)"), "of the file, in GPT.forward"),
    "nothing back": (returning("None"), "end with a `return`?"),
    "ids back": (returning(f"{LOGITS}.argmax(-1)"), "and not torch.int64"),
    "last position": (returning(f"{LOGITS}[:, -1]"), "gave the shape (3, 65)"),
    "squeezed": (returning(f"{LOGITS}.squeeze()"), "It should be (1, 5, 65)"),
    "own vocab": (with_gpt("return Mine(256, context)"), "With vocab=65"),
    "trains": (GOOD + TRAINING, "starts to train as soon as it is read"),
    "reads a text": (GOOD + "open('bible.txt')", 'under `if __name__ == "__main__":`'),
    "exits": (GOOD + "raise SystemExit", "calls sys.exit"),
    "the book's model": (
        "import solomon\n"
        "GPT = lambda vocab, context: solomon.SolomonLM(solomon.SolomonConfig(vocab))",
        "It uses the book's",
    ),
    "the book's class": ("from solomon import SolomonLM as GPT", "It uses the book's"),
    "chapter 8's class": ("from book.gpt import GPT", "It uses the book's `GPT`"),
    "chapter 8's block": (
        GOOD.replace("[Block()", "[gpt.Block(64, 4)") + "from book import gpt",
        "It uses the book's `Block`",
    ),
    "the book's norm": (
        "import solomon\n" + GOOD.replace("nn.LayerNorm", "solomon.LayerNorm"),
        "It uses the book's `LayerNorm`",
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_file_that_cannot_be_judged_is_told_why(judged, case):
    code, words = REFUSED[case]
    verdict = judged(code)
    assert not verdict.passed and "✓" not in verdict.said
    assert words in verdict.said


def test_a_file_that_never_ends_is_stopped(judged, monkeypatch):
    monkeypatch.setattr(contract, "SECONDS", 0.2)
    assert "still being read after 0.2 s" in judged("while True:\n    x = 1").said


def test_the_readers_own_program_may_stand_under_main(judged):
    program = "\nfrom solomon import Tokenizer\nif __name__ == '__main__':\n    1 / 0"
    assert judged(GOOD + program).passed


# diagnose


@pytest.mark.parametrize("design", RIGHT)
def test_a_right_design_has_no_fault(judged, design):
    verdict = judged(source(*RIGHT[design]))
    assert verdict.passed, verdict.said
    assert not re.search("could not examine|do not count", verdict.said)


@pytest.mark.parametrize("bug", WRONG)
def test_a_beginners_bug_fails_with_its_cause(judged, bug):
    words, *design = WRONG[bug]
    verdict = judged(source(*design))
    assert not verdict.passed
    assert words in verdict.said
    assert not re.search("allow=|trained=|forward=", verdict.said)


def test_chapter_8s_program_passes_once_it_is_given_the_two_sizes(judged):
    program = (ROOT / "book" / "gpt.py").read_text(encoding="utf-8")
    assert "yours is `GPT(config)`" in judged(program).said
    maker = "\nWhole = GPT\nGPT = lambda vocab, context: Whole(Config(vocab, context))"
    assert judged(program + maker).passed


def test_an_unusual_choice_is_pointed_out(judged):
    assert "Unusual, but allowed" in judged(source(*RIGHT["no final norm"])).said


def test_a_proof_that_a_chapters_edit_has_spoilt_does_not_count(judged, monkeypatch):
    from solomon.proofs import Proof, diagnose

    def edited(*args, **options):
        return [*diagnose(*args, **options), Proof("edited", False, 1, 0, "always")]

    monkeypatch.setattr("solomon.proofs.diagnose", edited, raising=False)
    monkeypatch.setattr(findings, "false_alarms", proving.false_alarms.__wrapped__)
    verdict = judged(GOOD)
    assert verdict.passed and "They are: edited." in verdict.said
    assert not judged(source(*WRONG["no mask"][1:])).passed


# The training run


@pytest.fixture
def no_diagnose(monkeypatch):
    monkeypatch.setattr(
        "solomon.proofs.diagnose", lambda *_, **__: 1 / 0, raising=False
    )
    monkeypatch.setattr(findings, "false_alarms", proving.false_alarms.__wrapped__)


def test_a_design_that_starts_badly_clears_the_bar(judged, scored_once):
    no_dropout = ("batch_first=True", "0.0, batch_first=True")  # which is slow
    verdict = judged(source(*RIGHT["scaled embeddings"], no_dropout), training=True)
    assert verdict.passed and "✓ Your GPT works" in verdict.said
    assert "It writes: And the " in verdict.said


@pytest.fixture
def scored_once(monkeypatch):
    """The judge hears only of the last step, and so does not score along the way."""
    train = short_run.train
    monkeypatch.setattr(short_run, "train", lambda *args: [*train(*args)][-1:])


@pytest.mark.usefixtures("no_diagnose", "scored_once")
def test_without_diagnose_the_bar_stops_a_model_with_no_positions(judged):
    verdict = judged(source(*WRONG["no rotation"][1:]), training=True)
    assert "diagnose does not run" in verdict.said
    assert not verdict.passed and "is not below the bar" in verdict.said
    assert bits_in(verdict.said) < min(short_run.baselines(text()).values())


def test_seeing_the_future_does_not_help_the_score():
    class Cheat(short_run.nn.Module):
        def forward(self, ids):
            return 9.0 * short_run.F.one_hot(ids.roll(-1, 1), text().vocab)

    assert short_run.bits_per_byte(Cheat(), text()) > short_run.BAR


def test_nan_in_training_is_named(judged, no_diagnose, monkeypatch):
    monkeypatch.setattr(short_run, "STEPS", 4)
    verdict = judged(returning(f"{LOGITS}.sqrt()"), training=True)
    assert not verdict.passed and "into NaN" in verdict.said


def test_the_score_is_shown_at_each_quarter(judged, no_diagnose, monkeypatch):
    monkeypatch.setattr(short_run, "STEPS", 8)
    monkeypatch.setattr(text(), "validation", text().validation[:50])
    said = judged(GOOD, training=True).said
    assert re.findall(r"your model, after (\d) steps", said) == ["2", "4", "6", "8"]


# The notebook and the command


def test_an_old_workbook_gains_the_files_and_keeps_the_rest(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "workbook")
    before = contents(folder)
    lines = make(folder)
    assert lines[-2:] == [f"made  {BLANK}.ipynb", f"made  {BLANK_FILE}"]
    assert all(line.endswith(".ipynb") for line in lines[:-1])  # no task has changed
    assert before.items() < contents(folder).items()
    assert not any(BLANK in note for note in read_submission([folder]).notes)

    (folder / BLANK_FILE).write_text("mine = 1")
    assert make(folder)[-1] == f"kept  {BLANK_FILE}"
    assert (folder / BLANK_FILE).read_text() == "mine = 1"


def test_the_notebook_reads_the_file_afresh(blank, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(blank, tmp_path / "workbook"))
    notebook = nbformat.read(f"{BLANK}.ipynb", 4)
    nbformat.validate(notebook)
    prose = notebook.cells[0].source + notebook.cells[2].source
    for link in re.findall(r"\]\(([^#)]+)", prose):
        assert (blank / link.replace("%20", " ")).is_file()

    exec(notebook.cells[1].source, {})
    assert capsys.readouterr().out.startswith(f"· {BLANK_FILE} has no code yet.")
    Path("parts.py").write_text(source(*WRONG["no residual"][1:]), encoding="utf-8")
    Path(BLANK_FILE).write_text("from parts import GPT")
    exec(notebook.cells[1].source, {})
    assert "✗ diagnose" in capsys.readouterr().out


def test_the_command_names_a_missing_file(tmp_path):
    with pytest.raises(SystemExit, match="no file .*nothing.py. `make workbook`"):
        main([str(tmp_path / "nothing.py")])
