"""Atomic writing of model files, and validation on load."""

import hashlib
import json
import mmap
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from leastwise.errors import LeastwiseError, ModelFileError, require
from leastwise.files import PathLike, check_output, write_atomically
from leastwise.fitting.fit import FitResult
from leastwise.storage.decoding import decode_model
from leastwise.storage.encoding import encode_model
from leastwise.storage.migrations import Content, migrate_content
from leastwise.storage.redaction import redact_stored_model
from leastwise.storage.schema import FORMAT_VERSION, StoredModel

_OTHER_FORMATS = {".xlsx", ".xls", ".ods", ".csv", ".tsv", ".parquet", ".html", ".htm", ".pdf", ".docx", ".sql"}


def check_model_output(path: PathLike, inputs: Iterable[PathLike]) -> None:
    """Reject an input path, another format's extension, and an existing JSON file that is not a model file.

    The last protects training data whose path is unknown, as it is to a loaded model or one fitted to a frame.
    """
    target = check_output(path, inputs)
    require(
        Path(path).suffix.lower() not in _OTHER_FORMATS,
        f"Cannot write {path}: a model file is JSON, so end its name in .json. For results to read, write a report.",
    )
    try:
        is_replaceable = not target.exists() or target.stat().st_size == 0 or not _is_other_json(target)
    except OSError as error:
        raise LeastwiseError(f"Cannot write {path}: {error.strerror}.") from None
    require(
        is_replaceable,
        f"Cannot write {path}: the file holds JSON that is not a model. Choose another name, or delete the file first.",
    )


def _is_other_json(path: Path) -> bool:
    """A model file is recognised without parsing it, since it may be reindented, truncated or damaged."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        is_json = re.match(rb"(\xef\xbb\xbf)?\s*[{\[]", content[:100]) is not None
        return is_json and content.find(b'"format_version"') < 0


def save_model(fit: FitResult, path: PathLike, inputs: Iterable[PathLike]) -> None:
    check_model_output(path, inputs)
    content = msgspec.to_builtins(encode_model(fit), enc_hook=lambda scalar: scalar.item())
    content["checksum"] = compute_checksum(content)
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="ascii")


def load_model(path: PathLike) -> FitResult:
    try:
        content = msgspec.json.decode(Path(path).expanduser().read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise ModelFileError(f"Cannot read the model file {path}: {error.strerror}.") from None
    except msgspec.DecodeError, ValueError, RecursionError:
        raise ModelFileError(
            f"{path} is not a model file, or is damaged: it is not valid JSON. Name a file from --save."
        ) from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ModelFileError(
            f"{path} is not a leastwise model file. Make one with leastwise fit --save, or model.save()."
        )
    if version > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}. Upgrade leastwise."
        )
    try:
        if content.pop("checksum", None) != compute_checksum(content):
            raise ValueError("its checksum does not match")
        return decode_model(redact_stored_model(msgspec.convert(migrate_content(content), StoredModel)))
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        msgspec.MsgspecError,
        zlib.error,
    ) as error:
        raise ModelFileError(
            f"The model file {path} is damaged ({error}). Restore it, or fit and save again."
        ) from None


def compute_checksum(content: Content) -> str:
    # Hash canonical JSON, so that reindenting the file does not change the checksum.
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
