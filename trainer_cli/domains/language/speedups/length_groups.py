"""The `length_groups` speed-up: an encoder that cannot be packed runs on groups of texts of similar length."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.data.batch import Batch
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.domains.language.models import families
from trainer_cli.domains.language.speedups.encoder_calls import find_text_encoder, parse_encoder_call
from trainer_cli.domains.language.speedups.packer_speedup import PackerSpeedup
from trainer_cli.execution import allowlist
from trainer_cli.models.backbone import group_by_length
from trainer_cli.utils.capabilities import Capability, has_capability

# In these families, right padding has no effect on the hidden states of the other tokens.
PADDING_INDEPENDENT_FAMILIES = (
    *("albert", "bert", "camembert", "deberta-v2", "distilbert", "electra", "modernbert", "mpnet", "roberta"),
    *("t5", "xlm-roberta", "gemma3_text", "llama", "mistral", "qwen2", "qwen3"),
)
_MAX_PADDING_COUNTS = {"cpu": 256, "cuda": 8192}  # This many padding tokens cost as much as another call.
_LIBRARY_PREFIXES = ("torch.nn.modules.", "transformers.", "peft.tuners.lora.")


class LengthGroups(PackerSpeedup):
    """Calls the encoder once for each group. As the run's `BatchPacker`, it excludes all batches from CUDA graphs."""

    reads_on_host = True

    def why_not(self) -> str | None:
        encoder = find_text_encoder(self.model)
        if encoder is None or not allowlist.is_pure_task(self.workload.forward_pass.task):
            return "it applies to a text encoder from transformers, with a built-in task"
        if "flat_tokens" in self.plan.speedups:
            return "flat_tokens removes all padding"
        if (family := families.get_model_family(encoder)) not in PADDING_INDEPENDENT_FAMILIES:
            return f"the model's family ({family}) has not been tested with it"
        if not _has_only_library_modules(self.model):
            return "the model has hooks or custom layers"
        return allowlist.check_override_support()

    def prepare(self) -> None:
        self.workload.forward_pass.packer = self

    def create_forward_context(self) -> AbstractContextManager[None]:
        return group_encoder_calls(self.model)

    def pack_batch(self, batch: Batch) -> None:
        """Select the default path, since the groups differ between batches."""

    def compute_losses(self, packed_batch: Batch) -> None:
        """Select the default path."""


def group_encoder_calls(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which the encoder of `model` runs on length groups, if it supports that."""
    encoder = find_text_encoder(model)
    is_supported = encoder is not None and families.get_model_family(encoder) in PADDING_INDEPENDENT_FAMILIES
    if encoder is None or not (is_supported and _has_only_library_modules(model)):
        return nullcontext()
    return allowlist.override_calls({encoder: partial(_call_in_groups, encoder)})


def _has_only_library_modules(model: nn.Module) -> bool:
    return all(
        allowlist.has_no_hooks(module)
        and (type(module).__module__.startswith(_LIBRARY_PREFIXES) or has_capability(type(module), Capability.BUILT_IN))
        for module in model.modules()
    )


def _call_in_groups(encoder: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    host_inputs = parse_encoder_call(args, kwargs)
    if host_inputs is None:
        return encoder._call_impl(*args, **kwargs)
    device = kwargs["attention_mask"].device
    lengths, order = (host_inputs["attention_mask"] != 0).sum(1).sort(stable=True)
    group_outputs = []
    for group, length in group_by_length(lengths.tolist(), _MAX_PADDING_COUNTS[device.type], math.inf):
        inputs = {name: copy_to_device(tensor[order[group], :length], device) for name, tensor in host_inputs.items()}
        group_outputs.append(encoder._call_impl(**inputs))
    inverse_order = copy_to_device(order.argsort(), device)
    width = host_inputs["input_ids"].shape[1]

    def concatenate_groups(name: str) -> Tensor:
        tensors = [outputs[name] for outputs in group_outputs]
        if name == "last_hidden_state":
            tensors = [functional.pad(tensor, (0, 0, 0, width - tensor.shape[1])) for tensor in tensors]
        return torch.cat(tensors).index_select(0, inverse_order)

    names = [name for name in ("last_hidden_state", "pooler_output") if name in group_outputs[0]]
    return type(group_outputs[0])(**{name: concatenate_groups(name) for name in names})
