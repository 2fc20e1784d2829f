from dataclasses import replace

import pytest

import deixis

MODEL = "grounding-dino-scenes"


def test_sample_list_is_rejected_with_a_working_alternative():
    dataset = deixis.open_dataset("scenes:detect?count=8&seed=31")
    with pytest.raises(deixis.DeixisError, match="dataset must be a path or a Dataset, got list"):
        deixis.evaluate(dataset[:2], MODEL)
    assert deixis.evaluate(replace(dataset, samples=dataset[:2]), MODEL)["AP50"] > 0.9


def test_alias_must_be_a_string():
    with pytest.raises(deixis.DeixisError, match=r"aliases\['red cube'\] must be a string"):
        deixis.evaluate("scenes:detect?count=2", MODEL, aliases={"red cube": ["red block"]})
