"""Every canary, listener and bystander here is the test's own."""

import asyncio
import io
import os
import secrets
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from raylrl.actors import sandbox as service_module
from raylrl.actors.sandbox import SandboxService
from raylrl.config.settings import Settings
from raylrl.errors import SandboxFailure, UsageError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="confinement needs Linux")
SECRET = secrets.token_hex(16)
LIMITS = {"timeout_s": 20, "memory_mb": 200, "output_kb": 16, "files_mb": 1, "processes": 4}
PLT = "import matplotlib.pyplot as plt, numpy as np, os, sys\n"


def started(**settings):
    service = SandboxService(Settings(sandbox=LIMITS | settings))
    asyncio.run(service.start())
    return service


def runner(service):
    def run(code, files=None, **limits):
        service._settings = service._settings.model_copy(update=LIMITS | limits)
        return asyncio.run(service.run(code, files or {}))

    run.service = service
    return run


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def run(scratch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CANARY_KEY", SECRET)
        patch.setenv("TMPDIR", str(scratch))
        service = started()
    yield runner(service)
    service.close()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def left_behind(folder):
    """Runs' folders, and live processes that were started in one, however they were orphaned since."""
    processes = [process for process in psutil.process_iter(["cwd"]) if str(folder) in (process.info["cwd"] or "")]
    return [*folder.iterdir(), *processes]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_program_reads_its_files_and_returns_its_output_and_the_files_it_wrote(run):
    code = """
import asyncio, json, shutil, sqlite3, sys, tempfile, threading, helper, pandas as pd
print(pd.read_csv("data/t.csv").v.sum(), helper.NAME, __name__, "é")
print("careful", file=sys.stderr)
shutil.copy2("data/t.csv", "copy.csv")
with tempfile.TemporaryDirectory() as folder: open(folder + "/x", "w").close()
thread = threading.Thread(target=lambda: asyncio.run(asyncio.sleep(0))); thread.start(); thread.join()
"""
    result = run(code, {"data/t.csv": b"v\n1\n2\n", "helper.py": b"NAME = 'helper'"})
    assert (result.status, result.stdout, result.stderr) == ("ok", "3 helper __main__ é\n", "careful\n")
    assert result.files == {"copy.csv": b"v\n1\n2\n"}


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("x = 1\n1 / 0", "line 2"),
        ("def", "SyntaxError"),
        ("input()", "EOFError"),
        ("exit(256)", ""),
        ("exit('no data')", "no data"),
        ("import mmap; mmap.mmap(-1, 9)", "PermissionError"),
        ("'\0'", "null"),
    ],
)
def test_a_failing_program_has_status_error(run, code, shown):
    result = run(code)
    assert result.status == "error"
    assert result.exit_code
    assert shown in result.stderr
    assert "raylrl" not in result.stderr


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("while True: pass", "timeout"),
        ("import os, signal, time; signal.signal(15, signal.SIG_IGN); os.closerange(0, 9); time.sleep(99)", "timeout"),
        ("x = bytearray(300 * 2**20)", "memory"),
        ("import numpy as np; np.ones(10**10)", "memory"),
        ("import os, time; os.fork(); x = b'x' * (170 * 2**20); os.fork(); time.sleep(99)", "memory"),
        (
            "from tempfile import *\nfor f in [TemporaryFile() for _ in range(50)]: f.write(bytes(10**6))\nwhile 1: 0",
            "file_size",
        ),
        ("while True: print('x' * 1000)", "output"),
        ("import sys; sys.stderr.write('x' * 17000)", "output"),
        ("open('big', 'wb').write(bytes(2**21))", "file_size"),
        ("for n in range(3): open(f'f{n}', 'wb').write(bytes(2**19))", "file_size"),
        ("for n in range(10**9): open(f'f{n}', 'w').close()", "file_size"),
        ("import os\nwhile True: os.mkdir('d' * 200); os.chdir('d' * 200)", "file_size"),
        ("import os, time\nfor _ in range(6): os.fork()\ntime.sleep(99)", "processes"),
        (
            "import threading, time\nfor _ in range(5): threading.Thread(target=time.sleep, args=[9]).start()",
            "processes",
        ),
    ],
)
def test_each_overrun_has_its_own_status_and_nothing_survives(run, scratch, code, status):
    result = run(code, timeout_s=0.5 if status == "timeout" else 20)
    assert result.status == status and len(result.stdout) <= 16 * 1024 and not left_behind(scratch)


def test_the_limits_are_on_what_exists_at_once(run):
    threads = "thread = threading.Thread(); thread.start(); thread.join(); time.sleep(0.01)"
    assert run(f"import os, threading, time\nfor _ in range(20): {threads}").status == "ok"
    assert run("import os\nfor _ in range(99): os.makedirs('out', exist_ok=True)").status == "ok"


