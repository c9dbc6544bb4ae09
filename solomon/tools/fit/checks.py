"""Refusing a model that cannot be trained, or whose score would be false."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from solomon.generation.interface import evaluating
from solomon.generation.scoring import device_of
from solomon.generation.wrapper import scores_in
from solomon.proofs.causality import Forward, causal_leak, movement_of, random_ids
from solomon.tools.fit.memory import is_out_of_memory
from solomon.tools.fit.objective import check_auxiliary_loss


class WithoutDropout(TorchFunctionMode):
    """A context in which dropout does nothing.

    In a mixture of experts, a later token changes the order in which random numbers are
    drawn. An earlier token then gets another mask, which would look like a leak.
    """

    def __torch_function__(
        self,
        func: Callable,
        types: object,
        args: tuple = (),
        kwargs: dict | None = None,
    ) -> object:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))


@contextmanager
def forgetting(model: nn.Module) -> Iterator[None]:
    """A context that puts back the random state, and the modules' own attributes.

    Those are their modes, and whatever they carry from one call to the next.
    """
    before = {module: dict(vars(module)) for module in model.modules()}
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


@contextmanager
def with_large_weights(model: nn.Module) -> Iterator[None]:
    """A context in which no weight is as small as it may be before training.

    Attention whose output is multiplied by nearly zero would show no leak until then.
    """
    weights = copy.deepcopy(model.state_dict())
    with forgetting(model), torch.no_grad():
        for parameter in model.parameters():
            if not (parameter.is_floating_point() and parameter.numel()):
                continue
            if not parameter.any():
                parameter.normal_(std=0.01)
            usual = parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.5
            size = parameter.float().square().mean().sqrt().item()
            parameter.mul_(max(1, usual / size))
        yield
    model.load_state_dict(weights)


def check_scores(model: nn.Module, vocab: int, window: int) -> None:
    """Refuse a model that does not give a score for each token at each position."""
    ids = random_ids(vocab, window).to(device_of(model))
    try:
        scores = scores_in(model(ids))
    except (IndexError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        raise ValueError(
            f"the model fails on ids of shape {tuple(ids.shape)} below {vocab}:"
            f" {error}. If it has room for fewer positions, say so with `context=`"
        ) from error
    if scores.dim() != 3 or scores.shape[:2] != ids.shape:
        raise ValueError(
            f"ids {tuple(ids.shape)} gave scores {tuple(scores.shape)};"
            " the model must return (B, T, V), with scores at every position"
        )
    if scores.size(2) != vocab:
        raise ValueError(
            f"the model gives {scores.size(2)} scores at a position, but the vocabulary"
            f" has {vocab} tokens; make its output as wide as the argument of `build`"
        )
    add_up_to_one = ((scores.float().sum(dim=-1) - 1).abs() < 0.01).all()
    if add_up_to_one and (scores >= 0).all():
        raise ValueError(
            "the model returns probabilities, and the loss would take their softmax"
            " again; remove the last softmax, or make it a log_softmax"
        )


def leak_in(model: nn.Module, vocab: int, window: int, tolerance: float) -> str:
    """Where a prediction depends on a later token of its row, or "" if none does."""

    def together(ids: Tensor) -> Tensor:
        with forgetting(model), WithoutDropout() if model.training else nullcontext():
            scores = scores_in(model(ids.to(device_of(model))))
        return scores.float().log_softmax(dim=-1).cpu()

    def singly(ids: Tensor) -> Tensor:
        return torch.cat([together(row[None]) for row in ids])

    # Rows that compete for an expert can seem to leak, so an alarm is tried again.
    alarm = leak_of(together, vocab, window, tolerance)
    return alarm and leak_of(singly, vocab, window, tolerance)


def leak_of(forward: Forward, vocab: int, window: int, tolerance: float) -> str:
    """The same for a function: try each of the first positions, and then the middle."""
    proof = causal_leak(forward, vocab, min(window, 4), tolerance)
    if tolerance < proof.measured < math.inf:  # it is infinite if nothing moved at all
        return proof.diagnosis
    # The proof tries each position in turn, which is too slow for a whole window.
    cut = min(window // 2 + 1, window - 1)
    later = torch.arange(window) >= cut
    moved = movement_of(forward, random_ids(vocab, window), vocab, later)[:, :cut]
    if tolerance < moved.max() < math.inf:
        return f"position {int(moved.amax(dim=0).argmax())} saw one from {cut} on"
    return ""


def cause_of_a_leak_in_training(model: nn.Module) -> str:
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            return (
                f"{name} is a BatchNorm, whose mean is taken over all positions;"
                " use a LayerNorm"
            )
    return "look for code that depends on `self.training`"


def check_causal(model: nn.Module, vocab: int, window: int, tolerance: float) -> None:
    """Refuse a model that sees later tokens in eval mode."""
    with evaluating(model):
        leak = leak_in(model, vocab, window, tolerance)
    if leak:
        raise ValueError(
            f"the model's predictions depend on later tokens ({leak}), so it would"
            " learn to copy them; it needs a causal mask."
            " `solomon.proofs.diagnose` can find the module"
        )


def check_model(model: nn.Module, vocab: int, window: int) -> None:
    """Refuse a model whose training would fail, or whose score would be false."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ValueError("the model has no parameters to train")
    with evaluating(model):
        check_scores(model, vocab, window)  # lazy modules make their weights now
    with with_large_weights(model):
        check_causal(model, vocab, window, tolerance=1e-3)
        model.train()
        if leak := leak_in(model, vocab, window, tolerance=1e-3):
            raise ValueError(
                f"in training, the model's predictions depend on later tokens ({leak}):"
                f" {cause_of_a_leak_in_training(model)}"
            )
        check_scores(model, vocab, window)
        with torch.enable_grad():
            ids = random_ids(vocab, min(window, 4)).to(device_of(model))
            check_auxiliary_loss(model, model(ids))
