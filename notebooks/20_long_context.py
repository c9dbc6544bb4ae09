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
# # 20. Long context: how does a model read past its window?
#
# The trained model that comes with this book has a window of 256 tokens, which is about
# half a page. Today's LLMs read a hundred thousand tokens at once, which is a whole
# novel. Two things stand in the way of simply handing a model more text.
#
# The first is that it gets worse. [Chapter 16](16_experiments.ipynb) found that even a
# model with RoPE predicts less well on sequences longer than those of its training.
# That chapter also tried a cure on a small puzzle. Here we look more closely at the
# cause, and mend the book's own model, without changing a weight.
#
# The second is memory, since the KV cache grows with every token. We build two kinds of
# attention whose memory does not grow, and measure what each gives up in return.

# %% mystnb={"code_prompt_hide": "Hide the book's helpers", "code_prompt_show": "Show the book's helpers"} tags=["hide-input"]
# The book's helpers. The first keeps PyTorch's pace while another program is busy.
import book.helpers.threads  # noqa: F401

from book.helpers.exercises import exercise, expect
from book.helpers.figures import GREY, diagram, figure, log_scale, show
from book.helpers.page import mark, must_fail, say, table
from book.helpers.records import read_runs
from book.helpers.specimen import trained
from book.helpers.sweeps import Sweep

# %% [markdown]
# From earlier chapters we take attention, RoPE, the KV cache, and their proofs. To save
# time we also borrow `fuse` from [chapter 29](29_speed.ipynb). It makes a copy of a
# model, and the copy computes the same results faster.

# %%
import copy
import math
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from solomon.proofs.attention import random_input
from solomon.proofs.cache import cache_equivalence, stepper
from solomon.proofs.causality import movement_of, random_ids
from solomon.proofs.verdict import Proof, gap, require, within
from solomon.text.corpus import default_corpus
from solomon.text.splits import hold_out
from solomon.tools.fuse.fusing import fuse
from solomon.transformer.attention import attention, subsequent_mask
from solomon.transformer.cache import KVCache, LayerCache
from solomon.transformer.model import SolomonLM
from solomon.transformer.positions import Rotary, angles

# %% [markdown]
# ## Reading past the window
#
# Recall the clock of [chapter 5](05_positions.ipynb). RoPE treats each pair of channels
# in a query or a key as a hand, and turns it by a fixed angle for each position. We
# called that angle the hand's speed. Its usual name is its *frequency*. The book's
# model has heads of 32 channels, and so 16 hands. A hand starts from an angle of 0, so
# its frequency is its angle at position 1.

# %%
WINDOW = 256  # the length of the sequences that the model was trained on
LONG = 4 * WINDOW  # the length that we want it to read
FREQUENCIES = angles(length=2, width=32)[1]  # in radians for each token: (16,)

bible_model, tokenizer = trained()
assert bible_model.max_len == WINDOW

# %% [markdown]
# The model refuses a longer sequence, because its `Rotary` has sines and cosines for
# only 256 positions. But those come from a formula, and are not weights, so we can make
# more. `AnyRotary` is a `Rotary` for whichever frequencies we give it. `lengthened`
# swaps one into a copy of the model.


# %%
class AnyRotary(Rotary):
    """RoPE with these frequencies, one for each pair of channels."""

    def __init__(self, frequencies: Tensor, max_len: int) -> None:
        super().__init__(2 * len(frequencies), max_len)
        turned = torch.outer(torch.arange(max_len), frequencies)  # (max_len, hands)
        self.cos = turned.cos().float()
        self.sin = turned.sin().float()


def lengthened(frequencies: Tensor) -> SolomonLM:
    """The book's model, with these frequencies and room for LONG tokens."""
    model = copy.deepcopy(bible_model)
    model.rotary = AnyRotary(frequencies, LONG)
    model.max_len = LONG
    return model


# %% [markdown]
# To test it we take twelve passages of 1,024 tokens, spread evenly through the
# validation text, and find the loss on each of their tokens. Nothing is trained here,
# so there are no seeds to vary. Instead we deal the passages into three samples of
# four, and trust a difference only if all three samples show it.

