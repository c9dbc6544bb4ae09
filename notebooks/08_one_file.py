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
# # 8. A GPT in one file: what does the whole program look like?
#
# You have built every part of a Transformer, and tried each on a small model that reads
# characters. Those models still spell badly. This chapter puts the parts into one
# program, which reads a text file, trains for a minute or two, and writes whole
# sentences.
#
# A stack of causal Transformer blocks that is trained to guess the next token is called
# a *GPT*, a "generative pre-trained Transformer". *Pre-training* is the usual name for
# what we have been doing all along: training on plain text, before a model is taught
# any particular job. Today's LLMs are GPTs too. They are far larger than ours and have
# read far more, but you would recognise nearly every line of them.

# %% mystnb={"code_prompt_hide": "Hide the book's helpers", "code_prompt_show": "Show the book's helpers"} tags=["hide-input"]
# The book's helpers. The first keeps PyTorch's pace while another program is busy.
import book.helpers.threads  # noqa: F401

import copy
from collections.abc import Callable

from book.helpers.exercises import exercise, expect, expect_a
from book.helpers.figures import diagram, figure, show
from book.helpers.page import must_fail, say
from book.helpers.scoreboard import scoreboard
from book.helpers.your_gpt import show_changes, show_short_text, whole_program

# %% tags=["remove-input"]
diagram("one_file")

# %% [markdown]
# The program borrows nothing from earlier chapters. It needs only PyTorch and Python's
# own library, so each part is written out again, in its plainest form. The cells that
# begin with `# export: book.gpt`, taken in order after these imports, are the file
# `book/gpt.py`. The cells between them try the parts out.

# %%
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# %% [markdown]
# ## The configuration
#
# Some numbers are chosen by us, and not by training: how wide the model is, say, or how
# many steps it takes. They are called *hyperparameters*, and together they are the
# *configuration*. We keep them in one place, and shall see at the end of the chapter
# how to choose them.
#
# `@dataclass` writes the class's `__init__` for us. So `Config()` holds these values,
# and `Config(blocks=4)` changes one of them.


# %%
# export: book.gpt
@dataclass
class Config:
    vocab: int = 2048  # V, the number of different tokens
    context: int = 64  # T, the most tokens that the model reads at once
    d_model: int = 128  # the width of the residual stream
    heads: int = 4  # in each block; RoPE needs an even number of channels in each
    blocks: int = 2
    batch_size: int = 32  # B, the number of sequences in a batch
    steps: int = 1000
    learning_rate: float = 0.012  # about the highest that training will use


# %% [markdown]
# ## The text
#
# Your text will be in a file, so let us put the Bible in one too, in a temporary
# folder. We read it back, and hold out its last tenth for validation, as in
# [chapter 2](02_bigram.ipynb). (`utf-8-sig` is UTF-8, but skips the invisible mark that
# some editors put at the start of a file.)


# %%
# export: book.gpt
def read_and_split(path: Path) -> tuple[str, str]:
    """A file's first nine tenths, to train on, and its last tenth, for validation."""
    text = path.read_text(encoding="utf-8-sig")
    cut = len(text) * 9 // 10
    return text[:cut], text[cut:]


# %%
import tempfile

from solomon.text.corpus import default_corpus

folder = tempfile.TemporaryDirectory()
bible = Path(folder.name, "bible.txt")
bible.write_text(default_corpus(), encoding="utf-8")

training, validation = read_and_split(bible)
print(f"{len(training):,} characters to train on, {len(validation):,} held out")

# %% [markdown]
# ## The tokenizer
#
# This is the byte-pair encoding of [chapter 3](03_tokenizer.ipynb). We need no padding
# or end token here, so byte $b$ simply has the id $b$, and merges are numbered
# from 256.
#
# The pattern that cuts the text into pieces is shorter too. In it, `\w` is a letter or
# a digit, `\s` is white space, and `[^\w\s]` is anything else. `{1,24}` means one to 24
# of the thing before it, `?` means that the thing before it is optional, and `|` means
# "or".
#
# Two savings make `learn_merges` fast enough. It handles each different piece once, and
# counts its pairs as many `times` as the piece occurs. And after a merge it does not
# count everything again. It takes away the pairs of each piece that changes, and adds
# the pairs that the piece has afterwards.

