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
# # 11. SolomonLM: how does the paper's model differ from yours?
#
# The GPT that you wrote in [chapter 8](08_one_file.ipynb) is a whole Transformer
# language model. But open the paper, or the reference's code, and you will meet parts
# that yours does not have, and other names for the parts that it does.
#
# This chapter goes through the differences, one at a time. Then it writes the same
# model again, as the paper has it. That version is called `SolomonLM`, and it is the
# one that the `solomon` package trains and the rest of the book uses. To prove that it
# is the same model, we put your GPT's trained weights into it, and it writes the same
# text.

# %% mystnb={"code_prompt_hide": "Hide the book's helpers", "code_prompt_show": "Show the book's helpers"} tags=["hide-input"]
# The book's helpers. The first keeps PyTorch's pace while another program is busy.
import book.helpers.threads  # noqa: F401

from collections.abc import Callable, Collection
from typing import Any

from book.helpers.components import map_table
from book.helpers.exercises import exercise, expect, expect_a
from book.helpers.figures import diagram, figure, show
from book.helpers.page import mark, must_fail, say
from solomon.generation.interface import check_count, check_ids
from solomon.proofs.causality import Forward, movement_of, random_ids
from solomon.proofs.verdict import Proof
from solomon.text.tokenizer import PAD

# %% [markdown]
# We begin with PyTorch and the proofs of [chapter 1](01_gradients.ipynb), and import
# the parts of the model when we come to join them.

# %%
import math

import torch
from torch import Tensor, nn

from solomon.proofs.verdict import gap, require, within

# %% [markdown]
# ## The differences
#
# Here is the whole list. Each line is explained below. The last column is the status
# of [chapter 0](00_map.ipynb#Four-statuses), which compares `SolomonLM` with the
# reference: *verbatim* means that we do just what the reference does.
#
# | Part | Your GPT | `SolomonLM` | Status |
# |---|---|---|---|
# | The paper's encoder and cross-attention | none | none | **dropped** |
# | Output | logits | log-probabilities | **verbatim** |
# | Last matrix | its own | shared with the embeddings | **adapted** |
# | Starting weights | mostly PyTorch's | Xavier's | **verbatim** |
# | Embeddings | looked up | looked up, and scaled | **verbatim** |
# | Positions | RoPE | sinusoids | **verbatim** |
# | Dropout | none | a tenth | **verbatim** |
# | Layer norm | PyTorch's | the reference's | **verbatim** |
# | Names | ours | the reference's | **verbatim** |
# | Sizes | small | half the paper's width | **adapted** |
# | KV cache | none in `gpt.py` | built in | **added** |
# | Options, such as RoPE and zero initialisation | none | in its configuration | **added** |
#
# The diagram puts the two side by side. The ids take the same path through both. Inside
# a block, the norms and skip connections are not drawn.

# %% tags=["remove-input"]
diagram("two_models")

# %% [markdown]
# ## The encoder and cross-attention, which we drop
#
# The paper's machine is a translator, and deals with two texts, so it has two stacks of
# blocks. The *encoder* reads the English sentence, the *source*, and leaves a vector
# for each of its tokens. It has no causal mask, since the whole source is known from
# the start. The *decoder* has the mask, and writes the German sentence token by token,
# as your GPT writes. (Neither has anything to do with the tokenizer's `encode` and
# `decode`.)
#
# Each block of the decoder has a third sublayer, *cross-attention*, through which it
# consults the source. It is ordinary multi-head attention, but only its queries come
# from the German. Its keys and values come from the encoder. That is why
# `MultiHeadedAttention` takes three inputs.

# %% tags=["remove-input"]
diagram("encoder_decoder")

# %% [markdown]
# A language model has one text. There is nothing for an encoder to read, and so nothing
# for cross-attention to attend to. Take both away, and what remains is a stack of
# blocks with two sublayers each, which is what you built. Such a model is called
# *decoder-only*.

# %% tags=["remove-input"]
mark("encoder", "source_attention")

# %% [markdown]
# That does not rule out translating. Whatever we want the model to take into account,
# even a sentence to translate, can be put in the prompt, where self-attention will find
# it. What is given up is that the prompt's tokens cannot look ahead at one another, as
# an encoder's can. [Chapter 14](14_encoder.ipynb) builds the whole machine, and
# measures what the encoder was worth.
#
# ## The generator, and weight tying
#
# Your GPT ends with a linear layer, `to_logits`. The reference calls that part the
# *generator*, and takes it one step further, from logits to log-probabilities.

# %% tags=["remove-input"]
mark("generator")


