"""No read of a lazy table is stale, and what need not read stays free."""

import copy
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

import olu
from olu.torch import parameters

ROWS, WIDTH = 30, 4
OPTIONS = {"lr": 0.05, "weight_decay": 0.3}


class Twins:
    """The same model twice: lazy under olu, and dense in float64 under torch."""

    def __init__(self, build=lambda sparse: nn.Embedding(ROWS, WIDTH, sparse=sparse)):
        torch.manual_seed(0)
        self.model = build(True)
        self.oracle = build(False).double()
        self.oracle.load_state_dict(self.model.state_dict())
        self.early = next(self.model.parameters())
        self.optimizer = olu.torch.AdamW(self.model.parameters(), **OPTIONS)
        self.reference = torch.optim.AdamW(self.oracle.parameters(), **OPTIONS)
        olu.torch.lazy_embeddings(self.model, self.optimizer)

    def train(self, steps=12, loss=lambda model, ids: model(ids).sin().sum()):
        for _ in range(steps):
            ids = torch.randint(ROWS, (2, 2))
            for model, optimizer in (self.model, self.optimizer), (self.oracle, self.reference):
                model.zero_grad()
                loss(model, ids).backward()
                optimizer.step()
        return self

    @property
    def behind(self):
        return self.early.lazy_history is not None

    def check(self, got=None):
        expected = next(self.oracle.parameters()).detach()
        got = next(self.model.parameters()) if got is None else got
        torch.testing.assert_close(
            torch.as_tensor(got).detach().double(), expected, rtol=0, atol=1e-5
        )


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def jagged(parts):
    return torch.nested.nested_tensor(list(parts), layout=torch.jagged)


