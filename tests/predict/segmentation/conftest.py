import pytest

import deixis
from tests.tiny_sam import create_reference


@pytest.fixture(scope="session")
def tiny_sam_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sam")
    create_reference().save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_segmenter(tiny_sam_directory):
    return deixis.load(tiny_sam_directory, "cpu")


@pytest.fixture
def encoded_crops(monkeypatch):
    """The crops that any segmenter encodes."""
    crops, encode_crop = [], deixis.Segmenter._encode_crop

    def record_crop(self, image, crop):
        crops.append(crop)
        return encode_crop(self, image, crop)

    monkeypatch.setattr(deixis.Segmenter, "_encode_crop", record_crop)
    return crops
