"""Valid inputs for every reader. Each seed maps relative paths to file contents."""

import base64
import io
import json

import numpy as np
from PIL import Image

from deixis.core.masks import Rle
from deixis.datasets.formats import brush
from tests.datasets.builders import build_coco_document, build_voc_xml
from tests.fuzzing.mutations import dump_pickle_seed


def encode_image(pixels, orientation=1):
    buffer, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(buffer, "PNG", exif=exif)
    return buffer.getvalue()


def join_lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


MASK = np.zeros((60, 80), bool)
MASK[20:45, 10:40] = True
RLE = Rle.encode(MASK)
IMAGE = encode_image(np.zeros((60, 80), np.uint8))
IMAGES = {"images/a.jpg": IMAGE, "images/b.jpg": encode_image(np.zeros((60, 80), np.uint8), 6)}
SEGMENT_IMAGE = encode_image((MASK[..., None] * [1, 0, 0]).astype(np.uint8))
BOX, CORNERS = [10, 20, 30, 25], [10, 20, 40, 45]
POINTS = [[10, 20], [40, 20], [40, 45]]
POLYGON = [np.ravel(POINTS).tolist()]
SIZE = {"width": 80, "height": 60}
NAMES = "a.jpg", "b.jpg"
ROW = "0 0.3 0.5 0.3 0.4"
CLASS_FILE = {"deixis-classes.json": [{"id": 5, "name": "cat"}, {"id": 7, "name": "dog"}]}


def build_coco(**image_fields):
    document = build_coco_document(
        {"segmentation": POLYGON, "area": 375, "iscrowd": 0, "ignore": 0},
        {"segmentation": RLE.to_coco(), "image_id": 2, "category_id": 2},
        {"segmentation": RLE.to_coco(compressed=False), "iscrowd": 1},
        {"attributes": {"rotation": 20, "difficult": True}, "image_id": 2, "keypoints": [1, 1, 2]},
        names=NAMES,
    )
    return document | {"images": [entry | image_fields for entry in document["images"]]}


def build_captions(**image_fields):
    document = build_coco(
        caption="a cat and a dog", tokens_positive_eval=[[[0, 5]]], **image_fields
    )
    annotations = [entry | {"tokens_positive": [[0, 5]]} for entry in document["annotations"]]
    return IMAGES | {"all.json": document | {"annotations": annotations}}


def build_label_studio(data, **target):
    box = {"x": 10, "y": 10, "width": 20, "height": 30, "rotation": 15}
    values = [
        box | {"rectanglelabels": ["cat"]},
        {"points": POINTS, "polygonlabels": ["dog"]},
        {"x": 50, "y": 50, "radiusX": 9, "radiusY": 5, "ellipselabels": ["cat"]},
        {"rle": brush.encode_mask(MASK), "brushlabels": ["cat"]},
        {"choices": ["difficult"]},
    ]
    fields = {"original_width": 80, "original_height": 60, "from_name": "label"} | target
    results = [fields | {"id": f"r{n % 4}", "value": value} for n, value in enumerate(values)]
    annotation = {"result": results, "was_cancelled": False, "updated_at": "2020"}
    return [{"id": 1, "data": data, "annotations": [annotation]}]


