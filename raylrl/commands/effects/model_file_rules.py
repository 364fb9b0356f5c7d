"""The rules for a model's settings that name something which the model's files do not have.

Each rule is an `Unread(keys, refusal, causes)`, and says that the settings in `keys` will not be read. If the user gave
one of them, the command stops with the message `refusal`. If the rule has no refusal, the command only *lists* the key
in a note. The `causes` are the settings that make the keys unread. A refusal also gives way to a note if the user set a
cause to 0, or if the key comes from a config file and a cause from the command line.

`usage` holds the *job* (a task with its settings) and the command's name. `usage.user_gave(KEY)` says whether the user
set KEY, or a setting under it, for this command. Here the keys and causes are relative to one model: "revisions" stands
for models.NAME.revisions. A model is *hosted* if raylrl loads its weights. A *scorer* gives scores or embeddings, and
writes no text.
"""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from raylrl.commands.effects.usage import Usage
from raylrl.config.models import ModelSettings
from raylrl.errors import UsageError, did_you_mean
from raylrl.models.architecture import Architecture
from raylrl.models.chat import Chat
from raylrl.models.files import fetch_base_and_adapter, hub_commits
from raylrl.tasks.unread import Unread

# Some chat templates have a variable `reasoning_effort` or `thinking` in place of enable_thinking. This finds either.
OTHER_THINKING_SWITCH = re.compile(r"reasoning_effort|\sthinking is (not )?defined")


def model_file_rules(usage: Usage, name: str, model: ModelSettings) -> Iterator[Unread]:
    """Yields the rules for the model `name`. Its files are opened only for a setting that the user gave."""
    job = usage.job
    # An entry under `models` may be an alias of another entry, which then serves its calls.
    serving_name = job.settings.resolve_alias(name)
    serving_model = job.settings.models[serving_name]
    has_template = serving_model.is_hosted and name not in job.roles.scorer_models
    # `raylrl run` trains, and `raylrl check` finds what a run would refuse.
    is_trained_policy = usage.is_run_or_check and name in job.task.policies and model.is_hosted
    try:
        if model.is_hosted and model.revisions and usage.user_gave(f"models.{name}.revisions"):
            yield from _revision_rules(model)
        if has_template and model.chat_template_kwargs and usage.user_gave(f"models.{name}.chat_template_kwargs"):
            yield from _template_rules(serving_name, serving_model, model.chat_template_kwargs)
        if is_trained_policy and model.train_routers and usage.user_gave(f"models.{name}.train_routers"):
            yield from _router_rules(name, model)
    except UsageError:  # The command's own check of its models says why they do not load.
        return


def _revision_rules(model: ModelSettings) -> Iterator[Unread]:
    """Yields a rule for each key of `revisions` that is none of the hub repositories that the model is loaded from."""
    if model.revisions.keys() <= {model.path, model.adapter}:
        return
    repos = hub_commits(model).keys()  # These also include the base model that an adapter names.
    all_repos_have_a_revision = repos <= model.revisions.keys()
    for name in model.revisions.keys() - repos:
        key = f"revisions.{name}"
        looks_like_a_repo = "/" in name
        if looks_like_a_repo and all_repos_have_a_revision:
            # No repository lacks a revision, so this is no misspelling. It is for another run that shares the config.
            yield Unread([key])
        else:
            refusal = f"each key of revisions must be one of the model's hub repositories. {did_you_mean(name, repos)}"
            yield Unread([key], refusal, causes=["path", "adapter"] if looks_like_a_repo else [])


def _template_rules(name: str, model: ModelSettings, variables: dict[str, Any]) -> Iterator[Unread]:
    """Yields a rule for each of `variables` that the model's chat template does not mention."""
    if model.chat_template == "none":
        refusal = "with chat_template=none there is no template. Leave it out."
        yield Unread(["chat_template_kwargs"], refusal, causes=["chat_template"])
        return
    tokenizer = Chat(name, model, from_tokenizer_json_only=True).tokenizer
    template = str(tokenizer.chat_template)
    words_in_template = re.findall(r"\w+", template)
    known_names = {*words_in_template, *inspect.signature(tokenizer.apply_chat_template).parameters}
    for variable in variables.keys() - known_names:
        key = f"chat_template_kwargs.{variable}"
        turns_thinking_off = variable == "enable_thinking" and not variables[variable]
        if turns_thinking_off and not _reasons_anyway(template):  # The model does not think, just as the user asks.
            yield Unread([key])
        else:
            refusal = f"the chat template of {model.path} has no such variable. Check its spelling, or leave it out."
            yield Unread([key], refusal, causes=["chat_template"])


def _reasons_anyway(template: str) -> bool:
    """Returns whether the chat template opens the model's reasoning itself, or has a switch of another name for it."""
    if OTHER_THINKING_SWITCH.search(template):
        return True
    # The end of a template, after its test of add_generation_prompt, writes the start of the model's turn.
    _, _, generation_prompt = template.rpartition("add_generation_prompt")
    return "<think>" in generation_prompt and "</think>" not in generation_prompt


def _router_rules(name: str, model: ModelSettings) -> Iterator[Unread]:
    """Yields a rule for `train_routers` if the model is no mixture of experts."""
    from raylrl.models.weights import meta_device_model  # It takes seconds to import.

    Chat(name, model, from_tokenizer_json_only=True)  # This raises UsageError if the files are not those of a model.
    base_folder, _adapter_folder = fetch_base_and_adapter(model, download_weights=False)
    architecture = Architecture.of(meta_device_model(base_folder))
    if not architecture.router_modules and not architecture.expert_modules:
        refusal = f"{model.path} is no mixture of experts, so it has no routers. Leave it out."
        yield Unread(["train_routers"], refusal, causes=["path"])
