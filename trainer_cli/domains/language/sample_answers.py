"""The `sample_answers` hook."""

import textwrap
from functools import cached_property
from typing import Any, NamedTuple

from trainer_cli.config.schema import Count
from trainer_cli.data.batch import Batch, extract_sample
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.domains.language.generation.text_generator import TextGenerator
from trainer_cli.domains.language.post_training.preference_task import PreferenceTask
from trainer_cli.domains.language.preferences.rows import LABEL_KEY
from trainer_cli.domains.language.task import LanguageModel
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.log import escape_unprintable

_CANDIDATE_SAMPLE_COUNT = 32
_MAX_LOGGED_CHARACTERS = 200


class _SamplePrompt(NamedTuple):
    tokens: list[int]
    text: str
    reference_response: str = ""


@declare_capabilities(Capability.BUILT_IN)
class SampleAnswers(Hook):
    """Log a language model's responses at each validation: to `prompts`, or to `count` validation prompts.

    It is enabled by default for the `chat` and `preference` sources.
    """

    observes_only = True

    def __init__(self, count: Count = 3, prompts: list[str] | None = None, max_new_tokens: Count = 64) -> None:
        self.count = count
        self.prompts = prompts
        self.max_new_tokens = max_new_tokens
        self._generator: TextGenerator | None = None

    def before_run(self, runner: Runner) -> None:
        if isinstance(runner.task, LanguageModel | PreferenceTask):
            self._generator = TextGenerator(runner.forward_pass, runner.task.spec)
            self._loader = runner.val_dataloader

    def check_run(self, runner: Runner) -> None:
        if self.prompts and not (isinstance(runner.task, LanguageModel | PreferenceTask) and runner.val_dataloader):
            raise InputError(
                f"prompts={self.prompts} requires task.type=language_model, dpo or kto, and validation data."
            )

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if not (self._generator and self._sample_prompts):
            return
        prompt_tokens = [prompt.tokens for prompt in self._sample_prompts]
        completions = self._generator.generate_completions(prompt_tokens, self.max_new_tokens)
        paragraphs = []
        for prompt, completion in zip(self._sample_prompts, completions, strict=True):
            response = self._generator.decode_completion(completion)
            lines = [prompt.text, f"Model: {response}"]
            if prompt.reference_response:
                lines.append(f"Data:  {prompt.reference_response}")
            paragraphs.append("\n".join(lines))
            is_long = len(prompt.text) > _MAX_LOGGED_CHARACTERS
            prompt_suffix = f"...{prompt.text[3 - _MAX_LOGGED_CHARACTERS :]}" if is_long else prompt.text
            runner.logger.info(f"  {format_single_line(prompt_suffix)}\n    -> {format_single_line(response)}")
        runner.log_text("sample answers", "\n\n".join(paragraphs))

    @cached_property
    def _sample_prompts(self) -> list[_SamplePrompt]:
        assert self._generator and self._loader
        template = self._generator.template
        if self.prompts or not template:
            return [_SamplePrompt(self._generator.encode_prompt(text), text) for text in self.prompts or ()]
        responses = _extract_first_responses(self._loader.get_first_batch(_CANDIDATE_SAMPLE_COUNT))
        stride = max(1, len(responses) // self.count)
        sample_prompts = []
        for prompt, response in list(responses.items())[::stride][: self.count]:
            content_tokens = response[:-1] if response[-1] in template.end_tokens else response
            prompt_text = template.extract_prompt_text(list(prompt))
            sample_prompts.append(_SamplePrompt(list(prompt), prompt_text, template.decode(content_tokens)))
        return sample_prompts


def _extract_first_responses(batch: Batch) -> dict[tuple[int, ...], list[int]]:
    """Map the tokens of each distinct first prompt in `batch` to the tokens of its response."""
    responses: dict[tuple[int, ...], list[int]] = {}
    for row in range(len(batch["id"])):
        sample = extract_sample(batch, row)
        if LABEL_KEY in sample:  # It has an axis of candidates, of which a desirable one comes first.
            if not sample[LABEL_KEY][0]:
                continue
            sample = {name: sample[name][0] for name in ("input", "target")}
        inputs = sample["input"]
        targets = [*sample["target"].tolist(), IGNORED_TARGET]
        start = next(index for index, token in enumerate(targets) if token != IGNORED_TARGET)
        if start == 0 and not isinstance(inputs, dict):  # A block of plain text in a mixture has no prompt.
            continue
        prompt = inputs["input_ids"][inputs["attention_mask"] > 0] if isinstance(inputs, dict) else inputs[: start + 1]
        responses.setdefault(tuple(prompt.tolist()), targets[start : targets.index(IGNORED_TARGET, start)])
    return responses


def format_single_line(text: str) -> str:
    return escape_unprintable(textwrap.shorten(text, _MAX_LOGGED_CHARACTERS, placeholder=" ..."))
