"""The routes of a model that generates text. All of them share one running batch."""

from functools import partial
from typing import Annotated, Any

from pydantic import WithJsonSchema

from trainer_cli.data.item_formats import ItemFormat
from trainer_cli.domains.language.chat.conversations import parse_prompt
from trainer_cli.domains.language.generation.stop_strings import parse_stop_strings
from trainer_cli.domains.language.serving.engine import EncodedPrompt, Generation, GenerationEngine
from trainer_cli.domains.language.serving.openai_api import OpenAiApi
from trainer_cli.domains.language.serving.protocol import (
    MESSAGE_SCHEMA,
    RESPONSE_SCHEMA,
    ChatRequest,
    CompletionRequest,
)
from trainer_cli.domains.language.text_prediction import TextPredictor, build_sampling_options, get_last_message_text
from trainer_cli.serving.prediction import Row, build_predict_route
from trainer_cli.serving.routes import Route, ServingContext

_CHAT_PROMPT_SCHEMA = {"type": ["string", "array"], "items": MESSAGE_SCHEMA, "minItems": 1}


def build_routes(context: ServingContext) -> list[Route]:
    """Return `/predict` and OpenAI's completion routes, or none unless the model generates text."""
    predictor = context.model.predictor
    if not isinstance(predictor, TextPredictor):
        return []
    engine = GenerationEngine(context, predictor)
    api = OpenAiApi(engine, context.model_name)
    is_chat_model = predictor.text_generator.template is not None
    item_type: Any = Annotated[Any, WithJsonSchema(_CHAT_PROMPT_SCHEMA)] if is_chat_model else str
    routes = [
        build_predict_route(
            context,
            ItemFormat(item_type, "Hello"),
            [name for name in predictor.option_names if name != "prompt"],
            {"prompt": "", "prediction": ""},
            partial(_predict_rows, engine, context.model.model_context.config.train.seed),
        ),
        Route("/v1/completions", "Continue a text.", api.complete_text, CompletionRequest, RESPONSE_SCHEMA),
    ]
    if is_chat_model:
        summary = "Respond to a conversation."
        routes.append(Route("/v1/chat/completions", summary, api.complete_chat, ChatRequest, RESPONSE_SCHEMA))
    return routes


async def _predict_rows(
    engine: GenerationEngine, default_seed: int, items: list[Any], options: dict[str, Any]
) -> list[Row]:
    """Return the rows that `trainer predict` writes: one for each sample of each prompt."""
    generator = engine.generator
    sample_count = options.get("num_samples", 1)

    def encode_item(item: Any) -> EncodedPrompt:
        return EncodedPrompt(generator.encode_prompt(item, options.get("system")), generator.decode_tokens)

    def prepare_generation() -> tuple[Generation, list[str]]:
        prompts = [
            engine.encode_prompt(partial(encode_item, item), (item, options), "inputs", index)
            for index, item in enumerate(items)
        ]
        generation = engine.create_generation(
            prompts,
            ("max_new_tokens", options.get("max_new_tokens")),
            sample_count,
            build_sampling_options(options, sample_count),
            options.get("seed", default_seed),
            parse_stop_strings(options.get("stop")),
        )
        return generation, [get_last_message_text(parse_prompt(item)) for item in items]

    generation, prompt_texts = await engine.run_encoding(prepare_generation)
    rows = []
    for index, text in enumerate(await engine.generate_texts(generation)):
        item_index, sample_index = divmod(index, sample_count)
        sample_column = {"sample": sample_index} if "num_samples" in options else {}
        rows.append({"id": item_index, **sample_column, "prompt": prompt_texts[item_index], "prediction": text})
    return rows