READS = {
    "forward": lambda t: t.model(torch.arange(ROWS)),
    "int32 ids": lambda t: t.model(torch.arange(ROWS, dtype=torch.int32)),
    "vmap": lambda t: torch.vmap(t.model)(torch.arange(ROWS)),
    "torch.embedding": lambda t: torch.embedding(t.early, torch.arange(ROWS)),
    "weight": lambda t: t.model.weight + 0,
    "earlier reference": lambda t: t.early[:],
    "data": lambda t: t.model.weight.data,
    "transpose": lambda t: t.early.T.T,
    "in a list": lambda t: torch.cat([t.early]),
    "by keyword": lambda t: torch.clone(input=t.early),
    "numpy": lambda t: t.early.detach().numpy(),
    "tolist": lambda t: t.early.tolist(),
    "copy into": lambda t: torch.empty(ROWS, WIDTH).copy_(t.early),
    "as_tensor": lambda t: torch.as_tensor(t.early) * 1,
    "new parameter": lambda t: nn.Parameter(t.early),
    "state_dict": lambda t: t.model.state_dict()["weight"],
    "save": lambda t: reloaded(t.model.state_dict(), weights_only=True)["weight"],
    "save the parameter": lambda t: reloaded(t.early, weights_only=True),
    "pickle": lambda t: pickle.loads(pickle.dumps(t.model)).weight,
    "deepcopy": lambda t: copy.deepcopy(t.model).weight,
    "double": lambda t: t.model.double().weight,
    "torch.tensor": lambda t: torch.tensor(t.early),
    "as another dtype": lambda t: torch.as_tensor(t.early, dtype=torch.float64),
    "asarray": lambda t: torch.asarray(t.early, copy=True, requires_grad=False),
    "torch.func": lambda t: torch.func.grad(lambda w: w.square().sum() / 2)(t.early),
    "exported": lambda t: torch.export.export(t.model, (torch.arange(ROWS),)).state_dict["weight"],
    "jagged ids": lambda t: t.model(jagged(torch.arange(ROWS).split(7))).values(),
    "from a thread": lambda t: ThreadPoolExecutor().submit(t.model, torch.arange(ROWS)).result(),
    "compiled": lambda t: torch.compile(t.model, backend="aot_eager")(torch.arange(ROWS)),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("read", READS)
def test_every_read_is_current(read):
    twins = Twins().train()
    assert twins.behind
    twins.check(READS[read](twins))


def test_training_a_compiled_model():
    twins = Twins()
    compiled = {m: torch.compile(m, backend="aot_eager") for m in (twins.model, twins.oracle)}
    assert twins.train(loss=lambda model, ids: compiled[model](ids).sin().sum()).behind
    twins.check()


@pytest.mark.parametrize(
    "view",
    [
        lambda m: m.weight.data,
        lambda m: m.state_dict()["weight"],
        lambda m: m.weight.detach().numpy(),
    ],
)
def test_a_view_taken_earlier_stays_current(view):
    twins = Twins().train()
    held = view(twins.model)
    twins.train().check(held)
    del held
    assert twins.train().behind


def test_a_table_in_shared_memory_is_never_behind():
    twins = Twins().train()
    twins.model.zero_grad()
    twins.model.share_memory()
    assert not twins.train().behind
    twins.check()


def test_what_reads_no_value_is_free():
    twins = Twins().train()
    model, weight = twins.model, twins.early
    model.zero_grad(), twins.optimizer.zero_grad(), model.eval(), model.requires_grad_()
    assert (weight.shape, weight.size(0), len(weight)) == ((ROWS, WIDTH), ROWS, ROWS)
    assert (weight.dtype, weight.device.type, weight.numel()) == (torch.float32, "cpu", 120)
    assert isinstance(weight, nn.Parameter) and "Embedding" in repr(model)
    assert twins.behind


def test_the_optimizers_state_is_current():
    twins = Twins().train()
    scale = twins.optimizer.state[twins.early]["exp_avg_sq"].double().sqrt()
    expected = twins.reference.state[twins.oracle.weight]["exp_avg_sq"].sqrt()
    torch.testing.assert_close(scale, expected, rtol=1e-4, atol=1e-7)


def test_the_moments_under_torchs_keys_are_current():
    twins = Twins().train()
    expected = twins.reference.state[twins.oracle.weight]["exp_avg"].float()
    torch.testing.assert_close(twins.optimizer.state[twins.early]["exp_avg"], expected)
    assert twins.train().behind
    twins.check()


def test_writes_land_after_the_missed_steps():
    twins = Twins().train()
    with torch.no_grad():
        twins.early[3] = twins.oracle.weight[3] = 0.5
    twins.train()
    twins.early.data, twins.oracle.weight.data = twins.early.data * 2, twins.oracle.weight.data * 2
    twins.train()
    for optimizer in twins.optimizer, twins.reference:
        optimizer.state.clear()
    twins.train()
    twins.optimizer = olu.torch.AdamW(twins.model.parameters(), **OPTIONS)
    twins.reference = torch.optim.AdamW(twins.oracle.parameters(), **OPTIONS)
    twins.train().check()


@pytest.mark.parametrize("options", [{"padding_idx": 2}, {"max_norm": 1.0}])
def test_embedding_options(options):
    twins = Twins(lambda sparse: nn.Embedding(ROWS, WIDTH, sparse=sparse, **options)).train(60)
    assert twins.behind
    twins.check()


def test_bags_with_per_sample_weights_and_several_passes():
    def loss(model, ids):
        weights = torch.full((2, 2), 0.7, dtype=model.weight.dtype, requires_grad=True)
        model(ids // 2).sum().backward()
        return (model(ids, per_sample_weights=weights).sin() * model(ids // 3)).sum()

    twins = Twins(lambda sparse: nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=sparse))
    assert twins.train(40, loss).behind
    twins.check()


def test_tied_to_a_dense_layer_now_and_then():
    def build(sparse):
        model = nn.Sequential(nn.Embedding(ROWS, WIDTH, sparse=sparse), nn.Linear(WIDTH, ROWS))
        model[1].weight = model[0].weight
        return model

    twins = Twins(build)
    for _ in range(2):
        twins.train(5).train(5, lambda model, ids: model[0](ids).sin().sum())
        twins.train(2, lambda model, ids: model[1].bias.sin().sum())
    assert twins.behind
    twins.check()


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_an_id_out_of_range_raises_as_in_torch(bad):
    twins = Twins().train()
    with pytest.raises(IndexError, match="index out of range"):
        twins.model(torch.tensor([0, bad]))
    twins.train().check()


@pytest.mark.parametrize("lazy", [False, True])
def test_checkpoints_resume_in_lazy_and_plain_runs(lazy):
    twins = Twins().train()
    saved = reloaded([twins.optimizer.state_dict(), twins.model.state_dict()], weights_only=True)
    twins.model = nn.Embedding(ROWS, WIDTH, sparse=True)
    twins.optimizer = olu.torch.AdamW(twins.model.parameters())
    if lazy:
        olu.torch.lazy_embeddings(twins.model, twins.optimizer)
    twins.optimizer.load_state_dict(saved[0])
    twins.model.load_state_dict(saved[1])
    twins.train().check()


def test_a_deep_copy_trains_on_alone():
    twins = Twins().train()
    twins.model, twins.optimizer = copy.deepcopy((twins.model, twins.optimizer))
    twins.train().check()


def test_the_history_stays_bounded():
    twins = Twins().train(1)
    history = twins.early.lazy_history
    size = history._notes.host.nbytes + history._products.host.nbytes
    twins.train(600).check()
    assert twins.train(1).early.lazy_history is history
    assert history._notes.host.nbytes + history._products.host.nbytes == size
    assert history._progress._taken.nbytes <= 8 * ROWS


def test_misuse_is_named():
    model = nn.Embedding(ROWS, WIDTH)
    with pytest.raises(TypeError, match=r"olu\.torch optimizer"):
        olu.torch.lazy_embeddings(model, torch.optim.AdamW(model.parameters()))
    with pytest.warns(UserWarning, match="sparse=True"):
        olu.torch.lazy_embeddings(model, olu.torch.AdamW(model.parameters()))


def replica(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    twins = Twins()
    parallel = nn.parallel.DistributedDataParallel(twins.model)

    def loss(model, ids):
        return (
            model(ids).sin().sum() / 2 if model is twins.oracle else parallel(ids[rank]).sin().sum()
        )

    assert twins.train(40, loss).behind
    twins.check()
    both = [torch.empty(ROWS, WIDTH) for _ in range(2)]
    dist.all_gather(both, twins.early.detach())
    assert torch.equal(*both)
    dist.destroy_process_group()


def test_ddp(tmp_path):
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), str(tmp_path / "store")])
        for rank in range(2)
    ]
    assert [rank.wait() for rank in ranks] == [0, 0]


if __name__ == "__main__":
    parameters.FEW_COORDINATES.clear()
    replica(int(sys.argv[1]), sys.argv[2])
