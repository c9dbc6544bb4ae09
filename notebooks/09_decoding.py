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
# # 9. Decoding: how do probabilities become text?
#
# Your GPT never writes anything. It gives a probability to each token that might come
# next, and something else has to choose one, append it, and ask again. This is called
# *decoding*, and the rule for choosing is a *decoding strategy*. (The name has nothing
# to do with the tokenizer's `decode`.) One and the same model can repeat itself, talk
# sense or talk nonsense, depending on the rule.
#
# The `write` of [chapter 8](08_one_file.ipynb) used one rule. In this chapter we try
# all the usual ones on the same GPT, and see what each is good for. Nothing is trained,
# and no weight changes.

# %% mystnb={"code_prompt_hide": "Hide the book's helpers", "code_prompt_show": "Show the book's helpers"} tags=["hide-input"]
# The book's helpers. The first keeps PyTorch's pace while another program is busy.
import book.helpers.threads  # noqa: F401

from numbers import Integral

from book.helpers.exercises import exercise, expect
from book.helpers.figures import BLUE, GREY, diagram, figure, show
from book.helpers.page import mark, must_fail
from book.helpers.views import view

# %% tags=["remove-input"]
diagram("decode_loop")

# %% [markdown]
# ## The decoding loop
#
# From [chapter 8](08_one_file.ipynb) we need only `load`. `CHECKPOINT` is the file that
# the program saved when we ran it on the Bible. You can put the path of your own in its
# place.

# %%
import math
from collections.abc import Callable

import torch
from torch import Tensor

from book.gpt import load
from book.helpers.your_gpt import CHECKPOINT

model, tokenizer = load(CHECKPOINT)

# %% [markdown]
# The text that we give the model to continue is the *prompt*. The model makes a
# prediction at every position, but we want only the last. If the text is longer than
# the context length, we give the model just the latest tokens.

# %%
prompt = tokenizer.encode("And the king said unto")


@torch.no_grad()
def next_probabilities(ids: list[int]) -> Tensor:
    """The probability of each token after `ids`: (V,)."""
    latest = ids[-model.config.context :]
    logits = model(torch.tensor([latest]))  # (1, T, V)
    return logits[0, -1].softmax(dim=-1)


following = next_probabilities(prompt)
for token in following.argsort(descending=True)[:4].tolist():
    print(f"{following[token]:.2f} {tokenizer.decode([token])!r}")

# %% [markdown]
# `argsort(descending=True)` lists the ids in the order of their probabilities, so those
# are the four likeliest tokens.
#
# The loop is the same for every rule. So we write it once, and hand it the rule as a
# function, `choose`, which takes the probabilities and returns an id. Each token is
# chosen in the light of the model's own earlier choices, and a model that writes in
# this way is called *autoregressive*.


# %%
def generate(choose: Callable[[Tensor], int], count: int) -> list[int]:
    """The prompt, and `count` more tokens."""
    ids = list(prompt)
    for _ in range(count):
        p = next_probabilities(ids)
        ids.append(choose(p))
    return ids


def print_text(ids: list[int]) -> None:
    print("»", " ".join(tokenizer.decode(ids).split()))


# %% [markdown]
# The reference decodes greedily, chat programs sample, and the paper uses beam search.
# We take the three in that order. Each also has a function in the package, which the
# [next chapter](10_cache.ipynb) makes from what we write here.

# %% tags=["remove-input"]
mark("decoding")

# %% [markdown]
# ## Greedy decoding
#
# The obvious rule is to take the likeliest token each time. This is *greedy decoding*.
# `argmax` gives the place of the largest entry, which is the token's id.


# %%
def likeliest(p: Tensor) -> int:
    return int(p.argmax())


print_text(generate(likeliest, count=70))

# %% [markdown]
# Greedy text tends to go round in circles. The model leans most on the last few tokens.
# When those come round again, a rule with no chance in it makes the same choice again,
# and there is no way out of the loop.
#
# ## Sampling
#
# Real text is not made of the likeliest words only. So we might draw each token at
# random, with exactly the probability that the model gives it. This is the *sampling*
# of [chapter 2](02_bigram.ipynb), and `torch.multinomial` makes such a draw.


# %%
def draw(p: Tensor) -> int:
    return int(torch.multinomial(p, num_samples=1))


