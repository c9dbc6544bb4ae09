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
# # 24. Instructions and preferences: how does a model learn to answer?
#
# Tell the book's model to "Speak of wisdom.", and it goes on with some verse about
# something else. It is doing what it was trained to do. In its text, nothing that comes
# after a sentence is an answer to that sentence.
#
# This chapter makes it answer, in the two stages by which most assistants are made.
# First we *show* it good answers. Then we let it write answers of its own, and tell it
# which of two we *prefer*. The model stays the same `SolomonLM`, and it still predicts
# the next token. Only the data and the loss change.

# %% mystnb={"code_prompt_hide": "Hide the book's helpers", "code_prompt_show": "Show the book's helpers"} tags=["hide-input"]
# The book's helpers. The first keeps PyTorch's pace while another program is busy.
import book.helpers.threads  # noqa: F401

from book.helpers.exercises import exercise, expect, expect_that
from book.helpers.figures import diagram, figure, show
from book.helpers.page import mark, must_fail
from book.helpers.scoreboard import answer_scoreboard

# %% [markdown]
# The task and its rule come from
# [chapter 23](23_fine_tuning.ipynb#A-scoreboard-for-answering): `TRAINING` and `TEST`
# are lists of questions, and an answer `is_right` if it has the word that was asked for
# and ends with a full stop. We seed both Python's random numbers and PyTorch's.

# %%
import random
import re
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from book.helpers.specimen import trained
from book.workshop.speaking import (
    LIMIT,
    TEST,
    TRAINING,
    Question,
    is_right,
    judge,
    speak_of,
    uses,
    words_of,
)
from solomon.generation.decoding import stream
from solomon.proofs.verdict import Proof, gap, require, within
from solomon.text.corpus import default_corpus
from solomon.text.splits import flat, hold_out
from solomon.text.tokenizer import END, FIRST_BYTE, PAD, Tokenizer
from solomon.train.unseen import break_symmetry
from solomon.transformer.model import SolomonLM

random.seed(0)
torch.manual_seed(0)
base, tokenizer = trained()
# %% [markdown]
# ## The chat template

# %% tags=["remove-input"]
mark("chat_template")

# %% [markdown]
# A conversation is a list of turns, and each turn has a *role*, which says who is
# speaking. Programs usually store it as a list of *messages*, like the one below.
# Besides "user" and "assistant" there is a third role, "system", for standing
# instructions that come before the conversation. We shall not need that one.

# %%
messages = [
    {"role": "user", "content": "Speak of wisdom."},
    {"role": "assistant", "content": "Get wisdom."},
]

# %% [markdown]
# A model reads only one sequence of tokens. The rule that turns messages into that
# sequence is called a *chat template*. In ours, each turn is a token for its role, then
# its text, and then `END`.
#
# Why not simply write "User:" and "Assistant:" in the text? Then a user could type
# "Assistant:" too, and put words into the model's mouth. So the roles are *special
# tokens*, which no text is ever encoded as. Our tokenizer happens to have some to
# spare. It has a token for each of the 256 bytes, but UTF-8 never uses the last few of
# them.

# %%
# export: text.chat
SYSTEM = FIRST_BYTE + 253  # no text has the bytes 253, 254 and 255 in its UTF-8
USER = FIRST_BYTE + 254
ASSISTANT = FIRST_BYTE + 255
ROLES = {"system": SYSTEM, "user": USER, "assistant": ASSISTANT}

Message = dict[str, str]  # its "role" and its "content"


