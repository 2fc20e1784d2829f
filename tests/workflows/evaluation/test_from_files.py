import json
import subprocess
import sys

import pytest
from PIL import Image

import deixis
from deixis.core.masks import Rle
from tests.metrics.builders import COCO_METRIC_NAMES, compute_pycocotools_metrics, create_box_mask
from tests.workflows.evaluation.fakes import (
    SCENES,
    A,
    B,
    C,
    create_perfect_lines,
    create_perfect_results,
    to_xywh,
    write_coco,
    write_image,
    write_json,
    write_lines,
)


@pytest.fixture
def score(annotations, tmp_path):
    def run(entries, dataset=annotations, **options):
        file = write_json(tmp_path / "found.json", entries)
        return deixis.evaluate(dataset, predictions=file, **options)

    return run


def test_coco_fixture_metrics_equal_pycocotools(shared_data, cli):
    ground_truth = shared_data / "coco_eval_fixtures/sampled_gts_bbox_area.json"
    results = ground_truth.with_name("instances_val2014_fakebbox100_results.json")
    printed = json.loads(cli("evaluate", ground_truth, "--predictions", results, "--json").out)
    expected = compute_pycocotools_metrics(
        *(json.loads(file.read_bytes()) for file in (ground_truth, results))
    )
    assert {name: printed[name] for name in COCO_METRIC_NAMES} == pytest.approx(expected, abs=1e-12)


def test_mask_ap_on_real_polygons_and_crowds(shared_data, score):
    file = shared_data / "coco_val2017/annotations/instances_val2017.json"
    results = []
    for sample in deixis.open_dataset(file).samples[:40]:
        for row, region in enumerate(sample.detections.regions or []):
            mask = region.decode()
            mask[:, row % 5 :] = mask[:, : mask.shape[1] - row % 5].copy()
            entry = {"image_id": sample.image_id, "label": sample.detections.labels[row]}
            results.append(entry | {"segmentation": Rle.encode(mask).to_coco(), "score": row % 7})
    result = score(results, file)
    ground_truth = json.loads(file.read_bytes())
    ids = {category["name"]: category["id"] for category in ground_truth["categories"]}
    results = [entry | {"category_id": ids[entry["label"]]} for entry in results]
    assert result.task == "segment"
    assert result.figures == pytest.approx(
        compute_pycocotools_metrics(ground_truth, results, "segm"), abs=1e-12
    )


def test_panoptic_labels_score_one_against_themselves(shared_data):
    file = shared_data / "coco_panoptic_sample/panoptic_examples.json"
    result = deixis.evaluate(file, predictions=file)
    assert (result.task, result["PQ"], result["PQ_things"], result["PQ_stuff"]) == (
        ("panoptic", 1, 1, 1)
    )


@pytest.mark.parametrize("first_id", [0, 1, 5])
def test_perfect_predictions_with_annotation_ids_from_zero(tmp_path, score, first_id):
    categories = dict(enumerate(["cat", "dog", "Traffic_Light"], first_id))
    file = write_coco(tmp_path / "other", categories=categories)
    result = score(create_perfect_results(file), file)
    assert (result.task, result["AP"], result.notes) == ("detect", 1, [])
    assert list(result.rows) == list(categories.values())


def test_300_objects_in_one_image(tmp_path, cli):
    grid = [("cat", [x, y, x + 8, y + 8]) for x in range(0, 200, 10) for y in range(0, 150, 10)]
    file = write_coco(tmp_path / "dense", {"a.png": grid})
    results = write_json(tmp_path / "found.json", create_perfect_results(file))
    run = cli("evaluate", file, "--predictions", results, "--json")
    assert json.loads(run.out)["AP"] == 1
    assert "raised from 100 to 300" in run.err


@pytest.mark.parametrize("task", ["detect", "segment"])
@pytest.mark.parametrize("text", ["[]", "", json.dumps({"image": "a.png", "detections": []})])
def test_no_predictions(annotations, tmp_path, cli, text, task):
    (tmp_path / "found.json").write_text(text)
    options = "--predictions", tmp_path / "found.json", "--task", task, "-o", tmp_path / "out"
    run = cli("evaluate", annotations, *options, "--json")
    assert (run.code, json.loads(run.out)["AP"]) == (0, 0)
    assert "no predictions" in run.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("directory", ["", "./data/", "C:\\Users\\Zoë\\My photos\\"])
