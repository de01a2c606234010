"""LoRA compared with TRL, generation with transformers, and a text classifier with Hugging Face Trainer."""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from scripts.bench.gpu.harness import OURS, Options, Row, build_train_command, run_trainer
from scripts.bench.gpu.synthetic_text import generate_texts, write_model
from scripts.bench.gpu.timing import DEVICE, StepTimer, read_clock, write_result

_DECODER_SHAPES = {  # Those of Qwen2.5-1.5B and Llama-3.1-8B.
    "1.5b": {"model_type": "qwen2", "vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960}
    | {"num_hidden_layers": 28, "num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "8b": {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8},
}
_LORA_STEP_COUNTS = {"1.5b": 120, "8b": 80}
_LORA_BATCH_SIZE = 8
_LORA_LEARNING_RATE = 5e-4
_TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "TRL": {},
    "TRL, Liger, no checkpointing": {"use_liger_kernel": True, "gradient_checkpointing": False},
}
_PROMPT_COUNT = 32
_NEW_TOKEN_COUNT = 256
_CLASSIFIER_BATCH_SIZE = 32
_CLASSIFIER_STEP_COUNT = 312  # One epoch of Banking77.
_CLASS_COUNT = 77
_TRAINER_SETTINGS: dict[str, dict[str, Any]] = {
    "Hugging Face Trainer": {},
    "Hugging Face Trainer, workers, by length": {
        "dataloader_num_workers": 2,
        "train_sampling_strategy": "group_by_length",
    },
}


def _prepare_chat_config(size: str, step_count: int, options: Options) -> tuple[Path, Path, Path]:
    """Return the paths of a model, of conversations with GSM8K's lengths, and of the config that `init` writes."""
    model_path = options.directory / f"decoder-{size}"
    write_model(
        model_path, transformers.AutoModelForCausalLM, torch.bfloat16, options.is_smoke_test, **_DECODER_SHAPES[size]
    )
    sample_count = step_count * _LORA_BATCH_SIZE
    pairs = zip(generate_texts(sample_count, 75, 0.35, 0), generate_texts(sample_count, 120, 0.45, 1), strict=True)
    data_path = options.directory / f"chats-{size}-{step_count}.jsonl"
    data_path.write_text(
        "\n".join(json.dumps({"prompt": prompt, "completion": completion}) for prompt, completion in pairs)
    )
    config_path = data_path.with_suffix(".yaml")
    if not config_path.exists():
        run_trainer(options.directory, "init", str(data_path), f"--model={model_path}", f"--output={config_path}")
    return model_path, data_path, config_path


def build_lora_row(size: str, options: Options) -> Row:
    step_count = 4 if options.is_smoke_test else _LORA_STEP_COUNTS[size]
    model_path, data_path, config_path = _prepare_chat_config(size, step_count, options)
    overrides = [f"data.batch_size={_LORA_BATCH_SIZE}", "data.shuffle=false", "hooks.sample_answers=null"]
    command = build_train_command(config_path, step_count, *overrides, "optimizer.schedule.warmup_steps=0")
    contenders = {
        OURS: command,
        f"{OURS}, compiled": [*command, "train.compile=true"],
        f"{OURS}, nondeterministic": [*command, "train.deterministic=false"],
    }
    for name in _TRL_SETTINGS:
        contenders[name] = ["-m", __name__, "trl", name, str(model_path), str(data_path), "{run}"]
    return Row(contenders, dict(zip(_TRL_SETTINGS, (4, 2) if size == "1.5b" else (2, 1.3), strict=True)))


def build_generation_row(options: Options) -> Row:
    """trainer loads a LoRA run. The peer loads the base model, which has the same cost as a merged export."""
    step_count = 4 if options.is_smoke_test else _LORA_STEP_COUNTS["1.5b"]
    model_path, _, config_path = _prepare_chat_config("1.5b", step_count, options)
    run_path = options.directory / "generation-run"
    overrides = ["train.num_steps=1", "data.val_fraction=null", "hooks.sample_answers=null", "train.speedups=false"]
    run_trainer(options.directory, "train", f"--config={config_path}", f"--save-dir={run_path}", *overrides)
    token_count = "4" if options.is_smoke_test else str(_NEW_TOKEN_COUNT)
    contenders = {
        OURS: ["-m", __name__, "generate", OURS, str(run_path), token_count],
        "transformers": ["-m", __name__, "generate", "transformers", str(model_path), token_count],
    }
    return Row(contenders, {"transformers": 4})


def build_classifier_row(options: Options) -> Row:
    """BERT-base on texts with Banking77's lengths."""
    step_count = 4 if options.is_smoke_test else _CLASSIFIER_STEP_COUNT
    model_path = options.directory / "bert"
    write_model(
        model_path, transformers.AutoModel, torch.float32, options.is_smoke_test, model_type="bert", vocab_size=30522
    )
    data_path = options.directory / "intents.csv"
    with data_path.open("w", newline="") as file:
        texts = generate_texts(step_count * _CLASSIFIER_BATCH_SIZE, 13, 0.65, 0)
        rows = [(f"w{index % _CLASS_COUNT} {text}", f"c{index % _CLASS_COUNT}") for index, text in enumerate(texts)]
        csv.writer(file).writerows([("text", "label"), *rows])
    config_path = Path("configs/finetune_distilbert.yaml").absolute()
    overrides = [f"model.name={model_path}", f"data.train.path={data_path}", "train.precision=auto"]
    command = build_train_command(config_path, step_count, *overrides, f"data.batch_size={_CLASSIFIER_BATCH_SIZE}")
    contenders = {OURS: command, f"{OURS}, nondeterministic": [*command, "train.deterministic=false"]}
    for name in _TRAINER_SETTINGS:
        contenders[name] = ["-m", __name__, "classify", name, str(model_path), str(data_path), "{run}"]
    return Row(contenders, dict.fromkeys(_TRAINER_SETTINGS, 3))


def _train_with_timer(trainer: Any, step_count: int) -> None:
    timer = StepTimer(step_count)
    run_training_step = trainer.training_step
    losses = []

    def record_loss(*args: Any, **kwargs: Any) -> Any:
        losses[:] = [run_training_step(*args, **kwargs)]
        return losses[0]

    class TimerCallback(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            timer.record_step(losses[0])

    trainer.training_step = record_loss
    trainer.add_callback(TimerCallback())
    trainer.train()


def run_trl(name: str, model_path: str, data_path: str, output_directory: str) -> None:
    import datasets
    import peft
    import trl

    rows = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "completion": [{"role": "assistant", "content": row["completion"]}],
        }
        for row in map(json.loads, Path(data_path).read_text().splitlines())
    ]
    arguments = trl.SFTConfig(
        output_directory,
        num_train_epochs=1,
        per_device_train_batch_size=_LORA_BATCH_SIZE,
        learning_rate=_LORA_LEARNING_RATE,
        train_sampling_strategy="sequential",
        use_cpu=DEVICE == "cpu",
        **_TRL_SETTINGS[name],
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.bfloat16, device_map=DEVICE),
        arguments,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(model_path),
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    _train_with_timer(trainer, len(rows) // _LORA_BATCH_SIZE)


def run_classifier_peer(name: str, model_path: str, data_path: str, output_directory: str) -> None:
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model_path)
    with Path(data_path).open(newline="") as file:
        samples = [{**tokenizer(row["text"]), "label": int(row["label"][1:])} for row in csv.DictReader(file)]
    arguments = transformers.TrainingArguments(
        output_directory,
        num_train_epochs=1,
        per_device_train_batch_size=_CLASSIFIER_BATCH_SIZE,
        warmup_steps=10,
        logging_steps=50,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        **_TRAINER_SETTINGS[name],
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_path, num_labels=_CLASS_COUNT)
    trainer = transformers.Trainer(model, arguments, train_dataset=samples, processing_class=tokenizer)
    _train_with_timer(trainer, len(samples) // _CLASSIFIER_BATCH_SIZE)


def run_generation(contender: str, model_path: str, token_count: str) -> None:
    """Time the first call after loading, which includes any warm-up and capture. `ms` is per decoding step."""
    prompts = generate_texts(_PROMPT_COUNT, 75, 0.35, 2)
    max_new_tokens = int(token_count)
    if contender == OURS:
        from trainer_cli import Model

        model = Model.load(model_path)
        start_time = read_clock()
        model.predict_raw(prompts, max_new_tokens=max_new_tokens)
    else:
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model_path, padding_side="left")
        peer = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.bfloat16, device_map=DEVICE)
        start_time = read_clock()
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokenizer.batch_decode(peer.generate(**inputs.to(DEVICE), max_new_tokens=max_new_tokens, do_sample=False))
    write_result(ms=1000 * (read_clock() - start_time) / max_new_tokens)


if __name__ == "__main__":
    {"trl": run_trl, "classify": run_classifier_peer, "generate": run_generation}[sys.argv[1]](*sys.argv[2:])
