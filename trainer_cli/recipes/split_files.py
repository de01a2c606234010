"""Detection of a directory whose files are separate splits, which one source would concatenate."""

from trainer_cli.config.merging import get_node
from trainer_cli.config.yaml_io import parse_mapping
from trainer_cli.data.sources.paths import get_format_suffix
from trainer_cli.data.split_names import parse_split_name
from trainer_cli.data.tables.raw_table import TABLE_SUFFIXES
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.recipes.request import InitRequest


def check_single_split(request: InitRequest, config_text: str) -> None:
    """Raise `InputError` if the config trains on a whole directory of tables or texts that are named as splits."""
    if not (request.files and request.local_path.is_dir()):
        return
    directory = request.local_path
    splits = {
        file.relative_to(directory): parse_split_name(str(file.relative_to(directory)))
        for file in request.files
        if get_format_suffix(file) in (*TABLE_SUFFIXES, ".txt")
    }
    split_names = set(splits.values())
    is_corpus = list(splits.values()).count(None) > len(splits) / 2  # A few of its titles may have such words.
    if is_corpus or "train" not in split_names or len(split_names - {None}) < 2:
        return
    training_path = get_node(parse_mapping(config_text, "the config"), ("data", "train", "path"))
    if training_path not in (str(directory), str(request.path)):
        return
    training_names = [str(file) for file, split in splits.items() if split == "train"]
    selection = f"'{request.path}/{training_names[0]}'" if len(training_names) == 1 else "a glob of the training files"
    other_files = format_truncated_list([file for file, split in splits.items() if split not in ("train", None)], 3)
    raise InputError(
        f"{request.path} has several splits, and {other_files} would be trained on. Run `init` on "
        f"{selection}, and set data.val or data.test to the others. To train on all, pass a glob of all."
    )
