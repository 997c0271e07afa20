"""Saving, resuming, changing over from and to torch, and what is refused."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch_support import (
    assert_follows,
    assert_identical,
    params_of,
    run,
    snapshot,
    through_a_file,
    weights,
    widened,
)

import olu
from olu.step.formats import FORMATS
from olu.torch.state import checkpoint

SHAPES = ((3, 64), (5, 7), ())  # whole blocks, a broken block, and a single number
DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64
STATES = "full", "compact", "8bit"
STAGES = {}, {"query": "uniform", "ema": 0.9}, {"query": "exponential", "ema": 0.5}
# Each dtype meets each format and each set of stages, and each format each set of stages.
SETUPS = [
    pytest.param(dtype, options, id=f"{dtype}-{'-'.join(map(str, options.values()))}")
    for row, dtype in enumerate(DTYPES)
    for column, state in enumerate(STATES)
    for options in [{"state": state} | STAGES[(row + column) % 3]]
]


def copies(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("dtype", "options"), SETUPS)
def test_a_resumed_run_is_bit_identical(dtype, options, training):
    def make():
        return olu.torch.AdamW(weights(SHAPES, dtype), lr=0.01, seed=7, max_grad_norm=1, **options)

    unbroken, first = run(make(), 8), run(make(), 4).train(training)
    second = olu.torch.AdamW(copies(params_of(first)))  # the options come from the checkpoint
    second.load_state_dict(through_a_file(first.state_dict()))
    assert second.training == (training or "ema" not in options)
    for group, same in zip(second.param_groups, unbroken.param_groups, strict=True):
        group["olu"] = same["olu"]  # it notes the constructor's arguments, which steps never read
    assert_identical(snapshot(run(second.train(), range(4, 8))), snapshot(unbroken))


def test_a_step_count_is_not_rounded_to_the_weights_dtype():
    optimizer = run(olu.torch.AdamW(weights(dtype=torch.bfloat16)), 1)
    saved = optimizer.state_dict()
    saved["state"][0]["step"] = torch.tensor(2**24 + 1)
    optimizer.load_state_dict(saved)
    assert run(optimizer, 1).state_dict()["state"][0]["step"].item() == 2**24 + 2


@pytest.mark.parametrize("state", STATES)
def test_loading_shares_no_memory_with_the_checkpoint(state):
    saved = run(olu.torch.AdamW(weights(SHAPES), state=state, lr=torch.tensor(0.1)), 2).state_dict()
    before, optimizer = copy.deepcopy(saved), olu.torch.AdamW(weights(SHAPES))
    optimizer.load_state_dict(saved)
    run(optimizer, 1).param_groups[0]["lr"].zero_()
    assert_identical(saved, before)


def test_a_checkpoint_keeps_the_users_keys_and_the_skipped_steps():
    params = weights()
    optimizer = run(olu.torch.AdamW([{"params": params, "tag": [1]}], max_grad_norm=1.0), 1)
    params[0].grad[0, 0] = torch.nan
    optimizer.step()
    optimizer.state[params[0]]["mask"], optimizer.state["epoch"] = torch.tensor([1001]), 3
    other = olu.torch.AdamW(copies(params))
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    assert run(other, 1).state[params_of(other)[0]]["mask"].tolist() == [1001]
    assert (other.param_groups[0]["tag"], other.state["epoch"], other.skipped_steps) == ([1], 3, 1)


@pytest.mark.parametrize("how", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_a_copy_goes_on_by_itself(how, training):
    def make():
        params = weights(dtype=torch.bfloat16)
        return olu.torch.OLU(params, olu.Lion(), 0.1, query="uniform", ema=0.9, state="8bit")

    original = run(make(), 3).train(training)
    before, twin = snapshot(original), how(original)
    assert twin.training == training
    assert_identical(snapshot(run(twin.train(), range(3, 6))), snapshot(run(make(), 6)))
    assert_identical(snapshot(original), before)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("method", ["state_dict", "torch_state_dict"])
def test_from_torch_and_back_in_mid_run(name, dtype, amsgrad, method):
    options = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.1, "amsgrad": amsgrad}
    theirs, ours, params = (
        getattr(torch.optim, name),
        getattr(olu.torch, name),
        weights(dtype=dtype),
    )
    start, unbroken = widened(params), run(theirs(widened(params), **options), 15)
    middle, last = ours(params), theirs(params)
    middle.load_state_dict(through_a_file(run(theirs(params, **options), 5).state_dict()))
    last.load_state_dict(through_a_file(getattr(run(middle, range(5, 10)), method)()))
    assert_follows(params_of(run(last, range(10, 15))), params_of(unbroken), start, 1e-5)
    if method == "torch_state_dict":
        assert last.param_groups[0].keys() == unbroken.param_groups[0].keys()


@pytest.mark.parametrize(("state", "tolerance"), [("compact", 0.005), ("8bit", 0.04)])
def test_torchs_checkpoint_goes_into_the_optimizers_own_format_and_options(state, tolerance):
    params = weights(SHAPES[:2])
    theirs = run(torch.optim.AdamW(params, lr=0.1), 10)
    start, ours = widened(params), olu.torch.AdamW(copies(params), state=state, max_grad_norm=1e3)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[params_of(ours)[0]].keys().isdisjoint({"exp_avg", "ratio"})
    for name, moment in ours.torch_state_dict()["state"][0].items():
        assert_follows([moment], [theirs.state[params[0]][name]], [0 * moment], tolerance)
    assert_follows(*(params_of(run(o, range(10, 13))) for o in (ours, theirs)), start, tolerance)
    assert ours.grad_norm > 0


def test_torchs_odd_states():
    """A first moment without a second, a step that is an int, and keys that old versions lack."""
    params = weights(dtype=torch.float64)
    theirs = run(torch.optim.AdamW(params, betas=(0.9, 0.0), eps=0.1), 2)
    theirs.zero_grad(set_to_none=False)
    theirs.step()
    saved = copy.deepcopy(theirs.state_dict())
    saved["state"][0]["step"] = 3
    for key in ("maximize", "decoupled_weight_decay", "fused", "amsgrad"):
        del saved["param_groups"][0][key]
    start, ours = widened(params), olu.torch.AdamW(copies(params))
    ours.load_state_dict(saved)
    assert_follows(*(params_of(run(o, 3)) for o in (ours, theirs)), start, 1e-10)


def test_torchs_state_may_be_assigned():
    params = weights()
    theirs, ours = (
        run(torch.optim.AdamW(params, lr=0.1), 3),
        olu.torch.AdamW(copies(params), lr=0.1),
    )
    start = widened(params)
    for mine, param in zip(params_of(run(ours, 1)), params, strict=True):
        mine.data.copy_(param)
        ours.state[mine].update(copy.deepcopy(theirs.state[param]))
    assert_follows(*(params_of(run(o, 3)) for o in (ours, theirs)), start)


def test_resuming_keeps_the_options_that_were_newly_asked_for():
    first = run(olu.torch.AdamW(weights(), lr=0.1, ema=0.9, query="uniform"), 2)
    first.param_groups[0]["ema"] = None
    second = olu.torch.AdamW(weights(), ema=0.9, max_grad_norm=1.0, state="compact")
    second.load_state_dict(through_a_file(first.state_dict()))
    group = run(second, 1).param_groups[0]
    assert (group["lr"], group["ema"], group["query"]) == (0.1, None, "uniform")
    assert (group["max_grad_norm"], group["state"]) == (1.0, "compact")


@pytest.mark.parametrize("where", ["constructor", "group"])
@pytest.mark.parametrize(
    "option", [{"state": "full"}, {"ema": None}, {"max_grad_norm": 0.5}], ids=str
)
def test_an_option_that_is_given_on_resume_holds(where, option):
    saved = {"state": "compact", "ema": 0.9, "max_grad_norm": 2.0}
    first = run(olu.torch.AdamW(weights(), **saved), 2)
    group = {"params": weights()} | (option if where == "group" else {})
    second = olu.torch.AdamW([group], **(option if where == "constructor" else {}))
    for _ in range(2):  # Accelerate loads an optimizer's own checkpoint into it
        second.load_state_dict(through_a_file(first.state_dict()))
        first = run(second, 1)
    assert second.param_groups[0].items() >= (saved | option).items()


def test_a_state_that_was_resized_with_its_layer_loads():
    saved = through_a_file(run(olu.torch.AdamW(weights()), 2).state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        saved["state"][0][name] = saved["state"][0][name][:3]
    results = []
    for make in (olu.torch.AdamW, torch.optim.AdamW):
        optimizer = make(weights([(3, 7), (3,)], torch.float64))
        optimizer.load_state_dict(copy.deepcopy(saved))
        results.append(params_of(run(optimizer, 2)))
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


class Wrapper(torch.optim.Optimizer):
    """As SAM is usually written: it shares the groups and the state, and has torch's loader."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.state = inner, inner.state

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.inner.param_groups, self.inner.state = self.param_groups, self.state