SEGMENT = {"id": 1, "category_id": 1, "bbox": BOX, "area": 750, "iscrowd": 0}
SEGMENTS = [{"image_id": 1, "file_name": "a.png", "segments_info": [SEGMENT]}]
PANOPTIC = IMAGES | {
    "panoptic/a.png": SEGMENT_IMAGE,
    "panoptic.json": build_coco_document()
    | {"annotations": SEGMENTS, "categories": [{"id": 1, "name": "cat", "isthing": 0}]},
}
CVAT_SHAPES = """<box label="cat" xtl="10" ytl="20" xbr="50" ybr="30" rotation="9" group_id="1" {0}>
<attribute name="difficult">true</attribute></box>
<polygon label="cat" points="10,10;20,10;20,20;10,20" group_id="1" {0}/>
<ellipse label="dog" cx="30" cy="30" rx="10" ry="5" {0}/>
<mask label="cat" rle="1, 2, 2, 1" left="4" top="5" width="3" height="2" group_id="1" {0}/>"""
CVAT_META = """<meta><task><labels><label><name>cat</name></label></labels>
<original_size><width>80</width><height>60</height></original_size></task></meta>"""
VOC_POLYGON = "<polygon><x1>1</x1><y1>1</y1><x2>9</x2><y2>1</y2><x3>9</x3><y3>9</y3></polygon>"
VOC_ROTATION = (
    "<attributes><attribute><name>rotation</name><value>9</value></attribute></attributes>"
)
LABELME_SHAPES = [
    {"shape_type": "rectangle", "points": POINTS[::2], "flags": {"difficult": True}},
    {"shape_type": "polygon", "points": POINTS},
    {"shape_type": "circle", "points": POINTS[:2]},
    {"shape_type": "mask", "points": POINTS[:2], "mask": base64.b64encode(SEGMENT_IMAGE).decode()},
]
LABELME = {
    "shapes": [shape | {"label": "cat", "group_id": 1} for shape in LABELME_SHAPES],
    "imagePath": "b.jpg",
    "imageData": base64.b64encode(IMAGE).decode(),
    "imageWidth": 80,
    "imageHeight": 60,
}
MIN_REGION = {"x": 10, "y": 10, "width": 20, "height": 30, "original_width": 80}
LABEL_CONFIG = """<View><Image name="view" value="$pages"/>
<Labels name="label" toName="view"><Label value="cat"/></Labels></View>"""
INSTANCES = {
    "instances": [{"bbox": CORNERS, "label": 0, "category": "cat"}, {"bbox": CORNERS, "label": 1}]
}
REGIONS = [
    {"bbox": CORNERS, "phrase": "cat", "tokens_positive": [[2, 5]]},
    {"bbox": [CORNERS], "phrase": ["dog"]},
]
REF = {"ref_id": 0, "ann_id": [1], "image_id": 2, "split": "val", "sentences": [{"sent": "a cat"}]}
CLEVR_IMAGE = {"image_index": 0, "image_filename": "a.jpg"}
QUESTION = {"question": "Is it red?", "answer": "yes"}
GQA_QUESTION = QUESTION | {"imageId": "a", "isBalanced": True, "types": {"structural": "verify"}}

DATASET_SEEDS = {
    "coco": [
        IMAGES | {"all.json": build_coco()},
        IMAGES | {"all.json": build_coco() | {"info": {"contributor": "Label Studio"}}},
        {"train/a.jpg": IMAGE, "train.json": build_coco_document({}), "val.json": build_coco()},
    ],
    "lvis": [
        IMAGES | {"all.json": build_coco(neg_category_ids=[2], not_exhaustive_category_ids=[1])}
    ],
    "panoptic": [PANOPTIC],
    "mdetr": [
        build_captions(phrase_types=[["animals"]]),
        build_captions(dataset_name="refcoco"),
        build_captions(answer="yes", questionId=4),
    ],
    "yolo": [
        IMAGES
        | CLASS_FILE
        | {
            "data.yaml": "path: .\ntrain: images\nval: val.txt\nnc: 2\nnames: {0: cat, 1: dog}",
            "val.txt": "images/b.jpg",
            "labels/a.txt": f"{ROW}\n1 0.1 0.1 0.9 0.1 0.9 0.9\n",
        },
        IMAGES | {"classes.txt": "cat\n\ndog", "labels/b.txt": f"{ROW} 0.3 0.5 0.4 0.6\n" * 2},
        IMAGES
        | {
            "data.yaml": "train: [images/a.jpg]\nnames: [cat]\nkpt_shape: [1, 3]",
            "labels/a.txt": f"{ROW} 0.3 0.5 2",
        },
        IMAGES
        | {
            "obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names",
            "obj.names": "cat",
            "train.txt": "data/images/a.jpg\ndata/images/b.jpg",
            "images/a.txt": f"{ROW} 0.9",
        },
    ],
    "voc": [
        IMAGES
        | CLASS_FILE
        | {
            "Annotations/a.xml": '<?xml version="1.0" encoding="gb2312"?>'
            + build_voc_xml(("cat", *CORNERS)).replace("</name>", f"</name>{VOC_ROTATION}"),
            "Annotations/b.xml": build_voc_xml(("dog", *CORNERS), filename="b.jpg").replace(
                "</name>", f"</name><difficult>1</difficult>{VOC_POLYGON}"
            ),
            "ImageSets/Main/val.txt": "a\nb\n",
        }
    ],
    "labelme": [IMAGES | {"b.json": LABELME}, {"b.json": LABELME}],
    "cvat": [
        IMAGES | {"all.xml": f"<annotations>{CVAT_META}{body}</annotations>"}
        for body in (
            f'<image name="b.jpg" width="80" height="60">{CVAT_SHAPES.format("")}</image>',
            '<track label="cat" subset="val">{}</track>'.format(CVAT_SHAPES.format('frame="1"')),
        )
    ],
    "label-studio": [
        IMAGES | {"all.json": build_label_studio({"image": "/data/upload/1/0a1b2c3d-b.jpg"})},
        IMAGES
        | {
            "all.json": build_label_studio({"pages": list(NAMES)}, to_name="view", item_index=0),
            "label_config.xml": LABEL_CONFIG,
        },
        IMAGES
        | {
            "all.json": [
                {
                    "annotation_id": 1,
                    "image": "a.jpg",
                    "box": [MIN_REGION],
                    "label": [MIN_REGION | {"labels": ["cat"]}],
                }
            ]
        },
    ],
    "odvg": [
        IMAGES
        | {
            "all.jsonl": join_lines(*({"filename": name, **SIZE, key: value} for name in NAMES)),
            "label_map.json": {"0": "cat", "1": "dog"},
        }
        for key, value in (
            ("detection", INSTANCES),
            ("grounding", {"caption": "a cat", "regions": REGIONS}),
        )
    ],
    "refcoco": [
        IMAGES | {"refs(unc).p": dump_pickle_seed([REF]), "instances.json": build_coco()},
        {
            "val.json": [{"img_id": "COCO_train2014_1_1", "sents": "a cat", "bbox": BOX, **SIZE}],
            "instances.json": build_coco(),
        },
    ],
    "refcocos": [
        IMAGES | {"all.json": [{"image": "a.jpg", "normal_caption": "cat", "solution": CORNERS}]}
    ],
    "flickr30k": [
        IMAGES
        | {
            "Sentences/a.txt": "[/EN#1/people A man] in [/EN#2/scene/other a park] .\n" * 2,
            "Annotations/a.xml": build_voc_xml((1, *CORNERS), (2, *CORNERS)),
            "val.txt": "a",
        }
    ],
    "phrasecut": [
        {
            "refer_val.json": [
                {
                    "image_id": 7,
                    "phrase": "cups",
                    "phrase_structure": {"type": "name"},
                    "instance_boxes": [BOX],
                    "Polygons": [[POINTS]],
                }
            ],
            "image_data_split.json": [{"image_id": 7, **SIZE}],
        }
    ],
    "clevr-ref": [
        {
            "images/a.jpg": IMAGE,
            "scenes/val_scenes.json": {
                "scenes": [CLEVR_IMAGE | {"obj_mask": {"1": "9,30,153561"}}]
            },
            "refexps/val_refexps.json": {
                "refexps": [CLEVR_IMAGE | {"refexp": "The cube", "program": [{"_output": [0]}]}]
            },
        }
    ],
    "clevr": [
        IMAGES
        | {
            "all.json": {
                "questions": [CLEVR_IMAGE | QUESTION | {"program": [{"function": "exist"}]}]
            }
        }
    ],
    "gqa": [IMAGES | {"all.json": {"1": GQA_QUESTION, "2": GQA_QUESTION}}],
}

