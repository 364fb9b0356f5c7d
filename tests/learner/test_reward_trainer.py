import pytest

from raylrl.actors.scorer import ScorerService
from raylrl.config.models import ModelSettings
from raylrl.models.files import is_reward_model
from tests.support.local import job_of
from tests.support.reward_model import PAIRS, plain_scores, reward_trainer_of


async def test_a_language_model_becomes_a_reward_model_that_the_scorer_and_plain_transformers_agree_on(
    llama, tmp_path, process_group
):
    trainer, out = reward_trainer_of(llama), tmp_path / "reward"
    *_, last = (trainer.step(PAIRS, lr=1e-3) for _ in range(6))
    trainer.export(out)
    assert last["accuracy"] == 1 and is_reward_model(ModelSettings(path=str(out)))
    assert not is_reward_model(ModelSettings(path=str(llama)))

    scorer = ScorerService("encoder", job_of(f"models.encoder.path={out}", "models.encoder.max_model_len=32").settings)
    await scorer.start()
    texts = [text for pair in PAIRS for text in pair]
    scores = await scorer.score(texts)
    assert scores == pytest.approx(plain_scores(out, texts).tolist(), abs=1e-5)
    assert all(chosen > rejected for chosen, rejected in zip(scores[::2], scores[1::2], strict=True))
    cut = await scorer.score(["a cough " * 5000, "a cough " * 50, ""])
    assert cut[0] == pytest.approx(cut[1], abs=1e-5)