# %%
# export: transformer.model
class Generator(nn.Module):
    """From a position's vector to the log-probability of every next token."""

    def __init__(self, d_model: int, vocab: int) -> None:
        super().__init__()
        self.proj = nn.Linear(d_model, vocab)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, d_model) -> log-probabilities (B, T, vocab)."""
        logits = self.proj(x)
        return logits.log_softmax(dim=-1)  # the softmax, and then its logarithm


# %% [markdown]
# The generator's matrix has a row of `d_model` numbers for each token. So has the
# embedding table. *Weight tying* makes them one and the same matrix
# ([Press and Wolf, 2017](https://arxiv.org/abs/1608.05859)), which is trained for both
# jobs. The paper does this in its section 3.4, and the reference leaves it as an
# option.
#
# A token's logit is then the dot product of the vector that leaves the last block with
# that token's embedding, plus a bias. Take three tokens, with the embeddings (1, 0),
# (0, 1) and (−1, 0). If the stream ends as (2, 1), the dot products are 2, 1 and −2. So
# a token is likely to the degree that the stream has come to point its way.
#
# In code, tying is one assignment.

# %%
table = nn.Embedding(3, 2)
generator = Generator(d_model=2, vocab=3)
generator.proj.weight = table.weight  # one matrix, with two names

with torch.no_grad():
    table.weight[:] = torch.tensor([[1.0, 0.0], [0.0, 1.0], [-1.0, 0.0]])
    generator.proj.bias[:] = 0
    print("logits:", generator.proj(torch.tensor([2.0, 1.0])))

# %% [markdown]
# We changed only the table, and the generator used the new numbers. Once the model is
# built, we shall count what this saves.
#
# ## Xavier initialisation
#
# Weights start as random numbers, and the choice of their size is called
# *initialisation*. Your GPT made its embeddings smaller, and left the rest to PyTorch.
# The reference has one rule for every matrix.
#
# A linear layer with 256 inputs adds up 256 random terms for each output. Variances
# add, as we saw in [chapter 4](04_attention.ipynb). Each term is an input times a
# weight, and its variance is the product of theirs. So if the inputs and the weights
# each have a variance of 1, an output has a variance of 256, and a standard deviation
# of 16. Every such layer would make the numbers 16 times larger. To keep them at the
# same size, a layer with $m$ inputs needs weights with a variance of $1/m$.
#
# The gradient goes through the layer backwards. Each input's slope adds up a term from
# each of the $n$ outputs, so for the gradient a variance of $1/n$ would be right.
# *Xavier initialisation*
# ([Glorot and Bengio, 2010](https://proceedings.mlr.press/v9/glorot10a/glorot10a.pdf))
# compromises. It uses the mean of $m$ and $n$, which gives a variance of $2/(m+n)$.

# %% tags=["remove-input"]
mark("xavier")

# %%
torch.manual_seed(0)
inputs = torch.randn(100, 256)  # with a standard deviation of 1
plain = torch.randn(256, 256)
default = nn.Linear(256, 256).weight
xavier = torch.zeros(256, 256)
nn.init.xavier_uniform_(xavier)

print("standard deviation of the outputs")
for name, weight in [
    ("variance 1", plain),
    ("PyTorch's", default),
    ("Xavier's", xavier),
]:
    print(f"  {name:<13} {(inputs @ weight.T).std():4.1f}")

# %% [markdown]
# Xavier's weights keep the size at 1. PyTorch's follow the same idea, but are
# smaller. "Uniform" means that the weights are drawn evenly from a range. The range
# that has this variance is $\pm\sqrt{6/(m+n)}$, which is how you will see it written.
#
# ## Scaled embeddings
#
# The reference starts every matrix in that way, the embedding table included. For 8,192
# tokens of 256 channels, the variance is 2 / (8,192 + 256). Its root, the standard
# deviation, is about 0.015. For the generator's matrix that is a good size: the logits
# start close together, so the untrained model guesses about evenly.
#
# For embeddings, such numbers are too small. The paper adds the sinusoids of
# [chapter 5](05_positions.ipynb) to them, and those have a typical size of 0.7, so a
# token's position would drown out the token. A tied matrix should be small for one job,
# and large for the other. The paper multiplies each embedding by
# $\sqrt{d_\text{model}}$, here 16, as it is looked up. It gives no reason, but that
# brings 0.015 up to 0.25, which is near enough to 0.7 not to be drowned, and leaves the
# generator's numbers as they were.

# %% tags=["remove-input"]
mark("embeddings")


# %%
# export: transformer.positions
class Embeddings(nn.Module):
    """A learned vector for each id, scaled by the root of `d_model`."""

    def __init__(self, d_model: int, vocab: int) -> None:
        super().__init__()
        self.lut = nn.Embedding(vocab, d_model)  # the look-up table
        self.d_model = d_model

    def forward(self, x: Tensor) -> Tensor:
        """Ids (B, T) -> vectors (B, T, d_model)."""
        return math.sqrt(self.d_model) * self.lut(x)


# %%
embed = Embeddings(d_model=256, vocab=8192)
nn.init.xavier_uniform_(embed.lut.weight)
print(f"in the table:   {embed.lut.weight.std():.3f}")
print(f"when looked up: {embed(torch.arange(8192)[None]).std():.2f}")

# %% [markdown]
# ## Sinusoids and dropout
#
# You have built both of these, and your GPT uses neither.
#
# Your GPT tells positions apart by RoPE, which turns the queries and keys in every
# block. RoPE came four years after the paper, which adds sinusoids to the embeddings,
# once, before the first block. `SolomonLM` does as the paper does, and has RoPE and
# learned positions as options.
#
# The paper's model reads its training text many times over, so it guards against
# overfitting with the dropout of [chapter 7](07_layers.ipynb#Dropout). It drops a tenth
# of the numbers in the sum of embeddings and positions, and in the output of each
# sublayer. The reference also drops a tenth of the attention weights, and of the wide
# middle of the feed-forward network. So call `.eval()` on a `SolomonLM` before you look
# at its outputs, or they will be different every time.
#
# ## The reference's norm and names
#
# Your GPT uses `nn.LayerNorm`. `SolomonLM` uses the reference's `LayerNorm`, from
# [chapter 7](07_layers.ipynb#Layer-normalisation), which divides the sum of squares by
# `d_model - 1` where PyTorch's divides it by `d_model`. Both models put the norm before
# each sublayer, as the reference does. The paper puts it after, and that is an option.
#
# The other parts differ only in their names. Note that the paper calls a whole block a
# *layer*, although a block has several linear layers inside it. We shall follow it.
#
# | In your GPT | In `SolomonLM` |
# |---|---|
# | `Block` | `DecoderLayer` |
# | `SelfAttention` | `MultiHeadedAttention` |
# | `feed_forward` | `PositionwiseFeedForward` |
# | `x + f(norm(x))` | `SublayerConnection` |
# | `blocks` and the final `norm` | `Decoder` |
# | `config.blocks` | `config.N` |
# | `config.heads` | `config.h` |
# | `config.context` | `config.max_len` |
# | `4 * d_model` | `config.d_ff` |
#
# ## The configuration
#
# As in your GPT, a dataclass holds the sizes. The paper's base model has six layers,
# eight heads, a `d_model` of 512 and a `d_ff` of 2,048. We halve the two widths, which
# brings it within reach of a laptop.
#
# Other people will use this model, so a mistake, such as three heads for 256 channels,
# should get a clear message. The two folded cells hold those checks, and a few small
# methods that the package's tools use. Our classes inherit them from `ConfigBase` and
# from `ModelBase`, which is an `nn.Module`. They do none of the model's arithmetic, and
# you need not open them. First we import the cache of [chapter 10](10_cache.ipynb),
# which both they and the model use.

# %%
from dataclasses import dataclass, replace

from solomon.transformer.cache import KVCache, LayerCache, cached_mask


# %% tags=["hide-input"]
# export: transformer.checks
def check_input(model: Any, ids: Tensor, cache: KVCache, name: str = "ids") -> None:
    """Refuse what `model` cannot read next, and note it as the owner of `cache`."""
    check_ids(ids, model.vocab, name)
    layers = len(model.layer_stack())
    if not isinstance(cache, KVCache) or len(cache.layers) != layers:
        raise ValueError(f"cache must be a KVCache of {layers} layers; use new_cache()")
    if len(cache) > 0:
        if cache.owner not in (None, model._identity):
            raise ValueError("cache was filled by another model; use new_cache()")
        rows = cache.layers[0].keys.size(0)
        if rows != ids.size(0):
            raise ValueError(f"{name} has {len(ids)} rows, but the cache has {rows}")
    end = len(cache) + ids.size(1)
    if end > model.max_len:
        raise ValueError(f"{name} reaches {end} tokens; the window is {model.max_len}")
    cache.owner = model._identity


def check_sizes(config: object, *names: str) -> None:
    """Refuse a configuration whose sizes are not positive whole numbers."""
    for name in names:
        size = getattr(config, name)
        check_count(name, size, 1)
        vars(config)[name] = int(size)  # this works on a frozen dataclass too


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse a setting that is not one of its choices."""
    if value not in choices:
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{name} must be one of {listed}, not {value!r}")


