"""`olu.lightning` and its example inside the real Lightning."""

import copy
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.functional import mse_loss
from trainer_support import assert_same_path, example, weights

import olu

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
Sine = example("lightning_module").Sine


def sine(optimizer=None, **options):
    class WithOptimizer(Sine):
        def configure_optimizers(self):
            given = self if issubclass(optimizer, olu.torch.OLU) else self.parameters()
            return optimizer(given, lr=0.02, **options)

    torch.manual_seed(0)
    return WithOptimizer() if optimizer else Sine()


def fit(module, ckpt_path=None, callbacks=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False}
    callbacks = [olu.lightning.ModeCallback(), *callbacks]
    run = lightning.Trainer(callbacks=callbacks, **quiet | defaults | options)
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


@pytest.mark.parametrize("kind", [olu.torch.AdamW, olu.torch.Muon, olu.torch.MatrixFTRL])
def test_lightning_resumes_bit_for_bit_from_averaged_weights_and_under_a_monitor(kind, no_page):
    whole, first, resumed = (sine(kind, ema=0.5) for _ in range(3))
    fit(whole, max_epochs=2, accumulate_grad_batches=2)
    fit(first, accumulate_grad_batches=2).save_checkpoint("first.ckpt")
    callbacks = [olu.lightning.MonitorCallback(5)]
    fit(resumed, "first.ckpt", callbacks, max_epochs=2, accumulate_grad_batches=2)
    assert np.load("monitor-from-8.npz")["ledger_steps"].tolist() == [2, 7, 8]
    assert torch.equal(weights(resumed), weights(whole))
    assert not torch.equal(weights(resumed), weights(first))


def averages(steps):
    """The example's average after each step, from a run of torch's AdamW."""
    seen = []
    record = LambdaCallback(on_train_batch_end=lambda _, module, *__: seen.append(weights(module)))
    fit(sine(torch.optim.AdamW), callbacks=[record], max_steps=steps)
    shares = (0.95 ** (torch.arange(steps)[:, None] - torch.arange(steps))).tril()
    return shares / shares.sum(1, keepdim=True) @ torch.stack(seen)


@pytest.mark.parametrize("weights_only", [False, True])
def test_checkpoints_and_the_end_have_the_average_without_any_validation(weights_only):
    saver = ModelCheckpoint(
        ".", "{step}", every_n_train_steps=3, save_top_k=-1, save_weights_only=weights_only
    )
    module, loaded, start, expected = sine(), sine(), weights(sine()), averages(7)
    fit(module, callbacks=[saver], max_steps=7, limit_val_batches=0, enable_checkpointing=True)
    assert_same_path(weights(module), expected[6], start)
    loaded.load_state_dict(torch.load("step=3.ckpt")["state_dict"])
    assert_same_path(weights(loaded), expected[2], start)


def test_validation_in_the_middle_of_accumulation_sees_the_average_and_changes_nothing():
    seen, plain, validated = [], sine(), sine()
    record = LambdaCallback(on_validation_end=lambda _, module: seen.append(weights(module)))
    fit(sine(), callbacks=[record], max_steps=3, val_check_interval=3)
    assert_same_path(seen[-1], averages(3)[2], weights(plain))
    fit(plain, accumulate_grad_batches=2, limit_val_batches=0)
    fit(validated, accumulate_grad_batches=2, val_check_interval=3)
    assert torch.equal(weights(validated), weights(plain))


def test_validating_a_checkpoint_after_a_crash_keeps_its_weights():
    def crash(trainer, *_):
        if trainer.global_step == 3:
            raise OSError

    module = sine()
    fit(first := sine(), max_steps=1).save_checkpoint("first.ckpt")
    with pytest.raises(OSError):
        fit(module, callbacks=[LambdaCallback(on_train_batch_end=crash)])
    module.trainer.validate(module, ckpt_path="first.ckpt", verbose=False)
    assert torch.equal(weights(module), weights(first))


# The monitor


