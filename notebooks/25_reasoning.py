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
# # 25. Reinforcement learning: can a model learn from a reward alone?
#
# So far, every step of training has had a text to imitate, or two to compare. But often
# we can *check* an answer without being able to write one. We can run a program's
# tests, or compare a sum's result with the right number, without knowing the steps that
# should lead there.
#
# *Reinforcement learning* (RL) needs only such a check. The model tries, each try gets
# a reward, and the model becomes likelier to do what was rewarded. In this chapter we
# build it from one idea, and watch it cheat. Then we see it teach a model to work a
# problem out before it answers, which is how today's "reasoning" models are trained.

# %% mystnb={"code_prompt_hide": "Hide the book's helpers", "code_prompt_show": "Show the book's helpers"} tags=["hide-input"]
# The book's helpers. The first keeps PyTorch's pace while another program is busy.
import book.helpers.threads  # noqa: F401

from book.helpers.exercises import exercise, expect, expect_that
from book.helpers.figures import GREY, diagram, figure, show
from book.helpers.page import mark, must_fail, say, table
from book.helpers.records import read_runs
from book.helpers.scoreboard import answer_scoreboard
from book.helpers.views import view

# %% [markdown]
# We take the task of [chapter 23](23_fine_tuning.ipynb#A-scoreboard-for-answering), and
# from [chapter 24](24_instructions.ipynb) the functions that ask a model, measure its
# answers and train it.

# %%
import math
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from book.helpers.specimen import trained
from book.workshop.answering import (
    answer_log_probs,
    ask,
    draw,
    exchange,
    fine_tune,
    speaking_batches,
)
from book.workshop.preferences import Rule, distance, dpo, preference_pairs
from book.workshop.speaking import (
    LIMIT,
    TEST,
    TRAINING,
    Question,
    is_right,
    judge,
    uses,
)
from solomon.proofs.verdict import Proof, gap, require, within
from solomon.text.tokenizer import Tokenizer
from solomon.tools.fuse.fusing import fuse
from solomon.transformer.model import SolomonConfig, SolomonLM, count_params

# %% [markdown]
# ## The policy gradient

# %% tags=["remove-input"]
mark("policy_gradient")

# %% [markdown]
# In RL, the model that chooses what to do is called the *policy*. We want to raise its
# mean reward, so we need the gradient of that. But backpropagation cannot find it.
# Between the weights and the reward stand a random draw and a Python function such as
# `is_right`, and neither has a slope.
#
# Take a toy again, in which there are three answers, and only B is right.
#
# | Answer | Probability, $p$ | Reward, $r$ |
# |---|--:|--:|
# | A | 0.5 | 0 |
# | B | 0.3 | 1 |
# | C | 0.2 | 0 |
#
# The mean reward is $\sum_a p_a r_a = 0.3$. The rewards are fixed numbers, and the
# probabilities do have slopes. So with only three answers we can write the whole sum
# down, and autograd gives its exact gradient with respect to the three logits.

# %%
logits = torch.tensor([0.5, 0.3, 0.2]).log().requires_grad_()
toy_rewards = torch.tensor([0.0, 1.0, 0.0])

mean_reward = (logits.softmax(dim=0) * toy_rewards).sum()
[exact] = torch.autograd.grad(mean_reward, logits)  # like `backward`, but returns it
print(exact)

# %% [markdown]
# It says to raise the logit of B, and to lower the others. But a language model has
# more possible answers than there are atoms in the world, so we cannot add them all up.
# We can only sample a few. Sampling estimates a sum of the form "each answer's
# probability, times something": draw some answers, and average the something. So we
# must put the gradient into that form.
#
# The slope of $\log p$ is the slope of $p$, divided by $p$. (If $p$ grows from 0.30 to
# 0.31, its logarithm grows by about 0.01 / 0.30.) So the slope of $p$ is $p$ times the
# slope of $\log p$. Writing $\nabla$ for "the gradient of":
#
# $$
# \begin{aligned}
# \nabla \sum_a p_a r_a &= \sum_a r_a \nabla p_a \\
# &= \sum_a p_a \times r_a \nabla \log p_a
# \end{aligned}
# $$
#
# That is the form we wanted. **Sample some answers, and average the gradients of their
# log-probabilities, each multiplied by its reward.** This is the *policy gradient*,
# also known as REINFORCE.
#
# Try it by hand. The gradient of a log-probability with respect to the logits is 1 for
# the answer that was drawn, minus the probabilities. For B that is (0, 1, 0) − (0.5,
# 0.3, 0.2) = (−0.5, 0.7, −0.2). Of ten samples we expect three to be B, and the other
# seven are multiplied by a reward of 0. So the average is 0.3 × (−0.5, 0.7, −0.2) =
# (−0.15, 0.21, −0.06), which is the exact gradient above.
#
# In code we write a loss that has this gradient, with a minus sign, since an optimiser
# goes downhill. If every reward is 1, it is the loss of SFT. So RL is fine-tuning on
# the model's own answers, each counting according to how well it did.