def test_the_folders_of_input_files_do_not_count_against_the_limits(run):
    files = {f"case-{number}/input.txt": b"1" for number in range(300)}
    assert run("pass", files).status == "ok"
    assert run("open('out', 'wb').write(bytes(2**20 - 2**16))", files).status == "ok"
    assert run("for n in range(257): open(f'f{n}', 'w').close()", files).status == "file_size"


def test_a_program_ends_as_under_plain_python(run):
    result = run("import threading; f = open('o', 'w'); threading.Timer(0.1, f.write, ['late']).start()")
    assert result.files == {"o": b"late"}


def test_a_killed_supervisor_is_our_fault_and_its_run_is_cleared_away(run, scratch):
    with ThreadPoolExecutor() as pool:
        result = pool.submit(run, DAEMON + "time.sleep(99)")
        wait_until(lambda: list(scratch.glob("*/begun")))
        assert len(left_behind(scratch)) >= 3
        for supervisor in psutil.Process(run.service._parent.pid).children():
            supervisor.kill()
        with pytest.raises(SandboxFailure, match="no answer"):
            result.result()
    wait_until(lambda: not left_behind(scratch))


def test_limits_that_no_chart_could_meet_are_refused_at_the_start():
    with pytest.raises(UsageError, match=r"trial chart.*status memory"):
        started(memory_mb=1)


def test_a_program_cannot_raise_its_limits(run):
    result = run("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1)); x = bytearray(300 * 2**20)")
    assert result.status == "error" and "not allowed" in result.stderr


DAEMON = """
import contextlib, os, time
if not os.fork():
    with contextlib.suppress(OSError): os.setsid()
    if not os.fork():
        print(os.getpid(), flush=True); open("begun", "w").close(); time.sleep(99)
    os._exit(0)
while not os.path.exists("begun"): time.sleep(0.01)
"""


def test_a_daemon_does_not_outlive_its_run(run):
    result = run(DAEMON)
    assert result.status == "ok" and not psutil.pid_exists(int(result.stdout))


def test_no_state_passes_between_runs(run):
    first = (
        "import pandas, os, random; pandas.MARK = os.environ['MARK'] = '1'; open('left', 'w'); print(random.random())"
    )
    second = "import pandas, os, random; assert not (hasattr(pandas, 'MARK') or 'MARK' in os.environ or os.listdir())"
    results = run(first), run(f"{second}; print(random.random())")
    assert [result.status for result in results] == ["ok", "ok"]
    assert results[0].stdout == results[1].stdout


@pytest.mark.parametrize(
    "attempt",
    [
        "open(canary).read()",
        "open(canary, 'a').write('x')",
        "open(folder + '/new', 'w')",
        "os.listdir(folder)",
        "os.remove(canary)",
        "os.rename(canary, 'mine')",
        "os.link(canary, 'mine')",
        "os.symlink(canary, 'mine')",
        "os.truncate(canary, 0)",
        "os.open(canary, os.O_RDONLY | os.O_TRUNC)",
        "os.chmod(canary, 0); open(canary)",
        "os.listdir('..')",
        "open(f'/proc/{tester}/environ').read()",
        "os.open(os.__file__, os.O_WRONLY)",
        "os.execv(sys.executable, ['python', '-c', ''])",
    ],
)
def test_files_beyond_its_folder_are_out_of_reach(run, tmp_path, attempt):
    canary = tmp_path / "canary"
    canary.write_text(SECRET)
    before = canary.stat().st_mode
    result = run(
        f"import os, sys; canary, folder, tester = {str(canary)!r}, {str(tmp_path)!r}, {os.getpid()}\n{attempt}"
    )
    assert result.status == "error" and "PermissionError" in result.stderr
    assert (canary.read_text(), canary.stat().st_mode, list(tmp_path.iterdir())) == (SECRET, before, [canary])


def test_the_environment_holds_no_secret_and_no_descriptor_of_ours_is_open(run):
    result = run(
        "import os\nprint(os.environ)\nfor n in range(64):\n  try: os.fstat(n); print(n)\n  except OSError: pass"
    )
    environment, *descriptors = result.stdout.splitlines()
    assert "MPLBACKEND" in environment
    assert SECRET not in environment
    assert descriptors == ["0", "1", "2", "3"]
    assert SECRET not in str(psutil.Process(run.service._parent.pid).environ())


@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_a_listener_on_this_machine_is_unreachable(run, family, kind):
    with socket.socket(getattr(socket, family), getattr(socket, kind)) as listener:
        listener.bind(("127.0.0.1", 0) if family == "AF_INET" else f"\0raylrl-{SECRET}")
        if kind == "SOCK_STREAM":
            listener.listen()
        ways_to_make = [f"socket({family}, {kind})"]
        if family == "AF_UNIX":
            ways_to_make.append(f"socketpair(AF_UNIX, {kind})[0]")
        for make in ways_to_make:
            address = listener.getsockname()
            result = run(f"from socket import *; client = {make}; client.connect({address!r}); client.send(b'x')")
            assert "PermissionError" in result.stderr
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept() if kind == "SOCK_STREAM" else listener.recv(1)