# %%
# export: book.gpt
# A piece is a word or some punctuation, with the space before it, or one white space.
PIECE = re.compile(r" ?\w{1,24}| ?[^\w\s]{1,16}\n?|\s")
Pair = tuple[int, int]


def merge(ids: list[int], pair: Pair, new: int) -> list[int]:
    """Replace each occurrence of `pair` with `new`."""
    merged: list[int] = []
    for token in ids:
        if merged and (merged[-1], token) == pair:
            merged[-1] = new
        else:
            merged.append(token)
    return merged


def learn_merges(text: str, vocab: int) -> list[Pair]:
    """Merge the commonest pair of neighbours until there are `vocab` tokens."""
    times = Counter(PIECE.findall(text))
    words = {piece: list(piece.encode("utf-8")) for piece in times}
    counts: Counter[Pair] = Counter()

    def count_pairs(piece: str, sign: int) -> None:
        for pair in pairwise(words[piece]):
            counts[pair] += sign * times[piece]

    for piece in words:
        count_pairs(piece, +1)
    merges = []
    for new in range(256, vocab):
        if counts.total() == 0:  # a short text can run out of pairs
            break
        [(best, _)] = counts.most_common(1)
        merges.append(best)
        for piece, word in words.items():
            if best[0] in word and best in pairwise(word):  # the quick test first
                count_pairs(piece, -1)
                words[piece] = merge(word, best, new)
                count_pairs(piece, +1)
    return merges


# %% [markdown]
# To encode a piece, we apply the earliest merge that fits it, again and again. A text
# repeats its words, so `encode` does this once for each different piece.


# %%
# export: book.gpt
class Tokenizer:
    def __init__(self, merges: list[Pair]) -> None:
        self.merges = {pair: new for new, pair in enumerate(merges, start=256)}
        self.spellings = [bytes([byte]) for byte in range(256)]
        for left, right in merges:
            self.spellings.append(self.spellings[left] + self.spellings[right])

    def encode_piece(self, piece: str) -> list[int]:
        ids = list(piece.encode("utf-8"))
        while True:
            fitting = [pair for pair in pairwise(ids) if pair in self.merges]
            if not fitting:
                return ids
            earliest = min(fitting, key=lambda pair: self.merges[pair])
            ids = merge(ids, earliest, self.merges[earliest])

    def encode(self, text: str) -> list[int]:
        pieces = PIECE.findall(text)
        ids_of = {piece: self.encode_piece(piece) for piece in set(pieces)}
        return [token for piece in pieces for token in ids_of[piece]]

    def decode(self, ids: list[int]) -> str:
        data = b"".join(self.spellings[token] for token in ids)
        return data.decode("utf-8", errors="replace")


# %% [markdown]
# The tokenizer learns from the training text alone, so that it knows nothing of the
# validation text either.

# %%
config = Config()
tokenizer = Tokenizer(learn_merges(training, config.vocab))
ids = torch.tensor(tokenizer.encode(training))
print(f"{len(ids):,} tokens, of {len(training) / len(ids):.1f} characters on average")
print([tokenizer.decode([token]) for token in ids[:12].tolist()])

# %% [markdown]
# So a context of 64 tokens reaches back more than 200 characters, where our earlier
# models saw 32.
#
# ## The model
#
# First comes attention. `rotate` is the RoPE of [chapter 5](05_positions.ipynb), which
# turns each pair of channels by its position times its speed. `SelfAttention` is
# `all_heads` from [chapter 6](06_heads.ipynb), with the equation and the mask of
# [chapter 4](04_attention.ipynb) written out in its middle.


