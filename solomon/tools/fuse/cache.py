"""A KV cache that writes each new key into room that it has already taken."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from solomon.tools.fuse.modules import runs_known_code
from solomon.transformer.cache import KVCache, LayerCache


class ReservedCache(LayerCache):
    """A layer's cache whose `keys` and `values` are the start of a larger `room`."""

    def __init__(self) -> None:
        super().__init__()
        self.room = (self.keys, self.values)
        self.filled = self.room  # the part of each that is in use
        self.spare = 0  # the places that are left
        self.prepared: dict[object, Any] = {}  # what a layer has made for this text

    def __getstate__(self) -> dict[str, object]:
        """What is copied or saved. A copy takes room, and prepares, for itself."""
        return vars(self) | {"room": self.filled, "spare": 0, "prepared": {}}

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled():  # writing in place would spoil a backward pass
            return super().extend(keys, values)
        start = self.length
        new = keys.size(2)
        # Beam search, for one, puts other tensors in the place of these.
        is_intact = self.keys is self.filled[0] and self.values is self.filled[1]
        if is_intact and new <= self.spare and start == self.keys.size(2):
            key_room, value_room = self.room
            key_room.narrow(2, start, new).copy_(keys)
            value_room.narrow(2, start, new).copy_(values)
            self.length += new
            self.spare -= new
        else:
            keys, values = super().extend(keys, values)
            self.spare = max(self.length, 16)  # doubling the room makes copying rare
            key_room = F.pad(keys, (0, 0, 0, self.spare))
            value_room = F.pad(values, (0, 0, 0, self.spare))
            self.room = (key_room, value_room)
        self.keys = key_room.narrow(2, 0, self.length)
        self.values = value_room.narrow(2, 0, self.length)
        self.filled = (self.keys, self.values)
        return self.filled


def reserved_cache(layers: int) -> KVCache:
    """An empty cache for a whole model. An edited `LayerCache` is left as it is."""
    cache = KVCache(layers)
    for number, layer in enumerate(cache.layers):
        if type(layer) is LayerCache and runs_known_code(layer, LayerCache):
            cache.layers[number] = ReservedCache()
    return cache
