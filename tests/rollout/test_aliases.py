from raylrl.commands.selftest.tiny import TEMPLATE
from tests.support.turns import dictated


async def test_an_alias_renders_every_turn_with_its_own_template_variables(llama, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATE + "{% if add_generation_prompt %}{{ mood }} {{ tongue }}{% endif %}")
    words = [
        f"models.policy.chat_template={template}",
        "models.policy.chat_template_kwargs={mood: glad, tongue: French}",
        "models.judge.alias=policy",
        "models.judge.chat_template_kwargs.mood=stern",
    ]
    ctx = dictated(llama, "One.", "Two.", "Three.", words=words)
    (of_policy,) = await ctx.model("policy").sample("hello")
    (first,) = await ctx.model("judge").sample("hello")
    second = await ctx.model("judge").extend(first, "go on")
    cues = [ctx.job.chat("policy").decode(reply.prompt_ids).rpartition("\n")[2] for reply in (of_policy, first, second)]
    assert cues == ["glad French", "stern French", "stern French"]
