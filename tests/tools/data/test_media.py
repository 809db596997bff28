import wave

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image

import tensorkiln as tk
from tools.data.forms import labels_of, read

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)


@pytest.fixture
def png(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.PNG")
    return path


@pytest.mark.parametrize(
    ("shape", "stated", "wanted"),
    [
        (["n", 3, 6, 8], {}, PLANES[None]),
        ([1, "h", "w", 3], {}, PIXELS[None]),
        ([3, 6, 8], {}, PLANES),
        ([1, 3, 6, 8], {"layout": "channels-last"}, PLANES[None]),
        ([1, "c", "h", "w"], {"layout": "channels-first"}, PLANES[None]),
        ([1, 144], {"layout": "channels-last"}, PIXELS.reshape(1, -1)),
        ([1, 3, 6, 8], {"bgr": True}, PLANES[None, ::-1]),
        ([1, 6, 6, 3], {"resize": "crop"}, PIXELS[None, :, 1:7]),
    ],
)
def test_a_picture_takes_the_input_s_shape(png, shape, stated, wanted):
    np.testing.assert_array_equal(read(png, shape, scale=1, **stated), wanted)


def test_pixels_are_scaled_as_stated(png):
    mean, std = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
    got = read(png, [1, 3, 6, 8], scale=1 / 255, mean=mean, std=std)
    np.testing.assert_allclose(got[0].transpose(1, 2, 0), (PIXELS / 255 - mean) / std, atol=1e-6)
    got = read(png, [1, 6, 8, 3], ir.DataType.INT8, scale=1, mean=128)
    np.testing.assert_array_equal(got[0], PIXELS.astype(int) - 128)


@pytest.mark.parametrize("shape", [[1, 1, 6, 8], [1, 6, 8, 1], [1, 6, 8], [1, 48]])
def test_an_input_of_one_channel_gets_grey(png, shape):
    luma = PIXELS @ [0.299, 0.587, 0.114]
    np.testing.assert_allclose(read(png, shape, scale=1), luma.reshape(shape), atol=0.51)


def test_sixteen_bits_have_the_range_of_eight(tmp_path):
    Image.fromarray(PLANES[0].astype(np.uint16) * 257).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read(tmp_path, [1, 3, 6, 8], scale=1)[0], [PLANES[0]] * 3)


def test_a_photograph_is_turned_as_its_camera_noted(tmp_path):
    halves, exif = np.repeat(np.uint8([[0, 200]] * 8), 8, 1), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(halves).save(tmp_path / "a.jpg", exif=exif)
    np.testing.assert_allclose(read(tmp_path, [1, 16, 8], scale=1)[0], halves.T, atol=2)


@pytest.mark.parametrize(
    ("shape", "stated", "words"),
    [
        ([1, 3, 6, 8], {}, "--scale 1/255"),
        ([1, 3, 9, 9], {"scale": 1}, "8 wide and 6 high.*--resize"),
        ([1, "c", "h", "w"], {"scale": 1}, "--layout channels-first"),
        ([1, 144], {"scale": 1}, "--layout channels-first"),
        ([1, 3, 6, 8], {"scale": 1, "mean": [1, 2]}, "--mean has 2 numbers"),
        ([1, 3, 6, 8], {"scale": 1, "std": 0}, "--std cannot be 0"),
    ],
)
def test_what_a_picture_does_not_say_is_asked_for(png, shape, stated, words):
    with pytest.raises(tk.InputError, match=words):
        read(png, shape, **stated)


@pytest.mark.parametrize("name", ["a.png", "a.wav"])
@pytest.mark.parametrize("length", [0, 100])
def test_a_damaged_file_is_named(png, name, length):
    (path := png.with_name(f"cut {name}")).write_bytes(png.read_bytes()[:length])
    with pytest.raises(tk.InputError, match=f"cut {name} (is not|cannot be decoded)"):
        read(path, [1, 3, 6, 8], scale=1)


def test_subfolders_are_classes(tmp_path):
    for level, name in enumerate(["cat/2.png", "cat/10.png", "dog/old/1.png"]):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), level).save(tmp_path / name)
    for name in ("cat/._2.png", "labels.csv", "dog/Thumbs.db"):
        (tmp_path / name).write_text("no sample")
    assert read(tmp_path, [1, 4], scale=1)[:, 0].tolist() == [0, 1, 2]
    assert labels_of(tmp_path, [1, 4], "folders", ["dog", "cat"], scale=1) == [1, 1, 0]


def wav(folder, frames, rate=8000):
    with wave.open(str(folder / "a.wav"), "wb") as file:
        file.setparams((frames.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(frames.astype("<i2").tobytes())
    return folder


STEREO = np.arange(-20, 20).reshape(20, 2) * 1000
MONO = STEREO.mean(1)


@pytest.mark.parametrize(
    ("shape", "wanted"),
    [
        (["n", 20], MONO[None]),
        ([1, 1, "t"], MONO[None, None]),
        (["time"], MONO),
        ([1, 8, 1], MONO[:16].reshape(2, 8, 1)),
        ([1, 24], np.pad(MONO, (0, 4))[None]),
        ([1, 2, 10], STEREO.reshape(2, 10, 2).mT),
        ([1, "t", 2], STEREO[None]),
        ([2, 20], STEREO.T),
    ],
)
def test_a_sound_takes_the_input_s_shape(tmp_path, shape, wanted):
    got = read(wav(tmp_path, STEREO), shape, scale=32768, sample_rate=8000)
    np.testing.assert_array_equal(got, wanted)


def test_a_sound_is_resampled_to_the_stated_rate(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate) / 2

    folder = wav(tmp_path, np.rint(tone(44100)[:, None] * 32768), 44100)
    got = read(folder, [1, 1600], scale=1, sample_rate=16000)
    np.testing.assert_allclose(got[0, 200:-200], tone(16000)[200:-200], atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "stated", "words"),
    [
        ([1, 20], {"scale": 1}, "--sample-rate 8000"),
        ([1, 20], {"sample_rate": 8000}, "--scale 32768"),
        ([1, 49, 10, 1], {}, "features such as a spectrogram"),
    ],
)
def test_what_a_sound_does_not_say_is_asked_for(tmp_path, shape, stated, words):
    with pytest.raises(tk.InputError, match=words):
        read(wav(tmp_path, STEREO), shape, **stated)


@pytest.mark.parametrize("layout", ["channels-first", "channels-last"])
def test_raw_files_hold_whole_samples(tmp_path, layout):
    stored = PLANES if layout == "channels-first" else PIXELS
    (tmp_path / "a.bin").write_bytes(stored.astype("<i2").tobytes() * 2)
    got = read(tmp_path, [1, 3, 6, 8], raw_type="int16", layout=layout)
    np.testing.assert_array_equal(got, [PLANES] * 2)
    with pytest.raises(tk.InputError, match="--raw-type float32"):
        read(tmp_path, [1, 3, 6, 8])
    with pytest.raises(tk.InputError, match="576 bytes, which are not whole samples"):
        read(tmp_path, [1, 3, 6, 8], raw_type="float64")


def test_an_archive_of_x_and_y(tmp_path):
    np.savez(path := tmp_path / "d.npz", X=PLANES, y=[2, 0, 1])
    np.testing.assert_array_equal(read(path, [1, 1, 6, 8])[:, 0], PLANES)
    assert labels_of(path, [1, 1, 6, 8], "y") == [2, 0, 1]
