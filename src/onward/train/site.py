"""Where an attempt keeps its run: the directory, and its mirror if it has one."""

import logging
import re
from collections.abc import Callable
from pathlib import Path

from onward.checkpoint.mirror import Mirror, check_lineage, set_aside_superseded
from onward.checkpoint.store import Store
from onward.config.locations import run_path, run_url
from onward.config.sections import Config, JobConfig
from onward.config.units import parse_duration
from onward.errors import RefusedError
from onward.parallel.world import World
from onward.runs.bucket import Bucket, BucketError
from onward.runs.checkpoints import list_checkpoints
from onward.runs.directory import MARKER, Claim, Seat, claim_next_version
from onward.runs.remote import RemoteRun
from onward.train.dating import dated_name, is_dated
from onward.train.launch import Pin

logger = logging.getLogger(__name__)


class Connection:
    """Calling it gives the bucket, which is connected to only then."""

    def __init__(self, job: JobConfig) -> None:
        self._store = job.object_store
        self._bucket: Bucket | None = None
        self.timeout_sec = parse_duration(self._store.timeout).total_seconds()

    def __call__(self) -> Bucket:
        self._bucket = self._bucket or Bucket(self._store.endpoint, self._store.credentials, self.timeout_sec)
        return self._bucket

    def close(self) -> None:
        if self._bucket is not None:
            self._bucket.close()


class Site:
    """Making one claims the run, and first brings from the bucket what the directory lacks. Rank 0 does that."""

    claim: Claim | Seat

    def __init__(self, config: Config, world: World, pin: Pin | None) -> None:
        self._config, self._leads, self._pin = config, world.rank == 0, pin
        self.connect = Connection(config.job)
        self._listed: RemoteRun | None = None
        self.url = pin.url if pin else run_url(config.job)
        try:
            attempt, self.url = world.lead(self._lead)
            with world.together():
                self.claim = self.claim if self._leads else Seat(attempt)
        except BaseException:
            self.connect.close()
            if hasattr(self, "claim"):
                self.claim.withdraw()
                self.claim.release()
            raise
        self.store = Store(self.claim.run.checkpoints_path, config.checkpoint, self._listed)
        self.mirror: Mirror | None = None

    def _lead(self) -> tuple[Path, str | None]:
        job = self._config.job
        if self._pin:
            self.claim = Claim(Path(self._pin.run_dir), "trainer", self._pull if self.url else None)
        elif job.resume == "never" and not is_dated(job):
            self.claim = self._claim_version(run_path(job).absolute())  # The user's code may change the directory.
        else:
            path, self.url = find_run(job, self.connect)
            self.claim = Claim(path, "trainer", self._pull if self.url else None)
        return self.claim.attempt.path, self.url

    def tidy(self, iteration: int) -> None:
        if self._leads:
            self.store.tidy(iteration)

    def _claim_version(self, path: Path) -> Claim:
        try:
            keys = self.connect().sizes(self.url) if self.url else {}
        except BucketError as error:
            raise _unreachable(error) from None
        claim = claim_next_version(path, {match[0] for key in keys if (match := re.match(r"version_\d+", key))})
        self.url = self.url and f"{self.url}/{claim.run.path.name}"
        return claim

    def _pull(self, path: Path) -> None:
        assert self.url is not None
        remote = RemoteRun(self.connect(), self.url)
        try:
            remote.refresh()
            check_lineage(remote, path)
            remote.pull_records(path, skip=re.compile("^exports/"))
            if remote.sizes and (path / MARKER).exists():
                set_aside_superseded(path)
        except BucketError as error:
            if not list_checkpoints(path / "checkpoints"):
                raise _unreachable(error) from None
            logger.warning("%s; going on from the newest checkpoint on this machine", error)
        else:
            self._listed = remote

    def open_mirror(self) -> Mirror | None:
        if self.url is not None and self._leads:
            remote = self._listed or RemoteRun(self.connect(), self.url)
            self.mirror = Mirror(remote, self.store, self.claim.attempt, self._config.checkpoint)
        return self.mirror

    def close(self) -> None:
        try:
            if self.mirror is not None:
                self.mirror.abandon()
            self.connect.close()
        finally:
            self.claim.release()


def find_run(job: JobConfig, connect: Callable[[], Bucket]) -> tuple[Path, str | None]:
    """Its directory, and its mirror."""
    path, url = run_path(job).absolute(), run_url(job)
    if not is_dated(job):
        return path, url
    names, group = {each.parent.name for each in path.parent.glob(f"*/{MARKER}")}, url and url.rpartition("/")[0]
    try:
        names |= {key.partition("/")[0] for key in connect().sizes(group)} if group else set()
    except BucketError as error:
        raise _unreachable(error) from None
    name = dated_name(job, names)
    return path.with_name(name), group and f"{group}/{name}"


def _unreachable(error: BucketError) -> RefusedError:
    return RefusedError(
        f"{error}; the run may have checkpoints there, so check job.s3_root and job.object_store, or try again later"
    )
