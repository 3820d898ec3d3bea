#!/usr/bin/env python3
"""Trains LoRA adapters with PEFT on models of tests/fixtures, and records the results in each one's folder lora.

start.safetensors and sgd.safetensors hold the adapters before and after the steps, which take the model's own batches.
training.json holds the settings and each step's loss and gradient norm. Run this after make_fixtures.py.
Needs torch, transformers, peft and safetensors; the tests that read the fixtures do not.
"""

import json
import shutil

import peft
import torch
import transformers
from make_fixtures import FIXTURES, Batch, Sgd, train
from safetensors.torch import save_file

# In llama, q_proj and v_proj have a part without an adapter between them, and up_proj has one before it.
TARGETS: dict[str, list[str] | str] = {
    "llama": ["q_proj", "v_proj", "up_proj", "1.self_attn.o_proj"],
    "qwen2": "all-linear",
    "gpt2": "all-linear",
}


def write_fixture(family: str) -> None:
    folder = FIXTURES / family / "lora"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder.parent, attn_implementation="eager")
    options = {"r": 4, "lora_alpha": 6, "target_modules": TARGETS[family], "fan_in_fan_out": family == "gpt2"}
    model = peft.get_peft_model(base, peft.LoraConfig(**options))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:  # at zero, A would get no gradient
                weight.normal_(std=0.1)

    def save(name: str) -> None:
        save_file({key: value.float() for key, value in peft.get_peft_model_state_dict(model).items()}, folder / name)

    save("start.safetensors")
    batches = [Batch(**batch) for batch in json.loads((folder.parent / "training.json").read_text())["batches"]]
    record = options | train(model.double(), Sgd(), batches, max_grad_norm=0.0)
    save("sgd.safetensors")
    (folder / "training.json").write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    for fixture in TARGETS:
        write_fixture(fixture)
