"""The examples and the optimizers inside the real Trainer, Accelerate and Lightning."""

import copy
import importlib.util
import os
import shutil
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file

import olu

pytestmark = [
    pytest.mark.filterwarnings("ignore:::lightning"),
    pytest.mark.filterwarnings("ignore:::peft"),
]


def example(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


hf, accelerate_loop, Sine = (
    example("hf_trainer"),
    example("accelerate_loop"),
    example("lightning_module").Sine,
)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """These libraries keep state in singletons and in the environment, and write where they run."""
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, ACCELERATE_USE_CPU="1"):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def assert_same_path(got, expected, start):
    assert (got - expected).norm() <= 1e-4 * (expected - start).norm() > 0


# The Hugging Face Trainer


def trainer(folder, optimizer=olu.torch.AdamW, options=None, **arguments):
    transformers.set_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model = hf.with_lora(transformers.GPT2LMHeadModel(config))
    quick = {"max_steps": 6, "eval_steps": 2, "save_steps": 3, "save_total_limit": None}
    quiet = {"use_cpu": True, "disable_tqdm": True}
    rows = torch.randint(20, (48, 8))
    return hf.make_trainer(model, rows, folder, optimizer, options, **quick | quiet | arguments)


def test_the_trainer_takes_the_same_path_as_with_torch():
    # The Trainer clips by default; this limit is low enough to bind.
    arguments = {"max_grad_norm": 0.01, "warmup_steps": 2, "gradient_accumulation_steps": 2}
    start, results = weights(trainer("start").model), []
    for optimizer in (olu.torch.AdamW, torch.optim.AdamW):
        run = trainer(optimizer.__module__, optimizer, **arguments)
        run.train()
        assert type(run.optimizer.optimizer) is optimizer
        results.append(weights(run.model))
    assert_same_path(*results, start)


