#!/usr/bin/env python3
"""Trains a tiny model of each family with transformers, and records the results in tests/fixtures.

Each folder is a Hugging Face model. Beside it, training.json holds the batches, the optimizers' settings and each
step's loss and gradient norm, and sgd.safetensors and adamw.safetensors hold the weights after the last step.
Needs torch, transformers and safetensors; the tests that read the fixtures do not.
"""

import copy
import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
STEPS, SEQUENCES, LENGTH = 3, 3, 13
UNSCORED = -100

SPARSE: dict[str, Any] = {
    "vocab_size": 29,
    "hidden_size": 12,
    "intermediate_size": 10,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
}
DEEPSEEK: dict[str, Any] = SPARSE | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 2,
    "kv_lora_rank": 7,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 6,
    "v_head_dim": 5,
    "moe_intermediate_size": 4,
    "first_k_dense_replace": 1,
}

# Sharding pads each parameter to 64 elements. In llama and qwen3 the projections that can be fused need no padding
# and so lie end to end; in qwen2 they do not.
MODELS: dict[str, dict[str, Any]] = {
    "llama": {
        "vocab_size": 37,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 128,
        "rms_norm_eps": 1e-3,
        "tie_word_embeddings": False,
        "attention_bias": True,
        "mlp_bias": True,
        "pad_token_id": 3,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 32,
        },
    },
    "qwen2": {
        "vocab_size": 41,
        "hidden_size": 18,
        "intermediate_size": 23,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    },
    "qwen3": {
        "vocab_size": 43,
        "hidden_size": 16,
        "intermediate_size": 20,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 256,
        "tie_word_embeddings": False,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "gpt2": {
        "vocab_size": 47,
        "n_embd": 12,
        "n_head": 3,
        "n_positions": 15,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
    "mixtral": SPARSE | {"num_local_experts": 4},
    "qwen3_moe": SPARSE
    | {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 7,
        "norm_topk_prob": False,
    },
    "deepseek_v3": DEEPSEEK
    | {
        "q_lora_rank": 9,
        "attention_bias": True,
        "rms_norm_eps": 1e-3,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "max_position_embeddings": 256,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 100.0,
            "factor": 4.0,
            "mscale": 0.7,
            "mscale_all_dim": 1.2,
            "original_max_position_embeddings": 64,
        },
    },
    "deepseek_v3_plain": DEEPSEEK
    | {
        "q_lora_rank": None,
        "rope_interleave": False,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
    },
}
CLIPPED = {"qwen2", "gpt2", "mixtral"}


@dataclass(frozen=True)
class Sgd:
    lr: float = 0.2
    momentum: float = 0.5
    weight_decay: float = 0.01


@dataclass(frozen=True)
class AdamW:
    lr: float = 0.02
    betas: tuple[float, float] = (0.8, 0.95)
    # Adam divides a gradient by its own size. With a tiny eps, the rounding noise in a gradient that is zero on
    # paper, such as that of GPT-2's key bias, would become a full step in a random direction.
    eps: float = 1e-3
    weight_decay: float = 0.1


@dataclass(frozen=True)
class Batch:
    inputs: list[list[int]]
    targets: list[list[int]]


def make_model(family: str) -> Any:
    """Weights far from their usual start, so that no norm, bias or position can be ignored unnoticed."""
    common = {"model_type": family, "num_hidden_layers": 2, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(**common | MODELS[family])
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_gain = weight.ndim == 1 and name.endswith("weight")
            weight.normal_(mean=1.0 if is_gain else 0.0, std=0.25)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.1)
    return model


def make_batch(vocab_size: int) -> Batch:
    tokens = torch.randint(vocab_size, (SEQUENCES, LENGTH + 1))
    tokens[0, 1] = MODELS["llama"]["pad_token_id"]
    targets = tokens[:, 1:].masked_fill(torch.rand(SEQUENCES, LENGTH) < 0.25, UNSCORED)
    return Batch(inputs=tokens[:, :-1].tolist(), targets=targets.tolist())


def train(model: Any, settings: Sgd | AdamW, batches: list[Batch], max_grad_norm: float) -> dict[str, Any]:
    weights = list(model.parameters())
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1]},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = (torch.optim.SGD if isinstance(settings, Sgd) else torch.optim.AdamW)(groups, **asdict(settings))
    losses, norms = [], []
    for batch in batches:
        logits = model(torch.tensor(batch.inputs)).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(batch.targets).flatten())
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(weights, max_grad_norm or float("inf")).item()
        if norm <= max_grad_norm:
            raise ValueError(f"a gradient norm of {norm} does not exercise clipping")
        optimizer.step()
        losses.append(loss.item())
        norms.append(norm)
    return asdict(settings) | {"losses": losses, "grad_norms": norms}


def save_weights(model: Any, path: Path) -> None:
    """Under the names in a Hugging Face folder: in memory, transformers keeps a layer's experts fused."""
    with TemporaryDirectory() as folder:
        model.float().save_pretrained(folder)
        save_file(load_file(Path(folder) / "model.safetensors"), path)


def write_fixture(family: str) -> None:
    folder = FIXTURES / family
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    start = make_model(family)
    start.save_pretrained(folder)
    (folder / "generation_config.json").unlink()

    batches = [make_batch(start.config.vocab_size) for _ in range(STEPS)]
    max_grad_norm = 0.5 if family in CLIPPED else 0.0
    record: dict[str, Any] = {"max_grad_norm": max_grad_norm, "batches": [asdict(batch) for batch in batches]}
    optimizers: dict[str, Sgd | AdamW] = {"sgd": Sgd(), "adamw": AdamW()}
    for name, settings in optimizers.items():
        model = copy.deepcopy(start).double()  # so that the tests' tolerance is spent on Quern's rounding alone
        record[name] = train(model, settings, batches, max_grad_norm)
        save_weights(model, folder / f"{name}.safetensors")
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items())
    (folder / "training.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    for fixture in MODELS:
        write_fixture(fixture)