def check_share(name: str, value: float) -> None:
    """Refuse a probability that is not one."""
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be from 0 to 1, not {value}")


# %% tags=["hide-input"]
# export: transformer.model
class ConfigBase:
    """The checks of a `SolomonConfig`, and what the package's tools ask of it."""

    def __post_init__(self: Any) -> None:  # a dataclass calls this once it is made
        check_sizes(self, "vocab", "d_model", "N", "h", "d_ff", "max_len")
        check_share("dropout", self.dropout)
        kinds = ["sinusoidal", "learned", "rotary", "none"]
        check_choice("positions", self.positions, kinds)
        check_choice("norm", self.norm, ["pre", "post"])
        check_choice("tied", self.tied, [True, False])
        if self.d_model % self.h:
            raise ValueError(f"h={self.h} heads must divide d_model={self.d_model}")
        d_k = self.d_model // self.h
        if self.positions == "rotary" and d_k % 2:
            raise ValueError(f"rotary positions need an even head width, not {d_k}")

    def resized(self: Any, vocab: int, max_len: int) -> "SolomonConfig":
        """The same model for another vocabulary and window."""
        return replace(self, vocab=vocab, max_len=max_len)


class ModelBase(nn.Module):
    """What the package's tools ask of a `SolomonLM`. None of it is arithmetic."""

    pad_id = PAD  # the id that fills out a short prompt

    def __init__(self) -> None:
        super().__init__()
        self.cache_type: Callable[[int], KVCache] = KVCache  # `fuse` has a faster one
        self._identity = object()  # by which a cache knows its model

    def output_layer(self: Any) -> nn.Module:
        """The layer that turns hidden states into logits."""
        return getattr(self.generator, "proj", self.generator)  # yours may have no proj

    def layer_stack(self: Any) -> nn.Module:
        """All the layers."""
        return self.decoder.layers


# %%
# export: transformer.model
@dataclass
class SolomonConfig(ConfigBase):
    """The shape of a `SolomonLM`, in the paper's letters."""

    vocab: int = 8192  # V, the number of different tokens
    d_model: int = 256  # the width of the residual stream
    N: int = 6  # layers
    h: int = 8  # heads in each layer
    d_ff: int = 1024  # the width inside each feed-forward network
    max_len: int = 256  # the context length: the most tokens that it reads at once
    dropout: float = 0.1
    positions: str = "sinusoidal"  # or "learned", "rotary" or "none"
    norm: str = "pre"  # or "post"
    tied: bool = True  # whether the generator shares the embeddings' matrix
    zero_init: bool = False  # whether each sublayer begins by adding nothing