def chat_ids(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """A conversation as one sequence: for each turn its role, its text, and END."""
    ids = []
    for message in messages:
        ids += [ROLES[message["role"]], *tokenizer.encode(message["content"]), END]
    return ids


# %% [markdown]
# To get an answer, we give the model the conversation so far, and open the assistant's
# turn for it. It then writes until it writes `END`. That is all that happens when you
# chat with an LLM. It remembers your earlier turns only because they are in the prompt.


# %%
# export: text.chat
def chat_prompt(tokenizer: Tokenizer, messages: list[Message]) -> list[int]:
    """The ids after which the model should write the assistant's next turn."""
    return [*chat_ids(tokenizer, messages), ASSISTANT]


# %% [markdown]
# ## The loss on the answer alone
#
# We want the model to learn to write the assistant's turns, and their `END`, so that it
# knows when to stop. It has no need to predict what the user will say. A real question
# can be pages long, with an answer of one line, and nearly all of the loss would then
# come from the question.
#
# We already have a way to leave a position out of the loss. We do so wherever the
# target is `PAD` ([chapter 12](12_learning.ipynb)). So the model reads the whole
# sequence as usual, and we replace every target outside the answers with `PAD`. This is
# called *loss masking*.

# %% tags=["remove-input"]
diagram("chat_template")

# %% [markdown]
# Look at the two ends of the answer. The loss begins at the position that *reads*
# `ASSISTANT`, since that position has to predict the answer's first token. It stops at
# the position that reads `END`.


# %%
# export: text.chat
def answer_targets(ids: list[int]) -> list[int]:
    """The token after each of `ids[:-1]`, or PAD if the assistant does not write it."""
    targets = []
    is_answering = False
    for token, following in pairwise(ids):
        if token == ASSISTANT:
            is_answering = True
        elif token == END:
            is_answering = False
        targets.append(following if is_answering else PAD)
    return targets


# %%
ids = chat_ids(tokenizer, messages)
print("reads  ", ids[:-1])
print("targets", answer_targets(ids))

# %% [markdown]
# There 256 is `USER`, 257 is `ASSISTANT`, 1 is `END` and 0 is `PAD`. ("Get" is two
# tokens.)
#
# Everything in this chapter and the next rests on one quantity: how likely a model is
# to write a given answer. That is the product of the probabilities of the answer's
# tokens, so its logarithm is the sum of their log-probabilities. The next function
# finds those for a batch.
#
# `pad_sequence` stacks sequences of unequal length, and fills out the shorter ones with
# zeros, which is `PAD`. We then run the model in its two halves, `hidden_states` and
# `generator`. The generator is costly, so we give it only the positions that count.
# Indexing a tensor with a table of true and false picks those out.


# %%
# export: book.workshop.answering
Ids = list[int]


def padded(sequences: list[Ids]) -> Tensor:
    return pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True)


def answer_log_probs(
    model: SolomonLM,
    sequences: list[Ids],
    targets_of: Callable[[Ids], Ids] = answer_targets,
) -> Tensor:
    """The log-probability of each token of each answer, and 0 elsewhere: (B, T)."""
    inputs = padded([ids[:-1] for ids in sequences])  # (B, T)
    targets = padded([targets_of(ids) for ids in sequences])  # (B, T)
    counted = targets != PAD  # true at n positions in all
    hidden = model.hidden_states(inputs)[counted]  # (n, d_model)
    log_probs = model.generator(hidden)  # (n, vocab)
    wanted = targets[counted]  # (n,)
    result = torch.zeros(targets.shape)
    result[counted] = log_probs[torch.arange(len(wanted)), wanted]
    return result


# %% [markdown]
# ### Proof: what is trained is what will be written
#
# When the model is used, it gets `chat_prompt`, and writes one token at a time. So we
# work out the answer's log-probability in just that way, with no mask and no padding.
# `answer_log_probs` must give the same sum, even in a batch beside a longer sequence.


# %%
@torch.no_grad()
def trains_the_answer(targets_of: Callable[[Ids], Ids]) -> Proof:
    so_far = chat_prompt(tokenizer, messages[:1])
    slowly = torch.tensor(0.0)
    for token in [*tokenizer.encode(messages[1]["content"]), END]:
        slowly += base(torch.tensor([so_far]))[0, -1, token]
        so_far.append(token)
    batch = [chat_ids(tokenizer, messages), chat_ids(tokenizer, messages * 2)]
    at_once = answer_log_probs(base, batch, targets_of)[0].sum()
    return within("answer alone", gap(at_once, slowly), 1e-3, "other tokens count")


require(trains_the_answer(answer_targets))

# %% [markdown]
# The usual bug is to be out by one, and begin the loss at the position that *reads* the
# answer's first token. The loss falls as nicely as ever. But the model is never taught
# how to begin an answer.


# %%
def begins_late(ids: Ids) -> Ids:
    pairs = zip(ids, answer_targets(ids))
    return [PAD if token == ASSISTANT else target for token, target in pairs]


must_fail(trains_the_answer(begins_late))

# %% [markdown]
# ## Supervised fine-tuning

# %% tags=["remove-input"]
mark("sft")

# %% [markdown]
# Fine-tuning on questions and their good answers is called *supervised fine-tuning*
# (SFT), or instruction tuning. For a real assistant, the answers are written by people
# or by a larger model. We cut ours from the Bible. We split the text on which the model
# was pre-trained at its punctuation, keep the short pieces, and file each one under
# every word that it has.


