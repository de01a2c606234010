"""Stop strings, system messages, seeds and several samples, in `trainer predict` and `Model.generate`."""

import csv

import pytest
from helpers import predict_columns, run_training, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_language import TEMPLATES, build_messages, write_chat_config, write_model
from tokenizers import Tokenizer, decoders, models
from vendor_templates import build_vendor_template

from trainer_cli import Model
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.template import build_chat_template
from trainer_cli.domains.language.generation.stop_strings import TextStreamer
from trainer_cli.errors import InputError


@pytest.fixture
def model(shared_directory):
    def save_untrained_model():
        write_model()
        write_chat_config()
        run_training("train.max_steps=1", "optimizer.lr=0")

    shared_directory("untrained_chat_run", save_untrained_model)
    return Model.load("run")


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text("abé😀", max_size=12), st.text("abé", min_size=1, max_size=3))
def test_streamed_fragments_join_to_text_before_stop_string(text, stop_string):
    tokens = list(text.encode())
    streamer = TextStreamer(lambda values: bytes(values).decode(errors="replace"), [stop_string])
    fragments = [
        streamer.update(tokens[:token_count], token_count == len(tokens)) for token_count in range(len(tokens) + 1)
    ]
    assert "".join(fragments) == text.partition(stop_string)[0]
    assert streamer.has_stopped == (stop_string in text)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gptoss", "glm4_7", "smollm3"])
@pytest.mark.parametrize(("stop_strings", "expected"), [([], "<b>Noon\nor six"), (["\n"], "<b>Noon")])
def test_streamed_response_excludes_the_prefix_of_the_template(name, stop_strings, expected):
    template = build_vendor_template(name)
    [example] = template.build_examples(Conversation(build_messages("When?", "<b>Noon\nor six")), 10_000)
    tokens = example.tokens[example.is_trained.index(True) : -1]
    streamer = TextStreamer(template.decode, stop_strings, template.is_partial_prefix)
    fragments = [streamer.update(tokens[:count], count == len(tokens)) for count in range(1, len(tokens) + 1)]
    assert "".join(fragments) == expected
    assert "N" in fragments


def test_continuation_keeps_its_leading_space_and_streams_fallback_bytes():
    pieces = ["</s>", "▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    encoder = ChatTokens(
        vocab_size=len(pieces),
        definition=backend.to_str(),
        template=TEMPLATES["no_end_token"][0],
        special_tokens={"eos_token": "</s>"},
        max_length=100,
    )
    template = build_chat_template(encoder)
    for text in ("▁a\n😀", "😀é"):
        tokens = backend.encode(text).ids
        streamer = TextStreamer(template.decode_continuation)
        fragments = [streamer.update(tokens[:count], count == len(tokens)) for count in range(1, len(tokens) + 1)]
        assert "".join(fragments) == text.replace("▁", " ")


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_stop_strings_truncate_each_completion_of_a_batch(family):
    write_model(family)
    write_chat_config()
    model = Model.from_config("trainer.yaml")
    options = {"max_new_tokens": 12, "temperature": 3.0}
    texts = model.predict_raw(["sky?", "grass?", "snow?"], **options)
    stop_string = next(character for character in texts[0][2:] if character.isascii())
    expected = [text.partition(stop_string)[0] for text in texts]
    assert model.predict_raw(["sky?", "grass?", "snow?"], stop=[stop_string, "absent"], **options) == expected


def test_stop_string_ends_decoding(model):
    stop_string = next(character for character in model.generate("sky?", 6) if character.isascii())
    calls = []
    model.module.model.embed_tokens.register_forward_hook(lambda *_: calls.append(None))
    model.generate("sky?", 100, stop=stop_string)
    assert len(calls) <= 7


def test_cli_flags_match_generate_keyword_arguments(cli, model):
    text = model.generate("sky?", 12, seed=5, top_p=0.9, system="be brief")
    stop_string = next(character for character in text[2:] if character.isalnum())
    flags = ["--max-new-tokens=12", "--seed=5", "--top-p=0.9", "--system=be brief", "--stop=absent"]
    output = cli("predict", "--prompt=sky?", *flags, "--stop", stop_string).out
    assert output == text.partition(stop_string)[0] + "\n"


def test_system_option_equals_system_message(model):
    expected = model.generate(build_messages("sky?", system="be brief"), 6)
    assert model.generate("sky?", 6, system="be brief") == expected
    assert model.generate("sky?", 6) != expected


@pytest.mark.parametrize("options", [{"top_k": 50}, {"top_p": 0.9}, {"num_samples": 2}])
def test_sampling_option_implies_temperature_of_one(model, options):
    assert model.generate("sky?", 6, **options) == model.generate("sky?", 6, 1.0, **options)


def test_each_sample_gets_a_row(cli, model):
    write_rows("new.csv", [("prompt", "key"), ("sky?", "a"), ("snow?", "b")])
    columns = predict_columns(cli, "new.csv", "--num-samples=2", "--max-new-tokens=6", "--keep=key")
    assert list(zip(columns["id"], columns["sample"], columns["key"], strict=True)) == [
        (0, 0, "a"),
        (0, 1, "a"),
        (1, 0, "b"),
        (1, 1, "b"),
    ]
    assert columns["prediction"][2:] == model.generate("snow?", 6, num_samples=2)
    assert len(set(columns["prediction"])) == 4


def test_samples_of_one_prompt_are_printed_as_csv(cli, model):
    output = cli("predict", "--prompt=sky?", "--num-samples=3", "--max-new-tokens=1", "--top-k=1").out
    assert [row["sample"] for row in csv.DictReader(output.splitlines(keepends=True))] == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop": ""}, "stop='' must be a non-empty string"),
        ({"stop": [3]}, r"stop=\[3\] must be"),
        ({"num_samples": 0}, "num_samples=0 must be"),
        ({"system": "be verbose"}, "conflicts with system='be verbose'"),
    ],
)
def test_invalid_option_is_rejected(model, options, message):
    with pytest.raises(InputError, match=message):
        model.generate(build_messages("sky?", system="be brief"), 2, **options)
