"""The answer vocabulary, and the question heads that predict it."""

from collections import Counter
from collections.abc import Callable, Iterable

from deixis.checkpoints.sidecar_files import CLEVR_ANSWERS
from deixis.core.prompt import casefold_label
from deixis.core.sample import Sample

AnswerVocabulary = dict[str, list[str]]  # as in `Card.answers`
NO_ANSWER = (-1, -1)
_MAX_VOCABULARY_SIZE = 4000


def build_answer_lookup(vocabulary: AnswerVocabulary) -> Callable[[Sample], tuple[int, int]]:
    """Finds a sample's head and output. Where heads share a word, its type of question decides."""
    locations: dict[str, dict[str, tuple[int, int]]] = {}
    for index, (head, head_words) in enumerate(vocabulary.items()):
        for output, word in enumerate(head_words):
            locations.setdefault(casefold_label(word), {})[head] = (index, output)

    def find_answer(sample: Sample) -> tuple[int, int]:
        heads = {} if sample.answer is None else locations.get(casefold_label(sample.answer), {})
        return heads.get(sample.question_type or "", next(iter(heads.values()), NO_ANSWER))

    return find_answer


def select_vocabulary(samples: Iterable[Sample], head_words: AnswerVocabulary) -> AnswerVocabulary:
    """The model's vocabulary if it covers the answers, else CLEVR's, else the most frequent."""
    answers = Counter(
        casefold_label(sample.answer) for sample in samples if sample.answer is not None
    )
    for vocabulary in (head_words, CLEVR_ANSWERS):
        known_words = {casefold_label(word) for head in vocabulary.values() for word in head}
        if vocabulary and sum(answers[word] for word in known_words) >= 0.99 * answers.total():
            return vocabulary
    others = [
        word for word, _ in answers.most_common(_MAX_VOCABULARY_SIZE) if word not in ("no", "yes")
    ]
    return {"binary": ["no", "yes"], "word": [*others, "unknown"]}


def derive_head_sizes(vocabulary: AnswerVocabulary) -> tuple[tuple[str, tuple[int, ...]], ...]:
    sizes = {
        head: 1 if head == "binary" else len(head_words) for head, head_words in vocabulary.items()
    }
    return (("type", (len(vocabulary),)), *((head, (size,)) for head, size in sizes.items()))
