"""A served language model, through OpenAI's own client."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from helpers import REPOSITORY_ROOT, run_training, wait_until
from serving_helpers import predict_with_cli, run_server
from tiny_language import build_messages, write_chat_config, write_jsonl, write_model

from trainer_cli.domains.language.generation.running_batch import RunningBatch

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }};{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ '<|head|><|eot|>' if m.role == 'assistant' else '' }}{{ m.content }}"  # Like Qwen3's empty reasoning.
    "{% for call in m.tool_calls or [] %}<turn>{{ call.function.name }}{{ call.function.arguments | tojson }}</turn>"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "look", "description": "see"}}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": 7}}}
SKY_MESSAGES = build_messages("what colour is sky?")
GRASS_MESSAGES = build_messages("what colour is grass?")
NON_TERMINATING_MESSAGES = build_messages("sky")  # Its response never ends.


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Return a run that has memorized a few responses, one of which is a tool call."""
    with contextlib.chdir(tmp_path_factory.mktemp("chat")):
        write_model(template=TEMPLATE, initializer_range=0.05, max_position_embeddings=4096)
        write_chat_config(max_length=64)
        tool_turns = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "blue"}]
        rows = [
            {"messages": build_messages("what colour is sky?", "it is blue.")},
            {"messages": build_messages("what colour is grass?", "it is green é.")},
            {"messages": build_messages("sky", " blue" * 80)},
            {"messages": [*SKY_MESSAGES, *tool_turns, {"role": "assistant", "content": "it is blue."}], "tools": TOOLS},
        ]
        write_jsonl(rows)
        run_training("train.num_passes=1", "data.repeat=90", "data.val=null")
        return Path("run").resolve()


@pytest.fixture(scope="module")
def server(run_directory):
    with run_server(run_directory, max_tokens=4000) as running_server:
        yield running_server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as openai_client:
        yield openai_client


def create_chat(client, messages, **options):
    return client.chat.completions.create(model="run", messages=messages, **options)


def test_models_lists_the_served_model(client):
    assert [model.id for model in client.models.list()] == ["run"]


def test_model_is_retrieved_by_name(client):
    assert client.models.retrieve("run").id == "run"


def test_zero_top_p_selects_the_most_likely_token(client):
    assert create_chat(client, SKY_MESSAGES, top_p=0, temperature=2).choices[0].message.content == "it is blue."


def test_chat_response_has_text_finish_reason_and_usage(client, server):
    response = create_chat(client, SKY_MESSAGES)
    generator = server.model.predictor.text_generator
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == ("it is blue.", "stop")
    assert response.usage.prompt_tokens == len(generator.encode_prompt(SKY_MESSAGES))
    expected_tokens = generator.template.tokenizer.tokenize("<|head|><|eot|>it is blue.<|im_end|>")
    assert response.usage.completion_tokens == len(expected_tokens)


