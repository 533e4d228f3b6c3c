"""`kiln bench`, and with it the benchmarks and the gate, against servers with chosen faults."""

import json
import random
import re
from contextlib import ExitStack

import httpx
import pytest

from kiln.cli.main import main
from kiln.core.evaluation.client import Completions
from kiln.serving.process.ports import claim_port
from support.gaudi_host.made_up_server import Behaviour, serving

RECIPE = """
benchmark: {samples: 8, max_samples: 8, max_tokens: 128, long_tokens: 600, continuation_tokens: 16,
  prompt_tokens: 8, output_tokens: 4}
gate: {max_perplexity_ratio: 1.2, min_top1_agreement: 0.7, max_kl: 0.03}
"""
MUTE = ("logprobs", "prompt_logprobs")
STEADY = ("--output-tokens", "8", "--requests", "2", "--concurrency", "2", "--repeats", "5")


@pytest.fixture
def bench(tmp_path, capsys, tiny_source, monkeypatch):
    """Each keyword is a flag. A Behaviour stands for a server that has it."""
    (tmp_path / "recipe.yaml").write_text(RECIPE)

    def bench(*flags, status=0, **sides):
        with ExitStack() as servers:
            for flag, side in sides.items():
                if isinstance(side, Behaviour):
                    side.root = str(tiny_source()) if side.root is None else side.root
                    side = servers.enter_context(serving(side))
                flags += (f"--{flag.replace('_', '-')}", side)
            monkeypatch.setenv("KILN_REFERENCE_URL", "")  # which the flag sets for the whole process
            found = main(["bench", str(tmp_path / "recipe.yaml"), "--json", *map(str, flags)])
        result = json.loads(capsys.readouterr().out)
        assert found == status, result
        return result

    return bench


def test_a_close_copy_passes_on_every_figure(bench):
    result = bench(url=Behaviour(noise=0.1), original=Behaviour())
    found = result["comparisons"]["fixed"]
    assert result["verdict"] == "pass" and len(result["reasons"]) == 8
    kl = found["quality"]["intervals"]["kl"]
    assert 0 < kl["low"] < kl["value"] < kl["high"] < 0.01
    assert [band["longest"] for band in found["bands"]] == [128, 256, 583]
    assert 0 < found["greedy"]["diverged"]["value"] < 1 and found["greedy"]["kl"]["value"] > 0
    assert "up to 600 of the server's 2,048" in result["notes"][0] and "no baseline" in result["notes"][1]


@pytest.mark.parametrize(
    ("fault", "reason", "cause"),
    [
        ({"noise": 1}, "KL is", None),
        ({"long_noise": 1}, "KL at 257 to 583 tokens of context is", "only on long prompts: it is sound below 257"),
        ({"decode_noise": 2}, "KL while decoding is", "Prompts score well and decoding does not"),
    ],
)
def test_a_fault_of_quality_fails_with_its_figure_and_cause(bench, fault, reason, cause):
    result = bench(url=Behaviour(**fault), original=Behaviour(), status=3)
    assert result["verdict"] == "fail" and any(line.startswith(reason) for line in result["reasons"])
    assert [cause in line for line in result["causes"]] == ([True] if cause else [])


def test_more_rows_are_drawn_until_the_verdict_is_clear_and_an_open_one_says_how_many(bench, tmp_path):
    source = random.Random(0)
    rows = ({"text": "".join(source.choices("abcdefghijklmnopqrstuvw ", k=60))} for _ in range(400))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags, sides = ("--eval-data", tmp_path / "rows.jsonl"), {"url": Behaviour(noise=0.1), "original": Behaviour()}
    clear = bench(*flags, "--max-eval-samples", 400, **sides)
    kl = next(check for check in bench(*flags, **sides)["checks"] if check["name"] == "KL")
    assert clear["samples"] == 8 and kl["low"] < kl["value"] < kl["high"] < kl["limit"] and kl["outcome"] == "pass"

    (tmp_path / "recipe.yaml").write_text(
        RECIPE.replace("0.03", f"{(kl['value'] + kl['high']) / 2}, max_kl_by_length: 1")
    )
    (cause,) = bench(*flags, **sides, status=3)["causes"]
    needed = int(re.search(r"--max-eval-samples (\d+)\.", cause)[1])
    assert 8 < bench(*flags, "--max-eval-samples", 4 * needed, **sides)["samples"] <= 4 * needed


