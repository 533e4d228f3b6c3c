import threading
import time

from kiln.tasks.runtime import live_progress
from support.webhook import until


def test_a_server_that_does_not_answer_holds_no_work_up(monkeypatch):
    is_back, sent = threading.Event(), []
    monkeypatch.setattr(live_progress, "INTERVAL_S", 0)
    monkeypatch.setattr(live_progress, "create_progress_artifact", lambda *_, **__: is_back.wait(5) and "bar")
    monkeypatch.setattr(live_progress, "update_progress_artifact", lambda *update: sent.append(update))
    bar, start = live_progress.LiveProgress("measure"), time.monotonic()
    for done in range(1, 4):
        bar.show(done, 4, "layers")
        time.sleep(0.05)
    assert time.monotonic() - start < 4
    is_back.set()
    until(lambda: sent, 5)
    bar.finish()
    assert sent == [("bar", 75, "measure: 3/4 layers"), ("bar", 100, "measure: done")]
