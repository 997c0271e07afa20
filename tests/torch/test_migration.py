"""What release ce97cd5 stored, in format 1, opens whole and goes on as it would have."""

import pickle
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fixtures.make_format_1 import build, cases
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch_support import assert_follows, params_of, run, weights, widened

import olu
from olu.step.formats import FORMATS
from olu.torch.parameters import real

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def opened(folder, case, route):
    model, optimizer = build(case)
    for group in optimizer.param_groups:
        group.update(lr=1.0, seed=0)  # these must come from the checkpoint
    saved = torch.load(folder / "run.pt", weights_only=True)
    model.load_state_dict(saved["model"])
    if route == "state_dict":
        optimizer.load_state_dict(saved["optimizer"])
    elif route == "pickle":
        optimizer = pickle.loads((folder / "optimizer.pickle").read_bytes())
    else:
        olu.torch.load_distributed(model, optimizer, folder / route)
    return optimizer, saved


def assert_within_a_spacing(got, expected):
    """Of the compact code, which has 10 bits of mantissa for both moments."""
    assert got.keys() == expected.keys()
    for at, entry in expected.items():
        ours, theirs = ({name: real(x) for name, x in e.items()} for e in (got[at], entry))
        mean, root = theirs.pop("exp_avg"), theirs["exp_avg_sq"].sqrt()
        assert ((ours.pop("exp_avg") - mean).abs() <= 2**-10 * (mean.abs() + 0.27 * root)).all()
        torch.testing.assert_close(ours, theirs, rtol=2**-10, atol=0)


@pytest.mark.parametrize("case", list(cases()))
def test_every_format_dtype_and_mode(case, format_1):
    name, dtype, state, _, mode = case.split("-")
    later = torch.load(format_1 / case / "later.pt", weights_only=True)
    tolerance = 0.01 if "16" in dtype else 1e-4
    if name in ("AMSGrad", "BetaFTRL", "Stride", "OGD") and state != "full":
        tolerance = FORMATS[state]  # these get longer codes now, so later steps round less
    if is_recoded := name in ("AdamW", "AMSGrad") and state == "compact":
        tolerance += FORMATS[state]  # and this one rounds to other values, within its own error
    for route in ("state_dict", "pickle", "nested", "flat"):
        optimizer, saved = opened(format_1 / case, case, route)
        assert optimizer.training == (mode == "train")
        assert optimizer.state_dict()["param_groups"][0]["olu"]["version"] == 2
        start = widened(params_of(optimizer.train()))
        if is_recoded:
            assert_within_a_spacing(optimizer.torch_state_dict()["state"], saved["moments"])
        elif saved["moments"]:  # AMSGrad's scale is rounded to its new code's 16 bits
            close = {"rtol": 1e-4, "atol": 1e-6} if (name, state) == ("AMSGrad", "8bit") else {}
            torch.testing.assert_close(
                optimizer.torch_state_dict()["state"], saved["moments"], **close
            )
        if name in ("AdamW", "AMSGrad") and state == "full":
            assert "exp_avg" in optimizer.state[params_of(optimizer)[0]]
        # A last bit may differ, and random rounding then picks the other neighbour.
        ends = [torch.cat([p.flatten() for p in some]) for some in (start, later)]
        ours = torch.cat([p.flatten() for p in params_of(run(optimizer, range(5, 8)).eval())])
        assert_follows([ours], ends[1:], ends[:1], tolerance)


def test_torchs_own_loading_works_where_the_keys_are_the_same(format_1):
    case = "BetaFTRL-float32-full-plain-train"
    model, optimizer = build(case)
    parts = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(parts, checkpoint_id=format_1 / case / "nested")
    set_state_dict(
        model, optimizer, model_state_dict=parts["model"], optim_state_dict=parts["optimizer"]
    )
    later = torch.load(format_1 / case / "later.pt", weights_only=True)
    torch.testing.assert_close([p.data for p in params_of(run(optimizer, range(5, 8)))], later)


def test_a_folder_without_that_optimizer_is_named(format_1):
    model, optimizer = build(case := "AdamW-float32-full-plain-train")
    with pytest.raises(
        ValueError, match=r"no optimizer under the key 'adam'.*'model', 'optimizer'"
    ):
        olu.torch.load_distributed(model, optimizer, format_1 / case / "nested", "adam")
    renamed = torch.nn.ModuleDict({"inner": model})
    with pytest.raises(ValueError, match="has the state of '0', which the optimizer lacks"):
        olu.torch.load_distributed(renamed, optimizer, format_1 / case / "nested")


def test_a_field_that_format_1_stored_with_an_underscore():
    @dataclass(frozen=True)
    class Mine(olu.Learner):
        class State(NamedTuple):
            exp_avg: float = 0.0

        def observe(self, state, loss):
            return self.State(state.exp_avg + loss)

        def play(self, state):
            return -state.exp_avg

    first, second = run(olu.torch.OLU(weights(), Mine(), 1), 2), olu.torch.OLU(weights(), Mine(), 1)
    saved = first.state_dict()
    saved["param_groups"][0]["olu"]["version"] = 1
    saved["state"] = {
        k: {"step": v["step"], "exp_avg_": v["exp_avg"]} for k, v in saved["state"].items()
    }
    second.load_state_dict(saved)
    torch.testing.assert_close(second.state_dict()["state"], first.state_dict()["state"])
