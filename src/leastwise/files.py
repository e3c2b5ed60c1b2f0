"""Atomic file output that never overwrites an input."""

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from leastwise.errors import LeastwiseError, require

PathLike = str | os.PathLike[str]
_FLUSH_SECONDS = 0.2
# `Path` collapses the slashes after the scheme, and on Windows reverses them. A single letter is a drive.
_URL_WITH_PASSWORD = re.compile(r"(?is)\W*[\w+.:=-]{2,}:[/\\].*?(:.*@|(password|pwd)(=|%3D))")


def has_password(value: object) -> bool:
    """Return whether `value` is a URL with a password, as a string or a path."""
    return isinstance(value, str | os.PathLike) and bool(_URL_WITH_PASSWORD.match(os.fsdecode(value)))


def reject_password(parameter_name: str, value: object) -> None:
    """Raise if `value` is a URL with a password, before any other error message can quote it."""
    require(
        not has_password(value),
        f"The value of {parameter_name} is a URL with a password, so it is not shown. A database URL is accepted only "
        "as the data, in the form dialect://user:password@host/database. Models and outputs are local files.",
    )


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> Path:
    """Return the resolved `path`. Raise if it cannot be written or is one of `inputs`."""
    target = Path(path).expanduser().resolve()
    require(target.parent.is_dir(), f"Cannot write {path}: its folder does not exist. Create the folder first.")
    if target.exists():
        require(target.is_file(), f"Cannot write {path}: it is a folder or a device. Name a file.")
        is_input = any(os.path.exists(input_path) and target.samefile(input_path) for input_path in inputs)
        require(not is_input, f"Writing {path} would overwrite an input. Choose another name for the output.")
    return target


@contextmanager
def write_atomically(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` if the block succeeds."""
    target = check_output(path, inputs)
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".leastwise-") as directory:
            temporary_path = Path(directory, target.name)
            with _sync_in_background(temporary_path):
                yield temporary_path
            if target.exists():
                shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
    except OSError as error:
        raise LeastwiseError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def _sync_in_background(temporary_path: Path) -> Iterator[None]:
    """Call fsync periodically while the file is written, so that the final fsync is short."""
    is_done = threading.Event()

    def sync_until_done(descriptor: int) -> None:
        while not is_done.wait(_FLUSH_SECONDS):
            os.fsync(descriptor)

    with temporary_path.open("wb") as file, ThreadPoolExecutor(1) as pool:
        sync_future = pool.submit(sync_until_done, file.fileno())
        try:
            yield
        finally:
            is_done.set()
        sync_future.result()
        os.fsync(file.fileno())
