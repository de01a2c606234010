"""Measuring by how much the logits of an exported transformers model are from those of the live model."""

import torch
from torch import Tensor, nn

from trainer_cli.data.batch import Batch, map_tensors
from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.domains.language.chat.conversations import parse_prompt
from trainer_cli.domains.language.embedding.model import TextEmbedder
from trainer_cli.domains.language.generation.text_generator import TextGenerator
from trainer_cli.domains.language.models.families import get_context_length
from trainer_cli.errors import RunError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.signature import build_example_batch
from trainer_cli.tasks.model_call import call_model, extract_logits

_FP32_TOLERANCE = 1e-3  # For the largest difference, relative to the largest logit.
_ROUNDED_TOLERANCE = 0.2  # For the means, since rounding can route a single token to another expert.
_PROBE_PROMPT = "Explain in a few sentences why the sea is salty."
_PROBE_COMPLETION = (
    "Rain is slightly acidic, so it dissolves minerals from the rocks that it falls on. Rivers carry those minerals "
    "to the sea, where the water evaporates and leaves them behind. After millions of years, a litre of seawater "
    "contains about 35 grams of salt, most of which is sodium chloride."
)


def measure_logit_distance(model: LoadedModel, exported_module: nn.Module, is_rounded: bool) -> str:
    """Return a phrase that states by how much the logits of `exported_module`, on the CPU, are from those of `model`.

    `is_rounded` indicates that the export's weights have fewer than 32 bits. Raises `RunError` if rounding does not
    explain the difference.
    """
    forward_pass = model.model_context.forward_pass
    batch = _build_probe_batch(model)
    device_batch = map_tensors(lambda tensor: tensor.to(forward_pass.group.device), batch)
    with forward_pass.use_evaluation_mode():
        expected_logits = extract_logits(call_model(forward_pass.model, device_batch))
        actual_logits = extract_logits(call_model(exported_module.eval(), batch)).float()
    is_rounded |= expected_logits.dtype != torch.float32
    expected_logits = expected_logits.float().cpu()
    differences = (expected_logits - actual_logits).abs()
    reduce_errors = Tensor.mean if is_rounded else Tensor.amax
    tolerance = (_ROUNDED_TOLERANCE if is_rounded else _FP32_TOLERANCE) * max(
        1.0, reduce_errors(expected_logits.abs()).item()
    )
    difference = reduce_errors(differences).item()
    if not difference <= tolerance:
        hint = "" if actual_logits.isfinite().all() else " Values above 65,504 overflow in f16; use --dtype bf16."
        raise RunError(
            f"The exported model's logits differ from the original model's by {difference:.3g} (tolerance "
            f"{tolerance:.3g}), so it was not written.{hint}"
        )
    output_name = "embeddings" if isinstance(forward_pass.model, TextEmbedder) else "logits"
    distance = f"{output_name} differ by at most {differences.max().item():.2g}"
    if expected_logits.ndim == 3 and model.model_context.data.spec.vocab_size:
        return f"{distance}, {_format_token_distance(expected_logits.flatten(0, 1), actual_logits.flatten(0, 1))}"
    return distance


def _build_probe_batch(model: LoadedModel) -> Batch:
    """Return a fixed text for a decoder-only language model, and otherwise seeded random inputs."""
    forward_pass = model.model_context.forward_pass
    spec = model.model_context.data.spec
    encoder = spec.get_target_encoder(Tokens)
    if not (encoder and encoder.is_text) or len(spec.tensors) > 1:  # An encoder-decoder, or a reward model.
        return build_example_batch(spec, spec.tensors, 2)
    tokenizer = encoder.build_text_tokenizer()
    template = TextGenerator(forward_pass, spec).template
    prompt = template.encode_prompt(parse_prompt(_PROBE_PROMPT)) if template else []
    tokens = [*prompt, *tokenizer.encode(_PROBE_COMPLETION).tolist()]
    return {"input": torch.tensor([tokens[: get_context_length(forward_pass.model)]])}


def _format_token_distance(expected_logits: Tensor, actual_logits: Tensor) -> str:
    expected = expected_logits.double().log_softmax(-1)
    actual = actual_logits.double().log_softmax(-1)
    kl_divergence = (expected.exp() * (expected - actual)).sum(-1).mean().clamp(min=0).item()
    match_count = int((expected.argmax(-1) == actual.argmax(-1)).sum())
    return (
        f"the mean KL divergence is {kl_divergence:.2g}, and the likeliest token is the same at {match_count} of "
        f"{len(expected)} positions"
    )
