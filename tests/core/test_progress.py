from kiln.core.progress import Pace


def test_the_time_left_goes_by_the_pace_since_the_work_was_resumed():
    now = [0]
    pace = Pace(lambda: now[0])
    assert pace.describe(10, 32, "layers") == "10/32 layers"
    now[0] = 60
    assert pace.describe(10.5, 32, "layers") == "10.5/32 layers, about 43 min left"
    assert pace.describe(0, 9, "tensors") == "0/9 tensors"
    assert pace.describe(0, 0, "starting") == "starting"
