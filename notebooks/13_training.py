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
# # 13. Judging a model: is it any good?
#
# In [chapter 8](08_one_file.ipynb) your GPT got a score, and beat a model that only
# counts. How far can that be trusted? A model can look good because it remembers its
# text, because its test was easy, because its rival was weak, or because the scoring
# has a bug. None of these raises an error.
#
# This chapter puts your GPT through the checks that any result deserves. It also spoils
# a model and a test on purpose, so that you will know the signs.

# %% mystnb={"code_prompt_hide": "Hide the book's helpers", "code_prompt_show": "Show the book's helpers"} tags=["hide-input"]
# The book's helpers. The first keeps PyTorch's pace while another program is busy.
import book.helpers.threads  # noqa: F401

import copy
from array import array
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from types import SimpleNamespace
from typing import NamedTuple, Protocol, cast

from book.helpers.exercises import exercise, expect, expect_a, expect_that
from book.helpers.figures import BLUE, GREY, diagram, figure, show
from book.helpers.page import mark, must_fail, say
from solomon.generation.interface import LanguageModel
from solomon.generation.wrapper import as_language_model, scores_in, window_of
from solomon.text.tokenizer import END
from solomon.train.loss import LabelSmoothing

# %% [markdown]
# To save you training it again, we load the GPT and its tokenizer from a checkpoint
# that comes with the book. The Bible is from [chapter 2](02_bigram.ipynb), and
# `evaluating` and `sample` are from [chapter 10](10_cache.ipynb).

# %%
import math
import random
import re
import time
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from book.gpt import load
from book.helpers.your_gpt import CHECKPOINT
from solomon.generation.decoding import sample
from solomon.generation.interface import evaluating
from solomon.proofs.verdict import Proof, gap, require, within
from solomon.text.corpus import default_corpus

your_gpt, tokenizer = load(CHECKPOINT)
V = your_gpt.config.vocab
CONTEXT = your_gpt.config.context
your_gpt.max_len = CONTEXT  # for `sample`
print(f"a vocabulary of {V} tokens, and a context length of {CONTEXT}")

# %% [markdown]
# ## Training text and validation text
#
# A model that can memorise a batch can memorise a book, and its training loss will look
# splendid all the way. So we judge it only on text that was *held out* of its training:
# the validation text, which for your GPT was the last tenth of the Bible. Even its
# tokenizer was not shown that tenth, since it would have learned its words.
#
# `hold_out` makes the same cut. It takes running text or a list of documents, and
# `Text` is our name for either.

# %%
# export: text.splits
Text = str | list[str]  # running text, or separate documents


def hold_out(text: Text) -> tuple[Text, Text]:
    """The first nine tenths, to train on, and the last tenth, to be judged on."""
    cut = len(text) * 9 // 10
    return text[:cut], text[cut:]


# %%
training_text, validation_text = hold_out(default_corpus())
print(f"{len(training_text):,} characters to train on")
print(f"{len(validation_text):,} held out")

# %% [markdown]
# Why one piece at the end? Lines picked at random would make an easier test, since each
# would have neighbours in the training text, with the same story and the same names.
#
# The validation text has one weakness. If you try fifty settings of the hyperparameters
# and keep the one that scores best there, the winner is partly just lucky, and its
# score is a little too good. So careful work holds out a third part, the *test set*,
# and scores it only once, when every choice has been made.
# [Chapter 14](14_encoder.ipynb) has one. On the Bible we do without, so we should be
# wary of very small differences.
#
# The folded cell has three small helpers. `flat(text)` joins documents into one string,
# a document to a line. `utf8(text)` gives a text's bytes. And `excerpt(text, size)`
# takes about `size` characters from all over a text, for when scoring it all is slow.


# %% tags=["hide-input"]
# export: text.splits
def flat(text: Text) -> str:
    """Running text as it is, and documents one to a line."""
    return text if isinstance(text, str) else "\n".join([*text, ""])


def utf8(text: Text) -> bytes:
    """The bytes that a text is measured in."""
    return flat(text).encode("utf-8", "surrogatepass")


