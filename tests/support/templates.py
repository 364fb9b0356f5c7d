"""The chat templates that TRL ships, and two small tokenizers that have all of their special tokens."""

import json
import re
from importlib.resources import files

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = {
    file.name.removesuffix(".jinja"): file.read_text()
    for file in sorted((files("trl") / "chat_templates").iterdir(), key=lambda file: file.name)
    if file.name.endswith(".jinja")
}
SPECIAL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>|\u3008\|\w+\|\u3009"
)
# As these families' configs list them. For any other, the token that ends a reply is found from its template.
STOPS = {
    "gptoss": ["<|return|>", "<|call|>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gemma4": ["<turn|>", "<|tool_response>"],
    "diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
}
# It gives merges that span a cue's end, such as two line breaks, or a space and a word.
CORPUS = [
    "the tide is high\n\nat the port\n\n",
    "\n\n",
    "assistant\n\n the answer </think>\n\n",
    "высокая вода 满潮",
] * 9


def byte_level():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    )
    return core


def sentencepiece():
    """As Llama 2's and Mistral's: a space goes before the text, and unknown characters become bytes."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=120, max_token_length=6, show_progress=False))
    trained = json.loads(core.to_str())["model"]
    pieces = [*trained["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: place for place, piece in enumerate(pieces)}
    core.model = models.BPE(vocabulary, list(map(tuple, trained["merges"])), byte_fallback=True)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    core.decoder = decoders.Sequence(steps)
    return core


KINDS = {"byte_level": byte_level, "sentencepiece": sentencepiece}


def save_tokenizer(folder, family, kind="byte_level", further=()):
    """Returns the folder, which a `Chat` can load."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=KINDS[kind](), bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATES[family]
    stops = next((listed for name, listed in STOPS.items() if family.startswith(name)), [])
    tokenizer.add_tokens(sorted({*SPECIAL.findall(TEMPLATES[family]), *stops, *further}), special_tokens=True)
    tokenizer.save_pretrained(folder)
    config = {"model_type": "llama", "max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": tokenizer.convert_tokens_to_ids(stops)}))
    return folder
