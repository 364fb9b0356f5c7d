import pytest
import yaml

from raylrl.commands.arguments import load_job
from raylrl.config.secrets import mask_secret_word, mask_secrets
from raylrl.errors import UsageError
from raylrl.store.folder import RunFolder
from tests.support.local import PLAIN_TASK, job_of


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("stpes=3", "Did you mean steps?"),
        ("batch.promts=3", "Did you mean batch.prompts?"),
        ("bacth.prompts=3", "Did you mean batch.prompts?"),
        ("models.judge.sampling.temprature=1", "Did you mean models.judge.sampling.temperature?"),
        ("models.policy.max_tokens=1", "Did you mean models.policy.sampling.max_tokens?"),
        ("train_mod=Ra", "Did you mean train_mode?"),
        ("models.polcy.lr=1", "Did you mean models.policy?"),
        ("models.polcy.path=x", "Did you mean models.policy?"),
        ("prompts.jduge=x", "Did you mean prompts.judge?"),
        ("prompts.judge=absent.txt", "absent.txt: No such file"),
        ("profile=papr", "Did you mean paper?"),
        ("task=learn2as", "Did you mean learn2ask?"),
        ("task=./absent.py", "absent.py: No such file"),
        ("config=absent.yaml", "absent.yaml: No such file"),
        ("train_mode=Ra+RS", "train_mode is 'Ra+RS'"),
        ("train_mode=Ra+RS", "'Ra+Rs', 'Ra' or 'Rs'"),
        ("batch.prompts=0", "batch.prompts is 0"),
        ("kl.coef=nan", "kl.coef is"),
        ("batch=3", "batch is 3"),
        ("models=3", "set by its fields"),
        ("steps", "key=value"),
        ("steps=[1", "Cannot read steps"),
        ("steps.x=1", "Unknown setting steps.x"),
        ("models.judge.alias=polcy", "Did you mean policy?"),
        ("models.judge.url=localhost:8000", "models.judge.url"),
        ("models.policy.learner.offload=true", "offload needs zero"),
        ("models.policy.tensor_parallel=2", "needs models.policy.engine=vllm"),
        ("models.policy.sampling.min_tokens=9999", "exceeds max_tokens"),
    ],
)
def test_a_bad_setting_is_named_with_its_cause(word, message):
    with pytest.raises(UsageError) as error:
        job_of(word)
    assert message in str(error.value)


def test_words_beat_the_file_which_beats_the_profile(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("\ufefftask: learn2ask\r\nseed: 4\r\nepochs: 2\r\nmodels: {policy: {lr: 3e-4}}\r\n")
    settings = load_job([f"config={file}", "seed=5", "steps=7"], lambda: 0).settings
    assert (settings.seed, settings.steps, settings.epochs, settings.models["policy"].lr) == (5, 7, None, 3e-4)
    assert settings.models["policy"].path == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_misspelt_setting_in_a_file_is_named(tmp_path):
    (tmp_path / "mine.yaml").write_text("kl: {coeff: 1}")
    with pytest.raises(UsageError, match=r"Did you mean kl.coef"):
        job_of(f"config={tmp_path / 'mine.yaml'}")


@pytest.mark.parametrize("text", ["a # b: c", "1e3", "${oops", "[draft] run", "no", "007", "a=b"])
def test_text_stays_text(text):
    assert job_of(f"output={text}").settings.output == text


def test_free_form_settings_keep_their_types():
    model = job_of("models.policy.engine_kwargs={seed: 1}", "models.policy.engine_kwargs.a.b=false").settings.models
    assert model["policy"].engine_kwargs == {"seed": 1, "a": {"b": False}}


def test_a_user_may_bring_models_of_their_own():
    settings = job_of("models.critic.alias=judge_2", "models.judge_2.url=http://127.0.0.1:1").settings
    assert settings.resolve_alias("critic") == "judge_2"


@pytest.mark.parametrize(("gpus", "profile"), [(0, "cpu"), (1, "gpu"), (7, "gpu"), (8, "paper")])
def test_the_profile_is_the_largest_that_fits(gpus, profile):
    assert load_job(["task=learn2ask"], lambda: gpus).settings.profile == profile


def test_a_named_profile_beats_the_environments(monkeypatch):
    monkeypatch.setenv("RAYLRL_PROFILE", "paper")
    assert (job_of().settings.profile, job_of("profile=gpu").settings.profile) == ("paper", "gpu")


def test_a_url_drops_the_name_of_the_judge_that_the_profile_would_host():
    assert job_of("profile=paper", "models.judge.url=http://127.0.0.1:1").settings.models["judge"].path is None


def test_own_training_data_drops_the_profiles_evaluation_data():
    assert job_of("profile=paper").settings.data.eval.endswith("test_origin.jsonl")
    assert job_of("profile=paper", "data.train=mine.jsonl").settings.data.eval is None


def test_the_paper_profile_is_the_published_set_up():
    settings = job_of("profile=paper").settings
    policy, judge = settings.models["policy"], settings.models["judge"]
    assert (policy.path, judge.path) == ("Qwen/Qwen2.5-7B-Instruct", "Qwen/Qwen2.5-32B-Instruct")
    assert (settings.batch.prompts, settings.batch.group_size, settings.epochs, settings.sync.every) == (64, 5, 4, 10)
    assert (policy.lr, policy.lr_schedule, policy.max_grad_norm, policy.max_model_len) == (5e-7, "constant", 1, 8192)
    assert (settings.kl.coef, settings.kl.estimator) == (0.001, "k2")
    assert (settings.loss.clip, settings.loss.dual_clip) == (0.2, 3)
    assert (policy.sampling.max_tokens, judge.sampling.max_tokens, judge.sampling.temperature) == (1024, 1024, 0.7)
    assert settings.eval.sampling.non_null_fields() == {
        "temperature": 1,
        "top_p": 0.95,
        "repetition_penalty": 1.2,
        "max_tokens": 512,
    }
    assert (settings.eval.samples, settings.warmup.steps, policy.engine_name) == (3, 0, "vllm")


@pytest.mark.parametrize(
    "word",
    [
        "models.judge.url=https://host/v1?api-version=2&key=hunter2",
        "models.judge.extra_body.sources=[{api_key: hunter2}]",
        "models.judge.extra_body.mirrors=['https://me:hunter2@host']",
        "models.judge.extra_body.headers={x-auth-token: hunter2}",
    ],
)
def test_a_secret_in_a_query_or_a_list_is_masked_and_a_tokenizers_token_is_none(word):
    stored = mask_secrets(job_of(word, "models.policy.chat_template_kwargs.eos_token=</s>").settings.model_dump())
    assert "hunter2" not in str(stored)
    assert "hunter2" not in mask_secret_word(word)
    assert ("api-version=2" in str(stored)) == ("?" in word)
    assert stored["models"]["policy"]["chat_template_kwargs"] == {"eos_token": "</s>"}


def test_stored_settings_hold_no_secret_and_load_again(tmp_path):
    words = "models.judge.url=http://me:hunter2@127.0.0.1/v1", "models.judge.extra_body.api_key=hunter2"
    assert "hunter2" not in str(mask_secrets(job_of(*words).settings.model_dump()))
    settings = job_of("profile=paper", "train_mode=Rs").settings
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(mask_secrets(settings.model_dump(mode="json"))))
    assert job_of(f"config={tmp_path / 'config.yaml'}").settings == settings


