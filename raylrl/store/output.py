"""Where a run's files go: a folder that all nodes share, or a bucket, with a local copy for the driver's own files."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from raylrl.cluster.jobs import model_credentials, why_it_would_vanish
from raylrl.cluster.nodes import live_nodes
from raylrl.cluster.waiting import gather_or_cancel, with_deadline
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.filesystem import PROBE_PREFIX, Store, is_url, join_path, parent_of, storage_errors
from raylrl.models.files import cache_folder
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.checkpoints import RunState
from raylrl.store.folder import METRICS, PAGE, PAIRS, TIMELINE, WANDB_STATE, RunFolder
from raylrl.store.lock import LOCK_FILE
from raylrl.store.mirror import Mirror
from raylrl.store.rollback import cut_metrics, remove_later_files

SHARE_IT = "Set output, or RAYLRL_STORAGE, to a folder that all nodes share, or to an s3:// or gs:// URL."


class Output:
    """Making one checks the place, and leaves nothing there. It must be empty, or hold a run to resume."""

    def __init__(self, settings: Settings, task_name: str, *, may_resume: bool = False) -> None:
        storage = os.environ.get("RAYLRL_STORAGE") or "~/raylrl-runs"
        stamp = f"{task_name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        asked = settings.output or join_path(storage, stamp)
        self.settings, self._bucket = settings, Store(asked) if is_url(asked) else None
        self._mirror: Mirror | None = None
        self._nodes_checked: set[str | None] = set()
        if self._bucket:
            self.destination, self.local_folder = asked, cache_folder("runs") / stamp
        else:
            self.local_folder = lasting_path(asked)
            self.destination = str(self.local_folder)
        self.store: Store = self._bucket or Store(self.local_folder)
        self.stores = [Store(self.local_folder), *filter(None, [self._bucket])]
        """Where a file of this run may lie, the nearest first."""
        self.may_write: Callable[[], bool] = lambda: True
        """False once another run has taken the output over."""
        self.rollbacks = 0
        if self.local_folder.is_file() or (self.store.listing() and not (may_resume and self._holds_a_run())):
            what = "neither an empty folder nor a run of raylrl" if may_resume else "not an empty folder"
            raise UsageError(f"output={asked} already exists and is {what}. Choose another.")
        if self._bucket:
            self._bucket.check_writable()

    def _holds_a_run(self) -> bool:
        return any(LOCK_FILE in it for it in self.store.listing()) or bool(CheckpointStore(self.destination).names())

    async def check_seen_by_all_nodes(self) -> None:
        """Raises unless every node can use the output, as a model must not go to a disk that ends with its node."""
        import ray

        self._nodes_checked.add(ray.get_runtime_context().get_node_id())
        nodes = [it for it in live_nodes() if it.id not in self._nodes_checked and it.resources.get("CPU")]
        if not nodes:
            return
        with self._probe() as probe:
            asked = [_ask(it.id, probe, model_credentials(self.settings)) for it in nodes]
            timeout_s, role = self.settings.timeouts.start_s, "A node's check of output"
            faults = await with_deadline(timeout_s, gather_or_cancel(asked), role=role, setting="timeouts.start_s")
        if fault := next(filter(None, faults), None):
            raise UsageError(f"Not every node can use {self.destination}: {fault} {SHARE_IT}")
        self._nodes_checked.update(it.id for it in nodes)

    @contextlib.contextmanager
    def mirrored(self, may_write: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """If the output is a bucket, it follows the local folder in the background for as long as this lasts."""
        self.may_write = may_write
        if self._bucket:
            self._mirror = Mirror(self._bucket, self.local_folder, may_write)
            kept = (f"{folder}/{it}" for folder in ("rows", "verdicts") for it in self._bucket.sizes(folder))
            self._mirror.fetch(METRICS, TIMELINE, PAIRS, WANDB_STATE, *kept)
        with self._mirror.uploading() if self._mirror else contextlib.nullcontext():
            yield

    def begin_last_upload(self) -> None:
        if self._mirror:
            self._mirror.begin_last_upload()

    def flush(self, folder: RunFolder) -> None:
        """Makes the driver's files outlast a crash, but for the page, which is large and can be made again."""
        folder.flush()
        if self._mirror:
            self._mirror.upload(skipped=PAGE)

    def roll_back(self, state: RunState) -> None:
        with (
            self._mirror.lock if self._mirror else contextlib.nullcontext(),
            storage_errors("write to", self.local_folder),
        ):
            cut_metrics(self.local_folder, state)
            remove_later_files(Store(self.local_folder), state)
            if self._bucket:
                remove_later_files(self._bucket, state)
        self.rollbacks += 1

    @contextlib.contextmanager
    def _probe(self) -> Iterator[str]:
        """A file beside the run's own, for as long as the context lasts."""
        if self._bucket:
            with self._bucket.probe() as name:
                yield join_path(self.destination, name)
        else:
            with tempfile.NamedTemporaryFile(dir=_nearest(self.local_folder), prefix=PROBE_PREFIX) as file:
                yield file.name


def lasting_path(output: str) -> Path:
    """Refuses a place that cannot be written, or that ends with the job."""
    path = Path(output).expanduser().resolve()
    if cause := why_it_would_vanish(path):
        raise UsageError(f"output={output} would be lost: {cause}. {SHARE_IT}")
    folder = _nearest(path.parent if path.is_file() else path)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"output={output} cannot be made: {folder} is not a folder that you can write to.")
    return path


def _nearest(path: Path) -> Path:
    return next(it for it in (path, *path.parents) if it.exists())


async def _ask(node: str | None, probe: str, credentials: dict[str, str]) -> str | None:
    import ray
    from ray.exceptions import TaskUnschedulableError

    there = ray.remote(num_cpus=0, label_selector={"ray.io/node-id": node})(_fault_on_node)
    with contextlib.suppress(TaskUnschedulableError):  # The node has gone, as an idle one may at any moment.
        return await there.remote(probe, credentials)
    return None


def _fault_on_node(probe: str, credentials: dict[str, str]) -> str | None:
    import ray

    os.environ.update(credentials)
    node = f"the node at {ray.util.get_node_ip_address()}"
    try:
        if is_url(probe):
            Store(probe).read()
            Store(parent_of(probe)).check_writable()
        else:
            Path(probe).stat()
            tempfile.TemporaryFile(dir=Path(probe).parent).close()
    except UsageError as error:
        return f"{node} says: {error}"
    except FileNotFoundError:
        return f"{node} does not find a file that the driver wrote there."
    except OSError as error:
        return f"{node} cannot write there: {error.strerror}."
    return None
