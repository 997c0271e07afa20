"""`olu.hf` and its example inside the real Trainer."""

import copy
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from trainer_support import assert_same_path, example, weights

import olu

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
hf = example("hf_trainer")


@pytest.fixture(autouse=True)
def no_model_card(monkeypatch):
    """It is most of the time that a checkpoint takes."""
    monkeypatch.setattr(hf.peft.PeftModel, "create_or_update_model_card", lambda *_: None)


def trainer(folder, optimizer=olu.torch.AdamW, options=None, lora=True, dropout=0.0, **arguments):
    transformers.set_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    config = transformers.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config)
    model = hf.with_lora(model) if lora else model
    quick = {"max_steps": 6, "eval_steps": 2, "save_steps": 3, "save_total_limit": None}
    quiet = {"use_cpu": True, "disable_tqdm": True}
    rows = torch.randint(20, (48, 8))
    run = hf.make_trainer(model, rows, folder, **quick | quiet | arguments)
    if optimizer:
        olu.hf.use(run, optimizer, **options or {})
    return run


# None is a default. The limit on the norm is low enough to bind.
OWN = {"learning_rate": 3e-3, "adam_beta1": 0.88, "adam_beta2": 0.9, "adam_epsilon": 1e-5}
OWN |= {"weight_decay": 0.3, "max_grad_norm": 0.01, "warmup_steps": 2}
OWN |= {"gradient_accumulation_steps": 2}


@pytest.mark.parametrize("lora", [False, True])
def test_adamw_takes_the_path_of_the_trainers_own_and_resumes_its_checkpoint(lora):
    theirs, ours, resumed = (
        trainer(name, kind, lora=lora, **OWN)
        for name, kind in [("torch", None), ("olu", olu.torch.AdamW), ("next", olu.torch.AdamW)]
    )
    start = weights(theirs.model)
    for run, checkpoint in [(theirs, None), (ours, None), (resumed, "torch/checkpoint-3")]:
        run.train(resume_from_checkpoint=checkpoint)
    assert type(theirs.optimizer.optimizer) is torch.optim.AdamW
    for run in (ours, resumed):
        assert type(run.optimizer.optimizer) is olu.torch.AdamW
        assert_same_path(weights(run.model), weights(theirs.model), start)


def moves(kind, options=None):
    """Of each parameter, in the last of 30 steps on the same gradients of noise."""
    run = trainer("moves", kind, options, lora=False, **OWN | {"weight_decay": 0.0})
    optimizer = run.create_optimizer()
    torch.manual_seed(1)
    for _ in range(30):
        start = copy.deepcopy(run.model.state_dict())
        for param in run.model.parameters():
            param.grad = torch.randn_like(param)
        optimizer.step()
    return {name: param.detach() - start[name] for name, param in run.model.named_parameters()}


