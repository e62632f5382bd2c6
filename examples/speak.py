"""Speak a text into a WAV file, with a Piper voice that is imported from ONNX.

    python examples/speak.py "Hello, world." --output hello.wav
    python examples/speak.py --file story.txt --speed 1.2 --seed 0

It needs the `hub` and `onnx` extras, and the program espeak-ng, which turns text into phonemes. One compile
serves every sentence, though the voice itself decides how long each sound lasts.
"""

from __future__ import annotations

import argparse
import io
import math
import re
import shutil
import subprocess
import unicodedata
import wave
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mistakes import Mistake, mistakes_as_messages, read_text
from model_files import model_folder, read_settings
from numpy.typing import NDArray

import graphc as gc

_VOICES, _DEFAULT_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PAUSE = 0.2  # seconds after a sentence


def default_voice() -> Path:
    return model_folder(_VOICES, [_DEFAULT_VOICE, f"{_DEFAULT_VOICE}.json"]) / _DEFAULT_VOICE


def phonemes_of(sentence: str, language: str) -> str:
    """espeak-ng drops punctuation, which the voice needs for its pauses. So it gets a clause at a time."""
    if not shutil.which("espeak-ng"):
        raise Mistake("espeak-ng is missing; on Debian or Ubuntu, run: apt install espeak-ng")
    spoken = []
    for clause in re.split(r"(?<=[,;:]) ", sentence):
        command = ["espeak-ng", "-q", "--ipa", "--stdin", "-v", language]
        done = subprocess.run(command, input=clause, capture_output=True, encoding="utf-8")
        if done.returncode:
            raise Mistake(f"espeak-ng cannot speak {language!r}: {done.stderr.strip()}")
        if words := re.sub(r"\([\w-]+\)", "", done.stdout).split():  # it marks a change of language so
            spoken.append(" ".join(words) + clause[-1] * (clause[-1] in ",;:.!?"))
    return unicodedata.normalize("NFD", " ".join(spoken))


class Voice:
    """A voice's settings and its compiled program."""

    def __init__(self, path: Path, **options: Any) -> None:
        """It takes the options of `gc.compile`."""
        settings = read_settings(path.with_name(f"{path.name}.json"), required=True)
        try:
            self.rate, self._language = settings["audio"]["sample_rate"], settings["espeak"]["voice"]
            self._ids = settings["phoneme_id_map"]
            self._scales = [
                settings["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")
            ]
        except KeyError as error:
            raise Mistake(f"{path}.json is no Piper voice's settings: it has no {error}") from None
        self.program = gc.compile(gc.onnx.load(path).outputs["output"], **options)

    def inputs(self, sentence: str, speed: float = 1, noise: float = 1) -> dict[str, Any] | None:
        """None if there is nothing to say."""
        known = [phoneme for phoneme in phonemes_of(sentence, self._language) if phoneme in self._ids]
        # The voice was trained with a start, an end, and a blank between any two symbols.
        ids = [number for symbol in "_".join(["^", *known, "$"]) for number in self._ids[symbol]]
        scales = np.multiply(self._scales, [noise, 1 / speed, noise], dtype=np.float32)
        values = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}
        first_speaker = {"sid": np.array([0])} if "sid" in self.program.inputs else {}
        return values | first_speaker if known else None

    def __call__(self, text: str, speed: float = 1) -> NDArray[np.float32]:
        parts = []
        for sentence in re.split(r"(?<=[.!?])\s+|\n\s*\n", text):
            if values := self.inputs(" ".join(sentence.split()), speed):
                parts += self.program(values).ravel(), np.zeros(int(self.rate * _PAUSE), np.float32)
        if not parts:
            raise Mistake("the text has nothing to say")
        return np.concatenate(parts)


def as_wav(samples: NDArray[np.float32], rate: int) -> bytes:
    """16-bit mono, as loud as it can be."""
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, len(samples), "NONE", ""))
        file.writeframes((samples * (32767 / max(np.abs(samples).max(), 0.01))).astype(np.int16).tobytes())
    return data.getvalue()


def speak(options: argparse.Namespace) -> None:
    text = "\n\n".join([" ".join(options.text), read_text(options.file) if options.file else ""])
    if not text.strip():
        raise Mistake("there is no text; give some, or a --file")
    if not 0 < options.speed < math.inf:
        raise Mistake(f"--speed must be above 0, not {options.speed}")
    if options.output.suffix.lower() != ".wav":
        raise Mistake(f"--output must end in .wav, but it is {options.output}")
    voice = Voice(options.voice or default_voice(), device=options.device)
    if options.seed is not None:
        gc.manual_seed(options.seed)
    samples = voice(text, options.speed)
    options.output.write_bytes(as_wav(samples, voice.rate))
    print(f"wrote {len(samples) / voice.rate:.1f} s of speech to {options.output}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="*")
    parser.add_argument("--file", type=Path, help="a UTF-8 text file to speak")
    parser.add_argument(
        "--output", type=Path, default=Path("speech.wav"), help="the file to write (%(default)s)"
    )
    parser.add_argument(
        "--voice", type=Path, help="a Piper voice's .onnx file, with its .onnx.json beside it"
    )
    parser.add_argument("--speed", type=float, default=1.0, help="2 speaks about twice as fast")
    parser.add_argument("--seed", type=int, help="makes the voice's random variation repeat")
    parser.add_argument("--device", help="one of gc.devices()")
    with mistakes_as_messages("hub,onnx"):
        speak(parser.parse_args(arguments))


if __name__ == "__main__":
    main()
