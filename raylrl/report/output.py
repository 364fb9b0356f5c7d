"""Where a run's files go: a folder that all nodes share, or a bucket, with a local copy for the driver's own files."""

import contextlib
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from raylrl.cluster.jobs import why_it_would_vanish
from raylrl.cluster.keys import keys_for_models
from raylrl.cluster.nodes import live_nodes
from raylrl.config.settings import Settings
from raylrl.errors import RunError, UsageError
from raylrl.models.files import cache_folder
from raylrl.report.progress import say
from raylrl.storage import PROBE, Bucket, is_url, parent_of, within

UPLOAD_EVERY_S = 10
SMALL_BYTES, GROWTH = 2**23, 1.1  # An object cannot be appended to, so a large file goes up only once it has grown.
SHARE_IT = "Set output, or RAYLRL_STORAGE, to a folder that all nodes share, or to an s3:// or gs:// URL."


class Output:
    """Making one checks the place, and leaves nothing there. Nothing that is there will be overwritten."""

    def __init__(self, settings: Settings, task_name: str) -> None:
        storage = os.environ.get("RAYLRL_STORAGE") or "~/raylrl-runs"
        stamp = f"{task_name}-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        asked = settings.output or within(storage, stamp)
        self._settings, self._bucket = settings, Bucket(asked) if is_url(asked) else None
        self._uploaded: dict[Path, int] = {}
        self._ended = threading.Event()
        self._nodes_checked: set[str | None] = set()
        if self._bucket:
            self.place, self.local = asked, cache_folder("runs") / stamp
            is_taken = bool(self._bucket.listing())
        else:
            self.local = lasting_path(asked)
            self.place = str(self.local)
            is_taken = self.local.exists() and (not self.local.is_dir() or any(self.local.iterdir()))
        if is_taken:
            raise UsageError(f"output={asked} already exists and is not an empty folder. Choose another.")
        if self._bucket:
            self._bucket.check_writable()

    async def check_seen_by_all_nodes(self) -> None:
        """Or a trained model would go to a disk that goes away with its node. Each node is asked once."""
        import ray

        from raylrl import waiting

        self._nodes_checked.add(ray.get_runtime_context().get_node_id())
        nodes = [it for it in live_nodes() if it.id not in self._nodes_checked and it.resources.get("CPU")]
        if not nodes:
            return
        with self._probe() as probe:
            ask, keys = ray.remote(num_cpus=0)(_fault_on_node), keys_for_models(self._settings)
            asked = [ask.options(label_selector={"ray.io/node-id": it.id}).remote(probe, keys) for it in nodes]
            timeout_s, role = self._settings.timeouts.start_s, "A node's check of output"
            faults = await waiting.within(timeout_s, waiting.all_of(asked), role=role, setting="timeouts.start_s")
        if fault := next(filter(None, faults), None):
            raise UsageError(f"Not every node can use {self.place}: {fault} {SHARE_IT}")
        self._nodes_checked.update(it.id for it in nodes)

    @contextlib.contextmanager
    def kept_up_to_date(self) -> Iterator[None]:
        """A bucket gets the driver's files in the background. If that fails for a while, training goes on."""
        if not self._bucket:
            yield
            return
        uploader = threading.Thread(target=self._upload_until_ended, daemon=True)
        uploader.start()
        has_succeeded = False
        try:
            yield
            has_succeeded = True
        finally:
            self.begin_last_upload()
            uploader.join()
            try:
                self._upload(everything=True)
                shutil.rmtree(self.local, ignore_errors=True)
            except UsageError as error:
                message = f"{error} The run's logs are in {self.local}, on {socket.gethostname()}."
                if has_succeeded:
                    raise RunError(message) from None
                say(message)  # The run's own error matters more.

    def begin_last_upload(self) -> None:
        """Before the roles are stopped: `ray job stop` leaves three seconds, which stopping them may use up."""
        self._ended.set()

    def _upload_until_ended(self) -> None:
        is_failing = is_last = False
        while not is_last:
            is_last = self._ended.wait(UPLOAD_EVERY_S)
            try:
                self._upload(everything=is_last)
                is_failing = False
            except UsageError as error:
                if not (is_failing or is_last):
                    say(f"{error} The run goes on, and will try again.")
                is_failing = True

    def _upload(self, *, everything: bool) -> None:
        """The driver's files only grow, so their sizes tell what has changed."""
        assert self._bucket is not None
        for file in (it for it in self.local.rglob("*") if it.is_file()):
            size, sent = file.stat().st_size, self._uploaded.get(file, -1)
            if size != sent and (everything or size < SMALL_BYTES or size > GROWTH * sent):
                self._bucket.upload(file.relative_to(self.local).as_posix(), file)
                self._uploaded[file] = size

    @contextlib.contextmanager
    def _probe(self) -> Iterator[str]:
        """A file beside the run's own, for as long as the context lasts."""
        if self._bucket:
            with self._bucket.probe() as name:
                yield within(self.place, name)
        else:
            with tempfile.NamedTemporaryFile(dir=_nearest(self.local), prefix=PROBE) as file:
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


def _fault_on_node(probe: str, keys: dict[str, str]) -> str | None:
    import ray

    os.environ.update(keys)
    node = f"the node at {ray.util.get_node_ip_address()}"
    try:
        if is_url(probe):
            Bucket(probe).read()
            Bucket(parent_of(probe)).check_writable()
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
