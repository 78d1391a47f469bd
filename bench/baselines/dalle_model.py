"""dalle-pytorch's model for a Tandem config.json, as a test oracle and a benchmark baseline."""

import sys
from itertools import cycle, islice
from typing import Any
from unittest.mock import MagicMock

import torch

# The package imports these for parts that are not used here.
for unused in ["pkg_resources", "axial_positional_embedding", "omegaconf", "taming.models.vqgan"]:
    sys.modules.setdefault(unused, MagicMock())

from dalle_pytorch import DALLE, VQGanVAE  # noqa: E402

ATTENTION_TYPES = {"row": "axial_row", "column": "axial_col", "corner": "conv_like", "full": "full"}


class IdentityVae(VQGanVAE):  # type: ignore[misc]
    def __init__(self, side: int, codes: int) -> None:
        torch.nn.Module.__init__(self)
        self.image_size, self.num_layers, self.num_tokens = side, 0, codes

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes


def get_shared_layer_ids(config: dict[str, Any]) -> list[int]:
    layers, period = config["num_hidden_layers"], len(config["attention_cycle"].split())
    if not config.get("share_layers", True):
        return list(range(layers))
    return [*islice(cycle(range(period)), layers - 1), min(period, layers - 1)]


def build_model(config: dict[str, Any], **options: Any) -> Any:
    """dalle-pytorch appends one padding id per text position, which `vocab_size` includes."""
    layers = config["num_hidden_layers"]
    kinds = [
        *islice(cycle(config["attention_cycle"].split()), layers - 1),
        config["last_attention"],
    ]
    return DALLE(
        vae=IdentityVae(config["image_side"], config["image_codes"]),
        num_text_tokens=config["vocab_size"] - config["text_length"],
        text_seq_len=config["text_length"],
        dim=config["hidden_size"],
        depth=layers,
        heads=config["num_attention_heads"],
        dim_head=config["head_dim"],
        attn_types=[ATTENTION_TYPES[kind] for kind in kinds],
        shared_attn_ids=get_shared_layer_ids(config),
        shared_ff_ids=get_shared_layer_ids(config),
        share_input_output_emb=True,
        **{"reversible": True, **options},
    )