LOADERS = {
    "a wrapper": lambda optimizer, saved: Wrapper(optimizer).load_state_dict(saved),
    "the base class": torch.optim.Optimizer.load_state_dict,
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("source", [olu.torch.AdamW, torch.optim.AdamW])
def test_torchs_own_loader_works_on_full_state(loader, source):
    first = run(source(weights(), lr=0.1), 3)
    start, second = copies(params_of(first)), olu.torch.AdamW(copies(params_of(first)))
    LOADERS[loader](second, through_a_file(first.state_dict()))
    assert_follows(*(params_of(run(o, range(3, 6))) for o in (second, first)), start, 1e-5)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"state": s}) for s in STATES[1:]] + [(torch.bfloat16, {"ema": 0.9})],
    ids=str,
)
def test_what_torchs_own_loader_destroys_is_refused_by_name(loader, dtype, options):
    optimizer = run(olu.torch.AdamW(weights(dtype=dtype), **options), 3)
    before = copies(params_of(optimizer))
    with pytest.raises(ValueError, match=r"has been cast .* torch\.optim\.Optimizer\.load_state"):
        LOADERS[loader](optimizer, optimizer.state_dict())
        optimizer.step()
    assert_identical(params_of(optimizer), before)


def test_the_format_may_change_in_mid_run():
    start, exact = weights(SHAPES[:2]), run(olu.torch.AdamW(weights(SHAPES[:2]), lr=0.1), 10)
    optimizer = olu.torch.AdamW(weights(SHAPES[:2]), lr=0.1)
    for step, state in enumerate(["full", "8bit", "compact", "full", "compact"] * 2):
        optimizer.param_groups[0]["state"] = state
        assert (
            len(run(optimizer, [step]).state_dict()["state"][0])
            == {"full": 3, "compact": 2, "8bit": 6}[state]
        )
    assert_follows(params_of(optimizer), params_of(exact), start, 0.04)


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("channels", [3, 32])
@pytest.mark.parametrize("forth", [True, False])
def test_a_checkpoint_fits_another_memory_format_and_dtype(state, channels, forth):
    (plain,) = weights([(4, channels, 2, 2)])
    other = torch.nn.Parameter(plain.data.to(torch.float64, memory_format=torch.channels_last))
    source, target = (plain, other) if forth else (other, plain)
    first, second = run(olu.torch.AdamW([source], state=state), 5), olu.torch.AdamW([target])
    second.load_state_dict(through_a_file(first.state_dict()))
    got, wanted = (o.torch_state_dict()["state"][0] for o in (second, first))
    for name in wanted:  # 8-bit blocks follow the memory, so they are rounded anew
        assert_follows(
            [got[name]], [wanted[name]], [0 * got[name]], 0.04 if state == "8bit" else 1e-6
        )