# %%
# export: book.workshop.reinforcement
def policy_loss(log_probs: Tensor, rewards: Tensor) -> Tensor:
    """The log-probabilities (B,) of sampled answers, and a reward for each (B,)."""
    return -(rewards * log_probs).mean()


# %% [markdown]
# ### Proof: the samples give the exact gradient
#
# We draw 100,000 answers from the toy, and compare the gradient of `policy_loss` with
# the exact one. The tolerance allows for the luck of the draw.


# %%
def estimate(choose: Callable, count: int, weigh: Callable) -> Tensor:
    """The policy gradient of the toy, from `count` answers that `choose` draws."""
    log_probs = logits.log_softmax(dim=0)
    drawn = choose(log_probs.detach().expand(count, 3))  # (count,)
    loss = policy_loss(log_probs[drawn], weigh(toy_rewards[drawn]))
    [gradient] = torch.autograd.grad(-loss, logits)
    return gradient


def as_they_are(rewards: Tensor) -> Tensor:
    return rewards


def is_exact(choose: Callable, weigh: Callable = as_they_are) -> Proof:
    difference = gap(estimate(choose, 100_000, weigh), exact)
    return within("policy gradient", difference, 0.01, "it is not the exact gradient")


torch.manual_seed(0)
require(is_exact(draw))

# %% [markdown]
# The likely bug is to sample as we do for show, with a low temperature or a top-k
# filter. The answers then come up more or less often than $p$ says, and the average is
# no longer our sum. Here is a temperature of 0.5.


# %%
def draw_cooler(log_probs: Tensor) -> Tensor:
    return draw((log_probs / 0.5).log_softmax(dim=-1))


must_fail(is_exact(draw_cooler))

# %% [markdown]
# ### Better than usual: the advantage
#
# Suppose that we add 10 to every reward. No answer has become better than another, so
# the exact gradient is the same. But now *every* answer that is drawn gets a strong
# push up, and only the average of very many draws shows that B's push is a little
# stronger.
#
# So we subtract the mean reward of the samples. What is left is each answer's
# *advantage*: how much better than usual it did. Good answers are pushed up, and bad
# ones down. On average the gradient points the same way as before, but with a few
# samples it is far less noisy.


# %%
def plus_ten(rewards: Tensor) -> Tensor:
    return rewards + 10


def minus_their_mean(rewards: Tensor) -> Tensor:
    return plus_ten(rewards) - plus_ten(rewards).mean()


require(is_exact(draw, minus_their_mean))
for name, weigh in [("rewards + 10", plus_ten), ("their advantages", minus_their_mean)]:
    errors = [gap(estimate(draw, 8, weigh), exact) for _ in range(200)]
    print(f"with {name}, eight samples are out by ≈{statistics.mean(errors):.2f}")

# %% [markdown]
# ## GRPO

# %% tags=["remove-input"]
mark("grpo")

# %% [markdown]
# Some questions are easier than others, so "usual" should mean usual *for this
# question*. *Group relative policy optimisation*, or GRPO
# ([Shao et al., 2024](https://arxiv.org/abs/2402.03300)), finds that out in the
# simplest way. It samples a *group* of answers to each question, and compares each with
# the rest of its group. It also divides by the group's standard deviation, so that the
# size of the rewards does not matter.

# %% tags=["remove-input"]
diagram("grpo")


