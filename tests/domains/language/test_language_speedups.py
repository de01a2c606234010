"""Packing and the chunked loss produce the loss and gradients that transformers computes for the padded batch."""

import pytest
import torch
from helpers import build_test_runner, load_run_weights, run_training
from hypothesis import given
from hypothesis import strategies as st
from tiny_language import FAMILIES, write_chat_config, write_model
from torch.utils._python_dispatch import TorchDispatchMode

from trainer_cli import Hook
from trainer_cli.domains.language.models.families import STANDARD_ATTENTION_FAMILIES
from trainer_cli.domains.language.speedups import loss_packer
from trainer_cli.domains.language.speedups.token_layouts import build_shared_prefix_layout


class ShapeRecorder(TorchDispatchMode):
    """Records the shapes of the embedded tokens, and the maximum number of rows of logits."""

    def __init__(self, vocab_size):
        super().__init__()
        self.vocab_size = vocab_size
        self.token_shapes = []
        self.logit_rows = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is torch.ops.aten.embedding.default:
            self.token_shapes.append(tuple(args[1].shape))
        if function is torch.ops.aten._log_softmax.default and result.shape[-1] == self.vocab_size:
            self.logit_rows = max(self.logit_rows, result.numel() // self.vocab_size)
        return result


def compute_reference_loss(model, batch):
    if isinstance(batch["input"], dict):
        return model(batch["input"]["input_ids"], batch["input"]["attention_mask"], labels=batch["target"]).loss
    tokens = torch.nn.functional.pad(batch["input"], (0, 1))
    return model(tokens, labels=torch.nn.functional.pad(batch["target"], (1, 0), value=-100)).loss


def compare_with_transformers(*settings):
    """Return the speed-ups that stayed enabled, and the recorded shapes."""
    runner = build_test_runner("data.batch_size=12", *settings)
    model = runner.model
    batch = runner.train_dataloader.get_first_batch()
    trainable_parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, parameter in trainable_parameters.items():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    expected = compute_reference_loss(model, batch)
    gradients = torch.autograd.grad(expected, [*trainable_parameters.values()], materialize_grads=True)
    with runner.apply_execution_plan(), ShapeRecorder(model.config.vocab_size) as recorder:
        actual = runner.step.backward(batch, 12)["loss"]
    torch.testing.assert_close(actual, expected)
    for (name, parameter), gradient in zip(trainable_parameters.items(), gradients, strict=True):
        torch.testing.assert_close(parameter.grad, gradient, rtol=1e-3, atol=2e-5, msg=lambda text: f"{name}: {text}")  # noqa: B023
    return runner.plan.speedups, recorder


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match_transformers(family, lora, monkeypatch):
    monkeypatch.setitem(loss_packer._CHUNK_LOGIT_COUNTS, "cpu", 1)
    monkeypatch.setattr(loss_packer, "_MIN_CHUNK_SIZE", 16)
    write_model(family)
    write_chat_config(lora=lora and lora | ({"targets": ["in_proj"]} if family == "mamba" else {}))
    speedups, recorder = compare_with_transformers()
    assert (recorder.token_shapes[0][0] == 1) == (family in STANDARD_ATTENTION_FAMILIES)
    assert (recorder.logit_rows <= 16) == ("chunked_loss" in speedups) == (family != "bart")


def test_every_listed_family_is_tested():
    assert set(STANDARD_ATTENTION_FAMILIES) <= set(FAMILIES)


@pytest.mark.parametrize("setting", ["train.micro_batch_size=5", "train.activation_checkpointing=true"])
def test_packing_composes_with_memory_optimizations(setting):
    write_model()
    write_chat_config(lora={"rank": 2})
    assert compare_with_transformers(setting)[1].token_shapes[0][0] == 1


def test_sliding_window_keeps_the_padded_batch():
    write_model("mistral", sliding_window=5)
    write_chat_config()
    assert compare_with_transformers()[1].token_shapes[0][0] == 12


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=2, max_size=6))
def test_row_contains_each_distinct_prefix_once(sequences):
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
    is_needed = torch.arange(tokens.shape[1]) < torch.tensor(list(map(len, sequences)))[:, None]
    layout = build_shared_prefix_layout(tokens, is_needed, shares_prefixes=True)
    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
    assert len(layout.source_indices) == len(prefixes)
    for sequence, row_indices in zip(sequences, layout.row_indices, strict=True):
        source_indices = layout.source_indices[row_indices[: len(sequence)]]
        assert tokens.flatten()[source_indices].tolist() == sequence
        assert (source_indices % tokens.shape[1]).tolist() == list(range(len(sequence)))


def test_prefixes_are_not_shared_under_dropout():
    write_model(attention_dropout=0.1)
    write_chat_config()
    runner = build_test_runner()
    targets = torch.where(torch.arange(10) < torch.tensor([[10], [5]]), 1, -100)
    batch = {"input": torch.ones(2, 10, dtype=torch.long), "target": targets}
    row_lengths = []
    with runner.apply_execution_plan():
        for is_training in (True, False):
            runner.model.train(is_training)
            row_lengths.append(runner.forward_pass.packer.pack_batch(batch)["row"]["input_ids"].shape[1])
    assert row_lengths == [15, 10]


def test_hooks_receive_padded_shapes_and_results_match_eager():
    class RecordShapes(Hook):
        def before_train_epoch(self, runner):
            if runner.epoch == 1:
                runner.model.model.layers[0].register_forward_hook(
                    lambda _, inputs, __: batch_sizes.append(len(inputs[0]))
                )

        def after_val_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            assert outputs["output"].shape[:2] == data_batch["target"].shape

    batch_sizes = []
    write_model()
    write_chat_config()
    settings = ["optimizer={type: sgd, lr: 0.1}", "hooks.checkpoint=null"]
    hooked_runner = run_training(*settings, hooks={"shapes": RecordShapes()}, save_dir="observed")
    assert set(batch_sizes) == {4}
    optimized_runner = run_training(*settings[:1])
    eager_runner = run_training(*settings[:1], "train.speedups=false", save_dir="eager")
    assert optimized_runner.metrics == pytest.approx(eager_runner.metrics, rel=1e-4) == hooked_runner.metrics
    torch.testing.assert_close(load_run_weights(), load_run_weights("eager"), rtol=1e-3, atol=1e-5)