@pytest.mark.parametrize(("kind", "factor"), [(olu.torch.Muon, 1), (olu.torch.MatrixFTRL, 5)])
def test_the_learning_rate_stays_one_for_adamw(kind, factor):
    theirs = moves(None)
    for name, move in moves(kind).items():
        if re.search(r"\.c_\w+\.weight", name):
            assert 0.5 < move.norm() / theirs[name].norm() / factor < 2
            assert (move - theirs[name]).norm() > 0.1 * move.norm()
        else:  # the tables, one tied to the output layer, and the vectors
            torch.testing.assert_close(move, theirs[name], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kind", [olu.torch.Muon, olu.torch.MatrixFTRL])
def test_the_decay_is_adamws(kind):
    runs = [trainer("decay", optimizer, lora=False, **OWN) for optimizer in (kind, None)]
    start = weights(runs[0].model)
    for run in runs:
        for param in run.model.parameters():
            param.grad = torch.zeros_like(param)
        run.create_optimizer().step()
    assert_same_path(*(weights(run.model) for run in runs), start)


def test_a_rate_among_the_options_is_the_optimizers_own():
    def rates(optimizer):
        groups = optimizer.param_groups
        return [(g["lr"] * g.get("lr_factor", 1), p) for g in groups for p in g["params"]]

    run = trainer("own", olu.torch.MatrixFTRL, {"lr": 0.03}, lora=False)
    ours, direct = run.create_optimizer(), olu.torch.MatrixFTRL(run.model, 0.03)
    assert {p: lr for lr, p in rates(ours)} == {p: lr for lr, p in rates(direct)}


def test_any_learner_trains_and_lora_factors_are_its_matrices():
    run = trainer("any", olu.torch.OLU, {"learner": olu.Muon()}, **OWN)
    start = weights(run.model)
    run.train()
    assert not torch.equal(weights(run.model), start)
    groups = [group for group in run.optimizer.param_groups if group["params"]]
    assert all(group["matrix"] and group["initial_lr"] == 3e-3 for group in groups)
    assert sum(p.numel() for group in groups for p in group["params"]) == len(start)


def test_a_search_gets_a_new_optimizer_with_each_trials_arguments():
    run = trainer("search", max_steps=1, eval_strategy="no", save_strategy="no")
    run.model_init = lambda: copy.deepcopy(run.model)
    for rate in (1e-2, 1e-4):
        run.args.learning_rate = rate
        run.train()
        assert run.optimizer.param_groups[0]["initial_lr"] == rate


def test_what_would_not_train_with_olu_is_refused():
    run = trainer("refused", None)
    with pytest.raises(TypeError, match="Trainer first, not Peft"):
        olu.hf.use(run.model)
    with pytest.raises(TypeError, match="class of an olu optimizer"):
        olu.hf.use(run, torch.optim.AdamW)
    with pytest.raises(TypeError, match=r"Muon: .* argument 'emma'"):
        olu.hf.use(run, olu.torch.Muon, emma=0.9)
    with pytest.raises(TypeError, match=r"OLU: missing .* 'learner'"):
        olu.hf.use(run, olu.torch.OLU)
    assert run.optimizer_cls_and_kwargs is None
    olu.hf.use(run)
    run.create_optimizer = lambda: setattr(
        run, "optimizer", torch.optim.SGD(run.model.parameters())
    )
    with pytest.raises(RuntimeError, match="did not make olu's AdamW"):
        run.train()
    with pytest.raises(ValueError, match="has an optimizer already"):
        olu.hf.use(run)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (olu.torch.AdamW, {}),
        (olu.torch.AdamW, {"ema": 0.5, "query": "uniform", "state": "8bit"}),
        (olu.torch.Muon, {}),
        (olu.torch.MatrixFTRL, {"ema": 0.5}),
    ],
    ids=["plain", "average-uniform-8bit", "muon", "matrix-average"],
)
def test_the_trainer_resumes_bit_for_bit(kind, options):
    hf.train(trainer("whole", kind, options, dropout=0.1, **OWN))
    shutil.copytree("whole/checkpoint-3", "resumed/checkpoint-3")
    resumed = trainer("resumed", kind, options, dropout=0.1, **OWN)
    start = weights(resumed.model)
    with mock.patch.object(resumed, "training_step", wraps=resumed.training_step) as step:
        hf.train(resumed)
    assert step.call_count == 6
    assert not torch.equal(weights(resumed.model), start)
    assert torch.equal(saved("resumed/final"), saved("whole/final"))


def test_a_checkpoint_of_the_training_weights_resumes_bit_for_bit():
    """As `optimizer_cls_and_kwargs` writes them."""
    whole, resumed = trainer("whole", None), trainer("resumed", options={"ema": 0.5})
    whole.optimizer_cls_and_kwargs = olu.torch.AdamW, {"lr": 1e-3, "ema": 0.5}
    whole.train()
    resumed.train(resume_from_checkpoint="whole/checkpoint-3")
    assert torch.equal(weights(resumed.model), weights(whole.model))