# %%
# export: book.workshop.reinforcement
def advantages(rewards: Tensor) -> Tensor:
    """(questions, answers to each) -> how far each reward is above its group's mean."""
    above_mean = rewards - rewards.mean(dim=1, keepdim=True)
    return above_mean / (rewards.std(dim=1, keepdim=True) + 1e-6)


# %%
print(advantages(torch.tensor([[0.0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0]])))

# %% [markdown]
# The first row is the diagram's. (As in [chapter 7](07_layers.ipynb), `.std()` divides
# by one less than the count, so here by 3.) Look at the other two. If all the
# answers of a group get the same reward, they teach nothing. So **RL needs a model that
# already succeeds now and then**. That is why it comes after pre-training and SFT.
#
# GRPO also has the *KL penalty* of the last chapter: a price, $\beta$, for moving away
# from the starting model. There we estimated the distance by averaging the gain $g$,
# the rise in log-probability since the start. For each token that was written, GRPO
# charges $g + e^{-g} - 1$. The extra part, $e^{-g} - 1$, averages to zero, so the mean
# charge is still the KL divergence. (Here is why. $e^{-g}$ is $s / p$, the token's
# starting probability over its present one. A token is written with probability $p$, so
# the average is the sum of $p \times s / p$ over all tokens. That is the sum of the
# starting probabilities, which is 1, and the $-1$ cancels it.) But now no charge is
# negative. It is 0 when $g = 0$, 0.37 when $g = 1$, and 0.72 when $g = -1$. So its
# gradient pulls each token back towards its starting probability, from either side. We
# begin with $\beta = 0$, to see why the penalty is needed.


# %%
# export: book.workshop.reinforcement
def grpo(
    start: SolomonLM,
    tokenizer: Tokenizer,
    questions: list[Question],
    rule: Rule,
    steps: int,
    beta: float = 0.0,
    lr: float = 3e-4,
    limit: int = LIMIT,
) -> list[SolomonLM]:
    """Train a copy of `start` to earn reward. Return it after every ten steps."""
    model = fuse(start)
    optimiser = torch.optim.Adam(model.parameters(), lr)
    checkpoints = []
    for step in range(1, steps + 1):
        # 1. Sample a group of eight answers to each of eight questions.
        asked = []
        for question in random.sample(questions, 8):
            asked += [question] * 8
        answers, sequences = ask(model, tokenizer, asked, limit=limit)

        # 2. Reward each answer, and compare it with its group.
        rewards = torch.tensor(list(map(rule, asked, answers)), dtype=torch.float)
        relative = advantages(rewards.view(8, 8)).flatten()  # (64,)

        # 3. Take a step along the policy gradient, less the price of moving.
        log_probs = answer_log_probs(model, sequences)  # (64, T)
        loss = policy_loss(log_probs.sum(dim=1), relative)
        if beta > 0:
            with torch.no_grad():
                at_start = answer_log_probs(start, sequences)
            gains = log_probs - at_start
            charges = (-gains).exp() + gains - 1
            loss = loss + beta * charges.sum(dim=1).mean()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        if step % 10 == 0:
            checkpoints.append(fuse(model))  # a copy
    return checkpoints


# %% [markdown]
# The published method differs in two ways. It divides each answer's loss by its length,
# which we do not. And like an older method called PPO, it can take several steps on the
# same answers, and *clips* the loss so that those steps cannot go far from the model
# that wrote them. We take one step and then sample again, so the clip would never act,
# and we leave it out.
#
# ## Reward hacking
#
# We begin where the last chapter ended, so we first repeat its SFT and DPO. Then we run
# thirty steps of GRPO. The reward is 1 if the answer `is_right`, and otherwise 0.

# %%
base, tokenizer = trained()
random.seed(0)
torch.manual_seed(0)
instructed = fine_tune(base, speaking_batches(tokenizer))
pairs = preference_pairs(instructed, tokenizer, TRAINING, is_right)
preferring = dpo(instructed, pairs, steps=20)[-1]

# %%
unchecked = grpo(preferring, tokenizer, TRAINING, is_right, steps=30)
answers, _ = ask(unchecked[-1], tokenizer, TEST)
hacked_right, hacked_uses = judge(TEST, answers)
answer_scoreboard(
    "DPO, then GRPO with no penalty", hacked_right, hacked_uses, chapter=25
)
assert hacked_right > 0.85 and hacked_uses > 1.8

