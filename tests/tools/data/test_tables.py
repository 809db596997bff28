from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tools.data.forms import labels_of, read, samples

ROWS = np.float32([[1.5, -2, 0.25], [1000, 5e-3, 6]])
SAVED = {
    "plain": "1.5,-2,0.25\n1000,5e-3,6\n",
    "header": "a,b,c\r\n1.5,-2,0.25\r\n1000,5E-03,6",
    "old Mac": "a,b,c\r1.5,-2,.25\r1000,0.005,6.\r",
    "German": "a;b;c\n1,5;-2;0,25\n1.000;0,005;6\n",
    "French": "a;b;c\n1,5;\N{MINUS SIGN}2;0,25\n1\N{NO-BREAK SPACE}000;0,005;6\n",
    "quoted commas": '"1,5","-2","0,25"\n"1000","0,005","6"\n',
    "thousands": '1.5,-2,0.25\n"1,000",0.005,6\n',
    "tabs": "a b\tc\td\n1.5\t-2\t0.25\n1000\t0.005\t6\n",
    "spaces": "# a b c\n  1.5  -2  0.25\n 1000 0.005 6\n",
    "title": "sep=,\nRun of May,2024,\n,,\na,b,c\ng,g,g\n1.5, -2, 0.25,\n\n1000,0.005,6,\n,,\n",
    "pandas": ",0,1,2\n0,1.5,-2.0,0.25\n1,1000.0,0.005,6.0\n",
    "remarks": "a,b,note,c\n1.5,-2,fine,0.25\n1000,0.005,,6\n",
    "margin": ",1.5,-2,0.25\n,1000,0.005,6\n",
    "two files joined": "a,b,c\n1.5,-2,0.25\na,b,c\n1000,0.005,6\n",
}


def saved(text, encoding="utf-8"):
    (path := Path("Data.CSV")).write_bytes(text.encode(encoding))
    return path


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(form, encoding):
    np.testing.assert_array_equal(read(saved(SAVED[form], encoding), ["n", 3]), ROWS)


def test_a_file_may_be_one_sample():
    table = saved(SAVED["plain"])
    np.testing.assert_array_equal(read(table, [1, 2, 3, 1])[0, ..., 0], ROWS)
    np.testing.assert_array_equal(read(table, [1, 3, 2], layout="channels-last")[0], ROWS.T)
    assert read(saved("level\n1\n2\n3\n"), [1, "time"]).tolist() == [[1, 2, 3]]
    assert read(saved("a,b,c\n0,1,2\n3,4,5\n"), [2, 3]).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert read(saved("0,1,2\n"), [1, 3]).tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("text", ["1.234;2\n", '"1,234",2\n', "1,234\t2\n"])
def test_a_mark_that_may_set_off_thousands_is_asked_about(text):
    with pytest.raises(tk.InputError, match=r"line 1, column 1.*--decimal point"):
        read(saved(text), [1, 2])
    both = {read(saved(text), [1, 2], decimal=mark)[0, 0] for mark in ("point", "comma")}
    assert both == {np.float32(1.234), 1234}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,b,c\n1,2,3\n\n4,x,6\n", r"line 4, column 2 \(b\), holds 'x'"),
        ("1,x,3\n4,5,6\n", "line 1, column 2, holds 'x'"),
        (",2,3\n4,5,6\n", "line 1, column 1, holds nothing"),
        ("1,2,3\n4,5\n7,8,9\n", "line 2, column 3, holds nothing"),
        ("1,2,3\n4,5,6,7\n7,8,9\n", "line 2, has 4 columns, not 3"),
        ("1,2,3\n4,NaN,6\n", "line 2, column 2, holds 'NaN'"),
        ("1,5;2,5;3\n4.5;5;6\n", "line 2, column 1, .* decimal mark"),
        ("1,2,3,4\n", r"shape \[1, 4\].*--ignore-columns"),
        ("id,a,b,c\nA,1,2,3\nTotal,1,2,3\n", "line 3, sums up"),
        ("a,b,c\n", "no rows of numbers"),
        ("", "no rows of numbers"),
    ],
)
def test_a_bad_table_is_named_with_its_line(text, words):
    with pytest.raises(tk.InputError, match=f"Data.CSV.*{words}"):
        read(saved(text), ["n", 3])


def test_columns_are_inputs_labels_or_left_out():
    table = saved("Id,Größe,Kind,b\n#7,1.5,dog,3\n#8,2.5,Cat,4\n", "cp1252")
    assert read(table, ["n", 2], ignore_columns=["id", "3"]).tolist() == [[1.5, 3], [2.5, 4]]
    assert labels_of(table, ["n", 2], "kind", ["cat", "dog"], ignore_columns=["1"]) == [1, 0]
    with pytest.raises(tk.InputError, match="--classes Cat,dog"):
        labels_of(table, ["n", 2], "kind", ignore_columns=["1"])
    with pytest.raises(tk.InputError, match=r"no column 'c'. Its header has Id"):
        read(table, ["n", 2], ignore_columns=["c"])
    first, _ = samples(saved("b,note,a\n1,x,2\n3,y,4\n"), {"a": ["n", 1], "b": ["n", 1]})
    assert {name: x.tolist() for name, x in first.items()} == {"a": [[2]], "b": [[1]]}


def test_labels_in_a_file_of_their_own():
    assert labels_of(ROWS, ["n", 3], str(saved("class\n4\n0\n"))) == [4, 0]
