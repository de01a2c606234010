"""A pretrained image model with a new head."""

from torch import Tensor, nn

from trainer_cli.config.schema import BelowOne
from trainer_cli.data.head_spec import HeadSpec, get_output_size
from trainer_cli.data.schema import DataSpec
from trainer_cli.models.backbone import ImageBackbone
from trainer_cli.models.image_inputs import get_image_shape
from trainer_cli.models.pretrained import Architecture
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Pretrained(nn.Module):
    """An image model from transformers or timm, by hub name or directory, with a new head.

    Only the head trains, unless `fine_tune` is set. The model normalizes the images itself.
    """

    def __init__(
        self,
        data_spec: DataSpec,
        saved_architecture: Architecture | None,
        name: str,
        fine_tune: bool = False,
        dropout: BelowOne = 0.0,
        head_spec: HeadSpec | None = None,
    ) -> None:
        super().__init__()
        self.backbone = ImageBackbone(name, saved_architecture, fine_tune, get_image_shape(data_spec))
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(self.backbone.feature_count, get_output_size(data_spec, head_spec))
        nn.init.zeros_(self.head.weight)  # A random head would backpropagate noise into the pretrained weights.

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.dropout(self.backbone(inputs)))