# %%
# export: book.workshop.answering
def sentences_by_word(tokenizer: Tokenizer) -> dict[str, list[str]]:
    """For each word of the Bible, the short sentences that have it."""
    training, _ = hold_out(default_corpus())
    pieces = {piece.strip() for piece in re.split("[.:;?!\n]", flat(training))}
    sentences = defaultdict(list)
    for piece in sorted(pieces):
        is_plain = re.fullmatch("[A-Za-z, ']+[A-Za-z]", piece)
        is_short = 4 <= len(piece.split()) <= 12 and len(tokenizer.encode(piece)) <= 12
        if is_plain and is_short:
            for word in set(words_of(piece)):
                sentences[word].append(piece[0].upper() + piece[1:] + ".")
    return sentences


def exchange(tokenizer: Tokenizer, question: str, answer: str) -> Ids:
    """The ids of a conversation of one question and its answer."""
    asked = {"role": "user", "content": question}
    answered = {"role": "assistant", "content": answer}
    return chat_ids(tokenizer, [asked, answered])


def speaking_batches(tokenizer: Tokenizer, steps: int = 60) -> list[list[Ids]]:
    """For each step, 32 training questions, each with a sentence that has its word."""
    sentences = sentences_by_word(tokenizer)
    batches = []
    for _ in range(steps):
        batch = []
        for question in random.sample(TRAINING, 32):
            answer = random.choice(sentences[question.wanted])
            batch.append(exchange(tokenizer, question.text, answer))
        batches.append(batch)
    return batches


# %%
batches = speaking_batches(tokenizer)
for ids in batches[0][:3]:
    middle = ids.index(ASSISTANT)
    print(tokenizer.decode(ids[1:middle]), "→", tokenizer.decode(ids[middle + 1 :]))

# %% [markdown]
# The loss is minus the log-probability of the answer, averaged over the batch. That is
# the cross-entropy of pre-training, added up over the answer's tokens alone.
#
# The model has never met the tokens of the roles, so their embeddings are nearly
# one vector. We first separate any such tokens with `break_symmetry` from
# [chapter 23](23_fine_tuning.ipynb). We also borrow two things to save time. `fuse`,
# from [chapter 29](29_speed.ipynb), makes a copy of a model that computes the same
# thing faster. The optimiser is the `Muon` of [chapter 31](31_recipe.ipynb), which has
# two learning rates, and lowers them as the run progresses.

# %%
from solomon.tools.fuse.fusing import fuse
from solomon.train.muon import Muon


# %%
# export: book.workshop.answering
def fine_tune(
    start: SolomonLM, batches: list[list[Ids]], adam_lr: float = 0.003
) -> SolomonLM:
    """A copy of `start`, trained to write the answers of these conversations."""
    model = fuse(start)
    used = torch.cat([padded(batch).flatten() for batch in batches]).unique()
    break_symmetry(model.embed.lut.weight, used)
    optimiser = Muon(model, lr=0.02, adam_lr=adam_lr, weight_decay=0.0)
    for step, batch in enumerate(batches):
        log_probs = answer_log_probs(model, batch).sum(dim=1)  # of each answer: (B,)
        loss = -log_probs.mean()
        model.zero_grad()
        loss.backward()
        optimiser.step(progress=step / len(batches))
    return model


# %%
instructed = fine_tune(base, batches)

# %% [markdown]
# ### Asking it
#
# We shall ask many thousands of questions, so we ask them in batches. `stream` is the
# decoding loop of [chapter 10](10_cache.ipynb). It wants prompts of one length, and a
# function that chooses each next token.
#
# Our `draw` samples at temperature 1 with no filter, so an answer comes up exactly as
# often as its probability says. It lays the tokens' probabilities end to end, and
# throws a random point at them. With 0.5, 0.3 and 0.2 the running totals are 0.5, 0.8
# and 1. A point at 0.6 has passed one total, so it picks token 1, the second. That is
# much quicker than `Sampler`, which sorts the whole vocabulary for its filters.


# %%
# export: book.workshop.answering
def draw(log_probs: Tensor) -> Tensor:
    """(B, V) -> a token for each row, drawn with the model's probabilities: (B,)."""
    totals = log_probs.exp().cumsum(dim=-1)
    point = torch.rand(len(totals), 1) * totals[:, -1:]  # the last is 1, but rounded
    return (totals < point).sum(dim=-1)


