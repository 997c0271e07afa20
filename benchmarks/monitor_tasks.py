"""Tiny models for `monitor_faults.py`. Each takes a generator and a size, and gives a batch's loss.

`middle` names the layer that faults are planted in. `relu` names a layer whose outputs reach a
ReLU, then the module just before that ReLU, and the axis of its units.
"""

import functools
import itertools

import torch
from torch import nn
from torch.nn import functional

from olu.experiments.corpus import Corpus
from olu.experiments.transformer import Size, Transformer


def fixed(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


TEACHER = fixed(1, 16, 24) / 3, fixed(2, 24, 10) / 3
PATTERNS = functional.interpolate(fixed(3, 10, 2, 4, 4), scale_factor=2, mode="bilinear")


def vectors(random, count):
    """Inputs, and ten outputs of a fixed random network."""
    x = torch.randn(count, 16, generator=random)
    return x, (x @ TEACHER[0]).tanh() @ TEACHER[1]


def images(random, count):
    """One of ten patterns, shifted and under noise, and its number."""
    labels = torch.randint(10, (count,), generator=random)
    shifts = torch.randint(2, (2,), generator=random).tolist()
    noise = torch.randn(count, 2, 8, 8, generator=random)
    return PATTERNS[labels].roll(shifts, (2, 3)) + noise, labels


@functools.cache
def _text():
    corpus = Corpus.read()
    return torch.from_numpy(corpus.training).long(), len(corpus.alphabet)


def windows(random, count, length):
    text = _text()[0]
    starts = torch.randint(len(text) - length, (count, 1), generator=random)
    return text[starts + torch.arange(length)]


def linear_relu(*widths):
    pairs = itertools.pairwise(widths)
    return [part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())][:-1]


def encoder(layers, **options):
    make = functools.partial(nn.TransformerEncoderLayer, 16, 2, 64, batch_first=True, **options)
    return nn.Sequential(*(make() for _ in range(layers)))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Task(nn.Module):
    batch = 32

    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)


class OnImages(Task):
    batch = 16

    def forward(self, random, count):
        x, labels = images(random, count)
        return functional.cross_entropy(self.net(x), labels)


class Regression(Task):
    middle, relu = "net.2", ("net.2", "net.2", -1)

    def __init__(self):
        super().__init__(*linear_relu(16, 64, 128, 10))

    def forward(self, random, count):
        x, y = vectors(random, count)
        return functional.mse_loss(self.net(x), y + 0.3 * torch.randn(y.shape, generator=random))


class DeepClassifier(Task):
    middle, relu = "net.4", ("net.2", "net.2", -1)

    def __init__(self):
        super().__init__(*linear_relu(16, 32, 32, 32, 32), nn.Tanh(), nn.Dropout(0.1))
        self.head = nn.Linear(32, 10)

    def forward(self, random, count):
        x, y = vectors(random, count)
        return functional.cross_entropy(self.head(self.net(x)), y.argmax(1))


class Convolutions(OnImages):
    middle, relu = "net.3", ("net.3", "net.3", 1)

    def __init__(self):
        first = nn.Conv2d(2, 8, 3), nn.ReLU(), nn.AvgPool2d(2)
        super().__init__(*first, nn.Conv2d(8, 32, 2), nn.ReLU(), nn.Flatten())
        self.net.extend(linear_relu(128, 32, 10))


class ResNet(OnImages):
    middle, relu = "net.3.3", ("net.3.0", "net.3.1", 1)

    def __init__(self):
        def normed(*shape, **options):
            return nn.Conv2d(*shape, bias=False, **options), nn.BatchNorm2d(shape[1])

        block = Residual(*normed(8, 16, 3, padding=1), nn.ReLU(), *normed(16, 8, 1))
        stem = *normed(2, 8, 2, stride=2), nn.ReLU()
        super().__init__(*stem, block, nn.ReLU(), nn.Flatten(), nn.Linear(128, 10))


class Language(Task):
    batch, middle = 8, "net.0.blocks.0.perceptron_out"
    relu = "net.0.blocks.0.perceptron_in", "net.0.blocks.0.perceptron_in", -1

    def __init__(self):
        super().__init__(Transformer(_text()[1], Size(width=16, layers=2, heads=2, context=8)))

    def forward(self, random, count):
        return self.net(windows(random, count, 9))


