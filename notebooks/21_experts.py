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
# # 21. Mixture of experts: more parameters for the same work
# A model keeps what it knows in its parameters, and a small one runs out of room. How
# much it has room to learn is called its *capacity*. The plain way to get more is to
# widen the feed-forward networks of [chapter 7](07_layers.ipynb), which already hold
# more than half of a Transformer block's parameters. But every token goes through every
# one of those parameters. Make the network eight times as wide, and it does eight times
# the work for each token.
#
# That seems wasteful. What the model knows about kings is of little use while it reads
# a list of numbers. So let us keep eight networks in place of one, and send each token
# to only one or two of them. This is a *mixture of experts*, or MoE, and it is how many
# of the largest LLMs are built.

# %% mystnb={"code_prompt_hide": "Hide the book's helpers", "code_prompt_show": "Show the book's helpers"} tags=["hide-input"]
# The book's helpers. The first keeps PyTorch's pace while another program is busy.
import book.helpers.threads  # noqa: F401

import statistics

from book.helpers.exercises import exercise, expect, expect_a, expect_that
from book.helpers.figures import BLUE, GREY, diagram, figure, show
from book.helpers.page import mark, must_fail, say, table
from book.helpers.records import read_runs, summary

# %% [markdown]
# From earlier chapters we take the feed-forward network and `SolomonLM`, and from
# [chapter 19](19_llama.ipynb) the two functions that build a small model and swap its
# parts.

# %%
import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from book.workshop.llama import ordinary, swapped
from solomon.proofs.attention import random_input
from solomon.proofs.cache import cache_equivalence, stepper
from solomon.proofs.verdict import Proof, gap, require, within
from solomon.text.corpus import default_corpus
from solomon.transformer.cache import KVCache
from solomon.transformer.layers import PositionwiseFeedForward
from solomon.transformer.model import SolomonLM, count_params

# %% [markdown]
# ## Routing: which experts get a token?
#
# An *expert* is an ordinary feed-forward network. Despite the name, nobody gives it a
# subject. All the experts start from random weights, and each learns from whatever
# tokens it is sent.
#
# The sending is done by the *router*, a linear layer with one output for each expert.
# A token's vector goes through four steps.
#
# 1. The router computes a logit for each expert, and the softmax turns the logits into
#    probabilities.
# 2. Choose the $k$ experts with the highest probabilities. This is *top-k routing*.
#    Unlike top-k sampling ([chapter 9](09_decoding.ipynb)), it draws nothing at random.
# 3. Run those experts on the vector. The others do no work at all.
# 4. Multiply each result by its expert's probability, and add the results up.

# %% tags=["remove-input"]
diagram("routing")

# %% [markdown]
# The diagram has four experts, and $k = 2$. The token's vector is (2, 1), and the row
# of the router's matrix for expert 1 is (1, 0). So that expert's logit is
# $2 \times 1 + 1 \times 0 = 2$, the highest of the four. The softmax gives it 0.64, and
# gives expert 3 the next most, 0.24. Suppose that those two experts return (10, 0) and
# (0, 10). Then the output is (6.4, 2.4).
#
# The output is a weighted sum, so we call the chosen experts' probabilities their
# *weights*, as we did in attention. In code, `topk` returns both the largest entries
# and their places.

# %%
token = torch.tensor([2.0, 1.0])
router = torch.tensor([[-1.0, 2.0], [1.0, 0.0], [0.0, -1.0], [0.0, 1.0]])
logits = router @ token
probabilities = logits.softmax(dim=-1)
weights, chosen = probabilities.topk(2)
results = torch.tensor([[10.0, 0.0], [0.0, 10.0]])  # of the two chosen experts
print("logits       ", logits)
print("probabilities", probabilities)
print("chosen       ", chosen)
print("output       ", weights @ results)

# %% [markdown]
# This is much like attention ([chapter 4](04_attention.ipynb)). The token is the query,
# the router's rows are the keys, and the experts' results are the values. But here the
# small weights are dropped, so that their values need never be computed.
#
# With $p_i$ for the probability of expert $i$, and $\mathrm{FFN}_i$ for its network,
# the whole layer is:
#
# $$
# \mathrm{MoE}(x) = \sum_{\text{chosen } i} p_i \, \mathrm{FFN}_i(x)
# $$
#
# A layer that uses only some of its parameters for each token is called *sparse*, and
# an ordinary one, which uses them all, is *dense*.
# [Shazeer et al. (2017)](https://arxiv.org/abs/1701.06538) made sparse mixtures work at
# a large scale, between the layers of an LSTM. We follow the simpler form of
# [Fedus et al. (2021)](https://arxiv.org/abs/2101.03961), whose *Switch Transformer*
# showed that even $k = 1$ will do.
#
# ## The expert layer
#
# Each token of a batch makes its own choice. A loop over the tokens would be slow, so
# we loop over the experts. Each expert collects the tokens that chose it, and works on
# them all at once. Its results are then added to those tokens' outputs. This sorting of
# tokens among experts is called *dispatch*.

# %% tags=["remove-input"]
diagram("dispatch")

