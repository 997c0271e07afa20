"""Which parameters of a model are matrices, and in what shape."""

import re

import peft
import pytest
import torch
import transformers
from torch import nn
from torch_support import run

import olu
from olu.experiments.transformer import Size, Transformer


def decided(model, **options):
    """By name, the matrix that `describe` shows, or else the learner."""
    lines = str(olu.torch.MatrixFTRL(model, **options).describe()).splitlines()[1:-1]
    rows = [re.split(r"\s{2,}", line) for line in lines]
    return {row[0]: row[2] if len(row) == 4 else row[1] for row in rows}


def gpt2(**sizes):
    sizes = sizes or {"n_embd": 16, "n_head": 2, "n_layer": 1, "vocab_size": 50}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))


def test_gpt2():
    found = decided(gpt2())
    assert found["transformer.wte.weight"] == found["transformer.wpe.weight"] == "Adam"
    assert found["transformer.h.0.mlp.c_fc.weight"] == "64 x 16"
    assert found["transformer.h.0.attn.c_attn.weight"] == "3 of 16 x 16"
    assert sum(kind != "Adam" for kind in found.values()) == 4


@pytest.mark.parametrize(("state", "limit"), [("full", 16), ("compact", 8)])
def test_the_state_on_gpt2_is_small(state, limit):
    with torch.device("meta"):
        model = gpt2(n_layer=12)
    total = olu.torch.MatrixFTRL(model, state=state).describe().split()[-1]
    assert int(total.replace(",", "")) <= limit * model.num_parameters()


@pytest.mark.parametrize("state", ["full", "compact", "8bit"])
def test_describe_counts_the_bytes_that_a_step_stores(state):
    optimizer = olu.torch.MatrixFTRL(gpt2(), block=24, state=state)
    total = int(optimizer.describe().split()[-1].replace(",", ""))
    assert total == sum(x.nbytes for s in run(optimizer, 1).state.values() for x in s.values())


def test_t5_and_bert():
    t5 = transformers.T5Config(
        vocab_size=50, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=2
    )
    bert = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
        tie_word_embeddings=False,
    )  # fmt: skip
    for model in transformers.T5ForConditionalGeneration(t5), transformers.BertForMaskedLM(bert):
        params = dict(model.named_parameters())
        for name, kind in decided(model).items():
            is_table = re.search("shared|embeddings|attention_bias|lm_head|decoder.weight", name)
            is_rest = is_table or params[name].ndim < 2
            assert kind == ("Adam" if is_rest else "{} x {}".format(*params[name].shape)) or (
                "blocks" in kind and not is_rest
            )


def test_a_plain_language_model():
    found = decided(Transformer(30, Size(width=16)))
    assert found["head.weight"] == "Adam"
    assert found["blocks.0.attention_in.weight"] == "3 of 16 x 16"
    assert decided(nn.Sequential(nn.Linear(4, 12), nn.Linear(12, 30)))["0.weight"] == "12 x 4"


def test_a_resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic"
    )
    model = transformers.ResNetForImageClassification(config)
    found = decided(model)
    assert found["resnet.embedder.embedder.convolution.weight"] == "8 x 147, in 3 blocks"
    assert all((found[name] == "Adam") == (p.ndim == 1) for name, p in model.named_parameters())


def test_lora():
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
    found = decided(peft.get_peft_model(gpt2(), config))
    assert [kind for kind in found.values() if kind != "frozen"] == ["4 x 16", "48 x 4"]


def test_torchs_own_layers_wrapped_or_compiled():
    tied, table = nn.Linear(4, 9, bias=False), nn.Embedding(9, 4)
    tied.weight = table.weight
    model = nn.Sequential(
        tied, table, nn.Conv2d(4, 4, 3, groups=4, bias=False),
        nn.ConvTranspose2d(2, 6, 3, bias=False), nn.Conv1d(2, 6, 3, bias=False),
        nn.MultiheadAttention(8, 2, bias=False),
        nn.utils.parametrizations.weight_norm(nn.Linear(3, 5, bias=False)), nn.LayerNorm((3, 3)),
    )  # fmt: skip
    expected = [
        "Adam",
        "Adam",
        "6 x 18",
        "6 x 6",
        "3 of 8 x 8",
        "8 x 8",
        "Adam",
        "5 x 3",
        "Adam",
        "Adam",
    ]
    for wrapped in model, torch.compile(model), nn.DataParallel(model):
        assert list(decided(wrapped).values()) == expected


def test_groups_override_the_module():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 6, False), nn.Linear(6, 2, False))
    groups = [
        {"params": model[0], "matrix": True},
        {"params": model[2].parameters(), "matrix": False},
    ]
    assert decided([model, *groups]) == {
        "0.weight": "9 x 4",
        "1.weight": "6 x 4",
        "2.weight": "Adam",
    }


def test_bare_parameters_are_refused_unless_groups_say_what_they_are():
    model = nn.Linear(4, 6)
    with pytest.raises(ValueError, match=r'module.*"matrix"'):
        olu.torch.MatrixFTRL(model.parameters())
    with pytest.raises(ValueError, match="only supports 2D"):
        olu.torch.Muon(model.parameters())
    groups = [{"params": [model.weight], "matrix": True}, {"params": [model.bias]}]
    assert list(decided(groups).values()) == ["6 x 4", "Adam"]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 0.1, 10, cycle_momentum=False),
        lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 10, eta_min=0.05),
    ],
)
def test_one_rate_drives_the_rest_in_proportion(schedule):
    model = nn.Linear(3, 2).double()
    optimizer = olu.torch.OLU(model, olu.Muon(), 0.1, rest=olu.SGD(), rest_lr=0.01)
    scheduler = schedule(optimizer)
    for step in range(5):
        before, lr = model.bias.detach().clone(), optimizer.param_groups[0]["lr"]
        run(optimizer, [step]), scheduler.step()
        torch.testing.assert_close(model.bias, before - lr / 10 * model.bias.grad)


def test_rates_follow_the_models_width_unless_a_group_gives_its_own():
    def factors(given, *params):
        groups = olu.torch.MatrixFTRL(given).param_groups
        return [next(g["lr_factor"] for g in groups if p in set(g["params"])) for p in params]

    model = nn.ModuleList([nn.Embedding(3, 8), nn.Linear(2048, 9), nn.Conv1d(4, 2, 2)])
    model += [nn.ConvTranspose1d(1024, 2, 2), nn.Linear(8192, 1)]
    own = {"params": [model[4].weight], "lr_factor": 3.0}
    found = factors([model, own], *(layer.weight for layer in model), model[1].bias)
    assert found == pytest.approx([0.4 / 8, 1 / 8, 1 / 8, 1 / 8, 3, 0.25])
    assert factors(model[2], model[2].weight) == pytest.approx([8**0.5])
    assert factors([{"params": [model[1].weight], "matrix": True}], model[1].weight) == [1 / 8]