def test_a_candidate_within_the_limits_fails_if_the_champion_is_better(bench):
    result = bench(url=Behaviour(noise=0.2), original=Behaviour(), champion=Behaviour(noise=0.05), status=3)
    assert [line.partition(" is ")[0] for line in result["reasons"] if "slowdown" not in line] == [
        "KL over the champion's",
        "decoding KL over the champion's",
    ]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_worse_kv_cache_than_the_champions_fails_though_prompts_cannot_show_it(bench, tmp_path, is_saved):
    champion = Behaviour(noise=0.1)
    if is_saved:
        bench(url=champion, save=(champion := tmp_path / "champion.json"))
    result = bench(url=Behaviour(noise=0.1, decode_noise=0.12), original=Behaviour(), champion=champion, status=3)
    assert result["against_champion"]["fixed"]["kl_ratio"]["value"] == 1
    (reason,) = (line for line in result["reasons"] if "slowdown" not in line)
    assert reason.startswith("decoding KL over the champion's is") and "KV cache" in result["causes"][0]


@pytest.mark.parametrize(("refuses", "scorer"), [((), "original"), (MUTE, "original"), (MUTE, "reference_url")])
def test_a_server_that_is_wrong_only_under_load_fails_and_one_that_rounds_otherwise_passes(bench, refuses, scorer):
    result = bench(url=Behaviour(load_noise=4, refuses=refuses), **{scorer: Behaviour()}, status=3)
    assert result["verdict"] == "fail" and "wrong only under load" in result["causes"][0]
    assert all(reason.startswith("the server is wrong under load: ") for reason in result["reasons"])
    result = bench(url=Behaviour(load_noise=0.1, refuses=refuses), **{scorer: Behaviour()})
    assert result["under_load"]["fixed"]["agreement"]["value"] < 1


@pytest.mark.parametrize("scorer", ["original", "reference_url"])
def test_without_logprobs_a_reference_scores_the_tokens(bench, tmp_path, scorer):
    result = bench(url=Behaviour(noise=0.1, refuses=MUTE), **{scorer: Behaviour()}, report=tmp_path / "report.html")
    found = result["generation"]["fixed"]["alone"]
    assert found["tokens"] == 9 * 16 - 1  # the reference needs a token of room after the long text
    assert 0 < found["shortfall"]["value"] < 0.01 and 0.9 < found["top1_agreement"]["value"] < 1
    assert (result["perplexity"], result["comparisons"]) == (None, {}) and result["speeds"]["candidate"]["timed"]
    assert "Scored by the reference" in (tmp_path / "report.html").read_text()
    result = bench(url=Behaviour(noise=3, refuses=MUTE), **{scorer: Behaviour()}, status=3)
    assert [line.partition(" is ")[0] for line in result["reasons"]] == [
        "top-1 agreement with the reference",
        "shortfall in logprob",
    ]
    assert result["reasons"][1].endswith("at most 0.06 (gate.max_shortfall)")


def test_a_reference_does_not_replace_the_champions_perplexity(bench):
    result = bench(url=Behaviour(noise=3), champion=Behaviour(), reference_url=Behaviour(), status=3)
    assert result["generation"] and result["against_champion"]["fixed"]["perplexity_ratio"]["value"] > 1.2


