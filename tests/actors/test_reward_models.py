"""A reward model reads the reply, and its settings are found wherever its config keeps them."""

import pytest
from transformers import AutoConfig, AutoModelForSequenceClassification

from raylrl.actors.scorer import ScorerService
from raylrl.commands.selftest.tiny import save, tiny_tokenizer
from raylrl.conversation.types import tool_call
from raylrl.errors import ModelFailure
from tests.support.local import job_of, said
from tests.support.messages import naming
from tests.support.models import miniature_of
from tests.support.reward_model import PAIRS, plain_scores, reward_trainer_of

LONG_PROMPT = "the patient has a fever " * 40


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """A reward model that has no chat template, and reads 64 tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("bert"), tiny_tokenizer()
    tokenizer.chat_template = None
    tokenizer.model_max_length = 64
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("bert", vocab_size=len(tokenizer), initializer_range=0.3, num_labels=1, **shape)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


async def scorer_of(folder, *words):
    scorer = ScorerService("encoder", job_of(f"models.encoder.path={folder}", *words).settings)
    await scorer.start()
    return scorer


@pytest.mark.parametrize("words", [(), ("models.encoder.chat_template=none",)])
async def test_without_a_template_a_reply_is_read_whole_or_not_scored(bert, words):
    scorer = await scorer_of(bert, *words)
    expected = plain_scores(bert, ["a cough\n\nwet"]).tolist()
    assert await scorer.score([said("a cough", "wet")]) == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ModelFailure, match=naming("context", "64", "models.encoder.max_model_len")) as failure:
        await scorer.score([said(LONG_PROMPT, "wet")])
    assert failure.value.kind == "too_long"


async def test_without_a_template_a_tool_call_is_read_too(bert):
    scorer = await scorer_of(bert)
    replies = [{"role": "assistant", "content": "", "tool_calls": [tool_call(name, {}, "1")]} for name in "ab"]
    first, second = await scorer.score([[*said("a"), reply] for reply in replies])
    assert first != pytest.approx(second, abs=1e-6)


async def test_texts_that_differ_only_beyond_the_context_are_refused(bert):
    scorer = await scorer_of(bert)
    with pytest.raises(ModelFailure, match="reads 64 tokens"):
        await scorer.score([LONG_PROMPT + "dry", LONG_PROMPT + "wet"])
    assert len(set(await scorer.score(["dry " + LONG_PROMPT, "wet " + LONG_PROMPT]))) == 2


@pytest.mark.parametrize("family", ["Qwen3.5", "Gemma 3"])
async def test_a_model_with_a_nested_text_config_is_trained_and_scores(family, tmp_path, process_group):
    start = save(miniature_of(family, pad_token_id=None, max_position_embeddings=48), tmp_path / "start")
    trainer, trained = reward_trainer_of(start), tmp_path / "trained"
    trainer.step(PAIRS, lr=1e-3)
    trainer.export(trained)
    texts = [text for pair in PAIRS for text in pair]
    scorer = await scorer_of(trained)
    assert await scorer.score(texts) == pytest.approx(plain_scores(trained, texts).tolist(), abs=1e-4)
    assert (await scorer.bertscore(["a cough"], ["a cough"], layer=1))[0].f1 == pytest.approx(1, abs=1e-4)
    with pytest.raises(ModelFailure, match="context of 48"):
        await scorer.score([said(LONG_PROMPT, "wet")])