# %% [markdown]
# The last setting is not in the paper. It is off for now, and has a short section of
# its own below.
#
# ## `SolomonLM`: the decoder as a language model
#
# The model is three short classes, made of the parts of chapters
# [5](05_positions.ipynb), [6](06_heads.ipynb) and [7](07_layers.ipynb).

# %%
from functools import partial

from solomon.transformer.attention import MultiHeadedAttention, Rotate
from solomon.transformer.layers import (
    LayerNorm,
    PositionwiseFeedForward,
    SublayerConnection,
)
from solomon.transformer.positions import LearnedPositions, PositionalEncoding, Rotary

# %% [markdown]
# `DecoderLayer` is your `Block`. Its last two lines are your two `x = x + f(norm(x))`,
# each done by a `SublayerConnection`, which holds the norm.
#
# It hands three things on to the attention, just as we did in
# [chapter 10](10_cache.ipynb#Your-GPT-with-a-KVCache). `mask` is the causal mask.
# `past` is this layer's part of the KV cache, and `past.extend` stores the new keys and
# values, and returns the old and the new together. `rotate` is a function that applies
# RoPE, or `None` if the model has other positions. (`Rotate` is the name of its type.)


# %%
# export: transformer.model
class DecoderLayer(nn.Module):
    """Self-attention, then the feed-forward network, each added to the stream."""

    def __init__(self, config: SolomonConfig) -> None:
        super().__init__()
        d_model = config.d_model
        dropout = config.dropout
        self.self_attn = MultiHeadedAttention(config.h, d_model, dropout)
        self.feed_forward = PositionwiseFeedForward(d_model, config.d_ff, dropout)
        self.sublayer = nn.ModuleList(
            SublayerConnection(d_model, dropout, norm=config.norm) for _ in range(2)
        )

    def forward(
        self, x: Tensor, mask: Tensor, past: LayerCache, rotate: Rotate | None
    ) -> Tensor:
        """(B, T, d_model) -> (B, T, d_model)"""

        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x, x, x, mask, rotate=rotate, remember=past.extend)

        around_attention, around_feed_forward = self.sublayer
        x = around_attention(x, attend)  # x + attend(norm(x))
        return around_feed_forward(x, self.feed_forward)  # x + feed_forward(norm(x))


# %% [markdown]
# `Decoder` is your loop over the blocks, and your final norm. It makes the mask once,
# for all the layers. (A tensor's *device* is where it is kept: in the computer's main
# memory, or on a graphics card. `.to(x.device)` puts the mask where `x` is, and without
# a graphics card it does nothing.)


# %%
# export: transformer.model
class Decoder(nn.Module):
    """N causal layers and a final norm."""

    def __init__(self, config: SolomonConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.N))
        self.norm = LayerNorm(config.d_model)

    def forward(self, x: Tensor, cache: KVCache, rotate: Rotate | None) -> Tensor:
        """(B, T, d_model) -> (B, T, d_model)"""
        mask = cached_mask(len(cache), x.size(1))
        mask = mask.to(x.device)
        for layer, past in zip(self.layers, cache.layers):
            x = layer(x, mask, past, rotate)
        return self.norm(x)


# %% [markdown]
# And here is the model. Its `__init__` makes the parts, with whichever kind of position
# the configuration asks for. (The `0.0` switches off a position's own dropout, since
# `self.dropout` serves every kind.) Then it ties the weights, and initialises them.
# `check_input`, from a folded cell, only refuses a mistake, such as a text that is too
# long.
#
# The four numbered steps are your `GPT.forward`. The first three make the *hidden
# states*, the vectors from which the next tokens are predicted. They have a method of
# their own, because later chapters use them without the generator. `log_probs` adds the
# fourth step, and `forward` only calls that. A call without a cache starts an empty
# one, so training and decoding run the same lines. (`partial` makes a version of
# `self.rotary` whose `start` is already filled in.)

# %% tags=["remove-input"]
mark("model")


