"""The path of MPS, and of CUDA without Triton, forced here on the device at hand."""

import shapes
import torch
from harness import main
from step import Model, race

import olu
from olu.torch.engine.tables import devices


def rows(scale):
    """AdamW beside torch's default, and its `foreach`, which is the default on CUDA."""
    devices.backend_for = lambda device: "eager"
    for name, make in [
        ("MLP, 6 tensors", shapes.mlp),
        ("LoRA, 448 tensors", shapes.lora),
        ("ResNet-50", shapes.resnet50),
        ("GPT-2, 124M", shapes.gpt2),
    ]:
        if scale == 1 or make is not shapes.gpt2:
            model = Model(make(scale))
            peers = {
                "torch default": torch.optim.AdamW(model.params).step,
                "torch foreach": torch.optim.AdamW(model.params, foreach=True).step,
            }
            yield race(f"{name}, unfused", model, olu.torch.AdamW(model.params).step, peers)


if __name__ == "__main__":
    main(rows)