torch.manual_seed(0)
print_text(generate(draw, count=50))

# %% [markdown]
# It is no longer stuck in a loop, but it wanders. The trouble is the *tail* of the
# distribution: the many tokens that each have a tiny probability. Let us add them up.

# %%
p = next_probabilities(tokenizer.encode("And there was a"))
tail = p[p < 0.001]  # the entries for which this is true
print(f"≈{len(tail)} tokens have less than 0.1% each, and ≈{tail.sum():.0%} together")

# %% [markdown]
# Most of them would be a mistake, and a bad draw stays in the text for good. Even if
# the tail had only 5% at each step, we should draw from it once in twenty tokens. There
# are three usual ways to trim it. We try each by hand on a vocabulary of four tokens,
# with the probabilities 0.4, 0.3, 0.2 and 0.1.
#
# ## Temperature
#
# *Temperature*, which `write` used, divides the logits by a number before the softmax.
# We saw in [chapter 2](02_bigram.ipynb) that larger differences between the logits make
# the softmax sharper. So a temperature below 1 favours the likely tokens, and one above
# 1 evens things out. As it nears 0, sampling becomes greedy.
#
# Our rules are given probabilities, and not logits. But the logarithms of the
# probabilities will serve as logits, because the softmax's `exp` undoes the `log`.
#
# Dividing by a temperature of 0.5 doubles each logarithm. Adding logarithms multiplies,
# so $\log p + \log p$ is the logarithm of $p \times p$. Our four probabilities are thus
# squared, to 0.16, 0.09, 0.04 and 0.01. The softmax divides these by their total of
# 0.30, so the first has risen from 0.4 to 0.53, and the last has fallen to 0.03.


# %%
def with_temperature(p: Tensor, temperature: float) -> Tensor:
    return (p.log() / temperature).softmax(dim=-1)


four = torch.tensor([0.4, 0.3, 0.2, 0.1])
print(with_temperature(four, 0.5))
print(with_temperature(four, 2.0))

# %% [markdown]
# Here is the GPT at a low temperature, and at a high one.

# %%
torch.manual_seed(0)
print_text(generate(lambda p: draw(with_temperature(p, 0.7)), count=40))
print_text(generate(lambda p: draw(with_temperature(p, 2.0)), count=40))

# %% [markdown]
# At 0.7 it keeps to common phrases. At 2 it cannot even spell.
#
# ## Top-k sampling
#
# A low temperature shrinks the tail, but every token can still be drawn. *Top-k* cuts
# the tail off. It keeps only the $k$ likeliest tokens, and scales their probabilities
# up so that they add up to 1 again. With $k = 2$ we keep 0.4 and 0.3, and divide each
# by their total of 0.7.


# %%
def keep_top_k(p: Tensor, k: int) -> Tensor:
    kept = torch.zeros_like(p)
    for token in p.argsort(descending=True)[:k]:
        kept[token] = p[token]
    return kept / kept.sum()


print(keep_top_k(four, k=2))

# %% [markdown]
# ## Top-p (nucleus) sampling
#
# No one $k$ suits every moment. After "And it came to" there is one good token, and
# after "And there was a" there are many. *Top-p*, or *nucleus sampling*
# ([Holtzman et al., 2020](https://arxiv.org/abs/1904.09751)), keeps the likeliest
# tokens until their probabilities add up to a given share, the $p$ of its name,
# including the token that crosses the line. So it keeps few when the model is sure, and
# many when it is not.
#
# A share of 0.8 is not reached by our first two tokens, which add up to 0.7. So it
# keeps three, and divides each by their total of 0.9.


# %%
def keep_top_p(p: Tensor, share: float) -> Tensor:
    kept = torch.zeros_like(p)
    for token in p.argsort(descending=True):
        kept[token] = p[token]
        if kept.sum() >= share:
            break
    return kept / kept.sum()


print(keep_top_p(four, share=0.8))
for text in ("And it came to", "And there was a"):
    kept = keep_top_p(next_probabilities(tokenizer.encode(text)), share=0.8)
    print(f"after {text!r} it keeps {int((kept > 0).sum())}")

