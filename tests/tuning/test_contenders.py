import functools
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn

import olu
from olu.tuning import Contender, Range


@dataclass(frozen=True)
class Declared(olu.Signum):
    hint: float = field(default=0.1, metadata={"range": (0.01, 1.0)})
    pair: tuple = field(default=(1.0, 2.0), metadata={"range": (None, (0, 4))})
    momentum: float = field(default=0.5, metadata={"range": None})


@dataclass(frozen=True)
class Wrapper(olu.Learner):
    base: olu.Learner = field(default_factory=olu.Lion)
    State = olu.Lion.State

    def observe(self, state, loss):
        return self.base.observe(state, loss)

    def play(self, state):
        return self.base.play(state)


class PassesOn(torch.optim.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, **options)


ADAM = {"lr": 0.001, "betas[0]": 0.9, "betas[1]": 0.999}
PLAIN = {"lr": 0.001, "weight_decay": 0.0}


@pytest.mark.parametrize(
    ("optimizer", "start"),
    [
        (torch.optim.AdamW, ADAM | {"weight_decay": 0.01}),
        (PassesOn, ADAM | {"weight_decay": 0.01}),
        (torch.optim.SGD, PLAIN | {"momentum": 0.0}),
        (torch.optim.Adadelta, PLAIN | {"lr": 1.0, "rho": 0.9}),
        (olu.torch.BetaFTRL, PLAIN | {"beta": 0.9}),
        (olu.Adam, ADAM | PLAIN),
        (olu.Signum(0.5), PLAIN | {"beta": 0.5}),
        (Declared(), PLAIN | {"beta": 0.9, "hint": 0.1, "pair[1]": 2.0}),
        (Wrapper(), PLAIN | {"base.betas[0]": 0.9, "base.betas[1]": 0.99}),
        (functools.partial(torch.optim.AdamW, weight_decay=0.1), ADAM),
        (lambda model, lr, betas, eps=0.1: None, ADAM),
        (lambda model, **settings: None, {"lr": 0.001}),
    ],
)
def test_what_is_searched_and_where_it_starts(optimizer, start):
    assert Contender(optimizer).start == start


def test_ranges_get_their_scales_and_can_be_replaced_or_fixed():
    assert Contender(Declared()).ranges["hint"] == Range(0.01, 1.0, "log")
    ours = Contender(Declared(), hint=0.3, beta=Range(0.95, 0.99), weight_decay=Range(0, 1))
    assert ours.ranges["beta"] == Range(0.95, 0.99, "discount") and "hint" not in ours.ranges
    (optimizer,) = ours.build(nn.Linear(2, 2), ours.start)
    assert optimizer.learner == Declared(beta=0.95, hint=0.3)


def test_values_reach_an_inner_learner_and_options_the_optimizer():
    ours = Contender(Wrapper(), max_grad_norm=2.0)
    (optimizer,) = ours.build(nn.Linear(2, 2), ours.start | {"base.betas[0]": 0.5, "lr": 0.25})
    assert optimizer.learner == Wrapper(olu.Lion((0.5, 0.99)))
    assert (optimizer.defaults["lr"], optimizer.defaults["max_grad_norm"]) == (0.25, 2.0)


def test_a_class_gets_the_module_if_it_asks_and_keeps_its_defaults_untuned():
    class Whole(torch.optim.SGD):
        def __init__(self, model, lr=None, beta=0.5):
            super().__init__(model.parameters(), lr or 7.0, beta)

    (optimizer,) = Contender(Whole, tune=False).build(nn.Linear(2, 2), {})
    assert (optimizer.defaults["lr"], optimizer.defaults["momentum"]) == (7.0, 0.5)


def test_a_function_may_take_a_dict():
    def make(model, settings):
        return torch.optim.SGD(model.parameters(), **settings)

    ours = Contender(make, momentum=Range(0.0, 0.99))
    (optimizer,) = ours.build(nn.Linear(2, 2), ours.start)
    assert optimizer.defaults["momentum"] == 0.9


@pytest.mark.parametrize("scale", ["linear", "log", "discount", "decay"])
def test_a_position_and_its_value_agree(scale):
    limits = Range(0.001, 0.999, scale)
    for position in (0, 0.1, 0.5, 0.93, 1):
        assert limits.position(limits.at(position)) == pytest.approx(position, abs=0.002)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Contender("adam"), "not a str"),
        (lambda: Contender(torch.optim.SGD(nn.Linear(1, 1).parameters())), "not a SGD"),
        (lambda: Contender(torch.optim.SGD, betas=(0.9, 0.9)), "SGD has no setting 'betas'"),
        (lambda: Contender(olu.Lion(), beta=0.9), "Lion has no setting 'beta'"),
        (lambda: Contender(lambda model, lr, size: None), "size needs a default"),
        (lambda: Contender(lambda: None), "must take the model"),
        (lambda: Range(1, 1), "low < high"),
        (lambda: Range(0, 1, "log"), "outside its scale"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