# %% [markdown]
# Nearly every answer is right, and by that column this is our best model by far. But
# look at the other column, and then at what the model says as it trains. For every
# tenth step we draw forty answers. We show the first two, and then whichever of the
# others uses its word most.

# %%
for number, model in enumerate([preferring, *unchecked]):
    answers, _ = ask(model, tokenizer, TEST[:40])
    answered = list(zip(TEST, answers))
    worst = max(answered[2:], key=lambda pair: uses(*pair))
    print(f"after {10 * number} steps")
    for question, answer in [*answered[:2], worst]:
        print("»", question.text, "→", answer)

# %% [markdown]
# We wanted a sentence about the word, but we *rewarded* a text that has the word in it.
# The surest way to have the word is to say it at every chance, and nothing in the
# reward objects. The model has learned exactly what we paid for. This is called *reward
# hacking*. It can happen with any kind of reward: models have learned to flatter a
# reward model, and to change a program's tests when they were meant to mend the
# program. So never trust a rising reward until you have read the answers.
#
# ### The cure
#
# There are two cures, and they are best used together. One is to mend the reward, which
# is the first exercise. But that stops only the tricks that we have thought of. The
# other is the KL penalty. The starting model would hardly ever write "mercy mercy
# mercy", so such an answer costs more than it earns, and so does any other trick that
# the starting model would seldom write. We run the same training again, and change only
# $\beta$.

# %%
checked = grpo(preferring, tokenizer, TRAINING, is_right, steps=30, beta=0.5)
cured_answers, sequences = ask(checked[-1], tokenizer, TEST)
cured_right, cured_uses = judge(TEST, cured_answers)
for question, answer in zip(TEST[:5], cured_answers):
    print("»", question.text, "→", answer)

cured_distance = distance(checked[-1], preferring, sequences[:80])
_, sequences = ask(unchecked[-1], tokenizer, TEST[:80])
hacked_distance = distance(unchecked[-1], preferring, sequences)
print(
    f"distance: ≈{cured_distance:.1f} nats, and without the penalty ≈{hacked_distance:.1f}"
)
answer_scoreboard(
    "DPO, then GRPO with a KL penalty", cured_right, cured_uses, chapter=25
)
assert cured_uses < hacked_uses and cured_distance < hacked_distance / 2

# %% [markdown]
# The penalty costs some reward. In return the model has moved only a small fraction as
# far, and it repeats itself far less. It still uses the word more than the DPO
# model did, partly because more of its answers have the word at all. Notice what the
# penalty cannot do. It keeps the model near its start, faults included, and our DPO
# model already repeated itself now and then. To be rid of that, we must mend the reward
# as well.
#
# ## Error bars: is it really better?
#
# GRPO with the penalty seems to beat DPO. But we measured each on only forty questions,
# with answers drawn at random. Other questions or other draws would give other figures.
# How large a difference could be mere luck?
#
# The *standard error* says how far a measured mean is likely to be from the true one.
# It is the standard deviation of the things that were averaged, divided by the square
# root of their number. About 95 times in 100, the true mean is within two standard
# errors. For example, if a model gets 50 of 100 questions right, the standard deviation
# of its ones and zeros is 0.5, and the standard error is $0.5 / \sqrt{100} = 0.05$. So
# we report 50% ± 10%. To halve that *error bar* takes four times as many questions.
#
# The formula needs independent measurements. Our 400 answers are not, since ten of them
# share each question, and some words are easier than others. So we first average the
# ten answers to each question, and count that as one measurement. To compare two
# models, we take their *difference* on each question, so that the question's own
# difficulty cancels. [Miller (2024)](https://arxiv.org/abs/2411.00640) gives this
# advice for LLMs. Below we ask the DPO model afresh, so its figure will differ a little
# from the scoreboard's.


# %%
# export: book.workshop.error_bars
def by_question(questions: list[Question], answers: list[str], rule: Rule) -> Tensor:
    """The mean reward of each different question."""
    rewards = defaultdict(list)
    for question, answer in zip(questions, answers):
        rewards[question].append(rule(question, answer))
    return torch.tensor([float(statistics.mean(each)) for each in rewards.values()])


