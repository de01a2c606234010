"""On a GPU a transformer's step has a few static shapes, never synchronizes, and matches the padded batch."""

import random

import pytest
import torch
import transformers
from execution_helpers import assert_replays_match_eager, get_speedup
from helpers import assert_resumes_exactly, build_test_runner, run_training, write_config, write_rows
from hypothesis import given
from hypothesis import strategies as st
from simulated_cuda import cuda_device, needs_gpu  # noqa: F401
from tiny_language import COLOURS, build_messages, write_chat_config, write_model, write_tokenizer

from trainer_cli.domains.language.speedups import packed_attention, token_layouts

CUDA = "train.device=cuda"
uses_cuda_device = pytest.mark.usefixtures("cuda_device")


def generate_sentence(rng, max_length):
    return " ".join(rng.choices([*COLOURS, *COLOURS.values()], k=rng.randint(1, max_length)))


def write_decoder_config(family="llama", lora=True, chat_count=40):
    rng = random.Random(0)
    write_model(family)
    chats = [build_messages(generate_sentence(rng, 4), generate_sentence(rng, 4)) for _ in range(chat_count)]
    write_chat_config(chats, lora={"rank": 2} if lora else None)


def write_encoder_config(family):
    rng = random.Random(0)
    tokenizer = write_tokenizer()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), pad_token_id=1, **sizes)
    config.update({"intermediate_size": 48, "hidden_dim": 48})
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained("tiny")
    write_rows("texts.csv", [("text", "label"), *((generate_sentence(rng, 6), label) for label in "ab" * 20)])
    write_config(
        train={"save_dir": "run", "num_passes": 2},
        model={"type": "huggingface", "name": "tiny"},
        data={
            "train": {"type": "table", "path": "texts.csv", "target": "label"},
            "batch_size": 4,
            "ops": [{"type": "tokenize", "column": "text", "tokenizer": "tiny"}],
        },
    )


def assert_packed_step_matches_padded_batch(precision):
    runner = build_test_runner(CUDA, f"train.precision={precision}")
    forward_pass = runner.forward_pass
    batch = runner.train_dataloader.get_first_batch()
    parameters = list(runner.model.parameters())
    runner.model.eval()

    def compute_loss_and_gradient(needs_outputs):
        loss, _, _ = forward_pass.compute_losses(batch, needs_outputs=needs_outputs)
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        return loss.item(), torch.cat([gradient.flatten().cpu() for gradient in gradients])

    expected_loss, expected_gradient = compute_loss_and_gradient(needs_outputs=True)
    with runner.apply_execution_plan():
        assert "flat_tokens" in runner.plan.speedups, runner.plan.disabled_reasons
        assert "sequence_offsets" in str(forward_pass.packer.pack_batch(batch))
        loss, gradient = compute_loss_and_gradient(needs_outputs=False)
    tolerance = 1e-4 if precision == "fp32" else 0.1
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


@uses_cuda_device
@pytest.mark.parametrize(("family", "precision"), [("qwen2", "fp32"), ("gpt2", "bf16"), ("gemma3_text", "bf16")])
def test_packed_decoder_matches_padded_batch(family, precision):
    write_decoder_config(family, lora=False, chat_count=8)
    assert_packed_step_matches_padded_batch(precision)


@uses_cuda_device
@pytest.mark.parametrize(
    ("family", "precision"), [("bert", "bf16"), ("distilbert", "fp32"), ("roberta", "fp32"), ("xlm-roberta", "fp32")]
)
def test_packed_encoder_matches_padded_batch(family, precision):
    write_encoder_config(family)
    assert_packed_step_matches_padded_batch(precision)


