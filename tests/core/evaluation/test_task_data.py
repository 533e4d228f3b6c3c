import traceback

import pytest

from kiln.core.errors import InputError, KilnError
from kiln.core.evaluation.task_data import read_problems
from kiln.core.evaluation.task_scores import Tasks, _evaluate
from kiln.core.host.isolation import run_isolated

MARKER = "zq7private"


@pytest.mark.parametrize("start", ['"question": null, ', '"question": " ", ', ""])
def test_a_problem_without_its_question_is_refused(start, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f'{{"question": "3 + 4", "answer": "7"}}\n{{{start}"answer": "7"}}\n')
    with pytest.raises(InputError, match="line 2: the problem has no question"):
        read_problems(str(path))


def test_a_table_of_problems_has_any_headings_and_lists_in_its_cells(tmp_path):
    (path := tmp_path / "a.csv").write_text('Week 3\nproblem,solution,choices\nSort them,"[1, 2]","[""a"",""b""]"\n')
    assert read_problems(str(path)) == [{"problem": "Sort them", "solution": "[1, 2]", "choices": ["a", "b"]}]


@pytest.mark.extended
def test_what_lm_eval_raises_is_only_quoted():
    pytest.importorskip("lm_eval")
    problems = [{"question": "a", "choices": {"text": ["b"], "label": ["A"]}, "answerKey": MARKER}]
    model = {"model": "none", "base_url": "", "tokenizer_backend": None, "tokenized_requests": False}
    with pytest.raises(KilnError, match="lm-eval failed with ValueError") as caught:
        run_isolated(_evaluate, Tasks(("arc_easy",), 0, None, problems, None), model, {}, None)
    assert MARKER not in "".join(traceback.format_exception(caught.value))
    assert MARKER in caught.value.quote