# %%
_, validation_text = hold_out(default_corpus())
validation_ids = torch.tensor(tokenizer.encode(str(validation_text)))
starts = torch.arange(12) * (len(validation_ids) // 12)
passages = torch.stack([validation_ids[start : start + LONG + 1] for start in starts])


@torch.no_grad()
def token_bits(model: SolomonLM, at_once: int = LONG) -> Tensor:
    """The loss on every token, reading so many at once: (3 samples, 4, LONG)."""
    inputs = passages[:, :-1].reshape(-1, at_once)
    targets = passages[:, 1:].reshape(-1, at_once)
    fast = fuse(model)
    nats = []
    for ids, next_ids in zip(inputs, targets):
        log_probs = fast(ids[None])[0]  # (at_once, vocab)
        nats.append(F.nll_loss(log_probs, next_ids, reduction="none"))
    return torch.cat(nats).view(3, 4, LONG) / math.log(2)


# %% [markdown]
# Our baseline cuts each passage into four pieces of 256 tokens, and reads each in a
# fresh window, with no memory of the piece before. Reading the passage whole gives the
# model more context than that, so it ought to do at least as well. `report` prints each
# sample's loss on the last 256 tokens, in bits per token.


# %%
def at_the_end(bits: Tensor) -> Tensor:
    """Each sample's mean loss on the last WINDOW tokens of its passages: (3,)."""
    return bits[:, :, -WINDOW:].mean(dim=(1, 2))


def report(results: dict[str, Tensor]) -> None:
    print(" " * 16, "bits per token in each sample")
    for name, bits in results.items():
        print(f"{name:<16}", *(f"≈{loss:.2f}" for loss in at_the_end(bits)))


def beats(one: Tensor, other: Tensor) -> bool:
    """Whether the first has the lower loss at the end, in every sample."""
    return bool((at_the_end(one) < at_the_end(other)).all())


fresh = token_bits(bible_model, at_once=WINDOW)
unchanged = token_bits(lengthened(FREQUENCIES))
report({"fresh windows": fresh, "read whole": unchanged})
assert beats(fresh, unchanged)

# %% [markdown]
# Some passages are harder than others, so compare the numbers within each column. In
# all three, the extra context has done harm.
#
# ## Why RoPE fails: angles that training never met
#
# With RoPE, an attention score depends on the positions of a query and a key only
# through their distance. At a distance of $d$, each hand of the query has been turned
# further than the key's by $d$ times its frequency. In training, $d$ was always less
# than 256. Let us see how far round the dial that took each hand. A whole turn is
# $2\pi$ radians.

# %%
turns = WINDOW * FREQUENCIES / (2 * math.pi)
print("hand  frequency  turns in 256 tokens")
for hand in (0, 3, 6, 7, 9, 12, 15):
    print(f"{hand:4} {FREQUENCIES[hand]:10.4f} {turns[hand]:8.2f}")

# %% [markdown]
# Hands 0 to 6 went all the way round at least once, and we call them the *fast* hands.
# The model has seen each of them point in every direction, so a longer distance brings
# them to no new angle. Hands 7 to 15 never completed a turn, and we call them the
# *slow* hands. The model has seen only a part of their dials. The diagram shows one
# hand of each kind, and its last row shows the cure that we shall try.

# %% tags=["remove-input"]
diagram("unseen_angles")

# %% [markdown]
# Take hand 9, and suppose that a query and a key both have it pointing the same way,
# with a length of 1, before they are turned. Its part of their dot product is then the
# cosine of the angle between them.
#
# | Distance | Angle | Its part of the score |
# |--:|--:|--:|
# | 0 | 0° | 1.00 |
# | 100 | 32° | 0.85 |
# | 255 | 82° | 0.14 |
# | 1,023 | 330° | 0.86 |
#
# Within the window, this part falls steadily with the distance. So a head can use it to
# prefer near keys to far ones, and training never shows that to be a mistake. But a key
# that is 1,023 tokens back now gets as much from this hand as one that is 100 back.
# Each slow hand comes round again at a distance of its own. Hand 8, with a frequency of
# 0.01, does so at 628 tokens. So far keys should begin to take attention from the near
# ones. To see whether they do, we let the model read one passage, and add up the
# attention weight that its last 256 queries give to keys at each range of distances.


# %%
@torch.no_grad()
def attention_by_distance(frequencies: Tensor) -> None:
    model = lengthened(frequencies)
    model(passages[:1, :LONG])  # each attention keeps its latest weights in `.attn`
    layers = [layer.self_attn.attn[0, :, -WINDOW:] for layer in model.decoder.layers]
    weights = torch.cat(layers).mean(dim=0)  # over all the heads: (WINDOW, LONG)
    position = torch.arange(LONG)
    distance = position[-WINDOW:, None] - position[None, :]
    for nearest in range(0, LONG, WINDOW):
        in_range = (nearest <= distance) & (distance < nearest + WINDOW)
        share = weights[in_range].sum() / WINDOW
        print(f"{nearest:3} to {nearest + WINDOW - 1:4} tokens back: ≈{share:.0%}")


attention_by_distance(FREQUENCIES)

# %% [markdown]
# In training, all of the attention went to the first of these ranges. Now most of it
# goes elsewhere. And it does not fade steadily with distance, since the third range
# gets more than the second. (The last range runs into the start of the passage, so on
# average it has only half as many keys in it.)
#
# ## Frequency scaling

# %% tags=["remove-input"]
mark("frequency_scaling")

# %% [markdown]
# If the trouble is new angles, we can avoid them by turning the hands more slowly. This
# is called *frequency scaling*, or RoPE scaling.
#
# The simplest kind divides every frequency by 4, the factor by which the text has
# grown. Position 1,000 then gets the angles that position 250 had, and position 1,001
# those of "position 250.25". To *interpolate* is to fill in between known points, so
# this is called *position interpolation*
# ([Chen et al., 2023](https://arxiv.org/abs/2306.15595)).
#
# It has a price. The model tells "one token back" from "two tokens back" by its fast
# hands. With those slowed, a token that is four places back looks as the previous token
# used to. Yet by our explanation the fast hands were never the trouble. So the second
# kind slows only the slow hands, and leaves the fast ones alone. As a control, we also
# try the opposite, and slow only the fast hands. If our explanation is right, that
# should be no help.


# %%
def scalings(frequencies: Tensor, window: int, factor: float) -> dict[str, Tensor]:
    """Three ways to slow the hands of a model that was trained with this window."""
    turns = window * frequencies / (2 * math.pi)
    is_slow = turns < 1
    slowed = frequencies / factor
    return {
        "all slowed": slowed,  # position interpolation
        "slow ones slowed": torch.where(is_slow, slowed, frequencies),
        "fast ones slowed": torch.where(is_slow, frequencies, slowed),  # the control
    }


scaled = scalings(FREQUENCIES, WINDOW, factor=4)
on_text = {"unchanged": unchanged}
for name, frequencies in scaled.items():
    on_text[name] = token_bits(lengthened(frequencies))
report({"fresh windows": fresh} | on_text)

assert beats(on_text["slow ones slowed"], unchanged)
assert beats(unchanged, on_text["fast ones slowed"])
assert beats(unchanged, on_text["all slowed"])

# %% [markdown]
# **Slowing the slow hands lowers the loss in all three samples, to about that of a
# fresh window. Slowing the fast hands raises it.** With the slow hands slowed, most of
# the attention also returns to the near keys.

# %%
attention_by_distance(scaled["slow ones slowed"])

# %% [markdown]
# The figure follows the loss along the passages, a quarter at a time. It shows how far
# each model is above the baseline on the same tokens, so lower is better.

# %% tags=["hide-input"]
axes = figure(height=3.2)
for name, bits in on_text.items():
    by_quarter = (bits - fresh).view(12, 4, WINDOW).mean(dim=(0, 2))
    axes.plot(range(4), by_quarter, marker="o", markersize=4, label=name)
axes.axhline(0, color=GREY, linewidth=1, zorder=0)
axes.set_xticks(range(4), ["0–255", "256–511", "512–767", "768–1,023"])
axes.set(xlabel="position", ylabel="bits per token,\nabove a fresh window")
axes.figure.legend(loc="outside upper center", ncols=2, columnspacing=1)
show(
    axes,
    "The unchanged model is level with the baseline for two quarters, and then rises above it. With the slow hands slowed it stays near the baseline throughout. With all the hands slowed, or only the fast ones, it is about 0.4 bits worse from the first quarter on.",
)

# %% [markdown]
# The unchanged model does as well as the baseline up to position 511, which is twice
# its window, and then gets worse. The two models whose fast hands were slowed are worse
# from the very first quarter, where no distance is new. Muddling the near distances
# costs them about 0.4 bits a token. The new angles cost the unchanged model less than
# 0.2, even in the last quarter. So here position interpolation loses more than it
# saves. Its inventors therefore trained their models a little more after the change,
# for up to a thousand steps.
#
# ### Proof: no angle is new
#
# The promise of frequency scaling is that, at any distance up to 1,023, every hand
# points nearly where it pointed at some distance in training. The proof compares every
# new angle with every old one. Angles that differ by whole turns are the same, so we
# take the cosine of each difference, and then `acos`, which turns a cosine back into an
# angle between 0 and $\pi$. `amin` takes the smallest in each row, which is how far
# that new angle lies from the nearest old one. Training met only 256 angles of each
# hand, with small gaps between them, so we allow a tenth of a radian.


# %%
def familiar_angles(frequencies: Tensor) -> Proof:
    to_nearest = []
    for old_frequency, new_frequency in zip(FREQUENCIES, frequencies):
        old = torch.arange(WINDOW) * old_frequency
        new = torch.arange(LONG) * new_frequency
        apart = (new[:, None] - old[None, :]).cos().acos()  # (LONG, WINDOW)
        to_nearest.append(apart.amin(dim=1).max().item())  # this hand's strangest angle
    worst = max(to_nearest)
    diagnosis = f"hand {to_nearest.index(worst)} reaches an angle that is new"
    return within("familiar angles", worst, 0.1, diagnosis)


require(familiar_angles(scaled["all slowed"]))
require(familiar_angles(scaled["slow ones slowed"]))

# %% [markdown]
# Both kinds pass, though one of them raised the loss. The proof shows only that the
# angles are familiar, and not that they still mean the same distances.
#
# The likely bug is to forget the $2\pi$, and so to count radians where we meant turns.
# Hands 7, 8 and 9 are then taken for fast ones. Most of the slow hands are still
# slowed, and no error is raised.

# %%
is_slow = WINDOW * FREQUENCIES < 1  # the bug: less than one radian, and not one turn
must_fail(familiar_angles(torch.where(is_slow, FREQUENCIES / 4, FREQUENCIES)))

# %% [markdown]
# ## A task that needs a long context
#
# So far we have only stopped the long context from doing harm. The next word of the
# Bible seldom depends on a word that is a thousand tokens back, so that test cannot
# tell us whether a model is able to *use* one. For that we need a synthetic task.
#
# In *associative recall*, a sequence begins with some facts, each of which gives a name
# a random digit. Then come some blanks. At the end, the names come again in another
# order, as questions, and the model must give each one's digit. The facts are new in
# every sequence, so they can only be fetched from the context.
#
# To keep the model small, a fact takes one position, which holds both a name and a
# digit. A question has a name and no digit, and a blank has neither.

# %%
# export: book.workshop.recall
NAMES = 100
NO_NAME = NAMES  # the id after the last name
NO_DIGIT = 10


def recall_batch(batch_size: int, facts: int, length: int) -> tuple[Tensor, ...]:
    """The names (B, length), the digits (B, length), and the answers (B, facts)."""
    chosen = torch.stack([torch.randperm(NAMES)[:facts] for _ in range(batch_size)])
    their_digits = torch.randint(10, (batch_size, facts))
    order = torch.randperm(facts)  # in which they are asked for

    names = torch.full((batch_size, length), NO_NAME)
    digits = torch.full((batch_size, length), NO_DIGIT)
    names[:, :facts] = chosen
    digits[:, :facts] = their_digits
    names[:, -facts:] = chosen[:, order]
    return names, digits, their_digits[:, order]


# %%
torch.manual_seed(3)
names, digits, answers = recall_batch(batch_size=1, facts=3, length=9)
print("names:  ", *(" -" if n == NO_NAME else f"{n:2}" for n in names[0]))
print("digits: ", *(" -" if d == NO_DIGIT else f"{d:2}" for d in digits[0]))
print("answers:", answers[0].tolist())

# %% [markdown]
# The first question is the name 42, which the second fact gave the digit 3.
#
# The model is a single head, like that of [chapter 4](04_attention.ipynb). Each
# position's vector is the embedding of its name plus that of its digit. To solve the
# task, the head must learn to make queries and keys from the names, and values from the
# digits. We hand it its attention as a function, `attend`, so that we can try other
# kinds later. It has no positions until we give it a `rotary`.

# %%
# export: book.workshop.recall
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # query, key, value -> output


def softmax_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The causal attention that we have used all along."""
    output, _ = attention(query, key, value, subsequent_mask(query.size(1)))
    return output


class RecallModel(nn.Module):
    def __init__(self, attend: Attend, d_k: int) -> None:
        super().__init__()
        self.attend = attend
        self.embed_name = nn.Embedding(NAMES + 1, 32)
        self.embed_digit = nn.Embedding(10 + 1, 32)
        self.to_query = nn.Linear(32, d_k)
        self.to_key = nn.Linear(32, d_k)
        self.to_value = nn.Linear(32, d_k)
        self.rotary: nn.Module = nn.Identity()
        self.to_logits = nn.Linear(d_k, 10)

    def forward(self, names: Tensor, digits: Tensor) -> Tensor:
        """(B, T) and (B, T) -> a logit for each digit (B, T, 10)."""
        x = self.embed_name(names) + self.embed_digit(digits)
        query = self.rotary(self.to_query(x))  # (B, T, d_k)
        key = self.rotary(self.to_key(x))
        return self.to_logits(self.attend(query, key, self.to_value(x)))


# %% [markdown]
# We train it in the usual loop, on sequences of 64 positions with anything from 2 to 32
# facts. Only the questions count in the loss. `recall` measures the accuracy on new
# sequences, where guessing would get 10%.


# %%
# export: book.workshop.recall
def train_recall(model: RecallModel, lr: float = 0.02, steps: int = 300) -> None:
    optimiser = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(steps):
        facts = int(torch.randint(2, 33, ()))
        names, digits, answers = recall_batch(16, facts, length=64)
        logits = model(names, digits)[:, -facts:]  # at the questions: (B, facts, 10)
        loss = F.cross_entropy(logits.flatten(0, 1), answers.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


@torch.no_grad()
def recall(model: RecallModel, facts: int, length: int) -> float:
    """The share of the questions that the model gets right."""
    names, digits, answers = recall_batch(512 // facts, facts, length)
    guesses = model(names, digits)[:, -facts:].argmax(dim=-1)
    return (guesses == answers).float().mean().item()


# %% [markdown]
# Now we repeat our experiment, with three seeds. Each model has RoPE, and is trained at
# a length of 64. Then we ask it about eight facts at a length of 256, with each set of
# frequencies in turn. With this shorter window, a hand is slow if it makes less than
# one turn in 64 tokens.

# %%
at_256 = {"unchanged": FREQUENCIES} | scalings(FREQUENCIES, window=64, factor=4)
at_64 = []
recalled = {name: [] for name in at_256}
for seed in range(3):
    torch.manual_seed(seed)
    model = RecallModel(softmax_attention, d_k=32)
    model.rotary = AnyRotary(FREQUENCIES, max_len=64)
    train_recall(model)
    at_64.append(recall(model, facts=8, length=64))
    for name, frequencies in at_256.items():
        model.rotary = AnyRotary(frequencies, max_len=256)
        recalled[name].append(recall(model, facts=8, length=256))

print(" " * 24, "accuracy with each seed")
print("at  64, as trained      ", *(f"≈{share:.0%}" for share in at_64))
for name, shares in recalled.items():
    print(f"at 256, {name:<16}", *(f"≈{share:.0%}" for share in shares))
cured = recalled["all slowed"] + recalled["slow ones slowed"]
not_cured = recalled["unchanged"] + recalled["fast ones slowed"]
assert min(cured) > 0.9 > max(not_cured)

# %% [markdown]
# **At four times its trained length, the model gets about half of the answers wrong.
# Both kinds of frequency scaling bring nearly all of them back, with no more
# training.** Slowing all the hands does no harm here, because this task never
# needs to tell one near distance from another. But slowing the fast hands alone is no
# help, so it is the slow hands that matter.
#
# Tests like this are run on real LLMs too. One fact is hidden in a long text and asked
# for at the end, which is known as finding a *needle in a haystack*.
#
# ### The names in a model's configuration
#
# A model in the Hugging Face library comes with a file of settings, `config.json`. The
# entry `rope_theta` is the 10,000 in the formula for the frequencies, which is called
# the *base*. A larger base makes every hand but the first slower. The entry
# `rope_scaling`, or in newer files `rope_parameters`, holds a `factor`, which is our 4,
# and a `rope_type`.
#
# | `rope_type` | What it does |
# |---|---|
# | `linear` | Slows all the hands by the factor. This is position interpolation. |
# | `dynamic` | Raises the base as the text outgrows the window, so the slower a hand is, the more it is slowed. Raising the base is known as "NTK-aware" scaling. |
# | `llama3` | Slows the slow hands and leaves the fast ones, as we did, but passes gradually from one to the other. You will write it in the first exercise. |
# | `yarn` | Does much the same, and also enlarges the attention scores a little ([Peng et al., 2023](https://arxiv.org/abs/2309.00071)). |
#
# Llama 3.1 has a base of 500,000, the type `llama3` and a factor of 8. Its file gives
# the window that it was first trained with, 8,192, as
# `original_max_position_embeddings`. Its `max_position_embeddings`, which is our
# `max_len`, is 131,072. That is 16 times the first window, and so more than the factor.
# Its makers did not rely on scaling alone, but also trained it further, on longer and
# longer texts.
#
# ## What a long context costs
#
# Suppose that we use all of those 131,072 tokens. [Chapter 19](19_llama.ipynb) worked
# out the size of a KV cache: a key and a value for each token, in each key-value head
# of each layer. The smallest Llama 3.1 has 32 layers, each with 8 key-value heads of
# 128 channels, and is run with two bytes to a number.

# %%
bytes_per_token = 2 * 32 * 8 * 128 * 2
for tokens in (4096, 32_768, 131_072):
    print(f"{tokens:7,} tokens: {tokens * bytes_per_token / 1e9:4.1f} GB")

# %% [markdown]
# The model's eight billion weights take 16 GB. So at full length, the cache of one text
# is larger than the model itself, even with grouped-query attention. A computer that
# serves ten people needs the weights once, but ten caches. And to write each new token,
# attention has to read the whole cache, so a long text is slow as well as large.
#
# Frequency scaling does nothing about this. To stop the cache from growing, a model has
# to forget something. It can drop the oldest tokens, or it can merge all the tokens
# into one summary. We take these in turn.
#
# ## Sliding-window attention

# %% tags=["remove-input"]
mark("sliding_window_attention")

# %% [markdown]
# In *sliding-window attention*, each query sees only the latest few keys, its own
# included. We call their number the *span*. The text may be as long as we like, but no
# query ever meets a distance as great as the span. So if the span is the window that
# the model was trained with, RoPE has no new angles either. The paper suggests such a
# restriction in its section 4. The first Mistral model
# ([Jiang et al., 2023](https://arxiv.org/abs/2310.06825)) has a span of 4,096, which
# its configuration calls `sliding_window`.
#
# This is not the sliding window of [chapter 10](10_cache.ipynb), though the names are
# so alike. That one is a way of *decoding*: the model is left as it is, and we cut the
# text short and have it read the rest again. This one is a *mask* inside the model. The
# text is never cut, and no token is read twice. The two give different results, since
# here a key in a later layer still holds something of tokens that have left the span.

# %% tags=["remove-input"]
diagram("rolling_cache")

# %% [markdown]
# You made this mask in an exercise of [chapter 4](04_attention.ipynb). Here we narrow a
# mask that we are given, since with a cache it has more keys than queries. The queries
# are then the last of the tokens.


# %%
# export: book.workshop.recall
def narrowed(mask: Tensor, span: int) -> Tensor:
    """A causal mask (1, T, S), less the keys that are `span` or more tokens back."""
    _, queries, keys = mask.shape
    key_position = torch.arange(keys)
    query_position = key_position[-queries:]
    distance = query_position[:, None] - key_position[None, :]  # (T, S)
    return mask & (distance < span)


# %%
print(narrowed(subsequent_mask(6), span=3).int())

# %% [markdown]
# ### The rolling cache
#
# The mask alone saves nothing, because the hidden keys are still stored. But once a key
# has left the span, no later query will see it, so we can throw it away. The next token
# needs only the `span - 1` keys and values before its own. A cache that keeps just
# those is called a *rolling cache*.
#
# Ours is the `LayerCache` of [chapter 10](10_cache.ipynb), with two differences. It
# trims what it stores. And its `length`, from which the model takes the position of the
# next token, must count every token that has been read, and not only those that it
# still holds.


# %%
class RollingCache(LayerCache):
    """One layer's keys and values, for the latest `span - 1` tokens."""

    def __init__(self, span: int) -> None:
        super().__init__()
        self.span = span

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stored keys and values with the new ones, and keep the latest."""
        tokens_read = self.length + keys.size(2)
        keys, values = super().extend(keys, values)  # (B, h, stored + T, d_k)
        too_old = max(0, keys.size(2) - (self.span - 1))
        self.keys = keys[:, :, too_old:].clone()  # a mere slice would hold on to it all
        self.values = values[:, :, too_old:].clone()
        self.length = tokens_read
        return keys, values


# %% [markdown]
# The model makes a mask with a column for every token so far. `WindowedAttention` wraps
# a layer's attention, narrows that mask, and drops the columns of the keys that the
# cache has thrown away. With a span of 3, token 5 gets a mask of six columns, but only
# keys 3, 4 and 5 are there, so we keep the last three. `with_span` puts that wrapper
# into every layer, and tells the model to make its caches of the rolling kind. (Our
# table of angles still ends at 1,024. To read without limit, a model works out each
# angle when it needs it.)


# %%
class WindowedAttention(nn.Module):
    def __init__(self, inner: nn.Module, span: int) -> None:
        super().__init__()
        self.inner = inner
        self.span = span

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **rest: Callable
    ) -> Tensor:
        """`rest` holds the model's `rotate` and `remember`, which we pass on."""
        mask = narrowed(mask, self.span)  # (1, T, S)
        most_keys = self.span - 1 + query.size(1)  # the stored ones, and the new ones
        return self.inner(query, key, value, mask[:, :, -most_keys:], **rest)


def with_span(span: int, cache_class: type = RollingCache) -> SolomonLM:
    """The book's model, with sliding-window attention and its own frequencies."""
    model = lengthened(FREQUENCIES)
    for layer in model.decoder.layers:
        layer.self_attn = WindowedAttention(layer.self_attn, span)

    def rolling(layers: int) -> KVCache:
        cache = KVCache(layers)
        cache.layers = [cache_class(span) for _ in range(layers)]
        return cache

    model.cache_type = rolling  # which `new_cache` calls
    return model


# %%
windowed = token_bits(with_span(WINDOW))
report({"fresh windows": fresh, "unchanged": unchanged, "a span of 256": windowed})
assert beats(windowed, unchanged) and beats(windowed, fresh)

# %% [markdown]
# **With a span of 256, the model reads 1,024 tokens better than it does unchanged, in
# all three samples.** It even beats the fresh windows a little. The first tokens of a
# fresh window have almost no context, while here every token has a full span.
#
# Now for the memory. We give the model a passage in four pieces, and count the bytes in
# its cache after each.

# %%
for name, model in [("ordinary", lengthened(FREQUENCIES)), ("rolling", with_span(256))]:
    cache = model.new_cache()
    megabytes = []
    for piece in passages[:1, :LONG].split(256, dim=1):
        with torch.no_grad():
            model.log_probs(piece, cache)
        size = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        megabytes.append(f"{size / 1e6:.1f}")
    print(f"{name:<9}", ", ".join(megabytes), "MB")

# %% [markdown]
# Mistral stores as many bytes for each token as the Llama above. But its cache stops
# growing at 4,096 tokens, which we found to be about half a gigabyte.
#
# ### Proof: the rolling cache equals the masked pass
#
# Throwing keys away should give just what hiding them gives. A plain pass hides them:
# it works out the score of every query with every key, and applies the narrowed mask.
# So the proof is the `cache_equivalence` of [chapter 10](10_cache.ipynb). We use a span
# of 4, so that a short text rolls the cache many times. We feed it one token at a time,
# and then in pieces, some shorter than the span and some longer.


# %%
def rolls_right(model: SolomonLM, sizes: tuple[int, ...]) -> Proof:
    return cache_equivalence(model, stepper(model), model.vocab, 24, sizes)


require(rolls_right(with_span(4), (1,)), rolls_right(with_span(4), (2, 7, 1)))

# %% [markdown]
# The bug is to let `length` be the number of keys that are stored, as it is in an
# ordinary cache. It then sticks at 3, and RoPE turns every later token as if it stood
# at position 3. All is well until the cache first drops a key, so a test with a text
# that is shorter than the span would never notice.


# %%
class StuckCache(RollingCache):
    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = super().extend(keys, values)
        self.length = self.keys.size(2)  # the bug
        return keys, values


must_fail(rolls_right(with_span(4, StuckCache), (1,)))

# %% [markdown]
# ### How far can it see?
#
# With a span of 4, a token sees itself and the three tokens before it. But in the
# second layer, the token three back already holds something of the token three before
# *it*. So each layer adds three to the reach, and our model's four layers should reach
# twelve tokens back. We change the token at position 0, and print a 1 for each position
# that moves, as in [chapter 4](04_attention.ipynb).

# %%
ids = random_ids(bible_model.vocab, length=16, rows=1)
moved = movement_of(with_span(4), ids, bible_model.vocab, where=torch.arange(16) == 0)
print((moved[0] > 0).int().tolist())

# %% [markdown]
# Positions 0 to 12 move, and the later ones do not. That is the most that can get
# through. A fact from beyond the span arrives only if the tokens between have passed it
# on, and they cannot know what will be asked. So many models mix the two kinds of
# layer: most have a sliding window, and a few see the whole text.
#
# ## Linear attention

# %% tags=["remove-input"]
mark("linear_attention")

# %% [markdown]
# The other way to forget is that of the recurrent layers of
# [chapter 15](15_recurrence.ipynb), which merge the whole past into a state of fixed
# size. One of their weaknesses was that they must be trained one token after another.
# [Katharopoulos et al. (2020)](https://arxiv.org/abs/2006.16236) showed that attention
# *without the softmax* can be worked out both ways: all at once for training, and with
# a state for writing.
#
# Let us do it by hand. Here are three keys, with values of one channel, and the query
# (3, 1). Each score is a dot product, as usual.
#
# | Key | Value | Score | Key × value |
# |--:|--:|--:|--:|
# | (1, 0) | 8 | 3 | (8, 0) |
# | (0, 1) | 16 | 1 | (0, 16) |
# | (1, 1) | 4 | 4 | (4, 4) |
# | sum: **(2, 2)** | | sum: 8 | sum: **(12, 20)** |
#
# In place of the softmax, we simply divide each score by the sum of the scores. The
# weights are 3/8, 1/8 and 4/8, so the weighted average of the values is
# (24 + 16 + 16) / 8 = 56 / 8 = 7.
#
# Now cover up all but the two sums in bold. The query's dot product with (12, 20) is
# 56, and with (2, 2) it is 8. We have the same 56 / 8, without looking at any single
# key or value! The reason is the school rule $qa + qb = q(a + b)$, which holds for dot
# products too. For a query $q$, with keys $k_s$ and values $v_s$:
#
# $$
# \frac{\sum_s (q \cdot k_s)\, v_s}{\sum_s q \cdot k_s}
# = \frac{q \cdot \sum_s k_s v_s}{q \cdot \sum_s k_s}
# $$
#
# The two sums on the right do not depend on the query. So we can keep them as the
# state, add each new token to them, and throw its key and value away. The softmax
# forbids this, because it raises $e$ to the power of each score, and $e^{qa} + e^{qb}$
# has no $q$ that can be taken outside.

# %% tags=["remove-input"]
diagram("linear_state")

# %% [markdown]
# Each token now takes the same work, however many came before it. So the work for a
# whole text grows in a straight line with its length, and not with its square, which is
# why this is called *linear attention*.
#
# The softmax did one more job, which was to make every weight positive. Without it, the
# scores might add up to zero, and we should be dividing by that. So we first make every
# channel of the queries and keys positive. The usual function for this gives $x + 1$
# when $x$ is above zero, and $e^x$ otherwise, and PyTorch has it as `F.elu(x) + 1`. In
# case a sum of scores is still rounded to zero, we add a tiny number to it.
#
# Here is the left side of the equation, for all the queries at once. It is called the
# *parallel form*. To hide a key, we now set its score to 0.


# %%
# export: book.workshop.recall
def positive(x: Tensor) -> Tensor:
    return F.elu(x) + 1


def linear_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The parallel form. The inputs and the output are all (B, T, d_k)."""
    scores = positive(query) @ positive(key).mT  # (B, T, T)
    scores = scores * subsequent_mask(query.size(1))
    weights = scores / (scores.sum(dim=-1, keepdim=True) + 1e-6)
    return weights @ value


# %% [markdown]
# The right side is the *recurrent form*. A real value has many channels, and each needs
# its own sum of key × value. So that sum is a matrix, with a row for each channel of
# the key and a column for each channel of the value. A token adds to it the
# multiplication table of its key and its value. The key (1, 2) and the value (3, 4) add
# the rows (3, 4) and (6, 8). In code, that is the matrix product of the key as a column
# and the value as a row.


# %%
def recurrent_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The recurrent form, which reads one token at a time."""
    batch_size, length, d_k = query.shape
    sum_of_products = torch.zeros(batch_size, d_k, d_k)  # these two are the state
    sum_of_keys = torch.zeros(batch_size, d_k, 1)
    outputs = []
    for t in range(length):
        q = positive(query[:, t, None, :])  # a row: (B, 1, d_k)
        k = positive(key[:, t, :, None])  # a column: (B, d_k, 1)
        v = value[:, t, None, :]  # a row
        sum_of_products = sum_of_products + k @ v
        sum_of_keys = sum_of_keys + k
        outputs.append(q @ sum_of_products / (q @ sum_of_keys + 1e-6))  # (B, 1, d_k)
    return torch.cat(outputs, dim=1)


# %% [markdown]
# ### Proof: the two forms agree
#
# The parallel form still makes a table of every query with every key, but it has no
# loop, so it suits training. The recurrent form needs no such table and no cache, so it
# suits writing. A model that is trained with one and writes with the other needs them
# to give the same outputs.


# %%
def forms_agree(parallel: Attend, recurrent: Attend) -> Proof:
    query, key, value = random_input(3, 2, 40, 8)  # each is (B, T, d_k)
    difference = gap(parallel(query, key, value), recurrent(query, key, value))
    return within(
        "two forms agree", difference, 1e-5, "it would not write as it trains"
    )


require(forms_agree(linear_attention, recurrent_attention))

# %% [markdown]
# A plausible bug is to exchange two lines of the parallel form, and apply the mask
# after the division. Every later token still gets a weight of zero, so the attention
# weights look causal. But the sum that we divided by included the scores of those later
# tokens, and so the future leaks in. The recurrent form cannot make that mistake, since
# it has not yet read them.


# %%
def masked_too_late(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = positive(query) @ positive(key).mT
    weights = scores / (scores.sum(dim=-1, keepdim=True) + 1e-6)
    weights = weights * subsequent_mask(query.size(1))
    return weights @ value


must_fail(forms_agree(masked_too_late, recurrent_attention))

# %% [markdown]
# ## What a fixed state gains and loses
#
# We return to associative recall, with heads of 16 channels and no positions. Softmax
# attention keeps 32 numbers for each token, a key and a value. Linear attention keeps
# 16 × 16 + 16 = 272 numbers in all, whether it has read ten tokens or a million. The
# fair rival for it is a sliding window with about as much memory, and a span of 8 takes
# 8 × 32 = 256 numbers.
#
# There are two tests. In the first, four facts lie far back, at the start of a sequence
# of 256. In the second, there are 32 facts in a sequence of 64.


# %%
# export: book.workshop.recall
def window_attention(query: Tensor, key: Tensor, value: Tensor, span: int) -> Tensor:
    mask = narrowed(subsequent_mask(query.size(1)), span)
    output, _ = attention(query, key, value, mask)
    return output


ATTENTIONS: dict[str, Attend] = {
    "softmax": softmax_attention,
    "window": partial(window_attention, span=8),
    "linear": linear_attention,
}

# %%
far = {}
many = {}
for name, attend in ATTENTIONS.items():
    torch.manual_seed(0)
    model = RecallModel(attend, d_k=16)
    train_recall(model)
    if name == "linear":
        model.attend = recurrent_attention  # so that it answers from its state alone
    far[name] = recall(model, facts=4, length=256)
    many[name] = recall(model, facts=32, length=64)
    print(f"{name:<8} 4 far facts: ≈{far[name]:.0%}   32 facts: ≈{many[name]:.0%}")
assert far["linear"] > 0.7 and far["window"] < 0.2
assert many["softmax"] > 0.9 and many["linear"] < 0.8

# %% [markdown]
# The window can only guess at the far facts, which left its span long before the
# questions came. (Our model has one layer, so nothing can pass them on.) It does no
# better with 32 facts, since only the first few questions have any facts within their
# span. Linear attention recalls most of the far facts, from a state of about the same
# size. But with 32 facts it gets many answers wrong, where softmax attention gets
# nearly all of them right.
#
# Perhaps it only needs another learning rate, or more training. So we also recorded a
# sweep for each kind, with three seeds at the best learning rate, as in
# [chapter 16](16_experiments.ipynb). We added a linear model that trains five times as
# long, and one with a wider head, which has a larger state. The table gives the range
# of the three seeds. The column Memory counts the numbers that each kind keeps after
# 256 tokens. The figure goes from few facts to many, and each of its marks is one seed.

# %% tags=["remove-input"]
runs = read_runs("recall")
FACTS = [2, 4, 8, 16, 32]
RECORDED = {
    "softmax": ("softmax", 16, 300, 256 * 2 * 16),
    "window of 8": ("window", 16, 300, 8 * 2 * 16),
    "linear": ("linear", 16, 300, 16 * 16 + 16),
    "linear, trained longer": ("linear", 16, 1500, 16 * 16 + 16),
    "linear, 64 channels": ("linear", 64, 300, 64 * 64 + 64),
}


def share_range(shares: list[float]) -> str:
    lowest, highest = f"{min(shares):.0%}", f"{max(shares):.0%}"
    return lowest if lowest == highest else f"{lowest} to {highest}"


by_facts = {}
far_facts = {}
most_facts = {}
rows = []
for label, (kind, d_k, steps, memory) in RECORDED.items():
    sweep = Sweep.of(runs, {"attention": kind, "d_k": d_k, "steps": steps}, "wrong")
    by_facts[label] = torch.tensor(sweep.at_best("right"))  # (seeds, FACTS)
    far_facts[label] = sweep.at_best("far")
    most_facts[label] = by_facts[label][:, -1].tolist()
    ranges = [share_range(far_facts[label]), share_range(most_facts[label])]
    rows.append([label, f"{memory:,}", *ranges])
table(["Attention", "Memory", "4 far facts", "32 facts"], rows)

axes = figure(height=3.2)
for label, marker in [("softmax", "o"), ("linear, 64 channels", "s"), ("linear", "^")]:
    [line] = axes.plot(FACTS, 100 * by_facts[label].mean(dim=0), label=label)
    axes.plot(FACTS, 100 * by_facts[label].T, marker, color=line.get_color(), alpha=0.5)
log_scale(axes, "x")
axes.set(xlabel="facts in a sequence of 64", xticks=FACTS, ylabel="% right")
axes.set(ylim=(0, 104))
axes.legend(loc="lower left")
show(
    axes,
    "Softmax attention stays near 100% from 2 facts to 32. Linear attention with 16 channels starts there too, and falls ever faster as facts are added. With 64 channels it slips only a little.",
)

assert min(far_facts["linear"]) > max(far_facts["window of 8"])
assert max(most_facts["linear, trained longer"]) < min(
    most_facts["linear, 64 channels"]
)
assert max(most_facts["linear, 64 channels"]) < min(most_facts["softmax"])
mean = {label: statistics.mean(shares) for label, shares in most_facts.items()}
say(
    f"""**What limits linear attention here is the number of facts, far more than their distance.** With 32 facts it is right {mean["linear"]:.0%} of the time, and five times the training brings that only to {mean["linear, trained longer"]:.0%}. The larger state brings it to {mean["linear, 64 channels"]:.0%}, against {mean["softmax"]:.0%} for softmax attention."""
)

# %% [markdown]
# The example by hand shows why. To fetch one value and nothing else, a query needs a
# score of zero with every other key. The query (1, 0) has that with the key (0, 1). But
# it cannot avoid the third key, (1, 1), and nor can any other query, since no channel
# may be negative. Two keys *overlap* when some channel is well above zero in both. With
# two channels there is room for only two keys that do not overlap, and with 16 channels
# for 16. We have 100 names, so their keys must overlap. The more facts the state holds,
# the more of the wrong values come back mixed with the right one. The blanks do little
# harm, because they all have the same key. The model can make that key nearly zero, and
# then they add almost nothing to the state. In real text, the words between the facts
# would not be so easy to ignore.
#
# Softmax attention has overlapping keys too. But it keeps each one apart until the
# query arrives, and then the softmax turns a small lead in the scores into nearly all
# of the weight. It pays for that with a memory that grows.
#
# Recall matters in real text too.
# [Arora et al. (2023)](https://arxiv.org/abs/2312.04927) found that some language
# models without attention lose to Transformers mostly because they are worse at it.
# Newer kinds of linear attention add gates, like the LSTM's, so that the state can
# forget what it no longer needs. And they are often mixed with softmax attention, for
# instance three linear layers to each ordinary one.
#
# ## Recap
#
# - Past its window, a model with RoPE fails because its slow hands, which never
#   completed a turn in training, reach angles that are new to it.
# - Frequency scaling keeps the angles familiar. Position interpolation slows every
#   hand, which muddles the near distances. Slowing only the slow hands avoids that.
# - The KV cache grows with the text, and can become larger than the model.
#   Sliding-window attention hides all but the latest keys, so a rolling cache can throw
#   the others away.
# - Linear attention leaves out the softmax, so the whole past fits in two sums. It
#   trains in parallel and writes like an RNN, but its state holds only so many facts.
#
# New terms: [frequency](../book/manual/glossary.md#frequency),
# [frequency scaling](../book/manual/glossary.md#frequency-scaling),
# [position interpolation](../book/manual/glossary.md#position-interpolation),
# [associative recall](../book/manual/glossary.md#associative-recall),
# [sliding-window attention](../book/manual/glossary.md#sliding-window-attention),
# [rolling cache](../book/manual/glossary.md#rolling-cache),
# [linear attention](../book/manual/glossary.md#linear-attention).
#
# ## Exercises
#
# **1.** Write Llama 3.1's rule, as `llama3(frequencies, window, factor)`. A hand that
# makes less than one turn in the window has its frequency divided by `factor`, and one
# that makes more than four turns keeps its own. Between those, the new frequency is a
# weighted average of the two, and the weight of the hand's own frequency rises evenly
# from 0 at one turn to 1 at four. At two turns, for instance, it is a third. (The 1 and
# the 4 are the configuration's `low_freq_factor` and `high_freq_factor`.) Call
# `check_llama3(llama3)`, and then try your frequencies on the book's model, with
# `lengthened`, `token_bits` and `report`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_llama3(llama3: Callable) -> None:
    turns = torch.tensor([10.0, 4.0, 2.5, 2.0, 1.0, 0.5], dtype=torch.float64)
    for window, factor, shares in [
        (100, 4, [1, 1, 5 / 8, 1 / 2, 1 / 4, 1 / 4]),
        (64, 10, [1, 1, 0.55, 0.4, 0.1, 0.1]),
    ]:
        frequencies = turns * 2 * math.pi / window
        got = llama3(frequencies.clone(), window, factor)
        what = f"hands of {turns.tolist()} turns in {window}, with a factor of {factor}"
        expect(what, got, frequencies * torch.tensor(shares))


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# It beats the unchanged model in all three samples, as our simpler rule did.
def our_llama3(frequencies: Tensor, window: int, factor: float) -> Tensor:
    turns = window * frequencies / (2 * math.pi)
    own_weight = ((turns - 1) / 3).clamp(0, 1)
    return own_weight * frequencies + (1 - own_weight) * frequencies / factor


check_llama3(our_llama3)
our_bits = token_bits(lengthened(our_llama3(FREQUENCIES, WINDOW, factor=4)))
report({"unchanged": unchanged, "llama3": our_bits})
assert beats(our_bits, unchanged)

# %% [markdown]
# **2.** Our rolling cache copies all its keys at every step. Mistral's copies nothing.
# It has `span` slots, and the token at `position` overwrites slot `position % span`,
# which holds the oldest. The keys are then out of order, but a weighted average is the
# same in any order, and RoPE has already turned each key for its position.
#
# Write `ring_step(q, k, v, position, keys, values)` for one head. The first three are
# one token's vectors, `(d_k,)`. The last two are the slots, `(span, d_k)`, which start
# as zeros. Store `k` and `v` in them, and return the token's output, `(d_k,)`, which is
# ordinary softmax attention over the slots. You need not apply RoPE. Take care while
# some slots are still empty. Call `check_ring(ring_step)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_ring(ring_step: Callable) -> None:
    query, key, value = random_input(3, 9, 4)
    for span in (3, 5):
        wanted = window_attention(query[None], key[None], value[None], span)[0]
        keys = torch.zeros(span, 4)
        values = torch.zeros(span, 4)
        for t in range(9):
            got = ring_step(query[t], key[t], value[t], t, keys, values)
            where = f"position {t}, with a span of {span}"
            expect(f"the output at {where}", got, wanted[t])
            expect(f"slot {t % span} of the keys after {where}", keys[t % span], key[t])


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# An empty slot must be left out. Its score would be 0, and the softmax gives a score of
# 0 some weight.
def our_ring_step(
    q: Tensor, k: Tensor, v: Tensor, position: int, keys: Tensor, values: Tensor
) -> Tensor:
    span = len(keys)
    keys[position % span] = k
    values[position % span] = v
    filled = min(position + 1, span)
    output, _ = attention(q[None], keys[:filled], values[:filled])
    return output[0]


check_ring(our_ring_step)

# %% [markdown]
# **3.** Let linear attention forget. Suppose that the recurrent form multiplies both of
# its sums by a number `keep`, such as 0.9, just before it adds each token. This is the
# "keep half of the state" of [chapter 15](15_recurrence.ipynb). What has become of a
# key's score after $d$ more tokens? Write the *parallel* form, with no loop, as
# `fading_attention(query, key, value, keep)`. Call `check_fading(fading_attention)`,
# which compares it with the recurrent form.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_fading(fading_attention: Callable) -> None:
    query, key, value = random_input(3, 2, 6, 4)
    for keep in (1.0, 0.9, 0.5):
        sum_of_products = torch.zeros(2, 4, 4)
        sum_of_keys = torch.zeros(2, 4, 1)
        outputs = []
        for t in range(6):
            q = positive(query[:, t, None, :])
            k = positive(key[:, t, :, None])
            sum_of_products = keep * sum_of_products + k @ value[:, t, None, :]
            sum_of_keys = keep * sum_of_keys + k
            outputs.append(q @ sum_of_products / (q @ sum_of_keys))
        got = fading_attention(query, key, value, keep)
        wanted = torch.cat(outputs, dim=1)
        expect(f"the output with keep={keep}", got, wanted, tolerance=1e-4)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# The score has been multiplied by `keep`, d times over. So this is a sliding window
# with a soft edge: old keys fade, and are not cut off.
def our_fading_attention(
    query: Tensor, key: Tensor, value: Tensor, keep: float
) -> Tensor:
    position = torch.arange(query.size(1))
    distance = position[:, None] - position[None, :]
    fading = torch.where(distance >= 0, keep**distance, 0.0)  # in place of the mask
    scores = positive(query) @ positive(key).mT * fading
    weights = scores / (scores.sum(dim=-1, keepdim=True) + 1e-6)
    return weights @ value


check_fading(our_fading_attention)
