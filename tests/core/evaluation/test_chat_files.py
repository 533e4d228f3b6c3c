"""What differs between two models' chats, and what only seems to."""

from dataclasses import replace

from kiln.core.evaluation.chat_api import OTHER_PROMPTS, PROBES, ChatAnswer, chat_faults
from kiln.core.evaluation.generation_defaults import default_faults, template_faults
from support.edits import editing_json
from support.tiny_models import CHAT_TEMPLATE


def test_a_prompt_from_another_day_may_hold_another_date():
    theirs = ChatAnswer(prompt_count=2, prompt=[1, 2], streams=True, day="2026-01-01")
    assert [*chat_faults([theirs], [replace(theirs, prompt=[1, 3])])] == [OTHER_PROMPTS]
    assert not [*chat_faults([theirs], [replace(theirs, prompt=[1, 3], day="2026-01-02")])]


def test_templates_are_compared_by_what_they_render(tiny_source, own_source):
    copy = own_source()
    (copy / "chat_template.jinja").write_text("{# A comment. #}" + CHAT_TEMPLATE)
    assert not [*template_faults(tiny_source(), copy, PROBES)]
    for template in (CHAT_TEMPLATE + " ", "{% if %}"):
        (copy / "chat_template.jinja").write_text(template)
        assert [*template_faults(tiny_source(), copy, PROBES)] == [OTHER_PROMPTS]


def test_a_default_that_is_spelled_out_is_no_change(tiny_source, own_source):
    with editing_json((copy := own_source()) / "generation_config.json") as config:
        config |= {"temperature": 1.0, "repetition_penalty": 1.0, "top_p": None, "eos_token_id": [1]}
    assert not [*default_faults(tiny_source(), copy)]
    with editing_json(copy / "generation_config.json") as config:
        config["temperature"] = 0
    assert [gap.name for gap in default_faults(tiny_source(), copy)] == ["generation defaults"]