# %% [markdown]
# The choices are a table, with a row for each token and $k$ columns, which we call
# *slots*. To find an expert's tokens we use `torch.where` in a new way. Given only a
# condition, it returns the rows and the columns at which that is true. Here are the
# diagram's three tokens, and the places where expert 1 was chosen.

# %%
chosen = torch.tensor([[1, 3], [0, 3], [0, 1]])
rows, slots = torch.where(chosen == 1)
print("rows ", rows)
print("slots", slots)

# %% [markdown]
# So token 0 chose it in slot 0, and token 2 in slot 1. As an index, `tokens[rows]`
# picks those two tokens' vectors, and `weights[rows, slots]` picks the two weights that
# go with them, at (0, 0) and (2, 1). A `None` after those makes the weights a column,
# so that each multiplies a whole row of results.
#
# The layer does not care which sequence a token is in, or where it stands. So it first
# flattens the batch into one list of `B * T` tokens, and at the end `view_as(x)` gives
# the output the shape of `x` again. In the shapes, `E` is the number of experts, and
# `n` is the number of tokens that chose one of them. The layer also keeps its latest
# probabilities and choices, which we shall want to look at.

# %% tags=["remove-input"]
mark("experts")


# %%
# export: book.workshop.experts
class MixtureOfExperts(nn.Module):
    """Several feed-forward networks, of which each token uses `k`."""

    def __init__(self, d_model: int, d_ff: int, n_experts: int, k: int) -> None:
        super().__init__()
        if not 1 <= k <= n_experts:
            raise ValueError(f"k must be from 1 to n_experts={n_experts}, not {k}")
        self.k = k
        self.router = nn.Linear(d_model, n_experts, bias=False)
        self.experts = nn.ModuleList(
            PositionwiseFeedForward(d_model, d_ff, 0.0) for _ in range(n_experts)
        )

    def choose(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """(B * T, E) -> the weights and the numbers of the chosen, both (B * T, k)."""
        weights, chosen = probabilities.topk(self.k)
        return weights, chosen

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, d_model) -> (B, T, d_model), each position on its own."""
        tokens = x.flatten(0, -2)  # (B * T, d_model)
        probabilities = self.router(tokens).softmax(dim=-1)  # (B * T, E)
        weights, chosen = self.choose(probabilities)
        self.probabilities = probabilities
        self.chosen = chosen

        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)  # (n,) each
            results = expert(tokens[rows])  # (n, d_model)
            output[rows] += weights[rows, slots, None] * results
        return output.view_as(x)


# %% [markdown]
# Does it save work? As in [chapter 15](15_recurrence.ipynb), we let PyTorch count the
# FLOPs, which are the multiplications and additions in the matrix products. Each expert
# is 16 channels wide inside, and each token uses one.


# %%
def flops_per_token(layer: nn.Module, d_model: int = 32) -> int:
    with FlopCounterMode(display=False) as counter:
        layer(random_input(1, 100, d_model))
    return counter.get_total_flops() // 100


print("experts  parameters  FLOPs per token")
for n_experts in (1, 2, 4, 8):
    layer = MixtureOfExperts(d_model=32, d_ff=16, n_experts=n_experts, k=1)
    print(f"{n_experts:7} {count_params(layer):11,} {flops_per_token(layer):16,}")

# %% [markdown]
# An expert has two matrices of 32 × 16 weights, and each weight takes a multiplication
# and an addition, which makes 2,048 FLOPs. Only the router's work grows, by 64 FLOPs
# for each expert. So eight experts have eight times the parameters of one, for about a
# fifth more work.
#
# ## Proof: dispatch gives the weighted sum
#
# All that indexing is easy to get wrong, so we compare it with a slow way that needs
# none. Run *every* expert on *every* token. Give each expert its weight where it was
# chosen, and a weight of zero elsewhere, and add everything up. (`scatter`, from
# [chapter 9](09_decoding.ipynb), puts the weights into their places among the zeros.)


# %%
@torch.no_grad()
def dense_sum(layer: MixtureOfExperts) -> Proof:
    x = random_input(2, 5, layer.router.in_features)
    probabilities = layer.router(x).softmax(dim=-1)  # (B, T, E)
    weights, chosen = layer.choose(probabilities)
    all_weights = torch.zeros_like(probabilities).scatter(-1, chosen, weights)
    expected = torch.zeros_like(x)
    for number, expert in enumerate(layer.experts):
        expected += all_weights[:, :, number, None] * expert(x)
    hint = "a token gets the wrong results, or the wrong weights"
    return within("dense sum", gap(layer(x), expected), 1e-5, hint)


torch.manual_seed(0)
for n_experts, k in [(4, 1), (4, 2), (4, 4), (32, 2)]:
    require(dense_sum(MixtureOfExperts(8, 16, n_experts, k)))

# %% [markdown]
# In the last case, ten tokens make only 20 choices among 32 experts. So some experts
# get no token at all, and the layer must cope with that too.
#
# ## Proof: the router gets a gradient
#
# How does the router learn? Not through its choice. A small nudge to its matrix leaves
# the same experts on top, so the choice has no slope, just like the dictionary of
# [chapter 4](04_attention.ipynb). The only slope comes from step 4, where each result
# is multiplied by its probability. If more of an expert's result would lower the loss,
# gradient descent raises that expert's probability, and tokens like this one become
# likelier to choose it.
#
# So the second proof makes a backward pass, and requires that the router's gradient be
# more than a rounding error.


# %%
def router_learns(layer: MixtureOfExperts, tolerance: float = 1e-4) -> Proof:
    layer.zero_grad()
    x = random_input(2, 5, layer.router.in_features)
    layer(x).sum().backward()  # any loss will do
    gradient = layer.router.weight.grad
    largest = 0.0 if gradient is None else gradient.abs().max().item()
    passed = largest > tolerance
    diagnosis = "" if passed else "the router gets no gradient"
    return Proof("router learns", passed, largest, tolerance, diagnosis, "more than")


for k in (1, 2):
    require(router_learns(MixtureOfExperts(8, 16, n_experts=4, k=k)))

# %% [markdown]
# Now the bug. Our weights of 0.64 and 0.24 add up to only 0.88. It is natural to divide
# them by that sum, which gives 0.73 and 0.27, and many real models do so. With two
# experts for each token, that is a sound design.


# %%
class Renormalised(MixtureOfExperts):
    def choose(self, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        weights, chosen = probabilities.topk(self.k)
        return weights / weights.sum(dim=-1, keepdim=True), chosen


require(router_learns(Renormalised(8, 16, n_experts=4, k=2)))

# %% [markdown]
# But copy that code and set $k = 1$, and the only weight is $0.64 / 0.64 = 1$. It is 1
# whatever the router says, so the router's gradient is zero.

# %%
only_one = Renormalised(8, 16, n_experts=4, k=1)
require(dense_sum(only_one))
must_fail(router_learns(only_one))

# %% [markdown]
# The first proof still passes, and nothing raises an error. Even the training loss
# would fall, since the experts still learn. But the loss would have no say in which
# token goes where. Forgetting to multiply by the weights also leaves the router with no
# gradient, but the first proof would catch that.
#
# ## A task that needs capacity: random facts
#
# To see what experts are good for, we need a task in which room is all that matters. So
# we make up 2,048 facts. Each has a question, which is a vector of 32 random numbers,
# and an answer, which is one of 16, drawn at random too.
#
# No rule leads from a question to its answer, just as none leads from a person's name
# to their birthday. The only way to be right is to remember. So for once we want the
# model to learn by heart, and we hold nothing out. Its accuracy is the share of the
# facts that it recalls, and guessing gets one in 16, or about 6%. The model is just the
# layer that we are testing, and a linear layer that turns its output into 16 logits.
# `nn.Sequential` runs one after the other. Each question takes the place of a token's
# vector, and every step trains on all the facts. We shall use `extra_loss` later.


# %%
def random_facts() -> tuple[Tensor, Tensor]:
    """Questions (2048, 32), and their answers (2048,)."""
    return torch.randn(2048, 32), torch.randint(16, (2048,))


def memorise(
    layer: nn.Module,
    questions: Tensor,
    answers: Tensor,
    steps: int = 120,
    extra_loss: Callable[[nn.Module], Tensor] | None = None,
) -> float:
    """Train a layer on some facts. Returns the share of them that it then recalls."""
    model = nn.Sequential(layer, nn.Linear(32, 16))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(steps):
        loss = F.cross_entropy(model(questions), answers)
        if extra_loss is not None:
            loss = loss + extra_loss(layer)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    is_right = model(questions).argmax(dim=-1) == answers
    return is_right.float().mean().item()


# %% [markdown]
# A mixture needs two controls, since no dense network matches it in both work and
# parameters. One expert alone does about the *same work*. A dense network that is eight
# times as wide has about the *same parameters*. We train each with three seeds.

# %%
LAYERS = {
    "one expert": lambda: PositionwiseFeedForward(32, 16, dropout=0.0),
    "eight experts": lambda: MixtureOfExperts(32, 16, n_experts=8, k=1),
    "dense, 8x wide": lambda: PositionwiseFeedForward(32, 128, dropout=0.0),
}

recalled = {name: [] for name in LAYERS}
print("                parameters   FLOPs  facts recalled")
for name, new_layer in LAYERS.items():
    for seed in range(3):
        torch.manual_seed(seed)
        questions, answers = random_facts()
        layer = new_layer()
        recalled[name].append(memorise(layer, questions, answers))
    sizes = f"{count_params(layer):11,} {flops_per_token(layer):7,}"
    print(f"{name:<14} {sizes} ", *[f"≈{share:.0%}" for share in recalled[name]])

assert max(recalled["one expert"]) < 0.35
assert min(recalled["eight experts"] + recalled["dense, 8x wide"]) > 0.85

# %% [markdown]
# One expert recalls under a quarter of the facts. Eight recall them all, or very
# nearly, for little more work, because each expert has to remember only the facts that
# are routed to it. An even share is 256. The wide network recalls them too, but it does
# over six times the work of the mixture.
#
# Perhaps the single expert is only slow to learn? We give it five times as many steps.

# %%
torch.manual_seed(0)
questions, answers = random_facts()
with_longer = memorise(LAYERS["one expert"](), questions, answers, steps=600)
print(f"one expert, after 600 steps: ≈{with_longer:.0%}")
assert with_longer < 0.35

# %% [markdown]
# It has hardly gained. It is full.
#
# ## Routing collapse: when a few experts take everything
#
# The mixture worked because the facts were spread over all its experts, and nothing in
# the loss asked for that. An expert's *load* is its share of all the choices that the
# tokens made. `bincount` counts how often each number occurs in a tensor.


# %%
# export: book.workshop.experts
def loads(chosen: Tensor, n_experts: int) -> Tensor:
    """Each expert's share of the choices: (tokens, k) -> (E,)."""
    counts = chosen.flatten().bincount(minlength=n_experts)
    return counts / chosen.numel()


