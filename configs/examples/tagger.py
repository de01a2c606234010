import random

from torch import nn
from torch.utils.data import Dataset

OPEN = 1  # Token 0 is padding.
CLOSE = 2
WORDS = range(3, 10)


class Brackets(Dataset):
    """Synthetic sentences. Each token's tag is its bracket nesting depth."""

    def __init__(self, count: int, seed: int = 0, longest: int = 30):
        generator = random.Random(seed)
        self.sentences = [self.generate_sentence(generator, generator.randint(4, longest)) for _ in range(count)]

    def generate_sentence(self, generator, length):
        tokens = []
        depths = []
        depth = 0
        for _ in range(length):
            tokens.append(generator.choice([*WORDS, *[OPEN] * 2 * (depth < 3), *[CLOSE] * 2 * (depth > 0)]))
            depth += (tokens[-1] == OPEN) - (tokens[-1] == CLOSE)
            depths.append(depth)
        return {"tokens": tokens, "target": depths}

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        return self.sentences[index]


class Tagger(nn.Module):
    def __init__(self, width: int = 32):
        super().__init__()
        self.embedding = nn.Embedding(10, width, padding_idx=0)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 4)

    def forward(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])
