"""Real processes on gloo over loopback. Each `check_` function runs on every rank.

Starting the processes is what costs, so all checks share one start, and the tests read the results.
"""

import copy
import functools
import importlib
import itertools
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.flop_counter import FlopCounterMode
from torch_support import (
    assert_follows,
    assert_identical,
    give_gradients,
    gradient,
    needs_fork,
    params_of,
    randn,
    run,
    through_a_file,
    weights,
    widened,
)

import olu

RANKS = 4
STAGES = {"query": "uniform", "ema": 0.9}


def zero_redundancy(params, kind, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # slow, and full of warnings

    return ZeroRedundancyOptimizer(params, kind, **options)


def model(dtype=torch.float32):
    """Over four ranks, the first layer's rows split unevenly, and the last has empty shards."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2)
    return torch.nn.Sequential(*layers).to(dtype)


def sharded(mesh, dtype=torch.float32):
    return fully_shard(model(dtype), mesh=mesh)


def whole(params):
    return [p.detach().full_tensor() if isinstance(p, DTensor) else p.detach() for p in params]


def train(net, optimizer, steps, split=True):
    """With `split`, each rank takes its part of the batch."""
    for step in steps:
        batch = randn((RANKS, 3, 32), step, next(net.parameters()).dtype)
        optimizer.zero_grad()
        net(batch[dist.get_rank()] if split else batch).sub(1).square().mean().backward()
        optimizer.step()
    return optimizer


def feed(optimizer, steps):
    """The same gradients however the weights are cut, so that results can agree in every bit."""
    for step in steps:
        for at, param in enumerate(params_of(optimizer)):
            values = gradient(torch.empty(param.shape, dtype=param.dtype), step, at)
            if isinstance(param, DTensor):
                cut = param.device_mesh, param.placements
                values = distribute_tensor(values, *cut, src_data_rank=None)
            param.grad = values
        optimizer.step()
    optimizer.zero_grad()
    return optimizer


def assert_equals_torch(net, optimizer, max_norm):
    alone = model(torch.float64)
    start, oracle, norms = (
        widened(alone.parameters()),
        torch.optim.AdamW(alone.parameters(), 0.01, eps=0.1),
        [],
    )
    clip = torch.nn.utils.clip_grad_norm_
    oracle.register_step_pre_hook(lambda *_: norms.append(clip(alone.parameters(), max_norm)))
    train(alone, oracle, range(5), split=False)
    train(net, optimizer, range(5))
    assert_follows(whole(net.parameters()), alone.parameters(), start)
    return float(norms[-1])


def assert_replicas_agree(tensors):
    everyones = [None] * RANKS
    dist.all_gather_object(everyones, tensors)
    assert_identical(everyones, [tensors] * RANKS)


def check_ddp_equals_one_process(meshes, folder):
    net = torch.nn.parallel.DistributedDataParallel(model(), gradient_as_bucket_view=True)
    optimizer = olu.torch.AdamW(net.parameters(), 0.01, eps=0.1, max_grad_norm=0.5)
    norm = assert_equals_torch(net, optimizer, 0.5)
    assert norm > 0.5 and float(optimizer.grad_norm) == pytest.approx(norm, rel=1e-5)


def check_ddp_replicas_round_alike(meshes, folder):
    net = torch.nn.parallel.DistributedDataParallel(model(torch.bfloat16))
    torch.manual_seed(dist.get_rank())
    optimizer = train(net, olu.torch.AdamW(net.parameters(), state="8bit", **STAGES), range(5))
    assert_replicas_agree([whole(net.parameters()), optimizer.state_dict()])


def check_fsdp_and_hsdp_equal_one_process(meshes, folder):
    for mesh in (meshes["all"], meshes["grid"]):
        net = sharded(mesh)
        optimizer = olu.torch.AdamW(net.parameters(), 0.01, eps=0.1, max_grad_norm=0.5)
        norm = assert_equals_torch(net, optimizer, 0.5)
        assert float(optimizer.grad_norm) == pytest.approx(norm, rel=1e-5)
        for param, state in optimizer.state.items():
            assert (state["exp_avg"].shape, state["exp_avg"].placements) == (
                param.shape,
                param.placements,
            )


def check_shards_round_as_the_whole_does(meshes, folder):
    for state in ("full", "compact", "8bit"):
        nets = model(torch.bfloat16), sharded(meshes["all"], torch.bfloat16)
        alone, cut = (
            feed(olu.torch.AdamW(net.parameters(), 0.1, state=state, **STAGES), range(5)).eval()
            for net in nets
        )
        count = 1 if state == "8bit" else None  # only whole blocks are cut without a trace
        assert_identical(whole(params_of(cut))[:count], whole(params_of(alone))[:count])
        assert_follows(whole(params_of(cut)), params_of(alone), model().parameters(), 0.04)


def check_the_norm_counts_each_coordinate_once(meshes, folder):
    cuts = [Shard(0), Shard(1)], [Replicate(), Shard(1)], [Shard(0), Shard(0)], [Replicate()] * 2
    plain = weights([(5, 7)] * 5)
    params = [
        torch.nn.Parameter(distribute_tensor(param.data.clone(), meshes["grid"], cut))
        for param, cut in zip(plain, cuts, strict=False)
    ]
    params.append(copy.deepcopy(plain[-1]))
    ours, alone = (olu.torch.AdamW(p, eps=0.1, max_grad_norm=1.0) for p in (params, plain))
    assert_identical(*(whole(params_of(feed(o, range(3)))) for o in (ours, alone)))
    assert float(ours.grad_norm) == pytest.approx(float(alone.grad_norm), rel=1e-12)

    # Tensor parallelism leaves such a gradient: each rank has a term of the sum.
    params[3].grad = DTensor.from_local(torch.ones(5, 7), meshes["grid"], [Partial()] * 2)
    ours.step()
    assert float(ours.grad_norm) == pytest.approx(RANKS * 35**0.5)


def check_a_process_group_sums_the_norm_over_pipeline_stages(meshes, folder):
    """The last rank has no gradient at all."""
    shapes, rank = [(5, 7), (3,), (2, 2), (4,)], dist.get_rank()
    alone, stages = weights(shapes), weights(shapes)
    options = {"lr": 0.1, "eps": 0.1, "max_grad_norm": 1.0}
    ours = olu.torch.AdamW([stages[rank]], **options, process_group=dist.group.WORLD)
    oracle = olu.torch.AdamW(alone, **options)
    for step in range(3):
        for params, optimizer in ((stages, ours), (alone, oracle)):
            give_gradients(params[:-1], step)
            optimizer.step()
    assert float(ours.grad_norm) == pytest.approx(float(oracle.grad_norm), rel=1e-12)
    torch.testing.assert_close(stages[rank], alone[rank])
    ours.load_state_dict(through_a_file(ours.state_dict()))


def check_weights_written_in_eval_mode_stay_on_every_shard(meshes, folder):
    net = sharded(meshes["all"])
    optimizer = feed(olu.torch.AdamW(net, 0.1, ema=0.9), range(3)).eval()
    if dist.get_rank() == 0:
        net[0].weight.data.to_local()[0] = 0
    expected = whole(net.parameters())[0]
    assert_identical(whole(params_of(optimizer.train()))[0], expected)


def check_one_ranks_nan_skips_the_step_on_all(meshes, folder):
    net = sharded(meshes["all"])
    optimizer = train(net, olu.torch.AdamW(net.parameters(), max_grad_norm=1.0), range(1))
    before = whole(net.parameters())
    if dist.get_rank() == 1:
        net[0].bias.grad.to_local()[0] = torch.nan
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_identical(whole(net.parameters()), before)


def check_the_modes_reach_weights_that_fsdp_has_gathered(meshes, folder):
    """After a forward pass with no backward, FSDP2 keeps the root's gathered weights."""
    inputs, outputs = randn((3, 32), 0, torch.float32), []
    for net in (model(), sharded(meshes["all"])):
        optimizer = feed(olu.torch.AdamW(net.parameters(), 0.1, ema=0.9), range(3))
        with torch.no_grad():
            outputs.append([net(inputs) for mode in (True, False, True) if optimizer.train(mode)])
    assert_identical(*outputs)


def check_zero_equals_one_process(meshes, folder):
    net = torch.nn.parallel.DistributedDataParallel(model())
    groups = [
        {"params": list(layer.parameters())} for layer in net.module[::2]
    ]  # empty on some ranks
    zero = zero_redundancy(groups, olu.torch.AdamW, lr=0.01, eps=0.1)
    assert_equals_torch(net, zero, torch.inf)
    assert_replicas_agree(whole(net.parameters()))


def check_zero_resumes(meshes, folder):
    def make(params):
        options = {"learner": olu.Adam(), "lr": 0.1, "state": "8bit", **STAGES}
        return zero_redundancy(params, olu.torch.OLU, **options)

    first = run(make(weights(dtype=torch.bfloat16)), 3)
    first.consolidate_state_dict()
    saved = [first.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    second = make(copy.deepcopy(params_of(first)))
    second.load_state_dict(copy.deepcopy(saved[0]))
    assert_identical(params_of(run(second, range(3, 6))), params_of(run(first, range(3, 6))))
    with pytest.raises(RuntimeError, match="cannot put a whole model in place"):
        first.optim.eval()


def check_clipping_is_refused_where_it_cannot_see_every_gradient(meshes, folder):
    with pytest.raises(ValueError, match="under ZeroRedundancyOptimizer"):
        zero_redundancy(weights(), olu.torch.AdamW, max_grad_norm=1.0)
    net = FullyShardedDataParallel(model(), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="under FullyShardedDataParallel"):
        train(net, olu.torch.AdamW(net.parameters(), max_grad_norm=1.0), range(1))


def check_the_first_fsdp_trains_and_resumes(meshes, folder):
    def make():
        net = FullyShardedDataParallel(model(), device_id=torch.device("cpu"), use_orig_params=True)
        return net, olu.torch.AdamW(net.parameters(), 0.01)

    (net, optimizer), (other, second) = make(), make()
    train(net, optimizer, range(3))
    everywhere = FullOptimStateDictConfig(rank0_only=False, offload_to_cpu=False)
    for module in (net, other):
        module.set_state_dict_type(module, StateDictType.FULL_STATE_DICT, None, everywhere)
    saved = [net.optim_state_dict(net, optimizer)]
    dist.broadcast_object_list(saved)
    other.load_state_dict(net.state_dict())
    second.load_state_dict(other.optim_state_dict_to_load(other, second, saved[0]))
    train(net, optimizer, range(3, 5)), train(other, second, range(3, 5))
    assert_identical(list(other.parameters()), list(net.parameters()))


def save(net, optimizer, folder, **options):
    parts = get_state_dict(net, optimizer, options=StateDictOptions(**options))
    dcp.save(dict(zip(("model", "optimizer"), parts, strict=True)), checkpoint_id=folder)


def load(net, optimizer, folder, **options):
    options = StateDictOptions(**options)
    parts = dict(
        zip(("model", "optimizer"), get_state_dict(net, optimizer, options=options), strict=True)
    )
    dcp.load(parts, checkpoint_id=folder)
    set_state_dict(
        net,
        optimizer,
        model_state_dict=parts["model"],
        optim_state_dict=parts["optimizer"],
        options=options,
    )


def check_a_distributed_checkpoint_resumes_on_any_number_of_ranks(meshes, folder):
    for state in ("full", "compact", "8bit"):

        def make(mesh, state=state):
            net = sharded(mesh, torch.bfloat16) if mesh else model(torch.bfloat16)
            return net, olu.torch.AdamW(net.parameters(), 0.1, state=state, **STAGES)

        net, first = make(meshes["all"])
        save(net, feed(first, range(4)), folder / state)
        start, expected = whole(params_of(first)), whole(params_of(feed(first, range(4, 8)).eval()))
        for mesh in (meshes["all"], meshes["grid"], None):  # over four ranks, two, and one
            net, second = make(mesh)
            load(net, second, folder / state)
            found = whole(params_of(feed(second, range(4, 8)).eval()))
            count = 1 if state == "8bit" and mesh is not meshes["all"] else None
            assert_identical(found[:count], expected[:count])
            assert_follows(found, expected, start, 0.04)


def check_a_distributed_checkpoint_in_eval_mode(meshes, folder):
    def make():
        net = sharded(meshes["all"])
        return net, olu.torch.AdamW(net.parameters(), 0.1, ema=0.9)

    for flat in (False, True):
        (net, first), place = make(), folder / str(flat)
        save(net, feed(first, range(3)).eval(), place, flatten_optimizer_state_dict=flat)
        with pytest.raises(ValueError, match=r"call optimizer\.eval\(\) before"):
            load(*make(), place, flatten_optimizer_state_dict=flat)
        net, second = make()
        load(net, second.eval(), place, flatten_optimizer_state_dict=flat)
        assert_identical(*(whole(params_of(feed(o.train(), [3]))) for o in (first, second)))


def check_a_full_checkpoint_from_rank_zero(meshes, folder):
    for state in ("full", "8bit"):
        nets = sharded(meshes["all"]), sharded(meshes["all"])
        first, second = (olu.torch.AdamW(net.parameters(), 0.1, state=state) for net in nets)
        gather = StateDictOptions(full_state_dict=True, cpu_offload=True)
        saved = get_optimizer_state_dict(nets[0], feed(first, range(3)), options=gather)
        nets[1].load_state_dict(nets[0].state_dict())
        scatter = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_optimizer_state_dict(nets[1], second, through_a_file(saved), options=scatter)
        assert_identical(*(whole(params_of(feed(o, [3, 4]))) for o in (first, second)))


def check_sharded_runs_change_over_with_torch(meshes, folder):
    params = list(sharded(meshes["all"]).parameters())
    start, unbroken = whole(params), feed(torch.optim.AdamW(model().parameters(), 0.1), range(6))
    ours, last = olu.torch.AdamW(params), torch.optim.AdamW(params)
    ours.load_state_dict(feed(torch.optim.AdamW(params, 0.1), range(2)).state_dict())
    last.load_state_dict(feed(ours, range(2, 4)).torch_state_dict())
    assert_follows(whole(params_of(feed(last, range(4, 6)))), params_of(unbroken), start)


def check_distributed_checkpoints_cross_over_with_torch(meshes, folder):
    makers = torch.optim.AdamW, functools.partial(olu.torch.AdamW, max_grad_norm=1e9)
    for number, (flat, (source, target)) in enumerate(
        itertools.product((False, True), itertools.permutations(makers))
    ):
        nets, place = (sharded(meshes["all"]), sharded(meshes["grid"])), folder / str(number)
        first, second = source(nets[0].parameters(), 0.1), target(nets[1].parameters())
        save(nets[0], feed(first, range(3)), place, flatten_optimizer_state_dict=flat)
        load(nets[1], second, place, flatten_optimizer_state_dict=flat)
        start = whole(params_of(first))
        assert_follows(*(whole(params_of(feed(o, [3, 4]))) for o in (second, first)), start, 1e-5)


def check_a_folder_loads_by_its_own_keys(meshes, folder):
    for state in ("full", "8bit"):
        nets = sharded(meshes["all"]), sharded(meshes["all"])
        first = olu.torch.AdamW(nets[0].parameters(), 0.1, state=state, **STAGES)
        save(nets[0], feed(first, range(3)).eval(), folder / state)
        nets[1].load_state_dict(nets[0].state_dict())
        second = olu.torch.AdamW(nets[1].parameters())
        olu.torch.load_distributed(nets[1], second, folder / state)
        assert_identical(*(whole(params_of(feed(o.train(), [3, 4]))) for o in (first, second)))


def check_reading_the_state_on_one_rank_changes_nothing(meshes, folder):
    net = torch.nn.parallel.DistributedDataParallel(model())
    optimizer = olu.torch.AdamW(net.parameters(), 0.1)
    for step in range(5):
        train(net, optimizer, [step])
        for param in net.parameters() if dist.get_rank() == 0 else ():
            assert optimizer.state[param]["exp_avg"].any()
    assert_replicas_agree(whole(net.parameters()))


def check_sharded_state_may_be_moved_through_an_old_reference(meshes, folder):
    moved, calm = (
        feed(olu.torch.AdamW(sharded(meshes["all"]).parameters()), [0]) for _ in range(2)
    )
    held = moved.state[params_of(moved)[0]]["exp_avg"]
    feed(moved, range(1, 4))
    held._local_tensor = held._local_tensor.clone()
    assert_identical(
        whole(params_of(feed(moved, [4, 5]))), whole(params_of(feed(calm, range(1, 6))))
    )
    assert_identical(held.full_tensor(), calm.state[params_of(calm)[0]]["exp_avg"].full_tensor())


def matrices(dtype=torch.float64):
    """Over three ranks, rows split unevenly, and the last layer has an empty shard."""
    torch.manual_seed(0)
    sizes = itertools.pairwise([32, 7, 7, 7, 2])
    return torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in sizes)).to(dtype)


