"""The tasks that read a sentence: grounding, referring and answering."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from deixis.core.detections import Detections, Span
from deixis.core.errors import PromptError
from deixis.core.prompt import LEADING_DETERMINERS, Prompt, Threshold, check_text, check_threshold
from deixis.media.images import ImageLike
from deixis.networks.mdetr import expand_answer_logits
from deixis.predict.engine import Engine
from deixis.predict.postprocessing import scoring
from deixis.predict.postprocessing.phrases import (
    Mention,
    Phrases,
    discover_phrases,
    find_active_tokens,
    find_phrases,
)
from deixis.predict.postprocessing.referent import select_referent
from deixis.predict.postprocessing.results import DetectionsBuilder, QueryPredictions
from deixis.predict.postprocessing.scoring import SelectedQueries
from deixis.predict.preprocessing.expressions import (
    NounPhrase,
    find_request_end,
    is_connecting_word,
    parse_referent,
)
from deixis.predict.preprocessing.images import PreprocessedImage
from deixis.predict.preprocessing.tokenization import Caption

_RANKED_PER_PHRASE = 100
_RANKED_REFERENTS = 10  # for precision@10


@dataclass(frozen=True)
class Answer:
    text: str
    confidence: float
    evidence: Detections  # the objects that the model found for the question's words

    def to_dict(self) -> dict[str, Any]:
        answer = {"answer": self.text, "confidence": round(self.confidence, 5)}
        return self.evidence.to_dict() | answer

    def draw(self, image: ImageLike) -> Image.Image:
        """The evidence on a copy of `image`, above the question and the answer."""
        caption = f"{self.evidence.caption} Answer: {self.text} ({self.confidence:.2f})"
        return replace(self.evidence, caption=caption).draw(image)

    def _repr_html_(self) -> str:
        from deixis.media.notebook import render_answer_html

        return render_answer_html(self.text, self.confidence, self.evidence)


class _SentencePass:
    """One forward pass over an image and a sentence. Use it inside `engine.enter_inference()`."""

    def __init__(self, engine: Engine, image: PreprocessedImage, caption: Caption) -> None:
        self.engine, self.image, self.caption = engine, image, caption
        self.features = engine.encode([image])
        self.outputs = engine.decode(self.features, engine.steps.encode_text(caption.tokens))
        self.probability = scoring.compute_probabilities(engine.family, self.outputs.last.logits[0])

    def score_phrases(self, members: Tensor) -> Tensor:
        family, is_word = self.engine.family, self.caption.is_word
        return scoring.compute_label_scores(family, self.probability, members, is_word)

    def score_referent(self, span: Span) -> Tensor:
        """[Q]: how well each query matches the noun phrase at `span`."""
        members = self.caption.build_positive_map([[span]]) & self.caption.is_word[:, None]
        if not members.any():
            return torch.zeros(len(self.probability))
        if self.engine.traits.uses_softmax:
            peaks = scoring.compute_peak_probability(self.probability, members)[:, 0]
            highest = self.probability[:, : len(members)].amax(1).clamp(min=1e-12)
            return scoring.compute_objectness(self.probability) * (2 * peaks / highest).clamp(max=1)
        # A mean, like the scores that the threshold was chosen for. Words that the query does not
        # respond to, such as a verb that the parser left in the phrase, are excluded.
        probability = self.probability[:, : len(members)][:, members[:, 0]]
        is_active = find_active_tokens(self.engine.family, probability)
        return (probability * is_active).sum(1) / is_active.sum(1)

    def discover_phrases(self, threshold: float, masks: bool) -> Detections:
        result = discover_phrases(self.engine.family, self.probability, self.caption, threshold)
        return self.build_detections(*result, masks)

    def build_detections(
        self, selected: SelectedQueries, mentions: list[Mention], masks: bool
    ) -> Detections:
        """The labels of `selected` index `mentions`."""
        names = [mention.label for mention in mentions]
        builder = DetectionsBuilder(self.engine.steps.mask_head, self.features, self.image, names)
        predictions = QueryPredictions.from_outputs(self.outputs, 0, selected, masks)
        detections = builder.build_instances([predictions], masks)
        matched = [mentions[index] for index in detections.label_ids]
        return replace(
            detections,
            label_ids=np.array([mention.label_id for mention in matched], dtype=np.int64),
            spans=[list(mention.spans) for mention in matched],
            caption=self.caption.text,
        )


def _tokenize_sentence(
    engine: Engine, text: str, mentions: Sequence[Mention] = (), omitted: Sequence[Span] = ()
) -> Caption:
    # Neither a named phrase nor a number such as 3.5 is split at its periods.
    unbroken = [span for mention in mentions for span in mention.spans]
    unbroken += [match.span() for match in re.finditer(r"\d\.\d", text)]
    caption = engine.tokenizing.encode_caption(text, unbroken, omitted)
    has_tokens = caption.build_positive_map([mention.spans for mention in mentions]).any(0)
    for mention, is_valid in zip(mentions, has_tokens, strict=True):
        if not is_valid:
            raise PromptError(f"The phrase {mention.label!r} has no words.")
    return caption


def _check_vocabulary(engine: Engine, caption: Caption, is_strict: bool = False) -> None:
    """Reject unknown words. Unless `is_strict`, a connecting word or a symbol is only logged."""
    for span in caption.unknown_spans:
        word = caption.text[slice(*span)]
        message = (
            f"{engine.name} cannot read the word {word!r} in {caption.text[:80]!r}. "
            f"{engine.tokenizing.suggest_words(word)}"
        ).strip()
        is_content_word = any(map(str.isalnum, word)) and not is_connecting_word(caption.text, span)
        if is_strict or is_content_word:
            raise PromptError(message)
        logging.getLogger("deixis").warning("%s", message)


def ground(
    engine: Engine,
    image: PreprocessedImage,
    text: str,
    phrases: Phrases | None,
    threshold: Threshold,
    masks: bool,
    ranked: bool,
) -> Detections:
    check_text(text, "The caption")
    default = engine.card.threshold
    mentions = [] if phrases is None else find_phrases(text, phrases)
    caption = _tokenize_sentence(engine, text, mentions)
    if not ranked:
        _check_vocabulary(engine, caption)
    with engine.enter_inference():
        if phrases is None:
            min_score = 0 if ranked else check_threshold(threshold, default)
            return _SentencePass(engine, image, caption).discover_phrases(min_score, masks)
        labels = tuple(mention.label for mention in mentions)
        thresholds = torch.tensor(Prompt(labels, labels).resolve_thresholds(threshold, default))
        sentence = _SentencePass(engine, image, caption)
        if ranked:
            selected = _rank_for_each_phrase(sentence, mentions)
        else:
            spans = [_strip_determiners(text, mention.spans) for mention in mentions]
            selected = scoring.select_best_label(
                sentence.score_phrases(caption.build_positive_map(spans))
            )
            selected = selected.select_rows(selected.scores >= thresholds[selected.labels])
        return sentence.build_detections(selected, mentions, masks)


def _strip_determiners(text: str, spans: list[Span]) -> list[Span]:
    """A model need not respond to the article of a phrase, so it is left out of the mean."""
    (start, end), *rest = spans
    match = LEADING_DETERMINERS.match(text[start:end].rstrip())
    return [(start + match.end(), end), *rest] if match else spans


def _rank_for_each_phrase(sentence: _SentencePass, mentions: list[Mention]) -> SelectedQueries:
    members = sentence.caption.build_positive_map([mention.spans for mention in mentions])
    scores = sentence.score_phrases(members)
    if sentence.engine.traits.uses_softmax:  # as MDETR's authors rank for Flickr30k
        scores = scoring.compute_peak_probability(sentence.probability, members)
    label_ids = torch.tensor([mention.label_id for mention in mentions])
    parts = []
    for label_id in label_ids.unique():
        selected = scoring.select_best_label(scores.masked_fill(label_ids != label_id, -1))
        parts.append(
            selected.select_rows(selected.scores.argsort(descending=True)[:_RANKED_PER_PHRASE])
        )
    return SelectedQueries(*map(torch.cat, zip(*parts, strict=True)))


def refer(
    engine: Engine,
    image: PreprocessedImage,
    text: str,
    threshold: float | None,
    masks: bool,
    ranked: bool,
) -> Detections:
    check_text(text, "The expression")
    min_score = check_threshold(threshold, engine.card.threshold)
    span = len(text) - len(text.lstrip()), len(re.sub(r"[\s.]+\Z", "", text))
    mentions = [Mention(0, text, [span])]
    caption = _tokenize_sentence(engine, text, mentions)
    phrase = parse_referent(text) or NounPhrase(span)
    if not ranked:
        _check_vocabulary(engine, caption)
        omitted = [(0, find_request_end(text)), *caption.unknown_spans]
        caption = _tokenize_sentence(engine, text, mentions, omitted)
    with engine.enter_inference():
        sentence = _SentencePass(engine, image, caption)
        last_layer, probability = sentence.outputs.last, sentence.probability
        if ranked or last_layer.referred is not None:
            is_softmax = engine.traits.uses_softmax
            scores = scoring.compute_objectness(probability) if is_softmax else probability.amax(1)
            if last_layer.referred is not None:  # trained to tell the referent from a landmark
                scores = scores * last_layer.referred[0].sigmoid().cpu()
            queries = scores.argsort(descending=True, stable=True)
            queries = queries[: _RANKED_REFERENTS if ranked else 1]
        else:
            scores, boxes = sentence.score_referent(phrase.span), last_layer.boxes[0].cpu()
            # Below the default, a low `threshold` would let background queries win on position.
            cutoff = max(min_score, engine.card.threshold)
            queries = torch.tensor(
                [select_referent(phrase, sentence.score_referent, boxes, cutoff)]
            )
        if not ranked:
            queries = queries[scores[queries] >= min_score]
        selected = SelectedQueries(queries, torch.zeros_like(queries), scores[queries])
        return sentence.build_detections(selected, mentions, masks)


def ask(
    engine: Engine,
    image: PreprocessedImage,
    question: str,
    vocabulary: dict[str, list[str]],
    masks: bool,
) -> Answer:
    check_text(question, "The question")
    caption = _tokenize_sentence(engine, question)
    _check_vocabulary(engine, caption, is_strict=True)  # any word can change the answer
    with engine.enter_inference():
        sentence = _SentencePass(engine, image, caption)
        logits = {name: values[0] for name, values in sentence.outputs.answers.items()}
        type_confidence, head_index = logits["type"].softmax(0).max(0)
        head = list(vocabulary)[head_index]
        confidence, index = expand_answer_logits(logits[head]).softmax(0).max(0)
        evidence = sentence.discover_phrases(engine.card.threshold, masks)
        return Answer(vocabulary[head][index], float(type_confidence * confidence), evidence)
