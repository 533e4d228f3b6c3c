"""Records as vLLM's own formatter writes them."""

import logging

import pytest

from kiln.serving.process.server_log import may_quote_text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "has_parser", "is_kept"),
    [
        ("hf.py", False, False),
        ("hermes_tool_parser.py", True, False),
        ("utils.py", True, False),
        ("utils.py", False, True),
        ("core.py", True, True),
    ],
)
def test_every_line_of_a_record_that_may_quote_text_is_known(file, has_parser, is_kept):
    from vllm import logger
    from vllm.logging_utils import NewLineFormatter

    error = ValueError("The chat:\nprivate")
    record = logging.LogRecord("vllm", logging.ERROR, f"/vllm/{file}", 7, "It failed", (), (ValueError, error, None))
    record.vllm_process_name = "APIServer"
    lines = NewLineFormatter(logger._FORMAT, logger._DATE_FORMAT).format(record).encode().splitlines()
    assert b"private" in lines[-1] and {may_quote_text(line, has_parser) for line in lines} == {not is_kept}