# %%
print(loads(torch.tensor([[1, 3], [0, 3], [0, 1]]), n_experts=4))

# %% [markdown]
# Those are the three tokens of the diagram, which left expert 2 idle. An idle expert
# gets no gradient, and learns nothing. Meanwhile a busy one improves, so the router
# favours it, so it gets still more tokens. This vicious circle can end with a few
# experts doing all the work, which is called *routing collapse*.
#
# Our questions were kind to the router. They point in all directions, so raising an
# expert's logit for some of them lowers it for others. The vectors inside a Transformer
# are not like that. As we saw in [chapter 7](07_layers.ipynb), part of what an
# untrained sublayer adds is the same for every token. A row of the router that lines up
# with that common part raises its expert's logit for *all* tokens at once.
#
# So let us give our questions a common part, by adding 1.5 to every channel. They are
# as different from one another as before, but they are slower to learn, so we allow 200
# steps. A hook ([chapter 17](17_inside.ipynb)) notes the loads after each forward pass.


# %%
def crowded_run(seed: int, extra_loss: Callable | None) -> tuple[float, Tensor]:
    """The share recalled, and the loads at each step: (steps + 1, E)."""
    torch.manual_seed(seed)
    questions, answers = random_facts()
    layer = MixtureOfExperts(32, 16, n_experts=8, k=1)
    history = []
    layer.register_forward_hook(lambda *_: history.append(loads(layer.chosen, 8)))
    share = memorise(layer, questions + 1.5, answers, steps=200, extra_loss=extra_loss)
    return share, torch.stack(history)


