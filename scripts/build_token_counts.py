"""Rebuild `src/delta_agents/models/token_counts.txt`, the table behind the token estimate.

Each line has a word or a run of punctuation, then the most tokens that it takes on any reference
tokenizer: first without a leading space, then with one.
"""

import json
import re
from pathlib import Path

from tokenizers import Tokenizer

OUTPUT_PATH = Path(__file__).parents[1] / "src/delta_agents/models/token_counts.txt"
BYTE_LEVEL_MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SENTENCEPIECE_MODELS = ["FacebookAI/xlm-roberta-base", "google-t5/t5-small"]
# No tokenizer merges this character with ASCII.
PREFIX = "猫"


def list_pieces(tokenizers: list[Tokenizer]) -> list[str]:
    """The words and punctuation that every one of `tokenizers` has as a single token."""
    vocabularies = [set(json.loads(t.to_str())["model"]["vocab"]) for t in tokenizers]
    shared = set.intersection(*vocabularies)
    stems = {token.removeprefix("Ġ") for token in shared if re.fullmatch("Ġ[A-Za-z]+", token)}
    stems = {stem for stem in stems if stem.islower() or stem.istitle() or stem.isupper()}
    stems |= {stem.title() for stem in stems if stem.islower()}
    stems |= {
        token.removeprefix("Ġ")
        for token in set.union(*vocabularies)
        if re.fullmatch(r"Ġ?[!-/:-@\[-`{-~]{1,4}", token)
    }
    return sorted(stems)


def count_tokens(tokenizer: Tokenizer, pieces: list[str]) -> list[int]:
    """Count each piece after a prefix, since SentencePiece puts a space before a text's start."""
    compiled = tokenizer.compile()
    texts = [PREFIX + piece for piece in ["", *pieces]]
    prefix_count, *counts = (len(compiled.encode(text).ids) for text in texts)
    return [count - prefix_count for count in counts]


def main() -> None:
    byte_level = [Tokenizer.from_pretrained(name) for name in BYTE_LEVEL_MODELS]
    tokenizers = byte_level + [Tokenizer.from_pretrained(name) for name in SENTENCEPIECE_MODELS]
    pieces = list_pieces(byte_level)
    columns = [
        map(max, *(count_tokens(tokenizer, texts) for tokenizer in tokenizers), strict=True)
        for texts in (pieces, [" " + piece for piece in pieces])
    ]
    lines = [" ".join(map(str, row)) for row in zip(pieces, *columns, strict=True)]
    OUTPUT_PATH.write_text("\n".join(lines) + "\n", encoding="ascii")


if __name__ == "__main__":
    main()
