"""Finding the validated checkpoint of a refitted model."""

from trainer_cli.checkpoint.lookup import list_checkpoints
from trainer_cli.checkpoint.reader import Checkpoint, SavedModel
from trainer_cli.checkpoint.remote.mirror import resolve_parent_run_path


def find_validated_checkpoint(refitted_model: SavedModel) -> Checkpoint | None:
    """Return the checkpoint whose validation `refitted_model` inherits, or None if it is not in the enclosing run."""
    if not (isinstance(refitted_model, Checkpoint) and refitted_model.manifest.refit_source):
        return None
    checkpoints, _ = list_checkpoints(resolve_parent_run_path(refitted_model.path.parent))
    for checkpoint in reversed(checkpoints):
        if checkpoint.manifest.compute_content_digest() == refitted_model.manifest.refit_source:
            return checkpoint
    return None