def three_runs(extra_loss: Callable | None = None) -> list[tuple[float, Tensor]]:
    runs = [crowded_run(seed, extra_loss) for seed in range(3)]
    print("  recalled  the eight loads at the end, in %")
    for share, history in runs:
        print(f"» {share:8.0%} ", *[f"{100 * load:3.0f}" for load in history[-1]])
    return runs


collapsed = three_runs()
for share, history in collapsed:
    assert share < 0.8
    assert history[-1].max() > 0.22 and history[-1].min() < 0.01

# %% [markdown]
# An even share would be 12.5%. With every seed, the busiest expert ends with about
# three times that, and two or three experts end with nothing. The busy experts have
# more facts than they can hold, while the parameters of the idle ones go to waste.
#
# ## The balancing loss
#
# The usual cure is to add a second loss, which pushes the loads towards even shares. A
# loss that is added to the main one like this is an *auxiliary loss*.
#
# We cannot make it from the loads alone. They come from counting choices, and choices
# have no gradient. The probabilities do have one. So the Switch Transformer's
# *balancing loss* uses both. For each of the $E$ experts, it multiplies the load $f_i$
# by $P_i$, that expert's mean probability over the batch's tokens.
#
# $$
# \text{balancing loss} = E \sum_i f_i \, P_i
# $$
#
# Take two experts and four tokens, with $k = 1$.
#
# | | Expert 0 | Expert 1 |
# |---|---|---|
# | token 0 | **0.9** | 0.1 |
# | token 1 | **0.8** | 0.2 |
# | token 2 | **0.7** | 0.3 |
# | token 3 | 0.4 | **0.6** |
# | mean probability, $P$ | 0.7 | 0.3 |
# | load, $f$ | 0.75 | 0.25 |
#
# Each token's row holds its two probabilities, and its choice is in bold. The sum is
# $0.75 \times 0.7 + 0.25 \times 0.3 = 0.6$, so the loss is $2 \times 0.6 = 1.2$.
#
# Think of each load as a price. Probability that is spent on expert 0 costs 0.75, and
# on expert 1 only 0.25. So gradient descent moves probability from the busy expert to
# the quiet one, until some tokens change their choice. Once the loads are even, every
# price is $1/E$, and there is nothing more to gain. The probabilities add up to 1, so
# the loss is then exactly 1, for any number of experts. If one expert gets every token
# and all the probability, the loss is $E$.

# %% tags=["remove-input"]
mark("balancing")


# %%
# export: book.workshop.experts
def balancing_loss(probabilities: Tensor, chosen: Tensor) -> Tensor:
    """From probabilities (tokens, E) and choices (tokens, k), one number."""
    n_experts = probabilities.size(-1)
    load = loads(chosen, n_experts)  # (E,), with no gradient
    mean_probability = probabilities.mean(dim=0)  # (E,), with one
    return n_experts * (load * mean_probability).sum()