def test_it_can_signal_its_own_processes_and_no_other(run):
    bystander = subprocess.Popen(["sleep", "99"], start_new_session=True)
    try:
        pid = bystander.pid
        for attempt in (f"kill({pid}, 9)", f"killpg({pid}, 9)", "kill(getppid(), 0)", f"fcntl(1, F_SETOWN, {pid})"):
            assert "PermissionError" in run(f"from os import *; from fcntl import *; {attempt}").stderr
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()
    assert run("import os, time\nif not (pid := os.fork()): time.sleep(99)\nos.kill(pid, 9); os.wait()").status == "ok"


@pytest.mark.parametrize(
    "code",
    [
        "plt.plot([1, 2], [3, 5]); plt.show()",
        "plt.pie([1, 2]); plt.savefig('pie.png'); plt.close(); plt.show()",
        "plt.imshow(np.eye(3)); sys.exit()",
        "plt.gca().inset_axes([0.2, 0.2, 0.5, 0.5]).plot([1, 2]); plt.gcf().show(); plt.close()",
        "plt.plot([1, 2]); plt.savefig('a.png'); plt.cla(); plt.plot([]); plt.savefig('b.png')",
        "import pandas; pandas.Series([1, 2, 4]).plot.kde(); pandas.Timestamp(0, tz='Europe/Paris')",
        "plt.axes(projection='3d').plot_surface(*np.meshgrid([0, 1], [0, 1]), np.eye(2))",
        "plt.figure(figsize=(40, 30), dpi=300); plt.figure(); plt.figure(1); plt.hist([1, 2, 2])",
    ],
)
def test_a_figure_with_data_comes_back_as_a_picture(run, code):
    result = run(PLT + code)
    (picture,) = (Image.open(io.BytesIO(figure)) for figure in result.figures)
    assert picture.format == "PNG"
    assert 400 < max(picture.size) <= 1000
    assert len(picture.getcolors(2**20)) > 2


@pytest.mark.parametrize(
    "code",
    [
        "plt.show()",
        "plt.subplots(2); plt.title('Sales'); plt.grid(); plt.show()",
        "plt.plot([], [], label='x'); plt.scatter([np.nan], [1]); plt.legend()",
        "plt.plot([1, 2], [1, 2]); plt.xlim(50, 60)",
        "plt.plot([1, 2], [1, 2], alpha=0)",
        "plt.figure(layout='constrained'); plt.bar([1, 2], [1, 2], color='white')",
        "plt.colorbar(plt.cm.ScalarMappable(), cax=plt.gca())",
        "os.write(3, bytes(16) + bytes([2, 0, 1, 0]) + bytes(range(16))); os._exit(0)",
        "sys.exit(0); plt.plot([1, 2])",
        "print('status: ok; figures: 1'); os._exit(0)",
        "from PIL import Image; Image.effect_noise((99, 99), 50).save('chart.png'); open('ok', 'w').write('1')",
        "os.write(3, b'\\xff' * 100); os._exit(0)",
        "plt.plot([1, 2]); plt.show(); 1 / 0",
    ],
)
def test_an_empty_figure_an_early_exit_and_a_forged_file_give_no_picture(run, code):
    result = run(PLT + code)
    assert result.status == ("error" if "1 / 0" in code else "ok") and not result.figures


def test_a_fault_of_ours_is_no_status_and_the_sandbox_recovers(run):
    with pytest.raises(SandboxFailure, match="FileExistsError"):
        run("print(1)", {"a": b"", "a/b": b""})
    run.service._parent.kill()
    run.service._parent.wait()
    assert run("print(1)").stdout == "1\n"


def test_a_run_ends_with_the_process_that_asked_for_it(tmp_path):
    host = (
        "import asyncio; from raylrl.actors.sandbox import *; service = SandboxService(Settings()); "
        f"asyncio.run(service.start()); asyncio.run(service.run({DAEMON + 'time.sleep(99)'!r}, {{}}))"
    )
    process = psutil.Popen([sys.executable, "-c", host], env=os.environ | {"TMPDIR": str(tmp_path)})
    try:
        wait_until(lambda: list(tmp_path.glob("*/begun")))
        family = [child.pid for child in process.children(recursive=True)]
    finally:
        process.kill()
        process.wait()
    assert len(family) >= 4
    wait_until(lambda: all(map(is_gone, family)) and not list(tmp_path.iterdir()))


def test_without_landlock_it_refuses_unless_the_user_opts_out_and_limits_still_hold(monkeypatch):
    monkeypatch.setattr(
        service_module, "LAUNCH", f"import sys; sys.modules['py_landlock'] = None; {service_module.LAUNCH}"
    )
    with pytest.raises(UsageError, match=r"py_landlock.*sandbox\.unconfined=true"):
        started()
    service = started(unconfined=True)
    try:
        run = runner(service)
        assert not psutil.pid_exists(int(run(DAEMON).stdout))
        assert run("import os, time\nfor _ in range(3): os.fork()\ntime.sleep(99)").status == "processes"
    finally:
        service.close()
