import pytest
from hypothesis import given
from hypothesis import strategies as st

from deixis import DeixisError
from deixis.core.prompt import Prompt, normalize_label

EXPECTED = ("cat", "red car", "St. Bernard")


@pytest.mark.parametrize(
    "text",
    [
        "cat; red car; St. Bernard",
        "cat. red car. St. Bernard",
        "cat. red car, St. Bernard.",
        "cat | red car | St. Bernard",
        "cat\tred car\tSt. Bernard",
        "cat, red car and St. Bernard",
        "cat, red car, and St. Bernard",
        "- cat\n- red car\n- St. Bernard",
        "1. cat\n2. red car\n3. St. Bernard",
        "['cat', 'red car', 'St. Bernard']",
    ],
)
def test_string_separators(text):
    assert Prompt.parse(text).names == EXPECTED


@pytest.mark.parametrize(
    "label",
    ["E. coli", "U.S. flag", "No. 2 pencil", "3.5 mm jack", "black and white cat", "[red]", "a/b"],
)
def test_string_with_one_label_is_not_split(label):
    assert Prompt.parse(label).names == (label,)
    assert Prompt.parse(f"cat, {label}").names == ("cat", label)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.yaml", "train: x\nnames:\n  1: red car\n  0: cat\n  2: St. Bernard\n"),
        ("data.yml", "nc: 3\nnames: [cat, 'red car', St. Bernard]"),
        ("yaml.txt", "names:\n- cat\n- red car\n- St. Bernard"),
        ("comment.txt", "# my classes\ncat  # pets\n\nred car\nSt. Bernard"),
        ("wrapped.txt", "cat, red car,\nSt. Bernard\n"),
        ("indexed.txt", "0 cat\n1 red car\n2 St. Bernard"),
        ("indexed.csv", "1,cat\n2,red car\n3,St. Bernard"),
        ("header.csv", 'id;Name\r\n1;cat\r\n2;"red car"\r\n3;St. Bernard\r\n;\r\n'),
        ("title.csv", "Classes,\nid,name\n1,cat\n2,red car\n3,St. Bernard"),
        ("column.csv", "label\ncat\nred car\nSt. Bernard"),
        ("json.txt", '[\n  "cat",\n  "red car",\n  "St. Bernard"\n]'),
        ("ids.json", '{"0": "cat", "2": "St. Bernard", "1": "red car"}'),
        ("label2id.json", '{"red car": 1, "cat": 0, "St. Bernard": 2}'),
        ("coco.json", '{"categories": [{"name":"cat"},{"name":"red car"},{"name":"St. Bernard"}]}'),
    ],
)
def test_file_structures(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert Prompt.parse(tmp_path / name).names == EXPECTED


@pytest.mark.parametrize("labels", [("1 euro", "2 euro"), ("#10 envelope", "name"), ("0", "1")])
def test_lines_that_resemble_structure_stay_labels(tmp_path, labels):
    (tmp_path / "a.txt").write_text("\n".join(labels))
    assert Prompt.parse(tmp_path / "a.txt").names == labels


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "cat, dog\nbird, fish", "'cat, dog' can be one label or several"),
        ("a.txt", "1 cat\n2 dog", "index or a part of the label"),
        ("a.pbtxt", "item {\n id: 1\n}", "one label on each line"),
        ("a.yaml", "train: x\nnc: 2", "no `names`"),
        ("a.yaml", "names: [cat", "invalid YAML"),
        ("a.txt", "# nothing", "no labels"),
    ],
)
def test_ambiguous_files_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(DeixisError, match=message):
        Prompt.parse(tmp_path / name)


@given(st.lists(st.sampled_from(["a", "The", "cat", "_", ".", " "]), min_size=1).map("".join))
def test_normalize_label_is_idempotent(text):
    assert normalize_label(normalize_label(text)) == normalize_label(text)