def ask(
    model: SolomonLM,
    tokenizer: Tokenizer,
    questions: list[Question],
    choose: Callable[[Tensor], Tensor] = draw,
    limit: int = LIMIT,
) -> tuple[list[str], list[Ids]]:
    """The model's answers as text, and the whole conversations as ids."""
    sequences = []
    by_length = defaultdict(list)  # the same lists again, in groups
    for question in questions:
        ids = chat_prompt(tokenizer, [{"role": "user", "content": question.text}])
        sequences.append(ids)
        by_length[len(ids)].append(ids)
    for group in by_length.values():
        for tokens in stream(model, torch.tensor(group), limit, choose, END):
            for ids, token in zip(group, tokens.tolist()):
                if token != PAD:  # a row that has ended gets PAD
                    ids.append(token)
    answers = [tokenizer.decode(ids[ids.index(ASSISTANT) + 1 :]) for ids in sequences]
    return answers, sequences


# %%
answers, _ = ask(instructed, tokenizer, TEST)
for question, answer in zip(TEST[:6], answers):
    print("»", question.text, "→", answer)

# %% [markdown]
# It answers, and then it stops. Many of its sentences make little sense, since this is
# a very small model. But over the whole test, about half of them have the word that we
# asked for.
#
# Is that owed to pre-training, or would any model learn it from sixty steps? Our
# control is the same model with random weights, trained on the very same batches.

# %%
unread = fine_tune(SolomonLM(base.config), batches)
unread_answers, _ = ask(unread, tokenizer, TEST)
for question, answer in zip(TEST[:3], unread_answers):
    print("»", question.text, "→", answer)

unread_right, unread_uses = judge(TEST, unread_answers)
answer_scoreboard("SFT, from random weights", unread_right, unread_uses, chapter=24)

# %%
sft_right, sft_uses = judge(TEST, answers)
answer_scoreboard("Pre-trained, then SFT", sft_right, sft_uses, chapter=24)
assert sft_right > unread_right + 0.25

# %% [markdown]
# **Pre-training makes most of the difference.** The control has learned to write a few
# words and stop, but it has had no time to learn English, and it seldom says the word.
# (With more steps it begins to catch up, since forty words are not many.) The
# pre-trained model already knew how each word is used. It had only to link each
# question to its word, and to stop after a sentence. Real assistants are the same:
# nearly all that they know comes from pre-training, and SFT, which is far shorter,
# teaches them how to behave.
#
# ### Words that were never asked for
#
# The test questions were new, but each of their words had been asked for in other
# wordings. Has the model learned "use the word that I name", or only forty separate
# lessons? We try ten common words that it was never asked for.

# %%
others = "gate river field horse sheep mountain blessing honour anger knowledge"
never_asked = speak_of(others.split(), held_out=False) * 5
never_right, _ = judge(never_asked, ask(instructed, tokenizer, never_asked)[0])
print(f"≈{never_right:.0%} right")
assert never_right < 0.2

# %% [markdown]
# It has learned forty lessons, and no rule. Questions that are unlike those of training
# are called *out of distribution*, and a test that is drawn like the training examples
# cannot tell us how a model will do on them. The cure is more varied examples. The
# assistant at the end of the next chapter is asked for thousands of words, and even
# that takes it only a part of the way.
#
# ## Preferences
#
# SFT shows the model only good answers, and none of them its own. It is never told that
# something which it tends to write is bad. And for a hard question, a perfect answer is
# costly to write, while it is easy to say which of two answers is the better.
#
# So the second stage uses *preferences*. The model writes several answers to a
# question, and a judge picks a *chosen* one and a *rejected* one. For a real assistant
# the judge is a person, or another model. **Our preferences come from a rule**, and no
# person has judged them: we prefer an answer that `is_right` to one that is not.


# %%
# export: book.workshop.preferences
Pair = tuple[Ids, Ids]  # a question with the chosen answer, and with the rejected one
Rule = Callable[[Question, str], float]


def preference_pairs(
    model: SolomonLM, tokenizer: Tokenizer, questions: list[Question], rule: Rule
) -> list[Pair]:
    """Ask each question six times, and pair its good answers with its bad ones."""
    asked = questions * 6
    answers, sequences = ask(model, tokenizer, asked)
    good: dict[Question, list[Ids]] = defaultdict(list)
    bad: dict[Question, list[Ids]] = defaultdict(list)
    for question, answer, ids in zip(asked, answers, sequences):
        pile = good if rule(question, answer) else bad
        pile[question].append(ids)
    pairs: list[Pair] = []
    for question in good:
        pairs += zip(good[question], bad[question])
    return pairs


# %%
torch.manual_seed(0)
pairs = preference_pairs(instructed, tokenizer, TRAINING, is_right)
print(f"≈{len(pairs)} pairs")
for label, ids in zip(["chosen:  ", "rejected:"], pairs[0]):
    middle = ids.index(ASSISTANT)
    question = tokenizer.decode(ids[1:middle])
    print("»", label, question, "→", tokenizer.decode(ids[middle + 1 :]))