def excerpt(text: Text, size: int) -> Text:
    """About `size` characters, taken evenly from the whole of a longer text."""
    if not isinstance(text, str):
        characters = sum(len(document) for document in text)
        return text[:: max(1, math.ceil(characters / size))]
    if len(text) <= size:
        return text
    starts = (len(text) * i // 16 for i in range(16))
    return "".join(text[at : at + size // 16] for at in starts)


# %% [markdown]
# ## Bits per byte: a score that can be compared
#
# Every measure in this chapter starts from the model's surprise at each token, so let
# us look at that first. As in [chapter 8](08_one_file.ipynb), we cut a long text into
# sequences of the context length, and give the model one at a time. With
# `reduction="none"`, `F.cross_entropy` returns each position's surprise instead of
# their mean. The function serves for a `SolomonLM` too, since log-probabilities will do
# as logits.


# %%
def surprises(model: nn.Module, ids: list[int]) -> Tensor:
    """The model's surprise at each of `ids` but the first, in bits."""
    nats = []
    with evaluating(model):
        for start in range(0, len(ids) - 1, CONTEXT):
            sequence = torch.tensor(ids[start : start + CONTEXT + 1])
            logits = model(sequence[None, :-1])[0]  # (T, V)
            nats.append(F.cross_entropy(logits, sequence[1:], reduction="none"))
    return torch.cat(nats) / math.log(2)


# %% [markdown]
# The very first id has nothing before it, and cannot be predicted. So we put a line
# break in front of the text, and then every token of the text itself is scored.

# %%
LINE_BREAK = tokenizer.encode("\n")

phrase = "And the LORD spake unto Peter"
phrase_ids = tokenizer.encode(phrase)
phrase_bits = surprises(your_gpt, LINE_BREAK + phrase_ids)
for token, bits in zip(phrase_ids, phrase_bits):
    print(f"{tokenizer.decode([token])!r:<9} ≈{bits:.1f} bits")

# %% [markdown]
# The familiar words cost a few bits at most. The surprise is in the name, where the
# model expected "Moses".
#
# The loss is the mean of such numbers, but it cannot compare models that have different
# tokenizers. Larger tokens are harder to guess, but a text takes fewer of them. So we
# add up the surprise, and divide by something that no tokenizer can change.
#
# $$
# \text{bits per byte} = \frac{\text{total surprise, in bits}}{\text{bytes in the text}}
# $$

# %% tags=["remove-input"]
say(
    f"Our phrase has {len(phrase)} bytes, and its surprises add up to about {phrase_bits.sum():.0f} bits. That is {phrase_bits.sum():.0f} / {len(phrase)}, or about {phrase_bits.sum() / len(phrase):.1f} bits per byte. Here is the same calculation for a whole text."
)


# %%
def plain_bits_per_byte(model: nn.Module, text: str) -> float:
    ids = LINE_BREAK + tokenizer.encode(text)
    return surprises(model, ids).sum().item() / len(utf8(text))


modern_text = "My laptop crashed twice this morning, so I emailed the support team."
on_training = plain_bits_per_byte(your_gpt, excerpt(training_text, 50_000))
on_validation = plain_bits_per_byte(your_gpt, validation_text)
on_modern = plain_bits_per_byte(your_gpt, modern_text)
print(f"training text    {on_training:.2f} bits per byte")
print(f"validation text  {on_validation:.2f}")
print(f"modern English   {on_modern:.2f}")
assert on_training < on_validation < on_modern

# %% [markdown]
# The model does best on what it has read. Some of the gap to the validation text is
# memory, and some is a change of subject, since the Bible's last tenth is mostly the
# epistles, and not stories or laws. On modern English it does far worse. So a score
# belongs to a model *and* a text, and two scores can be compared only if the text was
# the same.
#
# ## Baselines: what can be had without a network?
#
# A score means little without a simple rival, a *baseline*. The first comes from the
# other meaning of "bit", which is a unit of storage: one 0 or 1, an eighth of a byte.
# The two meanings agree. Three 0s and 1s can be arranged in eight ways, so a token with
# a probability of 1/8, and a surprise of 3 bits, can be given a code of three bits. A
# model that scores 2 bits per byte could thus be used to compress the text to a quarter
# of its size.
#
# So any program for compressing files has a score too. `xz` is an everyday one, which
# Python has as the module `lzma`. It is given the validation text alone.

# %%
import lzma

validation_bytes = utf8(validation_text)
xz_bits = 8 * len(lzma.compress(validation_bytes)) / len(validation_bytes)
print(f"xz: {xz_bits:.2f} bits per byte")

# %% [markdown]
# ## Kneser-Ney: counting, done well
#
# A tougher rival learns from the training text, as your GPT did. An *n-gram* is $n$
# tokens in a row: a context, and the token that followed it. With $n = 4$, an *n-gram
# model* predicts each token by counting what followed the same three tokens in the
# training text. The bigram model had $n = 2$, and $n = 1$ uses no context at all.
#
# The difficulty is that most contexts of three tokens have been seen rarely or never,
# and a token that was never seen after a context must not get a probability of zero.
# *Kneser-Ney*, named after its two inventors, is the standard cure. It has two ideas.
#
# **Keep some probability back.** Take 0.75 off every count, and share out what that
# frees according to a shorter context: the same one, without its oldest token. Say that
# a context was followed three times by "LORD" and once by "king". They keep 2.25 and
# 0.25 of the 4, which frees 1.5. If the shorter context gives "LORD" a probability of
# 0.2, the new probability is $(2.25 + 1.5 \times 0.2) / 4 = 0.64$. A token that was
# never seen here, but has 0.1 from the shorter context, gets
# $1.5 \times 0.1 / 4 = 0.04$. The shorter context does the same with a shorter one
# still, down to no context, which falls back on an even guess.
#
# **For a shorter context, count variety.** A shorter context matters most when the long
# one is unfamiliar. "Israel" is common, but mostly after "children of", so it is a poor
# guess after something new. A token that has followed many *different* contexts is a
# better one. So for "Israel" after "of", we count how many different tokens have come
# before "of Israel". "Children of Israel" and "king of Israel" each add 1, however
# often they occur.
#
# The book's helper `kneser_ney_bits` does the counting, and returns the total surprise.
# Beating a rival that was badly set up would prove nothing, so we try several values of
# $n$. We let it count your GPT's tokens, and also the single characters of
# [chapter 2](02_bigram.ipynb).

# %%
from book.helpers.counting import kneser_ney_bits
from book.workshop import characters

training_ids = tokenizer.encode(training_text)
validation_ids = tokenizer.encode(validation_text)

counting = {}
for n in (1, 2, 3, 4, 5):
    bits = kneser_ney_bits(training_ids, validation_ids, V, n)
    counting[f"tokens, n = {n}"] = bits / len(validation_bytes)

training_characters = characters.TRAINING_IDS.tolist()
validation_characters = characters.VALIDATION_IDS.tolist()
for n in (6, 8, 10):
    bits = kneser_ney_bits(training_characters, validation_characters, characters.V, n)
    counting[f"characters, n = {n}"] = bits / len(validation_bytes)

assert on_validation < min(counting.values())

# %% tags=["hide-input"]
rivals = {"xz": xz_bits} | counting | {"your GPT": on_validation}
axes = figure(height=3.2)
colours = [GREY] * (len(rivals) - 1) + [BLUE]
bars = axes.barh(list(rivals), list(rivals.values()), color=colours)
axes.bar_label(bars, fmt="%.2f", padding=3)
axes.invert_yaxis()
axes.set(xlabel="bits per byte (lower is better)", xlim=(0, 3.3))
show(
    axes,
    "A bar for each score on the validation text. Counting tokens improves quickly up to n = 3, and then levels off. Counting characters is a little worse at every n. The GPT's bar is the shortest, by a small margin.",
)

# %% tags=["remove-input"]
best_counting = min(counting.values())
say(
    f"Counting stops improving once its contexts are too long to have been seen before. At its best it scores {best_counting:.2f}, and your GPT scores {on_validation:.2f}, after two minutes of training. The lead is real but modest, which the score alone would never have told us. The difference is that counting has now reached its limit on this text, while a network can be made larger and trained for longer, as one is in [chapter 16](16_experiments.ipynb#The-full-size-model)."
)

# %% [markdown]
# ## Perplexity
#
# Papers often report another number. *Perplexity* is 2 to the power of the mean
# surprise per *token*, in bits, or equally $e$ to the power of the loss in nats. A mean
# surprise of 4 bits is a perplexity of $2^4 = 16$. The model is then as surprised as if
# it had to guess blindly among 16 tokens each time.

# %%
bytes_per_token = len(validation_bytes) / len(validation_ids)
bits_per_token = on_validation * bytes_per_token
bits_per_character = counting["characters, n = 8"]  # a character is one byte here
print(f"your GPT:            a perplexity of {2**bits_per_token:.0f}")
print(f"counting characters: a perplexity of {2**bits_per_character:.1f}")

# %% [markdown]
# By this measure, counting characters seems far the better model, though we have just
# seen that it is worse. Its tokens are single characters, and one character is easier
# to guess than three or four. So perplexities can be compared only when the tokenizer
# is the same.
#
# ## Learning curves and overfitting
#
# Let us now spoil a model on purpose, by giving it far too little to read: 8,000
# characters, which is about three pages. The model is a small `SolomonLM`, from
# [chapter 11](11_model.ipynb), and it reads the same tokens as your GPT.

# %%
from solomon.transformer.model import SolomonConfig, SolomonLM


def small_model() -> SolomonLM:
    torch.manual_seed(0)
    config = SolomonConfig(
        vocab=V,
        d_model=64,
        N=2,
        h=2,
        d_ff=128,
        max_len=CONTEXT,
        dropout=0.0,
        positions="rotary",
    )
    return SolomonLM(config)


little_text = excerpt(training_text, 8000)
little_ids = torch.tensor(tokenizer.encode(little_text))


def little_batch(step: int) -> Tensor:
    """Eight sequences from anywhere in the little text: (8, CONTEXT + 1)."""
    starts = torch.randint(len(little_ids) - CONTEXT, (8,)).tolist()
    return torch.stack([little_ids[start : start + CONTEXT + 1] for start in starts])


# %% [markdown]
# The loop is made of the parts of [chapter 12](12_learning.ipynb): a `Batch`, gradient
# clipping, and Adam under the paper's schedule, with a short warmup for a short run. It
# gets each step's batch from the function `rows_for`. `schedule.step()` sets the
# learning rate and then takes the optimiser's step, and `model.zero_grad()` does what
# the optimiser's `zero_grad` does.
#
# We do without label smoothing, so the loss is the plain cross-entropy. For a model
# that already gives log-probabilities, PyTorch calls it `nll_loss`, the "negative
# log-likelihood", and `ignore_index` leaves any padding out of its mean. The loop
# yields after each step, so that we can look at the model on the way.

# %%
from solomon.text.targets import Batch
from solomon.text.tokenizer import PAD
from solomon.train.schedule import noam_adam


def plain_train(model: SolomonLM, rows_for: Callable, steps: int) -> Iterator[int]:
    schedule = noam_adam(model, d_model=64, factor=0.5, warmup=60)
    for step in range(steps):
        batch = Batch(rows_for(step))
        log_probs = model(batch.inputs).flatten(0, 1)
        targets = batch.targets.flatten()
        loss = F.nll_loss(log_probs, targets, ignore_index=PAD)

        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        schedule.step()
        yield step + 1


# %% [markdown]
# Every twenty steps we score the model on some of each text.

# %%
some_training = excerpt(little_text, 4000)
some_validation = excerpt(validation_text, 4000)


def both_scores(model: nn.Module) -> tuple[float, float]:
    seen = plain_bits_per_byte(model, some_training)
    unseen = plain_bits_per_byte(model, some_validation)
    return seen, unseen


overfitted = small_model()
curves = {0: both_scores(overfitted)}
for step in plain_train(overfitted, little_batch, steps=180):
    if step % 20 == 0:
        curves[step] = both_scores(overfitted)

# %% tags=["hide-input"]
best_step = min(curves, key=lambda step: curves[step][1])
assert 0 < best_step <= 100
assert curves[180][0] < 1 and curves[180][1] > curves[0][1]
axes = figure(height=3)
labels = ["training text", "validation text"]
axes.plot(list(curves), list(curves.values()), label=labels)
lowest = (best_step, curves[best_step][1])
ink = {"arrowstyle": "->"}
axes.annotate("stop here", lowest, (best_step + 30, 2.1), arrowprops=ink)
axes.set(xlabel="step", ylabel="bits per byte", ylim=(0, None))
axes.legend(loc="lower left")
show(
    axes,
    "The score on the training text falls all the way, to under 1. The score on the validation text falls for a few dozen steps, and then climbs until it is worse than at the start.",
)

# %% [markdown]
# These *learning curves* are the first thing to look at in any training. They start
# near 3, since even a blind guess costs only 11 bits for a token of three or four
# bytes. At first both fall, as the model learns which tokens are common. Then they
# part. The model is learning its three pages by heart, and growing sure of things that
# are true only there. This is overfitting. Judged by its training text, it ends far
# better than your GPT. On new text, it ends worse than it was before it had learned
# anything.
#
# There are three cures.
#
# - **More text** is by far the best, as the third exercise shows. This model read its
#   text over thirty times, and your GPT read its own about twice.
# - **Early stopping** keeps the checkpoint whose validation score was lowest.
# - **Regularisation** is the name for anything that makes memorising harder, such as
#   dropout and weight decay.
#
# If instead both curves are still falling when a run ends, the model is *underfitted*,
# and more steps would help.
#
# ## Copied passages
#
# A sample that reads well may simply be remembered. So it is worth finding the longest
# passage of a sample that stands word for word in the training text. From each word of
# the sample, we try a passage one word longer than our best so far, and go on
# lengthening it while it is found.


# %%
def longest_copy(written: str, source: str) -> list[str]:
    """The most words in a row of `written` that stand in `source` too.

    `source` must have a single space between one word and the next.
    """
    words = written.split()
    best = []
    for start in range(len(words)):
        for end in range(start + len(best) + 1, len(words) + 1):
            if " ".join(words[start:end]) not in source:
                break
            best = words[start:end]
    return best


# %% [markdown]
# Some copying is only natural, since every writer repeats phrases. To see how much, we
# put passages of the validation text through the same test, since they are real text
# that was not trained on. We take twenty samples from each model, and twenty such
# passages, all of 60 tokens.


# %%
def samples_of(model: nn.Module) -> list[str]:
    torch.manual_seed(0)
    prompts = torch.tensor([tokenizer.encode(" and")] * 20)
    written = sample(model, prompts, 60, temperature=0.7)
    return [tokenizer.decode(ids) for ids in written.tolist()]


starts = range(0, 100_000, 5000)
real_passages = [tokenizer.decode(validation_ids[at : at + 60]) for at in starts]

typical = {}
for name, passages, source in [
    ("real text", real_passages, training_text),
    ("your GPT", samples_of(your_gpt), training_text),
    ("the overfitted model", samples_of(overfitted), little_text),
]:
    one_line = " ".join(source.split())  # line breaks count as spaces
    copies = [longest_copy(passage, one_line) for passage in passages]
    typical[name] = sum(len(words) for words in copies) / len(copies)
    print(f"{name}: ≈{typical[name]:.0f} words on average. The longest of all:")
    print(" " if name == "real text" else "»", *max(copies, key=len))
assert typical["the overfitted model"] > 1.5 * typical["your GPT"]

# %% [markdown]
# Your GPT's copies are a little longer than those in real text, but they are stock
# phrases of a few words, which it puts together in its own way. The overfitted model
# hands back whole sentences of its little text. That matters beyond the score: a model
# that was trained on private messages can give them away.
#
# ## Data leaks: copies in the validation text
#
# Validation text is a fair test only if the model has not read it. When some of it
# stands in the training text too, the score rewards memory. This is called a *data
# leak*. (It has nothing to do with a causal leak, which is a fault in the model.)
#
# This happens most easily with documents. The last tenth is a poor choice for them,
# because a list is often sorted, and a model that is trained on the first nine tenths
# of a list of names never meets one that begins with Z. So we should like to draw
# validation documents at random. But real collections are full of copies: a message is
# sent twice, or again with another mark at its end. If a document occurs twice and one
# copy is drawn for validation, then nine times in ten the other is left in the training
# text.

# %% tags=["remove-input"]
diagram("duplicates")

# %% [markdown]
# The cure is to let a document's *content* decide where it goes. A *hash function*,
# such as `sha256`, turns any bytes into a huge number that looks random, but is always
# the same for the same bytes. We hold a document out if its number divides by 10. That
# picks about a tenth, from all over, and copies get the same number, so they stay
# together. To keep near copies together too, we hash only a document's `gist`: its
# letters, in lower case. (A caller may pass another such function as `key`.)

# %%
import hashlib


# %%
# export: text.splits
def gist(document: str) -> str:
    """A document's letters alone, in lower case, or all of it if it has no letters."""
    letters = re.sub(r"[\W\d_]+", "", document.casefold())
    return letters or document


def hold_out_by_content(
    documents: list[str], key: Callable[[str], str] = gist
) -> tuple[list[str], list[str]]:
    """Documents to train on, and about a tenth to be judged on, each in order."""
    training = []
    validation = []
    for document in documents:
        digest = hashlib.sha256(utf8(key(document))).digest()  # 32 bytes
        if int.from_bytes(digest) % 10 == 0:
            validation.append(document)
        else:
            training.append(document)
    return training, validation


# %%
for message in ("Good morning!", "good morning", "GOOD MORNING 2", "Good evening"):
    training, _ = hold_out_by_content([message])
    side = "training" if training else "validation"
    print(f"{message:<15} has the gist {gist(message)!r}, and goes to {side}")

# %% [markdown]
# Does it matter? We take some paragraphs of the Bible as documents, and add a near copy
# of each. The copies tell a model nothing new, so they should not improve an honest
# score. Counting is quick to train, so we let it be the model.

# %%
paragraphs = validation_text.splitlines()
with_copies = paragraphs + [paragraph + "!" for paragraph in paragraphs]
random.Random(0).shuffle(with_copies)  # so that its last tenth is a random draw

splits = {
    "no copies": hold_out_by_content(paragraphs),
    "copies, at random": hold_out(with_copies),
    "copies, by content": hold_out_by_content(with_copies),
}
for name, (training, validation) in splits.items():
    known = {gist(document) for document in training}
    leaked = sum(gist(document) in known for document in validation)

    counted_ids = tokenizer.encode(flat(training))
    scored_ids = tokenizer.encode(flat(validation))
    bits = kneser_ney_bits(counted_ids, scored_ids, V) / len(utf8(validation))
    print(f"{name:<19} {bits:.2f} bits per byte, {leaked} of {len(validation)} leaked")

# %% [markdown]
# With copies and a random split, most of the validation documents have leaked, and the
# very same method seems to be more than twice as good. Split by content, none has
# leaked, and the copies no longer flatter it.
#
# This split has a second merit. It depends on no seed and on no order, so a document
# that was held out stays held out when the collection grows. It has a limit too: two
# documents that differ by a word have different gists, and may be parted.
#
# Running text can leak as well, and the Bible does quote itself. So was your GPT's test
# a fair one? We cut both texts at their punctuation, and see how much of the validation
# text is in clauses that it had read.

# %%
known = {gist(clause) for clause in re.split("[.:;?!]", training_text)}
clauses = re.split("[.:;?!]", validation_text)
leaked_clauses = [clause for clause in clauses if gist(clause) in known]
share = len("".join(leaked_clauses)) / len(validation_text)
print(f"{share:.1%} of the validation text, such as:")
print(max(leaked_clauses, key=len).strip())
assert share < 0.01

# %% [markdown]
# It is too little to matter, and the baseline had the same advantage.
#
# ## Proof: an honest score
#
# Last, the scoring itself might be wrong. A broken score can flatter a model for
# months, so we try ours where we know the answer. A blind model gives all 2,048 tokens
# the same probability, and so is surprised by exactly 11 bits at each, since
# $2^{11} = 2048$.


# %%
class Blind(nn.Module):
    def forward(self, ids: Tensor) -> Tensor:
        return torch.zeros(*ids.shape, V)  # the same logit for every token


def honest(score: Callable[[nn.Module, str], float]) -> Proof:
    passage = validation_text[:1000] + " café"  # é is one character, but two bytes
    expected = 11 * len(tokenizer.encode(passage)) / len(utf8(passage))
    error = abs(score(Blind(), passage) - expected)
    return within("honest score", error, 1e-4, "a blind model gets the wrong score")


require(honest(plain_bits_per_byte))

# %% [markdown]
# The tempting bug is to score full sequences only, and drop the few tokens that are
# left over at the end. Their bytes are still counted, so every model looks a little
# better than it is.


# %%
def full_sequences_only(model: nn.Module, text: str) -> float:
    ids = tokenizer.encode(text)
    full_sequences = len(ids) // CONTEXT
    ids = LINE_BREAK + ids[: full_sequences * CONTEXT]
    return surprises(model, ids).sum().item() / len(utf8(text))


must_fail(honest(full_sequences_only))

# %% [markdown]
# A model could also cheat by looking at the token that it is asked to predict. The
# causal-leak proof of [chapter 4](04_attention.ipynb) rules that out.

# %%
from solomon.proofs.causality import causal_leak

require(causal_leak(your_gpt, V, 16))

# %% [markdown]
# So your GPT's score stands. If anything it is a little pessimistic, since the first
# tokens of each sequence have almost no context to go on, while counting always had
# all that it could use.
#
# ## The package's versions, which you may skim
#
# This section has no new idea about language models. It writes the batches, the loop
# and the score once more, in the form that the `solomon` package and later chapters
# use: for running text or documents, and for long runs that may be stopped and resumed.
# It is enough to know what each name does.
#
# | Name | What it does | The plain version |
# |---|---|---|
# | `tokenize` | makes a text into one long tensor of ids | `tokenizer.encode` |
# | `Windows` | deals out batches of running text | [`batch_at`](12_learning.ipynb#Epochs:-every-document-once) |
# | `Documents` | deals out padded batches of documents | [`padded`](12_learning.ipynb#Documents-and-padding) and `batch_at` |
# | `train` | the training loop | `plain_train` |
# | `bits_per_byte` | the score | `plain_bits_per_byte` |
#
# They use the `Tokenizer` of [chapter 3](03_tokenizer.ipynb), which has ids for `PAD`
# and `END`, so we train a small one.

# %%
from solomon.text.tokenizer import Tokenizer

small_tokenizer = Tokenizer.train(little_text, vocab_size=512)

# %% [markdown]
# ### Batches for any step
#
# `tokenize` puts `END` first, and again after each document. `Windows` and `Documents`
# are made from its ids, and are then called with the number of a step. Each epoch is
# shuffled with its own seed, which `seed_for` makes by hashing the run's seed and the
# epoch's number. As in the paper, a batch is measured in `tokens`, so it holds many
# short sequences or a few long ones.


# %% tags=["hide-input"]
# export: text.batches
def tokenize(tokenizer: Tokenizer, text: Text) -> Tensor:
    """All ids in one tensor: END first, and again after each document."""
    ids = array("i", [END])  # like a list, in a fraction of the memory
    if isinstance(text, str):
        ids.fromlist(tokenizer.encode(text))
    else:
        for document in text:
            ids.fromlist([*tokenizer.encode(document), END])
    return torch.frombuffer(ids, dtype=torch.int32)


def seed_for(*parts: object) -> int:
    """A seed that depends on `parts` and on nothing else."""
    plain = tuple(int(x) if isinstance(x, Integral) else x for x in parts)
    digest = hashlib.sha256(repr(plain).encode()).digest()
    return int.from_bytes(digest[:7])


class Windows:
    """Batches of running text. `windows(step)` depends on the seed and step alone."""

    def __init__(self, ids: Tensor, context: int, tokens: int, seed: int = 0) -> None:
        self.ids = ids
        self.context = context
        self.seed = seed
        self.rows = max(1, tokens // context)  # the batch size
        self.per_epoch = math.ceil(len(ids) / (self.rows * context))  # batches
        self.epoch = -1  # none has been shuffled yet

    def shuffle(self, epoch: int) -> None:
        """Choose where each window of this epoch starts, and deal them into batches."""
        generator = torch.Generator().manual_seed(seed_for(self.seed, epoch))
        order = torch.randperm(self.per_epoch * self.rows, generator=generator)
        shift = torch.randint(self.context, (), generator=generator)  # one number
        starts = shift + order * self.context
        self.starts = starts.view(self.per_epoch, self.rows)
        self.epoch = epoch

    def __call__(self, step: int) -> Tensor:
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self.epoch:
            self.shuffle(epoch)
        offsets = torch.arange(self.context + 1)
        places = self.starts[index, :, None] + offsets  # (rows, context + 1)
        return self.ids[places % len(self.ids)].long()


# %% [markdown]
# `Windows` cuts running text into sequences of the context length. Here it deals out
# the sixteen numbers from 100 on. In the two steps of one epoch, each of them is a
# target once. Every epoch moves the cuts, so that a token is not always seen at the
# same position, and the end of the text wraps round to its start.

# %%
windows = Windows(torch.arange(100, 116), context=4, tokens=8)
print("step 0:", windows(0).tolist())
print("step 1:", windows(1).tolist())

# %% [markdown]
# `Documents` gives each document a sequence, or several if it is longer than the
# context length. It sorts the sequences by length, and fills each batch with
# neighbours. With sequences of 8, 8, 4, 3, 3 and 2 targets and batches of 16 tokens,
# one batch takes the first two, and another the other four.


# %% tags=["hide-input"]
# export: text.batches
def sequence_edges(ids: Tensor, context: int) -> Tensor:
    """Where each sequence begins, and the last ends. A long document takes many."""
    ends = (ids[:-1] == END).nonzero()[:, 0].tolist()
    edges = array("q")  # of 64-bit integers
    for first, last in pairwise([*ends, len(ids) - 1]):
        edges.extend(range(first, last, context))
    edges.append(len(ids) - 1)
    return torch.frombuffer(edges, dtype=torch.long)


def batch_edges(lengths: Tensor, tokens: int) -> list[int]:
    """Where each batch begins, and the last ends, in the sequences, longest first."""
    longest_first = lengths.sort(descending=True).values
    edges = [0]
    while edges[-1] < len(lengths):
        width = int(longest_first[edges[-1]])  # the others are padded to this
        rows = max(1, tokens // width)
        edges.append(edges[-1] + rows)
    return edges


class Documents:
    """Batches of documents of like length, each from its END to the next."""

    def __init__(self, ids: Tensor, context: int, tokens: int, seed: int = 0) -> None:
        self.ids = ids
        self.seed = seed
        self.starts = sequence_edges(ids, context)
        self.lengths = self.starts.diff()  # each ends where the next begins
        self.edges = batch_edges(self.lengths, tokens)
        self.per_epoch = len(self.edges) - 1
        self.epoch = -1

    def shuffle(self, epoch: int) -> None:
        """Choose this epoch's order of sequences, longest first, and of batches."""
        generator = torch.Generator().manual_seed(seed_for(self.seed, epoch))
        count = len(self.lengths)
        # A random fraction gives sequences of equal length new companions.
        tie_breaks = torch.rand(count, generator=generator, dtype=torch.float64)
        self.row_order = (tie_breaks - self.lengths).argsort()
        self.batch_order = torch.randperm(self.per_epoch, generator=generator).tolist()
        self.epoch = epoch

    def __call__(self, step: int) -> Tensor:
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self.epoch:
            self.shuffle(epoch)
        batch = self.batch_order[index]
        rows = self.row_order[self.edges[batch] : self.edges[batch + 1]]
        lengths = self.lengths[rows, None]
        offsets = torch.arange(int(lengths.max()) + 1)
        places = self.starts[rows, None] + offsets
        tokens = self.ids[places % len(self.ids)].long()
        return tokens.masked_fill(offsets > lengths, PAD)


# %%
names = tokenize(small_tokenizer, ["Sarah", "Ur"])
print(names.tolist())
print(Documents(names, context=8, tokens=16)(0))

# %% [markdown]
# ### `train`: one loop for every run

# %% tags=["remove-input"]
mark("training")

# %% [markdown]
# `train` is `plain_train` with its choices handed in from outside.
#
# - The *objective* is a model together with its loss. `Objective(model)` turns inputs
#   and targets into the summed loss of `LabelSmoothing`.
# - The *optimiser* comes with its schedule, as `noam_adam`'s does. It is told the run's
#   `progress`, from 0 to 1, which a schedule like your GPT's needs.
# - The *budget* says how long to train: `Budget(steps=100)`, or `Budget(seconds=60)`.
#
# After each step it yields a `Step`, which has the step's `number` and its `loss`. The
# two folded cells define these small classes.


# %% tags=["hide-input"]
# export: train.objective
class Objective(nn.Module):
    """A model and its loss as one module: a batch in, the summed loss out.

    `vocab` is needed only for a model that has no attribute of that name.
    """

    def __init__(
        self, model: nn.Module, smoothing: float = 0.0, *, vocab: int | None = None
    ) -> None:
        super().__init__()
        self.model = model
        self.criterion = LabelSmoothing(vocab or cast(int, model.vocab), PAD, smoothing)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Inputs (B, T) and targets (B, T) -> one number."""
        logits = scores_in(self.model(inputs))
        log_probs = logits.log_softmax(dim=-1)
        return self.criterion(log_probs.flatten(0, 1), targets.flatten())


# %% tags=["hide-input"]
# export: train.loop
class Optimiser(Protocol):
    """Anything that updates weights, given how much of the run has passed."""

    def step(self, *, progress: float) -> None: ...


class Step(NamedTuple):
    """Where a run stands."""

    number: int = 0
    seconds: float = 0.0
    tokens: int = 0
    loss: float = math.nan
    halted: bool = False  # it has been asked to stop early


@dataclass(frozen=True)
class Budget:
    """How long to train: for `seconds` if they are given, or else for `steps`."""

    steps: int = 0
    seconds: float | None = None

    def progress(self, step: Step) -> float:
        """0 at the start and 1 at the end."""
        if self.seconds is not None:
            return step.seconds / self.seconds
        return step.number / self.steps if self.steps else 1.0


class Diverged(ArithmeticError):
    """The loss or its gradient is no longer a finite number."""


# %% [markdown]
# The middle paragraph of the loop is the one that you know, with one more precaution.
# If the loss is no longer a finite number, it stops before the update, which would
# destroy the weights. The rest is for resuming. Like the batch, dropout's random
# numbers depend only on the seed and the step's number, so a run can go on exactly from
# the `Step` that is given as `start`. `halt` lets a caller stop it early, and `clock`
# tells the time.
#
# `.to` moves the batch to wherever the weights are, such as a graphics card. A card
# works through a queue of operations while Python runs ahead. Whenever Python reads a
# number from it, Python has to wait until the queue is empty. So we fetch the loss and
# the gradient's norm together, and `non_blocking` says not to wait for the batch's
# copy.


# %%
# export: train.loop
def train(
    objective: nn.Module,
    optimiser: Optimiser,
    batches: Callable[[int], Tensor],
    budget: Budget,
    *,
    seed: int = 0,
    start: Step | None = None,
    halt: Callable[[], bool] = lambda: False,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[Step]:
    """Train until the budget is spent or `halt()` is true, yielding after each step."""
    objective.train()  # dropout on
    parameters = list(objective.parameters())
    device = parameters[0].device
    step = Step() if start is None else start._replace(halted=False)
    start_time = clock() - step.seconds

    while budget.progress(step) < 1 and not step.halted:
        torch.manual_seed(seed_for(seed, "dropout", step.number))
        batch = Batch(batches(step.number))
        inputs = batch.inputs.to(device, non_blocking=True)
        targets = batch.targets.to(device, non_blocking=True)

        objective.zero_grad()
        loss = objective(inputs, targets) / batch.ntokens
        loss.backward()
        grad_norm = nn.utils.clip_grad_norm_(parameters, max_norm=1.0)
        loss_value, norm_value = torch.stack([loss, grad_norm]).tolist()
        if not math.isfinite(loss_value + norm_value):
            raise Diverged(f"the loss stopped being finite at step {step.number + 1}")
        optimiser.step(progress=budget.progress(step))

        step = Step(
            number=step.number + 1,
            seconds=clock() - start_time,
            tokens=step.tokens + batch.ntokens,
            loss=loss_value,
            halted=halt(),
        )
        yield step


# %% [markdown]
# From the same start and the same batches, the two loops must arrive at the same
# weights.

# %%
batches = Windows(tokenize(small_tokenizer, little_text), CONTEXT, tokens=256)

plain = small_model()
list(plain_train(plain, batches, steps=20))  # `list` takes all that it yields

packaged = small_model()
schedule = noam_adam(packaged, d_model=64, factor=0.5, warmup=60)
list(train(Objective(packaged), schedule, batches, Budget(steps=20)))

error = max(gap(a, b) for a, b in zip(plain.parameters(), packaged.parameters()))
require(within("the same loop", error, 1e-4, "the two loops differ"))

# %% [markdown]
# ### `bits_per_byte`, a batch at a time
#
# `bits_per_byte(model, tokenizer, text)` takes its batches from `Documents`. It puts
# `END` in front of the text, where we put a line break. Otherwise it must agree with
# our `surprises`.


# %% tags=["hide-input"]
# export: generation.scoring
def device_of(model: object) -> torch.device:
    """Where a model keeps its weights."""
    parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
    return parameters[0].device if parameters else torch.device("cpu")


def bits_per_byte(
    model: LanguageModel | nn.Module,
    tokenizer: Tokenizer,
    text: str | list[str],
    *,
    context: int | None = None,
) -> float:
    """The surprise at every token, each scored once, over the text's UTF-8 bytes.

    Sequences hold `context` tokens (by default, `max_len`) and do not overlap.
    A list is scored as documents, each with an end token that counts as one byte.
    """
    if not text:
        raise ValueError("text is empty")
    context = context or window_of(model)
    if context is None:
        raise ValueError("the model has no max_len; give its window as context=")
    model = as_language_model(model)
    batches = Documents(tokenize(tokenizer, text), context, tokens=2048)
    nats = 0.0
    with evaluating(model):
        for index in range(batches.per_epoch):
            batch = Batch(batches(index).to(device_of(model)))
            log_probs = model.log_probs(batch.inputs)
            of_targets = log_probs.gather(2, batch.targets[..., None])  # (B, T, 1)
            nats -= of_targets[batch.targets != PAD].sum().item()
    return nats / math.log(2) / len(utf8(text))


# %%
packaged_bits = bits_per_byte(packaged, small_tokenizer, some_validation)
ids = tokenize(small_tokenizer, some_validation).tolist()
plain_bits = surprises(packaged, ids).sum().item() / len(utf8(some_validation))
error = abs(packaged_bits - plain_bits)
require(within("the same score", error, 1e-4, "the two scores differ"))

# %% [markdown]
# ## Recap
#
# - Judge a model on text that was held out, with no copy left in the training text.
# - Give its score in bits per byte, beside a baseline at its best on the same text.
#   Perplexities can be compared only when the tokenizer is the same.
# - Watch both learning curves. When the validation curve turns upwards, the model is
#   overfitting, and its samples will begin to copy its text.
# - Your GPT has passed all these checks, and beats counting.
#
# New terms: [test set](../book/manual/glossary.md#test-set),
# [perplexity](../book/manual/glossary.md#perplexity),
# [learning curve](../book/manual/glossary.md#learning-curve),
# [early stopping](../book/manual/glossary.md#early-stopping),
# [regularisation](../book/manual/glossary.md#regularisation),
# [data leak](../book/manual/glossary.md#data-leak).
#
# ## Exercises
#
# **1.** Two papers score their models on the same text, which has 1,000,000 bytes. One
# tokenizer cuts it into 250,000 tokens, and that model has a perplexity of 30. The
# other cuts it into 400,000, and that model has a perplexity of 10. Which is better?
# Write `from_perplexity(perplexity, tokens, size)`, which gives the bits per byte for a
# text of that many tokens and `size` bytes. Call `check_conversion(from_perplexity)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_conversion(from_perplexity: Callable) -> None:
    for perplexity, tokens, size, wanted in [
        (2, 100, 100, 1.0),
        (16, 100, 100, 4.0),
        (16, 100, 400, 1.0),
        (2048, 300, 1000, 3.3),
    ]:
        what = f"a perplexity of {perplexity}, on {tokens} tokens of {size} bytes"
        expect(what, from_perplexity(perplexity, tokens, size), wanted)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# The model with the higher perplexity is the better one.
def our_from_perplexity(perplexity: float, tokens: int, size: int) -> float:
    bits_per_token = math.log2(perplexity)
    return bits_per_token * tokens / size


check_conversion(our_from_perplexity)
print(f"the first  {our_from_perplexity(30, 250_000, 1_000_000):.2f} bits per byte")
print(f"the second {our_from_perplexity(10, 400_000, 1_000_000):.2f}")

# %% [markdown]
# **2.** Write a whole training loop, with PyTorch alone and without looking back.
# `my_train(model, batches, learning_rate)` takes one step of `torch.optim.Adam` for
# each tensor in the list `batches`, at a fixed rate. The model is a `SolomonLM`. Each
# tensor holds sequences of tokens, which you must make into inputs and targets. The
# loss is the mean cross-entropy of the targets that are not `PAD`, and the gradient is
# clipped to a length of 1. Return a list of each step's loss. Call
# `check_loop(my_train)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_loop(my_train: Callable) -> None:
    torch.manual_seed(0)
    config = SolomonConfig(vocab=12, d_model=16, N=1, h=2, d_ff=16, dropout=0.0)
    yours = SolomonLM(config)
    control = copy.deepcopy(yours)
    batches = [torch.randint(1, 12, (rows, 6)) for rows in (2, 16, 1, 8, 2, 16)]
    batches[4][0, 3:] = PAD

    adam = torch.optim.Adam(control.parameters(), lr=0.02)
    optimiser = SimpleNamespace(step=lambda progress: adam.step())  # with no schedule
    steps = train(Objective(control), optimiser, lambda i: batches[i], Budget(6))
    wanted = [step.loss for step in steps]

    losses = my_train(yours, batches, 0.02)
    expect("the number of losses", len(losses), len(wanted))
    hints = {
        1: "are the targets shifted, and is it a mean?",
        2: "was there a step of Adam, at this rate?",
        3: "is the gradient cleared, and clipped, and Adam made only once?",
        5: "is padding left out?",
    }
    for number, (got, loss) in enumerate(zip(losses, wanted), start=1):
        what = f"the loss at step {number}"
        if number in hints:
            what += f" ({hints[number]})"
        expect(what, got, loss, tolerance=1e-3)
    ids = batches[0]
    expect("the trained model's outputs", yours(ids), control(ids), tolerance=0.01)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_train(model: nn.Module, batches: list[Tensor], learning_rate: float) -> list:
    optimiser = torch.optim.Adam(model.parameters(), lr=learning_rate)
    losses = []
    for tokens in batches:
        log_probs = model(tokens[:, :-1]).flatten(0, 1)
        targets = tokens[:, 1:].flatten()
        loss = F.cross_entropy(log_probs, targets, ignore_index=PAD)

        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        optimiser.step()
        losses.append(loss.item())
    return losses


check_loop(our_train)

# %% [markdown]
# **3.** Show that it was the lack of text that made our model overfit. Use
# `plain_train` on a new `small_model()`, for the same 180 steps of eight sequences, but
# draw them from all of `training_ids`. Its score on `some_validation` should be better
# than the overfitted model's was at any step. (So small a model, after a few seconds,
# is no match for your GPT or for counting. The point is that its curve does not turn
# upwards.) Pass the model to `check_more_text`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_more_text(model: SolomonLM) -> None:
    expect_a("the model", model, nn.Module)
    bits = plain_bits_per_byte(model, some_validation)
    to_beat = min(unseen for _, unseen in curves.values())
    wanted = f"under {to_beat:.2f}"
    expect_that(bits < to_beat, "its validation score", got=bits, wanted=wanted)
    print(f"≈{bits:.2f}, where the overfitted model's best was ≈{to_beat:.2f}")


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
our_batches = Windows(torch.tensor(training_ids), CONTEXT, tokens=8 * CONTEXT)
our_model = small_model()
list(plain_train(our_model, our_batches, steps=180))
check_more_text(our_model)
