"""The result type, and its drawing."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from deixis import DeixisError, Detections
from deixis.core.masks import Rle
from deixis.media.drawing import get_label_color

MASKS = np.zeros((2, 200, 300), bool)
MASKS[0, 60:140, 40:120] = MASKS[1, 100:190, 200:290] = True
FOUND = Detections(
    boxes=np.float32([[40, 60, 120, 140], [200, 100, 290, 190]]),
    labels=["cat", "<b>猫</b>\n"],
    label_ids=np.array([0, 1]),
    image_size=(300, 200),
    scores=np.float32([0.9, 0.4]),
    regions=[Rle.encode(mask) for mask in MASKS],
    spans=[[(2, 5)], [(12, 15)]],
    columns={"track": np.array([7, 8])},
)
BLACK = Image.new("RGB", (300, 200))


@pytest.mark.parametrize("index", [1, -1, slice(1, None), [1], FOUND.scores < 0.5])
def test_indexing_keeps_fields_together(index):
    one = FOUND[index]
    assert (len(one), one.labels, one.spans) == (1, FOUND.labels[1:], FOUND.spans[1:])
    assert one.columns["track"].tolist() == [8]
    np.testing.assert_array_equal(one.masks, MASKS[1:])


def test_empty_selection_is_valid():
    none = FOUND[FOUND.scores > 1]
    assert none.masks.shape == (0, 200, 300) and none.to_dict()["detections"] == []
    assert none.draw(BLACK).tobytes() == BLACK.tobytes()
    assert len(none.to_supervision()) == 0


def test_to_supervision_copies_fields():
    theirs = FOUND.to_supervision()
    assert theirs.data["class_name"].tolist() == FOUND.labels
    assert theirs.area.tolist() == [80 * 80, 90 * 90]


def test_draw_marks_boxes_and_masks():
    drawn = FOUND.draw(BLACK)
    assert drawn.getpixel((40, 100)) == get_label_color(0) and drawn.getpixel(
        (245, 190)
    ) == get_label_color(1)
    assert drawn.getpixel((80, 100)) != (0, 0, 0) == drawn.getpixel((160, 30))
    assert not np.asarray(BLACK).any()
    with pytest.raises(DeixisError, match="300×200"):
        FOUND.draw(BLACK.resize((30, 20)))


def test_draw_highlights_caption_with_box_colors():
    drawn = replace(FOUND, caption="a cat\nand a dog \x1b\u200d🐈\t" * 9).draw(BLACK)
    below = {colour for _, colour in drawn.crop((0, 200, *drawn.size)).getcolors(9999)}
    assert drawn.width == 300 and {get_label_color(0), get_label_color(1)} <= below


def test_draw_keeps_tags_inside_image_without_overlap():
    boxes = np.float32([[250, 0, 300, 90]] * 2)
    pixels = np.asarray(
        replace(FOUND, boxes=boxes, labels=["a long name"] * 2, regions=None).draw(BLACK)
    )
    areas = [(pixels == get_label_color(i)).all(2)[:, :249].sum() for i in (0, 1)]
    assert min(areas) > 200
