# ---
# jupyter:
#   jupytext:
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation.jupytext_version
#     text_representation:
#       extension: .py
#       format_name: percent
#       format_version: '1.3'
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # 16. What did it learn?
#
# We have proved many things about the full-size `SolomonLM`, and not yet trained it. A
# score is also a thin account of a model: it says how well, and nothing about how. This
# chapter reports on the full model, and then opens up the smaller one that comes with
# the book.
#
# ## The full model
#
# It was trained by `solomon train --preset full`, which is the paper's recipe:
# sinusoids, Xavier initialisation, Adam under equation 3, dropout and label smoothing.

# %% mystnb={"code_prompt_hide": "Hide the imports", "code_prompt_show": "Show the imports"} tags=["hide-input"]
import math
import statistics
from collections.abc import Callable
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor

from book.figures import GREY, figure, show
from book.page import must_fail, say, table
from book.records import read_record
from book.specimen import trained
from solomon.corpus import default_corpus
from solomon.data import excerpt, hold_out
from solomon.fused import fuse
from solomon.proofs.verdict import Proof, require, within
from solomon.scoring import bits_per_byte

# %% tags=["remove-input"]
full = read_record("full")
report, (steps, _, curve) = full["report"], zip(*full["curve"])
cost = read_record("full_cost")
say(
    f"""Its {full["parameters"]:,} parameters took {report["steps"]:,} steps in {report["seconds"]:.0f} seconds on an {full["machine"]}: {report["tokens_per_second"]:,.0f} tokens a second, saves included, with a peak of {cost["gpu_gigabytes"]} GB on the GPU. From short trials, we *estimate* {report["steps"] * 4096 / cost["two_cores"]["tokens_per_second"] / 3600:.1f} hours for the same run on two cores, and {report["steps"] * 4096 / cost["sixteen_cores"]["tokens_per_second"] / 60:.0f} minutes on sixteen; the trials peaked at {cost["two_cores"]["gigabytes"]} and {cost["sixteen_cores"]["gigabytes"]} GB."""
)
axes = figure()
axes.plot(steps, curve, label="full model")
for name, key in [("xz", "xz_bits_per_byte"), ("byte 5-gram", "ngram_bits_per_byte")]:
    axes.axhline(report[key], color=GREY, linewidth=1)
    axes.annotate(
        name,
        (steps[-1], report[key]),
        xytext=(0, 3),
        textcoords="offset points",
        ha="right",
    )
axes.set(xlabel="step", ylabel="held-out bits per byte")
show(
    axes,
    "The held-out score passes xz and the 5-gram within 250 steps, and levels off near 1.56.",
)

# %%
model, tokenizer = trained()
unseen = hold_out(default_corpus())[1]
small = bits_per_byte(fuse(model), tokenizer, unseen)
print(
    f"xz {report['xz_bits_per_byte']:.2f}, 5-gram {report['ngram_bits_per_byte']:.2f}"
)
print(f"full model {report['bits_per_byte']:.2f}, the book's small model {small:.2f}")
assert max(small, report["bits_per_byte"]) < report["ngram_bits_per_byte"]

# %% [markdown]
# The curve is measured on an excerpt, and the printed scores on the whole held-out
# tenth. The full model beats counting by a wide margin, and then levels off: it has
# been through the text many times, and there is little more to be had from it. The
# book's small model, with ten minutes of the tuned recipe, does a little better, in one
# run of each. Size pays when there is text to fill it.
#
# Here is the full model under each decoder, with the length of the longest passage that
# stands word for word in its training text.

# %% tags=["remove-input"]
table(
    ["Decoder", "Text", "Longest copy"],
    [
        [name, " ".join(text.split()), f"{len(copied)} characters"]
        for name, (text, copied) in full["samples"].items()
    ],
)
print("Its proofs, as recorded:", *full["proofs"], sep="\n")

# %% [markdown]
# ## Two kinds of head
#
# Most of what a model knows is smeared across its weights, but some attention heads
# have a job that can be put into words. A *previous-token head* always looks one place
# back. An *induction head* {cite:p}`olsson2022` looks for an earlier copy of the
# present token, and attends to the token that *followed* it: having once read "Zerub
# babel", it knows what comes after the next "Zerub". It can do so because a
# previous-token head in an earlier layer has written into each position which token
# came before.
#
# Real text makes these hard to see, since a head might look at a word for many reasons.
# So we use random tokens, and repeat them. The first time through, nothing can be
# predicted. The second time, everything can, but only by looking back.

# %%
torch.manual_seed(0)
n = 24
nonsense = torch.randint(300, 2000, (32, n)).repeat(1, 2)


@torch.no_grad()
def surprise(ids: Tensor) -> Tensor:
    """The bits of surprise at each position, averaged over the rows."""
    picked = model(ids[:, :-1]).gather(2, ids[:, 1:, None])
    return -picked.mean(dim=(0, 2)) / math.log(2)


intact = surprise(nonsense)
weights = torch.stack([layer.self_attn.attn for layer in model.decoder.layers])


def looks_back(distance: int) -> Tensor:
    """Each head's mean attention to that distance, in the repeat: (layers, heads)."""
    return weights.diagonal(-distance, -2, -1)[..., n - distance :].mean(dim=(1, 3))


