"""Fine-tune distilgpt2 with LoRA, in the Hugging Face Trainer, on Python's documentation.

    pip install transformers accelerate peft
    python examples/hf_trainer.py --optimizer MatrixFTRL

Stop it and run it again: it resumes from the last checkpoint.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import olu

MODEL = "distilbert/distilgpt2"
CONTEXT = 64


def load():
    """The pretrained model, and the text as rows of tokens."""
    text = " ".join(" ".join(topics.values()).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    return model, tokens.unfold(0, CONTEXT, CONTEXT)


def with_lora(model):
    config = peft.LoraConfig(
        r=8, target_modules="all-linear", fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def make_trainer(model, rows, folder, **arguments):
    """An ordinary Trainer. `arguments` go to `TrainingArguments`."""
    defaults = {
        "max_steps": 60,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "weight_decay": 0.01,
        "eval_strategy": "steps",
        "eval_steps": 20,
        "save_steps": 20,
        "logging_steps": 20,
        "save_total_limit": 2,
        "dataloader_pin_memory": torch.cuda.is_available(),
    }
    examples = [{"input_ids": row, "labels": row} for row in rows]
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(str(folder), **defaults | arguments),
        train_dataset=examples[:-16],
        eval_dataset=examples[-16:],
    )


def train(trainer):
    """Start or resume, and save the result."""
    folder = Path(trainer.args.output_dir)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if folder.is_dir() else None)
    trainer.save_model(folder / "final")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", default="out/distilgpt2-lora")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--optimizer", choices=["AdamW", "Muon", "MatrixFTRL"], default="AdamW")
    given = parser.parse_args()
    transformers.set_seed(0)
    model, rows = load()
    trainer = make_trainer(with_lora(model), rows, given.out, max_steps=given.steps)
    olu.hf.use(trainer, getattr(olu.torch, given.optimizer), ema=0.9)
    trainer.add_callback(olu.hf.MonitorCallback(trainer, every=20))  # writes monitor.html
    train(trainer)
