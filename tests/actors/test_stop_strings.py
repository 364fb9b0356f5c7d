from raylrl.actors.stop_strings import StopStrings
from raylrl.records import Completion, TokenSequence


def as_text(ids):
    return bytes(ids).decode(errors="replace")


def test_a_string_is_reached_with_its_last_byte_and_not_by_a_character_that_the_window_splits():
    ids = list("€€€€€€ Café: x".encode())
    stop = StopStrings(["Café:"], as_text)
    assert next(count for count in range(1, len(ids)) if stop.appear_at_end_of(ids[:count])) == len(ids) - 2
    assert not StopStrings(["\ufffd"], as_text).appear_at_end_of(ids[:18])


def test_a_late_stop_loses_its_further_tokens_with_their_logprobs_and_versions():
    arrays = {"sampler_logprobs": [-1, -2, -3, -4, -5, -6], "routes": [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9], [0, 1]]}
    late = Completion("length", TokenSequence(list(b"ab.cd!"), arrays, versions=[4, 5, 6], version_starts=[0, 2, 3]))
    kept_arrays = {"sampler_logprobs": [-1, -2, -3], "routes": [[0, 1], [2, 3], [4, 5]]}
    kept = TokenSequence(list(b"ab."), kept_arrays, versions=[4, 5], version_starts=[0, 2])
    assert StopStrings(["!", "b."], as_text).cut_after_first(late) == Completion("stop", kept)
    assert StopStrings(["!"], as_text).cut_after_first(late).finish_reason == "stop"
    assert StopStrings(["?"], as_text).cut_after_first(late) == late
