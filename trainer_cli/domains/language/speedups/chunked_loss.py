"""The speed-up that computes a language model's loss without the logits of the full batch."""

from typing import Any

from torch import nn

from trainer_cli.domains.language.models import families
from trainer_cli.domains.language.models.gpt import Gpt
from trainer_cli.domains.language.post_training.completion_task import CompletionTask
from trainer_cli.domains.language.speedups.completion_packing import CompletionPacker
from trainer_cli.domains.language.speedups.loss_packer import LanguageLossPacker
from trainer_cli.domains.language.speedups.packer_speedup import PackerSpeedup
from trainer_cli.domains.language.task import LanguageModel
from trainer_cli.execution import allowlist
from trainer_cli.execution.speedup import Workload
from trainer_cli.models.token_rows import HeadRowAdapter
from trainer_cli.utils.capabilities import Capability, has_capability

_MIN_GPT_VOCABULARY_SIZE = 4096  # Below this, the logits are no larger than a block's activations.


class ChunkedLoss(PackerSpeedup):
    """Installs a `LanguageLossPacker`."""

    def why_not(self) -> str | None:
        if type(self.model) is Gpt and (
            self.plan.device != "cuda" or self.model.head.out_features < _MIN_GPT_VOCABULARY_SIZE
        ):
            return f"for `gpt` it needs a GPU and a vocabulary of at least {_MIN_GPT_VOCABULARY_SIZE:,} tokens"
        return _find_unsupported_reason(self.workload) or allowlist.check_override_support()

    def prepare(self) -> None:
        forward_pass = self.workload.forward_pass
        packer_class = CompletionPacker if isinstance(forward_pass.task, CompletionTask) else LanguageLossPacker
        forward_pass.packer = packer_class(self.workload, self._is_applicable, self.step_aside)

    def _is_applicable(self) -> bool:
        return self.is_enabled and not _find_unsupported_reason(self.workload)


def _find_unsupported_reason(workload: Workload) -> str | None:
    """Return the reason that the current model or task does not support a chunked loss, or None."""
    model: Any = workload.forward_pass.model
    task = workload.forward_pass.task
    is_completion_task = isinstance(task, CompletionTask) and has_capability(type(task), Capability.BUILT_IN)
    is_supported_model = type(model) is Gpt or families.is_transformers_model(model)
    if not ((type(task) is LanguageModel or is_completion_task) and is_supported_model):
        return "it applies to the built-in language tasks, with `gpt` or a model from transformers"
    if type(task) is LanguageModel and not (task.has_default_cross_entropy and allowlist.has_no_hooks(task.criterion)):
        return "task.loss is not the default cross-entropy"
    head = model.get_output_embeddings()
    projection = head.base_layer if type(head) is HeadRowAdapter and allowlist.has_no_hooks(head.base_layer) else head
    if type(projection) is not nn.Linear:
        return f"the output projection is a {type(head).__name__}, not an nn.Linear"
    is_sharded = type(model).__module__.startswith("torch.distributed.")  # Then its hooks are FSDP's.
    if not allowlist.has_no_hooks(head) or not (is_sharded or allowlist.has_no_hooks(model)):
        return "a hook on the model or its output projection needs the logits"
    return None
