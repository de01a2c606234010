"""The thread that generates the completions of all requests, and its asynchronous interface."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from prometheus_client import Counter

from trainer_cli.data.item_formats import FieldError, LimitError
from trainer_cli.domains.language.generation.completion import Completion
from trainer_cli.domains.language.generation.running_batch import GenerationJob
from trainer_cli.domains.language.generation.sampling import SamplingOptions
from trainer_cli.domains.language.generation.scheduler import Scheduler
from trainer_cli.domains.language.generation.stop_strings import TextStreamer
from trainer_cli.domains.language.generation.token_generator import derive_prompt_seeds
from trainer_cli.domains.language.text_prediction import TextPredictor
from trainer_cli.errors import InputError
from trainer_cli.serving.routes import ServingContext

T = TypeVar("T")

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
_MAX_CHARACTERS_PER_TOKEN = 64


class EncodedPrompt(NamedTuple):
    """A prompt's tokens, and the function that converts the tokens generated after them to text."""

    tokens: list[int]
    decode: Callable[[list[int]], str]


class Fragment(NamedTuple):
    """New text of the completion at `completion_index`. Each completion has exactly one final fragment."""

    completion_index: int
    text: str
    is_final: bool


@dataclass(frozen=True)
class Generation:
    """The work of one request. `completions` has an equal number of consecutive samples for each of `prompts`."""

    prompts: list[EncodedPrompt]
    completions: list[Completion]
    options: SamplingOptions
    stop_strings: Sequence[str]