# %% [markdown]
# ## The three together
#
# The figure shows the eight likeliest tokens after our prompt. The black ticks are the
# model's own probabilities, and the bars are what each rule makes of them.

# %% tags=["hide-input"]
best = following.topk(8).indices
names = [tokenizer.decode([token]) for token in best.tolist()]
rules = {
    "temperature 0.5": with_temperature(following, 0.5),
    "temperature 2": with_temperature(following, 2.0),
    "top-k 3": keep_top_k(following, 3),
    "top-p 0.4": keep_top_p(following, 0.4),
}
panels = figure(4, height=2.2, ncols=2, sharex=True, sharey=True)
for axes, (title, p) in zip(panels, rules.items()):
    axes.barh(names, p[best])
    axes.plot(following[best], names, "|", color="black", markersize=11, mew=1)
    axes.set(title=title)
axes.invert_yaxis()
axes.figure.supxlabel("probability", fontsize=10)
show(
    axes,
    "The eight likeliest next tokens under four rules. Low temperature favours the first, high temperature shrinks them all, and top-k and top-p cut the list short.",
)

# %% [markdown]
# At temperature 2 the likeliest tokens all shrink, because their probability has gone
# to the tail.
#
# Each of our three functions takes probabilities and returns probabilities, so they can
# be used one after another. The usual order is temperature, then top-k, then top-p.
# Top-k and top-p are called *filters*, and settings like these are common.


# %%
def careful_draw(p: Tensor) -> int:
    p = with_temperature(p, 0.8)
    p = keep_top_k(p, k=40)
    p = keep_top_p(p, share=0.9)
    return draw(p)


torch.manual_seed(0)
print_text(generate(careful_draw, count=50))

# %% [markdown]
# Try the three controls on a prompt of your own. The view below runs the trained model
# of [chapter 0](00_map.ipynb), since a page of this book cannot run yours. *Draw a
# token* picks one by the bars and appends it, so by pressing it again and again you are
# the decoding loop.

# %% tags=["remove-input"]
view("sampling", text="And the king said unto")

# %% [markdown]
# Set top-p to 0.9 as you draw, and watch the number of tokens that can be drawn. It
# shrinks when the model is sure, and grows when it is not.
#
# ## The log-probability of a text
#
# So far we have looked one token ahead. But the likeliest token need not begin the
# likeliest text. To see why, take a model that is small enough to follow by hand. It is
# a bigram model with three tokens, 0, 1 and 2. Row $i$ of its table holds the
# probabilities of the token after $i$.

# %%
table = torch.tensor(
    [
        [0.10, 0.50, 0.40],  # after 0
        [0.40, 0.35, 0.25],  # after 1
        [0.90, 0.06, 0.04],  # after 2
    ]
)


def bigram(ids: list[int]) -> Tensor:
    """Like `next_probabilities`, for the table."""
    return table[ids[-1]]


# %% [markdown]
# The probability of a text is the product of its tokens' probabilities. After the
# prompt 0, greedy decoding takes 1 and then 0, a pair with the probability
# $0.5 \times 0.4 = 0.20$. It never sees that 2 and then 0 would have had
# $0.4 \times 0.9 = 0.36$.
#
# For a long text such a product is awkward. Fifty tokens with 0.1 each make $10^{-50}$,
# which PyTorch's usual floats round to zero. So we work with the logarithm of a
# probability, or *log-probability*, and add where we would have multiplied. A
# log-probability is never above zero, and the nearer to zero, the likelier. Without its
# minus sign it is the surprise of [chapter 2](02_bigram.ipynb), in nats, and `exp`
# turns it back into a probability.

# %%
Predict = Callable[[list[int]], Tensor]  # `bigram` or `next_probabilities`


def log_probability(predict: Predict, ids: list[int], start: int) -> float:
    """Of the tokens from position `start` on, given those before them."""
    total = 0.0
    for t in range(start, len(ids)):
        p = predict(ids[:t])
        total += math.log(p[ids[t]])
    return total


for ids in ([0, 1, 0], [0, 2, 0]):
    log_p = log_probability(bigram, ids, start=1)
    print(f"{ids}: log-probability {log_p:.2f}, probability {math.exp(log_p):.2f}")