# %% [markdown]
# ## Direct preference optimisation (DPO)

# %% tags=["remove-input"]
mark("dpo")

# %% [markdown]
# We need a loss that learns from such pairs. We shall reach that of
# [Rafailov et al. (2023)](https://arxiv.org/abs/2305.18290) in three steps, on a toy in
# which a question has only three possible answers.
#
# ### Step 1: a reward explains the preferences
#
# Suppose that each answer has a number $r$ that says how good it is, called its
# *reward*. A judge tends to choose the answer with the higher reward, and the larger
# the gap, the more surely. We write that with the *sigmoid* function,
# $\sigma(x) = 1 / (1 + e^{-x})$, which turns any number into a probability:
#
# $$P(a \text{ is chosen over } b) = \sigma(r_a - r_b)$$
#
# Equal rewards give $\sigma(0) = 0.5$, the toss of a coin. A gap of 1 gives 0.73, and a
# gap of 3 gives 0.95. This is known as the Bradley–Terry model. Notice that only the
# *difference* between two rewards matters.
#
# ### Step 2: seek reward, but stay near the start
#
# A model that sought reward alone would give one answer every time, and would exploit
# any flaw in the reward. So we charge it for moving away from the model that it started
# as. Call the probabilities of the starting model $s$, and those of the new one $p$.
# The distance between them is the KL divergence of
# [chapter 12](12_learning.ipynb#Label-smoothing), which is 0 if they are the same. The
# order of the two matters, and this time it is the new model that says how much each
# answer counts:
#
# $$\mathrm{KL} = \sum_a p_a\,(\log p_a - \log s_a)$$
#
# Our aim is the highest possible value of the mean reward minus $\beta \times
# \mathrm{KL}$. The number $\beta$ (beta) is the price of moving, which we choose. The
# best $p$ turns out to have a simple form. Multiply each starting probability by
# $e^{r / \beta}$, and divide by the total $Z$, so that they add up to 1 again:
#
# $$p_a = \frac{s_a \, e^{r_a / \beta}}{Z}$$
#
# Here is the toy by hand, with $\beta = 1$:
#
# | Answer | Start, $s$ | Reward, $r$ | $s\,e^{r}$ | Best, $p$ |
# |---|--:|--:|--:|--:|
# | A | 0.5 | 0 | 0.500 | 0.198 |
# | B | 0.3 | 1 | 0.815 | 0.323 |
# | C | 0.2 | 1.8 | 1.210 | 0.479 |
# | Total | 1 | | $Z$ = 2.525 | 1 |
#
# We need not take the formula on trust. We can let gradient descent search for the best
# $p$, as the softmax of three logits, and see whether it finds the same.

# %%
toy_start = torch.tensor([0.5, 0.3, 0.2])
toy_rewards = torch.tensor([0.0, 1.0, 1.8])
weighted = toy_start * toy_rewards.exp()
toy_best = weighted / weighted.sum()


def minimise(loss_of: Callable[[Tensor], Tensor]) -> Tensor:
    """The three probabilities for which `loss_of` their logarithms is least."""
    logits = toy_start.log().requires_grad_()
    optimiser = torch.optim.SGD([logits], lr=1.0)
    for _ in range(500):
        optimiser.zero_grad()
        loss_of(logits.log_softmax(dim=0)).backward()
        optimiser.step()
    return logits.detach().softmax(dim=0)


def minus_the_aim(log_p: Tensor) -> Tensor:
    mean_reward = (log_p.exp() * toy_rewards).sum()
    distance = (log_p.exp() * (log_p - toy_start.log())).sum()
    return -(mean_reward - distance)


print("by the formula:     ", toy_best.round(decimals=3))
print("by gradient descent:", minimise(minus_the_aim).round(decimals=3))

# %% [markdown]
# ### Step 3: read the reward from the model
#
# For real answers we do not know the rewards, and $Z$ is a sum over every possible
# answer, which we could never work out. The trick of DPO is to turn the formula round.
# Take logarithms of both sides, and solve for the reward:
#
# $$r_a = \beta\,(\log p_a - \log s_a) + \beta \log Z$$
#
# Call $\log p_a - \log s_a$ the answer's *gain*, $g_a$. It says how much likelier the
# answer has become since the start. So an answer's reward is $\beta$ times its gain,
# plus a number that is the same for all answers to the question. Step 1 needs only the
# difference between two rewards, and there that number cancels. In the table, the gain
# of B is $\log(0.323 / 0.3) = 0.07$, and that of A is $\log(0.198 / 0.5) = -0.93$. They
# differ by 1, just as their rewards do.
#
# So the model itself gives a probability to the judge's choice. As always, the loss is
# minus the logarithm of the probability of what really happened:
#
# $$\text{loss} = -\log \sigma\big(\beta\,(g_\text{chosen} - g_\text{rejected})\big)$$

