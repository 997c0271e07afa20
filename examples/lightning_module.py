"""A Lightning module that trains with olu, and validates an average of its weights.

pip install lightning
python examples/lightning_module.py
"""

import lightning
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import olu


class Sine(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)
        )

    def configure_optimizers(self):
        return olu.torch.AdamW(self, lr=0.02, ema=0.95)

    def training_step(self, batch):
        return mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("validation_loss", mse_loss(self.net(batch[0]), batch[1]), prog_bar=True)

    def train_dataloader(self):
        x = 6 * torch.rand(512, 1, generator=torch.Generator().manual_seed(0)) - 3
        return DataLoader(TensorDataset(x, x.sin()), batch_size=32)

    def val_dataloader(self):
        x = torch.linspace(-3, 3, 100)[:, None]
        return DataLoader(TensorDataset(x, x.sin()), batch_size=100)


if __name__ == "__main__":
    lightning.seed_everything(0)
    callbacks = [
        olu.lightning.ModeCallback(),  # validates and saves the average
        olu.lightning.MonitorCallback(),  # writes monitor.html beside the logs
    ]
    trainer = lightning.Trainer(
        max_epochs=20, gradient_clip_val=1.0, default_root_dir="out", callbacks=callbacks
    )
    trainer.fit(Sine())
