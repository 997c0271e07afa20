"""A small decoder-only transformer."""

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Size:
    """The model's shape, and the number of windows of `context` characters in a batch."""

    width: int = 128
    layers: int = 2
    heads: int = 4
    context: int = 32
    batch: int = 32


class Block(nn.Module):
    """Causal attention and a two-layer perceptron, each after a layer norm."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm = nn.LayerNorm(size.width)
        self.attention_in = nn.Linear(size.width, 3 * size.width, bias=False)
        self.attention_out = nn.Linear(size.width, size.width, bias=False)
        self.perceptron_norm = nn.LayerNorm(size.width)
        self.perceptron_in = nn.Linear(size.width, 4 * size.width)
        self.perceptron_out = nn.Linear(4 * size.width, size.width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.perceptron_out(self.perceptron_in(self.perceptron_norm(x)).relu())


class Transformer(nn.Module):
    """Maps windows of `context + 1` characters to the mean loss, in nats, on each next one."""

    def __init__(self, symbols: int, size: Size) -> None:
        super().__init__()
        self.characters = nn.Embedding(symbols, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, symbols)
        for table in (self.characters, self.positions):
            nn.init.normal_(table.weight, std=size.width**-0.5)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.characters(windows[:, :-1]) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
