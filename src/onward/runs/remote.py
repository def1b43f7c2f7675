"""A run in a bucket. It has the layout of a run directory, and a checkpoint exists once its manifest does."""

import contextlib
import json
import re
import shutil
import time
from pathlib import Path
from typing import Any

from onward.runs.bucket import Bucket, MissingError
from onward.runs.checkpoints import MANIFEST, PARTIAL, Checkpoint, checked_manifest
from onward.runs.directory import MARKER
from onward.runs.files import read_json_object, sync_directory, sync_file

# All that is mirrored besides checkpoints. No other key is ever made a local path.
RECORD = re.compile(r"onward\.json|(attempts/\d+|exports|media)/\w[\w.-]*(?<!\.tmp)(?<!\.partial)(?<!\.busy)")

HEARTBEAT = "mirrored_at"  # In the bucket's copy of an attempt's record.

_MANIFEST = re.compile(rf"checkpoints/([^/]+)/{MANIFEST}")


class RemoteRun:
    def __init__(self, bucket: Bucket, url: str) -> None:
        self.bucket, self.url = bucket, url.rstrip("/")
        self.sizes: dict[str, int] = {}
        self._manifests: dict[str, dict[str, Any]] = {}  # By the checkpoint's name; empty for a damaged one.

    def at(self, key: str) -> str:
        return f"{self.url}/{key}"

    def place_of(self, checkpoint: Checkpoint) -> str:
        return self.at(f"checkpoints/{checkpoint.path.name}")

    def refresh(self) -> None:
        sizes = self.bucket.sizes(self.url)
        names = [match[1] for key in sizes if (match := _MANIFEST.fullmatch(key)) and Checkpoint.at(Path(match[1]))]
        manifests = {}
        for name in names:
            with contextlib.suppress(MissingError):  # Pruned since.
                known = self._manifests.get(name)
                manifests[name] = known or checked_manifest(self.read_json(f"checkpoints/{name}/{MANIFEST}"))
        self.sizes, self._manifests = sizes, manifests

    def read_json(self, key: str) -> dict[str, Any]:
        """Empty if it is damaged."""
        try:
            value = json.loads(self.bucket.read(self.at(key)))
        except (ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}

    def checkpoints(self, folder: Path) -> list[Checkpoint]:
        """Oldest first, each with the path that it would have in `folder`."""
        found = ((Checkpoint.at(folder / name), manifest) for name, manifest in list(self._manifests.items()))
        return sorted(checkpoint.having(manifest) for checkpoint, manifest in found if checkpoint)

    def pull_records(self, folder: Path, skip: re.Pattern[str] | None = None) -> None:
        """Those that `folder` lacks, or has less of. The marker comes first, so that it is always a run."""
        for key in sorted(filter(RECORD.fullmatch, self.sizes), key=lambda key: key != MARKER):
            path = folder / key
            if _is_stale(path, self.sizes[key]) and not (skip and skip.search(key)):
                path.parent.mkdir(parents=True, exist_ok=True)
                self.bucket.download(self.at(key), scratch := path.with_name(f"{path.name}.tmp"))
                sync_file(scratch)
                scratch.replace(path)

    def fetch(self, checkpoint: Checkpoint) -> str | None:
        """Download and verify it. Returns what is wrong with it, and then leaves nothing behind."""
        if not checkpoint.manifest:
            return f"{MANIFEST} is missing or damaged"
        scratch = checkpoint.path.with_suffix(PARTIAL)
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            for name in (*checkpoint.manifest["files"], MANIFEST):
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                with contextlib.suppress(MissingError):
                    self.bucket.download(f"{self.place_of(checkpoint)}/{name}", scratch / name)
                    sync_file(scratch / name)
            if damage := Checkpoint(checkpoint.iteration, checkpoint.revision, scratch).damage():
                return damage
            scratch.rename(checkpoint.path)
            sync_directory(checkpoint.path.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return None

    def push(self, checkpoint: Checkpoint) -> None:
        name = checkpoint.path.name
        self.remove(name)  # Or a manifest that is there would vouch for files that are being replaced.
        for file in (*checkpoint.manifest["files"], MANIFEST):
            self.bucket.upload(checkpoint.path / file, self.at(key := f"checkpoints/{name}/{file}"))
            self.sizes[key] = (checkpoint.path / file).stat().st_size
        self._manifests[name] = checkpoint.manifest

    def _keys_of(self, name: str) -> list[str]:
        """The manifest first."""
        keys = (key for key in list(self.sizes) if key.startswith(f"checkpoints/{name}/"))
        return sorted(keys, key=lambda key: not _MANIFEST.fullmatch(key))

    def remove(self, name: str) -> None:
        for key in self._keys_of(name):
            self.bucket.remove(self.at(key))
            self._manifests.pop(name, None)
            del self.sizes[key]

    def set_aside(self, name: str) -> None:
        aside = f"{name}.damaged{int(time.time())}"
        for key in self._keys_of(name):
            self.bucket.copy(self.at(key), self.at(key.replace(name, aside, 1)))
        self.remove(name)

    def debris(self) -> set[str]:
        """The names of checkpoints whose upload or removal was cut off."""
        names = {key.split("/")[1] for key in self.sizes if key.startswith("checkpoints/")}
        return {name for name in names if Checkpoint.at(Path(name)) and name not in self._manifests}


def _is_stale(path: Path, size: int) -> bool:
    if not path.exists():
        return True
    # A machine's own records are never behind the bucket's; only a copy of another's can be.
    copied = HEARTBEAT in (read_json_object(path.with_name("attempt.json")) or {})
    return copied and (path.stat().st_size < size or (path.name == "attempt.json" and path.stat().st_size != size))
