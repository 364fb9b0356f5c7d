"""Reads what an environment's `reset` or `step` returns: what the policy sees, the reward, and whether it is over.

The result may be a tuple as in Gymnasium, an object as in OpenEnv, a dictionary, or nothing but an observation.
"""

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any, NamedTuple

from pydantic import BaseModel

from raylrl import UsageError

OBSERVATION_FIELDS = ("observation", "observations", "obs", "next_observation")
DONE_FIELDS = ("done", "terminated", "truncated")
SCORE_FIELDS = ("reward", *DONE_FIELDS)
HIDDEN_FIELDS = (*SCORE_FIELDS, "info", "metadata")  # The policy does not see these fields of a result.
HIDDEN_OBSERVATION_FIELDS = ("reward", "done", "metadata")  # OpenEnv puts these within the observation itself.
STEP_TUPLE_LENGTHS = (3, 4, 5)  # From (observation, reward, done) to Gymnasium's five items.
RESULT_FORM_HINT = "expected (observation, reward, done), or a dictionary or an object with fields of those names"


class Outcome(NamedTuple):
    """The result of `reset` or `step`, in one form."""

    text: str
    """The observation, as the policy is shown it."""
    reward: float | None = None
    is_done: bool = False
    is_only_observation: bool = False
    """Whether the result had no reward field at all. A reward of None does not make this true.

    It is false for a dictionary that has an observation's key and only known keys beside it, even without a reward.
    """


def parse_outcome(result: Any, *, is_step: bool) -> Outcome:
    """Returns the outcome in what `step` or, if `is_step` is false, `reset` returned."""
    tuple_field_names = getattr(result, "_fields", ())
    # A named tuple with a field such as `reward` is read by its names, and any other tuple by position.
    is_named_step_tuple = any(name in SCORE_FIELDS for name in tuple_field_names)
    if isinstance(result, tuple) and not is_named_step_tuple:
        return _from_tuple(result)
    if is_step and _is_tuple_from_json(result):
        return _from_tuple(tuple(result))
    if isinstance(result, Mapping):
        return _from_dictionary(result, is_step=is_step)
    return _from_object(result)


def _is_tuple_from_json(result: Any) -> bool:
    """Returns whether `result` is a step's tuple that JSON has turned into a list."""
    if not isinstance(result, list) or len(result) not in STEP_TUPLE_LENGTHS:
        return False
    _observation, reward, *_ = result
    return isinstance(reward, Real)


def _from_tuple(result: tuple[Any, ...]) -> Outcome:
    match result:
        case [observation, reward, terminated, truncated, _info]:
            return Outcome(_as_text(observation), reward, is_done=bool(terminated or truncated))
        case [observation, reward, terminated, bool(truncated)]:  # Unlike old Gym's `info`, this last item is a bool.
            return Outcome(_as_text(observation), reward, is_done=bool(terminated or truncated))
        case [observation, reward, done, *_]:
            return Outcome(_as_text(observation), reward, is_done=bool(done))
        case [observation, dict()]:  # Gymnasium's `reset` returns (observation, info).
            return Outcome(_as_text(observation), is_only_observation=True)
    raise UsageError(f"The environment returned {result!r:.80}; {RESULT_FORM_HINT}")


def _from_dictionary(result: Mapping[str, Any], *, is_step: bool) -> Outcome:
    observation_keys = [key for key in OBSERVATION_FIELDS if key in result]
    if not observation_keys:
        return _from_observation_itself(result, result_fields=result)
    observation_key = observation_keys[0]
    unknown_keys = []
    for key, value in result.items():
        if key != observation_key and key not in HIDDEN_FIELDS and value is not None:
            unknown_keys.append(key)
    if not unknown_keys:
        return _from_observation_field(result[observation_key], result_fields=result)
    if is_step:  # An unknown key may be a reward by another name, something for the policy to see, or a secret.
        raise UsageError(
            f"The environment's step returned `{unknown_keys[0]}` beside `{observation_key}`; {RESULT_FORM_HINT}. "
            f"Put anything else into `{observation_key}` for the policy to see it, or into `info`"
        )
    # After `reset`, the policy is shown the unknown keys together with the observation.
    return _from_observation_itself(result, result_fields=result)


