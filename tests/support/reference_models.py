"""Reference implementations, in plain PyTorch, of the models that transformers lacks."""

import json
import math

import torch
import torch.nn.functional as F
from safetensors.torch import load_file


class ReferenceModel(torch.nn.Module):
    """Loads a model directory. A forward call accepts one example."""

    def __init__(self, directory):
        super().__init__()
        self.config = json.loads((directory / "config.json").read_text())
        tensors = load_file(directory / "model.safetensors")
        self.names = list(tensors)
        self.values = torch.nn.ParameterList(tensors.values())

    def named_parameters(self, *_, **__):
        return zip(self.names, self.values, strict=True)

    @property
    def device(self):
        return self.values[0].device

    def get_tensor(self, name):
        return self.values[self.names.index(name)] if name in self.names else None

    def linear(self, name, x):
        return F.linear(x, self.get_tensor(name + ".weight"), self.get_tensor(name + ".bias"))

    def layer_norm(self, name, x, eps):
        weight = self.get_tensor(name + ".weight")
        return F.layer_norm(
            x.to(weight), weight.shape, weight, self.get_tensor(name + ".bias"), eps
        )


def apply_rope(first, second):
    """Rotates pairs of [heads, tokens, pairs] as complex numbers."""
    tokens, pairs = first.shape[1:]
    inv_freq = 10000 ** (-torch.arange(pairs, dtype=torch.float64) / pairs)
    angles = torch.arange(tokens)[:, None] * inv_freq
    rotated = torch.complex(first.double(), second.double()) * (1j * angles).exp().to(first.device)
    return rotated.real.to(first), rotated.imag.to(first)


def attend(q, k, v, bias=0):
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + bias
    return (scores.softmax(-1).to(v) @ v).transpose(0, 1).flatten(1)


def gelu(x):
    return F.gelu(x, approximate="tanh")


class MeshGptJ(ReferenceModel):
    def norm(self, name, x):
        if self.config.get("norm", "layernorm").startswith("layernorm"):
            return self.layer_norm(name, x, 1e-5)
        x = self.get_tensor(name + ".weight") * x / (x.norm(dim=-1, keepdim=True) + 1e-5)
        return x + self.get_tensor(name + ".bias") if self.config["norm"].endswith("bias") else x

    def apply_partial_rope(self, x):
        size = self.config["rotary_dim"]
        pairs = torch.stack(apply_rope(x[..., 0:size:2], x[..., 1:size:2]), -1)
        return torch.cat([pairs.flatten(-2), x[..., size:]], -1)

    def forward(self, ids):
        position_type = self.config.get("position_embedding", "rotary")
        position_ids = torch.arange(len(ids), device=ids.device)
        x = self.get_tensor("transformer.wte.weight")[ids]
        if self.config.get("embedding_bias"):
            x = x + self.get_tensor("transformer.wte.bias")
        if position_type == "fixed":
            x = x + self.get_tensor("transformer.wpe.weight")[position_ids]
        distances = position_ids[:, None] - position_ids
        bias = torch.where(distances < 0, -math.inf, 0)
        if position_type == "t5":
            log_buckets = (
                16 + (16 * (distances.clamp(min=16) / 16).log() / math.log(8)).floor().long()
            )
            buckets = torch.where(distances < 16, distances.clamp(min=0), log_buckets.clamp(max=31))
            bias_embedding = self.get_tensor("transformer.relative_attention_bias.weight")
            bias = bias + bias_embedding[buckets].permute(2, 0, 1)

        for layer in (f"transformer.h.{i}." for i in range(self.config["n_layer"])):
            h = self.norm(layer + "ln_1", x)
            q, k, v = (
                self.linear(f"{layer}attn.{name}_proj", h)
                .unflatten(1, (self.config["n_head"], -1))
                .transpose(0, 1)
                for name in "qkv"
            )
            if position_type == "rotary":
                q, k = self.apply_partial_rope(q), self.apply_partial_rope(k)
            intermediate = self.linear(layer + "mlp.fc_in", h)
            if self.config.get("block") == "gated":
                intermediate = intermediate * gelu(self.linear(layer + "mlp.fc_gate", h))
            else:
                intermediate = gelu(intermediate)
            attended = self.linear(layer + "attn.out_proj", attend(q, k, v, bias))
            x = x + (attended + self.linear(layer + "mlp.fc_out", intermediate))
        return self.linear("lm_head", self.norm("transformer.ln_f", x))


class LeanAlbert(ReferenceModel):
    def norm(self, name, x):
        return self.layer_norm(name, x, 1e-12)

    def forward(self, ids, types):
        word_embeddings = self.get_tensor("albert.embeddings.word_embeddings.weight")
        x = (
            word_embeddings[ids]
            + self.get_tensor("albert.embeddings.token_type_embeddings.weight")[types]
        )
        x = self.norm("albert.embeddings.layernorm", x)
        x = self.linear("albert.encoder.embedding_hidden_mapping_in", x).to(word_embeddings)
        layer = "albert.encoder.albert_layer_groups.0.albert_layers.0."
        for _ in range(self.config["num_hidden_layers"]):
            h = self.norm(layer + "attention.layer_norm", x)
            q, k, v = (
                self.linear(layer + "attention.dense_qkv", h)
                .unflatten(1, (3, self.config["num_attention_heads"], -1))
                .permute(1, 2, 0, 3)
            )
            q, k = (torch.cat(apply_rope(*y.chunk(2, -1)), -1) for y in (q, k))
            x = x + self.linear(layer + "attention.dense_out", attend(q, k, v))
            h = self.norm(layer + "ffn.layer_norm", x)
            gate, value = self.linear(layer + "ffn.dense_i2h", h).chunk(2, -1)
            x = x + self.linear(layer + "ffn.dense_h2o", gelu(gate) * value)
        x = self.norm("albert.encoder.post_layer_norm", x)
        projected = self.norm("predictions.LayerNorm", gelu(self.linear("predictions.dense", x)))
        pooled = self.linear("albert.pooler", x[:1]).tanh()
        return (
            F.linear(projected, word_embeddings, self.get_tensor("predictions.bias")),
            self.linear("sop_classifier.classifier", pooled),
        )