def _edited(change, **options):
    def make():
        saved = through_a_file(run(olu.torch.AdamW(weights(), **options), 2).eval().state_dict())
        change(saved["state"][1], saved["param_groups"][0])
        return saved

    return make


def _of(make, params=weights, steps=2):
    return lambda: run(make(params()), steps).state_dict()


REFUSED = {
    "is of Lion": _of(lambda p: olu.torch.OLU(p, olu.Lion(), 0.1)),
    "is of BetaFTRL": _of(lambda p: olu.torch.BetaFTRL(p, 0.1)),
    "'mu_product'.*of another optimizer": _of(torch.optim.NAdam),
    "checkpoint is of another optimizer": _of(lambda p: torch.optim.SGD(p, momentum=0.9)),
    "different number of parameter groups": _of(
        lambda p: olu.torch.AdamW([{"params": x} for x in p])
    ),
    "doesn't match the size": _of(lambda p: olu.torch.AdamW(p[:1])),
    r"shape \(7, 5\), not \(5, 7\)": _of(olu.torch.AdamW, lambda: weights([(7, 5), (3,)])),
    r"shape \(4,\), not \(3,\)": _of(torch.optim.AdamW, lambda: weights([(5, 7), (4,)])),
    "format version 99": _edited(lambda state, group: group["olu"].update(version=99)),
    "lr must be": _edited(lambda state, group: group.update(lr=float("nan"))),
    r"needs \['exp_avg_sq'\]": _edited(lambda state, group: state.pop("exp_avg_sq")),
    "'m', 'step'.* but needs": _edited(lambda s, g: s.update(m=s.pop("exp_avg"))),
    r"\['v'\]: it is of another": _edited(lambda s, g: [s.pop("step"), s.update(v=s["exp_avg"])]),
    "-3.0, which is no count": _edited(lambda s, g: s.update(step=torch.tensor(-3.0))),
    "'ratio_multiple'.* but needs": _edited(lambda s, g: s.pop("epsilon"), state="8bit"),
    "'exp_avg' of parameter 1 .* be a tensor": _edited(lambda s, g: s.update(exp_avg=[0.0] * 3)),
    "'step' of parameter 1 .* must be one number": _edited(lambda s, g: s.update(step=None)),
    "only one of 'average'": _edited(lambda state, group: state.pop("average"), ema=0.9),
    "'training_weight' of": _edited(lambda s, g: s.update(training_weight=torch.ones(9)), ema=0.9),
    "wrong size": _edited(
        lambda s, g: s.update(ratio_unit=s["ratio_unit"].repeat(2)), state="8bit"
    ),
    "no optimizer checkpoint": lambda: torch.nn.Linear(1, 1).state_dict(),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_checkpoint_that_does_not_fit_is_refused_with_nothing_changed(message):
    optimizer, untouched = (run(olu.torch.AdamW(weights(), lr=0.5), 3) for _ in range(2))
    saved = REFUSED[message]()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(run(optimizer, 1)), snapshot(run(untouched, 1)))