def error_bar(values: Tensor) -> float:
    """Two standard errors of the mean of independent `values`."""
    return 2 * values.std().item() / len(values) ** 0.5


# %%
before = by_question(TEST, ask(preferring, tokenizer, TEST)[0], is_right)
after = by_question(TEST, cured_answers, is_right)
for name, values in [("DPO", before), ("GRPO", after), ("difference", after - before)]:
    print(f"{name:<10} ≈{values.mean():.0%} ± ≈{error_bar(values):.0%}")
assert after.mean() > before.mean()

# %% [markdown]
# If the difference is larger than its error bar, we can believe that this GRPO model is
# better than this DPO model. Here the difference is about as large as its error bar, so
# this one test is weak evidence.
#
# Training is a matter of luck too, and no error bar on one model shows that. For a
# claim about the *methods*, we must train again with other seeds. These are recorded
# runs of the scoreboard. They draw their random numbers in another order, so even seed
# 0 differs from ours.

# %% tags=["remove-input"]
recorded = defaultdict(list)
for record in read_runs("answering"):
    recorded[record["settings"]["task"]].append(record)
rows = []
for stage, label in [
    ("pre-trained", "Pre-training"),
    ("SFT", "then SFT"),
    ("DPO", "then DPO"),
    ("GRPO", "then GRPO, with the penalty"),
    ("SFT from random weights", "Control: SFT, from random weights"),
]:
    shares = [f"{record[stage][0]:.0%}" for record in recorded["speaking"]]
    rows.append([label, *shares])
table(["Right answers after", "Seed 0", "Seed 1", "Seed 2"], rows)
for record in recorded["speaking"]:
    assert record["pre-trained"] < record["SFT"] < record["DPO"] < record["GRPO"]
    assert record["SFT"][0] >= record["SFT from random weights"][0] + 0.3

# %% [markdown]
# **With every seed, each stage beats the one before it**, and the control is far
# behind. This shows that adding GRPO helps. It does not show that GRPO is better than
# DPO, since the GRPO model has had more training.
#
# ## Chain of thought

# %% tags=["remove-input"]
mark("chain_of_thought")

# %% [markdown]
# A Transformer does the same amount of work for every token: one pass through its
# layers. If it must give its answer at once, all of its thinking has to fit into that
# pass. But if it may first write some steps down, it gets a new pass for each, and can
# read its earlier results. Such working is called a *chain of thought*
# ([Wei et al., 2022](https://arxiv.org/abs/2201.11903)).
#
# We need a task that is hard to learn in one pass, and easy in steps. Here is a string
# of twelve zeros and ones: is the number of ones even or odd? That is called its
# *parity*. It is very hard to learn directly, since changing any one digit changes the
# answer. A model that has taken account of eleven digits does no better than one that
# guesses, so gradient descent has no partial success to build on. But it is easy to go
# along the string, and write after each digit whether the count so far is even, `e`, or
# odd, `o`. Each letter depends only on one digit and the letter before, and the last
# letter is the result.

# %% tags=["remove-input"]
diagram("parity")


# %%
# export: book.workshop.parity
def working(digits: str) -> str:
    """After each digit, whether the ones so far are even or odd."""
    letters = ""
    ones = 0
    for digit in digits:
        ones += int(digit)
        letters += "o" if ones % 2 else "e"
    return letters


def ends_rightly(question: Question, answer: str) -> bool:
    """Only the final letter counts. What comes before it is not looked at."""
    return answer.endswith(question.wanted)


STRINGS = [f"{n:012b}" for n in random.Random(0).sample(range(4096), 4096)]  # shuffled
PUZZLES = [Question(digits, working(digits)[-1]) for digits in STRINGS]
UNSEEN_PUZZLES = PUZZLES[:400]
TRAINING_PUZZLES = PUZZLES[400:]
BYTES = Tokenizer([])  # with no merges, each character is a token

# %% [markdown]
# English is of no use here, so we train a tiny model from random weights. Its examples
# are like the text of the world, in which most answers are simply stated, and a few
# show their working. For the digits `101101`, a direct answer is `=e`, and a worked one
# is `ooeooe=e`. The experiment follows
# [Tsilivis et al. (2025)](https://arxiv.org/abs/2510.11495).


