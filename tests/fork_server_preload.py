"""Imported only by the fork server of `forked_processes.py`. It preloads the modules that child processes import."""

import gc
import importlib
import pkgutil
from contextlib import suppress

import trainer_cli

_MODULE_NAMES = [
    "torch._inductor.compile_fx",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
    "peft.tuners.lora.bnb",
    "torchmetrics",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.bert.modeling_bert",
    "torch.distributed.elastic.rendezvous.c10d_rendezvous_backend",
    "s3fs",
    "pytest",
    "forked_processes",
]

gc.disable()
_MODULE_NAMES += [module.name for module in pkgutil.walk_packages(trainer_cli.__path__, "trainer_cli.")]
_MODULE_NAMES.remove("trainer_cli.__main__")  # runpy warns about a module that is already imported.
for module_name in _MODULE_NAMES:
    with suppress(ImportError):  # Only the tests that use a missing extra should fail.
        importlib.import_module(module_name)
# A collection in a forked process would otherwise scan the libraries' objects, and copy every page that has one.
gc.freeze()
gc.set_threshold(50_000)
gc.enable()
