"""Run the speed benchmarks, each in a process of its own, at the usual size and at ten times it."""

import argparse
import subprocess
import sys
from pathlib import Path

MODULES = [
    "step", "models", "features", "learners", "matrices", "embeddings", "monitor", "fsdp",
    "optax_step", "play", "regret", "startup",
]  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help=f"by default all: {', '.join(MODULES)}")
    parser.add_argument("--scale", nargs="+", default=["1", "10"])
    arguments = parser.parse_args()
    for module in arguments.modules or MODULES:
        for scale in arguments.scale:
            print(f"\n## {module}, scale {scale}\n", flush=True)
            script = Path(__file__).with_name(f"{module}.py")
            subprocess.run([sys.executable, script, "--scale", scale], check=True)
