"""OpenAI's `POST /v1/embeddings`, for `trainer serve`."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, create_model

from trainer_cli.data.item_formats import FieldError
from trainer_cli.domains.language.embedding.tokens import get_embedding_tokens
from trainer_cli.inference.prediction.embedder import convert_to_array
from trainer_cli.serving.batching import DynamicBatcher
from trainer_cli.serving.routes import RequestBody, Route, ServingContext

_EMBEDDING_SCHEMA = {
    "type": "object",
    "properties": {"index": {"type": "integer"}, "embedding": {"type": ["array", "string"]}},
}
_RESPONSE_SCHEMA = {
    "type": "object",
    "properties": {
        "model": {"type": "string"},
        "data": {"type": "array", "items": _EMBEDDING_SCHEMA},
        "usage": {"type": "object"},
    },
}


def build_routes(context: ServingContext) -> list[Route]:
    """Return the route of an embedding model, or none for another model."""
    model = context.model
    encoder = get_embedding_tokens(model.model_context.data.spec)
    if encoder is None:
        return []
    embedder = model.predictor.embedder_type(model)

    def embed_texts(texts: list[str], options: dict[str, Any]) -> list[tuple[np.ndarray, int]]:
        """Return each text's embedding and its number of tokens."""
        results: list[tuple[np.ndarray, int]] = []
        with model.lock:
            for batch, embeddings in embedder.iterate_embeddings(embedder.encode_items(texts, options)):
                token_counts = batch["input"]["attention_mask"].sum(1).tolist()
                results += zip(convert_to_array(embeddings), token_counts, strict=True)
        return results

    batcher = DynamicBatcher(context, embed_texts, "input")

    async def handle_request(body: Any) -> dict[str, Any]:
        results = await batcher.compute_results(body.input, {"prompt_name": body.prompt_name})
        size = len(results[0][0])
        if body.dimensions not in (None, size):
            raise FieldError(f"The model's embeddings have {size} dimensions; got {body.dimensions}.", "dimensions")
        data = [
            {"object": "embedding", "index": index, "embedding": _encode_embedding(embedding, body.encoding_format)}
            for index, (embedding, _) in enumerate(results)
        ]
        token_count = sum(item_token_count for _, item_token_count in results)
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        return {"object": "list", "data": data, "model": context.model_name, "usage": usage}

    input_type: Any = Annotated[context.build_rows_type(str), BeforeValidator(_wrap_single_text)]
    format_type: Any = Literal["float", "base64"] | None
    prompt_name_type: Any = Literal[tuple(encoder.prompts)]
    body_type = create_model(
        "EmbeddingRequest",
        __base__=RequestBody,
        input=(input_type, Field(description="A text, or a list of texts.")),
        model=(str | None, None),
        encoding_format=(format_type, None),
        dimensions=(int | None, None),
        user=(str | None, None),
        prompt_name=(prompt_name_type | None, Field(None, description="The model's prompt to put before each text.")),
    )
    return [Route("/v1/embeddings", "Embed texts.", handle_request, body_type, _RESPONSE_SCHEMA)]


def _wrap_single_text(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _encode_embedding(embedding: np.ndarray, encoding_format: str | None) -> str | list[float]:
    if encoding_format == "base64":
        return base64.b64encode(embedding.astype("<f4").tobytes()).decode()
    return embedding.tolist()