# %%
for name, of_expert_0, by_hand in [
    ("the table", [0.9, 0.8, 0.7, 0.4], 1.2),
    ("even loads", [0.9, 0.8, 0.3, 0.4], 1.0),
    ("collapsed", [1.0, 1.0, 1.0, 1.0], 2.0),
]:
    first = torch.tensor(of_expert_0)
    probabilities = torch.stack([first, 1 - first], dim=1)  # (4, 2)
    loss = balancing_loss(probabilities, probabilities.topk(1).indices)
    print(f"{name:<10} {loss:.2f}")
    assert abs(loss - by_hand) < 1e-5

# %% [markdown]
# In the second case token 2 has changed its choice, and the loads are even. The router
# still has strong opinions about single tokens. The loss asks only that the choices
# even out over the batch.
#
# Before it is added to the main loss, the balancing loss is multiplied by a small
# number, $\alpha$ (alpha). If that is too small it prevents nothing, and if it is too
# large the router cares more for even loads than for right answers. Here are the same
# three runs, with $\alpha = 0.1$.


# %%
def balance(layer: MixtureOfExperts) -> Tensor:
    return 0.1 * balancing_loss(layer.probabilities, layer.chosen)


balanced = three_runs(extra_loss=balance)
for (share, history), (share_without, _) in zip(balanced, collapsed):
    assert share > share_without + 0.1
    assert history[-1].max() < 0.23 and (history[-1] > 0.05).sum() >= 6


# %% [markdown]
# The loads are now close to even, apart from one expert of the third seed, and the same
# layer recalls far more of the facts. (With the common part, even 200 steps are too few
# to learn them all.) The figure follows the first seed's eight experts through both
# runs.

# %% tags=["hide-input"]
upper, lower = figure(2, height=2.2, sharex=True, sharey=True)
for axes, runs, title in [
    (upper, collapsed, "Without the balancing loss"),
    (lower, balanced, "With the balancing loss"),
]:
    _, history = runs[0]
    axes.plot(100 * history, color=BLUE, linestyle="-", linewidth=1.2)
    axes.axhline(12.5, color=GREY, linestyle=":", label="an even share")
    axes.set(title=title, ylabel="load (%)")
lower.set(xlabel="step")
lower.legend()
show(
    upper,
    "Eight lines in each of two panels, one for each expert's load during training. Without the balancing loss, one load shoots up to over half in the first steps, and several fall to zero and stay there. With it, all eight gather near the even share of 12.5%.",
)

# %% [markdown]
# Both runs start from the same uneven loads. Without the balancing loss, the collapse
# takes only about ten steps, and most of the experts that it leaves idle never come
# back. With the loss, an expert that gets ahead is pushed back, and the loads settle
# within about thirty steps.
#
# The cure is not certain. In our run with the third seed, one expert is still idle at
# the end. It began with nearly all of the tokens, and was pushed back so hard that it
# lost every one within a few steps. Its probability fell close to zero, where the
# softmax has hardly any slope by which to raise it again. So when you train a mixture,
# watch its loads as well as its loss.
#
# ## Experts in a language model
#
# Our layer takes and returns the same shapes as a feed-forward network, so we can swap
# it into a `SolomonLM` as we swapped SwiGLU in [chapter 19](19_llama.ipynb). We use a
# model with two Transformer blocks, and each block gets its own router and its own
# eight experts. This time a token chooses two. We make each expert half as wide as the
# network that it replaces, so that the two together do the same work as before, and all
# eight hold four times the parameters.


# %%
# export: book.workshop.experts
def use_experts(model: SolomonLM, n_experts: int = 8, k: int = 2) -> None:
    """Replace every feed-forward network by a mixture that does about the same work."""
    d_model = model.config.d_model
    d_ff = model.config.d_ff // k
    for layer in model.decoder.layers:
        layer.feed_forward = MixtureOfExperts(d_model, d_ff, n_experts, k)


# %% [markdown]
# We train it with `fit`, as we trained our Llama. `fit` knows nothing of experts, but
# if a model returns a second item beside its predictions, `fit` adds that to the loss.
# A `SolomonLM` returns only its log-probabilities, so we wrap it in a module that also
# adds up its layers' balancing losses. The best $\alpha$ depends on the task, and for
# text we take the Switch Transformer's 0.01. The methods `new_cache` and `log_probs`
# hand on the model's KV cache ([chapter 10](10_cache.ipynb)). Without them, the wrapped
# model would have to read its whole text again for each token that it writes.


