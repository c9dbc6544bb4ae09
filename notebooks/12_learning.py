# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,mystnb,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -kernelspec,-jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
# ---

# %% [markdown]
# # 12. Adam, warmup and label smoothing: how does the paper train?
#
# In [chapter 8](08_one_file.ipynb) you trained your GPT with AdamW, under a learning
# rate that went up in a straight line and came down in another. You took that optimiser
# on trust. This chapter opens it up, and then builds the training of the paper's
# section 5. That has another learning-rate schedule. Its batches hold separate texts,
# of different lengths. And its loss asks the model to be a little less than sure.
#
# A mistake in any of this may take hours of training to show. So we end with a test
# that takes a second, and that is worth running before any long training: can the model
# learn one batch by heart?

# %% mystnb={"code_prompt_hide": "Hide the book's helpers", "code_prompt_show": "Show the book's helpers"} tags=["hide-input"]
# The book's helpers. The first keeps PyTorch's pace while another program is busy.
import book.helpers.threads  # noqa: F401

from typing import Any

from book.helpers.exercises import exercise, expect
from book.helpers.figures import diagram, figure, log_scale, show
from book.helpers.page import mark, must_fail
from solomon.transformer.checks import check_share

# %% [markdown]
# We begin with PyTorch and the proofs of [chapter 1](01_gradients.ipynb), and import
# other parts of the book where we need them.

# %%
import math
import random
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from solomon.proofs.verdict import Proof, gap, require, within

# %% [markdown]
# ## Adam: a pace for each weight
#
# Plain gradient descent, or SGD, moves each weight in proportion to its slope. But in a
# Transformer some slopes are thousands of times larger than others. A learning rate
# that is safe for the steep ones leaves the gentle ones standing still. Here is the
# trouble in small, with two weights that start at 1 and should both go to zero. At the
# start, one has a slope of 200 and the other a slope of 0.02.


# %%
def lopsided_loss(weights: Tensor) -> Tensor:
    steep, gentle = weights
    return 100 * steep**2 + 0.01 * gentle**2


def descend(kind: Callable, learning_rate: float, **options: float) -> Tensor:
    """Where the two weights are after 100 steps of this kind of optimiser."""
    weights = torch.tensor([1.0, 1.0], requires_grad=True)
    optimiser = kind([weights], learning_rate, **options)
    for _ in range(100):
        weights.grad = None
        lopsided_loss(weights).backward()
        optimiser.step()
    return weights.detach()


steep, gentle = descend(torch.optim.SGD, learning_rate=0.009)  # above 0.01, it diverges
print(f"steep {abs(steep):.2f}, gentle {abs(gentle):.2f}")

# %% [markdown]
# The steep weight has arrived, and the gentle one has hardly set out. *Adam*
# ([Kingma and Ba, 2015](https://arxiv.org/abs/1412.6980)) mends this with two *running
# averages* for each weight. A running average keeps most of its old value, a share
# called $\beta$ (beta), and takes the rest from the newest number. With $\beta = 0.9$,
# the new average is 0.9 times the old one plus 0.1 times the newest number, and it is
# roughly the mean of the last ten. With $\beta = 0.999$, it is roughly the mean of the
# last thousand.
#
# - The first average is of the weight's slope. It smooths out the luck of single
#   batches, and is called *momentum*.
# - The second is of the slope's square. Its root is the usual *size* of this weight's
#   slope.
#
# Adam divides the first by the root of the second, and uses the ratio in place of the
# slope. If a slope is steadily 200, that is $200 / \sqrt{40000} = 1$. If it is steadily
# 0.02, that is $0.02 / \sqrt{0.0004} = 1$ again. Either way the weight moves by one
# learning rate. But if the slope keeps changing its sign, the first average is near
# zero, and the weight hardly moves.
#
# Both averages start at zero, so at first they are too small. If the slope is always 1,
# the first average goes 0.1, 0.19, 0.271, and so on. The part that is missing goes 0.9,
# 0.81, 0.729, so after $t$ steps the average is $1 - \beta^t$. Adam divides by that,
# which brings it back to 1.


