"""Files stored beside the weights: configs, the tokenizer and answer vocabularies."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import BertWordPieceTokenizer, Tokenizer

from deixis.checkpoints.download import download_file, fetch_hub_file
from deixis.core.cache import get_cache_directory
from deixis.core.errors import CheckpointError, translate_errors
from deixis.networks.architecture import Architecture
from deixis.nn.text import TextConfig

# Official files contain no tokenizer. These are the ones used in training, with their sizes.
_DEFAULT_TOKENIZERS = {
    "bert": ("google-bert/bert-base-uncased", 30522),
    "roberta": ("FacebookAI/roberta-base", 50265),
}

GQA_ANSWERS_FILE = "gqa_answer2id_by_type.json"
GQA_ANSWERS_URL = "https://nyu.box.com/shared/static/j4rnpo8ixn6v0iznno2pim6ffj3jyaj8.json"
_GQA_TYPES = ("obj", "attr", "rel", "global", "cat")
CLEVR_ANSWERS = {
    "binary": ["no", "yes"],
    "attr": [
        *("small", "large", "gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"),
        *("cube", "sphere", "cylinder", "rubber", "metal"),
    ],
    "count": [str(count) for count in range(20)],
}


@dataclass(frozen=True)
class ModelLocation:
    """A directory, or a Hub repository."""

    root: Path | str
    is_cache: bool = False

    @property
    def is_immutable(self) -> bool:
        """Caches replace a file with a new one, and never modify it in place."""
        return self.is_cache or isinstance(self.root, str)

    def find_file(self, *names: str) -> Path | None:
        """Return the first of `names` that exists."""
        if isinstance(self.root, Path):
            return next((path for name in names if (path := self.root / name).is_file()), None)
        return fetch_hub_file(self.root, *names)

    def read_json(self, name: str) -> dict[str, Any]:
        path = self.find_file(name)
        return read_json(path) if path else {}


def read_json(path: Path) -> dict[str, Any]:
    context = f"{path.name} is not readable JSON"
    with translate_errors(CheckpointError, context, ValueError, RecursionError):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise CheckpointError(f"{path.name} does not contain a JSON object")
    return content


def read_tokenizer(
    location: ModelLocation, text: TextConfig | None, allow_default: bool
) -> Tokenizer | None:
    """`allow_default` downloads the standard tokenizer if `location` has none."""
    if text is None:
        return None
    path = location.find_file("tokenizer.json", *["vocab.txt"] * (text.kind == "bert"))
    repository, default_size = _DEFAULT_TOKENIZERS[text.kind]
    if path is None and allow_default and text.vocabulary == default_size:
        hint = "With a local copy, put it beside the weights."
        path = fetch_hub_file(repository, "tokenizer.json", hint=hint)
    if path is None:
        raise CheckpointError("tokenizer.json is missing beside the weights")
    # The library raises no narrower type than Exception.
    with translate_errors(CheckpointError, f"{path.name} is not a tokenizer", Exception):
        if path.name == "vocab.txt":
            tokenizer = Tokenizer.from_str(BertWordPieceTokenizer(str(path)).to_str())
        else:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
    # transformers saves the settings of its last call, which would pad or cut every prompt.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    unused_row_count = text.vocabulary - tokenizer.get_vocab_size()
    if unused_row_count < 0 or (unused_row_count and text.vocabulary == default_size):
        raise CheckpointError(
            f"{path} is the tokenizer of another model: it has {tokenizer.get_vocab_size()} "
            f"tokens, expected {text.vocabulary}"
        )
    return tokenizer


def find_gqa_answers(location: ModelLocation, architecture: Architecture) -> dict[str, list[str]]:
    """Read the answer vocabulary if it is available. Only `ask` requires it."""
    path = location.find_file(GQA_ANSWERS_FILE) or ModelLocation(get_cache_directory()).find_file(
        GQA_ANSWERS_FILE
    )
    return _read_gqa_answers(path, architecture) if path else {}


def fetch_gqa_answers(architecture: Architecture) -> dict[str, list[str]]:
    path = get_cache_directory() / GQA_ANSWERS_FILE
    if not path.exists():
        download_file(GQA_ANSWERS_URL, path, hint="With a local copy, put it beside the weights.")
    try:
        return _read_gqa_answers(path, architecture)
    except CheckpointError:
        path.unlink()  # it may be an error page, which must not stay cached
        raise


def _read_gqa_answers(path: Path, architecture: Architecture) -> dict[str, list[str]]:
    by_head = {
        name.removeprefix("answer_"): vocabulary for name, vocabulary in read_json(path).items()
    }
    sizes = {name: layers[-1] for name, layers in architecture.answer_heads}
    answers = {}
    for head in _GQA_TYPES:
        vocabulary = by_head.get(head)
        if not isinstance(vocabulary, dict) or not all(
            i in range(sizes[head]) for i in vocabulary.values()
        ):
            raise CheckpointError(f"{path} has no answer vocabulary that matches the {head!r} head")
        by_index = {index: word for word, index in vocabulary.items()}
        answers[head] = [by_index.get(index, "unknown") for index in range(sizes[head])]
    return answers
