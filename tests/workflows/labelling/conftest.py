import pytest

from tests import tiny
from tests.workflows.labelling import fakes


@pytest.fixture(scope="session")
def patch_model():
    return fakes.PatchModel()


@pytest.fixture
def patch_cli(cli, patch_model, monkeypatch):
    """The command line, with the patch detector for any model."""
    monkeypatch.setattr("deixis.predict.loading.load", lambda *_, **__: patch_model)
    return cli


@pytest.fixture(scope="session")
def tiny_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model") / "tiny"
    tiny.model("dino").save(directory)
    return directory


@pytest.fixture
def photos(tmp_path):
    """Namesakes, each with a red patch in its own place, and one with a blue patch too."""
    for place, name in enumerate(["a/1.jpg", "a/1.png", "b/1.jpg", "classes.png"]):
        red = ("red", (16 * place, 16, 16 * place + 32, 48))
        blue = [("blue", (64, 64, 112, 80))] * (name == "a/1.png")
        fakes.save_patches(tmp_path / "in" / name, [red, *blue], quality=98, subsampling=0)
    fakes.save_patches(tmp_path / "in/empty.png")
    return tmp_path / "in"


@pytest.fixture
def clip(tmp_path):
    images = [fakes.draw_patches(fakes.get_moving_patches(index)) for index in range(24)]
    return fakes.write_video(tmp_path / "clips/clip.mp4", images)