def test_the_champions_shortfall_bounds_the_candidates(bench, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE.replace("0.7, max_kl: 0.03", "0.3, max_shortfall: 0.45"))
    bench(url=Behaviour(refuses=MUTE), save=tmp_path / "champion.json")
    sides = {"reference_url": Behaviour(), "champion": tmp_path / "champion.json"}
    result = bench(url=Behaviour(noise=1.5, refuses=MUTE), **sides, status=3)
    found = result["generation"]["fixed"]
    assert found["over_champion"]["value"] == pytest.approx(found["alone"]["shortfall"]["value"], rel=0.05)
    assert any(line.startswith("shortfall beyond the champion's") and "0.225" in line for line in result["reasons"])


@pytest.mark.parametrize("refusal", [(500, ""), (400, "Out of range float values are not JSON compliant: nan")])
@pytest.mark.parametrize("other", ["original", "champion", "reference_url"])
def test_broken_logprobs_fail_although_the_tokens_are_right(bench, refusal, other):
    result = bench(url=Behaviour(refuses=MUTE, refusal=refusal), **{other: Behaviour()}, status=3)
    assert result["verdict"] == "fail" and "fails requests for logprobs" in result["reasons"][0]
    assert not result["generation"]


def test_a_server_that_prompt_logprobs_might_kill_is_sent_none(bench, tiny_source, tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE.replace("max_kl", "max_slowdown: 999, max_kl"))
    frail = Behaviour(noise=0.1, version="0.26.0", root=str(tiny_source("granitemoe")))
    alone = bench(url=frail)
    assert alone["perplexity"] is None and "type granitemoe" in alone["notes"][-1]
    assert bench(url=frail, reference_url=Behaviour())["generation"]
    assert bench(url=Behaviour(), original=Behaviour(), champion=frail)["generation"]["fixed"]["over_champion"]
    frail.version = None
    for role in ("original", "champion", "reference_url"):
        assert "--logprobs safe" in bench(url=Behaviour(), **{role: frail}, status=2)["error"]
    assert not frail.options & {"prompt_logprobs", "echo"}
    assert bench("--logprobs", "safe", url=frail)["perplexity"] and "prompt_logprobs" in frail.options


def test_a_new_vllm_or_a_dense_model_is_asked_and_an_unknown_model_is_not(bench, tiny_source, tmp_path):
    assert bench(url=Behaviour(version="0.33.0", root=str(tiny_source("granitemoe"))))["perplexity"]
    assert bench(url=Behaviour(version="0.26.0"), save=(saved := tmp_path / "saved.json"))["perplexity"]
    assert "unknown type" in bench(url=Behaviour(version="0.26.0", root=""), original=saved, status=2)["error"]


def test_the_user_may_say_that_a_server_has_no_logprobs(bench):
    server = Behaviour(refuses=MUTE, refusal=(500, ""))
    assert bench("--logprobs", "none", url=server, original=Behaviour())["generation"]
    assert not server.options & {*MUTE, "echo"}


def test_a_reference_needs_logprobs_and_the_candidate_token_ids(bench):
    sides = {"url": Behaviour(refuses=MUTE)}
    assert "reference gives no logprobs" in bench(**sides, reference_url=Behaviour(refuses=MUTE), status=2)["error"]
    error = bench(**sides, reference_url="http://user:secret@127.0.0.1:1", status=2)["error"]
    assert "no login" in error and "secret" not in error
    result = bench(url=Behaviour(refuses=None), reference_url=Behaviour(), status=3)
    assert result["verdict"] == "inconclusive" and "no token ids" in result["reasons"][0]


def test_a_slower_server_fails(bench):
    result = bench(*STEADY, url=Behaviour(token_s=0.04), champion=Behaviour(token_s=0.004), status=3)
    assert "slowdown of the mixed workload" in result["reasons"][0] and "is slower" in result["causes"][0]


def test_the_forms_of_logprobs_give_the_same_figures(bench):
    ours = bench(url=Behaviour(noise=0.1), original=Behaviour())["comparisons"]
    echoing = Behaviour(noise=0.1, refuses=("prompt_logprobs",))
    assert bench(url=echoing, original=Behaviour())["comparisons"] == ours


