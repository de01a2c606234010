"""The command extensions of the language domain."""

from trainer_cli.manifest import CommandExtensions, CommandOption, Exporter

COMMANDS = CommandExtensions(
    recipes=(
        "domains.language.recipes.chat:ChatRecipe",
        "domains.language.recipes.preference:PreferenceRecipe",
        "domains.language.recipes.text:TextRecipe",
        "domains.language.recipes.grpo:GrpoRecipe",
        "domains.language.recipes.pairs:PairsRecipe",
        "domains.language.recipes.entities:EntityRecipe",
    ),
    init_tasks=(
        "language_model",
        "dpo",
        "kto",
        "reward_model",
        "grpo",
        "embedding",
        "reranking",
        "token_classification",
    ),
    options={
        "init": (
            CommandOption(
                "reward",
                list[str],
                "For GRPO: a built-in reward, a reward model or a function; repeat it for more.",
                metavar="NAME",
            ),
        ),
        "predict": (
            CommandOption("prompt", str, "The prompt for a language model to complete.", metavar="TEXT"),
            CommandOption("max_new_tokens", int, "By default 100 for text, and 512 for a chat response.", minimum=1),
            CommandOption(
                "temperature",
                float,
                "By default 0, which is greedy, or 1 with --top-k, --top-p or --num-samples above 1.",
                minimum=0,
            ),
            CommandOption("top_k", int, "Sample only from the k most probable tokens.", minimum=1),
            CommandOption("top_p", float, "The cumulative probability for nucleus sampling.", minimum=0, maximum=1),
            CommandOption("seed", int, "The seed for sampling. By default train.seed."),
            CommandOption("num_samples", int, "Write this many completions for each prompt.", minimum=1),
            CommandOption("stop", list[str], "End a completion before this text; repeat it for more.", metavar="TEXT"),
            CommandOption("system", str, "A system message for each prompt of a chat model.", metavar="TEXT"),
        ),
        "embed": (
            CommandOption("column", str, "The table's column of texts, if it has several.", metavar="COLUMN"),
            CommandOption("prompt_name", str, "The model's prompt to use, such as query or document.", metavar="NAME"),
        ),
        "export": (
            CommandOption(
                "dtype",
                str,
                "For gguf: f16 (the default), bf16, q8_0 or f32. For huggingface: f32 (the default), f16 or bf16.",
                metavar="DTYPE",
            ),
        ),
    },
    exporters=(
        Exporter(
            "huggingface",
            "domains.language.export:export_huggingface",
            writes_directory=True,
            option_names=("dtype",),
            required_packages=("transformers",),
        ),
        Exporter(
            "gguf",
            "domains.language.gguf.exporter:export_gguf",
            option_names=("dtype",),
            required_packages=("gguf", "transformers"),
        ),
        Exporter(
            "adapter", "domains.language.export:export_adapter", writes_directory=True, required_packages=("peft",)
        ),
    ),
    sample_formatters=(
        "domains.language.grpo.sample_formatting:format_prompt",
        "domains.language.sample_formatting:format_conversation",
        "domains.language.pairs.formatting:format_pair",
        "domains.language.entities.formatting:format_tagged_window",
    ),
    report_sections=("domains.language.entities.report_section:build_entity_section",),
)
