"""Token generators over models with random weights, and an uncached reference for their results."""

import random

import torch
from tiny_language import build_model

from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.data.schema import DataSpec, TensorSpec
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.domains.language.generation.token_generator import TokenGenerator
from trainer_cli.domains.language.models.gpt import Gpt
from trainer_cli.domains.language.task import LanguageModel
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.modes import ModeController

VOCAB_SIZE = 330


def build_token_spec(vocab_size=VOCAB_SIZE, block_size=256):
    tensors = [TensorSpec(name="input", shape=(None, block_size), dtype="int64")]
    return DataSpec(targets={"target": Tokens(vocab_size=vocab_size)}, tensors=tensors)


def build_language_model(name, **config_overrides):
    """Return the built-in `gpt`, its variant `rotary_gpt`, or a model of the transformers family `name`."""
    if name not in ("gpt", "rotary_gpt"):
        return build_model(name, **config_overrides).eval()
    torch.manual_seed(0)
    model = Gpt(build_token_spec(), layers=2, width=32, rotary=name == "rotary_gpt")
    for parameter in model.blocks.parameters():
        torch.nn.init.normal_(parameter, std=0.3)  # With the default initialization, attention has little effect.
    return model.eval()


def build_token_generator(model, precision="fp32", vocab_size=VOCAB_SIZE, **options):
    """Return a generator on the device that `model` is on."""
    group = ProcessGroup(next(model.parameters()).device)
    forward_pass = ForwardPass(ModeController(model), LanguageModel(build_token_spec(vocab_size)), group, precision)
    return TokenGenerator(forward_pass, vocab_size, **options)


def generate_prompts(lengths, prefix_length=0, seed=0):
    """Return random prompts that start with a shared prefix."""
    rng = random.Random(seed)
    prefix = rng.choices(range(2, VOCAB_SIZE), k=prefix_length)
    return [prefix + rng.choices(range(2, VOCAB_SIZE), k=length) for length in lengths]


def compute_reference_log_probabilities(model, completion, temperature=1.0):
    """Return the distribution of each generated token, from one forward pass without a cache."""
    tokens = torch.tensor([completion.prompt_tokens + completion.tokens[:-1]], device=next(model.parameters()).device)
    with torch.no_grad():
        outputs = model(tokens)
    logits = getattr(outputs, "logits", outputs)[0, len(completion.prompt_tokens) - 1 :]
    return (logits.float() / temperature).log_softmax(-1).cpu()


def assert_matches_reference(model, completions, temperature=0.0, tolerance=1e-3):
    """Compare the log-probabilities with the reference. At temperature 0, each token must be the most likely."""
    for completion in completions:
        distributions = compute_reference_log_probabilities(model, completion, temperature or 1.0)
        expected = distributions[range(len(distributions)), completion.tokens]
        torch.testing.assert_close(torch.tensor(completion.log_probabilities), expected, rtol=0, atol=tolerance)
        if not temperature:
            torch.testing.assert_close(expected, distributions.amax(-1), rtol=0, atol=tolerance)


def get_tokens(completions):
    return [completion.tokens for completion in completions]
