"""A call that can do without its alarm runs once, where it is. One that is moved loses no state in silence."""

import signal

import cloudpickle
import pytest

from raylrl import UsageError
from raylrl.rollout.main_thread import MainThreadRunner
from raylrl.tasks.threads import Threads, _original_alarm, _original_setitimer
from raylrl.tasks.user_code import UserModule
from tests.support.messages import naming

HEAD = """
import contextlib, signal, sqlite3
LOG = []
def arm(): signal.signal(signal.SIGALRM, print); signal.alarm(5)
def work(): return LOG[-1]
def tool():
    LOG.append("done")
"""
FALLBACKS = [
    "try: signal.signal(signal.SIGALRM, print); signal.alarm(5)\nexcept ValueError: pass\nreturn work()",
    "try: signal.signal(signal.SIGALRM, print); is_set = True\nexcept Exception: pass\nsignal.alarm(5)\nreturn work()",
    "with contextlib.suppress(ValueError): arm()\nreturn work()",
    "try:\n    arm()\n    return work()\nexcept ValueError: return work()\nfinally: signal.alarm(0)",
    "signal.alarm(0)\nreturn work()",
]
SWALLOWERS = [
    "try:\n    arm()\n    return work()\nexcept ValueError: return 'bad input'",
    "try: arm()\nexcept Exception: return 'failed'\nreturn work()",
]
STATEFUL = """
import signal, sqlite3, kept_beside
STORE = {}
DATABASE = sqlite3.connect(":memory:")
DATABASE.execute("create table notes (text)")
def arm(): signal.signal(signal.SIGALRM, print)
def keep(key): STORE[key] = 1
def put(key): arm(); keep(key)
def put_beside(key): arm(); kept_beside.KEYS.append(key)
def insert(key): DATABASE.execute("insert into notes values (?)", [key])
def get(key): arm(); return STORE.get(key)
"""


def module_of(folder, text):
    (folder / "tools.py").write_text(text)
    return UserModule.read(str(folder / "tools.py"), "tools")


def with_tool(folder, body):
    return module_of(folder, HEAD + "".join(f"    {line}\n" for line in body.splitlines())).load()


@pytest.mark.parametrize("body", FALLBACKS)
async def test_a_call_with_a_fallback_runs_once_in_its_thread(tmp_path, body):
    module = with_tool(tmp_path, body)
    assert (await Threads().call(module.tool), module.LOG) == ("done", ["done"])


async def test_a_later_error_of_such_a_call_is_its_own(tmp_path):
    module = with_tool(tmp_path, "with contextlib.suppress(ValueError): arm()\nraise KeyError")
    with pytest.raises(KeyError):
        await Threads().call(module.tool)


@pytest.mark.parametrize("body", SWALLOWERS)
async def test_catching_the_error_in_place_of_working_is_no_fallback(tmp_path, body):
    with pytest.raises(UsageError, match=naming("tool", "thread", "sets an alarm")):
        await Threads().call(with_tool(tmp_path, body).tool)


async def test_a_moved_function_sees_the_globals_and_may_not_change_them(tmp_path):
    (tmp_path / "kept_beside.py").write_text("KEYS = []")
    file = module_of(tmp_path, STATEFUL)
    module = file.load()
    threads = Threads(MainThreadRunner((file,), 1).call)
    await threads.call(module.keep, "rope")
    assert await threads.call(module.get, "rope") == 1
    for function, name in [(module.put, "STORE"), (module.put_beside, "KEYS"), (module.insert, "DATABASE")]:
        with pytest.raises(UsageError, match=naming("changes", "variable", name)):
            await threads.call(function, "sail")


async def test_nor_may_a_function_that_was_passed_to_train(tmp_path):
    script = {"__name__": "__main__"}
    exec("import signal\nSTORE = {}\ndef put(key): signal.alarm(5); signal.alarm(0); STORE[key] = 1", script)
    table = UserModule(str(tmp_path / "given.pickle"), cloudpickle.dumps({"put": script["put"]}))
    with pytest.raises(UsageError, match=naming("changes", "variable", "STORE")):
        await Threads(MainThreadRunner((table,), 1).call).call(table.load().put, "sail")


@pytest.mark.parametrize(
    ("imported", "arguments"), [(_original_alarm, "600"), (_original_setitimer, "signal.ITIMER_REAL, 600")]
)
async def test_an_alarm_function_that_was_imported_by_name_sets_no_alarm_from_a_thread(tmp_path, imported, arguments):
    body = f"with contextlib.suppress(ValueError): signal.signal(signal.SIGALRM, print)\nring({arguments})"
    module = with_tool(tmp_path, body)
    module.ring = imported  # As after `from signal import alarm as ring`, before anything was patched.
    earlier_timer = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        await Threads().call(module.tool)
    finally:
        seconds_left, _ = signal.setitimer(signal.ITIMER_REAL, *earlier_timer)
    assert seconds_left == 0
