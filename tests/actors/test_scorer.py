import pytest

from raylrl.actors.scorer import EncoderScorer
from tests.support.local import job_of


async def test_similarity_ranks_by_meaning_ignores_padding_and_reads_to_the_end():
    scorer = EncoderScorer("encoder", job_of().settings)
    await scorer.start()
    question, filler = "Is your cough dry?", "The weather is fine. " * 110
    ((same, related, unrelated),) = await scorer.similarity([question], [question, "dry cough", "tax law"])
    assert same == pytest.approx(1, abs=1e-5) and related > 0.7 and unrelated < 0.2
    ((padded, with_ending, without),) = await scorer.similarity(
        [question], ["dry cough", filler + "dry cough " * 200, filler]
    )
    assert padded == pytest.approx(related, abs=1e-5) and with_ending > without + 0.1