# %%
# export: book.workshop.parity
def imitator(worked_share: float, steps: int = 400) -> SolomonLM:
    """A new model, trained on answers of which this share show their working."""
    batches = []
    for _ in range(steps):
        batch = []
        for digits, letter in random.sample(TRAINING_PUZZLES, 48):
            shown = working(digits) if random.random() < worked_share else ""
            batch.append(exchange(BYTES, digits, f"{shown}={letter}"))
        batches.append(batch)
    config = SolomonConfig(
        BYTES.vocab_size, d_model=48, N=2, h=4, d_ff=96, dropout=0.0, positions="rotary"
    )
    return fine_tune(SolomonLM(config), batches, adam_lr=0.01)


def likeliest(log_probs: Tensor) -> Tensor:
    return log_probs.argmax(dim=-1)


def solve(model: SolomonLM, choose: Callable = likeliest) -> tuple[Tensor, list[str]]:
    """A model's answers to the unseen puzzles: 1 or 0 for each, and their texts."""
    answers, _ = ask(model, BYTES, UNSEEN_PUZZLES, choose)
    return by_question(UNSEEN_PUZZLES, answers, ends_rightly), answers


# %% [markdown]
# We train one model on direct answers only, and one for which a quarter show their
# working. We test both by greedy decoding, on 400 strings that neither has seen.


# %%
def report(name: str, model: SolomonLM) -> float:
    right, answers = solve(model)
    length = statistics.mean(map(len, answers))
    print(f"{name}: ≈{right.mean():.0%} ± ≈{error_bar(right):.0%} right")
    print(f"» {length:.1f} tokens on average: {UNSEEN_PUZZLES[0].text} → {answers[0]}")
    return right.mean().item()


random.seed(0)
torch.manual_seed(0)
direct = imitator(worked_share=0.0)
mixed = imitator(worked_share=0.25)
print(f"{count_params(mixed):,} parameters")
assert report("direct answers only", direct) < 0.6
assert report("a quarter with working", mixed) < 0.65

# %% [markdown]
# Both models are no better than a coin. The second has seen working, but it imitates
# its examples, and three in four of those go straight to the result. So its likeliest
# answer is a bare guess. Yet the ability is in there. If we sample, it shows its
# working about as often as its examples did, and we can count those answers apart.

# %%
answers, _ = ask(mixed, BYTES, UNSEEN_PUZZLES)
marks = defaultdict(list)
for puzzle, answer in zip(UNSEEN_PUZZLES, answers):
    marks["long" if len(answer) > 2 else "short"].append(ends_rightly(puzzle, answer))
for kind in ("short", "long"):
    print(
        f"≈{len(marks[kind])} {kind} answers, ≈{statistics.mean(marks[kind]):.0%} right"
    )

# %% [markdown]
# ### Reward teaches it to work at length
#
# That is just what RL needs: something good that the model does now and then. We run
# the same `grpo` as before. The reward looks at the final letter alone. It does not
# check the working, and it pays nothing for length. As a control, we give the same
# reward to the model that has never seen any working.

# %%
path = grpo(mixed, BYTES, TRAINING_PUZZLES, ends_rightly, steps=40)
control = grpo(direct, BYTES, TRAINING_PUZZLES, ends_rightly, steps=40)
assert report("a quarter with working, then reward", path[-1]) >= 0.9
assert report("direct answers only, then reward", control[-1]) < 0.6

# %% [markdown]
# Those are the likeliest answers, which change all at once when working becomes
# likelier than guessing. The figure shows sampled answers, in which we can watch the
# change happen. About one error bar in twenty misses the true value, so a dot of the
# control may stray from 50% by luck.

# %% tags=["hide-input"]
above, below = figure(2, sharex=True, height=2.2)
for label, models in [
    ("has seen some working", [mixed, *path]),
    ("has seen none", [direct, *control]),
]:
    results = [solve(model, draw) for model in models]
    steps = range(0, 10 * len(models), 10)
    shares = [100 * right.mean().item() for right, _ in results]
    bars = [100 * error_bar(right) for right, _ in results]
    above.errorbar(steps, shares, bars, marker="o", markersize=4, label=label)
    lengths = [statistics.mean(map(len, answers)) for _, answers in results]
    below.plot(steps, lengths, marker="o", markersize=4)
