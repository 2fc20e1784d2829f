"""Output that appears complete or not at all: locks, staging and the ownership check.

Temporary entries have deterministic names and exist only under a lock, so the next holder of the
lock can remove whatever a killed process left.
"""

import errno
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from deixis.core.errors import DeixisError, ErrorFactory, translate_errors

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

STAGING_NAME = ".deixis-partial"
_LOCK_NAME = f"{STAGING_NAME}.lock"
_COMMIT_NAME = f"{STAGING_NAME}.commit"  # lists the entries that a commit in progress adds
_TRASH_NAME = f"{STAGING_NAME}.replaced"

type OwnershipCheck = Callable[[Path], bool]


@contextmanager
def write_atomically(path: Path, *, sync: bool = False) -> Iterator[Path]:
    """Yield a temporary path with the name of `path`, which replaces `path` on success.

    Writers of one path run one after another. `sync` flushes the data to the device first.
    Raises OSError, which the caller translates.
    """
    name_hash = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]
    staging_directory = path.parent / f"{STAGING_NAME}-{name_hash}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        _lock_file(Path(f"{staging_directory}.lock"), blocking=True),
        create_scratch_directory(staging_directory),
    ):
        temporary_path = staging_directory / path.name
        yield temporary_path
        if sync:
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def lock_directory(directory: Path, error_type: ErrorFactory = DeixisError) -> Iterator[None]:
    """Create and lock `directory`, and remove what killed writers left in it. Not reentrant.

    The system releases the lock however the process ends. Directories that were created here are
    removed again if they stay empty.
    """
    with ExitStack() as stack:
        with translate_errors(error_type, f"Cannot write into {directory}"):
            for path in reversed(_list_missing_directories(directory)):
                path.mkdir(exist_ok=True)
                stack.callback(_remove_if_empty, path)
            try:
                stack.enter_context(_lock_file(directory / _LOCK_NAME, blocking=False))
            except BlockingIOError:
                raise error_type(f"Another process is writing into {directory}.") from None
            _roll_back_commit(directory)
            for lock_path in directory.glob(f"{STAGING_NAME}-*.lock"):
                with suppress(BlockingIOError), _lock_file(lock_path, blocking=False):
                    _remove_entry(lock_path.with_suffix(""))
        yield


@contextmanager
def stage_directory(
    directory: Path,
    error_type: ErrorFactory = DeixisError,
    *,
    is_managed: OwnershipCheck | None = None,
    obsolete_names: Iterable[str] = (),
) -> Iterator[Path]:
    """Lock `directory` and yield a staging directory, whose entries move into it on success.

    `directory` must pass `require_owned_directory`. Staged entries replace those of the same name,
    and `obsolete_names` that were not staged are removed. Any OSError becomes `error_type`.
    """
    with (
        lock_directory(directory, error_type),
        translate_errors(error_type, f"Cannot write into {directory}", UnicodeError),
    ):
        require_owned_directory(directory, error_type, is_managed=is_managed)
        try:
            (directory / STAGING_NAME).mkdir()
            yield directory / STAGING_NAME
            _commit_staged_entries(directory, obsolete_names)
        finally:
            _roll_back_commit(directory)


def require_owned_directory(
    directory: Path,
    error_type: ErrorFactory = DeixisError,
    *,
    is_managed: OwnershipCheck | None = None,
) -> None:
    """Raise unless `directory` is absent, empty, or recognized by `is_managed` as our output."""
    with translate_errors(error_type, f"Cannot write into {directory}"):
        if not is_empty_directory(directory) and not (is_managed and is_managed(directory)):
            raise error_type(
                f"{directory} is not empty. Choose a new or empty directory; nothing was changed."
            )


def is_empty_directory(directory: Path) -> bool:
    """Absent counts as empty. Temporary entries and other programs' dotfiles are not content."""
    if not directory.exists():
        return True
    uncommitted_names = _list_uncommitted_names(directory)
    return all(
        path.name in uncommitted_names
        or path.name.startswith(STAGING_NAME)
        or (path.name.startswith(".") and not path.name.startswith(".deixis"))
        for path in directory.iterdir()
    )


