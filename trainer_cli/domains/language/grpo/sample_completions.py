"""The `sample_completions` hook."""

from typing import Any

from trainer_cli.config.schema import Count
from trainer_cli.domains.language.grpo.task import Grpo
from trainer_cli.domains.language.sample_answers import format_single_line
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN)
class SampleCompletions(Hook):
    """Log the best and the worst completion of `count` training prompts, at the first step and `every_steps`.

    It is enabled by default for the task `grpo`.
    """

    observes_only = True
    main_process_only = True

    def __init__(self, count: Count = 2, every_steps: Count = 20) -> None:
        self.count = count
        self.every_steps = every_steps

    def check_run(self, runner: Runner) -> None:
        if not isinstance(runner.task, Grpo):
            raise InputError(f"This hook requires task.type=grpo, but the task is {type(runner.task).__name__}.")

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        task = runner.task
        assert isinstance(task, Grpo)
        if runner.iter and not self.every_n_train_iters(runner, self.every_steps):
            return
        paragraphs = []
        for group in task.latest_groups[: self.count]:
            prompt = group.record.conversation.messages[-1]["content"]
            rewards = task.compute_total_rewards(group)
            indices = dict.fromkeys([rewards.argmax(), rewards.argmin()])
            lines = [f"Reward {rewards[index]:.4g}: {group.texts[index]}" for index in indices]
            paragraphs.append("\n".join([prompt, *lines]))
            runner.logger.info("\n    ".join([f"  {format_single_line(prompt)}", *map(format_single_line, lines)]))
        runner.log_text("sample completions", "\n\n".join(paragraphs))
