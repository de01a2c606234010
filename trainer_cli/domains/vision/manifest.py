"""The components that the vision domain registers."""

from trainer_cli.domains.vision.command_manifest import COMMANDS
from trainer_cli.manifest import Manifest

MANIFEST = Manifest(
    commands=COMMANDS,
    behavior_changes=("domains.vision.behavior_changes:list_behavior_changes",),
    components={
        "model": {
            "cnn": "domains.vision.models.cnn:Cnn",
            "resnet": "domains.vision.models.resnet:ResNet",
            "pretrained": "domains.vision.models.pretrained:Pretrained",
            "unet": "domains.vision.models.unet:UNet",
        },
        "task": {
            "segmentation": "domains.vision.segmentation.task:Segmentation",
        },
        "source": {
            "image_folder": "domains.vision.image_folder:ImageFolder",
            "masks": "domains.vision.segmentation.source:MaskSource",
        },
        "op": {
            "resize": "domains.vision.ops.geometry:Resize",
            "center_crop": "domains.vision.ops.geometry:CenterCrop",
            "random_crop": "domains.vision.ops.geometry:RandomCrop",
            "random_resized_crop": "domains.vision.ops.geometry:RandomResizedCrop",
            "random_flip": "domains.vision.ops.geometry:RandomFlip",
            "color_jitter": "domains.vision.ops.pixels:ColorJitter",
            "random_erasing": "domains.vision.ops.pixels:RandomErasing",
        },
        "shard_reader": {
            "tar": "domains.vision.tar.reader:TarShardReader",
        },
        "encoder": {
            "image": "domains.vision.encoders.images:ImageEncoder",
            "image_column": "domains.vision.encoders.images:ImageColumnEncoder",
            "mask_labels": "domains.vision.segmentation.mask_labels:MaskLabels",
        },
    },
)
