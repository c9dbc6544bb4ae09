"""Exported from chapter 3: How does a token look back, and never ahead?

To change it, edit notebooks/03_attention.py and run `make chapters`.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solomon.proofs.verdict import Proof, within

Forward = Callable[[Tensor], Tensor]  # ids (B, T) -> scores (B, T, V)


BANNED = -1e4  # a score below this means "never", however far below


class Subject:
    """Anyone's model, three rows of random ids, and its scores for them."""

    def __init__(self, forward: Forward, vocab: int, length: int) -> None:
        self.forward, self.length = forward, length
        low = int(vocab > 2)  # avoid id 0, which a model may treat as padding
        dice = torch.Generator().manual_seed(0)
        self.ids = torch.randint(low, vocab, (3, length), generator=dice)
        self.others = low + (self.ids - low + 1) % (vocab - low)  # each id changed
        self.raw = self.run(self.ids)
        # Rounding grows with the scores. Calls of one shape round alike, so they are
        # held to a tight tolerance; calls of different shapes to a loose one.
        size = max(1.0, self.raw.where(self.raw > BANNED, 0).abs().max().item())
        eps = torch.finfo(self.raw.dtype).eps
        self.tight, self.loose = 16 * eps * size, 128 * max(eps, 2**-23) * size

    @torch.no_grad()
    def run(self, ids: Tensor) -> Tensor:
        scores = self.forward(ids.clone())
        if not isinstance(scores, Tensor) or scores.shape[:-1] != ids.shape:
            got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores)
            raise ValueError(f"ids {tuple(ids.shape)} gave {got}, not scores (B, T, V)")
        return scores.cpu().clone()

    def distance(self, scores: Tensor, where: Any = ...) -> Tensor:
        """How far `scores` are from the first ones, at each row and position."""
        new, old = (
            x.double().log_softmax(-1).clamp(min=BANNED)
            for x in (scores, self.raw[where])
        )
        return (new - old).abs().amax(dim=-1).nan_to_num(math.inf)

    def moved(self, where: Any) -> Tensor:
        """Change the ids at `where`, and see how far each prediction moves: (3, T)."""
        ids = self.ids.clone()
        ids[where] = self.others[where]
        return self.distance(self.run(ids))


def causal_leak(subject: Subject) -> Proof:
    """Change each token in turn. No earlier position may move."""
    worst, felt, diagnosis = 0.0, 0.0, ""
    for t in range(1, subject.length):
        moved = subject.moved((slice(None), t)).amax(dim=0)
        worst, felt = max(worst, moved[:t].max().item()), max(felt, moved.max().item())
        if worst > subject.tight and not diagnosis:
            diagnosis = f"position {int(moved[:t].argmax())} saw position {t}"
    if felt <= subject.tight:
        worst, diagnosis = math.inf, "nothing moved at all, so nothing is proved"
    return within("causal leak", worst, subject.tight, diagnosis)


def uses_context(subject: Subject) -> Proof:
    """Change every other token. The positions between them must move."""
    odd = subject.moved((slice(None), slice(0, None, 2)))[:, 1::2].max().item()
    passed = subject.tight < odd < math.inf
    diagnosis = (
        "the scores ignore earlier tokens;"
        " if projections start at zero, train a step first"
    )
    return Proof(
        "uses context",
        passed,
        odd,
        subject.tight,
        "" if passed else diagnosis,
        "more than",
    )


def separate_rows(subject: Subject) -> Proof:
    """A row's scores depend neither on the other rows nor on its place among them."""
    findings = []
    for row in range(3):
        moved = subject.moved(row).amax(dim=1).index_fill(0, torch.tensor(row), 0)
        findings.append(
            (moved.max().item(), f"row {int(moved.argmax())} depends on row {row}")
        )
    shifted = subject.distance(subject.run(subject.ids.roll(1, 0)).roll(-1, 0))
    findings.append(
        (shifted.max().item(), "a row's scores depend on its place in the batch")
    )
    diagnosis = next((text for size, text in findings if size > subject.loose), "")
    return within("separate rows", max(findings)[0], subject.loose, diagnosis)
