"""What a back end supplies. Nothing above this package knows which one it is talking to."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from graphc.errors import DeviceError
from graphc.ir.dtypes import DType
from graphc.ir.node import UNKNOWN, Node
from graphc.schedule.buffers import Launch
from graphc.schedule.plan import Plan
from graphc.schedule.target import Target
from graphc.symbolic import Evaluator
from graphc.tensors.storage import Memory

# A long run calls this now and then between kernels, until it first writes an argument. It may raise.
Pause = Callable[[], None]
# From row-major arrays to a run's outputs. For other values, or after a failed check, it gives None.
Repeater = Callable[[Sequence[Any]], list[Any] | None]


class Argument(NamedTuple):
    number: int
    shape: tuple[int, ...]
    dtype: DType


class LaunchError(DeviceError):
    """About one launch. Programs of one structure share that, so the runtime adds the line."""

    def __init__(self, message: str, launch: Launch) -> None:
        super().__init__(message)
        self.node = launch.computes[-1] if launch.computes else None
        self.origin = UNKNOWN  # in the traced graph, once the compilation has said


class Outcome(NamedTuple):
    outputs: list[Any]  # NumPy arrays if they were fetched, else buffers in the device's memory
    updates: list[Any]  # buffers; an argument's own, where it was written in place
    faults: list[int]  # one for each check. After a fault no argument has been written


class Rounds(NamedTuple):
    """A loop over one executable, whose last arguments are the carries and then a row of each sequence."""

    first_carry: int  # its number as an argument
    carries: Sequence[Any]  # before the first round; they are only read
    sequences: Sequence[Any]
    stacks: Sequence[Any]  # each round sets a row, from the outputs that follow the new carries
    length: int | None  # at least 1; or None, to go on while the first carry is true
    reverse: bool


@dataclass(frozen=True)
class Timing:
    launch: int  # its place in the plan
    seconds: float
    sizes: Evaluator | None = None  # with those from data, in a run that has steps
    host_call: Node | None = None  # what was timed, if it was no launch but a call just before that one


@dataclass(frozen=True)
class Gain:
    """What tuning did for one kernel. The seconds are those of all its launches in a run."""

    launch: int  # its first
    candidates: int
    before: float
    after: float
    choice: str | None  # None where no candidate was faster


@dataclass(frozen=True)
class Description:
    """A device, as it is listed for users."""

    name: str
    description: str
    tier: str | None = None  # the best set of kernels that it gets, where there are several
    problem: str | None = None  # why it does not work


class SizedRun(Protocol):
    """An executable at one set of sizes. Threads may share it."""

    # Whether it has a `repeater`: runs may be so short that the Python around them counts.
    can_repeat: ClassVar[bool] = False

    @property
    def workspace_bytes(self) -> int:
        """The kernels' scratch memory, which a run takes on top of its plan's arena and results."""

    def run(
        self,
        held: Any,
        fed: Mapping[int, Any],
        fetch: bool,
        timings: list[Timing] | None = None,
        pause: Pause | None = None,
    ) -> Outcome:
        """Run, and wait once. Arguments come from `fed`, by number, or else from `held`.

        One in `fed` that the run does not write may be a row-major NumPy array.
        """

    def call(self, held: Any, fed: Mapping[int, Any], pause: Pause | None) -> list[Any]:
        """The outputs of one step of a longer run, which has no updates or checks. It need not wait."""

    def loop(
        self, held: Any, fed: Mapping[int, Any], rounds: Rounds, pause: Pause | None
    ) -> list[Any] | None:
        """The last carries; or None, to ask for one `call` in each round."""
        return None

    def prepare(self, held: Any) -> list[Any]:
        """The outputs of a run without inputs, which later runs read again and again. It need not wait."""

    def repeater(self, held: Any, expected: Sequence[Argument]) -> Repeater:
        """For runs without updates, which are fed these arguments in this order."""
        return lambda values: None


class Executable(Protocol):
    compiled: bool  # whether building it ran a native compiler, as opposed to finding everything cached

    def hold(self, buffers: Sequence[Any | None]) -> Any:
        """Whatever makes the arguments that stay the same from run to run cheap to pass."""

    def at(self, sizes: Evaluator, threads: int | None) -> SizedRun:
        """Work out everything that depends on sizes. Raises `LimitError` if the run cannot fit."""

    def source(self, launch: int) -> str:
        """The generated code of one launch."""


Timer = Callable[[Executable], list[Timing]]  # one run of a plan, built this way


class Device(Protocol):
    name: str
    target: Target
    memory: Memory

    @property
    def identity(self) -> object:
        """All that its executables depend on, besides their plans and graphc's source.

        A device that has one can be pickled with its executables, and so uses the compilation cache.
        """
        return None

    def build(self, plan: Plan) -> Executable: ...

    def tune(self, plan: Plan, sizes: Evaluator, timer: Timer) -> list[Gain]:
        """Find the fastest ways to run the kernels at these sizes, for later builds to use."""
        return []