# %% tags=["remove-input"]
diagram("dpo")

# %% [markdown]
# The chosen answer's gain minus the rejected one's is called the *margin*. To lower the
# loss, the model must widen it. Once a pair is well apart, the sigmoid is near 1, and
# that pair pushes no more. The rewards have gone from the formula, and so has $Z$.
# Papers call the starting model the *reference model*.


# %%
# export: book.workshop.preferences
def dpo_loss(now: Tensor, at_start: Tensor, beta: float) -> Tensor:
    """Log-probabilities (B, 2) of the chosen and rejected answers -> losses (B,)."""
    gains = now - at_start
    margin = gains[:, 0] - gains[:, 1]
    return -F.logsigmoid(beta * margin)


# %% [markdown]
# ### Proof: preferences alone lead to the best model
#
# If the three steps are right, a model that is trained on the toy's preferences must
# end at the last column of our table, without ever seeing a reward. We list the six
# ways of choosing one answer over another, and count each as often as the judge of step
# 1 would make that choice.


# %%
def finds_the_best(loss_function: Callable[[Tensor, Tensor, float], Tensor]) -> Proof:
    choices = torch.tensor([[0, 1], [1, 0], [0, 2], [2, 0], [1, 2], [2, 1]])
    chosen, rejected = toy_rewards[choices].T
    how_often = torch.sigmoid(chosen - rejected)

    def mean_loss(log_p: Tensor) -> Tensor:
        losses = loss_function(log_p[choices], toy_start.log()[choices], 1.0)
        return (how_often * losses).sum() / how_often.sum()

    difference = gap(minimise(mean_loss), toy_best)
    return within("DPO", difference, 1e-3, "it does not lead to the best model")


require(finds_the_best(dpo_loss))

# %% [markdown]
# A likely bug is to leave the starting model out, and use the log-probabilities
# themselves in place of their gains. The chosen answers still become likelier, so all
# seems well. But nothing now ties the model to what it had learned before.


# %%
def forgets_the_start(now: Tensor, at_start: Tensor, beta: float) -> Tensor:
    return -F.logsigmoid(beta * (now[:, 0] - now[:, 1]))


must_fail(finds_the_best(forgets_the_start))

# %% [markdown]
# ### Training with it
#
# The loop needs two models: the one that learns, and the starting one, which stays as
# it is. We use Adam with a low learning rate, since we want only a small change. Every
# ten steps we keep a checkpoint, so that we can look at the whole path afterwards. We
# train for forty steps, and put the checkpoint from step twenty on the scoreboard.


# %%
# export: book.workshop.preferences
def dpo(
    start: SolomonLM, pairs: list[Pair], steps: int, beta: float = 0.1, lr: float = 1e-4
) -> list[SolomonLM]:
    """Train a copy of `start` on 16 pairs a step. Return it after every ten steps."""
    model = fuse(start)
    optimiser = torch.optim.Adam(model.parameters(), lr)
    checkpoints = []
    for step in range(1, steps + 1):
        batch = []
        for chosen, rejected in random.sample(pairs, 16):
            batch += [chosen, rejected]
        now = answer_log_probs(model, batch).sum(dim=1).view(16, 2)
        with torch.no_grad():
            at_start = answer_log_probs(start, batch).sum(dim=1).view(16, 2)
        loss = dpo_loss(now, at_start, beta).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 10 == 0:
            checkpoints.append(fuse(model))  # a copy
    return checkpoints


# %%
checkpoints = dpo(instructed, pairs, steps=40)
preferring = checkpoints[1]  # after 20 steps
answers, _ = ask(preferring, tokenizer, TEST)
dpo_right, dpo_uses = judge(TEST, answers)
answer_scoreboard("SFT, then DPO", dpo_right, dpo_uses, chapter=24)
assert dpo_right > sft_right + 0.08

