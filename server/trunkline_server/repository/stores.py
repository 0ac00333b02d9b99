"""Where a repository is kept. A remote one is copied to a local folder, so that all else sees only files."""

import hashlib
import importlib
import json
import logging
import os
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from trunkline_server.repository.discovery import Root
from trunkline_server.repository.errors import RepositoryError
from trunkline_server.settings import MIB, ServerSettings

logger = logging.getLogger("trunkline")

_EXTRA_OF_SCHEME = {"s3": "s3", "gs": "gcs", "gcs": "gcs"}
_MANIFEST = ".manifest.json"
_HUB_SIDE_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "config.json",
    "modules.json",
    "sentence_bert_config.json",
)


class Store(Protocol):
    poll_secs: float
    """The least time between looks, unless the operator says otherwise."""

    def sync(self) -> Root: ...


def open_store(address: str, settings: ServerSettings) -> Store:
    scheme, separator, rest = address.partition("://")
    if not separator or scheme == "file":
        return LocalStore(Path(rest if separator else address).expanduser())
    if scheme == "hf":
        return HubStore(rest)
    if scheme in _EXTRA_OF_SCHEME:
        return BucketStore(address, settings)
    raise RepositoryError(f"cannot read {scheme}:// addresses; use a local path, s3://, gs:// or hf://")


class LocalStore:
    poll_secs = 0.0

    def __init__(self, path: Path) -> None:
        self._root = Root(path)

    def sync(self) -> Root:
        return self._root


class BucketStore:
    """Mirrors a bucket's prefix. Files appear whole or not at all, and are fetched again only when they change."""

    poll_secs = 15.0  # listings are billed

    def __init__(self, address: str, settings: ServerSettings) -> None:
        self._address = address.rstrip("/")
        self._options = settings.storage_options
        identity = json.dumps([self._address, self._options], sort_keys=True, default=str)
        self._folder = settings.download_dir / hashlib.sha256(identity.encode()).hexdigest()[:16]

    def sync(self) -> Root:
        extra = _EXTRA_OF_SCHEME[self._address.partition(":")[0]]
        try:
            import filelock
            import fsspec

            filesystem, prefix = fsspec.core.url_to_fs(self._address, **self._options)
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with filelock.FileLock(self._folder / ".lock"):  # workers and replicas on one host share the folder
                self._mirror(filesystem, PurePosixPath(prefix))
            return Root(self._folder / PurePosixPath(prefix).name)
        except ImportError:
            raise RepositoryError(f"{self._address} needs: pip install 'trunkline[{extra}]'") from None
        except Exception as error:  # each cloud's client has its own exceptions
            raise RepositoryError(f"cannot copy {self._address}: {error}") from None

    def _mirror(self, filesystem: Any, prefix: PurePosixPath) -> None:
        filesystem.invalidate_cache()
        listing = {
            str(PurePosixPath(key).relative_to(prefix.parent)): (key, info)
            for key, info in filesystem.find(str(prefix), detail=True).items()
            # A key is free text: it may be a folder's marker, or spell a way out of the mirror.
            if info["type"] == "file" and not key.endswith("/") and ".." not in key.split("/")
        }
        if not listing:
            raise FileNotFoundError("nothing is there")
        manifest = self._folder / _MANIFEST
        held: dict[str, str] = json.loads(manifest.read_bytes()) if manifest.exists() else {}
        wanted = {name: _revision(info) for name, (_, info) in listing.items()}
        stale = [name for name in wanted if held.get(name) != wanted[name] or not (self._folder / name).exists()]
        if not stale and held == wanted:
            return
        # Everything is fetched before anything is moved in, so that a model's files change together.
        with tempfile.TemporaryDirectory(prefix=".", dir=self._folder) as staging:
            for index, name in enumerate(stale):
                key, info = listing[name]
                logger.info("downloading %s (%.1f MiB)", name, info["size"] / MIB)
                filesystem.get_file(key, f"{staging}/{index}")
            for name in held.keys() - wanted.keys():
                self._delete(self._folder / name)
            for index, name in enumerate(stale):
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(f"{staging}/{index}", self._folder / name)
            Path(staging, _MANIFEST).write_text(json.dumps(wanted))
            os.replace(Path(staging, _MANIFEST), manifest)

    def _delete(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        for folder in path.parents:
            if folder == self._folder or not folder.is_dir() or any(folder.iterdir()):
                return
            folder.rmdir()


def _revision(info: dict[str, Any]) -> str:
    return str([info.get(key) for key in ("size", "ETag", "etag", "generation")])


class HubStore:
    """One model of the Hugging Face Hub: OWNER/NAME[@REVISION][/FILE.onnx]. Fetched once, into the Hub's cache."""

    poll_secs = 0.0

    def __init__(self, address: str) -> None:
        owner, name, file = [*address.strip("/").split("/", 2), "", ""][:3]
        self._name, _, self._revision = name.partition("@")
        if not owner or not self._name or (file and not file.endswith(".onnx")):
            raise RepositoryError(f"hf://{address} must be hf://OWNER/NAME[@REVISION][/FILE.onnx]")
        self._id, self._file = f"{owner}/{self._name}", file
        self._root: Root | None = None

    def sync(self) -> Root:
        self._root = self._root or self._download()
        return self._root

    def _download(self) -> Root:
        try:
            hub = importlib.import_module("huggingface_hub")
        except ImportError:
            raise RepositoryError("hf:// needs: pip install 'trunkline[text]'") from None
        candidates = [self._file] if self._file else ["onnx/model.onnx", "model.onnx"]
        for file in candidates:
            patterns = [file, f"{file}?data*", *_HUB_SIDE_FILES, "*_Pooling/config.json"]
            logger.info("fetching %s from hf://%s", file, self._id)
            try:
                folder = hub.snapshot_download(self._id, revision=self._revision or None, allow_patterns=patterns)
            except Exception as error:  # the Hub's client raises its own kinds, and its HTTP library's
                raise RepositoryError(f"cannot download hf://{self._id}: {error}") from None
            if Path(folder, file).exists():
                return Root(Path(folder, file), self._name, Path(folder))
        raise RepositoryError(
            f"hf://{self._id} has no {' or '.join(candidates)}; name a file: hf://{self._id}/FILE.onnx"
        )