def test_only_adam_changes_over_with_torch_and_only_in_train_mode():
    lion = olu.torch.OLU(weights(), olu.Lion(), 0.1)
    with pytest.raises(ValueError, match="is of Adam, but this learner is Lion"):
        lion.load_state_dict(run(torch.optim.AdamW(weights()), 1).state_dict())
    with pytest.raises(ValueError, match="cannot continue a run of Lion"):
        lion.torch_state_dict()
    with pytest.raises(RuntimeError, match=r"train\(\) first"):
        run(olu.torch.AdamW(weights(), ema=0.9), 1).eval().torch_state_dict()


FIXTURES = Path(__file__).parents[1] / "fixtures"


def _fixture_run():
    """Every format and every kind of key."""
    params = [weights(SHAPES[:2]) for _ in STATES]
    groups = [{"params": some, "state": state} for some, state in zip(params, STATES, strict=True)]
    return olu.torch.AdamW(groups, lr=0.1, query="uniform", ema=0.9, seed=11)


@pytest.mark.parametrize("version", range(1, checkpoint.VERSION + 1))
def test_a_checkpoint_of_each_version_still_resumes(version):
    """Run this file to write the fixture of a new version. Never write an old one again."""
    fixture = torch.load(FIXTURES / f"checkpoint-v{version}.pt", weights_only=True)
    optimizer = _fixture_run()
    for param, saved in zip(params_of(optimizer), fixture["weights"], strict=True):
        param.data.copy_(saved)
    optimizer.load_state_dict(fixture["optimizer"])
    assert not optimizer.training
    run(optimizer.train(), range(5, 8)).eval()
    parts = params_of(optimizer), fixture["later"], fixture["weights"]
    for at, state in enumerate(STATES):  # both have compact Adam as a ratio and a scale
        tolerance = FORMATS[state] if state == "compact" else 1e-4
        assert_follows(*(part[2 * at : 2 * at + 2] for part in parts), tolerance)


if __name__ == "__main__":
    optimizer = run(_fixture_run(), 5).eval()
    fixture = dict(zip(("weights", "optimizer"), snapshot(optimizer), strict=True))
    fixture["later"] = snapshot(run(optimizer.train(), range(5, 8)).eval())[0]
    with (FIXTURES / f"checkpoint-v{checkpoint.VERSION}.pt").open("xb") as file:
        torch.save(fixture, file)
