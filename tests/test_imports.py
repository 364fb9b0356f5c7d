import pickle
import subprocess
import sys

from raylrl.config.models import ModelSettings
from raylrl.models.chat import Chat
from tests.support.local import said

WORKER = """
import pickle, sys
import raylrl.rollout.worker
chat, messages = pickle.load(sys.stdin.buffer)
ids = chat.encode_prompt(messages)
print([ids, chat.decode(ids), "torch" in sys.modules])
"""


def test_a_rollout_worker_tokenises_as_the_driver_does_without_torch(llama):
    chat = Chat("policy", ModelSettings(path=str(llama), chat_template="{{ messages[0].content }}!{{ eos_token }}"))
    messages = said(f"Is {chat.tokenizer.eos_token} text?")
    printed = subprocess.check_output([sys.executable, "-c", WORKER], input=pickle.dumps((chat, messages)))
    ids = chat.encode_prompt(messages)
    assert printed.decode().strip() == str([ids, chat.decode(ids), False])
