import errno
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from deixis.core.atomic_write import (
    copy_file,
    lock_directory,
    require_owned_directory,
    stage_directory,
    write_atomically,
)
from deixis.core.errors import DatasetError, DeixisError, ImageError, translate_errors

CONTENT = {"a.txt": "a", "images/1.txt": "1", "z.txt": "z"}


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


def write_tree(directory, content=CONTENT, **options):
    with stage_directory(directory, DatasetError, **options) as staging_directory:
        (staging_directory / "images").mkdir()
        for name, text in content.items():
            (staging_directory / name).write_text(text)


def write_text(path, text):
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text)


def run_until_killed(function, call_index):
    """Run `function` in a child that exits without cleanup at a file system call."""
    if (pid := os.fork()) == 0:
        calls = count()

        def wrap_call(original):
            return lambda *a, **k: os._exit(9) if next(calls) == call_index else original(*a, **k)

        try:
            for name in ("replace", "rename", "unlink", "mkdir", "rmdir"):
                setattr(os, name, wrap_call(getattr(os, name)))
            function()
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] != 0


pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_directory_write_recovers_from_kill_at_every_call(tmp_path):
    for index in count():
        output = tmp_path / str(index)
        if not run_until_killed(lambda output=output: write_tree(output), index):
            break
        try:
            write_tree(output)
        except DatasetError as error:  # the killed process had already committed
            assert "not empty" in str(error)
        assert read_tree(output) == CONTENT
        assert list_names(output) == ["a.txt", "images", "z.txt"]
    assert index > 6


def test_killed_overwrite_never_loses_an_entry(tmp_path):
    updated = dict.fromkeys(CONTENT, "new")
    for index in count():
        write_tree(output := tmp_path / str(index))
        if not run_until_killed(lambda o=output: write_tree(o, updated, is_managed=bool), index):
            break
        with lock_directory(output):
            pass
        assert read_tree(output).keys() == CONTENT.keys()
    assert read_tree(output) == updated


def test_rollback_keeps_files_edited_after_kill(tmp_path):
    for index in count():
        output = tmp_path / str(index)
        run_until_killed(lambda output=output: write_tree(output), index)
        if (output / "a.txt").exists():
            break
    (output / "a.txt").write_text("edited")
    os.utime(output / "a.txt", (2**32, 2**32))
    with pytest.raises(DatasetError, match="not empty"):
        write_tree(output)
    assert read_tree(output) == {"a.txt": "edited"}


def test_file_write_recovers_from_kill_at_every_call(tmp_path):
    path = tmp_path / "a.txt"
    for index in count():
        write_text(path, "old")
        assert list_names(tmp_path) == ["a.txt"]
        if not run_until_killed(lambda: write_text(path, "new"), index):
            break
        assert path.read_text() in ("old", "new")
    run_until_killed(lambda: write_text(path, "new"), 3)
    with lock_directory(tmp_path):
        pass
    assert list_names(tmp_path) == ["a.txt"]


def test_concurrent_file_writers_do_not_interleave(tmp_path):
    texts = [letter * 10_000 for letter in "abcdefgh"] * 5
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda text: write_text(tmp_path / "a.txt", text), texts))
    assert list(read_tree(tmp_path)) == ["a.txt"] and (tmp_path / "a.txt").read_text() in texts


def test_second_directory_writer_is_rejected(tmp_path):
    with stage_directory(tmp_path / "out") as staging_directory:
        (staging_directory / "a.txt").write_text("first")
        with pytest.raises(DatasetError, match="Another process"):
            write_tree(tmp_path / "out")
    assert read_tree(tmp_path / "out") == {"a.txt": "first"}


def test_full_disk_leaves_no_new_directory(tmp_path):
    with (
        pytest.raises(DeixisError, match=r"Cannot write into .*out: No space"),
        stage_directory(tmp_path / "new" / "out") as staging_directory,
    ):
        (staging_directory / "a.txt").touch()
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list_names(tmp_path) == []


def test_obsolete_entries_are_removed_and_others_kept(tmp_path):
    for name in ("old.txt", "notes.txt"):
        (tmp_path / name).write_text("x")
    write_tree(tmp_path, is_managed=bool, obsolete_names=["old.txt", "a.txt"])
    assert read_tree(tmp_path) == CONTENT | {"notes.txt": "x"}


def test_ownership_check_ignores_only_foreign_dotfiles(tmp_path):
    (tmp_path / ".DS_Store").touch()
    require_owned_directory(tmp_path)
    (tmp_path / ".deixis-journal").touch()
    with pytest.raises(DeixisError, match="not empty"):
        require_owned_directory(tmp_path)
    with pytest.raises(DeixisError, match="Not a directory"):
        require_owned_directory(tmp_path / ".DS_Store")


def test_copy_is_independent_and_never_overwrites(tmp_path):
    source, target = tmp_path / "a", tmp_path / "b"
    source.write_text("a")
    copy_file(source, target)
    source.write_text("changed")
    with pytest.raises(FileExistsError):
        copy_file(source, target)
    assert target.read_text() == "a"


def test_translate_errors_wraps_only_listed_types():
    with (
        pytest.raises(ImageError, match=r"^Cannot read x: bad$"),
        translate_errors(ImageError, "Cannot read x", ValueError),
    ):
        raise ValueError("bad\ndetails")
    for error in (KeyError("x"), DatasetError("x")):
        with pytest.raises(type(error)), translate_errors(ImageError, "Cannot read x", ValueError):
            raise error
