import wave

import numpy as np
import onnxruntime
import pytest

import graphc as gc
from examples import speak


@pytest.fixture(scope="module")
def voice():
    return speak.Voice(speak.default_voice())


def test_one_program_matches_onnxruntime_at_every_length(voice):
    session = onnxruntime.InferenceSession(speak.default_voice())
    for sentence in ("No.", "The ferry leaves at seven, so hurry!"):
        values = voice.inputs(sentence, noise=0)
        (expected,), found = session.run(None, values), voice.program(values)
        assert found.shape == expected.shape and gc.testing.nmse(expected, found) < 1e-6


def test_punctuation_reaches_the_voice():
    phonemes = speak.phonemes_of("-v well, 2.5 apples?", "en")
    assert phonemes.count(",") == 1 and phonemes.endswith("?") and "." not in phonemes


def test_it_writes_speech_that_a_seed_repeats(voice, tmp_path, monkeypatch):
    monkeypatch.setattr(speak, "Voice", lambda *_, **__: voice)
    (tmp_path / "text").write_bytes("\ufeffGood\r\nmorning.\r\n".encode())

    def spoken(*arguments):
        speak.main([*arguments, "--output", str(tmp_path / "out.wav")])
        with wave.open(str(tmp_path / "out.wav")) as file:
            assert (file.getframerate(), file.getnchannels()) == (22050, 1)
            return np.frombuffer(file.readframes(file.getnframes()), np.int16)

    first = spoken("Good morning.", "--seed", "1")
    assert 0.5 < len(first) / 22050 < 3 and first.std() > 1000
    assert np.array_equal(first, spoken("--file", str(tmp_path / "text"), "--seed", "1"))
    assert not np.array_equal(first, spoken("Good morning.", "--seed", "2"))
    assert len(spoken("Good morning.", "--speed", "2")) < len(first)
    with pytest.raises(SystemExit, match="nothing to say"):
        spoken("...")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no text"),
        (["Hi", "--speed", "0"], "above 0"),
        (["Hi", "--output", "notes.txt"], "must end in .wav"),
        (["Hi", "--voice", "missing.onnx"], "missing.onnx.json"),
    ],
)
def test_mistakes_get_a_message(arguments, message):
    with pytest.raises(SystemExit, match=message):
        speak.main(arguments)
