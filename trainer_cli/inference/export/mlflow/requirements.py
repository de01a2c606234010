"""The pip requirements of an exported model. This package is not among them, since the export contains its code."""

import json
import re
from collections.abc import Collection
from importlib import metadata

from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.utils import user_code
from trainer_cli.utils.log import log

_DISTRIBUTION_NAME = "trainer-cli"


def list_requirements(model: LoadedModel, module_names: Collection[str]) -> list[str]:
    """Return the installed versions of this package's dependencies, and of the packages that `model` uses.

    Those are the packages that contain its layers or `module_names`, and the ones that the user's code imports.
    """
    layer_modules = {type(layer).__module__ for layer in model.model_context.forward_pass.model.modules()}
    imported_names = {*module_names, *layer_modules, *user_code.find_user_imported_packages()}
    distributions_by_package = metadata.packages_distributions()
    names = [
        re.split(r"[^\w.-]", requirement)[0]
        for requirement in metadata.requires(_DISTRIBUTION_NAME) or ()
        if "extra ==" not in requirement
    ]
    for package in {name.partition(".")[0] for name in imported_names}:
        if not user_code.is_user_module(package):
            names += distributions_by_package.get(package, ())
    distributions = {distribution.name: distribution for distribution in map(metadata.distribution, names)}
    requirements = (_format_requirement(distributions[name]) for name in distributions if name != _DISTRIBUTION_NAME)
    return sorted(filter(None, requirements), key=str.lower)


def _format_requirement(distribution: metadata.Distribution) -> str | None:
    """Return the requirement, or None for a local project, whose name could be another project's on PyPI."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        return f"{distribution.name} @ {origin['vcs_info']['vcs']}+{origin['url']}@{origin['vcs_info']['commit_id']}"
    if "dir_info" in origin:
        log.warning(
            f"The model uses {distribution.name}, which was installed from a local directory, so requirements.txt does "
            "not list it. Install it wherever the model is loaded."
        )
        return None
    return f"{distribution.name}=={distribution.version.partition('+')[0]}"  # PyPI has no local versions, as in +cpu.