# %% [markdown]
# ## Beam search
#
# To find the likeliest text, we cannot try them all: with a thousand tokens to choose
# from, there are a billion texts of three tokens. *Beam search* keeps just a few texts
# alive. They are called the *beam*, and their number is the *beam width*. At each step
# it extends each of them by every token, and keeps the best few of all the results.
#
# Take a width of two. From the prompt 0, the first step keeps `[0, 1]`, with the
# probability 0.5, and `[0, 2]`, with 0.4. For the second step we multiply each of those
# by a row of the table, and keep the best two of the six results.
#
# | Text | then 0 | then 1 | then 2 |
# |---|---|---|---|
# | `[0, 1]` | **0.20** | 0.175 | 0.125 |
# | `[0, 2]` | **0.36** | 0.024 | 0.016 |
#
# The text that was second is now first. In the code, `beam` is the width, and each text
# is kept in a pair, behind its log-probability. Python sorts pairs by their first item,
# so `sorted` ranks the texts. We need try only each text's `beam` likeliest tokens,
# since any other is already beaten by that many.

# %%
Texts = list[tuple[float, list[int]]]  # each is a log-probability, and the ids


def beam_step(predict: Predict, texts: Texts, beam: int) -> Texts:
    """Extend the texts by one token, and keep the `beam` likeliest results."""
    extended = []
    for log_p, ids in texts:
        p = predict(ids)
        for token in p.argsort(descending=True)[:beam].tolist():
            extended.append((log_p + math.log(p[token]), ids + [token]))
    return sorted(extended, reverse=True)[:beam]


texts = [(0.0, [0])]  # the prompt is given, so its probability is 1, and log 1 is 0
for _ in range(2):
    texts = beam_step(bigram, texts, beam=2)
    print([(round(math.exp(log_p), 2), ids) for log_p, ids in texts])

# %% [markdown]
# Those are the numbers that we found by hand. Here are five steps of your GPT, with a
# width of three.

# %% tags=["hide-input"]
levels = [[(0.0, prompt)]]
for _ in range(5):
    levels.append(beam_step(next_probabilities, levels[-1], beam=3))
_, winner = levels[-1][0]
axes = figure(height=4.2)
column_of = {tuple(prompt): 1}
box = {"boxstyle": "round", "facecolor": "white"}
axes.text(1, 0, tokenizer.decode(prompt), ha="center", va="center", bbox=box)
for depth, level in enumerate(levels[1:], 1):
    for rank, (log_p, ids) in enumerate(level):
        column_of[tuple(ids)] = rank
        won = ids == winner[: len(ids)]
        colour = BLUE if won else GREY
        width = 2.5 if won else 1
        parent = column_of[tuple(ids[:-1])]
        axes.plot(
            [parent, rank], [depth - 1, depth], "-", color=colour, linewidth=width
        )
        label = f"{tokenizer.decode(ids[-1:]).strip()}  ({log_p:.1f})"
        edge = {"edgecolor": colour, "linewidth": width}
        axes.text(rank, depth, label, ha="center", va="center", bbox=box | edge)
axes.set(xlim=(-0.5, 2.5), ylim=(5.3, -0.3))
axes.axis("off")
show(
    axes,
    "A tree of five steps with three texts kept at each. Some branches end, and the winning path is drawn thick.",
)

# %% [markdown]
# Each row of the figure is one step, with the best text at the left. A box shows a
# text's last token, and the log-probability of all its new tokens so far. A branch
# stops where none of its extensions was good enough. The thick path wins, and greedy
# decoding would have missed it at the first step.
#
# ## The length penalty
#
# When should the search stop? A model that is trained on separate texts learns to
# finish each with a special token, such as the `END` of [chapter
# 3](03_tokenizer.ipynb). The usual name for its id is `eos`, for "end of sequence".
# Your GPT read one long text and has no such token, so we shall use the full stop.
#
# A text that reaches `eos` is finished, and leaves the beam while the others go on. So
# at the end we must compare finished texts of different lengths. Raw probability is
# unfair to the long ones, since every token multiplies it by something less than 1. The
# paper takes its remedy from [Wu et al. (2016)](https://arxiv.org/abs/1609.08144). It
# ranks a finished text of $n$ new tokens by
#
# $$
# \frac{\log p}{\left((5 + n) / 6\right)^\alpha}
# $$
#
# The divisor is the *length penalty*, and it grows with $n$. The log-probability is
# negative, so dividing it by more brings it nearer to zero, which is better. The 5 and
# the 6 have no deep meaning, but make the divisor 1 for a single token. With $\alpha$
# (alpha) at 0 the divisor is always 1. The paper uses 0.6, and a width of 4.


