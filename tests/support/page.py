"""A synthetic run folder, written by the real writer, and its page in Chromium."""

import random
import shutil
from contextlib import contextmanager

from raylrl.config.settings import Settings
from raylrl.records import Episode, Reply
from raylrl.report.metrics import episode_metrics, policy_metrics
from raylrl.store.folder import RunFolder
from tests.support.local import said

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome") or shutil.which("chromium-browser")


def episode_of(name, question, texts, rewards, **fields):
    replies = [
        Reply("policy", text, "stop", prompt=said(question), token_ids=[1], versions=[0], reward=reward, **fields)
        for text, reward in zip(texts, rewards, strict=True)
    ]
    return Episode(name, f"row-{question[:20]}", {}, replies)


def add_step(folder, step, episodes):
    times = {"time/step_s": 4, "time/learn_s": 1, "time/wait_s": 3, "time/idle/policy": 0.5}
    folder.add_samples(step, episodes)
    folder.add_metrics({"step": step, **times, **episode_metrics(episodes), **policy_metrics("policy", episodes, step)})


def new_run(path, **settings):
    folder = RunFolder(path)
    folder.write_settings(Settings(task="made", **settings), {})
    return folder


def wordy_run(path, steps, groups, group_size=5):
    """Prompts of 80 and replies of 60 random words."""
    folder, rng = new_run(path), random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(2000)]

    def episode(name):
        question, *texts = (" ".join(rng.choices(words, k=count)) for count in [80, *[60] * group_size])
        return episode_of(name, question, texts, [rng.random() for _ in texts])

    for step in range(1, steps + 1):
        add_step(folder, step, [episode(f"{step}-{number}") for number in range(groups)])
    return folder


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET) as browser:
        yield browser


def settled(page):
    page.wait_for_function("() => ['groups', 'pairs'].every((id) => document.getElementById(id)?.ariaBusy === 'false')")
    return page


@contextmanager
def opened(browser, file):
    """On leaving, it must have logged no error, and asked for nothing but itself."""
    with browser.new_page(viewport={"width": 1400, "height": 900}) as page:
        faults = []

        def note_error(message):
            if message.type == "error":
                faults.append(message.text)

        def note_outside_request(request):
            if not request.url.startswith((file.as_uri(), "data:", "blob:")):
                faults.append(request.url)

        page.on("console", note_error)
        page.on("pageerror", faults.append)
        page.on("request", note_outside_request)
        page.goto(file.as_uri(), wait_until="commit")
        try:
            yield settled(page)
            page.wait_for_load_state()  # A fault may come from the part that is read last.
        finally:
            assert not faults, faults
