"""A training loop in Accelerate, with gradient accumulation, clipping and an average of weights.

pip install accelerate
accelerate launch examples/accelerate_loop.py
"""

import torch
from accelerate import Accelerator
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

import olu


def main(epochs=20):
    """Fit a sine, and return the loss of the averaged weights."""
    torch.manual_seed(0)
    x = 6 * torch.rand(512, 1) - 3
    loader = DataLoader(TensorDataset(x, x.sin()), batch_size=16, shuffle=True)
    model = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
    # `max_grad_norm` takes the place of `accelerator.clip_grad_norm_`.
    optimizer = olu.torch.AdamW(model, lr=0.02, max_grad_norm=1.0, ema=0.95)

    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(epochs):
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(mse_loss(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()

    optimizer.eval()
    with torch.no_grad():
        x = torch.linspace(-3, 3, 100, device=accelerator.device)[:, None]
        loss = mse_loss(model(x), x.sin()).item()
    accelerator.print(f"loss of the averaged weights: {loss:.5f}")
    accelerator.end_training()
    return loss


if __name__ == "__main__":
    main()