# %%
# export: generation.beam
def length_penalty(n: int, alpha: float) -> float:
    """What the log-probability of `n` new tokens is divided by."""
    return ((5 + n) / 6) ** alpha


# %%
for n, log_p in [(3, -4.0), (10, -5.0)]:
    penalty = length_penalty(n, alpha=0.6)
    print(f"{n:2} tokens: {log_p} / {penalty:.2f} = {log_p / penalty:.2f}")

# %% [markdown]
# The longer text is less probable, and yet it wins.
#
# Now we can write the whole search. After each step, it sorts the texts into those that
# are finished and those that are still alive. At the last step, all count as finished.


# %%
def plain_beam_search(
    count: int, beam: int, eos: int | None = None, alpha: float = 0.6
) -> list[int]:
    """The prompt, and the best continuation found of at most `count` tokens."""
    alive = [(0.0, prompt)]
    finished = []
    for n in range(1, count + 1):
        texts = beam_step(next_probabilities, alive, beam)
        alive = []
        for log_p, ids in texts:
            if ids[-1] == eos or n == count:
                finished.append((log_p / length_penalty(n, alpha), ids))
            else:
                alive.append((log_p, ids))
    _, best = max(finished)
    return best


for beam in (1, 4):
    found = plain_beam_search(count=12, beam=beam)
    log_p = log_probability(next_probabilities, found, start=len(prompt))
    print(f"a width of {beam} finds a log-probability of ≈{log_p:.1f}")
    print_text(found)

# %% [markdown]
# A width of one is greedy decoding, and a width of four finds a likelier text. Next we
# let the search stop at a full stop, and try two values of $\alpha$. We widen the beam
# to ten, so that some of its texts do reach a full stop.

# %%
[full_stop] = tokenizer.encode(".")
unpenalised = plain_beam_search(count=25, beam=10, eos=full_stop, alpha=0.0)
penalised = plain_beam_search(count=25, beam=10, eos=full_stop, alpha=2.0)
print_text(unpenalised)
print_text(penalised)
assert len(unpenalised) < len(penalised)

# %% [markdown]
# With no penalty, a short sentence wins. An $\alpha$ of 2 is far too large, and favours
# length so much that the winner goes on until its 25 tokens are used up.
#
# Beam search suits tasks that have a right answer, such as the paper's translation. In
# open-ended writing it finds very probable text, which is dull, and so chat programs
# sample.
#
# ## Proof: tokens are drawn as often as they should be
#
# A sampler with a bug still writes something, and it is hard to tell by reading. So we
# draw 5,000 tokens, and compare their shares with those that we worked out by hand,
# which we give as parts: 4, 3, 2 and 0 parts are 4/9, 3/9, 2/9 and 0. Chance alone
# moves a share by about 0.01, so we allow 0.03. The proofs report with the functions of
# [chapter 1](01_gradients.ipynb).

# %%
from collections import Counter

from solomon.proofs.verdict import Proof, gap, require, within


def drawn_as(name: str, p: Tensor, parts: list[int]) -> Proof:
    times = Counter(draw(p) for _ in range(5000))
    shares = torch.tensor([times[token] / 5000 for token in range(4)])
    expected = torch.tensor(parts) / sum(parts)
    return within(name, gap(shares, expected), 0.03, "the shares are not as by hand")


torch.manual_seed(0)
require(
    drawn_as("temperature", with_temperature(four, 0.5), [16, 9, 4, 1]),
    drawn_as("top-k", keep_top_k(four, k=2), [4, 3, 0, 0]),
    drawn_as("top-p", keep_top_p(four, share=0.8), [4, 3, 2, 0]),
)

# %% [markdown]
# The classic bug in top-p is to stop just *before* the token that crosses the line. The
# text looks fine, until the likeliest token crosses the line by itself, and nothing is
# left to draw.


