"""The LoRA layer for the fused weights of experts. Importing this module imports peft."""

from typing import Any

from peft.tuners.lora.layer import ParamWrapper


class ExpertAdapter(ParamWrapper):
    """peft's `ParamWrapper` without its writes to the frozen parameter, which break activation checkpointing."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters or self.merged:
            return super().forward(*args, **kwargs)
        parameters = self.get_base_layer()._parameters
        frozen_weight = parameters[self.parameter_name]
        parameters[self.parameter_name] = sum(map(self.get_delta_weight, self.active_adapters), frozen_weight)
        try:
            return self.base_layer(*args, **kwargs)
        finally:
            parameters[self.parameter_name] = frozen_weight


def replace_expert_adapters(model: Any) -> None:
    """Make each of peft's parameter wrappers in `model` an `ExpertAdapter`."""
    for module in model.modules():
        if type(module) is ParamWrapper:
            module.__class__ = ExpertAdapter
