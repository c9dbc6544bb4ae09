"""Exported from the book. To change it, edit 08_one_file."""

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


def read_and_split(path: Path) -> tuple[str, str]:
    """A file's first nine tenths, to train on, and its last tenth, for validation."""
    text = path.read_text(encoding="utf-8-sig")
    cut = len(text) * 9 // 10
    return text[:cut], text[cut:]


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


if __name__ == "__main__":
    main()