# %%
def stops_too_soon(p: Tensor, share: float) -> Tensor:
    kept = torch.zeros_like(p)
    for token in p.argsort(descending=True):
        if kept.sum() + p[token] > share:  # the bug: it asks before it keeps
            break
        kept[token] = p[token]
    return kept / kept.sum()


must_fail(drawn_as("top-p", stops_too_soon(four, share=0.8), [4, 3, 2, 0]))

# %% [markdown]
# ## Proof: a wide beam finds the likeliest text
#
# The table has only $3^4 = 81$ texts of four new tokens, so there we can try them all,
# and `product` lists them. A beam of width 81 never has to drop a text, so it must find
# one that is as likely as the best of them.

# %%
from itertools import product


def wide_beam(step: Callable) -> Proof:
    texts = [(0.0, [0])]
    for _ in range(4):
        texts = step(bigram, texts, beam=81)
    _, found = texts[0]

    every_text = [[0, *new] for new in product(range(3), repeat=4)]
    best = max(log_probability(bigram, ids, start=1) for ids in every_text)
    error = best - log_probability(bigram, found, start=1)
    return within("wide beam", error, 1e-6, "there is a likelier text")


require(wide_beam(beam_step))

# %% [markdown]
# Now forget to add `log_p`, so that each text is ranked by its last token alone.


# %%
def forgetful_step(predict: Predict, texts: Texts, beam: int) -> Texts:
    extended = []
    for _, ids in texts:
        p = predict(ids)
        for token in p.argsort(descending=True)[:beam].tolist():
            extended.append((math.log(p[token]), ids + [token]))  # the bug
    return sorted(extended, reverse=True)[:beam]


must_fail(wide_beam(forgetful_step))

# %% [markdown]
# The proof says nothing about a narrow beam, which may well drop the start of the best
# text. And no proof can say which rule writes best: that depends on the task.
#
# ## The filters for a batch: `Sampler`
#
# This section holds no new idea, and you may skim it. It puts our three functions into
# the package, as one class that works on a whole batch at once, which is much quicker
# than writing its samples one after another.
#
# For that it must do without our loops over the tokens. Top-k needs none, since `topk`
# gives the $k$ largest entries of each row, in order, together with their ids. For
# top-p, we add up for each token the probabilities that are ranked above it: 0, 0.4,
# 0.7 and 0.9. We keep the token if that sum is below the share, 0.8. `cumsum` makes a
# running total that includes the token itself, so we subtract the token's own
# probability.

# %%
before = four.cumsum(dim=-1) - four
print(before)
print(before < 0.8)

# %% [markdown]
# A draw from such a short list gives a place in the list, and we need the id that
# stands there. `gather` looks it up. It is given a dimension, and for each row the place
# along that dimension to take. Its opposite, `scatter`, puts values into such places.

# %%
shortlists = torch.tensor([[10, 11, 12], [20, 21, 22]])
places = torch.tensor([[2], [0]])
print(shortlists.gather(1, places))

# %% [markdown]
# The folded cell turns an impossible setting into a clear error message.


# %% tags=["hide-input"]
# export: generation.interface
def check_count(name: str, value: int, least: int) -> None:
    """Refuse a count that is too small, or no whole number."""
    if not isinstance(value, Integral) or value < least:  # NumPy's integers will do
        raise ValueError(f"{name} must be an integer of at least {least}: {value!r}")