# %%
class PlainAdam:
    def __init__(self, parameters: list[Tensor], learning_rate: float) -> None:
        self.parameters = parameters
        self.learning_rate = learning_rate
        self.means = [torch.zeros_like(weights) for weights in parameters]
        self.squares = [torch.zeros_like(weights) for weights in parameters]
        self.steps = 0

    @torch.no_grad()
    def step(self, beta_1: float = 0.9, beta_2: float = 0.999) -> None:
        self.steps += 1
        for i, weights in enumerate(self.parameters):
            grad = weights.grad
            self.means[i] = beta_1 * self.means[i] + (1 - beta_1) * grad
            self.squares[i] = beta_2 * self.squares[i] + (1 - beta_2) * grad**2

            mean = self.means[i] / (1 - beta_1**self.steps)
            square = self.squares[i] / (1 - beta_2**self.steps)
            size = square.sqrt() + 1e-8  # a tiny "eps", so that it is never zero
            weights -= self.learning_rate * mean / size


ours = descend(PlainAdam, learning_rate=0.03)
print(f"steep {abs(ours[0]):.2f}, gentle {abs(ours[1]):.2f}")
theirs = descend(torch.optim.Adam, learning_rate=0.03)
require(within("same as PyTorch's", gap(ours, theirs), 1e-5, "this is not Adam"))

# %% [markdown]
# Both weights arrive together, and just where PyTorch's Adam puts them.
#
# ## AdamW: Adam with weight decay
#
# The paper uses Adam. Your GPT, like most models since, used *AdamW*
# ([Loshchilov and Hutter, 2019](https://arxiv.org/abs/1711.05101)), which adds *weight
# decay*. Before each step of Adam, it multiplies every weight by a number just below 1:
#
# $$
# 1 - \text{learning rate} \times \text{weight decay}
# $$
#
# With a learning rate of 0.005, say, and your GPT's weight decay of 0.2, that is 0.999,
# which halves a weight in about 700 steps. A weight that the text keeps calling for is
# pushed back up by its gradient. One that grew by chance fades away.


# %%
class PlainAdamW(PlainAdam):
    def __init__(
        self, parameters: list[Tensor], learning_rate: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, learning_rate)
        self.weight_decay = weight_decay

    @torch.no_grad()
    def step(self) -> None:
        for weights in self.parameters:
            weights *= 1 - self.learning_rate * self.weight_decay  # new
        super().step()


ours = descend(PlainAdamW, learning_rate=0.005, weight_decay=0.2)
theirs = descend(torch.optim.AdamW, learning_rate=0.005, weight_decay=0.2)
require(within("same as PyTorch's", gap(ours, theirs), 1e-5, "this is not AdamW"))

# %% [markdown]
# That is all of the optimiser that trained your GPT. From here on we use PyTorch's.
#
# ## Gradient clipping
#
# Adam does not mind slopes that are always large, but a sudden one upsets it. Now and
# then an odd batch gives a huge gradient. That swamps both running averages, and so it
# steers the next many steps.
#
# The usual precaution is *gradient clipping*. We take all the slopes as one long
# vector, and measure its length, which is also called its *norm* (this has nothing to
# do with layer norm). If the length is above 1, we divide the vector by it. So the
# gradient (3, 4), whose length is 5, becomes (0.6, 0.8), and still points the same way.
# PyTorch's `clip_grad_norm_` does this, between `backward` and the optimiser's step.
#
# To see it work, we feed Adam slopes by hand. A slope of −1 at each of 100 steps, with
# a learning rate of 0.01, should move a weight from 0 to 1. We make just the tenth
# slope an odd one, +1,000.


# %%
def after_an_odd_batch(clipping: bool) -> float:
    weight = torch.zeros(1, requires_grad=True)
    optimiser = torch.optim.Adam([weight], lr=0.01)
    for step in range(1, 101):
        slope = 1000.0 if step == 10 else -1.0
        weight.grad = torch.tensor([slope])
        if clipping:
            nn.utils.clip_grad_norm_([weight], max_norm=1.0)
        optimiser.step()
    return weight.item()


print(f"without clipping: {after_an_odd_batch(False):.2f}")
print(f"with clipping:    {after_an_odd_batch(True):.2f}")

