"""The built-in `gpt` model."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.config.schema import BelowOne, Count
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.models.kv_cache import CachedAttention
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities

# Maps queries, keys and values of shape (batch, heads, length, head_size) to an output of the same shape.
AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]

_MAX_UNFUSED_ATTENTION_LENGTH = 512  # Longer sequences need too much memory for the attention scores.
_MIN_ROTARY_FREQUENCY = 1e-3  # Radians per token.
_INITIAL_WEIGHT_STD = 0.02


def _compute_causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    batch_size, head_count, length, head_size = query.shape
    if not (query.is_cpu and query.dtype == torch.bfloat16 and length <= _MAX_UNFUSED_ATTENTION_LENGTH):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    # On a CPU in bf16, batched matrix multiplications are faster than the fused kernel.
    query, key, value = (tensor.reshape(batch_size * head_count, length, head_size) for tensor in (query, key, value))
    causal_mask = query.new_full((length, length), -torch.inf).triu_(1)
    scores = torch.baddbmm(causal_mask, query, key.mT, alpha=head_size**-0.5)
    return torch.bmm(scores.softmax(-1), value).view(batch_size, head_count, length, head_size)


def _compute_rotary_embeddings(position_ids: Tensor, head_size: int) -> Tensor:
    """Return the stacked cosines and sines of the rotation angles, of shape (2, *position_ids.shape, 1, head_size)."""
    # `float ** tensor` would copy the base from the host, which a CUDA graph cannot capture.
    base = torch.full((), _MIN_ROTARY_FREQUENCY, device=position_ids.device)
    frequencies = base ** torch.linspace(0, 1, head_size // 2, device=position_ids.device)
    angles = position_ids[..., None, None] * torch.cat([-frequencies, frequencies])
    return torch.stack([angles.cos(), angles.sin()])


def _apply_rotary_embeddings(heads: Tensor, rotary_embeddings: Tensor) -> Tensor:
    """Apply RoPE (Su et al., 2021) after normalizing each head, which keeps high learning rates stable."""
    head_size = heads.shape[-1]
    normalized_heads = functional.layer_norm(heads, [head_size])
    rotated_heads = normalized_heads.roll(head_size // 2, -1)
    return torch.addcmul(normalized_heads * rotary_embeddings[0], rotated_heads, rotary_embeddings[1]).to(heads.dtype)


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class GptBlock(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, 4 * width, bias=False)
        self.mlp_out = nn.Linear(4 * width, width, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, hidden: Tensor, rotary_embeddings: Tensor | None = None, attention: AttentionFunction | None = None
    ) -> Tensor:
        """Transform `hidden`, of shape (batch, length, width). `attention` replaces causal self-attention."""
        projections = self.query_key_value(self.attention_norm(hidden))
        query, key, value = projections.unflatten(2, (3, self.heads, -1)).unbind(2)
        if rotary_embeddings is not None:
            query = _apply_rotary_embeddings(query, rotary_embeddings)
            key = _apply_rotary_embeddings(key, rotary_embeddings)
        if attention is None:
            attention_output = _compute_causal_attention(
                query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            )
        else:
            attention_output = attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
        hidden = hidden + self.dropout(self.attention_out(attention_output.transpose(1, 2).flatten(2)))
        return hidden + self.dropout(self.mlp_out(functional.gelu(self.mlp_in(self.mlp_norm(hidden)))))


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Gpt(nn.Module):
    """A decoder-only transformer with tied input and output embeddings.

    `rotary` applies rotary position embeddings to normalized queries and keys, which converges in far fewer steps.
    """

    def __init__(
        self,
        data_spec: DataSpec,
        layers: Count = 4,
        width: Count = 128,
        heads: Count = 4,
        dropout: BelowOne = 0.0,
        rotary: bool = False,
    ) -> None:
        super().__init__()
        if not data_spec.vocab_size:
            raise InputError(
                f"gpt requires tokens, but the data has vocab_size={data_spec.vocab_size}. Set data.train.type to "
                "`text` or `chat`, with task.type=language_model."
            )
        if width % heads:
            raise InputError(f"width={width} must be divisible by heads={heads}.")
        self.head_size = width // heads
        if rotary and self.head_size % 2:
            raise InputError(
                f"rotary=true requires an even head size, but width={width} and heads={heads} "
                f"result in head size {self.head_size}."
            )
        chat_encoder = data_spec.get_target_encoder(ChatTokens)
        max_length = chat_encoder.max_length if chat_encoder else data_spec.input_shape[0]
        self.tokens = nn.Embedding(data_spec.vocab_size, width)
        self.positions = None if rotary else nn.Embedding(max_length, width)
        self.blocks = nn.ModuleList(GptBlock(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, data_spec.vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        # Residual projections are scaled down, so that the variance of the hidden states does not grow with depth.
        residual_std = _INITIAL_WEIGHT_STD / (2 * layers) ** 0.5
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=residual_std if name.endswith("_out.weight") else _INITIAL_WEIGHT_STD)

    def forward(self, tokens: Tensor, *, cache: CachedAttention | None = None) -> Tensor:
        """Return logits of shape (batch, length, vocab_size). With `cache`, only those of the last token."""
        hidden = self.compute_hidden_states(tokens, cache)
        return self.head(hidden if cache is None else hidden[:, -1:])

    def compute_hidden_states(self, tokens: Tensor, cache: CachedAttention | None = None) -> Tensor:
        """Return the input of the output projection, of shape (batch, length, width)."""
        position_ids = torch.arange(tokens.shape[1], device=tokens.device) if cache is None else cache.position_ids
        hidden = self.tokens(tokens)
        rotary_embeddings = None
        if self.positions is None:
            rotary_embeddings = _compute_rotary_embeddings(position_ids, self.head_size)
        else:
            hidden = hidden + self.positions(position_ids)
        for layer_index, block in enumerate(self.blocks):
            if cache is None:
                hidden = block(hidden, rotary_embeddings)
            else:
                hidden = block(hidden, rotary_embeddings, partial(cache.compute_attention, layer_index))
        return self.norm(hidden)

    def get_output_embeddings(self) -> nn.Linear:
        """Return the output projection, as the method of this name does in transformers."""
        return self.head
