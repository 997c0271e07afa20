import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from learner_support import ON_COORDINATES

import olu
from olu.compile.step import Dtypes
from olu.experiments.language import Size, train
from olu.learners.ftrl import RatioAdam
from olu.learners.kinds import Exact, Ratio, Scale
from olu.step.formats import FORMATS, Format, choose
from olu.step.noise import Noise

LIMITS = {"compact": 0.005, "8bit": 0.04}
both = pytest.mark.parametrize("name", LIMITS)


def format_of(name, learner, fields=None):
    """As an optimizer chooses it, or for some `fields` of Adam with their shortest codes."""
    optimizer = olu.torch.OLU([torch.zeros(1)], learner, 0.1, state=name)
    step = optimizer._engine.groups(optimizer)[0].step(Dtypes("float32", "float32"))
    if fields is None:
        return step.format
    kinds = {field: step.rule.kinds[field] for field in fields}
    return Format(kinds, "float32", choose(name, kinds, dict.fromkeys(kinds, 1), False))


def size(name, learner):
    return sum(np.dtype(w.dtype).itemsize / w.per for w in format_of(name, learner).words)


def through(name, step=0, **fields):
    """Encode and decode in NumPy."""
    form = olu.Adam if "exp_avg" in fields else RatioAdam
    stored = format_of(name, form(amsgrad=True), fields)
    arrays = [np.array(x, np.float32) for x in np.broadcast_arrays(*fields.values())]
    noise = Noise(np.int32([7]), np.int32([step]), np.arange(len(arrays[0]), dtype=np.int32))
    with np.errstate(all="ignore"):
        words = stored.encode(dict(zip(fields, arrays, strict=True)), noise)
        assert [words[w.name].dtype for w in stored.words] == [w.dtype for w in stored.words]
        return stored.decode(words)


class Shadow:
    """An optimizer that is fed gradients and returns its updates."""

    def __init__(self, learner, state, count, dtype=torch.float32):
        self.weight = torch.zeros(count, dtype=dtype)
        self.optimizer = olu.torch.OLU([self.weight], learner, 1.0, state=state)

    def __call__(self, gradient):
        self.weight.zero_().grad = torch.as_tensor(gradient, dtype=self.weight.dtype)
        self.optimizer.step()
        return self.weight.clone()


def updates(learner, state, gradients, dtype=torch.float32):
    shadow = Shadow(learner, state, len(gradients[0]), dtype)
    return torch.stack([shadow(gradient) for gradient in gradients]).double()


def error(got, expected):
    return ((got - expected).norm() / expected.norm()).item()


def noisy(steps, count=256):
    random = np.random.default_rng(0)
    return random.normal(size=(steps, count)) * 2 ** random.uniform(0, 1.5, count)


@pytest.mark.parametrize(
    ("learner", "sizes"),
    [
        (olu.Adam(), (8, 4, 2.1875)),
        (olu.BetaFTRL(), (8, 4, 2.1875)),
        (olu.Adam(amsgrad=True), (12, 8, 7.0625)),
        (olu.RMSProp(), (4, 3, 1.125)),
        (olu.Lion(), (4, 4, 3)),
        (olu.ScaleFreeFTRL(), (8, 8, 6)),
        (olu.OGD(0.5), (4, 2, 2)),
        (olu.SGD(), (0, 0, 0)),
    ],
    ids=repr,
)
def test_bytes_a_parameter(learner, sizes):
    assert tuple(size(name, learner) for name in FORMATS) == sizes


def test_the_manual_has_each_learners_bytes():
    manual = (Path(__file__).parents[2] / "docs" / "learners.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+)\(.*\| ([\d.]+), ([\d.]+), ([\d.]+) \|$", manual, re.MULTILINE)
    assert len(rows) >= 17
    for learner, *cells in rows:
        sizes = [size(name, getattr(olu, learner)()) for name in FORMATS]
        assert sizes == pytest.approx(list(map(float, cells)), abs=0.006), learner


class Expert(NamedTuple):
    ratio: "Ratio" = 0.0
    scale: "Scale" = 0.0


@dataclass(frozen=True)
class Nested(olu.Learner):
    class State(NamedTuple):
        experts: tuple[Expert, ...] = (Expert(), Expert())
        counts: tuple[Exact, ...] = (0.0, 0.0)
        other: float = 0.0


def test_kinds_reach_into_tuples_and_postponed_annotations():
    kinds = olu.step.fields.flatten(olu.learners.kinds.of_each(Nested().initial()))
    words = Format(kinds, "float32", choose("compact", kinds, dict.fromkeys(kinds, 1), False)).words
    assert [word.dtype for word in words] == [
        "int32",
        "int32",
        "int16",
        "uint8",
        "float32",
        "float32",
    ]