def on_two_and_three(meshes):
    return [mesh for mesh in (meshes["grid"]["shards"], meshes["three"]) if mesh.get_coordinate()]


MATRIX_OPTIMIZERS = (
    lambda net: olu.torch.MatrixFTRL(net, block=5, max_grad_norm=1.0, ema=0.9),
    lambda net: olu.torch.Muon(net, 0.02),
)


def assert_equals_one_process(optimizer, make, steps):
    alone = feed(make(matrices()), steps).eval()
    start = params_of(make(matrices()))
    assert_follows(whole(params_of(optimizer.eval())), params_of(alone), start, 1e-10)


def check_ddp_ranks_share_out_the_matrices(meshes, folder):
    for mesh, make in itertools.product(on_two_and_three(meshes), MATRIX_OPTIMIZERS):
        net = torch.nn.parallel.DistributedDataParallel(matrices(), process_group=mesh.get_group())
        first, counts = make(net), []
        for optimizer in first, make(matrices()):
            with FlopCounterMode(display=False) as counter:
                feed(optimizer, range(3))
            counts.append(counter.get_total_flops())
        dist.all_reduce(total := torch.tensor(counts[0]), group=mesh.get_group())
        assert 0 < counts[0] < counts[1] == total
        if mesh.get_local_rank() == 0:  # a checkpoint on one rank alone is whole
            second = make(copy.deepcopy(net.module))
            second.load_state_dict(through_a_file(first.state_dict()))
            assert_equals_one_process(feed(second, [3, 4]), make, range(5))
        assert_equals_one_process(first, make, range(3))