# %%
# export: book.gpt
def rotate(x: Tensor) -> Tensor:
    """RoPE: turn each pair of channels of (B, heads, T, d_k) by its position."""
    length, d_k = x.shape[-2:]
    speeds = 10000 ** (-torch.arange(0, d_k, 2) / d_k)
    angles = torch.outer(torch.arange(length), speeds)  # (T, d_k / 2)
    cos = angles.cos()
    sin = angles.sin()
    a = x[..., 0::2]
    b = x[..., 1::2]
    pairs = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1)
    return pairs.flatten(-2)


class SelfAttention(nn.Module):
    def __init__(self, d_model: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.to_query = nn.Linear(d_model, d_model)
        self.to_key = nn.Linear(d_model, d_model)
        self.to_value = nn.Linear(d_model, d_model)
        self.mix = nn.Linear(d_model, d_model)  # the output projection

    def split_heads(self, x: Tensor) -> Tensor:
        """(B, T, d_model) -> (B, heads, T, d_k)"""
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        query = rotate(self.split_heads(self.to_query(x)))
        key = rotate(self.split_heads(self.to_key(x)))
        value = self.split_heads(self.to_value(x))

        scores = query @ key.mT / math.sqrt(key.size(-1))  # (B, heads, T, T)
        position = torch.arange(x.size(1))
        allowed = position[None, :] <= position[:, None]  # the causal mask
        weights = torch.where(allowed, scores, -1e9).softmax(dim=-1)
        fetched = weights @ value  # (B, heads, T, d_k)

        joined = fetched.transpose(1, 2).flatten(2)  # (B, T, d_model)
        return self.mix(joined)


# %% [markdown]
# Next is the Transformer block of [chapter 7](07_layers.ipynb). The two lines of its
# `forward` are the heart of the model. Each takes a normalised copy of the residual
# stream, works something out, and adds it to the stream. We use PyTorch's own layer
# norm, and `nn.Sequential`, which runs some modules one after another.


# %%
# export: book.gpt
class Block(nn.Module):
    def __init__(self, d_model: int, heads: int) -> None:
        super().__init__()
        self.norm_1 = nn.LayerNorm(d_model)
        self.attention = SelfAttention(d_model, heads)
        self.norm_2 = nn.LayerNorm(d_model)
        self.feed_forward = nn.Sequential(
            nn.Linear(d_model, 4 * d_model), nn.ReLU(), nn.Linear(4 * d_model, d_model)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm_1(x))
        x = x + self.feed_forward(self.norm_2(x))
        return x


# %% [markdown]
# The one new idea is to have more than one block. A block can fetch something, and work
# on it. But to use what it has found to decide what to fetch next takes a second block.
# A block's output has the same shape as its input, so we can stack as many as we like,
# each with weights of its own.
#
# Around the stack are the two steps of the bigram model: an embedding at the start, and
# a linear layer at the end. `nn.Embedding` fills its table with random numbers that
# have a standard deviation of 1. We draw smaller ones, which training can overwrite
# sooner. (In PyTorch, a name that ends in `_` changes a tensor in place.)


# %%
# export: book.gpt
class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(config.vocab, config.d_model)
        nn.init.normal_(self.embed.weight, std=0.3)  # a smaller random start
        self.blocks = nn.ModuleList(
            Block(config.d_model, config.heads) for _ in range(config.blocks)
        )
        self.norm = nn.LayerNorm(config.d_model)
        self.to_logits = nn.Linear(config.d_model, config.vocab)

    def forward(self, ids: Tensor) -> Tensor:
        """Ids (B, T) -> logits (B, T, V)."""
        x = self.embed(ids)  # (B, T, d_model)
        for block in self.blocks:
            x = block(x)
        return self.to_logits(self.norm(x))


# %%
torch.manual_seed(0)
model = GPT(config)
parameters = sum(weights.numel() for weights in model.parameters())
print(f"{parameters:,} parameters")  # numel() is a tensor's number of elements

# %% [markdown]
# ## Writing
#
# `write` is the sampling of [chapter 2](02_bigram.ipynb). It gives the model the latest
# tokens that fit its context, takes the logits at the last position, and draws one
# token with `torch.multinomial`.
#
# It first divides the logits by a *temperature*. A temperature below 1 makes the
# differences between them larger, so the softmax favours the likelier tokens, and the
# text has fewer wild mistakes. It also drops any space from the end of the prompt.
# Words bring their own space with them, so the model has hardly ever seen a space
# alone.


# %%
# export: book.gpt
@torch.no_grad()
def write(model: GPT, tokenizer: Tokenizer, prompt: str, count: int = 60) -> str:
    """The prompt, and `count` more tokens drawn from the model."""
    ids = tokenizer.encode(prompt.rstrip(" ") or "\n")
    for _ in range(count):
        latest = torch.tensor([ids[-model.config.context :]])  # (1, T)
        logits = model(latest)[0, -1]  # (V,)
        probabilities = (logits / 0.7).softmax(dim=-1)  # at a temperature of 0.7
        ids.append(int(torch.multinomial(probabilities, num_samples=1)))
    return tokenizer.decode(ids)


# %% [markdown]
# ## Validation, in bits per byte
#
# The scoreboard gives the surprise at each character, but this model guesses whole
# tokens. Its surprise at each token is larger, and a text has fewer of them. To compare
# the two fairly, we add up the surprise over the whole validation text, and divide by
# the text's length in bytes, which no tokenizer can change. The result is in *bits per
# byte*. In English nearly every character is one byte, so to within 0.01 it is the
# scoreboard's measure.
#
# The model reads the text 64 tokens at a time. We put a line break in front, so that
# the first real token gets guessed too. `reduction="sum"` makes `F.cross_entropy` add
# up the surprises, where it would otherwise take their mean.


# %%
# export: book.gpt
@torch.no_grad()
def bits_per_byte(model: GPT, tokenizer: Tokenizer, text: str) -> float:
    """The model's total surprise at `text`, in bits, over the text's bytes."""
    ids = torch.tensor(tokenizer.encode("\n") + tokenizer.encode(text))
    context = model.config.context
    nats = 0.0
    for start in range(0, len(ids) - 1, context):
        sequence = ids[start : start + context + 1]
        logits = model(sequence[None, :-1])[0]  # (T, V)
        nats += F.cross_entropy(logits, sequence[1:], reduction="sum").item()
    return nats / math.log(2) / len(text.encode("utf-8"))


# %% [markdown]
# What would be a good score? To know that we need a simple rival, which is called a
# *baseline*. Ours is counting. The bigram model counted what follows one token. An
# *n-gram model* counts what follows several, and falls back on fewer when it has never
# seen those together. The best-known way of doing so is called *Kneser-Ney*, and before
# neural networks it was the standard language model. One of the book's helpers works it
# out, here with `n=4`: three tokens, and the one that follows them.
# [Chapter 13](13_training.ipynb) explains the method.

# %%
from book.helpers.counting import kneser_ney_bits

bits = kneser_ney_bits(ids.tolist(), tokenizer.encode(validation), config.vocab, n=4)
counting = bits / len(validation.encode("utf-8"))
print(f"counting: {counting:.2f} bits per byte")

# %% [markdown]
# That is far better than the 2.5 or so at which our scoreboard stands. The Bible
# repeats its phrases, which suits counting very well. It is the score to beat. (For a
# text of your own, call the same helper.)
#
# ## Proof: two tests before training
#
# A bug that we find after training has cost us two minutes, and with a large model it
# could cost a week. So we first run two tests that take a moment. One is the
# causal-leak proof of [chapter 4](04_attention.ipynb).
#
# The other is about the *first loss*. An untrained model knows nothing, so it should
# guess about evenly. With 2,048 tokens, that is a surprise of 11 bits, since
# $2^{11} = 2048$. Its random weights will make it a little worse than that, but it
# should not be much worse, and it cannot honestly be better.

# %%
from solomon.proofs.causality import causal_leak
from solomon.proofs.verdict import Proof, gap, require, within


def first_loss(model: GPT) -> Proof:
    sequence = ids[:65]
    logits = model(sequence[None, :-1])[0]
    bits = F.cross_entropy(logits, sequence[1:]).item() / math.log(2)
    error = abs(bits - math.log2(config.vocab))
    return within("first loss", error, 1.0, f"it is {bits:.0f} bits, and not 11")


require(causal_leak(model, config.vocab, length=16), first_loss(model))

# %% [markdown]
# Here is a mistake that the second test catches. We made many tensors with
# `torch.randn` in earlier chapters, and it is tempting to start a layer's weights in
# that way. But each logit is a sum of 128 terms, so it then has a standard deviation of
# about $\sqrt{128} \approx 11$. The model starts out very sure of random answers, and
# must spend its first steps in unlearning them. `nn.Linear` knows this, and makes its
# weights smaller the more inputs it has.

# %%
too_sure = GPT(config)
too_sure.to_logits.weight = nn.Parameter(torch.randn(config.vocab, config.d_model))
must_fail(first_loss(too_sure))

# %% [markdown]
# ## The training loop
#
# The loop has the five lines of [chapter 1](01_gradients.ipynb), and the random batches
# of [chapter 2](02_bigram.ipynb). Two refinements are new, and nearly every GPT is
# trained with them.
#
# - The learning rate follows a *schedule*. It climbs from near zero for about 100
#   steps, which is called the *warmup*, because large steps can wreck a model whose
#   weights are still random. Then it falls steadily to zero, because the weights can
#   settle only when their steps become small.
# - The optimiser is *AdamW*, which is Adam with *weight decay*: at each step it also
#   shrinks every weight a little. A weight then stays large only if the text keeps
#   giving a reason for it.
#
# `train` *yields* the loss after each step. That hands control back to the `for` loop
# that called it, which can print or draw, and training then goes on from where it was.


# %%
# export: book.gpt
def learning_rate_at(step: int, config: Config) -> float:
    """Up in a straight line for about 100 steps, and then down in one to zero."""
    rising = step / 100
    falling = 1 - step / config.steps
    return config.learning_rate * min(rising, falling)


def train(model: GPT, ids: Tensor) -> Iterator[tuple[int, float]]:
    """Train on random sequences from `ids`. Yield each step's number and loss."""
    config = model.config
    # `fused` asks for a faster way to the same result.
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.2, fused=True)
    for step in range(1, config.steps + 1):
        for group in optimiser.param_groups:  # where PyTorch keeps the rate
            group["lr"] = learning_rate_at(step, config)

        starts = torch.randint(len(ids) - config.context, (config.batch_size,))
        batch = torch.stack([ids[at : at + config.context + 1] for at in starts])
        inputs = batch[:, :-1]  # (B, T)
        targets = batch[:, 1:]

        logits = model(inputs)  # (B, T, V)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield step, loss.item()