def check_filters(temperature: float, top_k: int | None, top_p: float | None) -> None:
    """Refuse settings with which no token could be drawn."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be 0 or more, not {temperature}")
    if top_k is not None:
        check_count("top_k", top_k, 1)
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")


# %% [markdown]
# `Sampler` is a dataclass, like the configuration of [chapter 8](08_one_file.ipynb).
# Python calls its `__post_init__` once the settings are stored, and its `__call__` when
# we use it as a function. A caller who wants the same draws again passes a
# `torch.Generator` with a seed of its own.
#
# `candidates` takes the top $k$ before it applies the temperature. The result is the
# same, since temperature does not change the order of the tokens, and there are far
# fewer numbers to work on. `.double()` makes them 64-bit floats, so that a very low
# temperature is safe. `.cpu()` and `.to(...)` move a tensor between the processor and a
# graphics card, and do nothing if you use no such card.

# %%
from dataclasses import dataclass


# %%
# export: generation.decoding
@dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p, then a draw. `None` turns a filter off."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        check_filters(self.temperature, self.top_k, self.top_p)

    def candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """(B, V) -> the probabilities after the filters (B, k), and their ids."""
        logits = logits.cpu()
        if self.temperature == 0 or self.top_k == 1:  # greedy: one certain candidate
            return torch.ones(len(logits), 1), logits.argmax(dim=-1, keepdim=True)
        vocab = logits.size(1)
        best, tokens = logits.topk(min(self.top_k or vocab, vocab))
        below_best = (best - best[:, :1]).double()  # the softmax ignores such a shift
        p = (below_best / self.temperature).softmax(dim=-1)
        if self.top_p is not None and self.top_p < 1:
            before = p.cumsum(dim=-1) - p  # the probability of all likelier tokens
            needed = before < self.top_p * (1 - 1e-6)  # so that 0.4 + 0.3 reaches 0.7
            p = p * needed
        return p / p.sum(dim=-1, keepdim=True), tokens

    def distribution(self, logits: Tensor) -> Tensor:
        """(B, V) -> the probability with which each id would be drawn: (B, V)."""
        p, tokens = self.candidates(logits)
        return torch.zeros(logits.shape).scatter(1, tokens, p.float())

    def __call__(self, logits: Tensor) -> Tensor:
        """(B, V) -> one drawn token for each row: (B,)."""
        p, tokens = self.candidates(logits)
        if tokens.size(1) == 1:  # there is nothing to draw
            return tokens[:, 0]
        p = p.to(self.generator.device) if self.generator else p
        place = torch.multinomial(p, 1, generator=self.generator)  # (B, 1)
        return tokens.gather(1, place.cpu())[:, 0]


# %% [markdown]
# The package proves it on our four probabilities. The last case uses all three
# settings. The temperature gives 16, 9, 4 and 1 parts, top-k drops the last, and then
# the first two are 25 parts in 29, which is past 0.85.


# %%
# export: proofs.decoding
def sampling_filters() -> Proof:
    """Each filter, on four probabilities that can be worked out by hand."""
    logits = torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log()
    by_hand = {
        Sampler(top_p=0.8): [4, 3, 2, 0],
        Sampler(top_k=2): [4, 3, 0, 0],
        Sampler(temperature=0.5): [16, 9, 4, 1],
        Sampler(temperature=0.5, top_k=3, top_p=0.85): [16, 9, 0, 0],
    }
    got = torch.cat([sampler.distribution(logits) for sampler in by_hand])
    expected = torch.tensor(list(by_hand.values()))
    error = gap(got, expected / expected.sum(dim=1, keepdim=True))
    return within("sampling filters", error, 1e-6, "a filter keeps the wrong tokens")


# %% [markdown]
# And on your GPT it must give what our three functions give, one after another.

# %%
plain = keep_top_p(keep_top_k(with_temperature(following, 1.5), k=20), share=0.9)
sampler = Sampler(temperature=1.5, top_k=20, top_p=0.9)
error = gap(sampler.distribution(following.log()[None])[0], plain)
same = within("same as the plain", error, 1e-5, "the two versions differ")
require(sampling_filters(), same)

# %% [markdown]
# ## Recap
#
# - Decoding is a loop: predict, choose a token, append it. The rule for choosing is no
#   part of the model.
# - Greedy decoding is repeatable, but goes round in circles. Sampling gives variety,
#   and temperature, top-k and top-p keep it from wandering.
# - Beam search looks for the likeliest whole text, by adding log-probabilities. The
#   length penalty lets it compare texts that reach `eos` at different lengths.
# - Our loop reads the whole text again for every new token. The [next
#   chapter](10_cache.ipynb) saves that work, with a cache.
#
# New terms: [decoding strategy](../book/manual/glossary.md#decoding-strategy),
# [prompt](../book/manual/glossary.md#prompt),
# [autoregressive](../book/manual/glossary.md#autoregressive),
# [greedy decoding](../book/manual/glossary.md#greedy-decoding),
# [temperature](../book/manual/glossary.md#temperature),
# [top-k](../book/manual/glossary.md#top-k), [top-p](../book/manual/glossary.md#top-p),
# [log-probability](../book/manual/glossary.md#log-probability),
# [beam search](../book/manual/glossary.md#beam-search),
# [end token](../book/manual/glossary.md#end-token),
# [length penalty](../book/manual/glossary.md#length-penalty).
#
# ## Exercises
#
# **1.** *Min-p* sampling keeps every token that is at least `share` times as likely as
# the likeliest. Write `keep_min_p(p, share)`, which returns probabilities that add up
# to 1. Call `check_min_p(keep_min_p)`, and then try it in `generate`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_min_p(keep_min_p: Callable) -> None:
    for p, share, wanted in [
        ([0.15, 0.5, 0.3, 0.05], 0.5, [0, 0.625, 0.375, 0]),
        ([0.1, 0.2, 0.3, 0.4], 0.3, [0, 2 / 9, 3 / 9, 4 / 9]),
        ([0.9, 0.06, 0.04], 0.1, [1, 0, 0]),
        ([0.25, 0.5, 0.25], 0.5, [0.25, 0.5, 0.25]),
    ]:
        expect(f"keep_min_p({p}, {share})", keep_min_p(torch.tensor(p), share), wanted)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_keep_min_p(p: Tensor, share: float) -> Tensor:
    kept = torch.where(p >= share * p.max(), p, 0)
    return kept / kept.sum()


check_min_p(our_keep_min_p)

# %% [markdown]
# **2.** A rule can also hold the model to a constraint that it knows nothing about.
# Write `without_e(p)`, a rule for `generate` that takes the likeliest token whose
# spelling has no `e` or `E` in it. The ids are the numbers below
# `model.config.vocab`. Call `check_no_e(without_e)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_no_e(without_e: Callable) -> None:
    for text in ("And the king said unto", "And it came to", "out of the land of"):
        p = next_probabilities(tokenizer.encode(text))
        ranked = [tokenizer.decode([i]) for i in p.argsort(descending=True).tolist()]
        wanted = next(token for token in ranked if "e" not in token.lower())
        got = tokenizer.decode([int(without_e(p))])
        expect(f"the token chosen after {text!r}", got, wanted)
    print_text(generate(lambda p: int(without_e(p)), count=20))


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
our_spellings = [tokenizer.decode([token]) for token in range(model.config.vocab)]
our_allowed = torch.tensor(["e" not in token.lower() for token in our_spellings])


def our_without_e(p: Tensor) -> int:
    return likeliest(p * our_allowed)


check_no_e(our_without_e)

# %% [markdown]
# **3.** Measure the going round in circles. An n-gram is `n` neighbouring tokens. Write
# `repetition(ids, n)`: of all the n-grams in a list, the share that have occurred
# earlier in it. In `[1, 2, 1, 2, 1]`, two of the four pairs have. Call
# `check_repetition(repetition)`. Then, with `n=4`, compare greedy decoding with
# sampling. For a baseline, measure some passages of `bible`.

# %%
from solomon.text.corpus import default_corpus

bible = tokenizer.encode(default_corpus()[-50_000:])


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_repetition(repetition: Callable) -> None:
    for ids, n, wanted in [
        ([1, 2, 3, 4], 2, 0),
        ([1, 2, 1, 2, 1], 2, 2 / 4),
        ([7, 7, 7, 7, 7, 7], 3, 3 / 4),
        ([1, 2, 3, 2, 1], 2, 0),
        ([1, 2, 3, 2, 1], 1, 2 / 5),
    ]:
        expect(f"repetition({ids}, {n})", repetition(list(ids), n), wanted)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_repetition(ids: list[int], n: int) -> float:
    n_grams = [tuple(ids[start : start + n]) for start in range(len(ids) - n + 1)]
    return 1 - len(set(n_grams)) / len(n_grams)


check_repetition(our_repetition)
torch.manual_seed(0)
our_passages = [bible[start : start + 75] for start in range(0, 7500, 75)]
our_mean = sum(our_repetition(passage, 4) for passage in our_passages) / 100
print(f"one greedy text  ≈{our_repetition(generate(likeliest, count=70), 4):.0%}")
print(f"one sampled text ≈{our_repetition(generate(draw, count=70), 4):.0%}")
print(f"100 real passages {our_mean:.0%}")
