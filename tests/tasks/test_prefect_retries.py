import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from kiln.tasks.servers import prefect_retries


@pytest.mark.parametrize(("failures", "status"), [(0, 200), (2, 200), (3, 503)])
def test_a_request_that_meets_a_locked_database_is_tried_again_whole(monkeypatch, failures, status):
    bodies = []

    async def write(request):
        bodies.append(await request.body())
        if len(bodies) <= failures:
            raise RuntimeError("database is locked")
        return Response(bodies[-1])

    monkeypatch.setattr(prefect_retries, "PAUSES_S", (0, 0))
    app = Starlette(
        routes=[Route("/", write, methods=["POST"])], exception_handlers={Exception: lambda *_: Response(b"", 503)}
    )
    answer = TestClient(prefect_retries.retrying(app), raise_server_exceptions=False).post("/", content=b"a run")
    assert (answer.status_code, bodies) == (status, [b"a run"] * min(failures + 1, 3))
