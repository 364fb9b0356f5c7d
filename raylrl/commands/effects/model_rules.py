"""What is not read of a model's settings, by whether it is called, and by its kind."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from raylrl.commands.effects.called_models import may_call
from raylrl.commands.effects.usage import COMMAND, Usage
from raylrl.config.given import value_at
from raylrl.config.models import ModelSettings
from raylrl.config.settings import TEACHER
from raylrl.errors import UsageError, did_you_mean
from raylrl.models.architecture import Architecture
from raylrl.models.chat import Chat
from raylrl.models.files import base_and_adapter, hub_commits
from raylrl.tasks.job import Job
from raylrl.tasks.unread import Unread

OF_TRAINING = ["warmup", "lr", "lr_schedule", "lr_ramp_steps", "betas", "weight_decay", "max_grad_norm", "lora"]
OF_LOADING = ["adapter", "revisions", "special_tokens", "dtype", "quantization", "max_model_len"]
OF_A_TEMPLATE = ["chat_template", "response_template"]
OF_ENGINES = ["engine", "engine_kwargs", "replicas", "tensor_parallel", "gpu_memory_utilization"]
OF_A_SERVER = ["api_key_env", "extra_body", "structured_output", "requests_per_minute", "tokens_per_minute"]
OF_A_CLIENT = ["concurrency", "timeout_s", "retries"]
TABLES = ["chat_template_kwargs", "engine_kwargs", "extra_body", "special_tokens"]
TUNES_VLLM = re.compile(
    r"memory|cache|caching|batch|seqs|eager|graph|compil|parallel|prefill|swap|offload|block|backend|schedul"
)
# What people have meant by a model of these names.
MEANT = {
    "ref": "The KL reference is always the policy as RL began.",
    "reference": "The KL reference is always the policy as RL began.",
    "policy@start": "The KL reference is always the policy as RL began.",
    "critic": "PPO's critic is a value head on the policy.",
    "reward": "Under task=prompts, a reward model is reward=model:PATH.",
    "reward_model": "Under task=prompts, a reward model is reward=model:PATH.",
}
# Other trainers give these names a meaning of their own. Under any other name, a user's task may have any model.
USUAL_NAMES = (*MEANT, TEACHER, "actor", "student", "value", "ref_model", "reference_model")
LOWEST_VLLM_TEMPERATURE = 0.01


def model_rules(usage: Usage) -> Iterator[Unread]:
    job = usage.job
    yield from _temperature_rules(usage)
    for name, model in job.settings.models.items():
        key = f"models.{name}"
        if not usage.gave(key):
            continue
        if uncalled := _uncalled(usage, name):
            yield uncalled
            continue
        for rule in _rules_by_kind(usage, name, model):
            yield rule.under(key)
        for table in TABLES:
            if value_at(usage.given.from_words, ["models", name, table]) == {} and not usage.given.resumes:
                entries = ", ".join(getattr(model, table))
                refusal = f"an empty table clears nothing. Set each of its entries: {entries}."
                yield Unread([f"{key}.{table}"], refusal, [COMMAND])
        if job.settings.is_offline and usage.trains:
            yield Unread(["sampling", *OF_ENGINES]).under(key)


def _temperature_rules(usage: Usage) -> Iterator[Unread]:
    job, settings = usage.job, usage.job.settings
    if usage.command == "rows":
        return
    temperatures = {}
    if not job.roles.runs_rollouts:
        return
    for name in job.roles.models:
        server = settings.models.get(settings.target_of(name)) if name in settings.models else None
        if not server or not server.is_hosted or server.engine_name != "vllm" or name in job.roles.scorers:
            continue
        temperatures[f"models.{name}.sampling.temperature"] = settings.models[name].sampling.temperature
        if name in job.task.policies and (usage.command == "eval" or (usage.trains and settings.eval.every)):
            temperatures["eval.sampling.temperature"] = settings.eval.sampling.temperature or 0
    lowest = LOWEST_VLLM_TEMPERATURE
    too_low = [key for key, temperature in temperatures.items() if 0 < temperature < lowest]
    yield Unread(too_low, f"vLLM samples at {lowest} in its place. Set {lowest} or more, or 0 for greedy sampling.")


def _uncalled(usage: Usage, name: str) -> Unread | None:
    job, keys = usage.job, [f"models.{name}"]
    settings, known = job.settings, _known_models(job)
    is_target = any(model.alias == name for model in settings.models.values())
    is_unknown = name not in known and name != "judge" and not is_target
    if is_unknown and not usage.has_only_our_tasks and name != "policy":
        is_unknown = name in USUAL_NAMES and not may_call(job, name)
    if is_unknown and name == TEACHER:
        if settings.distill.coef and not settings.is_offline:
            return None
        refusal = "this run does not distil. Set algo=distill, or distill.coef under another RL algo."
        return Unread(keys, refusal if usage.trains else None, ["algo", "distill.coef"])

    if is_unknown:
        policies = " and ".join(f"models.{policy}" for policy in job.task.policies)
        advice = MEANT.get(name) or f"The task trains {policies}."
        return Unread(keys, f"task={job.spec.code.name} calls no model named {name}. {advice}")

    if name in job.task.policies or is_target:
        return None
    if settings.is_offline:
        return Unread(keys)
    if usage.has_only_our_tasks and (name == "judge" or name in job.roles.scorers):
        is_called = name in known and name in job.roles.models
        return None if is_called else Unread(keys)
    return None


def _known_models(job: Job) -> set[str]:
    names = {*job.roles.scorers, *job.roles.trained_models}
    for own in [job, *job.of_sources]:
        names.update(own.task.policies, own.task.judges, own.task.scorers)
    return names


def _rules_by_kind(usage: Usage, name: str, model: ModelSettings) -> Iterator[Unread]:
    """Their keys and causes are the model's own."""
    job = usage.job
    is_trained = name in job.roles.trained_models or name == job.task.reward_model
    if not is_trained:
        refusal = f"{name} is not trained. Leave it out, or set it for models.{job.task.policies[0]}."
        yield Unread(OF_TRAINING, refusal)
        yield Unread(["learner", "train_routers"])
    elif usage.trains and not model.lora.rank:
        refusal = f"all weights of {name} are trained. For LoRA, set models.{name}.lora.rank."
        yield Unread(["lora"], refusal, ["lora.rank", "profile"])

    is_judge = name == "judge" or any(name in own.task.judges for own in job.of_sources)
    if usage.has_only_our_tasks and not is_judge:
        yield Unread(["attempts"], f"{name} is asked for no verdict. Set it for a judge, as in models.judge.attempts.")

    if model.alias:
        refusal = f"{name} is an alias of {model.alias}. Set it for that model, or set models.{name}.alias=null."
        yield Unread(["path", "url", *OF_LOADING, *OF_A_TEMPLATE, *OF_A_SERVER], refusal, ["alias"])
        yield Unread([*OF_ENGINES, *OF_A_CLIENT])
    elif model.url:
        refusal = f"the server at models.{name}.url loads {name}. Set it at that server, and leave it out here."
        yield Unread([*OF_LOADING, *OF_A_TEMPLATE], refusal, ["url"])
        yield Unread(OF_ENGINES)
    elif model.is_hosted:
        yield Unread(OF_A_SERVER, f"raylrl hosts {name} itself. To call a server, set models.{name}.url.", ["url"])
        yield Unread(OF_A_CLIENT)
        if name in job.roles.scorers:
            yield from _scorer_rules(name, model)
        else:
            yield from _engine_rules(name, model)
    if usage.trains or usage.command in ("eval", "try"):
        yield from _rules_by_files(usage, name, model)