jobs = {
    "previous token": looks_back(1),
    "earlier copy": looks_back(n),
    "token after the copy": looks_back(n - 1),
}

# %% jupyter={"source_hidden": true} tags=["hide-input"]
panels = figure(3, height=2.4, sharey=True)
for axes, (title, shares) in zip(panels, jobs.items()):
    axes.imshow(shares, vmin=0, vmax=1, aspect="auto")
    for layer, head in product(*map(range, shares.shape)):
        share = shares[layer, head]
        axes.text(
            head,
            layer,
            f"{100 * share:.0f}",
            ha="center",
            va="center",
            color="white" if share > 0.6 else "black",
        )
    axes.set(title=title.capitalize(), xlabel="head", xticks=range(shares.size(1)))
panels[0].set(ylabel="layer", yticks=range(len(shares)))
show(
    axes,
    "Three grids of layers by heads, with the percentage of each head's attention that goes to the previous token, to the earlier copy, and to the token after it.",
)

# %% [markdown]
# Each number is the percentage of a head's attention that goes to that one place.
# Layers and heads are counted from zero, as in the view of [chapter
# 3](03_attention.ipynb), where you can watch the same heads read a sentence.
#
# ## Switching a head off
#
# That a head looks somewhere does not show that the model uses what it sees. For that
# we have to interfere. A head's output is one slice of the input to its layer's last
# projection, and a *hook*, a function that PyTorch calls before a module runs, can set
# that slice to zero.


# %%
def switched_off(layer: int, head: int) -> Any:
    """A context in which one head adds nothing to the stream."""
    attention = model.decoder.layers[layer].self_attn
    keep = torch.arange(attention.h).repeat_interleave(attention.d_k) != head
    return attention.linears[3].register_forward_pre_hook(lambda _, x: x[0] * keep)


real = torch.tensor(tokenizer.encode(excerpt(unseen, 12_000))[:2056]).view(8, -1)
repeats, prose = {}, {}
for head in product(*map(range, jobs["previous token"].shape)):
    with switched_off(*head):
        repeats[head], prose[head] = surprise(nonsense), surprise(real).mean().item()
best = {
    job: divmod(int(shares.argmax()), shares.size(1)) for job, shares in jobs.items()
}

# %% tags=["remove-input"]
lines = [["none", f"{intact[n:].mean():.1f}", f"{surprise(real).mean():.2f}"]]
for job, head in best.items():
    lines.append(
        [
            f"layer {head[0]}, head {head[1]}: most to the {job}",
            f"{repeats[head][n:].mean():.1f}",
            f"{prose[head]:.2f}",
        ]
    )
typical = statistics.median(r[n:].mean().item() for r in repeats.values())
lines.append(
    ["the median head", f"{typical:.1f}", f"{statistics.median(prose.values()):.2f}"]
)
table(["Head switched off", "Bits a token, in the repeat", "On held-out text"], lines)

# %% jupyter={"source_hidden": true} tags=["hide-input"]
axes = figure()
axes.plot(intact, label="all heads")
for job, name in [
    ("token after the copy", "induction"),
    ("previous token", "previous-token"),
]:
    axes.plot(repeats[best[job]], label=f"without the strongest {name} head")
axes.axvline(n - 0.5, color=GREY, linewidth=1)
axes.set(
    xlabel="position; the repeat begins at the line",
    ylabel="bits of surprise",
    ylim=(0, None),
)
axes.legend(loc="lower left")
show(
    axes,
    "Surprise is high on random tokens, and drops when they repeat. It drops less with the induction head switched off.",
)

# %% [markdown]
# INSIDE_FINDING
#
# ## Proof: it copies
#
# The claim is that the model uses the first half to predict the second. Surprise must
# therefore fall in the repeat, and it must not fall when the second half is new
# nonsense, or we would only have shown that the model gets used to nonsense.


# %%
def copies(ids: Tensor) -> Proof:
    bits = surprise(ids)
    share = (bits[n:].mean() / bits[n // 2 : n - 1].mean()).item()
    return within("surprise left", share, 0.8, "the second half is no easier")


require(copies(nonsense))
must_fail(copies(torch.randint(300, 2000, (32, 2 * n))))

# %% [markdown]
# This is one model from one seed; another would give the jobs to other heads. Setting a
# head to zero also shows the later layers an input that they never met in training, so
# the damage may overstate what the head contributes.
#
# ## Exercises
#
# **1.** Write the induction rule as plain Python. `induce(ids)` returns the token that
# followed the latest earlier copy of the last token, or `None`.


# %%
def check_induce(induce: Callable) -> None:
    assert induce([4, 7, 9, 4, 8, 2, 4]) == 8 and induce([1, 2, 3]) is None


# %% jupyter={"source_hidden": true} mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
check_induce(lambda ids: dict(pairwise(ids)).get(ids[-1]))

# %% [markdown]
# **2.** Which head does the model miss most on real text? Give it as `(layer, head)`.
# Is it one of those with a job that we named?


# %%
def check_missed(head: tuple[int, int]) -> None:
    with switched_off(*head):
        assert surprise(real).mean() >= max(prose.values()) - 1e-4


# %% jupyter={"source_hidden": true} mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
check_missed(max(prose, key=prose.get))