class Busy(Sine):
    """Its `training_step` has the usual side effects."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.error, self.outputs, self.seen = torchmetrics.MeanAbsoluteError(), [], 0
        self.spearman = torchmetrics.SpearmanCorrCoef()  # its state is lists

    def training_step(self, batch, batch_idx):
        prediction = self.net(torch.nn.functional.dropout(batch[0], 0.1))
        loss = mse_loss(prediction, batch[1])
        self.error(prediction, batch[1])
        self.spearman.update(prediction.detach()[:, 0], batch[1][:, 0])
        self.outputs.append(loss.item())
        self.seen += 1
        self.log("loss", loss, on_epoch=True)
        return {"loss": loss}


@pytest.mark.filterwarnings("ignore:Metric `Spearman")
def test_the_monitor_changes_nothing_and_reaches_the_loggers(no_page):
    def outcome(callbacks):
        module = Busy()
        run = fit(module, None, callbacks, logger=CSVLogger("."), accumulate_grad_batches=2)
        metrics = module.error.compute(), module.spearman.compute(), run.callback_metrics
        return weights(module).tolist(), module.outputs, module.seen, *metrics

    callback = olu.lightning.MonitorCallback(3)
    assert outcome([callback]) == outcome([])
    table = pd.read_csv("lightning_logs/version_0/metrics.csv").dropna(subset="ledger/total")
    assert table["step"].tolist() == [2, 5, 7]
    assert table["ledger/total"].iloc[-1] == pytest.approx(
        callback.monitor.scalars()["ledger/total"]
    )
    assert Path("lightning_logs/version_0/monitor.npz").exists()


def test_the_ledger_is_the_change_in_the_training_weights_loss_and_the_page_is_saved():
    module, plain = sine(), sine(torch.optim.AdamW)  # which has no average
    batch = next(iter(module.val_dataloader()))
    before, callback = plain.training_step(batch).item(), olu.lightning.MonitorCallback(batch=batch)
    fit(module, callbacks=[callback]), fit(plain)
    change = plain.training_step(batch).item() - before
    assert np.load("monitor.npz")["true_change"].sum() == pytest.approx(change, rel=1e-4)
    assert sum(callback.monitor.loss_change().values()) == pytest.approx(change, rel=0.03)
    assert "net.0" in Path("monitor.html").read_text(encoding="utf-8")


class Manual(Sine):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(Sine.training_step(self, batch))
        self.optimizers().step()


def test_manual_optimization_needs_a_loss(no_page):
    module = Manual()
    plain = copy.deepcopy(module)
    with pytest.raises(ValueError, match="Give MonitorCallback a `loss`"):
        fit(module, callbacks=[olu.lightning.MonitorCallback()])
    callback = olu.lightning.MonitorCallback(4, loss=Sine.training_step)
    fit(module, callbacks=[callback]), fit(plain)
    assert torch.equal(weights(module), weights(plain))
    assert callback.monitor.scalars()["ledger/total"] < 0


def test_a_loss_that_cannot_be_probed_stops_the_run_before_its_first_step():
    class Skips(Sine):
        def training_step(self, batch):
            return super().training_step(batch) if batch else None

    with pytest.raises(TypeError, match="loss must be a function"):
        olu.lightning.MonitorCallback(loss=torch.ones(()))
    module = Skips()
    start = weights(module)
    with pytest.raises(ValueError, match="must return one number"):
        fit(module, callbacks=[olu.lightning.MonitorCallback(loss=lambda m, b: m.net(b[0]))])
    with pytest.raises(ValueError, match="skipped the batch that the monitor probes on"):
        fit(module, callbacks=[olu.lightning.MonitorCallback(batch=[])])
    assert torch.equal(weights(module), start)


def test_a_crash_still_leaves_the_log(no_page):
    def crash(trainer, *_):
        if trainer.global_step == 5:
            raise OSError("the disk")

    callbacks = [olu.lightning.MonitorCallback(2), LambdaCallback(on_train_batch_end=crash)]
    with pytest.raises(OSError, match="the disk"):
        fit(sine(), callbacks=callbacks)
    assert np.load("monitor.npz")["ledger_steps"].tolist() == [2, 4]