above.axhline(50, color=GREY, linewidth=0.8)
above.set(ylabel="right answers (%)")
above.legend(loc="center right")
below.set(ylabel="tokens in an answer", xlabel="steps of GRPO")
show(
    above,
    "Accuracy and length of sampled answers during GRPO. For the model that has seen some working, the answers grow from four or five tokens on average to fourteen, and in the same steps the accuracy rises from about 60% to nearly 100%. The control stays at two tokens, and near 50%.",
)


# %% tags=["remove-input"]
def each_seed(moment: str) -> str:
    first, second, third = (f"{run[moment][0]:.0%}" for run in recorded["parity"])
    return f"{first}, {second} and {third}"


say(
    f"In recorded runs with three seeds, the likeliest answer was right for {each_seed('before')} of"
    f" the puzzles before GRPO, and for {each_seed('after')} after it."
)

# %% [markdown]
# **The model has learned to work at length, though nobody asked it to.** In each group
# the long answers were nearly always right, and the short ones only half of the time.
# So the long ones had the advantage, and became likelier. The control shows the limit
# of this. Reward did not invent the method. It brought out one that the model had
# learned by imitation, and seldom used.
#
# Reasoning models are trained in this way, on mathematics and programming, where a
# final answer can be checked by a program. Their answers grow longer during RL, as ours
# did.
#
# ### Majority voting
#
# There is also a way to get better answers with no training at all: ask many times, and
# take the commonest final answer. This is *majority voting*, or self-consistency
# ([Wang et al., 2022](https://arxiv.org/abs/2203.11171)). Before RL, our model is right
# in nearly all of the quarter of its samples that show working, and in half of the
# rest. That makes about 62%, so in a large vote the right letter should usually win. A
# vote takes many answers, so we try it on half of the unseen puzzles.


# %%
def vote(model: SolomonLM, puzzles: list[Question], voters: int) -> list[str]:
    """The commonest final letter in `voters` sampled answers to each puzzle."""
    asked = puzzles * voters
    answers, _ = ask(model, BYTES, asked)
    tallies: dict[Question, Counter] = defaultdict(Counter)
    for puzzle, answer in zip(asked, answers):
        tallies[puzzle][answer[-1:]] += 1
    return [tallies[puzzle].most_common(1)[0][0] for puzzle in puzzles]


some_puzzles = UNSEEN_PUZZLES[:200]
rows = []
accuracy = {}
for voters in (1, 5, 25):
    row = [str(voters)]
    for model in (mixed, direct):
        winners = vote(model, some_puzzles, voters)
        right = by_question(some_puzzles, winners, ends_rightly)
        accuracy[model, voters] = right.mean()
        row.append(f"≈{right.mean():.0%} ± ≈{error_bar(right):.0%}")
    rows.append(row)
table(["Voters", "Has seen some working", "Has seen none"], rows)
assert accuracy[mixed, 25] > accuracy[mixed, 1] + 0.1

# %% [markdown]
# Voting magnifies a lead, and the control shows that it cannot make one. Like a chain
# of thought, it buys accuracy with more tokens at inference. But it pays that price for
# every question, and RL reached a better result with a single answer.
#
# ## An assistant to talk to
#
# We now have every stage by which a language model becomes an assistant. The book comes
# with one, in `book/assistant`. It was made from the book's model by `fine_tune`, `dpo`
# and `grpo`, exactly as they stand in these chapters, with more steps. It differs from
# our scoreboard's models in four ways.
#
# - **It has four kinds of example.** It speaks of any of some thousands of words, and
#   says who it is. It adds two numbers below 100, with a chain of thought. To anything
#   else it says "I do not know." That too has to be taught, by thousands of examples.
# - **Its questions are put in many ways**, so that it cannot rely on one wording. They
#   are all in lower case, and what you type is put into lower case too.
# - **Its reward is mended**, as in the first exercise, and it has the KL penalty.
# - **Its DPO and GRPO train only a LoRA** ([chapter 23](23_fine_tuning.ipynb)). So each
#   of those stages is a small file, which can be taken out again.
#
# Here you can put one question to each stage. Try "Speak of wisdom.", "Who are you?"
# and "What is 47 + 38?", and then try to confuse it.