def check_fsdp_keeps_a_matrixs_state_on_its_owner(meshes, folder):
    chosen = [*on_two_and_three(meshes), meshes["grid"]]
    for mesh, make in itertools.product(chosen, MATRIX_OPTIMIZERS):
        net = fully_shard(matrices(), mesh=mesh)
        optimizer = feed(make(net), range(3))
        state = optimizer.state[net[1].weight]
        size = torch.tensor(state.get("mean", state.get("momentum_buffer")).numel())
        assert size in (0, 49)
        dist.all_reduce(size, group=mesh.get_group(mesh.ndim - 1))
        assert size == 49
        assert_equals_one_process(optimizer, make, range(3))


def check_a_checkpoint_of_matrices_loads_on_other_ranks(meshes, folder):
    for number, make in enumerate(MATRIX_OPTIMIZERS):
        net = fully_shard(matrices(), mesh=meshes["all"])
        save(net, feed(make(net), range(3)), folder / str(number))
        for net in fully_shard(matrices(), mesh=meshes["grid"]), matrices():
            load(net, second := make(net), folder / str(number))
            assert_equals_one_process(feed(second, [3, 4]), make, range(5))


def check_reductions_are_over_whole_tensors(meshes, folder):
    for mesh, learner in itertools.product(on_two_and_three(meshes), (olu.LAMB(), olu.Prodigy())):
        make = functools.partial(olu.torch.OLU, learner=learner, lr=1.0)
        optimizer = feed(make(fully_shard(matrices(), mesh=mesh)), range(4))
        assert_equals_one_process(optimizer, make, range(4))