# %% [markdown]
# ## Training it
#
# Now we train, and ask for a sample now and then. This cell takes a minute or two on
# two processor cores. The loss is in nats, so the first should be near 7.6, which is 11
# bits.

# %%
losses = []
for step, loss in train(model, ids):
    losses.append(loss)
    if step in (1, 30, 200, config.steps):
        sample = write(model, tokenizer, "And the king said", count=45)
        print(f"step {step}, loss ≈{loss:.1f}")
        print("»", " ".join(sample.split()), end="\n\n")

# %% [markdown]
# At first the model draws tokens at random, including lone bytes that cannot be shown
# as characters. Within a few dozen steps it knows which tokens are common, and scatters
# "the", "of" and commas about. Then come phrases, and at the end it writes clauses with
# the grammar and the manner of the Bible. It still loses its thread from one clause to
# the next: a model of this size learns how a text sounds, and little of what it means.

# %% tags=["hide-input"]
upper, lower = figure(2, height=2.1, sharex=True)
steps = range(1, config.steps + 1)
upper.plot(steps, losses, linewidth=0.5)
upper.set(ylabel="loss, in nats per token")
lower.plot(steps, [learning_rate_at(step, config) for step in steps])
lower.set(xlabel="step", ylabel="learning rate")
show(
    upper,
    "Above, the loss falls steeply from nearly 8 to about 4 in the first 200 steps, and then slowly to about 3.1. Below, the learning rate climbs for about 100 steps, and falls in a straight line to zero.",
)

