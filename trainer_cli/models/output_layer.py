"""Finding the linear layer that computes a model's outputs."""

from torch import nn

from trainer_cli.models.lora import is_adapter_weight


def find_output_layer(model: nn.Module) -> tuple[str, nn.Linear] | None:
    """Return the name and the module of the last `nn.Linear` that is not an adapter, or None if there is none.

    Layers outside `model.base_model` take precedence: XLM-R, among others, registers its head before its encoder.
    """
    layers = [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and not is_adapter_weight(f"{name}.weight")
    ]
    base_model = getattr(model, "base_model", None)
    base_layers = set(base_model.modules()) if isinstance(base_model, nn.Module) else set()
    head_layers = [(name, layer) for name, layer in layers if layer not in base_layers]
    return next(reversed(head_layers or layers), None)
