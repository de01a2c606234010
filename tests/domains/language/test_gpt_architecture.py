import pytest
import torch
from helpers import assert_resumes_exactly, load_run_weights

from trainer_cli import DataSpec, Model
from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.data.schema import TensorSpec
from trainer_cli.domains.language.models import gpt


def test_tied_embeddings_resume_exactly_and_stay_tied(gpt_config):
    assert_resumes_exactly("hooks.ema={}", stops=(4,))
    weights = load_run_weights("resumed")
    module = Model.load("resumed").module
    module.load_state_dict(weights, strict=True)
    assert module.head.weight is module.tokens.weight
    assert weights["head.weight"].equal(weights["tokens.weight"])


def test_rotary_embedding_is_a_rotation_in_the_complex_plane():
    heads = torch.randn(3, 8, 2, 6)
    real, imaginary = torch.nn.functional.layer_norm(heads, [6]).chunk(2, -1)
    angles = torch.arange(8)[:, None, None] * torch.tensor([1, 0.001**0.5, 0.001])
    expected = torch.complex(real, imaginary) * torch.exp(1j * angles)
    actual = gpt._apply_rotary_embeddings(heads, gpt._compute_rotary_embeddings(torch.arange(8), 6))
    torch.testing.assert_close(actual, torch.cat([expected.real, expected.imag], -1))


@pytest.fixture(params=[False, True], ids=["learned", "rotary"])
def small_gpt(request):
    spec = DataSpec(
        targets={"target": Tokens(vocab_size=9)}, tensors=[TensorSpec(name="input", shape=(None, 8), dtype="int64")]
    )
    return gpt.Gpt(spec, 2, 16, 2, rotary=request.param)


@pytest.mark.parametrize("uses_bf16", [False, True])
def test_gpt_attention_is_causal(small_gpt, uses_bf16):
    tokens = torch.randint(8, (3, 8))
    with torch.autocast("cpu", torch.bfloat16, enabled=uses_bf16):
        logits = small_gpt(tokens)
        changed_logits = small_gpt(tokens.index_fill(1, torch.tensor([5]), 8))
    assert logits[:, :5].equal(changed_logits[:, :5])
    assert not logits[:, 6].allclose(changed_logits[:, 6])


def test_gpt_logits_in_bf16_are_close_to_fp32(small_gpt):
    tokens = torch.randint(8, (3, 8))
    with torch.autocast("cpu", torch.bfloat16):
        bf16_logits = small_gpt(tokens).float()
    torch.testing.assert_close(bf16_logits, small_gpt(tokens), atol=0.01, rtol=0.05)