def _scorer_rules(name: str, model: ModelSettings) -> Iterator[Unread]:
    keys = ["sampling", "chat_template_kwargs", "response_template"]
    yield Unread(keys, f"{name} is a scorer, and samples nothing. Leave it out.")
    if model.quantization == "int4":
        yield Unread(["quantization"], f"a scorer is not quantised. To save memory, set models.{name}.dtype=bfloat16.")
    yield Unread(["engine", "engine_kwargs", "gpu_memory_utilization"])


def _engine_rules(name: str, model: ModelSettings) -> Iterator[Unread]:
    if model.engine_name == "vllm":
        return
    yield Unread(["gpu_memory_utilization"])
    refusal = f"the transformers engine reads only max_num_seqs. Set models.{name}.engine=vllm, or leave it out."
    for option in model.engine_kwargs.keys() - {"max_num_seqs"}:
        yield Unread(
            [f"engine_kwargs.{option}"], None if TUNES_VLLM.search(option) else refusal, ["engine", "gpus", "profile"]
        )


def _rules_by_files(usage: Usage, name: str, model: ModelSettings) -> Iterator[Unread]:
    """Entries of a table that name nothing in the model's files."""
    settings = usage.job.settings
    target = settings.target_of(name)
    has_template = settings.models[target].is_hosted and name not in usage.job.roles.scorers
    try:
        if model.is_hosted and model.revisions and usage.gave(f"models.{name}.revisions"):
            yield from _revision_rules(model)
        if has_template and model.chat_template_kwargs and usage.gave(f"models.{name}.chat_template_kwargs"):
            yield from _template_rules(target, settings.models[target], model.chat_template_kwargs)
        if usage.trains and name in usage.job.task.policies and model.is_hosted:
            yield from _router_rules(usage, name, model)
    except UsageError:  # The command's own check of its models says why they do not load.
        return


