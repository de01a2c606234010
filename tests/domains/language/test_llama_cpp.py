"""GGUF exports in a real llama.cpp: the same token ids, prompts, probabilities, stop tokens and completions."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from gguf_models import FAMILIES, SAMPLE_TEXTS, build_chats, write_family
from helpers import run_training
from llama_server import EXACT_FLAGS, LlamaClient, run_llama_server
from preference_data import write_preference_config
from tiny_language import COLOURS, build_messages, write_chat_config

from trainer_cli import Model
from trainer_cli.domains.language.chat.conversations import Conversation, parse_prompt
from trainer_cli.domains.language.generation.text_generator import TextGenerator

pytestmark = pytest.mark.llama_cpp

PROMPTS = [chat[:1] for chat in build_chats()]
LORA = {"rank": 8, "alpha": 16}


class Deployment(NamedTuple):
    model: Model
    generator: TextGenerator
    client: LlamaClient
    tokenizer: transformers.PreTrainedTokenizerBase


def train_model(*overrides):
    run_training("train.num_passes=25", "data.batch_size=6", "data.val=null", *overrides)
    return Model.load("run")


@contextlib.contextmanager
def deploy_model(model, dtype="f32", flags=EXACT_FLAGS):
    model.export("model.gguf", dtype=dtype)
    generator = TextGenerator(model._forward_pass, model._data.spec)
    with run_llama_server("model.gguf", *flags) as client:
        yield Deployment(model, generator, client, transformers.AutoTokenizer.from_pretrained("tiny"))


@pytest.fixture(scope="module", params=FAMILIES)
def deployment(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(directory), pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("TRAINER_CACHE_DIR", str(directory / "cache"))
            write_family(request.param, LORA)
            result = stack.enter_context(deploy_model(train_model()))
        yield result


def assert_same_responses(deployment):
    choices = [deployment.client.complete_chat(messages, max_tokens=30) for messages in PROMPTS]
    actual = [choice["message"]["content"].strip() for choice in choices]
    assert actual == [text.strip() for text in deployment.model.predict_raw(PROMPTS, max_new_tokens=30)]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}


def assert_same_probabilities(deployment, tolerance=5e-3):
    """Compare next-token log-probabilities for a prompt longer than the sliding windows and original RoPE contexts."""
    vocab_size = deployment.generator.template.encoder.vocab_size
    tokens = torch.randint(vocab_size, (1, 100), generator=torch.Generator().manual_seed(0))
    expected = deployment.model.predict(tokens)[0, -1, :vocab_size].log_softmax(-1)
    response = deployment.client.complete_prompt(tokens[0].tolist(), n_predict=4, n_probs=50, grammar="root ::= [a-z]+")
    entries = response["completion_probabilities"][0]["top_logprobs"]
    actual = torch.tensor([entry["logprob"] for entry in entries])
    torch.testing.assert_close(actual, expected[[entry["id"] for entry in entries]], rtol=0, atol=tolerance)


def test_text_has_same_token_ids(deployment):
    # As in a chat prompt, the text follows a special token.
    for text in SAMPLE_TEXTS:
        prefixed_text = f"{deployment.tokenizer.eos_token} {text}"
        expected = deployment.tokenizer.encode(prefixed_text, add_special_tokens=False)
        assert deployment.client.tokenize_text(prefixed_text) == expected


def test_conversation_has_same_prompt_tokens(deployment):
    conversations = [PROMPTS[0], build_messages(*SAMPLE_TEXTS[:3])]
    if "System role not supported" not in deployment.tokenizer.chat_template:
        conversations.append(build_messages("hello", system="be brief"))
    for messages in conversations:
        assert deployment.client.tokenize_chat(messages) == deployment.generator.encode_prompt(parse_prompt(messages))


def test_next_token_has_same_probabilities(deployment):
    assert_same_probabilities(deployment)


def test_each_stop_token_ends_generation(deployment):
    for token in deployment.generator.end_tokens:
        response = deployment.client.complete_prompt("hello", n_predict=3, logit_bias=[[token, 1000]])
        assert (response["tokens"], response["stop_type"]) == ([token], "eos")


def test_greedy_responses_are_the_same(deployment):
    assert_same_responses(deployment)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 0.03), ("bf16", 0.15), ("q8_0", 0.3)])
@pytest.mark.parametrize("family", ["llama3", "qwen3_5", "gemma3"])
def test_low_precision_weights_produce_same_responses_with_default_server_flags(
    family, dtype, tolerance, shared_directory
):
    shared_directory(f"llama_cpp_{family}", lambda: (write_family(family), train_model()))
    with deploy_model(Model.load("run"), dtype, flags=()) as deployment:
        assert_same_responses(deployment)
        assert_same_probabilities(deployment, tolerance)


def test_stop_tokens_with_unknown_names_end_generation():
    tokenizer = write_family("llama3")
    stop_tokens = tokenizer.convert_tokens_to_ids(list("wxyz"))
    transformers.GenerationConfig(eos_token_id=stop_tokens).save_pretrained("tiny")
    with deploy_model(Model.from_config("trainer.yaml")) as deployment:
        assert len(deployment.generator.end_tokens) == 6
        test_each_stop_token_ends_generation(deployment)


def test_adapter_on_tied_head_is_merged():
    write_family("gemma3", LORA | {"targets": ["q_proj", "lm_head"]})
    with deploy_model(train_model("train.num_passes=3")) as deployment:
        assert_same_probabilities(deployment)


@pytest.mark.parametrize("family", ["llama2", "llama3", "gemma"])
def test_plain_template_produces_same_prompt_tokens(family):
    write_family(family)
    with deploy_model(Model.from_config("trainer.yaml", ["data.train.template=plain"])) as deployment:
        test_conversation_has_same_prompt_tokens(deployment)


@pytest.mark.parametrize("family", ["llama2", "llama3"])
def test_text_model_produces_same_continuation(family):
    write_family(family)
    Path("story.txt").write_text("the sky is blue and the grass is green. " * 30)
    model = train_model("data.train={type: text, path: story.txt, block_size: 16}", "train.num_passes=5")
    with deploy_model(model) as deployment:
        assert deployment.client.tokenize_text("the sky", add_special=True) == deployment.generator.encode_prompt(
            "the sky"
        )
        actual = deployment.client.complete_prompt("the sky", n_predict=10)["content"]
    assert actual.strip() == model.generate("the sky", max_new_tokens=10).strip()


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma4"])
def test_tools_produce_same_prompt_tokens(family):
    write_family(family, max_position_embeddings=4096)
    parameters = {"type": "object", "properties": {"noun": {"type": "string", "description": "A thing"}}}
    tools = [{"type": "function", "function": {"name": "get_colour", "description": "Look", "parameters": parameters}}]
    with deploy_model(Model.from_config("trainer.yaml")) as deployment:
        expected = deployment.generator.encode_prompt(Conversation(PROMPTS[0], tools))
        assert deployment.client.tokenize_chat(PROMPTS[0], tools=tools) == expected


def test_template_with_generation_tags_and_pad_token_produces_same_prompt_tokens():
    write_family("gemma")
    Path("template.jinja").write_text(
        "{% for m in messages %}{{ pad_token + m.role }}: {% generation %}{{ m.content }}{% endgeneration %}"
        "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}{{ pad_token }}assistant: {% endif %}"
    )
    with deploy_model(Model.from_config("trainer.yaml", ["data.train.template=template.jinja"])) as deployment:
        test_conversation_has_same_prompt_tokens(deployment)


def test_dpo_model_has_same_prompts_and_probabilities():
    write_family("qwen3")
    write_preference_config(lora=LORA)
    run_training()
    with deploy_model(Model.load("run")) as deployment:
        test_conversation_has_same_prompt_tokens(deployment)
        assert_same_probabilities(deployment)


@pytest.mark.parametrize(("quantization", "tolerance"), [("nf4", 0.1), ("int8", 0.3)])
@pytest.mark.parametrize("family", ["llama3", "gemma2"])
def test_adapters_of_quantized_base_produce_same_responses(family, quantization, tolerance):
    write_family(family, LORA)
    with deploy_model(train_model(f"model.quantization={quantization}")) as deployment:
        assert_same_responses(deployment)
        assert_same_probabilities(deployment, tolerance)


@pytest.mark.parametrize("family", ["llama3", "mistral", "gemma2", "gemma4"])
def test_dora_model_prints_its_new_special_tokens(family):
    write_family(family)
    tokens = [f"<{colour}>" for colour in COLOURS.values()]  # More tokens than embedding padding rows.
    chats = [[*prompt, {"role": "assistant", "content": token}] for prompt, token in zip(PROMPTS, tokens, strict=True)]
    write_chat_config(chats, LORA | {"options": {"use_dora": True}})
    unscaled_rows = "optimizer.groups=[{match: '*lora_tokens*'}]"  # The tests' learning rate is already high.
    with deploy_model(train_model(f"model.special_tokens={tokens}", unscaled_rows)) as deployment:
        assert_same_probabilities(deployment)
        assert_same_responses(deployment)
        assert deployment.client.complete_chat(PROMPTS[0])["message"]["content"].strip() in tokens
