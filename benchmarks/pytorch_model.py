"""The decoders of benchmarks/workloads in PyTorch, written for speed under torch.compile and autocast."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MODEL_TYPES = ("llama", "qwen3", "gpt2", "qwen3_moe")


@dataclass(frozen=True)
class Shape:
    """What a Hugging Face config says of a model, with that family's defaults."""

    model_type: str
    vocab: int
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    head_dim: int
    tied: bool
    eps: float
    rope_theta: float = 0
    positions: int = 0
    experts: int = 0
    choices: int = 0
    normalize_choices: bool = False
    balance_weight: float = 0
    lora_rank: int = 0

    @property
    def gpt2(self) -> bool:
        return self.model_type == "gpt2"


def read_shape(given: dict[str, Any]) -> Shape:
    """Takes the keys that it understands out of `given`."""
    take = given.pop
    model_type = take("model_type")
    if model_type not in MODEL_TYPES:
        raise ValueError(f"model.model_type is {model_type}, and must be one of {', '.join(MODEL_TYPES)}")
    vocab = take("vocab_size")
    if model_type == "gpt2":
        for key in ("attn_pdrop", "embd_pdrop", "resid_pdrop"):
            if take(key, 0.1) != 0:
                raise ValueError(f"model.{key} must be 0, since the comparison has no dropout")
        width, heads = take("n_embd"), take("n_head")
        sizes = (width, take("n_inner", 4 * width), take("n_layer"), heads, heads, width // heads)
        eps = float(take("layer_norm_epsilon", 1e-5))
        return Shape(model_type, vocab, *sizes, take("tie_word_embeddings", True), eps, positions=take("n_positions"))

    sparse = model_type == "qwen3_moe"
    width, heads = take("hidden_size"), take("num_attention_heads")
    take("max_position_embeddings", None)
    return Shape(
        model_type,
        vocab,
        width,
        hidden=take("moe_intermediate_size" if sparse else "intermediate_size"),
        layers=take("num_hidden_layers"),
        heads=heads,
        key_heads=take("num_key_value_heads"),
        head_dim=take("head_dim", 128 if model_type == "qwen3" else width // heads),
        tied=take("tie_word_embeddings", False),
        eps=float(take("rms_norm_eps", 1e-6)),
        rope_theta=float(take("rope_theta", 10000)),
        experts=take("num_experts") if sparse else 0,
        choices=take("num_experts_per_tok") if sparse else 0,
        normalize_choices=take("norm_topk_prob", False),
        balance_weight=float(take("router_aux_loss_coef", 0.001)),
        lora_rank=take("lora.r", 0),
    )


def make_norm(shape: Shape, width: int) -> nn.Module:
    return nn.LayerNorm(width, shape.eps) if shape.gpt2 else nn.RMSNorm(width, shape.eps)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """x is [batch, seq, heads, head_dim], and turns holds the cosines and the sines."""
    first, second = x.float().chunk(2, -1)
    cos, sin = turns
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class Adapters(nn.Module):
    """LoRA on the queries and values, whose first factors are one matrix."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.down = nn.Linear(shape.width, 2 * shape.lora_rank, bias=False)
        self.q_up = nn.Linear(shape.lora_rank, shape.heads * shape.head_dim, bias=False)
        self.v_up = nn.Linear(shape.lora_rank, shape.key_heads * shape.head_dim, bias=False)

    def forward(self, x: Tensor, q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        for_q, for_v = self.down(x).chunk(2, -1)
        return q + self.q_up(for_q).view_as(q), v + self.v_up(for_v).view_as(v)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.qkv = nn.Linear(shape.width, (shape.heads + 2 * shape.key_heads) * shape.head_dim, bias=shape.gpt2)
        self.out = nn.Linear(shape.heads * shape.head_dim, shape.width, bias=shape.gpt2)
        has_norms = shape.model_type.startswith("qwen3")
        self.q_norm = make_norm(shape, shape.head_dim) if has_norms else nn.Identity()
        self.k_norm = make_norm(shape, shape.head_dim) if has_norms else nn.Identity()
        self.adapters = Adapters(shape) if shape.lora_rank else None

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        shape = self.shape
        q, k, v = self.qkv(x).unflatten(-1, (-1, shape.head_dim)).split([shape.heads, *[shape.key_heads] * 2], 2)
        if self.adapters is not None:
            q, v = self.adapters(x, q, v)
        if not shape.gpt2:
            q = rotate(self.q_norm(q.float()), turns).to(v.dtype)
            k = rotate(self.k_norm(k.float()), turns).to(v.dtype)
        y = functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (q, k, v)), is_causal=True, enable_gqa=shape.key_heads < shape.heads
        )
        return self.out(y.transpose(1, 2).flatten(2))


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


class FeedForward(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.unit = nn.GELU("tanh") if shape.gpt2 else swiglu
        self.up = nn.Linear(shape.width, shape.hidden * (1 if shape.gpt2 else 2), bias=shape.gpt2)
        self.down = nn.Linear(shape.hidden, shape.width, bias=shape.gpt2)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.down(self.unit(self.up(x))), None


class MoveRows(torch.autograd.Function):
    """x[sources // copies], for a permutation `sources` with inverse `places`. Backward gathers too, and so needs no
    atomic additions."""

    @staticmethod
    def forward(context: Any, x: Tensor, sources: Tensor, places: Tensor, copies: int) -> Tensor:
        context.save_for_backward(places)
        context.copies = copies
        return x[sources // copies]

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        return dy[context.saved_tensors[0]].unflatten(0, (-1, context.copies)).sum(1), None, None, None


class Experts(nn.Module):
    """Drops no token, and keeps the groups' sizes on the device. It also gives its load-balancing loss."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.router = nn.Linear(shape.width, shape.experts, bias=False)
        self.up = nn.Parameter(torch.empty(shape.experts, 2 * shape.hidden, shape.width))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.width, shape.hidden))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        shape, tokens = self.shape, x.flatten(0, 1)
        logits = self.router(tokens)
        scores = logits.float().softmax(-1)
        weights, chosen = scores.topk(shape.choices)
        if shape.normalize_choices:
            weights = weights / weights.sum(-1, keepdim=True)
        ids, sources = chosen.flatten().int().sort(stable=True)
        places = torch.empty_like(sources).scatter(0, sources, torch.arange(len(sources), device=x.device))
        ends = torch.searchsorted(ids, torch.arange(shape.experts, dtype=ids.dtype, device=x.device), right=True).int()

        dtype = logits.dtype  # autocast leaves grouped products alone
        rows = MoveRows.apply(tokens.to(dtype), sources, places, shape.choices)
        # Weighted before the second product, so that its result need not be kept for backward.
        row_weights = MoveRows.apply(weights.flatten(), sources, places, 1)[:, None]
        rows = swiglu(functional.grouped_mm(rows, self.up.to(dtype).mT, offs=ends)) * row_weights
        rows = functional.grouped_mm(rows.to(dtype), self.down.to(dtype).mT, offs=ends)
        y = MoveRows.apply(rows, places, sources, 1).unflatten(0, (-1, shape.choices)).sum(1)

        shares = ends.diff(prepend=ends.new_zeros(1)) / len(tokens)
        return y.view_as(x), shape.experts * (shares * scores.mean(0)).sum()


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = make_norm(shape, shape.width)
        self.attention = Attention(shape)
        self.mlp_norm = make_norm(shape, shape.width)
        self.mlp = Experts(shape) if shape.experts else FeedForward(shape)

    def forward(self, x: Tensor, turns: Tensor) -> tuple[Tensor, Tensor | None]:
        x = x + self.attention(self.attention_norm(x.float()), turns)
        y, imbalance = self.mlp(self.mlp_norm(x.float()))
        return x + y.to(x.dtype), imbalance


class Decoder(nn.Module):
    """From tokens and their targets to the loss. The residual stream has `dtype`, as it has in Quern."""

    def __init__(self, shape: Shape, seq_len: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape = shape
        self.dtype = dtype
        vocab = -(-shape.vocab // 64) * 64  # an odd one would cost the head its tensor cores' alignment
        self.embedding = nn.Parameter(torch.empty(vocab, shape.width))
        self.positions = nn.Parameter(torch.empty(shape.positions, shape.width)) if shape.gpt2 else None
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = make_norm(shape, shape.width)
        self.head = self.embedding if shape.tied else nn.Parameter(torch.empty(vocab, shape.width))
        for name, parameter in self.named_parameters():
            if parameter.dim() > 1:
                nn.init.normal_(parameter, std=0.02)
            if shape.lora_rank and "adapters" not in name:
                parameter.requires_grad = False
                if parameter.dim() > 1:
                    parameter.data = parameter.data.to(dtype)  # or autocast would convert it at every use
        rates = (shape.rope_theta or 1) ** (-torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        angles = torch.outer(torch.arange(seq_len), rates)[:, None]
        self.turns = torch.stack([angles.cos(), angles.sin()])

    def embed(self, tokens: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.embedding)
        return (x if self.positions is None else x + self.positions[: tokens.size(1)]).to(self.dtype)

    def score(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(self.norm(x.float()), self.head)
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    def compile_parts(self) -> None:
        """The blocks share one compiled program, which keeps the start short."""
        for block in self.blocks:
            block.compile(fullgraph=True, dynamic=False)
        self.score = torch.compile(self.score, fullgraph=True, dynamic=False)  # type: ignore[method-assign]

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.embed(tokens)
        imbalances = []
        for block in self.blocks:
            x, imbalance = block(x, self.turns)
            imbalances.append(imbalance)
        loss = self.score(x, targets)
        return loss + self.shape.balance_weight * torch.stack(imbalances).mean() if self.shape.experts else loss
