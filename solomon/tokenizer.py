"""Exported from chapter 1: How does text become numbers?

To change it, edit notebooks/01_tokenizer.py and run `make chapters`.
"""

import codecs
import heapq
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import count, islice, pairwise

PAD, END = 0, 1  # two ids that no text can spell
FIRST_BYTE, FIRST_MERGE = 2, 258  # byte b has id b + 2; merges follow the bytes


Pair = tuple[int, int]


def byte_ids(piece: str) -> list[int]:
    """The ids of a piece's UTF-8 bytes, before any merge."""
    return [FIRST_BYTE + byte for byte in piece.encode("utf-8", "surrogatepass")]


def merge(ids: list[int], pair: Pair, new: int) -> list[int]:
    """Replace each occurrence of `pair` with `new`, from left to right."""
    merged: list[int] = []
    for token in ids:
        if token == pair[1] and merged and merged[-1] == pair[0]:
            merged[-1] = new
        else:
            merged.append(token)
    return merged


MARKS = r"!-/:-@\[-`{-~"  # ASCII punctuation
HAN = r"\u3400-\u9fff"  # Chinese characters, which are written without spaces
PIECE = re.compile(
    rf"[ ']?[^\s\d{MARKS}{HAN}]{{1,24}}"  # a word, with the space before it
    rf"| ?[{MARKS}]{{1,16}}\n{{0,2}}"  # punctuation, with the line break after it
    r"| ?\d{1,3}"  # up to three digits
    r"|\s{1,24}"  # any other white space
    r"|."  # a Chinese character
)


def learn_merges(pieces: Counter[str]) -> Iterator[Pair]:
    """Yield the most frequent pair, merge it, and go on until no pair is left."""
    words = {piece: byte_ids(piece) for piece in pieces}
    counts: Counter[Pair] = Counter()
    holders: defaultdict[Pair, set[str]] = defaultdict(set)

    def tally(piece: str, sign: int) -> Iterable[Pair]:
        for pair in pairwise(words[piece]):
            counts[pair] += sign * pieces[piece]
            holders[pair].add(piece)
        return pairwise(words[piece])

    changed = {pair for piece in pieces for pair in tally(piece, +1)}
    heap: list[tuple[int, Pair]] = []
    for new in count(FIRST_MERGE):
        for pair in filter(counts.get, changed):
            heapq.heappush(heap, (-counts[pair], pair))
        while heap and -heap[0][0] != counts[heap[0][1]]:
            heapq.heappop(heap)  # an entry from before its count changed
        if not heap:
            return
        best, changed = heap[0][1], set()
        yield best
        for piece in list(holders[best]):
            changed.update(tally(piece, -1))
            words[piece] = merge(words[piece], best, new)
            changed.update(tally(piece, +1))


class Tokenizer:
    """Byte-level byte-pair encoding. Id 0 is padding and id 1 ends a document."""

    def __init__(self, merges: Iterable[Pair]) -> None:
        self.merges = {(a, b): new for new, (a, b) in enumerate(merges, FIRST_MERGE)}
        self.spellings = [b"", b""] + [bytes([byte]) for byte in range(256)]
        for a, b in self.merges:
            self.spellings.append(self.spellings[a] + self.spellings[b])
        self.vocab_size = len(self.spellings)
        self._known: dict[str, list[int]] = {}  # most pieces have been seen before

    @classmethod
    def train(cls, text: str, vocab_size: int) -> "Tokenizer":
        """Learn `vocab_size` tokens, or fewer if the text runs out of pairs."""
        if vocab_size < FIRST_MERGE:
            raise ValueError(f"vocab_size must be at least 258, not {vocab_size}")
        pieces = Counter(match[0] for match in PIECE.finditer(text))
        return cls(islice(learn_merges(pieces), vocab_size - FIRST_MERGE))

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, from which `decode` gives it back exactly."""
        ids: list[int] = []
        for match in PIECE.finditer(text):
            ids += self._known.get(match[0]) or self._encode_piece(match[0])
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Bytes that form no character become U+FFFD."""
        data = b"".join(map(self._spell, ids))
        try:
            return data.decode("utf-8", "surrogatepass")
        except UnicodeDecodeError:
            return data.decode("utf-8", "replace")

    def stream(self, ids: Iterable[int]) -> Iterator[str]:
        """Decode as the ids arrive, yielding whole characters only."""
        return codecs.iterdecode(map(self._spell, ids), "utf-8", "ignore")

    def _encode_piece(self, piece: str) -> list[int]:
        ids = byte_ids(piece)
        while known := [pair for pair in pairwise(ids) if pair in self.merges]:
            earliest = min(known, key=self.merges.__getitem__)
            ids = merge(ids, earliest, self.merges[earliest])
        if len(self._known) < 500_000:
            self._known[piece] = ids
        return ids

    def _spell(self, token: int) -> bytes:
        if not 0 <= token < self.vocab_size:
            raise ValueError(f"ids must be from 0 to {self.vocab_size - 1}: {token}")
        return self.spellings[token]
