"""A grammar of user programs. A seed selects a model, a task, an optimizer and a hook, each with some features.

Regression tests name seeds, so the lists below keep their length and order, and `from_seed` its order of RNG calls.
New choices must use a separate generator.
"""

import random
from dataclasses import dataclass

MODEL_FEATURES = [
    *("write_through_view", "read_strides", "store_activations", "forward_hook", "backward_hook", "gradient_hook"),
    *("activation_hook", "custom_function", "shared_layer", "iterate_layers", "late_layer", "counter"),
    *("reassigned_buffer", "data_write", "queue", "custom_generator", "unfreeze", "decay_weight"),
    *("per_sample_gradients", "checkpoint", "inner_autocast", "dropout_on_images", "negative_scale", "residual"),
    *("patched_forward", "linear_hook", "in_place_after_pool", "gate"),
]
HOOK_FEATURES = [
    *("transposed_data", "flatten_parameters", "new_head", "prune", "edit_frozen", "copy_model", "reset_moments"),
    *("step_hook", "unfreeze", "change_input", "late_forward_hook", "late_gradient_hook", "norm_mode"),
    *("replace_layer", "set_learning_rate", "temperature", "change_dilation"),
]
TASKS = ["built_in", "built_in", "annealed", "gradient_penalty", "learned_temperature", "reads_step"]
OPTIMIZER_NAMES = ["sgd", "sgd", "adam", "adamw", "rmsprop", "composite", "row_normalized"]


@dataclass(frozen=True)
class Program:
    seed: int
    freezes_body: bool
    has_batch_norm: bool
    has_nested_blocks: bool
    model_features: frozenset
    hook_features: frozenset
    task: str
    optimizer: str
    schedule: str
    clips_gradients: bool
    compiles_step: bool
    trigger_step: int  # Delayed features take effect after this many steps.
    stop_steps: tuple

    @classmethod
    def from_seed(cls, seed):
        rng = random.Random(seed)
        compiles_step = rng.random() < 0.04
        task = rng.choice(TASKS)
        features = frozenset(rng.sample(MODEL_FEATURES, rng.choice([0, 0, 1] if compiles_step else [0, 1, 2, 3])))
        if task == "gradient_penalty":  # Even in eager PyTorch, second-order gradients may be non-contiguous.
            features -= {"gradient_hook", "activation_hook", "backward_hook", "custom_function"}
        if features & {"write_through_view", "residual"}:  # torch forbids an in-place change after a backward hook.
            features -= {"backward_hook"}
        return cls(
            seed=seed,
            freezes_body=rng.random() < (0.1 if compiles_step else 0.45),
            has_batch_norm=rng.random() < 0.6,
            has_nested_blocks=rng.random() < 0.5,
            model_features=features,
            hook_features=frozenset(rng.sample(HOOK_FEATURES, rng.choice([0, 1, 2]))),
            task=task,
            optimizer=rng.choice(OPTIMIZER_NAMES),
            schedule=rng.choice(["constant", "cosine", "StepLR"]),
            clips_gradients=rng.random() < 0.3,
            compiles_step=compiles_step,
            trigger_step=rng.randint(1, 6),
            stop_steps=draw_stop_steps(rng, 9),
        )


def draw_stop_steps(rng, step_count):
    """Return one or two steps, in ascending order, at which a run of `step_count` steps stops and resumes."""
    return tuple(sorted(rng.sample(range(1, step_count), rng.randint(1, 2))))