def _from_object(result: Any) -> Outcome:
    result_fields = _fields_of(result) or {}
    for name in ("observation", *SCORE_FIELDS):  # Any of these may be a property, which `_fields_of` misses.
        if hasattr(result, name):
            result_fields[name] = getattr(result, name)
    if "observation" not in result_fields:
        return _from_observation_itself(result, result_fields)
    outcome = _from_observation_field(result_fields["observation"], result_fields)
    has_no_reward = "reward" not in result_fields and outcome.reward is None
    return outcome._replace(is_only_observation=has_no_reward)


def _from_observation_field(observation: Any, result_fields: Mapping[str, Any]) -> Outcome:
    """Reads a result that has the observation as one of its fields.

    The reward and the done flags come from the result's other fields or else, as in OpenEnv, from the observation's.
    """
    all_fields = _fields_of(observation) or {}
    all_fields |= {name: value for name, value in result_fields.items() if value is not None}
    if isinstance(observation, Mapping):
        observation = _visible_fields(observation)
    return Outcome(_as_text(observation), all_fields.get("reward"), is_done=_is_done(all_fields))


def _from_observation_itself(result: Any, result_fields: Mapping[str, Any]) -> Outcome:
    """Reads a result that is itself the observation, and that may have a reward and done flags among its fields."""
    if not any(name in result_fields for name in SCORE_FIELDS):
        return Outcome(_as_text(result), is_only_observation=True)
    visible_fields = {name: value for name, value in result_fields.items() if name not in HIDDEN_FIELDS}
    return Outcome(
        _fields_as_text(visible_fields),
        result_fields.get("reward"),
        is_done=_is_done(result_fields),
        is_only_observation="reward" not in result_fields,
    )


def _is_done(result_fields: Mapping[str, Any]) -> bool:
    return any(result_fields.get(name) for name in DONE_FIELDS)


def _fields_of(value: Any) -> dict[str, Any] | None:
    """Returns the fields of a dictionary or of a record-like object, or None for any other value."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, BaseModel):
        return value.model_dump()
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if hasattr(value, "_asdict"):  # The value is a named tuple.
        return dict(value._asdict())
    if isinstance(value, SimpleNamespace) or (hasattr(value, "reward") and hasattr(value, "__dict__")):
        return {name: attribute for name, attribute in vars(value).items() if not name.startswith("_")}
    return None


def _visible_fields(observation_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields of an observation that the policy may see."""
    return {name: value for name, value in observation_fields.items() if name not in HIDDEN_OBSERVATION_FIELDS}


def _as_text(observation: Any) -> str:
    """Returns an observation as the policy is shown it: fields as JSON, messages as their texts, the rest by `str`."""
    if observation is None:
        return ""
    if isinstance(observation, Mapping):
        return json.dumps(dict(observation), ensure_ascii=False, default=_as_jsonable)
    observation_fields = _fields_of(observation)
    if observation_fields is not None:
        return _fields_as_text(_visible_fields(observation_fields))
    if _is_list_of_messages(observation):
        return "\n".join(str(message.get("content", "")) for message in observation)
    return str(observation)


def _fields_as_text(visible_fields: dict[str, Any]) -> str:
    """Returns several fields as a JSON object. A single field needs no name, so only its value is shown."""
    if not visible_fields:
        return ""
    if len(visible_fields) == 1:
        (value,) = visible_fields.values()
        return _as_text(value)
    return _as_text(visible_fields)


def _as_jsonable(value: Any) -> Any:
    return _fields_of(value) or str(value)


def _is_list_of_messages(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(item, dict) and "role" in item for item in value)
