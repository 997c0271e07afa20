"""What olu assumes of torch's private parts. Those of FSDP2 are in the distributed tests."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import DefaultLoadPlanner
from torch_support import through_a_file

import olu
from olu.torch import _compat


def test_no_other_file_uses_a_private_part_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|\._(local_tensor|indices|values|buffers)\b")
    for path in Path(olu.__path__[0]).rglob("*.py"):
        text = path.read_text(encoding="utf-8").replace("olu.torch._compat", "")
        assert path.name == "_compat.py" or not private.search(text), path


@pytest.mark.parametrize(
    "other",
    [
        torch.zeros(3, 2).t(),
        torch.zeros(2, 3).double(),
        torch.zeros(3, 2),
        torch.zeros(2, 3).to_sparse(),
        torch.zeros(2, 3, device="meta"),
        torch._neg_view(torch.zeros(2, 3)),
        torch._efficientzerotensor((2, 3)),
        None,
    ],
    ids=["strides", "dtype", "shape", "layout", "device", "negated", "no memory", "no tensor"],
)
def test_a_guard_tells_tensors_apart(other):
    guard = _compat.guard(torch.zeros(2, 3))
    assert guard.check(torch.ones(2, 3)) and not guard.check(other)


def test_a_guard_holds_under_torchs_modes():
    tensor = torch.zeros(2)
    guard = _compat.guard(tensor)
    ours = _compat.no_inference_mode, _compat.no_autocast
    with torch.inference_mode(), torch.autocast("cpu"), ours[0](), ours[1]():
        assert guard.check(tensor)


def test_views_and_storages_are_counted():
    tensor = torch.zeros(3)
    for take in (torch.Tensor.detach, torch.Tensor.untyped_storage, torch.Tensor.numpy):
        assert not _compat.has_views(tensor)
        held = take(tensor)
        assert _compat.has_views(tensor)
        del held


def test_tracers_and_transforms_are_seen():
    seen = []
    torch.vmap(lambda x: seen.append(_compat.is_observed()) or x)(torch.zeros(2))
    assert seen == [True] and not _compat.is_observed()


def test_extra_keys_are_hidden_from_distributed_checkpoints_alone():
    group = _compat.WithExtras(lr=1, ours=2)
    group.extras = ("ours",)
    planner = DefaultLoadPlanner()
    planner.set_up_planner({"group": group})
    assert planner.state_dict == {"group.lr": 1}
    assert dict(group.items()) == through_a_file(group) == {"lr": 1, "ours": 2}


def test_a_dense_step_loads_nothing_of_sparse_tables_or_the_monitor():
    script = """
import sys, torch, olu.torch
param = torch.zeros(3)
param.grad = torch.ones(3)
olu.torch.AdamW([param], max_grad_norm=1.0).step()
assert not [name for name in sys.modules if name.startswith(("olu.torch.sparse", "olu.torch.mon"))]
assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::add.Tensor", "DeferredInit")
"""
    subprocess.run([sys.executable, "-c", script], check=True)
