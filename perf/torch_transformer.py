"""The model of examples/transformer.py, with the fastest parts that PyTorch's eager mode has."""

import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, symbols, context=32, width=64, heads=4, depth=2):
        super().__init__()
        self.symbols, self.positions = nn.Embedding(symbols, width), nn.Embedding(context, width)
        self.dropout = nn.Dropout(0.05)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))

    def forward(self, ids):
        x = self.symbols(ids) + self.positions(torch.arange(ids.shape[1]))
        return self.head(self.blocks(self.dropout(x)))

    def copy_from(self, model):
        state = {name: torch.from_numpy(tensor.numpy()) for name, tensor in model.state_dict().items()}
        is_linear = {f"{name}.weight": isinstance(layer, nn.Linear) for name, layer in self.named_modules()}
        self.load_state_dict({name: each.T if is_linear.get(name) else each for name, each in state.items()})