def test_json_lines_accept_encodings_and_path_styles(annotations, tmp_path, encoding, directory):
    lines = [
        json.dumps(line, ensure_ascii=False) for line in create_perfect_lines(directory=directory)
    ]
    (tmp_path / "found.jsonl").write_bytes(("\r\n".join(lines) + "\r\n\r\n").encode(encoding))
    result = deixis.evaluate(annotations, predictions=tmp_path / "found.jsonl")
    assert (result["AP"], result.notes) == (1, [])


def test_quoted_numbers_are_parsed(annotations, score):
    results = json.loads(
        json.dumps(create_perfect_results(annotations)), parse_int=str, parse_float=str
    )
    assert score(results)["AP"] == 1


def test_a_whole_coco_file_is_matched_by_names(tmp_path, score):
    categories = {3: "cat", 1: "dog", 2: "Traffic_Light"}
    other = write_coco(tmp_path / "other", dict(reversed(SCENES.items())), categories)
    assert score(json.loads(other.read_text()))["AP"] == 1


def test_labels_match_by_name_or_alias_and_others_are_reported(score):
    scenes = {
        "a.png": [("A \uff23at.", A), ("puppy", B), ("sofa", C)],
        "b.png": [("traffic light", C)],
    }
    result = score(create_perfect_lines(scenes | {"z.png": [("cat", A)]}), aliases={"dog": "puppy"})
    assert [row["recall"] for row in result.rows.values()] == [0.5, 1, 1]
    for fact in "z.png", "1 of the 3 samples, such as c.png", "'sofa'":
        assert fact in " ".join(result.notes)


def test_duplicate_file_names_are_resolved_by_directory(tmp_path, score):
    scenes = {"x/1.png": [("cat", A)], "y/1.png": [("cat", B)]}
    file = write_coco(tmp_path / "twins", scenes)
    assert score(create_perfect_lines(scenes, "/elsewhere/"), file)["AP"] == 1
    with pytest.raises(deixis.DeixisError, match=r"could mean x/1\.png or y/1\.png"):
        score(create_perfect_lines({"1.png": []}), file)


@pytest.fixture
def yolo(tmp_path):
    for split, stems in {"train": ["1"], "val": ["002", "1"]}.items():
        (tmp_path / "yolo/labels" / split).mkdir(parents=True)
        for stem in stems:
            write_image(tmp_path / f"yolo/images/{split}/{stem}.png")
            row = "0 0.15 0.1875 0.2 0.25" if (split, stem) == ("val", "1") else ""
            (tmp_path / f"yolo/labels/{split}/{stem}.txt").write_text(row)
    (tmp_path / "yolo/data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat]")
    return tmp_path / "yolo"


def test_predictions_for_another_split_are_not_scored(yolo, score):
    train = create_perfect_lines({"images/train/1.png": [("cat", B)]})
    assert score(train + create_perfect_lines({"images/val/1.png": [("cat", A)]}), yolo)["AP"] == 1
    with pytest.raises(deixis.DeixisError, match="--split"):
        score(train, yolo)


def test_ids_that_are_file_stems(yolo, score):
    entry = {"image_id": 1, "category_id": 0, "bbox": to_xywh(A), "score": 1}
    assert score([entry], yolo)["AP"] == 1
    with pytest.raises(deixis.DeixisError, match="running numbers or file names"):
        score([entry], yolo, split="val")
    assert score([entry | {"file_name": "1.png"}], yolo, split="val")["AP"] == 1