class GenerationEngine:
    """Runs a `Scheduler` in a worker thread, until the context's exit stack is closed."""

    def __init__(self, context: ServingContext, predictor: TextPredictor) -> None:
        self.generator = predictor.text_generator
        self._predictor = predictor
        self._settings = context.settings
        self._batch_size = context.metrics.batch_size
        self._generated_tokens = Counter(
            "trainer_generated_tokens", "Tokens generated for all requests.", registry=context.metrics.registry
        )
        self._jobs: queue.SimpleQueue[GenerationJob | None] = queue.SimpleQueue()
        self._encoding_thread = context.exit_stack.enter_context(ThreadPoolExecutor(1, "prompt-encoder"))
        startup_future: Future[None] = Future()
        worker = threading.Thread(target=self._run_worker, args=(startup_future,), name="generation", daemon=True)
        worker.start()
        context.exit_stack.callback(worker.join)
        context.exit_stack.callback(self._jobs.put, None)
        startup_future.result()

    def _run_worker(self, startup_future: Future[None]) -> None:
        open_scheduler = self.generator.token_generator.open_scheduler
        try:
            with (
                self._predictor.apply_speedups(),
                open_scheduler(self.generator.end_tokens, self._settings.max_batch_size) as scheduler,
            ):
                startup_future.set_result(None)
                while self._receive_jobs(scheduler):
                    for batch_size in scheduler.run_step():
                        self._batch_size.observe(batch_size)
                        self._generated_tokens.inc(batch_size)
        except Exception as error:
            if startup_future.done():
                raise
            startup_future.set_exception(error)

    def _receive_jobs(self, scheduler: Scheduler) -> bool:
        """Pass new jobs to `scheduler`, and wait for one if it is idle. Return False once the server has stopped."""
        while scheduler.is_idle or not self._jobs.empty():
            job = self._jobs.get()
            if job is None:
                return False
            scheduler.add_job(job)
        return True

    async def run_encoding(self, encode_input: Callable[[], T]) -> T:
        """Call `encode_input` in the one thread that renders templates and tokenizes."""
        return await asyncio.get_running_loop().run_in_executor(self._encoding_thread, encode_input)

    def encode_prompt(
        self, encode_input: Callable[[], EncodedPrompt], raw_prompt: object, *location: str | int
    ) -> EncodedPrompt:
        """Return `encode()`. Raise a `FieldError` at `location` if the prompt is invalid or exceeds `--max-tokens`."""
        max_tokens = self._settings.max_tokens
        limit_clause = f"and the limit for a prompt with its completion is --max-tokens={max_tokens}"
        character_count = len(str(raw_prompt))
        if character_count > max(max_tokens * _MAX_CHARACTERS_PER_TOKEN, 2**16):  # Tokenizing it would be slow.
            raise LimitError(f"The prompt has {character_count:,} characters, {limit_clause}.", *location)
        try:
            prompt = encode_input()
        except InputError as error:
            raise FieldError(f"The prompt cannot be used: {format_prompt_error(error)}", *location) from None
        if not prompt.tokens:
            raise FieldError(f"The prompt has no tokens; got {raw_prompt!r:.80}.", *location)
        if len(prompt.tokens) >= max_tokens:
            raise LimitError(f"The prompt has {len(prompt.tokens):,} tokens, {limit_clause}.", *location)
        return prompt

    def create_generation(
        self,
        prompts: list[EncodedPrompt],
        token_limit: tuple[str, int | None],
        sample_count: int,
        options: SamplingOptions,
        seed: int,
        stop_strings: Sequence[str],
    ) -> Generation:
        """Return the empty completions that `trainer predict` would extend. Raise `LimitError` above a server limit.

        `token_limit` is the name and the value of the request's limit on new tokens.
        """
        settings = self._settings
        if len(prompts) * sample_count > settings.max_rows:
            completion_count = len(prompts) * sample_count
            raise LimitError(
                f"The request has {completion_count:,} completions, and the limit is --max-rows={settings.max_rows}."
            )
        if len(stop_strings) > MAX_STOP_STRINGS or any(len(string) > MAX_STOP_LENGTH for string in stop_strings):
            raise LimitError(
                f"The limit is {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters, but `stop` has "
                f"{len(stop_strings)} of up to {max(map(len, stop_strings)):,}.",
                "stop",
            )
        limit_name, max_new_tokens = token_limit
        token_lists = [prompt.tokens for prompt in prompts]
        prompt_length = max(map(len, token_lists))
        if max_new_tokens and prompt_length + max_new_tokens > settings.max_tokens:
            raise LimitError(
                f"{max_new_tokens:,} new tokens after a prompt of {prompt_length:,} exceed the limit of "
                f"--max-tokens={settings.max_tokens}.",
                limit_name,
            )
        completions = self.generator.token_generator.create_completions(
            token_lists,
            derive_prompt_seeds(token_lists, seed),
            max_new_tokens or self.generator.default_max_new_tokens,
            sample_count,
        )
        for completion in completions:
            completion.max_new_tokens = min(
                completion.max_new_tokens, settings.max_tokens - len(completion.prompt_tokens)
            )
        return Generation(prompts, completions, options, stop_strings)

    async def stream_fragments(self, generation: Generation, is_incremental: bool) -> AsyncGenerator[Fragment, None]:
        """Generate, and yield the text: in one fragment for each completion unless `is_incremental`.

        Closing the iterator cancels the completions that are not finished.
        """
        results: asyncio.Queue[Fragment | Exception] = asyncio.Queue()
        send_result = partial(_put_threadsafe, asyncio.get_running_loop(), results)
        completions = generation.completions
        sample_count = len(completions) // len(generation.prompts)
        try:
            for index, completion in enumerate(completions):
                decode_tokens = generation.prompts[index // sample_count].decode
                streamer = TextStreamer(decode_tokens, generation.stop_strings, self.generator.is_partial_prefix)
                needs_each_token = is_incremental or bool(generation.stop_strings)
                on_token = partial(_send_new_text, index, completion, streamer, needs_each_token, send_result)
                self._jobs.put(GenerationJob(completion, generation.options, on_token, send_result))
            unfinished_count = len(completions)
            while unfinished_count:
                result = await results.get()
                if isinstance(result, Exception):
                    raise result
                unfinished_count -= result.is_final
                yield result
        finally:
            for completion in completions:
                completion.max_new_tokens = 0

    async def generate_texts(self, generation: Generation) -> list[str]:
        """Generate, and return the text of each completion."""
        texts = [""] * len(generation.completions)
        async with aclosing(self.stream_fragments(generation, is_incremental=False)) as fragments:
            async for fragment in fragments:
                texts[fragment.completion_index] += fragment.text
        return texts


def format_prompt_error(error: InputError) -> str:
    """Return the message of `error` without its hint about the options of a training source."""
    return str(error).partition(" To train without it")[0]


def _put_threadsafe(loop: asyncio.AbstractEventLoop, results: asyncio.Queue[T], result: T) -> None:
    with suppress(RuntimeError):  # The loop has closed.
        loop.call_soon_threadsafe(results.put_nowait, result)


def _send_new_text(
    index: int,
    completion: Completion,
    streamer: TextStreamer,
    needs_each_token: bool,
    send_result: Callable[[Fragment | Exception], None],
) -> None:
    if not (needs_each_token or completion.is_finished):
        return
    try:
        text = streamer.update(completion.content_tokens, completion.is_finished)
    except Exception as error:
        completion.max_new_tokens = 0
        send_result(error)
        return
    if streamer.has_stopped:
        completion.text_before_stop = streamer.text
    if text or completion.is_finished:
        send_result(Fragment(index, text, completion.is_finished))