@pytest.mark.parametrize("refuses", [("logprobs", "prompt_logprobs"), None])
def test_without_logprobs_tokens_are_compared(bench, refuses):
    result = bench(url=Behaviour(refuses=refuses), original=Behaviour(refuses=refuses))
    assert result["comparisons"]["fixed"]["quality"] is None and "Neither server offers" in result["notes"][0]
    result = bench(url=Behaviour(noise=9, refuses=refuses), original=Behaviour(refuses=refuses), status=3)
    assert result["verdict"] == "fail" and "agreement of greedy decoding" in result["reasons"][0]
    result = bench(url=Behaviour(noise=9, refuses=refuses), champion=Behaviour(refuses=refuses), status=3)
    assert "agreement of greedy decoding" in result["reasons"][0]


@pytest.mark.parametrize("refuses", [("logprobs", "prompt_logprobs"), ("logprobs",)])
def test_logprobs_from_one_side_alone_are_no_pass(bench, tmp_path, refuses):
    bench(url=Behaviour(), save=tmp_path / "original.json")  # saved results can score no tokens
    result = bench(url=Behaviour(refuses=refuses), original=tmp_path / "original.json", status=3)
    assert result["verdict"] == "fail" and "fails requests for logprobs" in result["reasons"][0]
    assert bench(url=Behaviour(), original=Behaviour(refuses=refuses), status=3)["verdict"] == "inconclusive"


@pytest.mark.parametrize("character", ["\x85", "\u2028", "\u2029"])
@pytest.mark.parametrize("block", [1, 7, 1000])
def test_a_stream_ends_its_lines_at_line_feeds_alone(character, block):
    chunk = {"choices": [{"text": f"a{character}b"}]}
    body = f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\ndata: [DONE]\n\n".encode()
    client = Completions("http://127.0.0.1:1", "m")
    client._http._transport = httpx.MockTransport(
        lambda _: httpx.Response(200, content=(body[at : at + block] for at in range(0, len(body), block)))
    )
    assert list(client.stream([1], max_tokens=1)) == [chunk]


def test_a_report_shows_continuations_of_own_text_only_if_the_operator_allows(bench, tmp_path, monkeypatch):
    (tmp_path / "own.txt").write_text("\n\n".join(f"{n} is the number of this private text" for n in range(8)))
    sides = {"url": Behaviour(noise=1), "original": Behaviour(), "report": tmp_path / "report.html"}
    bench("--eval-data", tmp_path / "own.txt", **sides, status=3)
    assert "part soonest" not in sides["report"].read_text()
    monkeypatch.setenv("KILN_LOG_TEXT", "1")
    bench("--eval-data", tmp_path / "own.txt", **sides, status=3)
    assert "part soonest" in sides["report"].read_text()


def test_saved_results_stand_in_for_a_server(bench, tmp_path):
    saved = tmp_path / "original.json"
    assert bench(url=Behaviour(), save=saved)["verdict"] is None
    live = bench(url=Behaviour(noise=0.1), original=Behaviour())
    assert bench(url=Behaviour(noise=0.1), original=saved)["comparisons"] == live["comparisons"]
    other_load = bench("--requests", 3, url=Behaviour(), champion=saved, status=3)
    assert "not comparable" in other_load["reasons"][0] and not other_load["slowdowns"]
    saved.write_text(saved.read_text().replace('"format_version": 2', '"format_version": 3'))
    assert "Upgrade Kiln" in bench(url=Behaviour(), original=saved, status=2)["error"]