# %% [markdown]
# The loss falls quickly at first, and then ever more slowly. But that is on the
# training text. The test that matters is on the tenth which the model has never seen.

# %%
score = bits_per_byte(model, tokenizer, validation)
print(f"counting  {counting:.2f} bits per byte")
print(f"your GPT ≈{score:.2f}")
assert score < counting

# %% tags=["hide-input"]
per_character = score * len(validation.encode("utf-8")) / len(validation)
scoreboard("Your GPT, after two minutes", model, per_character, chapter=8)

# %% [markdown]
# It beats counting. The last line of the scoreboard changed many things at once: larger
# tokens, RoPE, a second block, twice the width, and much more training. Some of the
# gain is the tokenizer's, which already knows how to spell common words. The GPT's lead
# over counting is small, but counting has already used all of the text, and can get no
# better. The GPT goes on improving if you make it larger and train it for longer.
#
# ## Saving and loading
#
# All that training has changed is the model's weights. `model.state_dict()` gives them
# as a dictionary from names to tensors, and `load_state_dict` puts such a dictionary
# into a model of the same shape.
#
# A saved model is called a *checkpoint*. The weights alone would be of no use. We also
# need the configuration, to build the model again, and the merges, to know what its ids
# mean. `asdict` turns the configuration into a dictionary, and `Config(**...)` turns it
# back.