@both
def test_rounding_is_right_on_average(name):
    random = np.random.default_rng(1)
    ratio, scale = random.normal(size=64), random.uniform(1, 2, 64)
    draws = [through(name, step, ratio=ratio, scale=scale) for step in range(400)]
    for field, exact in (("ratio", ratio), ("scale", scale)):
        errors = np.array([draw[field] for draw in draws]) - exact
        assert np.linalg.norm(errors.mean(0)) < 0.1 * np.linalg.norm(errors[0])


@both
def test_zeros_stay_zero_and_nothing_else_becomes_a_zero_scale(name):
    scale = np.tile([0, 1e-37, 1, 3e38], 16)
    for step in range(50):
        back = through(name, step, ratio=np.tile([0, -0.0, 5, -1], 16), scale=scale, peak=scale)
        assert not back["ratio"].reshape(-1, 4)[:, :2].any()
        for field in ("scale", "peak"):
            np.testing.assert_allclose(back[field], scale, rtol=1.0 if name == "8bit" else 0.01)
            assert ((back[field] > 0) == (scale > 0)).all()
    assert not np.any(list(through(name, ratio=np.zeros(40), scale=0).values()))


@both
@pytest.mark.parametrize("field", ["ratio", "scale", "peak"])
@pytest.mark.parametrize("bits", [0x7F800000, 0x7FC00000, 0xFFC00000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_what_is_not_finite_stays_so(name, field, bits):
    fields = {field: np.ones(64, np.float32) for field in ("ratio", "scale", "peak")}
    fields[field].view(np.uint32)[3] = bits
    for step in range(8):
        finite = np.isfinite(list(through(name, step, **fields).values())).all(0)
        assert not finite[3] and finite[32:].all()


def test_compact_cuts_a_huge_ratio_and_keeps_its_sign():
    for step in range(20):
        ratio = through("compact", step, ratio=[1535.25, 1600, -1e30], scale=1)["ratio"]
        assert ratio.tolist() == [1535.25, 1535.25, -1535.25]


def moments(mean, square, step=0):
    return list(through("compact", step, exp_avg=mean, exp_avg_sq=square).values())


@pytest.mark.parametrize("size", [1e-17, 1.0, 1e17])
def test_moments_round_to_a_neighbour_and_are_right_on_average(size):
    random = np.random.default_rng(2)
    root = size * 2 ** random.uniform(-2, 2, 256)
    exact = np.float32([root * np.geomspace(1e-6, 60, 256) * random.choice([-1, 1], 256), root**2])
    spacing = 2.0**-10 * np.abs([np.abs(exact[0]) + 0.27 * root, exact[1]])
    errors = (np.array([moments(*exact, step) for step in range(400)]) - exact) / spacing
    assert np.abs(errors).max() <= 1
    assert np.abs(errors.mean(0)).max() < 0.02
    once = moments(*exact)
    np.testing.assert_array_equal(moments(*once, step=1), once)


def test_moments_keep_zeros_and_cut_a_huge_mean():
    for step in range(20):
        mean, square = moments([0, 0, 100, -1e30], [0, 3, 1, 1], step)
        assert (mean.tolist(), square.tolist()) == ([0, 0, 63.71875, -63.71875], [0, 3, 1, 1])


@pytest.mark.parametrize("bits", [0x7F800000, 0x7FC00000, 0xFFC00000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_a_mean_square_that_is_not_finite_stays_so(bits):
    value = np.full(64, bits, np.uint32).view(np.float32)
    assert not np.isfinite(moments(value, value)[1]).any()


def test_a_stored_word_of_moments_keeps_its_meaning():
    words = np.uint32([0x3F800000, 0x3F800400, 0xC1800001, 0x40800C00]).view(np.int32)
    mean, square = format_of("compact", olu.Adam()).codes[0].decode([words])
    assert (mean.tolist(), square.tolist()) == ([0, 0.25, -(2**-10), 3.5], [1, 1, 16, 4])


def test_a_mean_far_under_its_root_still_adds_up():
    gradients = noisy(600) + 1
    gradients[50] *= 1e4
    got, expected = (updates(olu.Adam(), s, gradients)[300:].sum(0) for s in ("compact", "full"))
    assert error(got, expected) <= LIMITS["compact"]


def test_compact_adam_follows_full_state_where_a_square_overflows():
    gradients = noisy(100)
    gradients[50] *= 1e21
    got, expected = (updates(olu.Adam(), s, gradients)[50:] for s in ("compact", "full"))
    assert 0 < (expected[0] == 0).sum() < 256
    assert error(got, expected) <= LIMITS["compact"]


@both
def test_the_error_on_a_transformers_gradients(name):
    shadows, results = [], []

    def hook(step):
        gradient = torch.cat([p.grad.flatten() for p in step.model.parameters()])
        shadows.extend(Shadow(olu.Adam(), s, len(gradient)) for s in ("full", name) if not results)
        results.append([shadow(gradient) for shadow in shadows])

    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.003, fused=True)

    train(adam, steps=200, size=Size(width=32, layers=1, batch=8), hook=hook, evaluations=1)
    assert 0 < max(error(got, expected) for expected, got in results) <= LIMITS[name]


@both
def test_no_drift_in_ten_thousand_steps(name):
    gradients = noisy(10_000) * np.geomspace(1, 0.3, 10_000)[:, None]
    got, expected = (updates(olu.Adam(), s, gradients)[-3000:] for s in (name, "full"))
    assert error(got, expected) <= LIMITS[name]
    gain = (got * expected).sum() / expected.square().sum()
    assert gain == pytest.approx(1, abs=LIMITS[name] / 8)


@both
def test_rarely_seen_rows_come_to_rest_and_wake_in_step(name):
    gradients = noisy(3000)
    # Two whole blocks are rare, and so is one coordinate in each of the busy ones.
    rare = (np.arange(256) < 64) | (np.arange(256) % 32 == 0)
    gradients[np.ix_(np.arange(3000) % 1000 != 0, rare)] = 0
    got, expected = (updates(olu.Adam(), s, gradients)[:, rare] for s in (name, "full"))
    assert not got[999::1000].any()
    assert error(got[:, :64], expected[:, :64]) <= LIMITS[name]
    assert got.abs().max() <= 1.3 * expected.abs().max()


@both
@pytest.mark.parametrize("factor", [1e-30, 1e30])
def test_tiny_and_huge_gradients(name, factor):
    learner, gradients = olu.BetaFTRL(), noisy(100)
    got = updates(learner, name, factor * gradients)
    assert error(got, updates(learner, "full", gradients)) <= LIMITS[name]


@both
def test_a_coasting_ratio_holds_still(name):
    gradients = noisy(3000)
    gradients[5:] = 0
    got = updates(olu.BetaFTRL(), name, gradients)
    assert error(got[-1], got[4]) <= LIMITS[name]


@both
def test_an_unbounded_ratio_grows_as_it_should(name):
    got = updates(olu.ScaleFreeFTRL(), name, np.ones((2500, 1024)))
    assert got[-1].mean() == pytest.approx(-50, rel=0.01)


@both
def test_every_back_end_keeps_the_limit(name, device):
    gradients = noisy(8, 77).astype(np.float32)  # the last block is a partial one
    weight = torch.zeros(77, device=device)
    optimizer = olu.torch.OLU([weight], olu.Adam(), 1.0, state=name)
    for gradient in gradients:
        weight.grad = torch.tensor(gradient, device=device)
        optimizer.step()
    assert error(weight.cpu(), torch.tensor(olu.play(olu.Adam(), gradients).sum(0))) <= LIMITS[name]


@both
def test_float64_weights(name):
    got, expected = (updates(olu.Adam(), s, noisy(30), torch.float64) for s in (name, "full"))
    assert 0 < error(got, expected) <= LIMITS[name]


@dataclass(frozen=True)
class UsersAdam(olu.Learner):
    """No field has a declared kind."""

    beta2: float = 0.999

    class State(NamedTuple):
        mean: float = 0.0
        square: float = 0.0

    def observe(self, state, loss):
        square = self.beta2 * state.square + (1 - self.beta2) * loss**2
        return self.State(0.9 * state.mean + 0.1 * loss, square)

    def play(self, state):
        return -state.mean / (olu.ops.sqrt(state.square) + 1e-8)


SLOW = olu.Adam(amsgrad=True), olu.Adam((0.99, 0.9999)), olu.BetaFTRL(0.99), olu.OGD(0.9)
ODD = olu.Adam((0.9, 0.5)), olu.Adam((0.9, 0.0)), olu.Adam((0.0, 0.9)), olu.BetaFTRL(0.9, 0.9995)


@both
@pytest.mark.parametrize("learner", [*ON_COORDINATES, *SLOW, *ODD, UsersAdam()], ids=repr)
def test_every_learners_default_codes_keep_the_documented_error(name, learner):
    gradients = torch.tensor(noisy(3000, 1024) + 0.05, dtype=torch.float32)
    got, expected = (updates(learner, s, gradients)[-1000:] for s in (name, "full"))
    assert error(got, expected) <= LIMITS[name]


def test_the_codes_follow_a_beta_that_changes_in_mid_run():
    gradients, results = noisy(300), []
    for state in ("8bit", "full"):
        shadow = Shadow(olu.BetaFTRL(0.9), state, 256)
        shadow(gradients[0])
        shadow.optimizer.param_groups[0]["beta"] = 0.999
        results.append(torch.stack([shadow(gradient) for gradient in gradients]))
    assert 0 < error(*results) <= LIMITS["8bit"]