class Encoder(Task):
    """Norms after the sums, and dropout. An image's rows are its tokens."""

    batch, middle, relu = 8, "net.1.0.linear2", ("net.1.0.linear1", "net.1.0.linear1", -1)

    def __init__(self):
        super().__init__(nn.Linear(32, 16), encoder(1), nn.Flatten(), nn.Linear(64, 10))

    def forward(self, random, count):
        x, labels = images(random, count)
        return functional.cross_entropy(self.net(x.reshape(count, 4, 32)), labels)


class ResidualMLP(Task):
    middle, relu = "net.2.3", ("net.1.1", "net.1.1", -1)

    def __init__(self):
        blocks = (Residual(nn.LayerNorm(32), *linear_relu(32, 128, 32)) for _ in range(2))
        super().__init__(nn.Linear(16, 32), *blocks, nn.LayerNorm(32), nn.Linear(32, 10))

    def forward(self, random, count):
        x, y = vectors(random, count)
        return functional.cross_entropy(self.net(x), (3 * y).softmax(1))


class NextCharacter(Task):
    """An MLP on embeddings."""

    batch, middle, relu = 64, "net.4", ("net.2", "net.2", -1)

    def __init__(self):
        symbols = _text()[1]
        super().__init__(nn.Embedding(symbols, 8), nn.Flatten(), *linear_relu(24, 64, 32, symbols))

    def forward(self, random, count):
        x = windows(random, count, 4)
        return functional.cross_entropy(self.net(x[:, :3]), x[:, 3])


class Denoiser(Task):
    batch, middle, relu = 8, "net.2", ("net.4", "net.4", 1)

    def __init__(self):
        down = nn.Conv2d(2, 16, 2, 2), nn.GELU(), nn.Conv2d(16, 16, 2, 2), nn.GELU()
        up = nn.ConvTranspose2d(16, 32, 2, 2), nn.ReLU(), nn.ConvTranspose2d(32, 2, 2, 2)
        super().__init__(*down, *up)

    def forward(self, random, count):
        x, labels = images(random, count)
        return functional.l1_loss(self.net(x), PATTERNS[labels])


class Separable(OnImages):
    """Depthwise convolutions, and group norms."""

    middle, relu = "net.4", ("net.5", "net.5", 1)

    def __init__(self):
        stem = nn.Conv2d(2, 8, 2, 2), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8)
        mixed = nn.Conv2d(8, 32, 1), nn.GroupNorm(4, 32), nn.ReLU()
        super().__init__(*stem, *mixed, nn.Flatten(), nn.Linear(128, 10))


class VisionTransformer(Task):
    batch, middle, relu = 16, "net.0.1.linear1", ("net.0.0.linear1", "net.0.0.linear1", -1)

    def __init__(self):
        super().__init__(encoder(2, norm_first=True, dropout=0.0), nn.LayerNorm(16))
        self.patches, self.head = nn.Conv2d(2, 16, 4, 4), nn.Linear(16, 10)
        self.positions = nn.Parameter(torch.zeros(4, 16))

    def forward(self, random, count):
        x, labels = images(random, count)
        tokens = self.net(self.patches(x).flatten(2).mT + self.positions)
        return functional.cross_entropy(self.head(tokens.mean(1)), labels)


class MaskedLanguage(Task):
    """Small initial embeddings, which the output layer shares."""

    batch, middle = 16, "net.1.0.self_attn.out_proj"
    relu = "net.1.0.linear1", "net.1.0.linear1", -1

    def __init__(self):
        super().__init__(nn.LayerNorm(16), encoder(1, dropout=0.0))
        self.table, self.positions = nn.Embedding(_text()[1] + 1, 16), nn.Embedding(6, 16)
        for table in (self.table, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, random, count):
        x = windows(random, count, 6)
        hidden = torch.rand(x.shape, generator=random) < 0.3
        hidden[:, -1] = True
        tokens = self.net(self.table(x.masked_fill(hidden, _text()[1])) + self.positions.weight)
        return functional.cross_entropy(tokens[hidden] @ self.table.weight.T, x[hidden])


PARTS = {
    "tuning": [Regression, DeepClassifier, Convolutions, ResNet, Language, Encoder],
    "unseen": [ResidualMLP, NextCharacter, Denoiser, Separable, VisionTransformer, MaskedLanguage],
}
