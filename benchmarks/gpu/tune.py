"""Time AdamW's step on the device over the CUDA back end's sizes of jobs and strips."""

import itertools

import shapes
from targets import parameters, seconds

import olu
from olu.kernels.cuda import launch

if __name__ == "__main__":
    models = {"LoRA": parameters(shapes.lora()), "GPT-2": parameters(shapes.gpt2())}
    print("| Job | Lanes | A thread |", *(f"{name}, ms |" for name in models))
    for sizes in itertools.product([2048, 8192, 32768], [256, 512, 1024], [4, 8]):
        launch.JOB_SIZE, launch.LANES, launch.PER_THREAD = sizes
        times = [seconds(olu.torch.AdamW(params).step)[0] for params in models.values()]
        print("|", *(f"{size} |" for size in sizes), *(f"{1e3 * t:.4g} |" for t in times))