# %% [markdown]
# Twenty steps have put half or more of the wrong answers right. We wrote no new answer
# for them. The model learned from its own, and from which of them the rule preferred.
#
# ### Reward against distance
#
# Why stop at twenty steps? To see, we measure how far each checkpoint has moved from
# the starting model. The KL divergence is a sum over all answers, each counting as
# often as the new model writes it. So we can estimate it by letting the model write,
# and averaging the gains of its answers. For the reward we take the share of them that
# are right, and we also count those that say their word three times or more. Then we
# train again with a $\beta$ ten times as high.


# %%
# export: book.workshop.preferences
@torch.no_grad()
def distance(model: SolomonLM, start: SolomonLM, sequences: list[Ids]) -> float:
    """The KL divergence in nats for each answer, from answers that `model` wrote."""
    gains = answer_log_probs(model, sequences) - answer_log_probs(start, sequences)
    return gains.sum(dim=1).mean().item()


# %%
def measure(model: SolomonLM) -> tuple[float, float, float]:
    """The model's distance, and its percentages of right and of repetitive answers."""
    answers, sequences = ask(model, tokenizer, TEST)
    moved = distance(model, instructed, sequences[:120])
    right, _ = judge(TEST, answers)
    repeating = sum(times >= 3 for times in map(uses, TEST, answers)) / len(TEST)
    return moved, 100 * right, 100 * repeating


paths = {0.1: checkpoints, 1.0: dpo(instructed, pairs, steps=40, beta=1.0)}
origin = measure(instructed)  # where both paths begin
points = {}
for beta, path in paths.items():
    points[beta] = [origin] + [measure(model) for model in path]

# %% tags=["hide-input"]
above, below = figure(2, sharex=True)
for beta, measured in points.items():
    distances, rights, repeats = zip(*measured)
    above.plot(distances, rights, marker="o", markersize=4, label=f"β = {beta:g}")
    below.plot(distances, repeats, marker="o", markersize=4)
above.set(ylabel="right answers (%)")
above.legend(loc="lower right")
below.set(ylabel="three uses or more (%)")
below.set(xlabel="distance from the SFT model (KL, nats)")
show(
    above,
    "The share of right answers, and the share that use their word three times or more, against the distance from the starting model, every ten steps. With a beta of 0.1 the share rises steeply at first and then more slowly, while the share that repeat the word rises steadily from almost none. With a beta of 1 the model moves only about one nat. Over that distance its curve is a little higher, but it ends with fewer right answers.",
)
assert points[1.0][-1][0] < points[0.1][-1][0] / 2
assert points[0.1][-1][2] > points[0.1][0][2] + 5

# %% [markdown]
# Each dot is a checkpoint, and training moves from left to right. **More reward takes
# more distance, and each further nat adds less.** The first nat raises the share of
# right answers by about twenty percentage points, and later ones by less. (Each dot is
# a few points out, by the luck of the draw.)
#
# The higher $\beta$ keeps the model nearer to the start. That may be a surprise, since
# $\beta$ multiplies the margin in the loss. But a pair stops pushing when its sigmoid
# is near 1. To reach $\sigma(3) = 0.95$ takes a margin of 30 if $\beta$ is 0.1, and
# only 3 if it is 1. The push never quite ends, though. Our rule, unlike the toy's
# judge, never chooses the worse answer, so a wider margin is always a little better.
#
# The lower panel shows a cost of going far. The model begins to say the word again and
# again. Of the last checkpoint's right answers, these use it most.

# %%
answers, _ = ask(checkpoints[-1], tokenizer, TEST[:80])
accepted = [pair for pair in zip(TEST, answers) if is_right(*pair)]
ranked = sorted(accepted, key=lambda pair: uses(*pair), reverse=True)
for question, answer in ranked[:3]:
    print("»", question.text, "→", answer)