def copy_file(source: Path, target: Path) -> None:
    """Create `target` as a reflink where the file system supports it, and else as a copy.

    `target` must not exist, so a link there can never lead to `source` being overwritten.
    """
    with source.open("rb") as source_file, target.open("xb") as target_file:
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.ioctl(target_file, fcntl.FICLONE, source_file.fileno())
                return
    shutil.copyfile(source, target)


@contextmanager
def create_scratch_directory(path: Path) -> Iterator[Path]:
    """Yield `path` as an empty directory, and remove it afterwards. The caller holds a lock."""
    _remove_entry(path)
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _lock_file(path: Path, *, blocking: bool) -> Iterator[None]:
    """Hold an exclusive lock on a file that is removed on release."""
    while True:
        with path.open("ab") as file:
            _acquire_lock(file.fileno(), blocking)
            try:  # the previous holder may have unlinked the file since it was opened here
                if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    continue
            except FileNotFoundError:
                continue
            try:
                yield
            finally:
                if sys.platform == "win32":
                    file.close()  # Windows cannot unlink an open file
                with suppress(OSError):
                    path.unlink()
            return


def _acquire_lock(descriptor: int, blocking: bool) -> None:
    if sys.platform == "win32":
        try:
            msvcrt.locking(descriptor, msvcrt.LK_LOCK if blocking else msvcrt.LK_NBLCK, 1)
        except OSError as error:
            raise BlockingIOError(errno.EAGAIN, "another process is writing it") from error
    else:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOTSUP):  # a file system without locks
                raise


def _commit_staged_entries(directory: Path, obsolete_names: Iterable[str]) -> None:
    staging_directory, trash_directory = directory / STAGING_NAME, directory / _TRASH_NAME
    names = sorted(path.name for path in staging_directory.iterdir())
    added_names = [name for name in names if not os.path.lexists(directory / name)]
    trash_directory.mkdir()
    (directory / _COMMIT_NAME).write_text(json.dumps(added_names))
    for name in names:
        if (directory / name).is_dir() and (staging_directory / name).is_dir():
            (directory / name).rename(trash_directory / name)  # rename cannot replace a directory
        (staging_directory / name).replace(directory / name)
    for name in set(obsolete_names) - set(names):
        _remove_entry(directory / name)
    (directory / _COMMIT_NAME).unlink()


def _list_uncommitted_names(directory: Path) -> list[str]:
    """List what an interrupted commit added, unless the user has changed any of it since."""
    try:
        added_names = set(json.loads((directory / _COMMIT_NAME).read_bytes()))
        commit_time = (directory / _COMMIT_NAME).stat().st_mtime_ns
    except (FileNotFoundError, ValueError):  # a truncated list means that nothing has moved
        return []
    added_paths = [path for path in directory.iterdir() if path.name in added_names]
    is_modified = any(
        entry.lstat().st_mtime_ns > commit_time
        for path in added_paths
        for entry in (path, *path.rglob("*"))
    )
    return [] if is_modified else [path.name for path in added_paths]


def _roll_back_commit(directory: Path) -> None:
    """Undo the additions of an interrupted commit, and remove all temporary entries."""
    trash_directory = directory / _TRASH_NAME
    for name in _list_uncommitted_names(directory):
        (directory / name).rename(trash_directory / name)  # atomic, unlike a recursive delete
    if (directory / _COMMIT_NAME).exists():
        for path in trash_directory.glob("*"):
            if (directory / STAGING_NAME / path.name).exists():  # its replacement never arrived
                path.rename(directory / path.name)
    for name in (_COMMIT_NAME, _TRASH_NAME, STAGING_NAME):
        _remove_entry(directory / name)


def _list_missing_directories(directory: Path) -> list[Path]:
    return list(takewhile(lambda path: not path.exists(), (directory, *directory.parents)))


def _remove_entry(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
