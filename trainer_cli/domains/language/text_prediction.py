"""Predicting with a language model: completions for each prompt."""

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from trainer_cli.builders.dry_run import DryRunResult
from trainer_cli.builders.planning import build_plan
from trainer_cli.data.sources.paths import find_files, get_format_suffix
from trainer_cli.data.tables.raw_table import TABLE_SUFFIXES
from trainer_cli.domains.language.chat.base_source import TemplatedSource
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.generation.sampling import SamplingOptions
from trainer_cli.domains.language.generation.stop_strings import parse_stop_strings
from trainer_cli.domains.language.generation.text_generator import TextGenerator
from trainer_cli.domains.language.generation.token_generator import derive_prompt_seeds
from trainer_cli.domains.language.prompt_lines import read_prompt_lines
from trainer_cli.errors import InputError
from trainer_cli.execution.selection import select_speedups
from trainer_cli.execution.speedup import Workload
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.prediction.predictor import PredictionRequest, Predictor, append_input_columns
from trainer_cli.inference.prediction.writers import Columns
from trainer_cli.inference.session import get_inference_batch_size
from trainer_cli.storage.transfers import download_if_remote
from trainer_cli.utils.log import format_count, log

_COMPLETIONS_PER_CHUNK = 512  # Prompts are sorted by length within a chunk.
_SAMPLING_OPTION_NAMES = ("temperature", "top_k", "top_p")