# %%
# export: book.gpt
def save(model: GPT, tokenizer: Tokenizer, path: Path) -> None:
    config = asdict(model.config)
    merges = list(tokenizer.merges)
    weights = model.state_dict()
    torch.save({"config": config, "merges": merges, "weights": weights}, path)


def load(path: Path) -> tuple[GPT, Tokenizer]:
    checkpoint = torch.load(path, weights_only=True)  # read data, and run no code
    model = GPT(Config(**checkpoint["config"]))
    model.load_state_dict(checkpoint["weights"])
    return model, Tokenizer(checkpoint["merges"])


# %% [markdown]
# The model that comes back must give exactly the same logits. (Our folder is temporary.
# To keep your model, call `save` with a path such as `Path("mine.pt")`.)

# %%
path = Path(folder.name, "bible.pt")
save(model, tokenizer, path)
loaded, loaded_tokenizer = load(path)

before = model(torch.tensor([tokenizer.encode("And Moses said")]))
after = loaded(torch.tensor([loaded_tokenizer.encode("And Moses said")]))
require(within("same after loading", gap(before, after), 0.0, "the model changed"))

# %% [markdown]
# ## The main program
#
# What remains is to call these parts in order. `train_on` does what we have just done
# by hand, with two precautions. It never saves over an earlier checkpoint. And it takes
# fewer steps on a short text.
#
# The reason is that a model which reads a text many times begins to learn it by heart,
# and gets *worse* on new text. This is called *overfitting*. One pass through the
# training text is an *epoch*. We have trained on $1000 \times 32 \times 64$ tokens,
# about two million, which for the Bible is two epochs. `train_on` allows at most six.


# %%
# export: book.gpt
def train_on(path: Path, config: Config) -> None:
    """Train a new model on a text file, score it, save it, and let it write."""
    training, validation = read_and_split(path)
    tokenizer = Tokenizer(learn_merges(training, config.vocab))
    ids = torch.tensor(tokenizer.encode(training))
    steps_in_epoch = len(ids) // (config.batch_size * config.context)
    if steps_in_epoch == 0:
        sys.exit(f"{path} is too short: its {len(ids)} tokens do not fill one batch.")
    config.steps = min(config.steps, 6 * steps_in_epoch)
    config.vocab = len(tokenizer.spellings)

    torch.manual_seed(0)
    model = GPT(config)
    for step, loss in train(model, ids):
        if step % 100 == 0:
            print(f"step {step} of {config.steps}: loss {loss:.2f}", flush=True)
    score = bits_per_byte(model, tokenizer, validation)
    print(f"validation: {score:.2f} bits per byte")

    number = 1
    while Path(f"gpt-{number}.pt").exists():
        number += 1
    save(model, tokenizer, Path(f"gpt-{number}.pt"))
    print(f"saved as gpt-{number}.pt")
    print(write(model, tokenizer, prompt=tokenizer.decode(ids[:3].tolist())))