CHECKS = {name[6:]: check for name, check in globals().copy().items() if name.startswith("check_")}


def rank_main(rank, folder):
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=180), world_size=RANKS, rank=rank
    )
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    meshes = {"all": init_device_mesh("cpu", (RANKS,)), "grid": grid}
    meshes["three"] = DeviceMesh("cpu", [0, 1, 2])
    results = dict.fromkeys(CHECKS, "an earlier check failed")
    try:
        for name, check in CHECKS.items():
            check(meshes, folder / name)
            results[name] = "passed"
        dist.barrier()
    except (Exception, pytest.fail.Exception):  # leave, so that no other rank waits for this one
        results[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    subprocess.run([sys.executable, __file__, folder], env=environment, check=True)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@needs_fork
@pytest.mark.parametrize("name", CHECKS)
def test_on_every_rank(name, results):
    if failures := {result[name] for result in results} - {"passed"}:
        pytest.fail("\n".join(failures), pytrace=False)


if __name__ == "__main__":
    # Forked, the ranks import all this once between them.
    for module in ("torch._dynamo", "torch.distributed.optim", "olu.kernels.cpu.launch"):
        importlib.import_module(module)
    torch.multiprocessing.start_processes(
        rank_main, (Path(sys.argv[1]),), RANKS, start_method="fork"
    )