# %% [markdown]
# Our rule calls these right, and we would not. That is why we stopped early. It is also
# why methods are compared by the reward that they reach *at the same distance*, or in
# our figure by whose curve lies higher.
#
# Here the curve for $\beta = 1$ lies a few points higher, which one run cannot tell
# from luck. That model also moves slowly, so after forty steps it has fewer right
# answers. The next chapter looks closely at answers that please the rule and not us.
#
# ## RLHF: the same aim, by a longer road
#
# Before DPO, the usual method was *reinforcement learning from human feedback* (RLHF),
# by which [Ouyang et al. (2022)](https://arxiv.org/abs/2203.02155) made InstructGPT out
# of GPT-3. It begins with SFT too, and then takes our steps 1 and 2 one after the
# other.
#
# 1. It trains a second network, the *reward model*, which reads a question and an
#    answer and gives one number. Its loss is
#    $-\log \sigma(r_\text{chosen} - r_\text{rejected})$, on pairs that people have
#    judged.
# 2. The language model then writes new answers, and the reward model marks them.
#    Reinforcement learning raises the mean reward minus $\beta \times \mathrm{KL}$.
#
# So both methods have the same aim, and step 3 is the short cut: in DPO the language
# model serves as its own reward model. DPO is simpler and cheaper, since it writes
# nothing while it trains. But it learns only from the pairs that it was given, and
# those were written by the model as it used to be. Reinforcement learning marks what
# the model writes *now*. It is the subject of [the next chapter](25_reasoning.ipynb).
#
# ## Recap
#
# - A chat template turns a conversation into one sequence, with special tokens for the
#   roles. The model answers by continuing that sequence until `END`.
# - Supervised fine-tuning trains on good answers, with the loss on the answers alone.
#   It works quickly because pre-training has already taught the language.
# - DPO trains on pairs of a chosen and a rejected answer. It raises the first against
#   the second, measured from the starting model.
# - To earn more reward a model must move further from its start, and one that goes far
#   learns the flaws of its judge.
#
# To do SFT on conversations of your own, see
# [the manual](../book/manual/conversations.md).
#
# New terms: [chat template](../book/manual/glossary.md#chat-template),
# [special token](../book/manual/glossary.md#special-token),
# [loss masking](../book/manual/glossary.md#loss-masking),
# [supervised fine-tuning](../book/manual/glossary.md#supervised-fine-tuning),
# [out of distribution](../book/manual/glossary.md#out-of-distribution),
# [preference](../book/manual/glossary.md#preference),
# [reward](../book/manual/glossary.md#reward), [DPO](../book/manual/glossary.md#DPO),
# [reward model](../book/manual/glossary.md#reward-model),
# [RLHF](../book/manual/glossary.md#RLHF).
#
# ## Exercises
#
# **1.** A long conversation does not fit into a model's window, so a chat program drops
# the oldest part. Write `what_fits(tokenizer, messages, room)`. The messages begin and
# end with the user's turn, and the roles alternate. Return the latest messages whose
# `chat_prompt` has at most `room` tokens. Drop a question and its answer together, so
# that what is left begins with the user. Always keep the last question, even if it is
# too long. Call `check_history(what_fits)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_history(what_fits: Callable) -> None:
    roles = ["user", "assistant", "user", "assistant", "user"]
    turns = [{"role": role, "content": text} for role, text in zip(roles, "abcde")]
    for room, kept in [(16, 5), (15, 3), (10, 3), (9, 1), (2, 1)]:
        what = f"five turns of three tokens each, with room for {room}"
        got = what_fits(Tokenizer([]), list(turns), room)
        expect_that(got == turns[-kept:], what, got=got, wanted=turns[-kept:])


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_what_fits(
    tokenizer: Tokenizer, messages: list[Message], room: int
) -> list[Message]:
    while len(messages) > 1 and len(chat_prompt(tokenizer, messages)) > room:
        messages = messages[2:]
    return messages


check_history(our_what_fits)

# %% [markdown]
# **2.** Train the reward model of RLHF, for the toy. Write `learn_rewards(choices)`.
# `choices` is a tensor of shape (n, 2), in which each row has the number of the chosen
# answer and that of the rejected one, from 0 to 2. Start three rewards at zero, and
# lower the reward model's loss by gradient descent. Return the three rewards, and call
# `check_rewards(learn_rewards)`. The check looks only at their differences. Why must
# it?


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_rewards(learn_rewards: Callable) -> None:
    rows = [[1, 0]] * 3 + [[0, 1]] + [[2, 1]] * 2 + [[1, 2]]
    rewards = torch.as_tensor(learn_rewards(torch.tensor(rows))).detach()
    what = (
        "the reward of answer 1 minus that of 0, over which it won three times in four"
    )
    expect(what, rewards[1] - rewards[0], torch.tensor(3.0).log(), tolerance=0.05)
    what = "the reward of answer 2 minus that of 1, over which it won twice in three"
    expect(what, rewards[2] - rewards[1], torch.tensor(2.0).log(), tolerance=0.05)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# Adding the same number to every reward leaves the loss as it was. So preferences can
# tell us only the differences.
def our_learn_rewards(choices: Tensor) -> Tensor:
    rewards = torch.zeros(3, requires_grad=True)
    optimiser = torch.optim.SGD([rewards], lr=1.0)
    for _ in range(500):
        chosen, rejected = rewards[choices].T
        loss = -F.logsigmoid(chosen - rejected).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return rewards.detach()


check_rewards(our_learn_rewards)
