"""A matrix-factorisation recommender, trained with dense AdamW, SparseAdam and olu's lazy AdamW.

python examples/recommender.py               # on generated ratings
python examples/recommender.py ratings.csv   # on yours: a user, an item and a rating a row
"""

import argparse
import io
import re
import time
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import nn

import olu

MOST_BYTES = 2**30  # MovieLens 32M fits
HEADINGS = {
    "user": ["user", "userid", "customer", "customerid"],
    "item": ["item", "itemid", "movie", "movieid", "product", "productid"],
    "rating": ["rating", "score", "stars"],
}
OPTIMIZERS = ("dense AdamW", "SparseAdam", "olu AdamW")


class Ratings(NamedTuple):
    users: torch.Tensor  # numbered from 0
    items: torch.Tensor
    values: torch.Tensor

    def take(self, rows):
        return Ratings(*(column[rows] for column in self))


def read_ratings(path, user=None, item=None, rating=None, exact_ids=False):
    """A UTF-8 table with a header, or MovieLens' headless `u.data` and `ratings.dat`."""
    with Path(path).open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"the file is over the limit of {MOST_BYTES:,} bytes")
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    if re.match(r"\s*(\d+(::|\t)){2}[\d.]+(::|\t)\d{9,}\s", text):
        header, text = 0, text.replace("::", "\t")
        layout = {"sep": "\t", "names": range(4)}
        columns = [0, 1, 2]
    else:
        header, layout, columns = _find_header(text[:100_000], user, item, rating)
    table = pd.read_csv(
        io.StringIO(text), skiprows=header, dtype=str, na_filter=False, skip_blank_lines=False,
        skipinitialspace=True, **layout,
    )  # fmt: skip
    if not isinstance(table.index, pd.RangeIndex):  # pandas takes surplus cells for row labels
        raise ValueError(f"line {header + 1} has more cells than the header")
    table = table[columns].apply(lambda column: column.str.strip())
    table = table[(table != "").any(axis=1)]
    users, items, written = (table[column] for column in columns)
    values = pd.to_numeric(written.str.replace(",", "."), errors="coerce")
    # 1,234 may be a thousand or so.
    faulty = ~(values.abs() < 1e18) | written.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}")
    if (faulty := faulty | (users == "") | (items == "")).any():
        row = faulty.idxmax()
        cells = dict(zip(HEADINGS, table.loc[row], strict=True))
        missing = " and no ".join(name for name, cell in cells.items() if not cell)
        fault = f"has no {missing}" if missing else "has a rating that is not a plain number"
        raise ValueError(f"line {header + row + 1} {fault}: {cells}")
    if len(table) < 10:
        raise ValueError(f"found {len(table)} ratings, and at least 10 are needed")
    users, items = (_number(ids, exact_ids) for ids in (users, items))
    return Ratings(users, items, torch.tensor(values.to_numpy(np.float32)))


def _number(ids, exact):
    """Number the ids from 0. Two ways to encode a letter or a space are one id."""
    codes, names = pd.factorize(ids)
    if not exact:
        merged, names = pd.factorize(names.map(lambda name: unicodedata.normalize("NFKC", name)))
        codes, loose = merged[codes], names.str.casefold().str.replace(r"\.0?$", "", regex=True)
        if loose.has_duplicates:
            one, other, *_ = names[loose == loose[loose.duplicated()][0]]
            raise ValueError(
                f"{one!r} and {other!r} may be one id. Spell them alike, or pass --exact-ids"
            )
    return torch.tensor(codes)


def _find_header(text, *given):
    """The header's line number, the layout for pandas, and where the three columns are."""

    def plain(name):
        return re.sub(r"[\W_]", "", name.casefold())

    wanted = [
        [plain(name)] if name else usual
        for name, usual in zip(given, HEADINGS.values(), strict=True)
    ]
    for number, line in enumerate(text.split("\n")[:50], 1):
        for separator in ",;\t| ":
            names = [plain(cell) for cell in line.split(separator)]
            found = [[at for at, name in enumerate(names) if name in some] for some in wanted]
            if not all(found):
                continue
            if len({at for places in found for at in places}) != 3:
                raise ValueError(
                    f"line {number}: choose three distinct columns with --user, --item and --rating"
                )
            return number, {"sep": separator, "names": range(len(names))}, [at for (at,) in found]
    names = "; ".join(" or ".join(some) for some in wanted)
    raise ValueError(
        f"found no header with these columns: {names}. Name yours with --user, --item and --rating"
    )


def generate_ratings(count=200_000, users=10_000, items=50_000, seed=0):
    """Biases plus four factors plus noise of 0.5. An item's frequency falls as 1 / its rank."""
    random = np.random.default_rng(seed)
    who, what = random.integers(users, size=count), (items ** random.random(count)).astype(int) - 1
    tastes, traits = (random.normal(0, 0.5, (size, 5)) for size in (users, items))
    values = (tastes[who, 1:] * traits[what, 1:]).sum(1) + tastes[who, 0] + traits[what, 0]
    values += random.normal(3.5, 0.5, count)
    return Ratings(torch.tensor(who), torch.tensor(what), torch.tensor(values, dtype=torch.float32))