def test_a_tasks_settings_for_one_algorithm_do_not_apply_under_another():
    ppo, grpo = (job_of("profile=paper", *words, task="text2chart").settings for words in ([], ["algo=grpo"]))
    assert (ppo.batch.group_size, ppo.batch.passes) == (1, 4)
    assert (ppo.kl.coef, ppo.kl.target, ppo.kl.estimator) == (0.2, 6, "k1")
    assert (grpo.batch.group_size, grpo.batch.passes, grpo.kl.coef, grpo.kl.in_reward) == (4, 1, 0, False)


def test_warmup_steps_replace_the_profiles_epochs_and_a_path_its_alias():
    assert job_of("profile=paper", "warmup.steps=0", task="text2chart").settings.warmup.epochs == 0
    assert job_of("models.single.path=mine/model", task="tldr").settings.resolve_alias("single") == "single"


def test_hardware_is_declared_in_short_words_unless_the_task_has_a_setting_of_that_name(tmp_path):
    settings = job_of("gpus=8", "gpu_memory_gb=40").settings
    assert (settings.profile, settings.cluster.gpus, settings.cluster.gpu_memory_gb) == ("paper", 8, 40)
    settings_line = "    settings_type = type('Own', (Settings,), {'__annotations__': {'gpus': int}, 'gpus': 0})\n"
    (tmp_path / "own.py").write_text(f"from raylrl import Settings\n{PLAIN_TASK.read_text()}{settings_line}")
    settings = job_of("gpus=8", task=tmp_path / "own.py").settings
    assert (settings.profile, settings.cluster.gpus, settings.gpus) == ("cpu", None, 8)


def test_a_new_url_keeps_the_name_that_a_users_file_gave_the_model(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("models: {judge: {url: 'http://127.0.0.1:1', path: large}}")
    assert job_of(f"config={file}", "models.judge.url=http://127.0.0.1:2").settings.models["judge"].path == "large"


def test_where_a_run_writes_is_no_key_of_its_preparation_and_stays_out_of_its_config(tmp_path):
    first, second = (job_of(task="gsm8k").with_verdict_cache_in(tmp_path / name) for name in "ab")
    assert first.task.preparation_inputs() == second.task.preparation_inputs()
    RunFolder(tmp_path / "a").write_settings(first.settings, {})
    assert job_of(f"config={tmp_path / 'a/config.yaml'}", task="gsm8k").settings.verdicts is None