RESULT = {"image_id": 1, "category_id": 1, "score": 0.9}
DETECTION = {"label": "cat", "score": 0.9, "box": CORNERS, "mask": RLE.to_coco(), "spans": [[0, 5]]}
ENTRY = {"image": "a.jpg", **SIZE, "detections": [DETECTION, DETECTION | {"label": "dog"}]}
CAPTION_ENTRY = ENTRY | {"caption": "a cat and a dog"}
COCO_SEED, MDETR_SEEDS = DATASET_SEEDS["coco"][0], DATASET_SEEDS["mdetr"]

# By reader: (dataset, files), of which the first is the predictions file.
PREDICTION_SEEDS = {
    "predictions-detect": [
        (COCO_SEED, {"p.json": [RESULT | {"bbox": BOX}, RESULT | {"bbox": BOX, "image_id": 2}]}),
        (COCO_SEED, {"p.jsonl": join_lines(ENTRY)}),
        (
            COCO_SEED,
            {"p.json": build_coco_document({"score": 0.5}, {"score": 0.4, "category_id": 2})},
        ),
    ],
    "predictions-segment": [
        (COCO_SEED, {"p.json": [RESULT | {"segmentation": mask}] * 2})
        for mask in (RLE.to_coco(), RLE.to_coco(compressed=False), POLYGON)
    ],
    "predictions-panoptic": [
        (PANOPTIC, {"p.json": {"annotations": SEGMENTS}, "p/a.png": SEGMENT_IMAGE}),
        (PANOPTIC, {"p.json": [RESULT | {"segmentation": RLE.to_coco()}]}),
    ],
    "predictions-ground": [(MDETR_SEEDS[0], {"p.jsonl": join_lines(CAPTION_ENTRY)})],
    "predictions-refer": [(MDETR_SEEDS[1], {"p.json": [CAPTION_ENTRY | {"best": DETECTION}]})],
    "predictions-ask": [
        (DATASET_SEEDS["gqa"][0], {"p.json": [{"questionId": "1", "prediction": "yes"}]}),
        (DATASET_SEEDS["clevr"][0], {"p.jsonl": join_lines({"image": "a.jpg"} | QUESTION)}),
    ],
}
