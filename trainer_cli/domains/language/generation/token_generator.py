"""Generation at the level of tokens: it chooses the decoder, and needs no tokenizer."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from trainer_cli.domains.language.generation.cached_models import CachedModel, build_cached_model
from trainer_cli.domains.language.generation.completion import Completion, ProgressCallback
from trainer_cli.domains.language.generation.general_decoder import GeneralDecoder
from trainer_cli.domains.language.generation.running_batch import RunningBatch
from trainer_cli.domains.language.generation.sampling import SamplingOptions, TokenSampler
from trainer_cli.domains.language.generation.scheduler import Scheduler
from trainer_cli.domains.language.generation.static_decoder import StaticDecoder
from trainer_cli.domains.language.generation.weight_casts import cache_weight_casts
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.errors import InputError
from trainer_cli.utils.randomness import derive_seed


class TokenGenerator:
    """Samples completions of tokenized prompts from the current weights of a model. It is not thread-safe.

    Keep one instance for repeated calls: it reuses its key-value cache and its CUDA graphs.
    """

    def __init__(
        self,
        forward_pass: ForwardPass,
        vocab_size: int,
        *,
        max_length: int | None = None,
        window_length: int | None = None,
        decoder_start_token: int | None = None,
        uncached_batch_size: int = 1,
    ) -> None:
        """Initialize a generator that samples token IDs below `vocab_size`.

        A sequence stops when it exceeds `max_length`. Beyond `window_length`, it continues from its latest tokens.
        An encoder-decoder model has a `decoder_start_token`. A model without a cache recomputes
        `uncached_batch_size` sequences at a time.
        """
        self._forward_pass = forward_pass
        self._max_length = max_length
        self._context_length = window_length or max_length
        self._is_seq2seq = decoder_start_token is not None
        self._sampler = TokenSampler(vocab_size, forward_pass.group.device)
        self._static_decoder: StaticDecoder | None = None
        self._general_decoder = GeneralDecoder(
            forward_pass, self._sampler, uncached_batch_size, window_length, decoder_start_token
        )

    def generate_completions(
        self,
        prompts: Sequence[Sequence[int]],
        seeds: Sequence[int],
        max_new_tokens: int,
        samples_per_prompt: int = 1,
        options: SamplingOptions | None = None,
        end_tokens: Collection[int] = (),
        on_progress: ProgressCallback | None = None,
    ) -> list[Completion]:
        """Return `samples_per_prompt` consecutive completions for each prompt. The default options decode greedily.

        A sample's random numbers depend only on its prompt's entry in `seeds` and on its index among the samples.
        """
        completions = self.create_completions(prompts, seeds, max_new_tokens, samples_per_prompt)
        options = options or SamplingOptions()
        with self._forward_pass.use_evaluation_mode(), cache_weight_casts(self._forward_pass):
            if static_decoder := self._get_static_decoder():
                static_decoder.decode_completions(completions, options, end_tokens, on_progress)
            unfinished_completions = [completion for completion in completions if not completion.is_finished]
            self._general_decoder.decode_completions(unfinished_completions, options, end_tokens, on_progress)
        return completions

    def create_completions(
        self, prompts: Sequence[Sequence[int]], seeds: Sequence[int], max_new_tokens: int, samples_per_prompt: int
    ) -> list[Completion]:
        """Return the empty completions that `generate_completions` would extend. This method is thread-safe."""
        if samples_per_prompt < 1:
            raise InputError(f"samples_per_prompt={samples_per_prompt} must be at least 1.")
        completions = []
        for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
            if not prompt:
                raise InputError(f"prompts[{index}] is empty. A prompt must have at least one token.")
            token_limit = self._get_token_limit(prompt, max_new_tokens)
            prompt_tokens = list(prompt)
            for sample_index in range(samples_per_prompt):
                completions.append(Completion(prompt_tokens, derive_seed(seed, sample_index), token_limit))
        return completions

    @contextmanager
    def open_scheduler(self, end_tokens: Collection[int], max_batch_size: int) -> Iterator[Scheduler]:
        """Yield a scheduler for continuous batching. Nothing else may run or modify the model inside the block."""
        cached_model = self._build_cached_model()
        with self._forward_pass.use_evaluation_mode(), cache_weight_casts(self._forward_pass), ExitStack() as stack:
            running_batch = None
            if cached_model:
                stack.enter_context(cached_model.enable_cached_attention())
                running_batch = RunningBatch(cached_model, self._sampler, end_tokens)
            yield Scheduler(running_batch, self._general_decoder, self._context_length, end_tokens, max_batch_size)

    def _build_cached_model(self) -> CachedModel | None:
        return None if self._is_seq2seq else build_cached_model(self._forward_pass)

    def _get_token_limit(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        if self._max_length is None:
            return max_new_tokens
        decoder_input_length = 1 if self._is_seq2seq else len(prompt)
        return min(max_new_tokens, self._max_length - decoder_input_length + 1)

    def _get_static_decoder(self) -> StaticDecoder | None:
        """Return the static decoder, or None if it does not support the model.

        Support is checked at each call, since user code may have changed the model.
        """
        cached_model = self._build_cached_model()
        if cached_model is None:
            self._static_decoder = None
        elif self._static_decoder is None:
            self._static_decoder = StaticDecoder(cached_model, self._sampler, self._context_length)
        return self._static_decoder


def derive_prompt_seeds(prompts: Sequence[Sequence[int]], seed: int) -> list[int]:
    """Return a seed for each prompt that depends only on `seed`, its tokens, and how often it has occurred before."""
    occurrence_counts: Counter[int] = Counter()
    seeds = []
    for prompt in prompts:
        prompt_key = derive_seed(seed, *prompt)
        seeds.append(derive_seed(prompt_key, occurrence_counts[prompt_key]))
        occurrence_counts[prompt_key] += 1
    return seeds