# %% [markdown]
# `main` looks at `sys.argv`, the words that were typed to start the program. The first
# is the program's own name. The file ends with `if __name__ == "__main__": main()`,
# which calls `main` when Python is asked to run the file, and not when another program
# imports it.


# %%
# export: book.gpt
def main() -> None:
    if len(sys.argv) < 2:
        sys.exit('To train: gpt.py TEXT_FILE\nTo write: gpt.py gpt-1.pt "A prompt"')
    path = Path(sys.argv[1])
    if not path.is_file():
        sys.exit(f"There is no file called {path}.")
    if path.suffix == ".pt":
        model, tokenizer = load(path)
        print(write(model, tokenizer, prompt=" ".join(sys.argv[2:])))
    elif len(sys.argv) > 2:
        sys.exit("Give one text file. To change a setting, edit Config in this file.")
    else:
        try:
            train_on(path, Config())
        except UnicodeDecodeError:
            sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8, and try again.")


# %% [markdown]
# Copy `book/gpt.py` to any folder, on any computer that has PyTorch. It is yours to
# change. In a terminal, the first of these commands trains on a text file, and the
# second writes with the checkpoint that the first has saved.
#
# ```text
# python gpt.py bible.txt
# python gpt.py gpt-1.pt "And the king said"
# ```
#
# Any plain text will do, and one to ten megabytes is best: this plain tokenizer grows
# slow on much more. To get the Bible as a file, run this in a new cell.
#
# ```python
# Path("bible.txt").write_text(default_corpus(), encoding="utf-8")
# ```
#
# The whole program is folded below, in one piece. Click to open it.

# %% mystnb={"code_prompt_hide": "Hide the whole file", "code_prompt_show": "Show the whole file"} tags=["remove-input", "hide-output"]
say(whole_program())

# %% [markdown]
# ## How to choose the sizes
#
# The way to choose is to change one thing, train again, and compare the scores on the
# validation text. Each line of this table is such a run, which we recorded. The first
# line has three runs with different seeds, and shows how much of a difference can be
# mere luck. Where a line changes the number of steps too, that is to keep the amount of
# arithmetic the same. Only the last line does more: four times as much. A very narrow
# model takes longer than its arithmetic suggests, because each step has other costs
# too.

# %% tags=["remove-input"]
show_changes()

# %% [markdown]
# - **Decide first how long you will wait.** Time a hundred steps, to see how many you
#   can afford. In a given time, a larger model takes fewer steps. At a width of 256 it
#   reads under two thirds of the text, and loses to counting. At a width of 64 it does
#   at least as well as ours. So when in doubt, go smaller.
# - **With more time, grow the model and the steps together**, as the last line does.
# - **The shape matters less.** With the same number of steps, one block is behind two
#   by about as much as the seeds differ. One block is also quicker, and if it spends
#   the time that it saves on more steps, it does at least as well. Large models, which
#   train for weeks, have dozens of blocks, and heads of 64 or 128 channels.
# - **Then try a few learning rates**, each about three times the last. Both of those in
#   the table are well away from ours, and both are worse. Wider and deeper models
#   usually want lower ones.
#
# The other limit is the amount of text. Here is the same model on just the first
# 300,000 characters of the Bible, with the steps that `train_on` allows, and with all
# 1,000.

# %% tags=["remove-input"]
show_short_text()

