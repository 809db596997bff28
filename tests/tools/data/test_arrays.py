import numpy as np
import pytest

import tensorkiln as tk
from harness import floats, model_of, node
from tensorkiln.importers import load_model
from tensorkiln.tools.data.samples import Samples

X = floats(12, 3, 4, 5)


def calls(data, shape=("n", 3, 4, 5), dtype=np.float32, **others):
    shapes = {"x": shape, **others}
    inputs = {name: np.zeros(1, dtype) for name in shapes}
    model = load_model(model_of([node("Identity", "x")], inputs, shapes=shapes))
    return list(Samples(data, model.graph.inputs, lambda note: None))


def saved(save, name, *arrays, **named):
    def make(folder):
        save(folder / name, *arrays, **named)
        return folder / name

    return make


def folder_of(save):
    def make(folder):
        for n, x in enumerate(X):
            save(folder / f"sample{n}", x)
        (folder / "notes.txt").write_text("not a sample")
        return str(folder)

    return make


FORMS = {
    "npz": saved(np.savez, "d.npz", x=X, labels=np.arange(12)),
    "compressed and unnamed": saved(np.savez_compressed, "d.npz", X),
    "npy": saved(np.save, "d.npy", X),
    "column-major": saved(np.save, "d.npy", np.asfortranarray(X)),
    "big-endian float64": saved(np.save, "d.npy", X.astype(">f8")),
    "stacked calls": saved(np.save, "d.npy", X[:, None]),
    "stacked batches": saved(np.save, "d.npy", X.reshape(3, 4, 3, 4, 5)),
    "folder of npy": folder_of(np.save),
    "folder of npz": folder_of(lambda path, x: np.savez(path, x=x[None])),
    "array": lambda _: X,
    "dict": lambda _: {"x": X},
    "generator": lambda _: ({"x": x} for x in X),
    "uneven batches": lambda _: [X[:5], X[5:5], X[5:]],
    "tuples": lambda _: [(x,) for x in X],
    "lists": lambda _: X.tolist(),
}


@pytest.mark.parametrize("batch", ["n", 1, -1])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_calls(form, batch, tmp_path):
    got = [call["x"] for call in calls(FORMS[form](tmp_path), (batch, 3, 4, 5))]
    np.testing.assert_array_equal(np.array(got), X[:, None], strict=True)


def test_a_fixed_batch_is_filled():
    assert [call["x"].shape[0] for call in calls(X, (5, 3, 4, 5))] == [5, 5]
    assert [call["x"].shape[0] for call in calls(list(X), (5, 3, 4, 5))] == [5, 5]
    with pytest.raises(tk.InputError, match="12 samples, too few"):
        calls(X, (16, 3, 4, 5))


def test_the_one_channel_of_a_picture_may_be_left_out():
    assert [call["x"].shape for call in calls(X[:2, 0], (1, 1, 4, 5))] == [(1, 1, 4, 5)] * 2


def test_a_leading_axis_of_time_is_not_split():
    assert len(calls(X, ("steps", "batch", 4, 5))) == len(calls(X, ("time", 3, 4, 5))) == 1


def test_an_input_that_is_given_once_goes_into_every_call():
    got = calls({"x": X, "rate": 8000}, rate=())
    assert len(got) == 12 and all(call["rate"] == 8000 for call in got)


def with_nan():
    x = X.copy()
    x[7, 1, 2, 3] = np.nan
    return x


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "holds no samples"),
        (X[:0], "holds no samples"),
        (with_nan(), "sample 7 .* holds NaN"),
        (X[:, :, :2], r"shape \[12, 3, 2, 5\], but the input 'x' takes \[n,3,4,5\]"),
        (X.transpose(0, 2, 3, 1), r"--layout channels-last.*transpose\(0, 3, 1, 2\)"),
        ([X[0].transpose(1, 2, 0)], r"item 0 .* --layout channels-last.*transpose\(2, 0, 1\)"),
        (X.transpose(0, 1, 3, 2), r"another order.*transpose\(0, 1, 3, 2\)"),
        ({"image": X}, r"no array for the input 'x'. It has \['image'\]"),
        ([(X, np.arange(12))], "without labels"),
        (X.astype(str), "not real numbers"),
        (X.astype(complex), "not real numbers"),
        ([[[1], [2, 3]]], "not an array of numbers"),
        (7, "not int"),
        ("absent.npy", "cannot be read"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_data_is_refused_by_its_cause(data, words):
    with pytest.raises(tk.InputError, match=words):
        calls(data)


def test_inputs_must_agree_in_their_number_and_suit_their_type():
    with pytest.raises(tk.InputError, match="different numbers of samples"):
        calls({"x": X, "z": X[:5]}, z=("n", 3, 4, 5))
    with pytest.raises(tk.InputError, match="not int64"):
        calls(X, dtype=np.int64)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the data was unpickled",)


def test_bad_files_are_refused_and_nothing_is_unpickled(tmp_path):
    with pytest.raises(tk.InputError, match=r"holds no samples.*\.npy"):
        calls(tmp_path)
    np.savez(tmp_path / "objects.npz", x=np.array([Trap(), None]))
    with pytest.raises(tk.InputError, match="never unpickled"):
        calls(tmp_path / "objects.npz")
    for save, name in ((np.save, "cut.npy"), (np.savez, "cut.npz")):
        save(path := tmp_path / name, X)
        for length in (0, 20, 1000):
            (short := tmp_path / f"{length}{name}").write_bytes(path.read_bytes()[:length])
            with pytest.raises(tk.InputError, match="damaged"):
                calls(short)


def test_flat_rows_need_a_layout_only_if_the_input_has_channels():
    grey = X[:, :1]
    got = calls(grey.reshape(12, -1), ("n", 1, 4, 5))
    np.testing.assert_array_equal([call["x"][0] for call in got], grey)
    with pytest.raises(tk.InputError, match=r"is flat.*--layout channels-first"):
        calls(X.reshape(12, -1))