# %% [markdown]
# Without clipping, one batch has spoiled the ninety steps after it. With clipping, it
# has done little harm. The paper does not mention clipping, but it costs one line, and
# most training loops have it.
#
# ## Warmup and the learning-rate schedule
#
# We can now see why your GPT's learning rate began near zero. At the first step, Adam's
# averages rest on one batch, so the ratio is exactly 1 or −1. *Every* weight then moves
# by the full learning rate, even if its slope was mere noise, and a few such steps can
# wreck a deep model. The *warmup*, also written warm-up, keeps the steps small until
# the averages can be trusted. Afterwards the rate falls, because each batch pulls the
# weights a slightly different way, and they can settle only if the steps get smaller.
#
# The paper's schedule goes up and comes down too. It climbs in a straight line, as
# yours did, for a warmup of 4,000 steps. But then it sinks along a curve. Its equation
# 3 takes whichever of the two is smaller:
#
# $$
# \begin{aligned}
# \text{climbing} &= \text{step} \times \text{warmup}^{-1.5} \\
# \text{sinking} &= \text{step}^{-0.5} \\
# \text{rate} &= d_\text{model}^{-0.5} \times \min(\text{climbing}, \text{sinking})
# \end{aligned}
# $$
#
# A power of −0.5 means one over the square root, so $100^{-0.5} = 1/10$. A power of
# −1.5 divides by the number once more, so $100^{-1.5} = 1/1000$. With a warmup of 100,
# "climbing" and "sinking" are therefore both 1/10 at step 100, and that is the peak.
# The factor $d_\text{model}^{-0.5}$ gives wider models a lower rate. For a width of 64
# it is 1/8, so the peak rate is $1/8 \times 1/10 = 1/80$, or 0.0125.
#
# The reference multiplies all this by a `factor` of our choice, and names the schedule
# after Noam Shazeer, one of the paper's authors.

# %% tags=["remove-input"]
mark("noam")


# %%
# export: train.schedule
def noam_rate(step: int, d_model: int, warmup: int, factor: float = 1.0) -> float:
    """Equation 3: the learning rate at `step`, which is counted from 1."""
    climbing = step * warmup**-1.5
    sinking = step**-0.5
    return factor * d_model**-0.5 * min(climbing, sinking)


# %%
for step in (25, 50, 100, 400, 1600):
    print(f"step {step:4}: {noam_rate(step, d_model=64, warmup=100):.6f}")

# %% [markdown]
# The rate doubles as the step doubles, up to the peak. After that, it takes four times
# as many steps to halve it. The figure shows this schedule, and the same with a longer
# warmup, beside your GPT's.

# %% tags=["hide-input"]
from book.gpt import Config, learning_rate_at

steps = range(1, Config().steps + 1)
axes = figure(height=2.8)
for warmup in (100, 400):
    rates = [noam_rate(step, 64, warmup) for step in steps]
    axes.plot(steps, rates, label=f"the paper's, warmup {warmup}")
rates = [learning_rate_at(step, Config()) for step in steps]
axes.plot(steps, rates, label="your GPT's")
axes.set(xlabel="step", ylabel="learning rate")
axes.legend()
show(
    axes,
    "The paper's learning rate climbs in a straight line, peaks, and falls along a curve that never reaches zero. With a warmup of 100 it peaks twice as high as with one of 400. The GPT's schedule climbs, and then falls in a straight line to zero at the last step.",
)

# %% [markdown]
# Your schedule reaches zero at the last step, so it has to know how many steps there
# will be. The paper's never reaches zero, so a run can go on for as long as we like.
# Notice too that a shorter warmup gives it a higher peak, which is easy to overlook
# when one shortens the warmup for a small run.
#
# The reference wraps the optimiser in a small class, `NoamOpt`, which is in the folded
# cell. Its `step()` counts one more step, sets the learning rate by equation 3, and
# lets the optimiser take its step. The rest of the cell is bookkeeping.


