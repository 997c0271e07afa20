"""The tasks of `quality.py`. A seed sets the first weights and the batches, and never the data.

A model keeps its hidden layers in `blocks`, which is where `torch.optim.Muon` is put to work.
"""

import ast
import sysconfig
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

from olu.experiments import language
from olu.tuning import Task

LIBRARY = Path(sysconfig.get_path("stdlib"))
USERS, ITEMS, RANK = 600, 400, 8
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


def tabular(make_model, data, batch, most=4000):
    """`data` is the columns for training and for validation, which a model takes to its loss."""
    training, validation = data

    def training_loss(model, step):
        rows = torch.randint(len(training[0]), (batch,))
        return model(*(column[rows] for column in training))

    return Task(make_model, training_loss, lambda model: model(*(c[:most] for c in validation)))


def prose():
    """Characters of Python's documentation topics."""
    return language.task(size=language.Size(width=128, layers=2, heads=4, context=32, batch=32))


def code():
    """Characters of Python's standard library: four million, enough for the long run."""
    files = [path.read_text("utf-8") for path in sorted(LIBRARY.glob("*.py"))]
    np.random.default_rng(0).shuffle(files)
    corpus = language.Corpus.of("".join(files).encode("ascii", "ignore").decode())
    return language.task(corpus, language.Size(width=48, layers=2, heads=2, context=32, batch=16))


def digits():
    """scikit-learn's digits, shifted and noised, or they are learned by heart in a few steps."""
    rng = np.random.default_rng(0)
    images, labels = load_digits(return_X_y=True)
    framed = np.pad(images.reshape(-1, 8, 8) / 16, [(0, 0), (1, 1), (1, 1)])
    shifted = np.stack([np.roll(framed, (y, x), (1, 2)) for y in (-1, 0, 1) for x in (-1, 0, 1)])

    def copies(chosen, count):
        clean = np.tile(shifted[:, chosen].reshape(-1, 100), (count, 1))
        noisy = clean + 0.3 * rng.standard_normal(clean.shape)
        return torch.tensor(noisy).float(), torch.tensor(np.tile(labels[chosen], 9 * count))

    order = rng.permutation(len(labels))
    return copies(order[450:], 8), copies(order[:450], 2)


class Classifier(nn.Module):
    def __init__(self, first, blocks, head):
        super().__init__()
        self.first, self.blocks, self.head = first, nn.Sequential(*blocks), head

    def forward(self, images, labels):
        return functional.cross_entropy(self.head(self.blocks(self.first(images))), labels)


def perceptron():
    def make():
        hidden = nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU()
        return Classifier(nn.Linear(100, 96), hidden, nn.Linear(96, 10))

    return tabular(make, digits(), 64)


def convolutional():
    def make():
        first = nn.Sequential(nn.Unflatten(1, (1, 10, 10)), nn.Conv2d(1, 16, 3), nn.ReLU())
        hidden = nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2)
        hidden += nn.Flatten(), nn.Linear(128, 64), nn.ReLU()
        return Classifier(first, hidden, nn.Linear(64, 10))

    return tabular(make, digits(), 64)


class Rows(nn.Module):
    """An image as a sequence of its rows."""

    def __init__(self, width):
        super().__init__()
        self.values, self.positions = nn.Linear(10, width), nn.Embedding(10, width)
        nn.init.normal_(self.positions.weight, std=0.2)

    def forward(self, images):
        return self.values(images.view(-1, 10, 10)) + self.positions.weight


class MeanHead(nn.Sequential):
    def forward(self, tokens):
        return super().forward(tokens.mean(1))


def vision():
    """torch's own encoder layers, on the rows of the digits."""

    def make():
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = [nn.TransformerEncoderLayer(48, 2, 96, **options) for _ in range(2)]
        return Classifier(Rows(48), layers, MeanHead(nn.LayerNorm(48), nn.Linear(48, 10)))

    return tabular(make, digits(), 48, most=2025)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, 16), nn.Embedding(ITEMS, 16)
        self.blocks = nn.Linear(16, 16)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, users, items, ratings):
        scores = (self.blocks(self.users(users)) * self.items(items)).sum(1)
        return functional.mse_loss(scores, ratings)


def recommender():
    """Generated ratings with Zipf popularity: a product of variance 1, and noise of 0.25."""
    rng = np.random.default_rng(0)
    count = 220_000

    def draw(kinds):
        popularity = 1 / np.arange(10, kinds + 10)
        chosen = rng.choice(kinds, count, p=popularity / popularity.sum())
        return chosen, rng.standard_normal((kinds, RANK))[chosen]

    (users, tastes), (items, traits) = draw(USERS), draw(ITEMS)
    ratings = (tastes * traits).sum(1) / RANK**0.5 + 0.5 * rng.standard_normal(count)
    columns = torch.tensor(users), torch.tensor(items), torch.tensor(ratings).float()
    data = [column[20_000:] for column in columns], [column[:20_000] for column in columns]
    return tabular(Recommender, data, 128)


def docstrings(modules=30):
    """The first lines of the standard library's docstrings, and which module each is from."""
    lines = {}
    for path in sorted([*LIBRARY.glob("*.py"), *LIBRARY.glob("*/*.py")]):
        module = path.relative_to(LIBRARY).parts[0]
        if module not in ("test", "site-packages"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    lines.setdefault(text.splitlines()[0], module)
    largest = [name for name, _ in Counter(lines.values()).most_common(modules)]
    pairs = [(line, largest.index(name)) for line, name in lines.items() if name in largest]
    np.random.default_rng(0).shuffle(pairs)
    return zip(*pairs, strict=True)


def fine_tuning():
    """MiniLM's last layer and a new head. The five frozen layers are run once, beforehand."""
    from copy import deepcopy

    from transformers import AutoModel, AutoTokenizer

    lines, labels = docstrings()
    options = {"padding": "max_length", "truncation": True, "max_length": 16}
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(list(lines), return_tensors="pt", **options)
    encoder = AutoModel.from_pretrained(PRETRAINED)
    last = encoder.encoder.layer.pop(-1)
    with torch.no_grad():
        parts = zip(tokens.input_ids.split(256), tokens.attention_mask.split(256), strict=True)
        features = torch.cat([encoder(*part).last_hidden_state for part in parts])

    class Top(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = deepcopy(last), nn.Linear(384, max(labels) + 1)

        def forward(self, features, mask, labels):
            states = self.blocks(features, mask[:, None, None]) * mask[..., None]
            return functional.cross_entropy(self.head(states.sum(1) / mask.sum(1, True)), labels)

    columns = features, tokens.attention_mask.bool(), torch.tensor(labels)
    return tabular(Top, ([c[400:] for c in columns], [c[:400] for c in columns]), 16)


class Case(NamedTuple):
    make: Callable[[], Task]
    steps: int
    trials: int


# MatrixFTRL was designed on tasks like the first three. It met the others with its defaults frozen.
CASES = {
    "prose": Case(prose, 300, 10),
    "convolutional": Case(convolutional, 400, 14),
    "recommender": Case(recommender, 500, 16),
    "code": Case(code, 150, 16),
    "code-long": Case(code, 1500, 8),
    "vision": Case(vision, 300, 12),
    "fine-tuning": Case(fine_tuning, 40, 8),
}