class Factorisation(nn.Module):
    """rating = mean + a user's bias + an item's bias + the dot product of their factors."""

    def __init__(self, users, items, width, mean, sparse):
        super().__init__()
        self.users = nn.Embedding(users, 1 + width, sparse=sparse)  # the bias, then the factors
        self.items = nn.Embedding(items, 1 + width, sparse=sparse)
        self.mean = mean
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.01)

    def forward(self, users, items):
        """The predictions, and the squared norms of the rows that made them."""
        user, item = self.users(users), self.items(items)
        guess = self.mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)
        return guess, (user.square() + item.square()).sum(1)


def make_optimizer(name, model, lr, weight_decay):
    if name == "dense AdamW":
        return torch.optim.AdamW(model.parameters(), lr, weight_decay=weight_decay, fused=True)
    if name == "SparseAdam":  # it has no weight decay
        return torch.optim.SparseAdam(model.parameters(), lr)
    optimizer = olu.torch.AdamW(model.parameters(), lr, weight_decay=weight_decay)
    olu.torch.lazy_embeddings(model, optimizer)
    return optimizer


class Result(NamedTuple):
    validation: float  # the least RMSE of any epoch
    test: float  # the RMSE after that epoch
    epoch: int
    seconds: float  # the median for an epoch


def train(
    name, ratings, lr=0.01, l2=0.05, weight_decay=0.0, epochs=8, width=32, batch=1024, seed=0
):
    """Train on 80% of the ratings, pick the epoch on 10%, and test on the other 10%."""
    torch.manual_seed(seed)
    order, held = torch.randperm(len(ratings.values)), len(ratings.values) // 10
    validation, test, training = map(ratings.take, order.tensor_split([held, 2 * held]))
    sizes = int(ratings.users.max()) + 1, int(ratings.items.max()) + 1
    model = Factorisation(*sizes, width, training.values.mean(), sparse=name != "dense AdamW")
    optimizer = make_optimizer(name, model, lr, weight_decay)

    @torch.no_grad()
    def error(part):
        return (model(part.users, part.items)[0] - part.values).square().mean().sqrt().item()

    errors, times = [], []
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        for rows in torch.randperm(len(training.values)).split(batch):
            users, items, values = training.take(rows)
            guess, norms = model(users, items)
            optimizer.zero_grad()
            ((guess - values).square() + l2 * norms).mean().backward()
            optimizer.step()
        model.state_dict()  # every lazy row catches up, and the clock must see that
        times.append(time.perf_counter() - start)
        errors.append((error(validation), error(test), epoch))
    return Result(*min(errors), float(np.median(times)))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", nargs="?", help="a table of ratings, of at most 1 GiB")
    for column in HEADINGS:
        parser.add_argument(f"--{column}", help=f"the heading of the {column} column")
    parser.add_argument("--exact-ids", action="store_true", help="keep 'Ann' and 'ann' apart")
    tuned = parser.add_argument_group("given several values, each optimizer takes its best")
    tuned.add_argument("--lr", type=float, nargs="+", default=[0.01])
    tuned.add_argument("--l2", type=float, nargs="+", default=[0.05], help="on the rows of a batch")
    parser.add_argument("--weight-decay", type=float, default=0.0, help="SparseAdam has none")
    for option, default in {"epochs": 8, "width": 32, "batch": 1024, "seed": 0}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    options = vars(parser.parse_args(arguments))
    file, *columns, rates, penalties = map(options.pop, ["file", *HEADINGS, "lr", "l2"])
    exact_ids = options.pop("exact_ids")
    numbers = [*rates, *penalties, options["weight_decay"]]
    if min(options[name] for name in ("epochs", "width", "batch")) < 1 or min(rates) <= 0:
        parser.error("--epochs, --width, --batch and --lr must be positive")
    if not all(0 <= number < np.inf for number in numbers):
        parser.error("--lr, --l2 and --weight-decay must be finite, and not negative")
    try:
        ratings = read_ratings(file, *columns, exact_ids) if file else generate_ratings()
    except UnicodeDecodeError:
        parser.exit(1, f"{file}: this is not UTF-8 text. Save it as CSV UTF-8\n")
    except MemoryError:
        parser.exit(1, f"{file}: out of memory. Keep fewer ratings, or allow more memory\n")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{file}: {str(error).strip()}\n")

    users, items, values = ratings
    print(
        f"{len(values):,} ratings of {len(items.unique()):,} items by {len(users.unique()):,} "
        f"users, with mean {values.mean():.4f} and standard deviation {values.std():.4f}"
    )
    print(f"{'':12}{'lr':>8}{'l2':>8}{'epoch':>7}{'validation':>12}{'test RMSE':>11}{'s/epoch':>9}")
    results = {}
    for name in OPTIMIZERS:
        best, lr, l2 = min(
            (train(name, ratings, lr, l2, **options), lr, l2) for lr in rates for l2 in penalties
        )
        print(
            f"{name:12}{lr:8g}{l2:8g}{best.epoch:7}{best.validation:12.4f}{best.test:11.4f}"
            f"{best.seconds:9.2f}"
        )
        results[name] = best
    return results


if __name__ == "__main__":
    main()
