import pytest

import deixis
from tests.metrics.builders import (
    create_caption_sample,
    create_expression_sample,
    create_question_sample,
)
from tests.workflows.evaluation.fakes import (
    A,
    B,
    C,
    FakeModel,
    create_dataset,
    write_json,
    write_lines,
)


def evaluate_twice(dataset, model, directory):
    """From the model, and from the predictions that it leaves."""
    first = deixis.evaluate(dataset, model, output=directory / "out")
    again = deixis.evaluate(dataset, predictions=directory / "out/predictions.json")
    assert (again.figures, again.rows, again.notes) == (first.figures, first.rows, first.notes)
    return first


@pytest.fixture
def captions(tmp_path):
    samples = [
        create_caption_sample("A cat near a dog.", {"A cat": [A], "a dog": [B]}),
        create_caption_sample("Sky", {}),
    ]
    return create_dataset(tmp_path, "ground", samples)


def test_grounding_recall_from_model(captions, tmp_path):
    candidates = [("A cat", A, 0.9), *[("a dog", C, 0.4)] * 4, ("a dog", B, 0.1)]
    model = FakeModel({"A cat near a dog.": candidates + [("A cat", C, 0)] * 99}, tasks=["ground"])
    result = evaluate_twice(captions, model, tmp_path)
    assert (result["recall@1"], result["recall@5"]) == (0.5, 1)


def test_phrase_matches_by_label_or_overlapping_spans(captions, tmp_path):
    boxes = [{"label": "a cat", "box": A}, {"spans": [[13, 16]], "box": B}]
    boxes.append({"label": "near", "box": C})
    line = {"image": "1.png", "caption": "a cat near a dog", "detections": boxes}
    result = deixis.evaluate(captions, predictions=write_lines(tmp_path / "found.jsonl", [line]))
    assert result["recall@1"] == 1
    assert result.notes == ["Boxes skipped because their phrase is not labelled: 1."]


def test_referring_separates_ranked_from_thresholded_boxes(tmp_path):
    targets = {"left": [A], "right": [C], "a unicorn": [], "a ghost": []}
    samples = [create_expression_sample(text, boxes, masks=True) for text, boxes in targets.items()]
    scores = dict(zip(targets, [0.2, 0.9, 0.2, 0.9], strict=True))
    model = FakeModel(
        {text: [(text, A, scores[text])] for text in targets}, None, ["refer", "segment"]
    )
    result = evaluate_twice(create_dataset(tmp_path, "refer", samples), model, tmp_path)
    assert result["precision@1"] == result["no_target_accuracy"] == result["mask_IoU"] == 0.5


def test_referring_to_several_objects(tmp_path):
    dataset = create_dataset(
        tmp_path, "refer", [create_expression_sample("cubes", [A, B, C], masks=True)]
    )
    outputs = {"cubes": [("cubes", A, 0.9), ("cubes", B, 0.6), ("cubes", C, 0.1)]}
    result = evaluate_twice(dataset, FakeModel(outputs, tasks=["refer", "segment"]), tmp_path)
    assert (result["mask_IoU"], result["box_F1"]) == pytest.approx((2 / 3, 0.8))


def test_repeated_expression_accepts_shared_or_separate_entries(tmp_path):
    dataset = create_dataset(
        tmp_path,
        "refer",
        [create_expression_sample("cup", [A]), create_expression_sample("Cup", [B])],
    )
    lines = [{"image": "1.png", "text": "cup", "detections": [{"box": box}]} for box in (A, B)]
    for count, expected in (1, 0.5), (2, 1):
        file = write_lines(tmp_path / "found.jsonl", lines[:count])
        assert deixis.evaluate(dataset, predictions=file)["precision@1"] == expected


def test_answer_accuracy_skips_unanswered_questions(tmp_path):
    answers = {"how many?": "2", "what?": "cube", "why?": None}
    samples = [
        create_question_sample(text, answer, question_type=text) for text, answer in answers.items()
    ]
    model = FakeModel({"how many?": "2", "what?": "ball"}, tasks=["ask"])
    result = evaluate_twice(create_dataset(tmp_path, "ask", samples), model, tmp_path)
    assert (result["accuracy"], result.rows["how many?"]["accuracy"]) == (0.5, 1)
    assert "no answer: 1" in result.notes[0]


def test_gqa_submission_may_omit_unbalanced_questions(shared_data, tmp_path):
    file = write_json(tmp_path / "a.json", [{"questionId": "202218649", "prediction": "picture"}])
    result = deixis.evaluate(shared_data / "gqa_sample", predictions=file)
    assert result["accuracy"] == 1
    assert "balanced ones only: 1" in result.notes[0]


def test_refcoco_ground_truth_scores_full_precision(shared_data, tmp_path):
    dataset = deixis.open_dataset(shared_data / "refcoco", split="refcoco_testB")
    boxes = ([{"box": box} for box in one.detections.boxes.tolist()] for one in dataset)
    lines = [
        {"image": one.name, "caption": one.caption, "detections": phrase_boxes}
        for one, phrase_boxes in zip(dataset, boxes, strict=True)
    ]
    result = deixis.evaluate(dataset, predictions=write_lines(tmp_path / "found.jsonl", lines))
    assert (result["precision@1"], len(result.predictions), result.notes) == (1, 17, [])


def test_file_without_matching_captions_is_rejected(captions, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"image": "1.png", "caption": "x", "detections": []}])
    with pytest.raises(deixis.DeixisError, match="No entry"):
        deixis.evaluate(captions, predictions=file)


def test_referring_precision_at_k_uses_ranked_candidates(tmp_path):
    dataset = create_dataset(tmp_path, "refer", [create_expression_sample("cup", [A])])
    model = FakeModel({"cup": [*[("cup", B, 0.9)] * 5, ("cup", A, 0.1)]}, tasks=["refer"])
    result = evaluate_twice(dataset, model, tmp_path)
    assert [result[f"precision@{k}"] for k in (1, 5, 10)] == [0, 0, 1]


def test_gqa_counts_balanced_questions_only(tmp_path):
    questions = {
        str(n): {"question": f"Is it {n}?", "imageId": "1", "answer": "yes", "isBalanced": n < 2}
        for n in range(4)
    }
    dataset = write_json(tmp_path / "val_all_questions.json", questions)
    answers = [{"questionId": str(n), "prediction": "no" if n else "yes"} for n in range(4)]
    result = deixis.evaluate(dataset, predictions=write_json(tmp_path / "a.json", answers))
    assert result["accuracy"] == 0.5 and "balanced ones only: 2" in result.notes[0]


def test_unreadable_question_counts_as_wrong(tmp_path):
    samples = [create_question_sample(text, "2") for text in ("how many?", "hw mny?")]
    model = FakeModel({"how many?": "2"}, tasks=["ask"])
    result = deixis.evaluate(create_dataset(tmp_path, "ask", samples), model)
    assert result["accuracy"] == 0.5 and "count as wrong: 1" in result.notes[0]