# %%
# export: transformer.model
class SolomonLM(ModelBase):
    """The paper's decoder as a language model: ids in, log-probabilities out."""

    def __init__(self, config: SolomonConfig) -> None:
        super().__init__()
        self.config = config
        self.max_len = config.max_len
        self.vocab = config.vocab
        d_model = config.d_model

        self.embed = Embeddings(d_model, config.vocab)
        self.position: PositionalEncoding | LearnedPositions | None = None
        self.rotary: Rotary | None = None
        if config.positions == "sinusoidal":
            self.position = PositionalEncoding(d_model, 0.0, config.max_len)
        elif config.positions == "learned":
            self.position = LearnedPositions(d_model, 0.0, config.max_len)
        elif config.positions == "rotary":
            self.rotary = Rotary(d_model // config.h, config.max_len)
        self.dropout = nn.Dropout(config.dropout)
        self.decoder = Decoder(config)
        self.generator = Generator(d_model, config.vocab)

        if config.tied:
            self.generator.proj.weight = self.embed.lut.weight
        for parameter in self.parameters():
            if parameter.dim() > 1:  # a matrix, and not a bias or a gain
                nn.init.xavier_uniform_(parameter)
        if config.zero_init:
            zero_init(self, self.decoder.layers)

    def hidden_states(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """Everything but the generator: (B, T) -> (B, T, d_model)."""
        if cache is None:
            cache = KVCache(len(self.decoder.layers))
        check_input(self, ids, cache)
        start = len(cache)  # the position of the first of `ids`

        x = self.embed(ids)  # 1. look up the embeddings
        rotate = None
        if self.position is not None:  # 2. add the positions now,
            x = self.position(x, start=start)
        if self.rotary is not None:  # or leave them to RoPE, in each layer
            rotate = partial(self.rotary, start=start)
        x = self.dropout(x)
        return self.decoder(x, cache, rotate)  # 3. the layers, and the final norm

    def log_probs(self, ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """(B, T) -> (B, T, vocab). With a cache, `ids` continue what it holds."""
        hidden = self.hidden_states(ids, cache)
        return self.generator(hidden)  # 4. a log-probability for every token

    def forward(self, ids: Tensor) -> Tensor:
        """Ids (B, T) -> log-probabilities of each next token (B, T, vocab)."""
        return self.log_probs(ids)

    def new_cache(self) -> KVCache:
        """An empty cache, for `log_probs` to fill."""
        return self.cache_type(len(self.decoder.layers))  # a `KVCache`


# %% [markdown]
# With `max_len`, `new_cache` and `log_probs`, it has the three things that decoding
# asks for. Here is an untrained one, at its full size, reading three ids.

# %%
torch.manual_seed(0)
model = SolomonLM(SolomonConfig()).eval()
log_probs = model(torch.tensor([[5, 6, 7]]))
print("shape:", tuple(log_probs.shape))
probabilities = log_probs[0, -1].exp()  # of the token after the last id
print(f"the probabilities add up to {probabilities.sum():.2f}")

# %% [markdown]
# ## Proof: it is your GPT
#
# If this is the same model, then with your GPT's weights it must make your GPT's
# predictions. We load a checkpoint of it that comes with the book, and make a twin, a
# `SolomonLM` of the same sizes. Three of the differences are only settings, so we
# choose RoPE, no dropout and no tying.

# %%
from book.gpt import load
from book.helpers.your_gpt import CHECKPOINT

gpt, tokenizer = load(CHECKPOINT)
config = SolomonConfig(
    vocab=gpt.config.vocab,
    d_model=gpt.config.d_model,
    N=gpt.config.blocks,
    h=gpt.config.heads,
    d_ff=4 * gpt.config.d_model,
    max_len=gpt.config.context,
    positions="rotary",
    dropout=0.0,
    tied=False,
)
twin = SolomonLM(config)

# %% [markdown]
# Then we copy the weights, part by part. This overwrites Xavier's random numbers, so
# that difference goes too.


# %%
@torch.no_grad()
def copy_weights(source: nn.Module, target: nn.Module) -> None:
    for old, new in zip(source.parameters(), target.parameters(), strict=True):
        new[:] = old


copy_weights(gpt.embed, twin.embed)
for block, layer in zip(gpt.blocks, twin.decoder.layers):
    copy_weights(block.norm_1, layer.sublayer[0].norm)
    copy_weights(block.attention, layer.self_attn)
    copy_weights(block.norm_2, layer.sublayer[1].norm)
    copy_weights(block.feed_forward, layer.feed_forward)
copy_weights(gpt.norm, twin.decoder.norm)
copy_weights(gpt.to_logits, twin.generator)

# %% [markdown]
# The twin multiplies each embedding by $\sqrt{d_\text{model}}$, so we divide its table
# by as much. And it returns log-probabilities, so we turn your GPT's logits into those.
# Then we compare the two models, for every token at every position of a sentence.
# Expect this first try to fail, since one difference is still left.

# %%
with torch.no_grad():
    twin.embed.lut.weight[:] = gpt.embed.weight / math.sqrt(config.d_model)

ids = torch.tensor([tokenizer.encode("And the king said unto the queen, What is thy")])
yours = gpt(ids).log_softmax(dim=-1)
must_fail(within("same as your GPT", gap(twin(ids), yours), 1e-3, "the models differ"))

# %% [markdown]
# They are close, but the proof has noticed the last difference, the norm. With $d$
# channels, the reference's norm divides by $d - 1$ where PyTorch's divides by $d$. So
# its standard deviation is larger, by a factor of $\sqrt{d/(d-1)}$, and its outputs are
# smaller by the same factor. We multiply each norm's gain by that factor, which is the
# last exercise of [chapter 7](07_layers.ipynb#Exercises) in reverse. `modules()` goes
# through all the parts of a model, and the parts of those parts.

# %%
factor = math.sqrt(config.d_model / (config.d_model - 1))
print(f"the factor is {factor:.4f}")

old_norms = [part for part in gpt.modules() if isinstance(part, nn.LayerNorm)]
new_norms = [part for part in twin.modules() if isinstance(part, LayerNorm)]
with torch.no_grad():
    for old, new in zip(old_norms, new_norms):
        new.a_2[:] = old.weight * factor
print(f"the largest difference is now ≈{gap(twin(ids), yours):.4f}")

# %% [markdown]
# Even that has a cause. The two norms add their tiny $\epsilon$ in different places,
# which no gain can make up for. If we set it to zero in both models, only rounding is
# left.

# %%
for norm in old_norms + new_norms:
    norm.eps = 0.0

yours = gpt(ids).log_softmax(dim=-1)
require(within("same as your GPT", gap(twin(ids), yours), 1e-3, "the models differ"))

# %% [markdown]
# With the same predictions, the two should write the same text. Your GPT reads the
# whole text again for each token that it chooses. The twin has a cache built in, so we
# can hand it straight to `greedy_decode`.

# %%
from solomon.generation.decoding import greedy_decode

prompt = tokenizer.encode("And the king said unto")
by_gpt = list(prompt)
for _ in range(20):
    logits = gpt(torch.tensor([by_gpt]))
    by_gpt.append(int(logits[0, -1].argmax()))

by_twin = greedy_decode(twin, torch.tensor([prompt]), 20)[0].tolist()

for written in (by_gpt, by_twin):
    print("»", " ".join(tokenizer.decode(written).split()))
assert by_twin == by_gpt

# %% [markdown]
# So `SolomonLM` is the model that you wrote, with other names and more settings.
#
# ## What tying saves, and what it costs
#
# Let us go back to the full-size model, with its 8,192 tokens, and see where its
# parameters are. `parameters()` lists a shared matrix only once.


# %%
# export: transformer.model
def count_params(model: nn.Module) -> int:
    """How many numbers a model learns. A shared matrix counts once."""
    return sum(parameter.numel() for parameter in model.parameters())


# %%
untied = SolomonLM(SolomonConfig(tied=False))
print(f"tied:   {count_params(model):,} parameters")
print(f"untied: {count_params(untied):,} parameters")
assert count_params(model) == 6_844_416

# %% tags=["hide-input"]
kinds = {
    "embedding": "embed.",
    "attention": "self_attn",
    "feed-forward": "feed_forward",
    "generator": "generator",
    "norms": "norm",
}
axes = figure(height=3)
for shift, label, which, hatch in [
    (-0.2, "tied", model, ""),
    (0.2, "untied", untied, "//"),
]:
    named = list(which.named_parameters())
    sizes = [
        sum(p.numel() for name, p in named if part in name) for part in kinds.values()
    ]
    millions = torch.tensor(sizes) / 1e6
    bars = axes.barh(torch.arange(5) + shift, millions, 0.38, label=label, hatch=hatch)
    axes.bar_label(bars, fmt="%.2f", padding=2)
axes.set_yticks(range(5), kinds)
axes.invert_yaxis()
axes.set(xlabel="millions of parameters", xlim=(0, 3.7))
axes.legend(loc="lower right")
show(
    axes,
    "Parameters by part. The feed-forward networks hold the most. Tying removes nearly all of the generator's two million.",
)

# %% tags=["remove-input"]
saved = count_params(untied) - count_params(model)
say(
    f"Tying saves one matrix of {model.vocab:,} × {model.config.d_model} = {saved:,} parameters, which is {saved / count_params(untied):.0%} of the untied model. It also saves the memory that training needs for each of them, such as its gradient."
)

# %% [markdown]
# Tying saves no arithmetic, since the generator multiplies by the matrix all the same.
# And it costs freedom. What a token means when it is read and what should lead to its
# being written are different things, and one row must now serve both. In the short runs
# of [chapter 16](16_experiments.ipynb#Weight-tying), that cost is too small to see, and
# for the same number of parameters the tied model is the better one. But in one
# recorded run of your GPT with its two matrices tied, the score was 1.72 bits per byte,
# which is worse than with any of the three seeds in
# [chapter 8](08_one_file.ipynb#How-to-choose-the-sizes). That is why yours is not tied.
#
# ## Zero initialisation
#
# With random weights, each layer of a new model adds noise to the residual stream,
# which training must first undo. The setting `zero_init` sets the biases and the last
# matrix of each sublayer to zero, so that every layer begins by adding nothing. A
# matrix of zeros can still learn, since its gradient depends on its input, which is not
# zero. And the matrix before it is still random, so the neurons do not become copies of
# one another, as they would if all weights started equal.
#
# The folded function does that. It also draws the embeddings afresh, at a size that
# comes to 0.2 once they have been scaled, whatever the vocabulary.
# [Chapter 31](31_recipe.ipynb) measures what the setting is worth, and in its short
# runs the difference is too small to see.


# %% tags=["hide-input"]
# export: transformer.model
def zero_init(model: nn.Module, layers: nn.Module) -> None:
    """Zero the biases and each sublayer's last matrix, and shrink the embeddings."""
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)
        if isinstance(module, Embeddings):
            nn.init.normal_(module.lut.weight, std=0.2 / module.d_model**0.5)
    for module in layers.modules():
        last = getattr(module, "output_projection", None)
        if isinstance(last, nn.Linear):
            nn.init.zeros_(last.weight)


# %% [markdown]
# With it, a new model's decoder does nothing but its final norm.
# `replace(config, zero_init=True)` makes a copy of a dataclass with one value changed.

# %%
x = torch.randn(1, 5, config.d_model)
for zeroed in (False, True):
    fresh = SolomonLM(replace(config, zero_init=zeroed))
    through_layers = fresh.decoder(x, fresh.new_cache(), rotate=None)
    change = gap(through_layers, fresh.decoder.norm(x))
    print(f"zero_init={zeroed}: the layers change a number by up to ≈{change:.1f}")
    assert (change == 0) == zeroed

# %% [markdown]
# ## Proof: the parts still work together
#
# The twin tested one choice of settings, on one sequence. Each part has been proved
# alone too, but most bugs are made in joining the parts. So we run the proofs of
# [chapter 4](04_attention.ipynb) and [chapter 10](10_cache.ipynb) on the full-size
# model, with each kind of position. We add two more, whose code is folded.
#
# - `separate_rows` checks that the sequences of a batch, its rows, do not affect one
#   another. It changes each of three sequences in turn, and the predictions for the
#   other two must not move. Then it puts the three in another order, and each must get
#   the same predictions as before.
# - `embedding_scale` checks that each embedding is its row of the table, times
#   $\sqrt{d_\text{model}}$. None of the other proofs would notice if it were not.


# %% tags=["hide-input"]
# export: proofs.causality
def separate_rows(
    forward: Forward, vocab: int, length: int, tolerance: float = 1e-4
) -> Proof:
    """A row's scores depend neither on the other rows nor on its place among them."""
    ids = random_ids(vocab, length)
    findings = []
    for row in range(3):
        only_this_row = torch.arange(3)[:, None] == row
        moved = movement_of(forward, ids, vocab, only_this_row).amax(dim=1)  # (3,)
        moved[row] = 0  # the changed row itself may move
        fault = f"row {int(moved.argmax())} depends on row {row}"
        findings.append((moved.max().item(), fault))
    reordered = forward(ids.roll(1, 0)).roll(-1, 0)
    fault = "a row's scores depend on its place in the batch"
    findings.append((gap(reordered, forward(ids)), fault))
    diagnosis = next((fault for size, fault in findings if size > tolerance), "")
    return within("separate rows", max(findings)[0], tolerance, diagnosis)


# %% tags=["hide-input"]
# export: proofs.positions
def embedding_scale(embed: Embeddings) -> Proof:
    """An embedding is the token's row of the table, times the root of its width."""
    table = embed.lut.weight
    vocab, d_model = table.shape
    every_id = torch.arange(vocab)[None]
    error = gap(embed(every_id)[0] / d_model**0.5, table)
    hint = "rows are not scaled by sqrt(d_model)"
    return within("embedding scale", error, 1e-5, hint)


# %%
from solomon.proofs.cache import cache_equivalence, stepper
from solomon.proofs.causality import causal_leak, uses_context

require(embedding_scale(model.embed))
for kind in ("sinusoidal", "learned", "rotary"):
    print(f"\nwith {kind} positions")
    whole = SolomonLM(SolomonConfig(positions=kind)).eval()
    require(
        causal_leak(whole, whole.vocab, length=6),
        uses_context(whole, whole.vocab, length=6),
        separate_rows(whole, whole.vocab, length=6),
        cache_equivalence(whole, stepper(whole), whole.vocab, 6, sizes=(2, 1, 3)),
    )

# %% [markdown]
# Now two bugs. The first subtracts a mean along dimension 0, the sequences, where
# dimension −1, the channels, was meant. No shape is wrong, and the model cannot see the
# future. But each sequence now depends on the others in its batch.


# %%
def wrong_dimension(ids: Tensor) -> Tensor:
    hidden = model.hidden_states(ids)  # (B, T, d_model)
    return model.generator(hidden - hidden.mean(dim=0, keepdim=True))


require(causal_leak(wrong_dimension, model.vocab, length=6))
must_fail(separate_rows(wrong_dimension, model.vocab, length=6))

# %% [markdown]
# In the second, just one layer of the six forgets to hand the mask to its attention.
# The attention is correct, and so is the mask, so no proof of a single part could find
# this.


# %%
class ForgetfulLayer(DecoderLayer):
    def forward(
        self, x: Tensor, mask: Tensor, past: LayerCache, rotate: Rotate | None
    ) -> Tensor:
        return super().forward(x, None, past, rotate)  # the bug: no mask


broken = SolomonLM(SolomonConfig())
broken.decoder.layers[3] = ForgetfulLayer(broken.config)
must_fail(causal_leak(broken.eval(), broken.vocab, length=6))

# %% [markdown]
# None of these proofs shows that the model computes what the reference's parts would.
# For that, the project's tests load fixed weights into a small `SolomonLM`, and compare
# its outputs, and six steps of its training, with numbers recorded from the reference's
# classes.
#
# ## Changing the model
#
# If you edit a class above and run its cell again, then the models that you make from
# it in this notebook have your change. The other chapters and the `solomon` command do
# not, because they import the exported copy. To renew that copy, save the notebook and
# type `make chapters ONLY=11` in a terminal. `make reset ONLY=11` undoes your edit.
# [The manual](../book/manual/changing.md#Changing-the-model) says more, and how to add
# a setting of your own.
#
# Make your change in `hidden_states`, in `log_probs` or in one of the parts, and not in
# `SolomonLM.forward`. The decoding functions call `log_probs` directly, and would miss
# it.
#
# ## The component map
#
# You have now met every part of the model, and can read the paper's section 3 beside
# this table. Each line gives a part's place in the paper, its name in the reference,
# and what we did with it.

# %% tags=["remove-input"]
say(map_table(last_chapter=11))

# %% [markdown]
# [The plan](../book/PLAN.md#The-map) continues this map for the later chapters. It also
# goes through the paper
# [section by section](../book/PLAN.md#The-paper,-section-by-section), and says where the
# book deals with each.
#
# ## Recap
#
# - The paper's translator has an encoder and a decoder. A language model is the decoder
#   alone, without cross-attention.
# - `SolomonLM` is that decoder, with the reference's names and a KV cache. Given your
#   GPT's weights, it makes your GPT's predictions.
# - By default it follows the paper, with scaled embeddings, sinusoids and dropout, and
#   one matrix for both the embeddings and the generator. It starts from Xavier's
#   weights, and returns log-probabilities.
# - What it still lacks is the paper's way of training, which is the subject of the
#   [next chapter](12_learning.ipynb).
#
# New terms: [encoder](../book/manual/glossary.md#encoder),
# [decoder](../book/manual/glossary.md#decoder),
# [cross-attention](../book/manual/glossary.md#cross-attention),
# [generator](../book/manual/glossary.md#generator),
# [weight tying](../book/manual/glossary.md#weight-tying),
# [Xavier initialisation](../book/manual/glossary.md#Xavier-initialisation),
# [device](../book/manual/glossary.md#device),
# [hidden states](../book/manual/glossary.md#hidden-states),
# [zero initialisation](../book/manual/glossary.md#zero-initialisation).
#
# ## Exercises
#
# **1.** Write `count(config)`, which works out the number of parameters from a
# `SolomonConfig` alone, for a tied model with sinusoidal positions. Remember the biases
# and the norms. What does `h` have to do with it? Call `check_parameters(count)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_parameters(count: Callable) -> None:
    for sizes in [
        {"vocab": 10, "d_model": 4, "N": 1, "h": 1, "d_ff": 16},
        {"vocab": 50, "d_model": 12, "N": 3, "h": 2, "d_ff": 20},
        {"vocab": 999, "d_model": 30, "N": 2, "h": 5, "d_ff": 7},
    ]:
        config = SolomonConfig(**sizes)
        wanted = count_params(SolomonLM(config))
        expect(f"the count for {sizes}", count(config), wanted)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_count(config: SolomonConfig) -> int:
    d = config.d_model
    attention = 4 * (d * d + d)  # the heads only share out the channels
    feed_forward = 2 * d * config.d_ff + config.d_ff + d
    norm = 2 * d
    layer = attention + feed_forward + 2 * norm
    generator = config.vocab  # only its bias is its own
    return config.vocab * d + config.N * layer + norm + generator


check_parameters(our_count)

# %% [markdown]
# **2.** Write `log_p(model, ids)`: the log-probability that a `SolomonLM` gives to a
# whole sequence, given its first token. `ids` has the shape `(1, T)`. Call the model
# only once. Check it with `check_log_p(log_p)`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_log_p(log_p: Callable) -> None:
    torch.manual_seed(0)
    small = SolomonLM(SolomonConfig(vocab=10, d_model=8, N=1, h=2, d_ff=8)).eval()
    calls = []
    small.decoder.register_forward_pre_hook(lambda *_: calls.append(1))
    for row in ([5, 9], [5, 9, 2, 7], [1, 1, 3, 8, 4, 6]):
        ids = torch.tensor([row])
        wanted = sum(small(ids[:, :t])[0, -1, row[t]] for t in range(1, len(row)))
        calls.clear()
        got = log_p(small, ids)
        expect(f"log_p of {row}", got, [wanted], tolerance=1e-3, broadcast=True)
        expect("the number of calls of the model", len(calls), 1)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
def our_log_p(model: SolomonLM, ids: Tensor) -> float:
    log_probs = model(ids[:, :-1])[0]  # (T - 1, vocab)
    targets = ids[0, 1:]
    return sum(log_probs[t, target].item() for t, target in enumerate(targets))


check_log_p(our_log_p)

# %% [markdown]
# **3.** Make a trained model deeper without spoiling it. Write `deeper(model)`, which
# returns a new pre-norm `SolomonLM` with one more layer, and exactly the same
# predictions. `new.load_state_dict(model.state_dict(), strict=False)` copies the
# weights that both models have, and leaves the others as they are. What must the new
# layer add to the residual stream? Call `check_deeper(deeper)`, and then try it on
# `twin`.


# %% mystnb={"code_prompt_hide": "Hide the check", "code_prompt_show": "Show the check"} tags=["hide-input"]
# The check. Run this cell, and then call the check on your answer.
@exercise
def check_deeper(deeper: Callable) -> None:
    torch.manual_seed(0)
    ids = random_ids(10, 6)
    for N, kind in [(1, "sinusoidal"), (3, "rotary")]:
        config = SolomonConfig(vocab=10, d_model=8, N=N, h=2, d_ff=8, positions=kind)
        shallow = SolomonLM(config).eval()
        wanted = shallow(ids)
        deep = deeper(shallow)
        expect_a("the new model", deep, SolomonLM)
        expect(
            f"its layers, where the old model had {N}", len(deep.decoder.layers), N + 1
        )
        expect("its log-probabilities", deep.eval()(ids), wanted)


# %% mystnb={"code_prompt_hide": "Hide the solution", "code_prompt_show": "Show a solution"} tags=["hide-cell", "solution"]
# A solution.
#
# The new layer must add nothing, and zero initialisation sees to that.
def our_deeper(model: SolomonLM) -> SolomonLM:
    new = SolomonLM(replace(model.config, N=model.config.N + 1, zero_init=True))
    new.load_state_dict(model.state_dict(), strict=False)
    return new


check_deeper(our_deeper)
