"""Selecting the recipe for a request."""

from contextlib import suppress

from trainer_cli import registry
from trainer_cli.data.tables.raw_table import TABLE_SUFFIXES
from trainer_cli.errors import InputError, format_indented_list, format_truncated_list
from trainer_cli.manifest import format_flag
from trainer_cli.recipes.arrays import ArraysRecipe
from trainer_cli.recipes.base import Match, Recipe
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.unsupported_data import check_file_format, find_unsupported_annotations
from trainer_cli.utils.log import log

_HINT_OPTIONS = ("target", "task")  # These only describe the data, so a recipe may not need them.


def load_recipes() -> list[Recipe]:
    """Return the core's recipes and those of all domains."""
    paths = [path for manifest in registry.MANIFESTS for path in manifest.commands.recipes]
    return [ArraysRecipe(), *(registry.load_attribute(path)() for path in paths)]


def select_recipe(request: InitRequest) -> Recipe:
    """Return the recipe with the most specific match.

    Raise `InputError` if the data is of an unsupported type, if none matches, if several match equally, or if the
    recipe cannot use one of the arguments.
    """
    check_file_format(request)
    recipes = load_recipes()
    matches = _match_recipes(request, recipes)
    best_match = max(matches)
    candidates = [recipe for recipe, match in zip(recipes, matches, strict=True) if match == best_match]
    descriptions = [recipe.description for recipe in candidates]
    if best_match == Match.NONE:
        heading = f"{request.path} is empty, or has no layout that `init` recognizes. It recognizes:"
        raise InputError(format_indented_list(heading, descriptions) + _format_table_hint(request))
    if len(candidates) > 1:
        message = format_indented_list(f"{request.path} matches {len(candidates)} layouts equally:", descriptions)
        raise InputError(f"{message}\nSpecify --task or --target, or the path of only the files to train on.")
    _check_arguments(request, candidates[0], recipes)
    return candidates[0]


def _match_recipes(request: InitRequest, recipes: list[Recipe]) -> list[Match]:
    """Return each recipe's match. Raise `InputError` for unsupported annotations if no flag or content matches."""
    unsupported_message = None if request.task or request.targets else find_unsupported_annotations(request)
    if unsupported_message is None:
        return [recipe.match_data(request) for recipe in recipes]
    with suppress(InputError):  # A recipe's error would assume that the data has that recipe's layout.
        matches = [recipe.match_data(request) for recipe in recipes]
        if max(matches) >= Match.CONTENT:
            return matches
    raise InputError(unsupported_message)


def _format_table_hint(request: InitRequest) -> str:
    """Return a line that names the tables in a directory that also has other files, or an empty string."""
    tables = [file for file, suffix in zip(request.files, request.suffixes, strict=True) if suffix in TABLE_SUFFIXES]
    if not tables:
        return ""
    return f"\nTo train on a table in it, specify that file or a glob: {format_truncated_list(tables, 3)}"


def _check_arguments(request: InitRequest, recipe: Recipe, all_recipes: list[Recipe]) -> None:
    """Raise `InputError` for an argument that `recipe` does not support. Only warn for one of `_HINT_OPTIONS`."""
    subject = f"{request.path}, which is read as {recipe.description}"
    if request.source_options and not recipe.accepts_source_options:
        raise InputError(
            f"`init` does not accept {min(request.source_options)}= for {subject}. Set it in the config instead."
        )
    arguments = {
        "target": request.targets,
        "task": request.task,
        "pretrained": request.pretrained,
        "model": request.model,
    }
    specified_names = [*(name for name, value in arguments.items() if value), *request.options]
    for name in specified_names:
        if name in recipe.option_names:
            continue
        if name in _HINT_OPTIONS:
            log.warning(f"{format_flag(name)} has no effect for {subject}.")
            continue
        descriptions = [candidate.description for candidate in all_recipes if name in candidate.option_names]
        message = format_indented_list(f"{format_flag(name)} does not apply to {subject}. It is for:", descriptions)
        raise InputError(f"{message}\n{recipe.option_hints.get(name, '')}".rstrip())