# %%
# export: book.workshop.experts
class WithBalancingLoss(nn.Module):
    """A model with experts, which returns an auxiliary loss beside its predictions."""

    def __init__(self, model: SolomonLM, alpha: float) -> None:
        super().__init__()
        self.model = model
        self.alpha = alpha
        self.max_len = model.max_len

    def mixtures(self) -> list[MixtureOfExperts]:
        return [each for each in self.modules() if isinstance(each, MixtureOfExperts)]

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Ids (B, T) -> log-probabilities (B, T, vocab), and one number."""
        log_probs = self.model(ids)  # after which each mixture has its latest choices
        losses = [balancing_loss(m.probabilities, m.chosen) for m in self.mixtures()]
        return log_probs, self.alpha * torch.stack(losses).sum()

    def new_cache(self) -> KVCache:
        return self.model.new_cache()

    def log_probs(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        return self.model.log_probs(ids, cache)


def with_experts(vocab: int, alpha: float = 0.01) -> WithBalancingLoss:
    """A small language model with eight experts in each layer."""
    model = swapped(ordinary(vocab, d_model=64), use_experts)
    return WithBalancingLoss(model, alpha)


# %%
from solomon.tools.fit.fitting import fit

run = fit(default_corpus()[:200_000], build=with_experts, steps=80, progress=False)
untrained = run.log[0].bits_per_byte
print(f"≈{run.bits_per_byte:.2f} bits per byte, from ≈{untrained:.2f} untrained")
text = run.generate("And Jacob", 30, seed=0)
print("»", *text.split())  # on one line
assert run.bits_per_byte < 0.75 * untrained

# %% [markdown]
# It learns, though 80 steps are too few for it to write sense. The cache needed no
# change, because it holds only attention's keys and values, and a token's choice of
# experts depends on its own vector alone. The proof of [chapter 10](10_cache.ipynb)
# confirms it.

# %%
model = run.model.eval()
vocab = run.tokenizer.vocab_size
require(cache_equivalence(model.log_probs, stepper(model), vocab, 16, (7, 1, 8)))

# %% [markdown]
# The package also has a tool, `proofs.diagnose`, which watches a model run and tries
# over two dozen proofs on it. [Chapter 26](26_bugs.ipynb) explains it. Here we only ask
# which of them fail, for our trained model and for one with this chapter's bug.

# %%
from solomon import proofs

step = stepper(model)
report = proofs.diagnose(model, vocab=vocab, length=16, step=step, trained=True)
faults = [proof.diagnosis for proof in report if not proof.passed]
print("faults in our model:", len(faults))
assert not faults

torch.manual_seed(0)
broken = ordinary(vocab=50, d_model=64, N=1)
broken.decoder.layers[0].feed_forward = Renormalised(64, 96, n_experts=8, k=1)
report = proofs.diagnose(broken, vocab=50, length=16)
faults = [proof.diagnosis for proof in report if not proof.passed]
print("faults with the bug:", len(faults))
print("»", *faults)
assert any("router" in fault for fault in faults)

# %% [markdown]
# ## What experts are worth on real text
#
# A useful comparison takes longer runs, so we recorded those. Each is `fit` on the
# first 1.5 million characters of the Bible for 400 steps, with three seeds and `fit`'s
# own learning rates. The controls are of the same two kinds as before: the dense model
# that we started from, and one whose feed-forward networks are four times as wide. We
# did not sweep the learning rates, so gaps as small as those below might change if each
# model had its best rate.
#
# A mixture has two sizes. Its *total parameters* are all that it has. Its *active
# parameters* leave out the experts that a token does not choose, so they measure the
# work for each token. In a dense model the two are the same.
#
# We also train the mixture with no balancing loss, and compare the loads. The model's
# two blocks have 16 experts between them. Each token makes two choices in a block, so
# an expert that every token chose would have a load of 50%.

# %% tags=["remove-input"]
recorded: dict[str, list[dict]] = {}
for record in read_runs("experts"):
    recorded.setdefault(record["settings"]["model"], []).append(record)
bits = {name: [r["bits_per_byte"] for r in each] for name, each in recorded.items()}
mean = {name: statistics.mean(scores) for name, scores in bits.items()}
unchosen = sum(
    count_params(mixture.experts[mixture.k :]) for mixture in model.mixtures()
)
lines = []
for name, label, idle in [
    ("dense", "dense", 0),
    ("experts", "experts", unchosen),
    ("unbalanced", "experts, with no balancing loss", unchosen),
    ("wide", "dense, four times as wide", 0),
]:
    total = recorded[name][0]["parameters"]
    lines.append([label, summary(bits[name]), f"{total:,}", f"{total - idle:,}"])
table(["Model", "Bits per byte (range)", "Total", "Active"], lines)

assert max(bits["experts"]) < min(bits["dense"] + bits["unbalanced"])
assert mean["wide"] < mean["experts"] < max(bits["wide"])
assert min(bits["dense"]) < mean["unbalanced"] < max(bits["dense"])
counting = recorded["dense"][0]["kneser_ney"]
assert mean["experts"] < counting < mean["dense"]
say(
    f"""**With every seed, the mixture beats the dense model of the same work**, by {mean["dense"] - mean["experts"]:.3f} bits per byte on average. It comes within {mean["experts"] - mean["wide"]:.3f} of the wide model, and their seeds overlap. The gain is small, though. All these models are close to Kneser-Ney, which scores {counting:.3f}."""
)

shares = {
    name: torch.tensor([r["loads"] for r in recorded[name]])  # (seeds, layers, E)
    for name in ("experts", "unbalanced")
}
starved = (shares["unbalanced"] < 0.01).sum(dim=(1, 2))
assert starved.min() > 0
say(
    f"""**Routing collapses here without any help from us.** We measured the loads on the validation text. With no balancing loss, the busiest expert takes up to {shares["unbalanced"].max():.0%} of its layer's choices, where 50% would mean that every token chose it. In each run, {starved.min()} to {starved.max()} of the 16 experts get under 1%, and the score is no longer clearly better than the dense model's. With the loss, every load lies between {shares["experts"].min():.0%} and {shares["experts"].max():.0%}."""
)

# %% [markdown]
# Why is the gain so much smaller than on the facts? Even the wide model, with four
# times the room in its feed-forward networks, gains less than 0.02 bits per byte. So
# there was little for a mixture to win. The single expert saw each fact 120 times, and
# room was all that it lacked. These models read a short text only about twice, and lack
# of room is not what holds them back most. Experts are for models that are trained on
# more text than they can hold.
#
# Nor do equal FLOPs mean equal time. Dispatch has to copy the tokens to their experts
# and back, and many small matrix products are slower than one large one. So expect a
# mixture as small as ours to be slower than the dense model of the same work.
#
# ## Reading a real model's numbers
#
# Here are two published mixtures, Mixtral 8x7B
# ([Jiang et al., 2024](https://arxiv.org/abs/2401.04088)) and DeepSeek-V3
# ([DeepSeek-AI, 2024](https://arxiv.org/abs/2412.19437)). A "B" is a billion.
#
# | | Mixtral 8x7B | DeepSeek-V3 |
# |---|---|---|
# | Total parameters | 47B | 671B |
# | Active parameters | 13B | 37B |
# | Layers with experts | all 32 | 58 of 61 |
# | Experts to choose from, $E$ | 8 | 256 |
# | Chosen for each token, $k$ | 2 | 8 |
# | Shared experts | none | 1 |
# | `d_model` | 4,096 | 7,168 |
# | `d_ff` of an expert | 14,336 | 2,048 |
#
# You can now check the second row from the others. In both models an expert is a SwiGLU
# network ([chapter 19](19_llama.ipynb)), which has three matrices. In each layer with
# experts, a token leaves $E - k$ of them unused.

# %%
for name, total, published, layers, n_experts, k, d_model, d_ff in [
    ("Mixtral 8x7B", 47e9, 13e9, 32, 8, 2, 4096, 14_336),
    ("DeepSeek-V3", 671e9, 37e9, 58, 256, 8, 7168, 2048),
]:
    in_one_expert = 3 * d_model * d_ff
    unused = layers * (n_experts - k) * in_one_expert
    active = total - unused
    print(f"{name:<12} {unused / 1e9:5.1f}B unused, {active / 1e9:.1f}B active")
    assert abs(active - published) < 1e9  # the published figures are rounded

# %% [markdown]
# Both are within a billion of the published figures, which are rounded.
#
# **The active parameters set the work, and the total sets the memory.** Mixtral does
# about the arithmetic of a dense model of 13B. But the next token may choose any
# expert, so all of them must be at hand. At two bytes to a number, that takes 94 GB.
#
# **"8x7B" is not eight models of 7B.** That would make 56B. Only the feed-forward
# networks come in eights, and there is one copy of the attention and the embeddings.
#
# **A *shared expert* is one that every token uses**, whatever the router says. It is an
# ordinary feed-forward network beside the mixture, and its result is added to the
# output. What all tokens need can be learned there once, and not by every expert.
# DeepSeek's other experts are many and narrow, which gives a token far more
# combinations to choose from.
#
# **An expert need not have a subject.** Mixtral's authors looked for experts in such
# subjects as biology and philosophy, and found no clear sign of them. The choices had
# more to do with the kind of token, such as the indentation in a program.
#
# **Balance matters for speed too.** So large a model has its experts on different GPUs,
# and they all wait for the busiest. The Switch Transformer therefore limits the tokens
# that an expert takes from one batch. The limit is an even share times a *capacity
# factor*, such as 1.25, and a token that finds its expert full just skips that
# sublayer. ("Capacity" here means a number of tokens, and not room to learn.)
# DeepSeek-V3 drops no tokens, and does most of its balancing by another method, which
# is the third exercise.
#
# ## Recap
#
# - A mixture of experts replaces a feed-forward network by several. A router sends each
#   token to $k$ of them, so the parameters can grow while the work hardly does.
# - The choice has no gradient. The router learns only because each expert's result is
#   multiplied by its probability.
# - A few experts can take all the tokens. The balancing loss works against that, by
#   making probability cost more when it goes to a busy expert.
# - Compare a mixture with two dense models, one of the same work and one of the same
#   parameters. Its active parameters tell you its work, and its total its memory.
#
# New terms: [capacity](../book/manual/glossary.md#capacity),
# [mixture of experts](../book/manual/glossary.md#mixture-of-experts),
# [router](../book/manual/glossary.md#router),
# [dense and sparse](../book/manual/glossary.md#dense-and-sparse),
# [load](../book/manual/glossary.md#load),
# [routing collapse](../book/manual/glossary.md#routing-collapse),
# [auxiliary loss](../book/manual/glossary.md#auxiliary-loss),
# [balancing loss](../book/manual/glossary.md#balancing-loss),
# [active parameters](../book/manual/glossary.md#active-parameters),
# [shared expert](../book/manual/glossary.md#shared-expert).
#
# ## Exercises
#
# **1.** Write the dispatch without looking back, as
# `dispatch(tokens, weights, chosen, experts)`. `tokens` has a row for each token,
# `weights` and `chosen` have the same rows and `k` columns, and `experts` is a list of
# networks. Return the output, in the shape of `tokens`. No expert may be run on a token
# that did not choose it. Call `check_dispatch(dispatch)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_dispatch(dispatch: Callable) -> None:
    torch.manual_seed(0)
    for n_experts, k in [(4, 1), (4, 2), (16, 2)]:
        layer = MixtureOfExperts(8, 16, n_experts, k)
        tokens = torch.randn(6, 8)
        wanted = layer(tokens)
        weights, chosen = layer.choose(layer.probabilities)
        with FlopCounterMode(display=False) as counter:
            got = dispatch(tokens, weights, chosen, list(layer.experts))
        expect(f"the output for {n_experts} experts and k={k}", got, wanted)
        one_run = flops_per_token(layer.experts[0], d_model=8)
        runs = counter.get_total_flops() // one_run
        expect("the times that an expert was run on a token", runs, 6 * k)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_dispatch(
    tokens: Tensor, weights: Tensor, chosen: Tensor, experts: list[nn.Module]
) -> Tensor:
    output = torch.zeros_like(tokens)
    for number, expert in enumerate(experts):
        rows, slots = torch.where(chosen == number)
        output[rows] += weights[rows, slots, None] * expert(tokens[rows])
    return output


check_dispatch(our_dispatch)

# %% [markdown]
# **2.** A mixture need not start from random weights. It can be made from a trained
# dense model, which is called *upcycling*. Write `upcycled(network, n_experts)`, which
# is given a `PositionwiseFeedForward`, and returns a mixture with $k = 2$ that gives
# exactly the same outputs. Each expert must have parameters of its own, so that
# training can then make them differ. The shape of `network.w_1.weight` is
# `(d_ff, d_model)`. Do you need `MixtureOfExperts` or `Renormalised`? Call
# `check_upcycled(upcycled)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_upcycled(upcycled: Callable) -> None:
    torch.manual_seed(0)
    for d_model, d_ff, n_experts in [(8, 16, 4), (6, 10, 3)]:
        network = PositionwiseFeedForward(d_model, d_ff, dropout=0.0)
        layer = upcycled(copy.deepcopy(network), n_experts)
        expect_a("what upcycled returns", layer, MixtureOfExperts)
        expect("its k", layer.k, 2)
        wanted = n_experts * count_params(network)
        expect("the parameters of its experts", count_params(layer.experts), wanted)
        x = torch.randn(2, 5, d_model)
        expect(f"its output, with {n_experts} experts", layer(x), network(x))


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# Every expert gives the same result, so the output is that result times the sum of the
# weights. It is unchanged only if they add up to 1.
def our_upcycled(network: PositionwiseFeedForward, n_experts: int) -> MixtureOfExperts:
    d_model = network.w_1.in_features
    d_ff = network.w_1.out_features
    layer = Renormalised(d_model, d_ff, n_experts, k=2)
    for expert in layer.experts:
        expert.load_state_dict(network.state_dict())
    return layer


check_upcycled(our_upcycled)

# %% [markdown]
# **3.** A balancing loss pulls against the main loss. DeepSeek-V3 mostly avoids that,
# by giving each expert a bias that counts in the choice, but not in the weights. No
# gradient trains it. After each step, the bias of every expert with more than an even
# share is lowered a little, and that of every expert with less is raised.
#
# Try the rule on a router that stands still. Write `even_bias(logits)`, which is given
# logits of shape `(tokens, E)`, and returns a bias of shape `(E,)`. Each token chooses
# the one expert with the highest `logits + bias`. Start from zeros, and apply the rule
# 500 times. Each time, find the `loads`, and lower or raise each bias by 0.01. Call
# `check_bias(even_bias)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_bias(even_bias: Callable) -> None:
    torch.manual_seed(0)
    for n_experts in (4, 8):
        spread = torch.linspace(0.5, 2, n_experts)
        favour = torch.linspace(-2, 2, n_experts)
        logits = spread * torch.randn(1000, n_experts) + favour
        bias = torch.as_tensor(even_bias(logits.clone()))
        expect("the shape of the bias", tuple(bias.shape), (n_experts,))
        got = loads((logits + bias).argmax(dim=-1), n_experts)
        is_even = (got - 1 / n_experts).abs().max() < 0.02
        wanted = f"each within 0.02 of 1/{n_experts}"
        expect_that(is_even, "the loads with your bias", got=got, wanted=wanted)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_even_bias(logits: Tensor) -> Tensor:
    n_experts = logits.size(1)
    bias = torch.zeros(n_experts)
    for _ in range(500):
        chosen = (logits + bias).argmax(dim=-1)
        excess = loads(chosen, n_experts) - 1 / n_experts
        bias -= 0.01 * excess.sign()  # the sign is 1, -1 or 0
    return bias


check_bias(our_even_bias)
