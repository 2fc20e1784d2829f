"""Random sequences of runs, kills and a user's edits never lose an edit or an image.

For a long run: DEIXIS_TEST_SECONDS=1200 pytest -s tests/workflows/labelling/test_state_machine.py
"""

import json
import os
import random
import shutil
import time
import traceback
from collections import Counter
from itertools import count

import pytest

import deixis
from deixis.workflows.labelling.journal import Journal
from tests.workflows.labelling.editing import (
    INDEX_FILES,
    LABEL_FILES,
    edit_dataset,
    read_samples,
)
from tests.workflows.labelling.fakes import COLOURS, draw_patches, read_tree

FORMATS = [*INDEX_FILES, *LABEL_FILES]
STEP_COUNT = 30
APPENDED_FILES = {*INDEX_FILES.values(), "train.txt", "val.txt"}


class Project:
    """A project directory, and what its user is entitled to find in it."""

    def __init__(self, root, format, model, rng):
        self.root, self.format, self.model, self.rng = root, format, model, rng
        self.photo_directory_name, self.numbers = "photos", count()
        self.true_labels = {}  # by image content
        self.deleted_contents, self.deleted_files, self.contents_by_id = set(), set(), {}
        self.class_names, self.renames = list(COLOURS), {}
        self.kill_count = 0
        self.photos.mkdir(parents=True)

    @property
    def photos(self):
        return self.root / self.photo_directory_name

    @property
    def out(self):
        return self.root / "out"

    def choose_photo(self):
        paths = sorted(self.photos.iterdir())
        return self.rng.choice(paths) if paths else None

    def choose_sample(self):
        samples = read_samples(self.out) if self.has_labels() else {}
        return samples[self.rng.choice(sorted(samples))] if samples else None

    def has_labels(self):
        if self.format in INDEX_FILES:
            return (self.out / INDEX_FILES[self.format]).exists()
        return any(self.out.glob(LABEL_FILES[self.format].format("*")))

    def edit(self, relabel=lambda stem, name: name, removed=()):
        edit_dataset(self.out, self.format, self.class_names, relabel, removed)

    # What a user does with the sources

    def add_photo(self):
        """With few names, this often overwrites an earlier photo, as a camera does."""
        number, colours = next(self.numbers), self.rng.sample(COLOURS, self.rng.randint(0, 3))
        boxes = [(40 * i + 4, 8 + 4 * (number % 10), 40 * i + 36, 80) for i in range(len(colours))]
        image = draw_patches(zip(colours, boxes, strict=True))
        image.putpixel((0, 0), (number % 64, number // 64, 0))
        path = self.photos / f"{self.rng.choice('abcdefgh')}.png"
        image.save(path)
        os.utime(path, (number, number))
        self.true_labels[path.read_bytes()] = colours

    def delete_photo(self):
        if path := self.choose_photo():
            path.unlink()

    def damage_photo(self):
        if path := self.choose_photo():
            path.write_bytes(b"")

    def touch_photo(self):
        if path := self.choose_photo():
            os.utime(path, (next(self.numbers),) * 2)

    def rename_photo(self):
        if path := self.choose_photo():
            path.replace(path.with_stem(self.rng.choice("abcdefgh")))

    def move_photo_directory(self):
        old_path, self.photo_directory_name = self.photos, f"photos{next(self.numbers)}"
        old_path.rename(self.photos)

    def move_project(self):
        """By copying, so that all modification times change."""
        new_root = self.root.with_name(f"project{next(self.numbers)}")
        shutil.copytree(self.root, new_root, copy_function=shutil.copy)
        shutil.rmtree(self.root)
        self.root = new_root

    # What a user does with the dataset

    def correct_labels(self):
        if sample := self.choose_sample():
            blue = self.renames.get("blue", "blue")
            changes = self.rng.choice([{"red": blue}, {"red": None}, {"green": None}, {blue: None}])
            self.edit(lambda x, name: changes.get(name, name) if x == sample.image.stem else name)

    def delete_image(self):
        if sample := self.choose_sample():
            self.deleted_contents.add(sample.image.read_bytes())
            sample.image.unlink()
            if self.rng.random() < 0.7:
                self.edit(removed=[sample.image.stem])

    def delete_labels(self):
        if sample := self.choose_sample():
            if self.format in LABEL_FILES:
                path = self.out / LABEL_FILES[self.format].format(sample.image.stem)
                if not path.exists():
                    return
                self.deleted_files.add(path.relative_to(self.out))
            if self.format != "yolo":  # there an image without a label file has no objects
                self.deleted_contents.add(sample.image.read_bytes())
            self.edit(removed=[sample.image.stem])

    def renumber_classes(self):
        if self.has_labels():
            self.rng.shuffle(self.class_names)
            self.edit()

    def remove_class(self):
        if self.has_labels() and "green" in self.class_names:
            self.class_names.remove("green")
            self.renames["green"] = None
            self.edit()

    def rename_class(self):
        if self.has_labels() and "blue" in self.class_names:
            self.class_names[self.class_names.index("blue")] = self.renames["blue"] = "navy"
            self.edit(lambda stem, name: self.renames.get(name, name))

    # Runs

    def call_label(self):
        options = {"model": self.model, "on_error": lambda error: None}
        return deixis.label(self.photos, COLOURS, self.out, self.format, **options)

    def kill_run(self):
        """The child exits without any cleanup, at a random file system or journal call."""
        if not self.choose_photo():
            return
        before = self.take_snapshot()
        targets = [(os, name) for name in ("replace", "rename", "unlink", "mkdir", "rmdir")]
        targets, max_index = self.rng.choice(
            [(targets[:1], 8), (targets, 40), ([(Journal, "execute")], 120)]
        )
        call_index, calls = self.rng.randrange(max_index), count()
        if (pid := os.fork()) == 0:

            def wrap_call(call):
                return lambda *a, **k: os._exit(9) if next(calls) == call_index else call(*a, **k)

            try:
                for owner, name in targets:
                    setattr(owner, name, wrap_call(getattr(owner, name)))
                self.call_label()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert exit_code in (0, 9)
        self.kill_count += exit_code == 9
        self.check_nothing_lost(before)

    def run_label(self):
        if not self.choose_photo():
            return
        before = self.take_snapshot()
        result = self.call_label()
        samples = self.check_nothing_lost(before)
        contents = Counter(sample.image.read_bytes() for sample in samples.values())
        sources = [path.read_bytes() for path in self.photos.iterdir()]
        assert set(filter(None, sources)) <= contents.keys() | self.deleted_contents
        assert max(contents.values(), default=1) == 1 and result.skipped == sources.count(b"")
        labels = Counter(name for x in samples.values() for name in x.detections.labels)
        assert (result.images, +Counter(result.counts)) == (len(samples), labels)
        assert result.review.read_text().count("<figure>") == len(samples)
        assert [path.name for path in self.out.rglob(".*")] == [".deixis-journal"]

    def take_snapshot(self):
        samples = read_samples(self.out) if self.has_labels() else {}
        files = read_tree(self.out) if self.out.exists() else {}
        return samples, {name: content for name, content in files.items() if name[0] != "."}

    def check_nothing_lost(self, before):
        (old_samples, old_files), (samples, files) = before, self.take_snapshot()
        for name in old_files.keys() - {"review.html", "skipped.txt"}:
            assert is_extension_of(files[name], old_files[name], name), name
        assert not any((self.out / path).exists() for path in self.deleted_files)
        assert old_samples.keys() <= samples.keys()
        for stem, sample in samples.items():
            content = sample.image.read_bytes()
            assert content not in self.deleted_contents
            if self.format in INDEX_FILES:
                assert self.contents_by_id.setdefault(sample.image_id, content) == content
            label_file = LABEL_FILES.get(self.format, "").format(stem)
            is_new = label_file in files.keys() - old_files.keys() if label_file else False
            if is_new or (not label_file and stem not in old_samples):
                expected = {self.renames.get(name, name) for name in self.true_labels[content]}
                # A renamed class is recognized by its boxes, which the user may all have deleted.
                has_evidence = "navy" in self.list_unchanged_labels(old_samples)
                optional = {None} if has_evidence else {None, "navy"}
                assert expected - optional <= set(sample.detections.labels) <= expected
        return samples

    def list_unchanged_labels(self, samples):
        for sample in samples.values():
            colours = self.true_labels[sample.image.read_bytes()]
            for box, name in zip(sample.detections.boxes, sample.detections.labels, strict=True):
                if self.renames.get(colour := colours[int(box[0]) // 40], colour) == name:
                    yield name


def is_extension_of(content, old_content, name):
    if name not in APPENDED_FILES:
        return content == old_content
    if not name.endswith(".json"):
        return content.startswith(old_content)
    new, old = json.loads(content), json.loads(old_content)
    if name == "tasks.json":
        return new[: len(old)] == old
    assert len({entry["id"] for entry in new["annotations"]}) == len(new["annotations"])
    return new | {key: new[key][: len(old[key])] for key in ("images", "annotations")} == old


STEP_WEIGHTS = {
    Project.add_photo: 9,
    Project.run_label: 5,
    Project.kill_run: 5,
    Project.correct_labels: 2,
    Project.delete_image: 1,
    Project.delete_labels: 1,
    Project.delete_photo: 1,
    Project.damage_photo: 0.5,
    Project.touch_photo: 1,
    Project.rename_photo: 1,
    Project.move_photo_directory: 0.5,
    Project.move_project: 0.5,
    Project.renumber_classes: 1,
    Project.remove_class: 0.5,
    Project.rename_class: 0.5,
}


def run_sequence(directory, format, model, seed):
    rng = random.Random(f"{format} {seed}")
    project = Project(directory / "project", format, model, rng)
    steps = rng.choices(list(STEP_WEIGHTS), list(STEP_WEIGHTS.values()), k=STEP_COUNT)
    steps = [Project.add_photo, *steps, Project.run_label]
    for index, step in enumerate(steps, 1):
        try:
            step(project)
        except Exception as error:
            error.add_note(f"{format}, seed {seed}: {[x.__name__ for x in steps[:index]]}")
            raise
    shutil.rmtree(directory)
    return project.kill_count


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("format", FORMATS)
def test_random_sequences_preserve_edits_and_images(patch_model, tmp_path, format):
    deadline = time.monotonic() + float(os.environ.get("DEIXIS_TEST_SECONDS", 0)) / len(FORMATS)
    seed = kill_count = 0
    while seed < 2 or time.monotonic() < deadline:
        kill_count += run_sequence(tmp_path / str(seed), format, patch_model, seed)
        seed += 1
    print(f"{format}: {seed} sequences, {kill_count} kills")
    assert kill_count
