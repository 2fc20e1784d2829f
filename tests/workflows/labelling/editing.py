"""A user's edits, made directly in each format's files and independently of deixis's writers."""

import json
from pathlib import Path
from xml.etree import ElementTree

import yaml

import deixis

INDEX_FILES = {
    "coco": "annotations.json",
    "label-studio": "tasks.json",
    "odvg": "annotations.jsonl",
}
LABEL_FILES = {"yolo": "labels/{}.txt", "voc": "Annotations/{}.xml"}


def edit_dataset(directory, format, class_names, relabel=lambda stem, name: name, removed=()):
    """Declare and number `class_names`, and remove the entries of the images named in `removed`.

    `relabel(image stem, class name)` returns a box's new class. Other boxes are deleted.
    """
    _EDITORS[format](directory, list(class_names), relabel, removed)


def read_samples(directory):
    """The samples that have an image file, by that file's stem."""
    try:
        return {x.image.stem: x for x in deixis.open_dataset(directory) if x.image}
    except deixis.DeixisError as error:
        assert "no usable samples" in str(error) or "No annotations" in str(error)
        return {}


def _edit_coco(directory, class_names, relabel, removed):
    document = json.loads((path := directory / "annotations.json").read_text())
    names = {entry["id"]: entry["name"] for entry in document["categories"]}
    document["images"] = [x for x in document["images"] if Path(x["file_name"]).stem not in removed]
    stems = {entry["id"]: Path(entry["file_name"]).stem for entry in document["images"]}
    document["annotations"] = [
        entry | {"category_id": 10 + class_names.index(name), "checked": True}
        for entry in document["annotations"]
        if entry["image_id"] in stems
        and (name := relabel(stems[entry["image_id"]], names[entry["category_id"]])) in class_names
    ]
    document["categories"] = [{"id": 10 + i, "name": name} for i, name in enumerate(class_names)]
    path.write_text(json.dumps(document, indent=2))


def _edit_yolo(directory, class_names, relabel, removed):
    config = yaml.safe_load((directory / "data.yaml").read_text())
    for path in directory.glob("labels/*.txt"):
        rows = (line.split(" ", 1) for line in path.read_text().splitlines())
        rows = [(relabel(path.stem, config["names"][int(number)]), rest) for number, rest in rows]
        path.write_text(
            "".join(f"{class_names.index(x)} {y}\n" for x, y in rows if x in class_names)
        )
        if path.stem in removed:
            path.unlink()
    classes = {"nc": len(class_names), "names": dict(enumerate(class_names))}
    (directory / "data.yaml").write_text(yaml.safe_dump(config | classes))


def _edit_voc(directory, class_names, relabel, removed):
    for path in directory.glob("Annotations/*.xml"):
        tree = ElementTree.parse(path)
        for entry in tree.findall("object"):
            entry.find("name").text = name = relabel(path.stem, entry.findtext("name"))
            if name not in class_names:
                tree.getroot().remove(entry)
        tree.write(path)
        if path.stem in removed:
            path.unlink()
    classes = [{"id": index, "name": name} for index, name in enumerate(class_names)]
    (directory / "deixis-classes.json").write_text(json.dumps(classes))


def _edit_label_studio(directory, class_names, relabel, removed):
    tasks = json.loads((path := directory / "tasks.json").read_text())
    tasks = [task for task in tasks if Path(task["data"]["image"]).stem not in removed]
    for task in tasks:
        results = task["annotations"][0]["result"]
        for labels in (result["value"]["rectanglelabels"] for result in results):
            labels[0] = relabel(Path(task["data"]["image"]).stem, labels[0])
        results[:] = [x for x in results if x["value"]["rectanglelabels"][0] in class_names]
    path.write_text(json.dumps(tasks))
    labels = "".join(f'<Label value="{name}"/>' for name in class_names)
    config = f"<View><Image/><RectangleLabels>{labels}</RectangleLabels></View>"
    (directory / "label_config.xml").write_text(config)


def _edit_odvg(directory, class_names, relabel, removed):
    lines = (path := directory / "annotations.jsonl").read_text().splitlines()
    entries = [x for x in map(json.loads, lines) if Path(x["filename"]).stem not in removed]
    for entry in entries:
        entry["detection"]["instances"] = [
            instance | {"label": class_names.index(name), "category": name}
            for instance in entry["detection"]["instances"]
            if (name := relabel(Path(entry["filename"]).stem, instance["category"])) in class_names
        ]
    path.write_text("\n".join(map(json.dumps, entries)))
    (directory / "label_map.json").write_text(json.dumps(dict(enumerate(class_names))))


_EDITORS = {
    "coco": _edit_coco,
    "yolo": _edit_yolo,
    "voc": _edit_voc,
    "label-studio": _edit_label_studio,
    "odvg": _edit_odvg,
}