@pytest.mark.parametrize(
    "options",
    [{}, {"ema": 0.5, "query": "uniform", "state": "8bit"}],
    ids=["plain", "average-uniform-8bit"],
)
@pytest.mark.parametrize("eval_steps", [2, 3], ids=["saved-training", "saved-evaluating"])
def test_the_trainer_resumes_bit_for_bit(options, eval_steps):
    hf.train(trainer("whole", options=options, eval_steps=eval_steps))
    shutil.copytree("whole/checkpoint-3", "resumed/checkpoint-3")
    resumed = trainer("resumed", options=options, eval_steps=eval_steps)
    with mock.patch.object(resumed, "training_step", wraps=resumed.training_step) as step:
        hf.train(resumed)
    assert step.call_count == 3
    whole, resumed = (
        load_file(f"{f}/final/adapter_model.safetensors") for f in ("whole", "resumed")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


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
    run, watcher = watched("best", {"ema": 0.5}, max_steps=7, **best)
    step = run.state.best_global_step
    assert step < 7
    run.evaluate()
    assert torch.equal(weights(run.model), watcher.evaluated[step])


# Accelerate


def linear(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.nn.Linear(40, 3, dtype=dtype)


def take_steps(model, optimizer, steps, backward=torch.Tensor.backward):
    for step in steps:
        x = torch.randn(5, 40, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        backward(model(x.to(next(model.parameters()).dtype)).square().mean())
        optimizer.step()


def test_the_accelerate_example_learns():
    assert accelerate_loop.main() < 0.005


@pytest.mark.parametrize("state", ["full", "compact", "8bit"])
def test_preparing_in_mid_run_keeps_every_bit_of_the_state(state):
    """`prepare` passes the state through `state_dict()`, where torch would round it to bfloat16."""
    models = [linear(torch.bfloat16) for _ in range(2)]
    plain, prepared = (olu.torch.AdamW(m.parameters(), 0.01, state=state) for m in models)
    take_steps(models[0], plain, range(6))
    take_steps(models[1], prepared, range(3))
    accelerator = Accelerator()
    take_steps(*accelerator.prepare(models[1], prepared), range(3, 6), accelerator.backward)
    assert torch.equal(*map(weights, models))


def test_accelerate_may_replace_the_parameters():
    old, reference = linear(), linear()
    start, new = weights(old), copy.deepcopy(old)
    optimizer = Accelerator().prepare(olu.torch.AdamW(old.parameters(), 0.01))
    optimizer.step()  # without gradients: it only makes a plan, which then goes stale
    optimizer._switch_parameters(dict(zip(old.parameters(), new.parameters(), strict=True)))
    take_steps(new, optimizer, range(4))
    take_steps(reference, torch.optim.AdamW(reference.parameters(), 0.01), range(4))
    assert torch.equal(weights(old), start)
    assert_same_path(weights(new), weights(reference), start)


@pytest.mark.parametrize("scaled", [False, True])
def test_accelerates_scheduler_waits_on_a_skipped_step(scaled):
    model, accelerator = linear(), Accelerator()
    accelerator.scaler = torch.amp.GradScaler("cpu") if scaled else None
    optimizer = olu.torch.AdamW(model, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    for factor in (1.0, torch.nan, 1.0):
        optimizer.zero_grad()
        accelerator.backward(factor * model.weight.sum())
        optimizer.step()
        scheduler.step()
        assert optimizer.step_was_skipped == (factor != 1)
    assert scheduler.get_last_lr() == [1e-3 / 4]


def test_accelerate_saves_and_loads_its_state():
    def prepared():
        model, accelerator = linear(), Accelerator()
        optimizer = olu.torch.AdamW(model.parameters(), 0.01, state="compact")
        return accelerator, *accelerator.prepare(model, optimizer)

    (first, *whole), (second, *resumed) = prepared(), prepared()
    take_steps(*whole, range(3))
    first.save_state("saved")
    second.load_state("saved")
    for run in (whole, resumed):
        take_steps(*run, range(3, 6))
    assert torch.equal(weights(whole[0]), weights(resumed[0]))


# Lightning


def sine(optimizer=None, **options):
    class WithOptimizer(Sine):
        on_validation_start = lightning.LightningModule.on_validation_start
        on_train_batch_start = lightning.LightningModule.on_train_batch_start

        def configure_optimizers(self):
            return optimizer(self.parameters(), lr=0.02, **options)

    torch.manual_seed(0)
    return WithOptimizer() if optimizer else Sine()


def fit(module, ckpt_path=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False}
    run = lightning.Trainer(**quiet | defaults | options)
    run.fit(module, ckpt_path=ckpt_path)
    return run


def test_the_lightning_example_learns():
    assert fit(sine(), max_epochs=20).callback_metrics["validation_loss"] < 0.005


@pytest.mark.parametrize("clipper", ["lightning", "olu"])
def test_lightning_runs_backward_in_the_closure_and_clips(clipper):
    ours = sine(olu.torch.AdamW, max_grad_norm=0.1 if clipper == "olu" else None)
    theirs, start = sine(torch.optim.AdamW), weights(sine())
    fit(ours, gradient_clip_val=0.1 if clipper == "lightning" else None)
    fit(theirs, gradient_clip_val=0.1)
    assert_same_path(weights(ours), weights(theirs), start)


@pytest.mark.parametrize("clipper", ["lightning", "olu"])
def test_lightning_clips_under_a_gradient_scaler(clipper):
    def scaled():
        class ScaledOnly(MixedPrecision):
            def autocast_context_manager(self):  # float16's own noise would hide a difference
                return torch.autocast("cpu", enabled=False)

        return [ScaledOnly("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]

    ours = sine(olu.torch.AdamW, max_grad_norm=0.1 if clipper == "olu" else None)
    theirs, start = sine(torch.optim.AdamW), weights(sine())
    fit(ours, gradient_clip_val=0.1 if clipper == "lightning" else None, plugins=scaled())
    fit(theirs, gradient_clip_val=0.1, plugins=scaled())
    assert_same_path(weights(ours), weights(theirs), start)


def test_lightning_resumes_bit_for_bit_from_averaged_weights():
    whole, first, resumed = sine(), sine(), sine()
    fit(whole, max_epochs=2)
    fit(first).save_checkpoint("first.ckpt")
    fit(resumed, "first.ckpt", max_epochs=2)
    assert torch.equal(weights(resumed), weights(whole))
    assert not torch.equal(weights(resumed), weights(first))