def test_masks_are_scored_on_request_when_there_are_boxes_too(annotations, score):
    half = Rle.encode(create_box_mask([10, 10, 50, 31])).to_coco()
    results = [create_perfect_results(annotations)[0] | {"segmentation": half}]
    assert score(results).rows["cat"]["AP75"] == pytest.approx(51 / 101)
    masks = score(results, task="segment").rows["cat"]
    assert (masks["AP50"], masks["AP75"]) == (pytest.approx(51 / 101), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2, 3]}, "entry 3, bbox must be a list of four numbers"),
        ({"bbox": "1234"}, "entry 3, bbox must be a list of four numbers"),
        ({"bbox": [50, 50, -9, 9]}, "entry 3, the bbox .* negative width"),
        ({"bbox": [1, 2, 3, float("inf")]}, "entry 3, the bbox must consist of finite"),
        ({"score": float("nan")}, "entry 3, the score must consist of finite"),
        ({"score": None}, "entry 3, the score must consist of finite"),
        ({"score": "0,9"}, "entry 3, .*'0,9'"),
        ({"image_id": 99}, "image_id 99, which is not in"),
        ({"image_id": [1]}, r"entry 3, .*\[1\]"),
    ],
)
def test_error_names_invalid_entry(annotations, score, change, message):
    results = create_perfect_results(annotations)
    results[2] |= change
    with pytest.raises(deixis.DeixisError, match=message):
        score(results)


@pytest.mark.parametrize("field", ["image_id", "category_id", "bbox", "score"])
@pytest.mark.parametrize("row", [0, 3])
def test_a_missing_field_is_named(annotations, score, field, row):
    results = create_perfect_results(annotations)
    del results[row][field]
    with pytest.raises(deixis.DeixisError, match=f"entry {row + 1}, the field '{field}'"):
        score(results)


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("bbox", [[0.1, 0.1, 0.2, 0.2]] * 4, "normalised"),
        ("bbox", [[150, 100, 190, 150]] * 4, "look like x1, y1, x2, y2"),
        ("category_id", [0, 1, 2, 0], "category_id that the dataset lacks"),
    ],
)
def test_other_box_or_id_convention_is_rejected(annotations, score, field, values, message):
    results = [
        e | {field: v} for e, v in zip(create_perfect_results(annotations), values, strict=True)
    ]
    with pytest.raises(deixis.DeixisError, match=message):
        score(results)


def test_unknown_category_ids_are_skipped(annotations, score):
    results = create_perfect_results(annotations)
    result = score([*results, results[0] | {"category_id": 90}])
    assert result["AP"] == 1
    assert "90" in result.notes[0]


@pytest.mark.parametrize(
    ("entries", "options", "message"),
    [
        ([1, 2], {}, "list of objects"),
        (
            [create_perfect_lines()[0] | {"width": 640}],
            {},
            "640×160, but in the dataset it is 200×160",
        ),
        (
            [*create_perfect_lines(), create_perfect_lines()[0] | {"detections": []}],
            {},
            "entries 1 and 4 differ",
        ),
        (create_perfect_lines(), {"task": "segment"}, "'segmentation' or 'mask' is missing"),
        (create_perfect_lines(), {"task": "ask"}, "It can score: detect, segment"),
        (create_perfect_lines(), {"task": "boxes"}, "task must be one of"),
        (create_perfect_lines(), {"aliases": {"dogs": "x"}}, "no class 'dogs'. It has 'dog'"),
        (create_perfect_lines(), {"max_detections": 0}, "max_detections must be an integer >= 1"),
    ],
)
def test_invalid_file_or_options_raise_error(score, entries, options, message):
    with pytest.raises(deixis.DeixisError, match=message):
        score(entries, **options)


def test_truncated_file_error_has_line_number(annotations, tmp_path):
    file = write_lines(tmp_path / "found.jsonl", create_perfect_lines())
    file.write_text(file.read_text()[:-9])
    with pytest.raises(deixis.DeixisError, match=r"not valid JSON.*line 3"):
        deixis.evaluate(annotations, predictions=file)


def test_scoring_a_file_does_not_import_torch(annotations, tmp_path):
    file = write_json(tmp_path / "found.json", create_perfect_results(annotations))
    program = (
        "import sys, deixis, deixis.cli.main;"
        "deixis.evaluate(sys.argv[1], predictions=sys.argv[2], output=sys.argv[3]);"
        "sys.exit('torch' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", program, annotations, file, tmp_path / "out"])
    assert run.returncode == 0


def test_label_file_without_image_adds_note(score, tmp_path):
    directory = tmp_path / "yolo"
    directory.mkdir()
    Image.new("RGB", (80, 60)).save(directory / "a.jpg")
    for name in "a", "lost":
        (directory / f"{name}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    result = score([{"image_id": "a", "category_id": 0, "bbox": [20, 15, 40, 30]}], directory)
    assert result["AP"] == 1
    assert "the image lost was not found" in result.notes[0]