@uses_cuda_device
@pytest.mark.parametrize(
    "write_files", [write_decoder_config, lambda: write_encoder_config("bert")], ids=["lora", "bert"]
)
def test_step_has_few_shapes_and_does_not_synchronize(write_files):
    write_files()
    runner = build_test_runner(CUDA, "train.precision=bf16", "train.cuda_graph=false", "train.micro_batch_size=2")
    padded_lengths = set()
    packed_lengths = set()
    with runner.apply_execution_plan() as run_step:
        run_step(runner.train_dataloader.get_first_batch(), 4)  # The optimizer creates its state.
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch, global_size, _ in runner.train_dataloader.read_epoch():
                run_step(batch, global_size)
                packed_batch = runner.forward_pass.packer.pack_batch(batch)
                tokens = batch["input"]["input_ids"] if isinstance(batch["input"], dict) else batch["input"]
                padded_lengths.add(tokens.shape[1])
                packed_lengths.add((packed_batch.get("row") or packed_batch["input"])["input_ids"].shape[1])
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len(packed_lengths) <= 2 < len(padded_lengths)


@uses_cuda_device
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(["train.micro_batch_size=auto"], marks=pytest.mark.slow),
        ["train.micro_batch_size=2", "train.activation_checkpointing=true"],
    ],
    ids=["uninterrupted", "split"],
)
def test_lora_bucket_graphs_match_eager_and_resume_exactly(settings):
    write_decoder_config(chat_count=24)
    settings = [CUDA, "train.precision=bf16", "data.val=null", *settings]
    cache = assert_replays_match_eager(*settings, resume_step=7)
    assert cache.replay_count >= 6, cache.disabled_reason


@uses_cuda_device
def test_encoder_bucket_graphs_match_eager_and_resume_exactly():
    write_encoder_config("bert")
    cache = assert_replays_match_eager(CUDA, "train.precision=bf16", "train.num_passes=1", resume_step=5)
    assert cache.replay_count >= 6, cache.disabled_reason


@uses_cuda_device
def test_packing_that_mixes_sequences_is_detected_and_falls_back(cli, monkeypatch):
    def build_single_sequence_keywords(inputs, *args):
        offsets = inputs["sequence_offsets"]
        return build_keywords(inputs | {"sequence_offsets": offsets[-1:] * (offsets > 0)}, *args)

    build_keywords = packed_attention.build_model_keywords
    monkeypatch.setattr(packed_attention, "build_model_keywords", build_single_sequence_keywords)
    write_decoder_config(lora=False, chat_count=8)
    runner = run_training(CUDA, "train.num_steps=1")
    assert "differs from the padded" in runner.plan.disabled_reasons["flat_tokens"]
    assert "the packed loss differs from the padded" in cli("eval", CUDA).err


@pytest.mark.parametrize(
    "write_files",
    [
        pytest.param(write_decoder_config, marks=needs_gpu, id="lora"),
        pytest.param(lambda: write_encoder_config("bert"), marks=needs_gpu, id="bert"),
    ],
)
def test_compiled_blocks_compose_with_graphs_and_resume_exactly(write_files):
    write_files()
    runner = assert_resumes_exactly(CUDA, "train.precision=bf16", "train.compile=true", stops=[7])
    assert "compile" in runner.plan.speedups, runner.plan.disabled_reasons
    assert get_speedup(runner, "compile").compiler.compiled_call_count >= 10
    cache = get_speedup(runner, "cuda_graph").cache
    assert cache.replay_count >= 10, cache.disabled_reason


@given(st.lists(st.integers(0, 700), min_size=1, max_size=6), st.randoms())
def test_bucketed_layout_keeps_every_token_and_target(lengths, rng):
    tokens = torch.arange(len(lengths) * 700).view(-1, 700)
    layout = token_layouts.build_bucketed_layout(torch.arange(700) < torch.tensor(lengths)[:, None], 6)
    row = layout.pack_values(tokens, -1)[0]
    sequences = row.tensor_split(layout.sequence_offsets[1:-1].tolist())
    for index, length in enumerate(lengths):
        assert sequences[index].equal(tokens[index, :length])
    assert len(layout.sequence_offsets) == 8
    assert len(row) - sum(lengths) <= max(64, len(row) / 9)
    is_trained = (row >= 0) & (row % rng.randint(1, 9) == 0)
    target_indices = token_layouts.select_target_bucket(is_trained)
    assert len(target_indices.unique()) == len(target_indices)
    assert is_trained[target_indices].sum() == is_trained.sum()
