import json
from typing import NamedTuple

import pytest

from graphc.cli import main


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def command(capfd):
    """Runs `graphc` in this process."""

    def run(*arguments):
        code = 0
        try:
            main(list(map(str, arguments)))
        except SystemExit as stop:
            code = stop.code
        done = Done(code, *capfd.readouterr())
        assert "Traceback" not in done.err, done.err
        return done

    return run
