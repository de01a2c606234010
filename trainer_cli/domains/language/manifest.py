"""The components and extensions that the language domain registers."""

from trainer_cli.domains.language.command_manifest import COMMANDS
from trainer_cli.manifest import Manifest

MANIFEST = Manifest(
    components={
        "model": {
            "gpt": "domains.language.models.gpt:Gpt",
            "huggingface": "domains.language.models.huggingface:build_huggingface_model",
        },
        "task": {
            "language_model": "domains.language.task:LanguageModel",
            "dpo": "domains.language.post_training.dpo:Dpo",
            "kto": "domains.language.post_training.kto:Kto",
            "reward_model": "domains.language.post_training.reward_model:RewardModel",
            "embedding": "domains.language.embedding.task:Embedding",
            "reranking": "domains.language.ranking.task:Reranking",
            "token_classification": "domains.language.entities.task:TokenClassification",
            "grpo": "domains.language.grpo.task:Grpo",
        },
        "reward": {
            "exact_match": "domains.language.rewards.text_rewards:ExactMatch",
            "final_number": "domains.language.rewards.text_rewards:FinalNumber",
            "valid_json": "domains.language.rewards.text_rewards:ValidJson",
            "rouge_l": "domains.language.rewards.text_rewards:RougeL",
            "bleu": "domains.language.rewards.text_rewards:Bleu",
            "reward_model": "domains.language.rewards.model_reward:ModelReward",
        },
        "source": {
            "text": "domains.language.text_source:TextSource",
            "mixture": "domains.language.mixture:MixtureSource",
            "chat": "domains.language.chat.source:ChatSource",
            "preference": "domains.language.preferences.source:PreferenceSource",
            "pairs": "domains.language.pairs.source:PairSource",
            "tagged_text": "domains.language.entities.source:TaggedTextSource",
            "prompts": "domains.language.grpo.source:PromptSource",
        },
        "op": {
            "tokenize": "domains.language.tokenize_op:Tokenize",
        },
        "hook": {
            "sample_answers": "domains.language.sample_answers:SampleAnswers",
            "sample_completions": "domains.language.grpo.sample_completions:SampleCompletions",
        },
        "encoder": {
            "chat_tokens": "domains.language.chat.encoder:ChatTokens",
            "embedding_tokens": "domains.language.embedding.tokens:EmbeddingTokens",
            "window_tokens": "domains.language.entities.tokens:WindowTokens",
        },
        "speedup": {
            "packed_weights": "domains.language.speedups.packed_weights:PackedWeights",
            "chunked_loss": "domains.language.speedups.chunked_loss:ChunkedLoss",
            "flat_tokens": "domains.language.speedups.sequence_packing:SequencePacking",
            "length_groups": "domains.language.speedups.length_groups:LengthGroups",
        },
    },
    routes=("domains.language.serving.routes:build_routes", "domains.language.embedding.routes:build_routes"),
    commands=COMMANDS,
    behavior_changes=("domains.language.behavior_changes:list_behavior_changes",),
    task_inferrers=("domains.language.task_inference:infer_task_type",),
)
