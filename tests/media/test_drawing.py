from itertools import combinations

from deixis.media.drawing import _TagLayout


def test_tags_of_one_box_do_not_overlap_and_stay_inside_image():
    layout = _TagLayout((200, 150), tag_height=16)
    tags = [layout.add_tag((0, 20, 200, 120), width=60) for _ in range(8)]
    assert all(x1 >= 0 and y1 >= 0 and x2 <= 200 and y2 <= 150 for x1, y1, x2, y2 in tags)
    for a, b in combinations(tags, 2):
        assert min(a[2], b[2]) <= max(a[0], b[0]) or min(a[3], b[3]) <= max(a[1], b[1])
    assert layout.add_tag((-50, -50, 900, 900), width=500) == (0, 134, 500, 150)
