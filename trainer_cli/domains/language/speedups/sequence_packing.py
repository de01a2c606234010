"""The speed-up that runs a transformer on packed rows instead of padded batches."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from trainer_cli.builders.dry_run import copy_and_prepare_batch
from trainer_cli.data.batch import Batch
from trainer_cli.domains.language.models import families
from trainer_cli.domains.language.post_training.completion_task import CompletionTask
from trainer_cli.domains.language.speedups.encoder_packing import EncoderPacker, has_packable_encoder
from trainer_cli.domains.language.speedups.loss_packer import LanguageLossPacker
from trainer_cli.domains.language.speedups.packed_attention import install_packed_attention
from trainer_cli.domains.language.speedups.packer_speedup import PackerSpeedup
from trainer_cli.domains.language.speedups.reward_packing import RewardPacker, is_packable_reward_model
from trainer_cli.domains.language.speedups.row_packing import RowPacker
from trainer_cli.engine.out_of_memory import is_out_of_memory
from trainer_cli.execution import allowlist
from trainer_cli.execution.error_summary import summarize_error
from trainer_cli.execution.trial_step import discard_side_effects

_VERIFIED_ROW_COUNT = 2
_VERIFIED_PARAMETER_COUNT = 16
# The largest relative error of the loss and of the gradient. Sequences that attend to each other cause errors near 1.
_TOLERANCES_16_BIT = (0.02, 0.25)
_TOLERANCES_32_BIT = (0.002, 0.02)


class SequencePacking(PackerSpeedup):
    """Runs a transformer on packed rows.

    On a GPU it first compares the loss and gradients with those of the padded batch, since the kernels vary by device.
    """

    def why_not(self) -> str | None:
        forward_pass = self.workload.forward_pass
        if has_packable_encoder(self.model):
            if not allowlist.is_pure_task(forward_pass.task):
                return "for an encoder it requires a built-in task and loss"
        elif not (isinstance(forward_pass.packer, LanguageLossPacker) or is_packable_reward_model(forward_pass)):
            return "it requires chunked_loss, or an encoder of a tested family"
        elif (family := families.get_model_family(self.model)) not in families.STANDARD_ATTENTION_FAMILIES:
            return f"the model's family ({family or type(self.model).__name__}) has not been tested with it"
        if not allowlist.has_pure_modules(self.model):
            return "the model has hooks or custom layers"
        return allowlist.check_override_support()

    def prepare(self) -> None:
        forward_pass = self.workload.forward_pass
        row_packer = RowPacker(self.workload)
        if isinstance(forward_pass.packer, LanguageLossPacker):
            forward_pass.packer.row_packer = row_packer
        elif is_packable_reward_model(forward_pass):
            forward_pass.packer = RewardPacker(forward_pass, row_packer)
        else:
            forward_pass.packer = EncoderPacker(forward_pass, row_packer)

    @contextmanager
    def around_run(self) -> Iterator[None]:
        """Install packed attention for the entire run, since activation checkpointing calls it in the backward pass."""
        with super().around_run(), install_packed_attention():
            if self.plan.device == "cuda" and self.workload.loaders and not self.state.get("is_verified"):
                self._verify_against_padded_batch()
            yield

    def create_forward_context(self) -> AbstractContextManager[None]:
        packer = self.workload.forward_pass.packer
        return packer.override_encoder() if isinstance(packer, EncoderPacker) else nullcontext()

    def _verify_against_padded_batch(self) -> None:
        forward_pass = self.workload.forward_pass
        loaders = self.workload.loaders
        batch = loaders.get("train", next(iter(loaders.values()))).get_first_batch(_VERIFIED_ROW_COUNT)
        reason = None
        try:
            with discard_side_effects(forward_pass):
                self.model.eval()  # Dropout masks would differ between the layouts.
                batch = copy_and_prepare_batch(forward_pass, batch)
                actual = self._compute_loss_and_gradient(batch, is_packed=True)
                expected = self._compute_loss_and_gradient(batch, is_packed=False)
            is_16_bit = forward_pass.autocast_dtype or any(weight.itemsize == 2 for weight in self.model.parameters())
            tolerances = _TOLERANCES_16_BIT if is_16_bit else _TOLERANCES_32_BIT
            for name, tolerance in zip(expected, tolerances, strict=False):
                error = ((actual[name] - expected[name]).norm() / expected[name].norm().clamp(min=1e-12)).item()
                self.state[f"{name}_error"] = error
                if not error <= tolerance:
                    reason = f"the packed {name} differs from the padded one by {error:.1%}"
        except (RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                return  # The padded batch needs the most memory, so falling back to it would not help.
            reason = f"the packed batch raised an error ({summarize_error(error)})"
        self.state["is_verified"] = True
        if reason:
            self.step_aside(reason)

    def _compute_loss_and_gradient(self, batch: Batch, is_packed: bool) -> dict[str, Tensor]:
        """Return the loss and, in a training run, the gradient of a sample of the parameters."""
        is_training = self.workload.step is not None
        forward_pass = self.workload.forward_pass
        with torch.set_grad_enabled(is_training):
            if isinstance(
                forward_pass.packer, EncoderPacker
            ):  # A pretrained head's loss may be too close to 0 to compare.
                loss = forward_pass.packer.compute_state_sums(batch, is_packed)
            else:
                loss, _, outputs = forward_pass.compute_losses(batch, needs_outputs=not is_packed)
                if isinstance(forward_pass.task, CompletionTask):  # Its loss may be 0, or have no gradient.
                    loss = outputs.sum(-1)
        if not is_training:
            return {"loss": loss.float()}
        trainable_parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        parameters = trainable_parameters[:: max(1, len(trainable_parameters) // _VERIFIED_PARAMETER_COUNT) | 1]
        gradients = torch.autograd.grad(loss.sum(), parameters, materialize_grads=True)
        return {
            "loss": loss.detach().float(),
            "gradient": torch.cat([gradient.flatten().float() for gradient in gradients]),
        }