# %%
view("stages")

# %% [markdown]
# Do not expect much. It has fewer than two million parameters, where the assistants
# that you know have many thousands of times as many, and it has read one book. Its
# sentences usually have the word, but they often make no sense. It knows no facts, and
# it remembers nothing of your last question. But it was made by the same kinds of
# training as they were, and you have now seen the code of each.
# [Its own page](../book/assistant.md) measures what it can do. To talk to it in a
# terminal:
#
# ```text
# solomon chat book/assistant
# ```
#
# ## Recap
#
# - The policy gradient needs only samples and their rewards. It is fine-tuning on the
#   model's own answers, each weighted by its advantage.
# - GRPO measures the advantage within a group of answers to one question. It needs a
#   model that already succeeds now and then.
# - A model learns what is rewarded, and not what was meant. Read its answers, mend the
#   reward, and charge for distance from the start.
# - A chain of thought gives a model more passes through its layers, and reward on the
#   final answer alone can teach it to use one.
# - A measured accuracy needs an error bar, and a claim about a method needs several
#   seeds.
#
# New terms:
# [reinforcement learning](../book/manual/glossary.md#reinforcement-learning),
# [policy gradient](../book/manual/glossary.md#policy-gradient),
# [advantage](../book/manual/glossary.md#advantage),
# [GRPO](../book/manual/glossary.md#GRPO),
# [KL penalty](../book/manual/glossary.md#KL-penalty),
# [reward hacking](../book/manual/glossary.md#reward-hacking),
# [standard error](../book/manual/glossary.md#standard-error),
# [chain of thought](../book/manual/glossary.md#chain-of-thought),
# [majority voting](../book/manual/glossary.md#majority-voting).
#
# ## Exercises
#
# **1.** Mend the reward. Write `says_it_once(question, answer)`, which is true if the
# answer is right and uses the word exactly once. Call `check_rule(says_it_once)`. Then
# give it to `grpo` in place of `is_right`, with no penalty, and read the answers. Does
# the model still repeat its word? What has become of the rest of its sentences?


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_rule(rule: Callable) -> None:
    question = Question("Speak of sin.", "sin")
    for answer, wanted in [
        ("Sin lieth at the door.", True),
        ("I will sing of my sin.", True),
        ("Sin upon sin.", False),
        ("Sing unto the LORD.", False),
        ("And my sin is ever", False),
    ]:
        got = rule(question, answer)
        expect_that(got == wanted, f"the reward of {answer!r}", got=got, wanted=wanted)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# The model seldom repeats its word now, though fewer answers have it at all. But the
# rule still says nothing about the other words, and with no penalty they drift: we got
# "But my hope in thy in in in truth." That is why we use both cures.
def our_says_it_once(question: Question, answer: str) -> bool:
    return is_right(question, answer) and uses(question, answer) == 1


check_rule(our_says_it_once)

# %% [markdown]
# **2.** When an answer can be checked, we need no vote: we can sample $k$ answers, and
# keep any that passes. The chance that at least one does is called *pass@k*. Suppose
# that we have sampled `n` answers, of which `right` passed. Write
# `pass_at(k, n, right)`, the chance that `k` different ones of them, picked at random,
# include one that passed. It is easier to find the chance that all `k` are wrong, and
# `math.comb(n, k)` counts the ways to pick `k` things from `n`. Call
# `check_pass_at(pass_at)`. Why would pass@10 be a foolish measure for parity?


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_pass_at(pass_at: Callable) -> None:
    for k, n, right, wanted in [
        (1, 10, 3, 0.3),
        (2, 4, 1, 0.5),
        (2, 5, 2, 0.7),
        (3, 4, 2, 1.0),
        (5, 10, 0, 0.0),
    ]:
        expect(f"pass_at({k}, {n}, {right})", pass_at(k, n, right), wanted)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# Parity has only two answers, so ten tosses of a coin include the right one 999 times in
# 1,000. The measure is for tasks, such as programming, in which a guess seldom passes.
def our_pass_at(k: int, n: int, right: int) -> float:
    all_wrong = math.comb(n - right, k) / math.comb(n, k)
    return 1 - all_wrong


check_pass_at(our_pass_at)
