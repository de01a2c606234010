"""Packing and length groups leave the outputs and gradients of any head on an encoder unchanged."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from tiny_encoders import build_encoder_config

from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.domains.language.embedding.model import HEAD_CONFIG_KEY, TextEmbedder, select_encoder_class
from trainer_cli.domains.language.speedups import length_groups
from trainer_cli.domains.language.speedups.encoder_packing import EncoderPacker
from trainer_cli.domains.language.speedups.packed_attention import install_packed_attention
from trainer_cli.domains.language.speedups.row_packing import RowPacker
from trainer_cli.tasks.model_call import extract_logits

LENGTHS = torch.tensor([9, 2, 5, 9, 1, 5])
IS_TOKEN = torch.arange(9) < LENGTHS[:, None]


def build_model(family, head):
    config = build_encoder_config(family)
    torch.manual_seed(0)
    if head != "embedding":
        return getattr(transformers, f"AutoModelFor{head}Classification").from_config(config)
    config.update({HEAD_CONFIG_KEY: {"pooling_modes": ["mean", "lasttoken"], "layers": []}, "use_cache": False})
    return TextEmbedder(select_encoder_class(config).from_config(config))


def compute_outputs_and_gradient(model, mask=IS_TOKEN):
    """Return `((outputs, gradient), embedded_token_count)`."""
    generator = torch.Generator().manual_seed(0)
    inputs = {"input_ids": torch.randint(2, 70, mask.shape, generator=generator).where(mask, 1)}
    if model.config.model_type == "bert" and not isinstance(model, TextEmbedder):
        inputs["token_type_ids"] = torch.randint(2, mask.shape, generator=generator)
    weight = model.get_input_embeddings().weight
    embedding = [module for module in model.modules() if getattr(module, "weight", None) is weight][-1]
    token_counts = []
    embedding.forward = lambda ids: token_counts.append(ids.numel()) or type(embedding).forward(embedding, ids)
    outputs = extract_logits(model(**inputs, attention_mask=mask.long()))
    del embedding.forward
    outputs = outputs[mask] if outputs.ndim == 3 else outputs
    (gradient,) = torch.autograd.grad(outputs.sin().sum(), weight)
    return (outputs, gradient), sum(token_counts)


def build_packer(model):
    forward_pass = SimpleNamespace(model=model, group=ProcessGroup(torch.device("cpu")), autocast_dtype=None)
    row_packer = RowPacker(SimpleNamespace(forward_pass=forward_pass, loaders={}))
    row_packer.can_pack = lambda: True
    return EncoderPacker(forward_pass, row_packer)


@pytest.mark.parametrize("head", ["embedding", "Sequence", "Token"])
@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "xlm-roberta"])
def test_packed_encoder_equals_padded_one_without_padding_tokens(family, head):
    model = build_model(family, head)
    expected, _ = compute_outputs_and_gradient(model)
    with install_packed_attention(), build_packer(model).override_encoder():
        actual, token_count = compute_outputs_and_gradient(model)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert token_count == LENGTHS.sum()


def test_packed_attention_drops_weights_at_the_configured_rate():
    zeros = torch.zeros(1, 2, 201, 201)
    torch.manual_seed(0)
    with install_packed_attention():
        compute_attention = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
        one_hot_values = torch.eye(201).expand_as(zeros)
        weights, _ = compute_attention(
            None, zeros, zeros, one_hot_values, None, run_shapes=[(1, 201)], dropout=0.2, scaling=1.0
        )
    assert (weights == 0).float().mean() == pytest.approx(0.2, abs=0.005)
    assert weights.max() == pytest.approx(1 / 201 / 0.8, rel=1e-4)


def test_left_padded_batch_is_not_packed():
    model = build_model("bert", "Token")
    with install_packed_attention(), build_packer(model).override_encoder():
        assert compute_outputs_and_gradient(model, IS_TOKEN.flip(1))[1] == IS_TOKEN.numel()


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, "embedding") for family in length_groups.PADDING_INDEPENDENT_FAMILIES),
        *[("mpnet", "Sequence"), ("deberta-v2", "Sequence"), ("qwen3", "Sequence"), ("modernbert", "Token")],
    ],
)
def test_length_groups_equal_padded_batch(family, head, monkeypatch):
    monkeypatch.setitem(length_groups._MAX_PADDING_COUNTS, "cpu", 1)
    model = build_model(family, head)
    expected, _ = compute_outputs_and_gradient(model)
    with length_groups.group_encoder_calls(model):
        actual, token_count = compute_outputs_and_gradient(model)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    assert token_count == LENGTHS.sum() + 1