# %% [markdown]
# The last two columns have different units, so compare down a column, and not across.
# The longer run has much the lower training loss, and is much the worse model. That is
# overfitting, and only the validation text shows it. With a short text, more text helps
# more than any setting.
#
# ## Recap
#
# - A GPT is an embedding, a stack of Transformer blocks, a norm and a linear layer.
#   Each block adds to the residual stream twice.
# - The whole program is: read and split the text, learn a tokenizer, build the model,
#   train it, score it on the validation text, save it, and sample from it.
# - A score means something only beside a baseline. After two minutes, your GPT beats
#   counting.
# - A checkpoint holds the weights, the configuration and the tokenizer.
#
# The best way to make this yours is to write it again, in an empty file, with the book
# closed. `make workbook` gives you
# [such a file](../book/manual/workbook.md#The-blank-file), and `make judge` tests the
# model that you write in it, and says what is wrong.
#
# New terms: [GPT](../book/manual/glossary.md#GPT),
# [pre-training](../book/manual/glossary.md#pre-training),
# [hyperparameter](../book/manual/glossary.md#hyperparameter),
# [bits per byte](../book/manual/glossary.md#bits-per-byte),
# [baseline](../book/manual/glossary.md#baseline),
# [warmup](../book/manual/glossary.md#warmup),
# [AdamW](../book/manual/glossary.md#AdamW),
# [checkpoint](../book/manual/glossary.md#checkpoint),
# [epoch](../book/manual/glossary.md#epoch),
# [overfitting](../book/manual/glossary.md#overfitting).
#
# ## Exercises
#
# **1.** In [chapter 0](00_map.ipynb) you asked our model for its guesses. Now ask
# yours. Write `best_guesses(prompt, n)`, which returns the spellings of the `n` tokens
# that `model` finds likeliest after the prompt, with the likeliest first.
# `argsort(descending=True)` will help. It must cope with a prompt that is longer than
# the context. Call `check_guesses(best_guesses)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_guesses(best_guesses: Callable) -> None:
    for what, prompt, n in [
        ("'And the LORD spake unto'", "And the LORD spake unto", 1),
        ("'the children of'", "the children of", 4),
        ("a prompt of 3,000 characters", validation[:3000], 20),
    ]:
        latest = torch.tensor([tokenizer.encode(prompt)[-config.context :]])
        best = model(latest)[0, -1].topk(n).indices.tolist()
        wanted = [tokenizer.decode([token]) for token in best]
        expect(f"the {n} best after {what}", best_guesses(prompt, n), wanted)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_best_guesses(prompt: str, n: int) -> list[str]:
    latest = tokenizer.encode(prompt)[-config.context :]
    logits = model(torch.tensor([latest]))[0, -1]
    ranked = logits.argsort(descending=True).tolist()
    return [tokenizer.decode([token]) for token in ranked[:n]]


check_guesses(our_best_guesses)
print("»", our_best_guesses("And the LORD spake unto", 4))

# %% [markdown]
# **2.** Which block does the model need more? Write `without_block(model, i)`, which
# returns a copy of a GPT without its block number `i`, and leaves the original as it
# was. `copy.deepcopy(model)` makes a copy, and `del` works on an `nn.ModuleList` as on
# a list. Call `check_without(without_block)`, which scores the two results on the start
# of the validation text. Why does the model still run at all?


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_without(without_block: Callable) -> None:
    passage = validation[:10_000]
    print(f"both blocks     ≈{bits_per_byte(model, tokenizer, passage):.2f}")
    for i in (0, 1):
        original = copy.deepcopy(model)
        shorter = without_block(original, i)
        expect_a("what without_block returns", shorter, nn.Module)
        expect("the number of blocks left in the original", len(original.blocks), 2)
        stream = model.blocks[1 - i](model.embed(ids[None, :8]))
        wanted = model.to_logits(model.norm(stream))
        expect(f"the logits without block {i}", shorter(ids[None, :8]), wanted)
        print(f"without block {i} ≈{bits_per_byte(shorter, tokenizer, passage):.2f}")


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# It still runs because a block only adds to the stream, which keeps its shape.
def our_without_block(original: GPT, i: int) -> GPT:
    shorter = copy.deepcopy(original)
    del shorter.blocks[i]
    return shorter


check_without(our_without_block)