def _router_rules(usage: Usage, name: str, model: ModelSettings) -> Iterator[Unread]:
    if not model.train_routers or not usage.gave(f"models.{name}.train_routers"):
        return
    from raylrl.models.weights import empty_model  # It takes seconds to import.

    Chat(name, model, is_generic=True)  # This raises UsageError for files that are no model's.
    folder, _ = base_and_adapter(model, weights=False)
    architecture = Architecture.of(empty_model(folder))
    if not architecture.routers and not architecture.experts:
        refusal = f"{model.path} is no mixture of experts, so it has no routers. Leave it out."
        yield Unread(["train_routers"], refusal, ["path"])


def _revision_rules(model: ModelSettings) -> Iterator[Unread]:
    if model.revisions.keys() <= {model.path, model.adapter}:
        return
    repos = hub_commits(model).keys()
    for name in model.revisions.keys() - repos:
        key = f"revisions.{name}"
        if "/" in name and repos <= model.revisions.keys():  # It pins the model of another stage.
            yield Unread([key])
        else:
            refusal = f"a key there names one of the model's hub repositories. {did_you_mean(name, repos)}"
            yield Unread([key], refusal, ["path", "adapter"] if "/" in name else [])


def _template_rules(name: str, model: ModelSettings, variables: dict[str, Any]) -> Iterator[Unread]:
    if model.chat_template == "none":
        refusal = "with chat_template=none there is no template. Leave it out."
        yield Unread(["chat_template_kwargs"], refusal, ["chat_template"])
        return
    tokenizer = Chat(name, model, is_generic=True).tokenizer
    template = str(tokenizer.chat_template)
    known = {*re.findall(r"\w+", template), *inspect.signature(tokenizer.apply_chat_template).parameters}
    for variable in variables.keys() - known:
        key = f"chat_template_kwargs.{variable}"
        turns_thinking_off = variable == "enable_thinking" and not variables[variable]
        if turns_thinking_off and not _reasons_anyway(template):
            yield Unread([key])
            continue
        refusal = f"the chat template of {model.path} has no such variable. Check its spelling, or leave it out."
        yield Unread([key], refusal, ["chat_template"])


def _reasons_anyway(template: str) -> bool:
    """Whether the template opens the reasoning itself, or has a switch of another name for it."""
    if re.search(r"reasoning_effort|\sthinking is (not )?defined", template):
        return True
    cue = template.rpartition("add_generation_prompt")[2]
    return "<think>" in cue and "</think>" not in cue
