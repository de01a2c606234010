"""The command extensions that the vision domain registers."""

from trainer_cli.manifest import CommandExtensions

COMMANDS = CommandExtensions(
    recipes=(
        "domains.vision.recipes.image_folder:ImageFolderRecipe",
        "domains.vision.recipes.image_folder:ImageLabelTableRecipe",
        "domains.vision.recipes.segmentation:SegmentationRecipe",
        "domains.vision.recipes.image_shards:ImageShardsRecipe",
    ),
    recipe_services={"images": "domains.vision.recipes.image_settings:VisionImageService"},
    sample_renderers=("domains.vision.sample_rendering:render_mask_overlay",),
)