def test_the_full_profile_times_three_workloads_and_never_repeats_a_prompt(bench):
    server = Behaviour(token_s=0, root="")  # and no tokenizer, which speed does not need
    for _ in range(2):
        result = bench("--profile", "full", "--prompt-tokens", 64, "--requests", 4, url=server)
    timed = result["speeds"]["candidate"]["timed"]
    assert [(one["load"]["workload"], one["load"]["concurrency"], len(one["by_repeat"])) for one in timed] == [
        (workload, level, 3) for workload in ("mixed", "prefill", "decode") for level in (1, 2, 4)
    ]
    openings = [tuple(prompt[:8]) for prompt in server.streamed if len(prompt) >= 8]
    assert len(set(openings)) == len(openings) > 200


@pytest.mark.parametrize(
    ("fault", "message"), [({"fails_after": 9}, "status 503"), ({"cuts_streams": True}, "generated 2 of the 4")]
)
def test_a_failed_request_fails_the_benchmark(bench, tmp_path, fault, message):
    assert message in bench(url=Behaviour(**fault, root=""), save=tmp_path / "saved", status=1)["error"]
    assert not (tmp_path / "saved").exists()


def test_bad_addresses_and_keys(bench, monkeypatch):
    assert "that it is up" in bench(url=f"127.0.0.1:{claim_port()}/v1/", status=2)["error"]
    assert "secret" not in bench(url="http://user:secret@127.0.0.1:1", status=2)["error"]
    assert "Set VLLM_API_KEY" in bench(url=Behaviour(key="k"), status=2)["error"]
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert bench(url=Behaviour(key="k", root=""))["model"] == "made-up"


def test_the_report_is_one_file_in_which_model_output_stays_text(bench, tmp_path):
    bench(url=Behaviour(noise=1), original=Behaviour(), report=tmp_path / "report.html", status=3)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page
    assert page.count('src="data:image/png;base64,') == page.count("src=") == 3 and "href=" not in page


@pytest.mark.slow
@pytest.mark.extended
def test_gsm8k_is_scored_by_lm_eval_from_a_local_file(tiny_source, tmp_path):
    from contextlib import closing

    from kiln.core.evaluation.task_scores import compare_tasks, plan_tasks, score_tasks
    from kiln.core.recipe import Benchmark
    from support.tiny_models import tiny_tokenizer

    rows = [f'"What is {n} + {n}?";"Twice {n}.\r\n#### {2 * n}"' for n in range(12)]
    (tmp_path / "sums.csv").write_text("\r\n".join(["Question;Answer", *rows]), encoding="utf-8-sig")
    tokenizer, shots = tiny_tokenizer(), []

    def answer(prompt):
        text = tokenizer.decode(prompt)
        shots.append(text.count("####"))
        n = int(text.rpartition("+ ")[2].partition("?")[0]) if "+ " in text else 0
        return f" #### {2 * n if n < 9 else 0}"

    tasks = plan_tasks(Benchmark(task_data=str(tmp_path / "sums.csv")))
    with serving(Behaviour(text=answer)) as url, closing(Completions(url, "made-up")) as client:
        scores = score_tasks(client, tasks, tiny_source(), 2048, 2)
    assert scores["gsm8k/exact_match/strict-match"] == [1] * 9 + [0] * 3 and shots[-12:] == [5] * 12
    figure = compare_tasks({name: [1.0] * 12 for name in scores}, scores)[0]
    assert figure.drop.low < figure.drop.value == 0.25 < figure.drop.high


@pytest.mark.slow
@pytest.mark.extended
def test_a_task_of_loglikelihoods_never_reaches_a_server_that_it_might_kill(bench, tiny_source, tmp_path):
    rows = ({"goal": f"Count to {n}.", "sol1": "Count.", "sol2": "Sing.", "label": 0} for n in range(8))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    frail = Behaviour(version="0.26.0", root=str(tiny_source("granitemoe")))
    error = bench("--tasks", "piqa", "--task-data", tmp_path / "rows.jsonl", url=frail, status=2)["error"]
    assert "Choose tasks that generate" in error and not frail.options & {"prompt_logprobs", "echo"}
