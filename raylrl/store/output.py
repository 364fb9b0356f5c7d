"""Where a run's files go: a folder that all nodes share, or a bucket.

The driver is the process that commands the run, and writes its settings and logs. For a bucket, the driver writes those
in a local folder, which a `Mirror` uploads. The learners, which are the processes that train the models, write their
weights straight to the destination.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from raylrl.cluster.jobs import why_path_is_temporary
from raylrl.cluster.nodes import live_nodes
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.filesystem import PROBE_PREFIX, Store, as_storage_errors, is_url, join_path
from raylrl.models.files import cache_folder
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.checkpoints import RunState
from raylrl.store.folder import METRICS_FILE, PAIRS_FILE, REPORT_FILE, TIMELINE_FILE, WANDB_STATE_FILE, RunFolder
from raylrl.store.lock import LOCK_FILE
from raylrl.store.mirror import Mirror
from raylrl.store.node_check import first_fault_on_nodes
from raylrl.store.rollback import cut_metrics, remove_later_files

DEFAULT_STORAGE = "~/raylrl-runs"
ADVICE_TO_SHARE = "Set output, or RAYLRL_STORAGE, to a folder that all nodes share, or to an s3:// or gs:// URL."
# A run that resumes from a bucket reads these or appends to them, so they are first downloaded to its local folder.
# rows/ has the training rows that the task prepared, and verdicts/ has the judges' cached answers. The pairs are the
# preference pairs on which the run trains its reward model.
FILES_NEEDED_LOCALLY = (METRICS_FILE, TIMELINE_FILE, PAIRS_FILE, WANDB_STATE_FILE)
FOLDERS_NEEDED_LOCALLY = ("rows", "verdicts")


class Output:
    """The place of one run's files. Making an `Output` checks that place, and leaves nothing there."""

    def __init__(self, settings: Settings, task_name: str, *, may_resume: bool = False) -> None:
        """Raises unless the place is new or empty, or holds a run and `may_resume` is set.

        Without the setting `output`, the run gets a new folder that is named for its task and the time.
        """
        self.settings = settings
        unique_name = f"{task_name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        storage = os.environ.get("RAYLRL_STORAGE") or DEFAULT_STORAGE
        place = settings.output or join_path(storage, unique_name)

        self._bucket = Store(place) if is_url(place) else None
        self.local_folder = cache_folder("runs") / unique_name if self._bucket else check_output_path(place)
        """The folder in which the driver writes."""
        self.destination = place if self._bucket else str(self.local_folder)
        """The path or URL at which the run's files end up."""
        self.store: Store = self._bucket or Store(self.local_folder)
        """The files at the destination."""
        self.stores = [Store(self.local_folder)]
        """Every store in which a file of this run may lie: the local folder, and then the bucket if there is one."""
        if self._bucket:
            self.stores.append(self._bucket)

        self.may_write: Callable[[], bool] = lambda: True
        """Returns False once another run has taken the output over."""
        self.rollback_count = 0
        """How often the logs have been cut back. A reader that follows them starts again when this changes."""
        self._mirror: Mirror | None = None
        self._checked_node_ids: set[str | None] = set()

        self._check_is_free(place, may_resume)
        if self._bucket:
            self._bucket.check_writable()

    def _check_is_free(self, place: str, may_resume: bool) -> None:
        if not self.local_folder.is_file():
            is_empty = not self.store.list_entries()
            if is_empty or (may_resume and self._holds_a_run()):
                return
        what_it_is = "neither an empty folder nor a run of raylrl" if may_resume else "not an empty folder"
        raise UsageError(f"output={place} already exists and is {what_it_is}. Choose another.")

    def _holds_a_run(self) -> bool:
        # A substring is enough, as a run may have died while its lock file still had a longer, temporary name.
        has_lock_file = any(LOCK_FILE in name for name in self.store.list_entries())
        return has_lock_file or bool(CheckpointStore(self.destination).names())

    async def check_seen_by_all_nodes(self) -> None:
        """Raises unless every node that can run an actor can use the output. Each node is checked only once."""
        import ray

        driver_node_id = ray.get_runtime_context().get_node_id()
        self._checked_node_ids.add(driver_node_id)
        new_node_ids = []
        for node in live_nodes():
            can_run_actors = bool(node.resources.get("CPU"))
            if can_run_actors and node.id not in self._checked_node_ids:
                new_node_ids.append(node.id)
        if not new_node_ids:
            return
        with self._probe() as probe:
            fault = await first_fault_on_nodes(new_node_ids, probe, self.settings)
        if fault:
            raise UsageError(f"Not every node can use {self.destination}: {fault} {ADVICE_TO_SHARE}")
        self._checked_node_ids.update(new_node_ids)

    @contextlib.contextmanager
    def mirroring_to_bucket(self, may_write: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Keeps the bucket, if the output is one, in step with the local folder for as long as the context lasts."""
        self.may_write = may_write
        if not self._bucket:
            yield
            return
        self._mirror = Mirror(self._bucket, self.local_folder, may_write)
        needed_files = list(FILES_NEEDED_LOCALLY)
        for folder in FOLDERS_NEEDED_LOCALLY:
            needed_files.extend(f"{folder}/{name}" for name in self._bucket.file_sizes(folder))
        self._mirror.fetch(*needed_files)
        with self._mirror.uploading():
            yield

    def begin_last_upload(self) -> None:
        """Starts to upload all that the bucket lacks, without waiting. A run that is told to stop calls this early."""
        if self._mirror:
            self._mirror.begin_last_upload()

    def flush(self, folder: RunFolder) -> None:
        """Makes the driver's files outlast a crash, but for the report page, which is large and can be made again."""
        folder.flush()  # `folder` is the writer of the files in `local_folder`. This forces them to disk.
        if self._mirror:
            self._mirror.upload(skipped=REPORT_FILE)

    def roll_back(self, state: RunState) -> None:
        """Removes the metrics and samples that were logged after a checkpoint's `state`, locally and in the bucket."""
        pause_of_uploads = self._mirror.lock if self._mirror else contextlib.nullcontext()
        with pause_of_uploads, as_storage_errors("write to", self.local_folder):
            cut_metrics(self.local_folder, state)
            remove_later_files(Store(self.local_folder), state)
            if self._bucket:
                remove_later_files(self._bucket, state)
        self.rollback_count += 1

    @contextlib.contextmanager
    def _probe(self) -> Iterator[str]:
        """Gives the path or URL of a temporary file that lies where the run's files go, for other nodes to look for."""
        if self._bucket:
            with self._bucket.probe() as name:
                yield join_path(self.destination, name)
        else:
            with tempfile.NamedTemporaryFile(dir=_nearest_existing(self.local_folder), prefix=PROBE_PREFIX) as file:
                yield file.name


def check_output_path(output: str) -> Path:
    """Returns `output` as an absolute path. Raises if it cannot be written, or would be lost when the run ends.

    A folder can be lost if it lies in the temporary working directory of a Ray job, for example.
    """
    path = Path(output).expanduser().resolve()
    cause_of_loss = why_path_is_temporary(path)
    if cause_of_loss:
        raise UsageError(f"output={output} would be lost: {cause_of_loss}. {ADVICE_TO_SHARE}")
    folder = _nearest_existing(path.parent if path.is_file() else path)
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"output={output} cannot be made: {folder} is not a folder that you can write to.")
    return path


def _nearest_existing(path: Path) -> Path:
    """Returns the absolute `path` if it exists, and otherwise the nearest of its parents that does."""
    while not path.exists():
        path = path.parent
    return path
