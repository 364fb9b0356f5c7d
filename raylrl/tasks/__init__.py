"""The Task API, what supports it, and a folder for each built-in task.

A task is rows, named models, and an async function that turns a row into scored replies. Start with `api.py`. To write
a task of your own, copy `gsm8k/`, which is the smallest. The other files at this level are:

- Loading a task: `loading.py`, `built_in.py` and `unread.py`.
- A task with its settings, and who runs in which stage: `job.py`, `roles.py` and `stages.py`.
- Loading a user's Python files on any node: `user_code.py`, `user_folders.py`, `neighbours.py` and `namesakes.py`.
- Running a user's tools and blocking code: `tools.py`, `threads.py` and `fallbacks.py`.
- Asking a judge: `rubric.py`, `votes.py`, `quoting.py`, `verdicts.py` and `verdict_cache.py`.
- Several agents that share a reward: `joint.py`.
"""