def test_stream_has_complete_characters_and_ends_with_usage(client):
    *chunks, usage_chunk = create_chat(client, GRASS_MESSAGES, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "it is green é."
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert len(chunks) > 3
    assert usage_chunk.usage == create_chat(client, GRASS_MESSAGES).usage


def test_max_tokens_finishes_with_length(client):
    response = create_chat(client, SKY_MESSAGES, max_completion_tokens=2)
    assert (response.choices[0].finish_reason, response.usage.completion_tokens) == ("length", 2)


def test_stop_string_is_never_streamed(client):
    chunks = create_chat(client, SKY_MESSAGES, stop="s bl", stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "it i"


def test_seeded_samples_equal_those_of_trainer_predict(cli, client, server, run_directory):
    flags = ["--prompt=what is it?", "--num-samples=3", "--temperature=2", "--seed=5", "--max-new-tokens=6"]
    expected_rows = [row | {"id": 0} for row in predict_with_cli(cli, *flags, location=run_directory)]
    response = create_chat(client, build_messages("what is it?"), n=3, temperature=2, seed=5, max_tokens=6)
    assert [choice.message.content for choice in response.choices] == [row["prediction"] for row in expected_rows]
    assert server.predict(["what is it?"], num_samples=3, temperature=2, seed=5, max_new_tokens=6) == expected_rows


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_text_completion_applies_no_template(client):
    prompt = "<|im_start|>user\nwhat colour is sky?<|im_end|><|im_start|>assistant\nit is"
    assert client.completions.create(model="run", prompt=prompt).choices[0].text == " blue."


def test_tool_call_is_returned_and_its_result_is_accepted(client):
    choice = create_chat(client, SKY_MESSAGES, tools=TOOLS).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("look", {"at": 7})
    messages = [*SKY_MESSAGES, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "blue"}]
    assert create_chat(client, messages, tools=TOOLS).choices[0].message.content == "it is blue."


def test_streamed_tool_call_is_not_content(client):
    with client.chat.completions.stream(model="run", messages=SKY_MESSAGES, tools=TOOLS) as stream:
        message = stream.get_final_completion().choices[0].message
    assert not message.content
    assert [call.function.name for call in message.tool_calls] == ["look"]


def test_truncated_tool_call_is_returned_as_content(client):
    choice = create_chat(client, SKY_MESSAGES, tools=TOOLS, max_tokens=4).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.startswith("<turn>")


def test_tool_choice_forces_the_start_of_a_call(client):
    response = create_chat(client, GRASS_MESSAGES, tools=TOOLS, tool_choice=TOOLS[0], max_tokens=1)
    assert response.choices[0].message.content.startswith("<turn>look")


def test_tool_choice_none_returns_text(client):
    assert (
        create_chat(client, SKY_MESSAGES, tools=TOOLS, tool_choice="none").choices[0].message.content == "it is blue."
    )


@pytest.mark.parametrize(
    ("options", "status", "parameter"),
    [
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
            400,
            "messages[0]",
        ),
        ({"messages": [*SKY_MESSAGES, {"role": "narrator", "content": "x"}]}, 400, "messages[1]"),
        ({"temperature": -1}, 400, "temperature"),
        ({"frequency_penalty": 0.5}, 400, "frequency_penalty"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"max_tokens": 4000}, 413, "max_tokens"),
        ({"messages": build_messages("x" * 4000)}, 413, "messages"),
    ],
)
def test_invalid_request_names_its_parameter(client, options, status, parameter):
    with pytest.raises(openai.APIStatusError) as error:
        create_chat(client, **{"messages": SKY_MESSAGES} | options)
    assert (error.value.status_code, error.value.param) == (status, parameter)


@pytest.fixture
def batch_sizes(monkeypatch):
    """Return a list that receives the size of each decode step. Steps are slowed to a large model's speed."""
    sizes = []
    run_step = RunningBatch.run_step

    def record_step(batch):
        sizes.append(len(batch.jobs))
        threading.Event().wait(0.005)
        run_step(batch)

    monkeypatch.setattr(RunningBatch, "run_step", record_step)
    return sizes


def test_requests_join_a_running_batch(client, batch_sizes):
    with (
        create_chat(client, NON_TERMINATING_MESSAGES, max_tokens=3000, stream=True) as stream,
        ThreadPoolExecutor() as executor,
    ):
        next(stream)
        responses = list(executor.map(lambda messages: create_chat(client, messages), [SKY_MESSAGES, GRASS_MESSAGES]))
    assert [response.choices[0].message.content for response in responses] == ["it is blue.", "it is green é."]
    assert max(batch_sizes) > 1


@pytest.mark.parametrize("is_streamed", [True, False])
def test_disconnected_client_stops_its_generation(client, server, batch_sizes, is_streamed):
    if is_streamed:
        with create_chat(client, NON_TERMINATING_MESSAGES, max_tokens=3000, stream=True) as stream:
            next(stream)
    else:
        with pytest.raises(openai.APITimeoutError):
            create_chat(client, NON_TERMINATING_MESSAGES, max_tokens=3000, timeout=0.1)
    wait_until(lambda: server.read_metric("trainer_requests_in_flight") == 0)
    create_chat(client, SKY_MESSAGES)
    assert batch_sizes[-1] == 1
    assert len(batch_sizes) < 3000


def test_failed_step_is_a_500_and_later_requests_succeed(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RunningBatch, "run_step", lambda batch: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            create_chat(client, SKY_MESSAGES)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(create_chat(client, SKY_MESSAGES, stream=True))
    assert create_chat(client, SKY_MESSAGES).choices[0].message.content == "it is blue."


def test_text_model_completes_beyond_its_block_size_like_trainer_predict(cli):
    location = REPOSITORY_ROOT / "tests/format_2/gpt/run"
    (expected_row,) = predict_with_cli(cli, "--prompt=The", "--max-new-tokens=40", "--top-k=5", location=location)
    with run_server(location) as text_server:
        assert text_server.predict(["The"], max_new_tokens=40, top_k=5) == [expected_row]
        assert "POST /v1/completions" in text_server.post_invalid({}, 404, "/v1/chat/completions")["message"]