def saved(folder):
    """In the order of `weights`, which for this model is that of the names."""
    tensors = load_file(f"{folder}/adapter_model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


class Watcher(transformers.TrainerCallback):
    def __init__(self):
        self.trained, self.evaluated = [], {}

    def on_optimizer_step(self, args, state, control, model, **_):
        self.trained.append(weights(model))

    def on_evaluate(self, args, state, control, model, **_):
        self.evaluated[state.global_step] = weights(model)


def watched(folder, options, **arguments):
    run, watcher = trainer(folder, options=options, **arguments), Watcher()
    run.add_callback(watcher)
    run.train()
    return run, watcher


def test_the_trainer_evaluates_the_average_and_trains_as_without_it():
    _, plain = watched("plain", {}, eval_on_start=True)
    _, averaged = watched("averaged", {"ema": 0.5}, eval_on_start=True)
    assert torch.equal(torch.stack(averaged.trained), torch.stack(plain.trained))
    assert torch.equal(averaged.evaluated[0], plain.evaluated[0])
    shares = torch.tensor([1.0, 2, 4, 8]) / 15
    torch.testing.assert_close(averaged.evaluated[4], shares @ torch.stack(plain.trained[:4]))


def test_the_trainer_evaluates_the_iterate_of_uniform_queries():
    _, end = watched("end", {}, max_steps=1, eval_steps=1)
    _, uniform = watched("uniform", {"query": "uniform"}, max_steps=1, eval_steps=1)
    torch.testing.assert_close(uniform.evaluated[1], end.trained[0])
    assert not torch.allclose(uniform.trained[0], end.trained[0])


def test_the_best_model_stays_loaded_after_training():
    # The text is random, so training only harms the held-out loss, and an early checkpoint wins.
    best = {"load_best_model_at_end": True, "save_steps": 2}
    run, watcher = watched("best", {"ema": 0.5}, max_steps=7, dropout=0.1, **best)
    step = run.state.best_global_step
    assert step < 7
    run.evaluate()
    assert torch.equal(weights(run.model), watcher.evaluated[step])


def test_what_is_saved_is_what_is_evaluated():
    _, evaluating = watched("evaluating", {"ema": 0.5}, eval_steps=1)
    run, _ = watched("saving", {"ema": 0.5}, eval_strategy="no", max_steps=6)
    assert torch.equal(saved("saving/checkpoint-3"), evaluating.evaluated[3])
    assert not torch.equal(evaluating.trained[2], evaluating.evaluated[3])
    run, _ = watched("ending", {"ema": 0.5}, eval_strategy="no", save_strategy="no")
    assert torch.equal(weights(run.model), evaluating.evaluated[6])


def test_a_save_just_before_a_step_changes_nothing():
    """`enable_jit_checkpoint` saves there, from a callback that comes before ours."""

    class Saves(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            run.save_model("early")

    plain, run = trainer("plain", options={"ema": 0.5}), trainer("saves", None)
    run.add_callback(Saves())
    olu.hf.use(run, ema=0.5)
    plain.train(), run.train()
    assert torch.equal(weights(run.model), weights(plain.model))


# The monitor


class Logger(transformers.TrainerCallback):
    def __init__(self):
        self.scalars = {}

    def on_log(self, args, state, control, logs, model, **_):
        if "ledger/total" in logs:
            self.scalars[state.global_step] = logs


def monitored(run, every=4, **options):
    callback, logger = olu.hf.MonitorCallback(run, every, **options), Logger()
    run.add_callback(callback), run.add_callback(logger)
    return callback, logger


@pytest.mark.parametrize(
    ("kind", "options"), [(None, None), (olu.torch.MatrixFTRL, {"ema": 0.5})], ids=["torch", "olu"]
)
def test_the_monitor_changes_nothing_and_reaches_the_loggers(kind, options, capsys, no_page):
    arguments = OWN | {"label_smoothing_factor": 0.1}  # with which compute_loss pops the labels
    (plain := trainer("plain", kind, options, dropout=0.1, **arguments)).train()
    run = trainer("run", kind, options, dropout=0.1, **arguments)
    held = dict.fromkeys(["input_ids", "labels"], torch.ones(5, 8, dtype=torch.long))
    callback, logger = monitored(run, batch=held if kind else None)
    run.train()
    assert torch.equal(weights(run.model), weights(plain.model))
    assert list(logger.scalars) == [4, 6]
    assert logger.scalars[6].items() >= callback.monitor.scalars().items()
    assert "ledger" not in capsys.readouterr().out + str(run.state.log_history)


def test_the_ledger_is_the_change_in_the_held_batchs_loss_and_the_page_is_saved():
    def loss():
        return run.model(**batch, num_items_in_batch=40).loss.item()

    run = trainer("run", lora=False, **OWN)
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(20, (5, 8)))
    before, (_, logger) = loss(), monitored(run, batch=batch)
    run.train()
    last = logger.scalars[6]
    assert last["ledger/loss"] == pytest.approx(loss())
    assert last["ledger/total"] == pytest.approx(loss() - before, rel=0.05)
    assert "transformer.wte" in Path("run/monitor.html").read_text(encoding="utf-8")
    assert np.load("run/monitor.npz")["ledger_steps"].tolist() == [4, 6]


def test_an_early_stop_is_probed_before_the_best_model_is_loaded(no_page):
    class Stop(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 6

    best = {"load_best_model_at_end": True, "save_steps": 2, "max_steps": 9}
    runs = [trainer(name, options={"ema": 0.5}, **best) for name in ("early", "on-time")]
    loggers = [monitored(run, every)[1] for run, every in zip(runs, (100, 6), strict=True)]
    for run in runs:
        run.add_callback(Stop())
        run.train()
    assert loggers[0].scalars[6] == loggers[1].scalars[6]
    assert torch.equal(weights(runs[0].model), saved(runs[0].state.best_model_checkpoint))


def test_a_resumed_run_keeps_the_earlier_log_and_starts_from_the_training_weights(no_page):
    whole, resumed = (trainer("run", options={"ema": 0.5}) for _ in range(2))
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(20, (5, 8)))
    monitored(whole, 3, batch=batch), monitored(resumed, 3, batch=batch)
    whole.train()
    resumed.train(resume_from_checkpoint="run/checkpoint-3")
    first, second = (np.load(f"run/monitor{end}.npz")["true_change"] for end in ("", "-from-3"))
    assert (len(first), second.tolist()) == (2, first[1:].tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folder": "file/monitor"}, "cannot make the folder"),
        ({"batch": {"input_ids": torch.ones(5, 8, dtype=torch.long)}}, "did not return a loss"),
    ],
)
def test_a_bad_folder_or_batch_stops_the_run_before_its_first_step(options, message):
    Path("file").touch()
    run = trainer("run")
    start, _ = weights(run.model), monitored(run, **options)
    with pytest.raises(ValueError, match=message):
        run.train()
    assert torch.equal(weights(run.model), start)


def test_importing_olu_imports_no_trainer():
    code = "import sys, olu, olu.torch; olu.torch.Monitor; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" in modules
    assert {"transformers", "accelerate", "peft", "lightning", "torchmetrics"}.isdisjoint(modules)