class TextPredictor(Predictor):
    """Generates text. An item is a prompt: a string, or for a chat model a list of messages."""

    option_names = ("prompt", "max_new_tokens", *_SAMPLING_OPTION_NAMES, "seed", "stop", "system", "num_samples")

    def __init__(self, model: LoadedModel) -> None:
        super().__init__(model)
        context = model.model_context
        self.text_generator = TextGenerator(context.forward_pass, context.data.spec, get_inference_batch_size(context))

    def iterate_item_predictions(self, items: Sequence[Any], options: Mapping[str, Any]) -> Iterator[Columns]:
        """Yield each prompt's completion or, with `num_samples`, the list of its completions."""
        samples = self._generate_texts(list(items), options)
        yield {"prediction": [texts if "num_samples" in options else texts[0] for texts in samples]}

    def iterate_file_predictions(self, request: PredictionRequest) -> Iterator[Columns]:
        prompts, prompt_texts, input_columns = self._read_prompts(request)
        for index, texts in enumerate(self._generate_texts(prompts, request.options)):
            columns: Columns = {"id": [index] * len(texts)}
            if "num_samples" in request.options:
                columns["sample"] = list(range(len(texts)))
            columns |= {"prompt": [prompt_texts[index]] * len(texts), "prediction": texts}
            kept_columns = {name: [values[index]] * len(texts) for name, values in input_columns.items()}
            yield append_input_columns(columns, kept_columns)

    def write_output(self, request: PredictionRequest) -> None:
        if request.output_path and request.output_path.suffix.lower() == ".npy":
            raise InputError(f"Generated text requires a .csv or .jsonl output; got {request.output_path}.")
        if "prompt" in request.options and request.output_path is None and "num_samples" not in request.options:
            self._stream_completion(request.options)
        else:
            super().write_output(request)

    def _stream_completion(self, options: Mapping[str, Any]) -> None:
        """Print the completion as it is generated. Plain text is preceded by the prompt that it continues."""
        prefix = "" if self.text_generator.template else options["prompt"]

        def print_text(text: str) -> None:
            nonlocal prefix
            sys.stdout.write(prefix + text)
            sys.stdout.flush()
            prefix = ""

        for _ in self._generate_texts([options["prompt"]], options, print_text):
            print_text("\n")

    def _read_prompts(self, request: PredictionRequest) -> tuple[list[Any], list[str], Columns]:
        """Return the prompts, the text that identifies each in the output, and the columns of `--keep`."""
        prompt = request.options.get("prompt")
        path = request.input_path and download_if_remote(request.input_path)
        if self.text_generator.template and prompt is None and (request.split or (path and _is_table(path))):
            return self._read_conversations(path, request)
        if request.keep_columns:
            raise InputError(
                f"--keep {','.join(request.keep_columns)} requires a table of conversations as input, but these "
                "prompts are not in a table."
            )
        prompts = _read_lines(path) if prompt is None else [prompt]
        return prompts, prompts, {}

    def _read_conversations(
        self, path: Path | None, request: PredictionRequest
    ) -> tuple[list[Any], list[str], Columns]:
        if path:
            source_config = self.model.get_source_config_for_path(path)
        else:
            source_config = self.model.get_source_config_for_split(request.split or "")
        source = self.model.model_context.data.build_source(source_config, "input")
        if not isinstance(source, TemplatedSource):
            raise InputError(
                f"The source '{source_config.type}' cannot read prompts. Pass a text file with one prompt per line."
            )
        prompts, input_columns = source.read_prompts(list(request.keep_columns))
        return prompts, list(map(get_last_message_text, prompts)), input_columns

    def _generate_texts(
        self, prompts: Sequence[Any], options: Mapping[str, Any], on_text: Callable[[str], None] | None = None
    ) -> Iterator[list[str]]:
        """Yield each prompt's completions, in order. All prompts are validated before the first one is completed."""
        generator = self.text_generator
        max_new_tokens = options.get("max_new_tokens")
        sample_count = options.get("num_samples", 1)
        if not isinstance(sample_count, int) or sample_count < 1:
            raise InputError(f"num_samples={sample_count!r} must be an integer that is at least 1.")
        sampling_options = build_sampling_options(options, sample_count)
        stop_strings = parse_stop_strings(options.get("stop"))
        encoded_prompts = []
        for prompt_number, prompt in enumerate(prompts, 1):
            try:
                encoded_prompts.append(generator.encode_prompt(prompt, options.get("system")))
            except InputError as error:
                subject = f"Prompt {prompt_number}" if len(prompts) > 1 else "The prompt"
                raise InputError(f"{subject} cannot be used: {error}") from None
        window_length = generator.window_length
        if window_length and (long_prompt_count := sum(len(tokens) > window_length for tokens in encoded_prompts)):
            log.warning(
                f"The model reads only the last {window_length:,} tokens (data.train.block_size) of "
                f"{format_count(long_prompt_count, 'longer prompt')}."
            )
        seeds = derive_prompt_seeds(encoded_prompts, options.get("seed", self.model.model_context.config.train.seed))
        truncated_count = 0
        chunk_size = math.ceil(_COMPLETIONS_PER_CHUNK / sample_count)
        for start in range(0, len(encoded_prompts), chunk_size):
            chunk = slice(start, start + chunk_size)
            with self.apply_speedups() if len(encoded_prompts) * sample_count > 1 else nullcontext():
                completions = generator.generate_completions(
                    encoded_prompts[chunk],
                    max_new_tokens,
                    sample_count,
                    sampling_options,
                    seeds[chunk],
                    on_text,
                    stop_strings,
                )
            truncated_count += sum(completion.is_truncated for completion in completions)
            texts = list(map(generator.decode_completion, completions))
            yield from (texts[offset : offset + sample_count] for offset in range(0, len(texts), sample_count))
        if generator.template and truncated_count and max_new_tokens is None:
            log.warning(
                f"Truncated {format_count(truncated_count, 'response')} that did not end within the model's context or "
                f"--max-new-tokens={generator.default_max_new_tokens}."
            )

    def apply_speedups(self) -> ExitStack:
        """Apply the speed-ups for batched generation, until the returned stack is closed."""
        config = self.model.model_context.config
        plan = build_plan(config, self.forward_pass, DryRunResult(), 1)
        workload = Workload(config.train, self.forward_pass, plan, {}, is_generating=True)
        with ExitStack() as stack:
            for speedup in select_speedups(workload, may_change_process=False):
                stack.enter_context(speedup.enter_run_context())
            return stack.pop_all()


def build_sampling_options(options: Mapping[str, Any], sample_count: int) -> SamplingOptions:
    """Return the options. The temperature defaults to 1 if greedy decoding would make another option meaningless."""
    sampling_options = {name: options[name] for name in _SAMPLING_OPTION_NAMES if name in options}
    if sampling_options or sample_count > 1:
        sampling_options.setdefault("temperature", 1.0)
    return SamplingOptions(**sampling_options)


def get_last_message_text(conversation: Conversation) -> str:
    """Return the text that identifies a prompt in the column `prompt`."""
    return conversation.messages[-1]["content"] if conversation.messages else ""


def _is_table(path: Path) -> bool:
    return any(get_format_suffix(file) in TABLE_SUFFIXES for file in find_files(path))


def _read_lines(path: Path | None) -> list[str]:
    if path is None:
        raise InputError("A language model needs --prompt, or a file of prompts as --input, but neither is set.")
    return read_prompt_lines(path)
