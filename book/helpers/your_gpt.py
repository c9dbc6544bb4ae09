"""What the chapters show of the one-file GPT: its checkpoint, source and sizes.

`book/gpt.pt` is the file that `python book/gpt.py bible.txt` saved, renamed.
"""

from pathlib import Path

from book.helpers.page import table
from book.helpers.records import Record, read_runs

PROGRAM = Path(__file__).parents[1] / "gpt.py"
CHECKPOINT = PROGRAM.with_suffix(".pt")

# The study `sizes`. A model of another size takes as many steps as cost the same
# arithmetic, which is in proportion to the weights in its linear layers.
CHANGES: dict[str, Record] = {
    "None": {},
    "One block": {"blocks": 1},
    "One block, 1,400 steps": {"blocks": 1, "steps": 1400},
    "Width 64, 2,900 steps": {"d_model": 64, "steps": 2900},
    "Width 256, 310 steps": {"d_model": 256, "steps": 310},
    "Learning rate 0.001": {"learning_rate": 0.001},
    "Learning rate 0.1": {"learning_rate": 0.1},
    "Width 192, three blocks, 1,500 steps": {
        "d_model": 192,
        "blocks": 3,
        "steps": 1500,
    },
}
SHORT_TEXT: dict[str, Record] = {
    "198 steps": {"characters": 300_000, "steps": 198},
    "1,000 steps": {"characters": 300_000},
}
TIED: Record = {"tied": True}


def whole_program() -> str:
    """The program, as a block of Markdown."""
    return f"```python\n{PROGRAM.read_text(encoding='utf-8')}```"


def runs_with(settings: Record) -> list[Record]:
    return [run for run in read_runs("sizes") if run["settings"] == settings]


def show_changes() -> None:
    """A table of the changes to the configuration, with every seed's score."""
    rows = []
    for name, settings in CHANGES.items():
        runs = runs_with(settings)
        scores = ", ".join(f"{run['bits_per_byte']:.2f}" for run in runs)
        rows.append([name, f"{runs[0]['parameters']:,}", scores])
    table(["Change", "Parameters", "Bits per byte"], rows)


def show_short_text() -> None:
    """A table of the two runs on a short text."""
    rows = []
    for name, settings in SHORT_TEXT.items():
        [run] = runs_with(settings)
        loss = f"{run['last_loss']:.1f}"
        rows.append([name, f"{run['epochs']:.0f}", loss, f"{run['bits_per_byte']:.2f}"])
    losses = ["Training loss, in nats per token", "Validation, in bits per byte"]
    table(["Length", "Epochs", *losses], rows)
