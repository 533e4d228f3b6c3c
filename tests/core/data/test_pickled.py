import pickle
from pathlib import Path

import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.data.chats import Chat
from kiln.core.data.formats import pickled

USER = {"role": "user", "content": "Warum grün?"}
CHATS = [Chat([{"role": "system", "content": "Be brief."}, USER]), Chat([{"role": "user", "content": "How?"}])]


def open_orca(dtype=object):
    """The kinds of column that MLPerf's set has, and some that people add."""
    frame = pandas.DataFrame(
        {
            "id": ["a", "b", "c"],
            "system_prompt": ["Be brief.", None, "Unused."],
            "tok_input_length": [2, 1, 0],
            "question": [USER["content"], "How?", None],
            "tok_input": [[1, 2], [3], []],
            "when": pandas.to_datetime(["2024-01-01"] * 3, utc=True),
        }
    )
    # A copy joins the columns of one type into a block.
    return frame.astype(dict.fromkeys(["id", "system_prompt", "question"], dtype)).copy()


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("dtype", [object, "str", "string[python]", "string[pyarrow]", "category"])
def test_intels_table(dtype, protocol, tmp_path, read):
    open_orca(dtype).to_pickle(tmp_path / "orca.pkl", protocol=protocol)
    assert read(tmp_path / "orca.pkl") == CHATS


@pytest.mark.parametrize("version", ["1.1.5", "1.5.3", "2.2.3"])
def test_intels_table_from_an_older_pandas(version, read):
    """Each file is `open_orca().to_pickle(...)` under that version."""
    assert read(Path(__file__).parent / "pickles" / f"pandas-{version}.pkl") == CHATS


@pytest.mark.parametrize("dtype", [object, "string[pyarrow]"])
@given(order=st.permutations(list(open_orca().columns)))
def test_a_table_with_columns_moved_and_rows_picked(dtype, order, save, read):
    frame = open_orca(dtype)[order]
    assert read(save("orca.pkl", pickle.dumps(frame.iloc[[2, 1, 0]]))) == CHATS[::-1]
    assert read(save("orca.pkl", pickle.dumps(frame.iloc[1:]))) == CHATS[1:]


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("order", ["C", "F"])
def test_an_empty_column_among_floats(order, protocol, save, read):
    floats = numpy.array([[numpy.nan, 0.5]] * 2, order=order)
    frame = pandas.DataFrame(floats, columns=["system_prompt", "score"], copy=False).assign(question=USER["content"])
    assert read(save("orca.pkl", pickle.dumps(frame, protocol))) == [Chat([USER])] * 2


@pytest.mark.parametrize("cell", [[USER], numpy.array([USER])], ids=["list", "array, as read from Parquet"])
def test_messages_in_a_cell(cell, save, read):
    assert read(save("chats.pkl", pickle.dumps(pandas.DataFrame({"messages": [cell]})))) == [Chat([USER])]


def test_a_foreign_function_is_refused_and_not_called(tmp_path, save, refusal):
    marker = tmp_path / "marker"
    frame = pandas.DataFrame({"question": [Calls(open, str(marker), "w")]})
    assert "open, which is no part of a plain table" in refusal(save("orca.pkl", pickle.dumps(frame)))
    assert not marker.exists()


def test_not_even_an_expected_package_is_called(tmp_path, save, read):
    marker = tmp_path / "marker.npy"
    frame = pandas.DataFrame({"text": ["fine"], "other": [Calls(numpy.save, str(marker), [1])]})
    content = pickle.dumps(frame)
    assert read(save("orca.pkl", content)) == ["fine"]
    assert not marker.exists()
    pickle.loads(content)
    assert marker.exists()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (["a list"], "it holds a list"),
        (pandas.DataFrame({"title": ["a"]}), "found: 'title'"),
        (pandas.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns have one name"),
        (pandas.DataFrame({"question": ["a", 3]}), "orca.pkl, row 2: its content is neither"),
    ],
)
def test_other_contents_are_explained(value, cause, save, refusal):
    assert cause in refusal(save("orca.pkl", pickle.dumps(value)))


@given(share=st.floats(0, 0.99))
def test_an_unfinished_pickle_is_refused(share, save, refusal):
    content = pickle.dumps(open_orca())
    assert "to_parquet()" in refusal(save("orca.pkl", content[: int(len(content) * share)]))


def test_the_size_limit(save, refusal, monkeypatch):
    monkeypatch.setattr(pickled, "PICKLE_LIMIT_BYTES", 100)
    assert "over the limit of 100 bytes" in refusal(save("orca.pkl", pickle.dumps(open_orca())))
