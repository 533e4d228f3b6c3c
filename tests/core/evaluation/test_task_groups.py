import pytest

from kiln.core.errors import InputError
from kiln.core.evaluation.task_scores import Tasks, _by_problem, check_can_pass, compare_tasks


def test_a_group_is_one_check_that_a_perfect_copy_passes():
    rows = [{"doc_id": n, "metrics": ["acc"], "acc": n % 2, "filter": "none"} for n in range(100)]
    leaves = ["mmlu_law", "mmlu_art", "mmlu_maths", "piqa"]
    members = {"mmlu": ["mmlu_arts", "mmlu_maths"], "mmlu_arts": leaves[:2], "piqa": []}
    scores = _by_problem(dict.fromkeys(leaves, rows), {leaf: {"acc": True} for leaf in leaves}, members)
    group, single = compare_tasks(scores, scores)
    assert (group.name, group.problems, single.name) == ("mmlu/acc", 300, "piqa/acc") and group.drop.high < 0.03


def test_a_limit_that_could_never_pass_is_refused_with_one_that_can():
    def check(limit):
        check_can_pass(Tasks(("gsm8k",), 5, limit, [{"question": "Q"}] * 200, None), 0.03)

    with pytest.raises(InputError, match="--task-limit to 125 or more"):
        check(124)
    check(125)


@pytest.mark.slow
@pytest.mark.extended
def test_the_limit_of_a_group_holds_for_each_of_its_tasks():
    with pytest.raises(InputError, match="--task-limit to 3 or more"):  # 57 tasks of 3 problems
        check_can_pass(Tasks(("mmlu",), 5, 2, None, None), 0.03)
