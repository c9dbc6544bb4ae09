"""Exported from chapter 8: Can it learn at all?

To change it, edit notebooks/08_learning.py and run `make chapters`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from solomon.interface import LanguageModel
from solomon.tokenizer import PAD


class Batch:
    """Rows of tokens (B, T + 1), as what is read and what should be predicted."""

    def __init__(self, tokens: Tensor, pad: int = PAD) -> None:
        self.inputs = tokens[:, :-1]
        self.targets = tokens[:, 1:]
        self.ntokens = int((self.targets != pad).sum())


class LabelSmoothing(nn.Module):
    """The summed KL divergence from a target that keeps `smoothing` in reserve."""

    def __init__(self, size: int, padding_idx: int, smoothing: float = 0.0) -> None:
        super().__init__()
        if not 0 <= smoothing <= 1:
            raise ValueError(f"smoothing must be from 0 to 1, not {smoothing}")
        self.size, self.padding_idx, self.smoothing = size, padding_idx, smoothing
        self.true_dist: Tensor | None = None

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        """`x` holds log-probabilities (N, size), and `target` the right ids (N,)."""
        if x.size(1) != self.size:
            raise ValueError(f"x has {x.size(1)} columns, but size is {self.size}")
        wanted = torch.full_like(x, self.smoothing / max(self.size - 2, 1))
        wanted[torch.arange(len(x)), target] = 1 - self.smoothing
        wanted[:, self.padding_idx] = 0  # padding is never the answer
        wanted[target == self.padding_idx] = 0  # and never a question
        self.true_dist = wanted
        return nn.functional.kl_div(x, wanted, reduction="sum")


class NoamOpt:
    """Equation 3: a learning rate that climbs for `warmup` steps, then sinks."""

    def __init__(
        self,
        model_size: int,
        factor: float,
        warmup: int,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self.model_size, self.factor, self.warmup = model_size, factor, warmup
        self.optimizer = optimizer
        self._step = 0

    def rate(self, step: int | None = None) -> float:
        """The learning rate at `step`, or at the latest step."""
        step = self._step if step is None else step
        shape = min(step**-0.5, step * self.warmup**-1.5) if step else 0.0
        return self.factor * self.model_size**-0.5 * shape

    def step(self, *, progress: float = 0.0) -> None:
        """Update the weights. This schedule has no use for the run's `progress`."""
        self._step += 1
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate()
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._step, "adam": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        self.optimizer.load_state_dict(state["adam"])


def noam_adam(model: nn.Module, d_model: int, factor: float, warmup: int) -> NoamOpt:
    """Adam with the paper's settings, under the paper's schedule."""
    adam = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), eps=1e-9, fused=True)
    return NoamOpt(d_model, factor, warmup, adam)


class SimpleLossCompute:
    """Score a batch's log-probabilities and, given an optimiser, learn from them."""

    def __init__(self, criterion: LabelSmoothing, opt: NoamOpt | None = None) -> None:
        self.criterion, self.opt = criterion, opt

    def __call__(self, log_probs: Tensor, targets: Tensor, ntokens: int) -> float:
        total = self.criterion(log_probs.flatten(0, 1), targets.flatten())
        if self.opt is not None:
            self.opt.optimizer.zero_grad()
            (total / max(ntokens, 1)).backward()
            self.opt.step()
        return total.item()


def run_epoch(
    batches: Iterable[Batch], model: LanguageModel, loss_compute: SimpleLossCompute
) -> float:
    """Go through the batches once, and return the loss per token."""
    total, ntokens = 0.0, 0
    for batch in batches:
        log_probs = model.log_probs(batch.inputs)
        total += loss_compute(log_probs, batch.targets, batch.ntokens)
        ntokens += batch.ntokens
    if not ntokens:
        raise ValueError("batches hold no token to predict")
    return total / ntokens
