"""Write the format-2 fixtures in this directory. Only release 0.3.0 can do that, so run it from that checkout:

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python generate.py [NAME...]

Each fixture is a project directory with a run that stopped mid-epoch. `expected.json` has that run's validation
metrics and predictions, and the metrics that it logs when resumed. `expected.safetensors` has its final weights.
"""

import contextlib
import io
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import tiny_language
import torch
import transformers
from helpers import customers, logged, shell, write_blobs, write_config, write_photos, write_rows, write_table
from PIL import Image

from trainer_cli import Model
from trainer_cli.cli import main

OUTPUT_DIRECTORY = Path(__file__).parent.resolve()
PROJECT_DIRECTORY = Path("/tmp/project")
WRITERS = {}
WORDS = ["great", "lovely", "awful", "dull", "a", "film", "it", "was"]


def register_fixture(stop_step, predict=None, process_count=1):
    def register_writer(function):
        WRITERS[function.__name__.removeprefix("write_")] = (function, stop_step, predict, process_count)
        return function

    return register_writer


def run_cli(*arguments, code=0):
    sys.argv = ["trainer", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        actual_code = main.run()
    assert actual_code == code, arguments
    return output.getvalue()


def write_run_config(train=None, hooks=None, **sections):
    train = {"save_dir": "run", "num_passes": 3, "device": "cpu", "threads": 1} | (train or {})
    hooks = {"checkpoint": {"every_passes": None}, "progress": None} | (hooks or {})
    write_config(train=train, hooks=hooks, **{"optimizer": {"lr": 0.01}} | sections)


def create_arrays(shape=(5,), **options):
    inputs, _ = write_blobs("train.npz", 30, shape=shape)
    np.save("new.npy", inputs[:3])
    return {"train": {"type": "arrays", "path": "train.npz"}, "val_fraction": 0.2, "batch_size": 8} | options


def create_table(path="t.csv", **options):
    lines = Path(path).read_text().splitlines()
    Path("new.csv").write_text("\n".join(lines[:4]) + "\n")
    return {"type": "table", "path": path, **options}


def create_text_encoder():
    import tokenizers

    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]").save_pretrained("tiny")
    sizes = {"vocab_size": 10, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_dim": 8}
    config = transformers.AutoConfig.for_model("distilbert", max_position_embeddings=16, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained("tiny")


def create_image_encoder(directory="tiny"):
    config = transformers.AutoConfig.for_model("resnet", embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    settings = {"crop_size": {"height": 12, "width": 12}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    Path(directory, "preprocessor_config.json").write_text(json.dumps(settings))


def create_reviews(row_count=32, **columns):
    generator = np.random.default_rng(0)
    texts = [" ".join([*generator.choice(WORDS[4:], 1 + row % 3), WORDS[row % 4]]) for row in range(row_count)]
    labels = ["good" if row % 4 < 2 else "bad" for row in range(row_count)]
    plans = generator.choice(["film", "was"], row_count)
    write_table(text=texts, plan=plans, age=generator.integers(18, 80, row_count), y=labels, **columns)


ARRAY_INPUT = ["--input=new.npy", "--probabilities"]
TABLE_INPUT = ["--input=new.csv"]
MLP = {"type": "mlp", "hidden": [6]}
TABULAR = {"type": "tabular", "hidden": [6], "embedding_size": 2, "ramps": 3, "text_size": 3}
GPT = {"type": "gpt", "layers": 1, "width": 8, "heads": 2}
PROMPT = ["--prompt=the quick", "--max-new-tokens=4", "--temperature=0"]


@register_fixture(4, ARRAY_INPUT)
def write_mlp():
    """It has `cpu_graph` in its plan, and runs past the optimizer's 64th update."""
    write_run_config(train={"num_passes": 30, "threads": None}, model=MLP, data=create_arrays())


@register_fixture(4, ARRAY_INPUT)
def write_cnn():
    ops = [{"type": "random_crop", "size": 6, "padding": 1}, "random_flip", "random_erasing", "normalize", "mixup"]
    callbacks = {"op_schedule": {"op": "random_flip", "option": "p", "values": {1: 0.9}}}
    write_run_config(
        model={"type": "cnn", "channels": [4], "dropout": 0.3},
        task={"type": "classification", "metrics": ["f1"], "loss": {"type": "cross_entropy", "weight": "balanced"}},
        optimizer={"type": "sgd", "momentum": 0.9, "schedule": {"type": "cosine", "warmup_steps": 2}, "clip_norm": 1.0},
        data=create_arrays((1, 6, 6), ops=ops, callbacks=callbacks),
    )


@register_fixture(4, ARRAY_INPUT)
def write_muon():
    schedule = {"type": "StepLR", "step_size": 2, "gamma": 0.7}
    optimizer = {"type": "muon", "lr": 0.01, "schedule": schedule, "groups": [{"match": "head", "muon": False}]}
    write_run_config(
        train={"micro_batch_size": "auto"}, model=MLP, optimizer=optimizer, data=create_arrays(sampler="balanced")
    )


@register_fixture(10, ARRAY_INPUT)
def write_stateful_hooks():
    hooks = {
        "ema": {"decay": 0.9},
        "early_stopping": {"patience": 4, "min_delta": 10.0},
        "reduce_on_plateau": {"patience": 1, "min_delta": 10.0},
        "parameter_stats": {"every_steps": 4},
        "time_limit": {"hours": 1},
    }
    write_run_config(train={"num_passes": 9}, model=MLP | {"batch_norm": True}, data=create_arrays(), hooks=hooks)


@register_fixture(4, ARRAY_INPUT)
def write_fp16():
    write_run_config(train={"precision": "fp16", "on_nan": "skip"}, model=MLP, data=create_arrays())


@register_fixture(5, [*TABLE_INPUT, "--probabilities"])
def write_table_classification():
    rows = customers(48)
    for index, row in enumerate(rows[1:]):
        row[1] = "" if index % 7 == 0 else 9.97e36 if index == 3 else row[1]
        row[2] = f"${row[2]:,.2f}"
    write_rows("t.csv", [[*row, 1 + index % 3 if index else "w"] for index, row in enumerate(rows)])
    write_run_config(
        model=TABULAR | {"nets": 2, "waves": 2, "gated": True, "bins": False, "category_dropout": 0.1},
        task={"type": "classification", "threshold": "f1", "positive": "yes"},
        data={"train": create_table(target="label", weight="w"), "folds": 2, "batch_size": 8},
    )


@register_fixture(4, [*TABLE_INPUT, "--probabilities"])
def write_table_multimodal():
    create_text_encoder()
    create_image_encoder("tiny_vision")
    write_photos("photos", per_class=4, size=(8, 8))
    files = [f"{('red', 'green', 'blue')[row % 3]}/{row % 4}.png" for row in range(32)]
    create_reviews(file=files)
    columns = {
        "text": {"kind": "text", "encoder": "tiny", "ngrams": True, "max_length": 8},
        "file": {"kind": "image", "root": "photos", "size": 12, "encoder": "tiny_vision"},
    }
    source = create_table(target="y", columns=columns)
    write_run_config(
        model=TABULAR, data={"train": source, "val_fraction": 0.25, "split": "stratified", "batch_size": 8}
    )


@register_fixture(4, [*TABLE_INPUT, "--interval=0.8"])
def write_table_regression():
    days = np.arange(48)
    noise = np.random.default_rng(0).normal(size=48).round(2)
    dates = (np.datetime64("2024-01-01") + days).astype(str)
    write_table(
        day=dates, x=noise, shop=np.array(["a", "b", "c"])[days % 3], y=np.exp(2 + noise / 2 + days / 50).round(2)
    )
    write_run_config(
        model=TABULAR,
        task={"type": "regression", "target_transform": "log", "loss": "huber"},
        data={"train": create_table(target="y"), "val_fraction": 0.25, "split": {"time": "day"}, "batch_size": 12},
    )


@register_fixture(4, TABLE_INPUT)
def write_table_folds_mlp():
    values = np.random.default_rng(0).normal(size=(2, 48)).round(2)
    write_table(user=[f"u{row // 2}" for row in range(48)], x=values[0], y=values[0] * 3, z=values[1] + 5)
    source = create_table(target=["y", "z"])
    data = {"train": source, "folds": 2, "split": {"group": "user"}, "batch_size": 8}
    write_run_config(model=MLP, task="regression", data=data)


@register_fixture(5, [*TABLE_INPUT, "--probabilities"])
def write_fine_tuned_table():
    """It starts from another run, whose training rows and folds it stores."""
    write_rows("t.csv", customers(40))
    write_run_config(
        model=TABULAR | {"bins": False}, data={"train": create_table(target="label"), "folds": 2, "batch_size": 8}
    )
    run_cli("train", "--save-dir=initial", "--num-passes=1")
    write_rows("t.csv", customers(48))
    data = {"train": create_table(target="label"), "folds": 2, "batch_size": 8}
    write_run_config(train={"init_model_path": "initial"}, model=TABULAR | {"bins": False}, data=data)


@register_fixture(4, [*TABLE_INPUT, "--probabilities"])
def write_multi_label():
    create_reviews(labels=[["red;big", "red", "big;old", "old"][row % 4] for row in range(32)])
    columns = {"text": {"kind": "text", "encoder": "ngrams"}, "y": "ignore"}
    source = create_table(target="labels", label_separator=";", columns=columns)
    task = {"type": "multi_label", "threshold": "f1"}
    write_run_config(model=TABULAR, task=task, data={"train": source, "val_fraction": 0.25, "batch_size": 8})


@register_fixture(3, ["--input=photos/red", "--probabilities"])
def write_image_folder():
    write_photos("photos", per_class=5, size=(10, 8))
    ops = [{"type": "random_resized_crop", "size": 8}, "color_jitter", "normalize"]
    source = {"type": "image_folder", "path": "photos", "size": 8}
    data = {"train": source, "val_fraction": 0.2, "batch_size": 6, "ops": ops}
    write_run_config(model={"type": "cnn", "channels": [4]}, data=data)


@register_fixture(3, ["--input=scans/dark", "--probabilities"])
def write_deep_images():
    generator = np.random.default_rng(0)
    for index in range(12):
        Path("scans", name := ("dark", "light")[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(100, 2000, (6, 6)) + 2000 * (index % 2)
        Image.fromarray(pixels.astype(np.uint16)).save(f"scans/{name}/{index}.png")
    source = {"type": "image_folder", "path": "scans", "size": 6, "channels": 1}
    write_run_config(
        model={"type": "cnn", "channels": [2]}, data={"train": source, "val_fraction": 0.3, "batch_size": 4}
    )


@register_fixture(3, ["--input=photos/red", "--probabilities"])
def write_pretrained_backbone():
    create_image_encoder()
    write_photos("photos", per_class=5, size=(10, 8))
    data = {"train": {"type": "image_folder", "path": "photos", "size": 12}, "val_fraction": 0.2, "batch_size": 6}
    write_run_config(model={"type": "pretrained", "name": "tiny"}, data=data)


def create_masks():
    generator = np.random.default_rng(0)
    for directory in ("images", "masks"):
        Path("cells", directory).mkdir(parents=True)
    for index in range(10):
        mask = generator.integers(0, 3, (4, 4)).repeat(2, 0).repeat(2, 1)
        pixels = mask * 80 + generator.integers(0, 60, (8, 8))
        Image.fromarray(pixels.astype(np.uint8)).save(f"cells/images/{index}.png")
        palette = np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)
        Image.fromarray(palette[mask]).save(f"cells/masks/{index}.png")
    source = {"type": "masks", "path": "cells", "size": 8, "channels": 1}
    ops = [{"type": "random_flip", "keys": ["input", "target"]}]
    return {"train": source, "val_fraction": 0.2, "batch_size": 4, "ops": ops}


@register_fixture(3, ["--input=cells/images", "--output=predicted_masks"])
def write_masks():
    write_run_config(model={"type": "unet", "channels": [2, 4]}, task="segmentation", data=create_masks())


def create_text():
    Path("story.txt").write_text("the quick brown fox jumps over the lazy dog.\n" * 6)
    return {"train": {"type": "text", "path": "story.txt", "block_size": 8}, "batch_size": 8, "val_fraction": 0.2}


@register_fixture(5, PROMPT)
def write_gpt():
    write_run_config(model=GPT | {"rotary": True, "dropout": 0.1}, task="language_model", data=create_text())


def configure_chat(lora, hooks):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "head_dim": 4}
    tiny_language.write_model(num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True, **sizes)
    tiny_language.write_lines({"messages": messages} for messages in tiny_language.colour_chats())
    write_run_config(
        train={"lora": lora, "num_passes": 2},
        model={"type": "huggingface", "name": "tiny"},
        task="language_model",
        data={"train": {"type": "chat", "path": "chats.jsonl"}, "val_fraction": 0.25, "batch_size": 3},
        hooks=hooks,
    )


@register_fixture(4, PROMPT)
def write_chat_lora():
    configure_chat({"rank": 2, "also_train": ["*norm*"]}, {"sample_answers": {"count": 1, "max_new_tokens": 2}})


@register_fixture(4, PROMPT)
def write_chat_full():
    configure_chat(None, {"sample_answers": None})


@register_fixture(4, [*TABLE_INPUT, "--probabilities"])
def write_text_classifier():
    create_text_encoder()
    create_reviews()
    ops = [{"type": "tokenize", "column": "text", "tokenizer": "tiny", "max_length": 16}]
    data = {"train": create_table(target="y"), "val_fraction": 0.25, "batch_size": 8, "ops": ops}
    write_run_config(train={"lora": {"rank": 2}}, model={"type": "huggingface", "name": "tiny"}, data=data)


@register_fixture(4, ["--input=new.png", "--probabilities"])
def write_tar_shards():
    Path("shards").mkdir()
    generator = np.random.default_rng(0)
    for shard_index in range(2):
        with tarfile.open(f"shards/part-{shard_index}.tar.gz", "w:gz") as archive:
            for index in range(14):
                pixels = generator.integers(0, 120, (6, 6, 3), np.uint8) + np.uint8(120 * (index % 2))
                Image.fromarray(pixels).save("new.png")
                for suffix, content in (("png", Path("new.png").read_bytes()), ("cls", b"%d" % (index % 2))):
                    member = tarfile.TarInfo(f"{shard_index}-{index}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    data = {"train": {"type": "shards", "path": "shards", "size": 6}, "val_fraction": 0.25, "batch_size": 8}
    write_run_config(model={"type": "cnn", "channels": [2]}, data=data)


@register_fixture(6, ["--input=new.jsonl", "--probabilities"])
def write_table_shards():
    Path("shards").mkdir()
    generator = np.random.default_rng(0)
    for shard_index in range(3):
        values = generator.normal(size=16).round(2).tolist()
        rows = [{"x": x, "city": "abc"[row % 3], "y": "up" if x > 0 else "down"} for row, x in enumerate(values)]
        tiny_language.write_lines(rows, f"shards/{shard_index}.jsonl")
    tiny_language.write_lines(rows[:3], "new.jsonl")
    source = {"type": "shards", "path": "shards/*.jsonl", "target": "y", "mix": 2}
    write_run_config(model=TABULAR, data={"train": source, "val_fraction": 0.25, "split": "random", "batch_size": 8})


STREAM_CODE = """import torch
from torch.utils.data import IterableDataset


def create_sample(index):
    return torch.randn(5, generator=torch.Generator().manual_seed(index)) + index % 3, index % 3


class Stateless(IterableDataset):
    def __iter__(self):
        return map(create_sample, range(24))


class Stateful(IterableDataset):
    def __init__(self):
        self.position = 0
        self.epoch = 0

    def __iter__(self):
        while self.position < 24:
            self.position += 1
            yield create_sample(self.position + self.epoch)
        self.position = 0
        self.epoch += 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)
"""


def configure_stream(module, class_name):
    Path(f"{module}.py").write_text(STREAM_CODE)
    data = {"train": f"{module}.{class_name}", "val": f"{module}.Stateless", "batch_size": 8}
    write_run_config(imports=[f"{module}.py"], model=MLP, data=data)


@register_fixture(4)
def write_iterable():
    configure_stream("stateless_stream", "Stateless")


@register_fixture(4)
def write_stateful_iterable():
    configure_stream("stateful_stream", "Stateful")


USER_CODE = """from collections import deque

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from trainer_cli import DataCallback, Hook, Task


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(5, 4)
        self.head = nn.Linear(4, 3)
        self.mean = torch.zeros(5)
        self.recent_outputs = deque(maxlen=2)
        self.generator = np.random.default_rng(1)

    def forward(self, inputs):
        outputs = self.head(self.body(inputs - self.mean))
        if not self.training:
            return outputs
        self.mean = 0.9 * self.mean + 0.1 * inputs.mean(0)
        self.recent_outputs.append(outputs.detach().mean())
        return outputs * (1 + 0.1 * (sum(self.recent_outputs) + self.generator.random()))


class Alternating(Task):
    target_kind = "classes"

    def __init__(self):
        super().__init__()
        self.call_count = 0

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"])

    def training_step(self, model, batch, optimizers):
        self.call_count += 1
        for name in ("head", "body"):
            loss = optimizers[name].update(self.loss(model(batch["input"]), batch) * (1 + 1 / self.call_count))
        return loss


class Jitter:
    def __init__(self, scale: float = 0.1):
        self.scale = scale

    def __call__(self, sample):
        return sample | {"input": sample["input"] + self.scale * torch.randn(5)}


class GrowJitter(DataCallback):
    count = 0

    def ds_step_end(self, context):
        self.count += 1
        context.ops["Jitter"].scale = 0.1 * self.count


class Decay(Hook):
    def __init__(self):
        self.count = 0

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.count += 1
        runner.lr_scale = 0.9**self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
"""


@register_fixture(4)
def write_user_code():
    Path("user_parts.py").write_text(USER_CODE)
    ops = [{"type": "user_parts.Jitter", "training_only": True}]
    write_run_config(
        imports=["user_parts.py"],
        model="user_parts.Network",
        task="user_parts.Alternating",
        optimizer=None,
        optimizers={
            "head": {"match": "head", "type": "torch.optim.NAdam", "lr": 0.01},
            "body": {"match": "body", "type": "adamw", "schedule": "cosine"},
        },
        data=create_arrays(ops=ops, callbacks={"grow": {"type": "user_parts.GrowJitter"}}),
        hooks={"decay": {"type": "user_parts.Decay"}},
    )


EDITING_HOOK = """import copy

import torch
from torch import nn

from trainer_cli import Hook


class EditBuiltIns(Hook):
    \"\"\"Copy the built-in model at step 2, edit built-in objects, and let the copy's outputs decide the learning rate.\"\"\"

    snapshot = None

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter == 1:
            self.snapshot = copy.deepcopy(runner.model).eval()
            runner.optimizer.param_groups[0]["weight_decay"] = 0.5
            for module in runner.model.modules():
                if isinstance(module, nn.Dropout):
                    module.p = 0.4
            if hasattr(runner.task, "dice_weight"):
                runner.task.dice_weight = 0.25
        if self.snapshot is not None:
            with torch.no_grad():
                runner.lr_scale = 1 / (1 + self.snapshot(data_batch["input"]).abs().mean().item())
"""


def configure_editing_hook(name, **sections):
    Path(f"edit_{name}.py").write_text(EDITING_HOOK)
    write_run_config(imports=[f"edit_{name}.py"], hooks={"edit": {"type": f"edit_{name}.EditBuiltIns"}}, **sections)


@register_fixture(4)
def write_edited_mlp():
    write_rows("t.csv", customers(32))
    data = {"train": {"type": "table", "path": "t.csv", "target": "label"}, "val_fraction": 0.25, "batch_size": 8}
    configure_editing_hook("mlp", model=MLP | {"dropout": 0.1}, data=data)


@register_fixture(4)
def write_edited_tabular():
    write_rows("t.csv", customers(32))
    data = {"train": {"type": "table", "path": "t.csv", "target": "label"}, "val_fraction": 0.25, "batch_size": 8}
    configure_editing_hook("tabular", model=TABULAR | {"waves": 2, "nets": 2}, data=data)


@register_fixture(4)
def write_edited_cnn():
    configure_editing_hook("cnn", model={"type": "cnn", "channels": [2], "dropout": 0.1}, data=create_arrays((1, 6, 6)))


@register_fixture(3)
def write_edited_unet():
    configure_editing_hook("unet", model={"type": "unet", "channels": [2, 2]}, task="segmentation", data=create_masks())


@register_fixture(5)
def write_edited_gpt():
    configure_editing_hook("gpt", model=GPT | {"width": 4}, task="language_model", data=create_text())


@register_fixture(4, ARRAY_INPUT, process_count=2)
def write_two_processes():
    write_run_config(model=MLP | {"batch_norm": True, "dropout": 0.2}, data=create_arrays())


@register_fixture(4, ARRAY_INPUT, process_count=2)
def write_fsdp():
    write_run_config(train={"strategy": "fsdp"}, model=MLP, data=create_arrays(), hooks={"ema": {"decay": 0.9}})


PAUSE_HOOK = """from trainer_cli import Hook


class InSecondTrial(Hook):
    observes_only = True

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.work_dir.name == "trial-001" and runner.iter == 3:
            runner.request_stop(finished=False)
"""


def generate_sweep():
    Path("pause_sweep.py").write_text(PAUSE_HOOK)
    sweep = {"method": "grid", "prune": True, "space": {"optimizer.lr": [0.001, 0.05, 0.01]}}
    write_run_config(train={"num_passes": 2}, imports=["pause_sweep.py"], model=MLP, data=create_arrays(), sweep=sweep)
    run_cli("sweep", "hooks.pause=pause_sweep.InSecondTrial", code=75)
    store_project("sweep")
    run_cli("sweep")
    shutil.copy("run/results.csv", OUTPUT_DIRECTORY / "sweep/expected.csv")


def store_project(name):
    shutil.rmtree(OUTPUT_DIRECTORY / name, ignore_errors=True)
    ignored = shutil.ignore_patterns("__pycache__", ".lock", "train.log", "timing.jsonl", "predicted_masks")
    shutil.copytree(".", OUTPUT_DIRECTORY / name, symlinks=True, ignore=ignored)


def generate_fixture(name):
    write_project, stop_step, predict, process_count = WRITERS[name]

    def run_training(*overrides):
        if process_count == 1:
            run_cli("train", *overrides)
        else:
            shell("train", f"--nproc={process_count}", *overrides)

    write_project()
    run_training(f"train.max_steps={stop_step}")
    assert not json.loads(Path("run/last/manifest.json").read_text())["ends_pass"]
    flags = ["--config=trainer.yaml", "--init-model-path=run"]
    expected = {"stop_step": stop_step, "val": json.loads(run_cli("eval", *flags, "--split=val", "--json"))}
    if predict:
        expected |= {"predict": predict, "predictions": run_cli("predict", *flags, *predict)}
    if name == "masks":
        expected["predictions"] = [
            np.array(Image.open(path)).tolist() for path in sorted(Path("predicted_masks").iterdir())[:2]
        ]
    if name in ("table_classification", "chat_lora"):
        Model.load("run").export("model.bundle")
    if name == "table_classification":
        Path("model.key").write_bytes(bytes(range(32)))
        Model.load("run").export("sealed.bundle", key=bytes(range(32)))
    store_project(name)
    run_training()
    expected["metrics"] = logged()
    (OUTPUT_DIRECTORY / name / "expected.json").write_text(json.dumps(expected))
    shutil.copy("run/last/model.safetensors", OUTPUT_DIRECTORY / name / "expected.safetensors")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    for fixture_name in sys.argv[1:] or [*WRITERS, "sweep"]:
        print("Writing", fixture_name, flush=True)
        os.chdir(OUTPUT_DIRECTORY)
        shutil.rmtree(PROJECT_DIRECTORY, ignore_errors=True)
        PROJECT_DIRECTORY.mkdir()
        os.chdir(PROJECT_DIRECTORY)
        sys.path_importer_cache.clear()
        torch.manual_seed(0)
        if fixture_name == "sweep":
            generate_sweep()
        else:
            generate_fixture(fixture_name)