# %% tags=["hide-input"]
# export: train.schedule
class NoamOpt:
    """Equation 3: a learning rate that climbs for `warmup` steps, then sinks."""

    def __init__(
        self,
        model_size: int,
        factor: float,
        warmup: int,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self.model_size = model_size
        self.factor = factor
        self.warmup = warmup
        self.optimizer = optimizer
        self._step = 0

    def rate(self, step: int | None = None) -> float:
        """The learning rate at `step`, or at the latest step."""
        step = self._step if step is None else step
        if step == 0:
            return 0.0
        return noam_rate(step, self.model_size, self.warmup, self.factor)

    def step(self, *, progress: float = 0.0) -> None:
        """Update the weights. This schedule has no use for the run's `progress`."""
        self._step += 1
        for group in self.optimizer.param_groups:  # where PyTorch keeps the rate
            group["lr"] = self.rate()
        self.optimizer.step()

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold: the step's number, and Adam's averages."""
        return {"step": self._step, "adam": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step = state["step"]
        self.optimizer.load_state_dict(state["adam"])


# %% [markdown]
# Here is the paper's optimiser, ready for use. Each of Adam's two averages has a beta
# of its own, usually 0.9 and 0.999. The paper lowers the second to 0.98, so that this
# average looks back over about fifty steps instead of a thousand.


# %%
# export: train.schedule
def noam_adam(model: nn.Module, d_model: int, factor: float, warmup: int) -> NoamOpt:
    """Adam with the paper's settings, under the paper's schedule."""
    # `fused` asks for a faster way to the same result.
    adam = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), eps=1e-9, fused=True)
    return NoamOpt(d_model, factor, warmup, adam)


# %% [markdown]
# ## Documents and padding
#
# Your GPT read one long string, which we call *running text*, and any stretch of it
# would do as a sequence. But the paper trains on separate sentences, and you may want
# to train on a list of names or of chat messages. Separate texts are called
# *documents*, and each gets a sequence of its own.
#
# That takes the two ids which [chapter 3](03_tokenizer.ipynb) set aside. `END`, which
# is 1, stands before a document, so that the model learns how documents begin. It also
# stands after it, so that the model learns when to stop: this is the `eos` of
# [chapter 9](09_decoding.ipynb). And since a batch must be a rectangle, the short
# sequences are filled out with `PAD`, which is 0. Here are three names, with a token
# for each byte.

# %%
from solomon.text.tokenizer import END, PAD, byte_ids


def padded(documents: list[str]) -> Tensor:
    sequences = [[END, *byte_ids(document), END] for document in documents]
    longest = max(len(sequence) for sequence in sequences)
    for sequence in sequences:
        sequence += [PAD] * (longest - len(sequence))
    return torch.tensor(sequences)


print(padded(["Eve", "Sarah", "Ur"]))

# %% [markdown]
# The model works as hard on padding as on text, and all that work is wasted. So the
# paper, in its section 5.1, puts documents of about the same length into a batch.
#
# ## Inputs, targets and padding
#
# As ever since [chapter 2](02_bigram.ipynb), the targets are the inputs moved on by one
# token. A sequence of five tokens makes four predictions, and the causal mask lets the
# model make them all in one pass. Each is made from the *true* text before it, whatever
# the model would have guessed there. This is known as *teacher forcing*.

# %% tags=["remove-input"]
diagram("shift")

# %% [markdown]
# The reference keeps inputs and targets together in a class, `Batch`. Padding is not
# text, and we do not want the model to learn to predict it. So the class also counts
# the real targets, as `ntokens`. (In a sum, each `True` counts as 1.)

# %% tags=["remove-input"]
mark("batch")


# %%
# export: text.targets
class Batch:
    """Sequences (B, T + 1), as what is read and what should be predicted."""

    def __init__(self, tokens: Tensor, pad: int = PAD) -> None:
        self.inputs = tokens[:, :-1]
        self.targets = tokens[:, 1:]
        self.ntokens = int((self.targets != pad).sum())


# %%
example = Batch(padded(["Eve", "Ur"]))
print("inputs ", example.inputs.tolist())
print("targets", example.targets.tolist())
print(example.ntokens, "tokens to predict")

# %% [markdown]
# That is three letters and an `END` for "Eve", and two letters and an `END` for "Ur".
#
# The reference's batch also holds a mask that hides padding from attention. Ours needs
# none. Padding comes only at the end of a sequence, where the causal mask already hides
# it from every real token. It just has to be left out of the loss, which we do next.
#
# ## Label smoothing
#
# Where the training text shows only one answer after some context, as it does after
# most long ones, the cross-entropy is never satisfied. When the model gives the right
# token 99%, it still pushes towards 99.9%, and so it teaches the model to be very sure
# of itself. *Label smoothing* asks for less. We want the right token, the *label*, to
# get 90%, say, and the other tokens to share the rest evenly.
#
# So we now have a wanted distribution $q$, and need a loss that says how far the
# model's distribution $p$ is from it. Imagine that tokens really came with the
# probabilities $q$. At a token $v$, the model's surprise would be $-\log p_v$, and that
# of a perfect model $-\log q_v$. The difference, $\log q_v - \log p_v$, is the model's
# needless surprise. We average it over the tokens, each counting as often as it would
# come. This is the *KL divergence*, named after Kullback and Leibler. The sign $\sum_v$
# means "add up over all the tokens of the vocabulary".
#
# $$
# \mathrm{KL} = \sum_v q_v\,(\log q_v - \log p_v)
# $$
#
# Single terms can be negative, but the sum never is, and it is zero only when $p = q$.
# We saw this with the coin of [chapter 2](02_bigram.ipynb): the true probabilities cost
# least. If $q$ gives everything to the right token, only that token's term is left.
# Since $\log 1 = 0$, it is $-\log p$, our old cross-entropy.
#
# Here is an example with a vocabulary of five tokens. Id 0 is padding, and is never
# wanted, so it has no term. The right token has id 2, and we hold back 0.3 for the
# other three, which is 0.1 each. The model gives 0.2 to all five. Then the right
# token's term, in nats, is $0.7 \times (\log 0.7 - \log 0.2) = 0.877$, and each of the
# other three is $0.1 \times (\log 0.1 - \log 0.2) = -0.069$.

# %%
wanted = [0.0, 0.1, 0.7, 0.1, 0.1]
guess = [0.2, 0.2, 0.2, 0.2, 0.2]
terms = [q * (math.log(q) - math.log(p)) for q, p in zip(wanted, guess) if q > 0]
print(f"{sum(terms):.4f}")

# %% [markdown]
# The reference's class does that for all the positions of a batch at once, and adds up
# their losses. It builds `wanted` as a table with a row for each position, by two kinds
# of indexing. Two lists of indices are taken in pairs, which picks one entry from each
# row. And a list of trues and falses picks whole rows.

# %%
table = torch.tensor([[10, 11, 12], [20, 21, 22]])
print(table[[0, 1], [2, 0]])  # row 0's entry 2, and row 1's entry 0
print(table[torch.tensor([False, True])])

# %% [markdown]
# Once `wanted` is filled in, PyTorch's `kl_div` works out the formula, and
# `reduction="sum"` adds up the positions. `size` is the size of the vocabulary. The two
# `check_` functions only turn a mistake into a clear message. One is in the folded
# cell, and the other comes from [chapter 11](11_model.ipynb).


# %% tags=["hide-input"]
# export: train.loss
def check_columns(x: Tensor, size: int) -> None:
    """Refuse log-probabilities over a vocabulary of another size."""
    if x.size(1) != size:
        raise ValueError(f"x has {x.size(1)} columns, but size is {size}")


# %% tags=["remove-input"]
mark("smoothing")


# %%
# export: train.loss
class LabelSmoothing(nn.Module):
    """The summed KL divergence from a target that keeps `smoothing` in reserve."""

    def __init__(self, size: int, padding_idx: int, smoothing: float = 0.0) -> None:
        super().__init__()
        check_share("smoothing", smoothing)
        self.size = size
        self.padding_idx = padding_idx
        self.smoothing = smoothing
        self.true_dist: Tensor | None = None

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        """Log-probabilities (positions, size), and the right ids (positions,)."""
        check_columns(x, self.size)
        others = max(self.size - 2, 1)  # all but the right token and padding
        wanted = torch.full_like(x, self.smoothing / others)  # everywhere, at first
        wanted[torch.arange(len(x)), target] = 1 - self.smoothing
        wanted[:, self.padding_idx] = 0  # padding gets no probability
        wanted[target == self.padding_idx] = 0  # a padded target adds no loss
        self.true_dist = wanted  # to look at later

        # An unwanted token has no term, even if its log-probability is -inf.
        x = torch.where(wanted > 0, x, 0)
        return nn.functional.kl_div(x, wanted, reduction="sum")


# %% [markdown]
# We try it on two positions. The first is our example, and the second has padding as
# its target. ("Criterion" is another word for a loss function.)

# %%
criterion = LabelSmoothing(size=5, padding_idx=PAD, smoothing=0.3)
log_probs = torch.tensor([guess, guess]).log()
print(criterion(log_probs, target=torch.tensor([2, PAD])))
print(criterion.true_dist)

# %% [markdown]
# It is the loss that we got by hand. The second row of `wanted` is all zeros, so that
# position adds nothing. The figure shows the loss at one position, as the model grows
# surer of the right token.

# %% tags=["hide-input"]
sure = torch.linspace(0.3, 0.9995, 200)
guesses = torch.column_stack([sure * 0 + 1e-9, sure, *[(1 - sure) / 3] * 3]).log()
axes = figure()
for share in (0.0, 0.1, 0.3):
    loss = LabelSmoothing(5, PAD, share)
    losses = [loss(row[None], torch.tensor([1])) for row in guesses]
    axes.plot(sure, losses, label=f"smoothing {share}")
axes.set(xlabel="probability given to the right token", ylabel="loss", ylim=(0, 1.3))
axes.legend(loc="upper center")
show(
    axes,
    "Without smoothing the loss falls all the way to a probability of 1. With it, the loss is lowest at 0.9 or 0.7, and rises again beyond.",
)

# %% [markdown]
# With smoothing, too much confidence is punished. The paper holds back 0.1, and reports
# that this makes the model's probabilities worse, and its translations better. We judge
# a language model by its probabilities, so it does well without smoothing, as your GPT
# did.
#
# ## Epochs: every document once
#
# So far we have drawn every batch at random from the whole text. That reads some of the
# text twice before it has read the rest once. Draw a thousand times from a thousand
# documents, and over a third of them never come up.

# %%
drawn = random.Random(0).choices(range(1000), k=1000)
print(f"{len(set(drawn))} different documents in 1,000 draws")

# %% [markdown]
# It is better to shuffle the documents like a pack of cards, and deal them out. One
# pass through the pack is an *epoch*, and each epoch has a new shuffle. Running text
# can be dealt in the same way, once it has been cut into sequences.
#
# If we seed each shuffle with the epoch's number, we gain something more. A batch then
# depends on nothing but the number of its step. So a run that was stopped after step
# 5,000 can be *resumed* from a checkpoint, and will get the very batches that it would
# have had. With six names and a batch size of 2, an epoch is three steps.

# %%
NAMES = ["Adam", "Eve", "Cain", "Abel", "Seth", "Noah"]


def batch_at(step: int, batch_size: int = 2) -> list[str]:
    batches_per_epoch = len(NAMES) // batch_size
    epoch, index = divmod(step, batches_per_epoch)  # step 4 is epoch 1, batch 1
    pack = list(NAMES)
    random.Random(epoch).shuffle(pack)
    start = index * batch_size
    return pack[start : start + batch_size]


print("epoch 0:", [batch_at(step) for step in (0, 1, 2)])
print("epoch 1:", [batch_at(step) for step in (3, 4, 5)])

# %% [markdown]
# ## The loop, under the reference's names
#
# The reference has the five lines of [chapter 1](01_gradients.ipynb)'s training loop,
# shared between two helpers. `run_epoch` goes through some batches, and does the
# forward pass. `SimpleLossCompute` does the other four lines, or just works out the
# loss if it has been given no optimiser.
#
# `LabelSmoothing` gives a sum, so we divide it by the number of real targets before the
# backward pass. Otherwise a batch with twice the tokens would have twice the gradient.
# The loss also needs log-probabilities, and the `as_language_model` of
# [chapter 10](10_cache.ipynb) gets those from any model, even one that returns logits,
# as your GPT does.

# %%
from solomon.generation.wrapper import as_language_model


# %%
# export: train.epoch
class SimpleLossCompute:
    """Work out a batch's summed loss and, given an optimiser, learn from it."""

    def __init__(self, criterion: LabelSmoothing, opt: NoamOpt | None = None) -> None:
        self.criterion = criterion
        self.opt = opt

    def __call__(self, log_probs: Tensor, targets: Tensor, ntokens: int) -> float:
        total = self.criterion(log_probs.flatten(0, 1), targets.flatten())
        if self.opt is not None:
            self.opt.optimizer.zero_grad()
            per_token = total / max(ntokens, 1)
            per_token.backward()
            self.opt.step()
        return total.item()


def run_epoch(
    batches: Iterable[Batch], model: nn.Module, loss_compute: SimpleLossCompute
) -> float:
    """Go through the batches once, and return the loss per token."""
    total = 0.0
    ntokens = 0
    for batch in batches:
        log_probs = as_language_model(model).log_probs(batch.inputs)
        total += loss_compute(log_probs, batch.targets, batch.ntokens)
        ntokens += batch.ntokens
    if not ntokens:
        raise ValueError("batches hold no token to predict")
    return total / ntokens


# %% [markdown]
# ## Proof: overfit one batch
#
# A model with thousands of weights should be able to memorise a few dozen random
# tokens. That is *overfitting*, and here for once we want it. If the model cannot do
# even this, something is broken. We give a tiny `SolomonLM` four sequences. They begin
# with different tokens, so that the same input never has two different targets.

# %%
from solomon.transformer.model import SolomonConfig, SolomonLM


def tiny_model() -> SolomonLM:
    torch.manual_seed(0)
    config = SolomonConfig(vocab=20, d_model=32, N=2, h=2, d_ff=64, dropout=0.0)
    return SolomonLM(config)


torch.manual_seed(0)
first_tokens = torch.tensor([[1], [2], [3], [4]])
one_batch = torch.cat([first_tokens, torch.randint(1, 20, (4, 8))], dim=1)
print(one_batch)

model = tiny_model()
opt = noam_adam(model, d_model=32, factor=0.2, warmup=10)
learn = SimpleLossCompute(LabelSmoothing(20, PAD, smoothing=0.1), opt)
losses = [run_epoch([Batch(one_batch)], model, learn) for _ in range(120)]

# %% tags=["hide-input"]
axes = figure()
axes.plot(losses)
log_scale(axes)
axes.set(xlabel="step", ylabel="loss")
show(axes, "The loss falls from about 3 to about a hundredth within 120 steps.")

# %% [markdown]
# The loss falls steadily: each long mark on the upright axis is a tenth of the one
# above. With label smoothing the lowest possible loss is still zero, since it is a KL
# divergence, so the proof asks for less than 0.05.
#
# A low loss is not enough, though, as we are about to see. So the proof also gives the
# model just the first token of each sequence, and has it recite the rest, by the
# `greedy_decode` of [chapter 10](10_cache.ipynb). Not one token may be wrong.

# %%
from solomon.generation.decoding import greedy_decode


# %%
# export: proofs.training
def overfit(model: SolomonLM, tokens: Tensor, steps: int = 120) -> list[Proof]:
    """Train a small `model` by heart on sequences that begin differently."""
    batch = Batch(tokens)
    opt = noam_adam(model, model.config.d_model, factor=0.2, warmup=10)
    learn = SimpleLossCompute(LabelSmoothing(model.vocab, PAD, smoothing=0.1), opt)
    losses = [run_epoch([batch], model, learn) for _ in range(steps)]

    written = greedy_decode(model, tokens[:, :1], tokens.size(1) - 1)
    mistakes = (written != tokens) & (tokens != PAD)
    hint = "the batch does not come back: are targets shifted, and the future hidden?"
    return [
        within("overfit one batch", losses[-1], 0.05, "the loss stays above its floor"),
        within("recite the batch", int(mistakes.sum()), 0, hint),
    ]


# %%
require(*overfit(tiny_model(), one_batch))

# %% [markdown]
# Now forget to shift the targets. The model is asked to predict the token that it has
# just been given, which is easy, and the loss falls as before. Only when the model has
# to write does it show that anything is wrong. (`mock.patch.object` swaps in the faulty
# method for the length of the `with` block.)

# %%
from unittest import mock


def unshifted(batch: Batch, tokens: Tensor) -> None:
    batch.inputs = tokens[:, :-1]
    batch.targets = tokens[:, :-1]
    batch.ntokens = batch.targets.numel()  # its number of elements


with mock.patch.object(Batch, "__init__", unshifted):
    low_loss, right_tokens = overfit(tiny_model(), one_batch)
require(low_loss)
must_fail(right_tokens)

# %% [markdown]
# Two smaller proofs, in the folded cell, check the rest. More padding must leave the
# loss as it was. And the schedule must give the rates that we worked out above, with
# their peak of 1/80.


# %% tags=["hide-input"]
# export: proofs.training
def padding_ignored(model: SolomonLM, tokens: Tensor) -> Proof:
    """More padding leaves the loss per token of a model without dropout as it was."""
    measure = SimpleLossCompute(LabelSmoothing(model.vocab, PAD, smoothing=0.1))
    longer = nn.functional.pad(tokens, (0, 4), value=PAD)  # four more at the right
    before = run_epoch([Batch(tokens)], model, measure)
    after = run_epoch([Batch(longer)], model, measure)
    hint = "padding is counted in the loss"
    return within("padding ignored", abs(before - after), 1e-5, hint)


def noam_schedule() -> Proof:
    """The rate is linear up to its peak, and halves with each fourfold step after."""
    opt = noam_adam(nn.Linear(1, 1), d_model=64, factor=1, warmup=100)
    rates = torch.tensor([opt.rate(step) for step in (25, 50, 100, 400, 1600)])
    shares_of_peak = torch.tensor([0.25, 0.5, 1, 0.5, 0.25])
    error = gap(rates * 80, shares_of_peak)
    return within("schedule", error, 1e-6, "the rate does not follow equation 3")


# %%
require(padding_ignored(tiny_model(), one_batch), noam_schedule())

# %% [markdown]
# These proofs show that gradients reach the weights, and that training and writing
# agree about what is being predicted. They say nothing about text that the model has
# not seen, which is the subject of the [next chapter](13_training.ipynb).
#
# ## Recap
#
# - Adam divides each weight's mean slope by its usual size, so all weights move at
#   about one pace. AdamW also shrinks them a little at each step, and clipping keeps
#   one odd batch from upsetting either.
# - The paper's learning rate climbs during a warmup, as yours did, and then sinks with
#   the square root of the step.
# - A document is a sequence from `END` to `END`, filled out with padding. The loss
#   leaves the padding out, and can smooth its labels.
# - Before a long training, make sure that the model can overfit one batch and recite it.
#
# [Chapter 16](16_experiments.ipynb#The-full-size-model) shows a recorded run of
# `SolomonLM` at full size, trained in this way on the whole Bible.
#
# New terms: [Adam](../book/manual/glossary.md#Adam),
# [momentum](../book/manual/glossary.md#momentum),
# [gradient clipping](../book/manual/glossary.md#gradient-clipping),
# [document](../book/manual/glossary.md#document),
# [padding](../book/manual/glossary.md#padding),
# [teacher forcing](../book/manual/glossary.md#teacher-forcing),
# [label smoothing](../book/manual/glossary.md#label-smoothing),
# [KL divergence](../book/manual/glossary.md#KL-divergence).
#
# ## Exercises
#
# **1.** Write `smoothed_loss(log_probs, targets, smoothing)`, which gives what
# `LabelSmoothing` gives, from the formula and with Python's loops. `log_probs` is a
# tensor with a row for each position, and `targets` holds each position's right id.
# Remember that `PAD` gets no share of the smoothing, that a position whose target is
# `PAD` has no loss, and that a token which is not wanted has no term. Call
# `check_smoothed_loss(smoothed_loss)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_smoothed_loss(smoothed_loss: Callable) -> None:
    torch.manual_seed(0)
    for size, targets, smoothing in [
        (5, [2], 0.3),
        (7, [6, 1, 3], 0.1),
        (7, [4, PAD, 2], 0.1),
        (4, [3, 1], 0.0),
    ]:
        log_probs = torch.randn(len(targets), size).log_softmax(dim=-1)
        wanted = LabelSmoothing(size, PAD, smoothing)(log_probs, torch.tensor(targets))
        got = smoothed_loss(log_probs, torch.tensor(targets), smoothing)
        what = f"{size} tokens, the targets {targets}, a smoothing of {smoothing}"
        expect(what, got, wanted.item(), tolerance=1e-4)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_smoothed_loss(log_probs: Tensor, targets: Tensor, smoothing: float) -> float:
    total = 0.0
    for row, target in zip(log_probs.tolist(), targets.tolist()):
        if target == PAD:
            continue
        for token, log_p in enumerate(row):
            q = 1 - smoothing if token == target else smoothing / (len(row) - 2)
            if token != PAD and q > 0:
                total += q * (math.log(q) - log_p)
    return total


check_smoothed_loss(our_smoothed_loss)

# %% [markdown]
# **2.** Does smoothing really make a model less sure? Write
# `sureness(model, smoothing)`. It is given a new `tiny_model()`, and trains it on
# `one_batch` as we did above, for 120 steps with this smoothing. It returns the mean
# probability that the model then gives to the right tokens. Guess the answers for a
# smoothing of 0 and of 0.3, and then call `check_sureness(sureness)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_sureness(sureness: Callable) -> None:
    for smoothing in (0.0, 0.3):
        model = tiny_model()
        got = sureness(model, smoothing)
        batch = Batch(one_batch)
        p = model(batch.inputs).exp().flatten(0, 1)  # a row for each position
        measured = p[torch.arange(len(p)), batch.targets.flatten()].mean().item()
        what = f"the model's sureness after training with a smoothing of {smoothing}"
        expect(what, measured, 1 - smoothing, tolerance=0.1)
        expect("what sureness returns", got, measured, tolerance=1e-4)
        print(f"smoothing {smoothing}: ≈{measured:.2f}")


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_sureness(model: SolomonLM, smoothing: float) -> float:
    batch = Batch(one_batch)
    opt = noam_adam(model, d_model=32, factor=0.2, warmup=10)
    learn = SimpleLossCompute(LabelSmoothing(20, PAD, smoothing), opt)
    for _ in range(120):
        run_epoch([batch], model, learn)

    p = model(batch.inputs).exp().flatten(0, 1)
    of_targets = p[torch.arange(len(p)), batch.targets.flatten()]
    return of_targets.mean().item()


check_sureness(our_sureness)
