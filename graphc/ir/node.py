"""`Node` and `Op`. Nodes are interned: two equal formulas are one object, so nothing is computed twice."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from graphc.errors import DTypeError, UsageError
from graphc.ir.dtypes import Array, DType
from graphc.ir.forms import Saved, Signature
from graphc.ir.gradients import GradientRule, Gradients
from graphc.locks import fork_waits_for
from graphc.symbolic import Dim, Evaluator, Fact, Shape, Size, product
from graphc.weak import WeakValues

if TYPE_CHECKING:
    from graphc.autodiff.reverse import Toolkit
    from graphc.ir.origins import Origins
    from graphc.tensors.core import Tensor

Type = tuple[Shape, DType]
Origin = tuple[str, int | str]  # a file, and a line or an imported node's name

UNKNOWN: Origin = ("<unknown>", 0)

_interned: WeakValues[object, Node] = WeakValues()
_interning = fork_waits_for()
# See `origins.py`: the table that learns of the nodes that are made, and the origin that they get.
FOLLOWED: ContextVar[Origins | None] = ContextVar("followed", default=None)
BUILT_AT: ContextVar[Origin | None] = ContextVar("built_at", default=None)
_RECORDER: ContextVar[recording | None] = ContextVar("recorder", default=None)


class Node:
    """One value of a graph: `op` applied to `inputs`. `node["axes"]` reads an attribute."""

    __slots__ = ("__weakref__", "attributes", "dtype", "inputs", "op", "shape")

    op: Op
    inputs: tuple[Node, ...]
    attributes: dict[str, Any]
    shape: Shape
    dtype: DType

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.size * self.dtype.itemsize

    @property
    def formulas(self) -> list[Dim]:
        """The dynamic sizes in its shape and attributes."""
        items: tuple[Any, ...] = self.shape
        for value in self.attributes.values():
            items += value if isinstance(value, tuple) else (value,)
        return [item for item in items if type(item) is Dim] if Dim in map(type, items) else []

    @property
    def origin(self) -> Origin:
        """For work that follows a table of origins. Any other asks the table of the program at hand."""
        origins = FOLLOWED.get()
        return UNKNOWN if origins is None else origins.of(self)

    @property
    def place(self) -> str:
        return place_of(self.origin)

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        """The same op on other inputs of the same shapes and dtypes."""
        return self if inputs == self.inputs else _intern(self.op, inputs, self.attributes, self)

    def __deepcopy__(self, memo: object) -> Node:
        return self

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.dtype}{self.shape}>"


class Fields(TypedDict, total=False):
    """The parts of a record that may be given as keywords, in place of a subclass's methods."""

    check: Callable[..., None]
    gradient: GradientRule
    saved: Saved | None
    signature: Signature | None
    takes_complex: bool


class Op:
    """The record of a primitive: all that graphc knows about it. Calling it makes a node.

    Primitives neither broadcast nor promote. The tensor layer spells those out. A record imports nothing from
    later packages: its rules are handed what they build with.
    """

    saved: Saved | None = None  # without one, no file can hold it
    signature: Signature | None = None  # without one, no user's rule can be for it
    takes_complex = False  # see `passes/complex_numbers.py`

    def __init__(self, name: str, **fields: Unpack[Fields]) -> None:
        if unknown := fields.keys() - Fields.__optional_keys__:
            raise TypeError(f"{name}: an op has no field {unknown.pop()!r}")
        self.name = name
        for field, value in fields.items():
            setattr(self, field, value)
        if (self.saved or self.signature) and OPS.setdefault(name, self) is not self:
            raise ValueError(f"another op is called {name!r}")

    def __call__(self, *inputs: Node, **attributes: Any) -> Node:
        return _intern(
            self, inputs, dict(sorted(attributes.items())) if len(attributes) > 1 else attributes, None
        )

    def check(self, *inputs: Any, **attributes: Any) -> None:
        """Raises `Malformed` for what is wrong at every size. The verifier and the reader of files ask."""

    def bounds(self, *inputs: Any, **attributes: Any) -> Iterable[Fact]:
        """Facts about sizes that keep its kernel inside its inputs. The reader proves or requires them."""
        return ()

    def infer(self, node: Node) -> Type:
        """The shape and dtype of `node`, whose inputs and attributes are set. By default, its input's."""
        return node.inputs[0].shape, node.inputs[0].dtype

    def evaluate(self, node: Node, values: Sequence[Array], sizes: Evaluator) -> Array:
        """The value of `node` in NumPy, given those of its inputs. By default, its input's."""
        return values[0]

    def gradient(self, t: Toolkit, g: Tensor, y: Tensor, *inputs: Any, **attributes: Any) -> Gradients:
        """The gradient of each input, where `g` is that of the result `y`.

        It is ordinary graph, which gives gradients of any order. One that nobody needs is never reached.
        """
        raise UsageError(f"grad: {self.name} has no gradient rule{y.node.place}")

    def __repr__(self) -> str:
        return self.name


OPS: dict[str, Op] = {}  # those that a file or a user's rule can name


def _intern(op: Op, inputs: tuple[Node, ...], attributes: dict[str, Any], like: Node | None) -> Node:
    key = (op, inputs, *attributes.items())
    recorder = _RECORDER.get()
    with _interning:
        node = _interned.get(key)
        if node is None:
            for source in () if like or op.takes_complex else inputs:
                if source.dtype.kind == "c":
                    raise DTypeError(f"{op.name}: not defined for {source.dtype}; take its real, imag or abs")
            node = Node()
            node.op, node.inputs, node.attributes = op, inputs, attributes
            node.shape, node.dtype = (like.shape, like.dtype) if like else op.infer(node)
            _interned[key] = node
            if recorder:
                recorder.new.add(node)
    if recorder:
        recorder.made.add(node)
    origins = FOLLOWED.get()
    if origins is not None and (origin := (like and origins.get(like)) or BUILT_AT.get()):
        origins.setdefault(node, origin)
    return node


def restored(
    op: Op, inputs: tuple[Node, ...], attributes: dict[str, Any], shape: Shape, dtype: DType
) -> Node:
    """A node that another process made, and checked."""
    like = Node()
    like.shape, like.dtype = shape, dtype
    return _intern(op, inputs, attributes, like)


def place_of(origin: Origin) -> str:
    """The end of a message that points to the user's line."""
    return "" if origin == UNKNOWN else f" (built at {origin[0]}:{origin[1]})"


class built_at:
    """Nodes made inside point to `origin`."""

    def __init__(self, origin: Origin | None) -> None:
        self._origin = origin

    def __enter__(self) -> None:
        self._outer = BUILT_AT.set(self._origin)

    def __exit__(self, *error: object) -> None:
        BUILT_AT.reset(self._outer)


class recording:
    """Notes the nodes that are `made` inside, and those of them that are `new`. It may be entered again."""

    def __init__(self) -> None:
        self.made: set[Node] = set()
        self.new: set[Node] = set()
        self.prints: list[Tensor] = []  # see `control/prints.py`; an outer recording does not get them

    @staticmethod
    def innermost() -> recording | None:
        return _RECORDER.get()

    def __enter__(self) -> Self:
        self._outer = _RECORDER.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _RECORDER.reset(self._outer)
        if outer := _RECORDER.get():
            outer.made |= self.made
            outer.new |= self.new


def is_recording() -> bool:
    """Whether a function is being traced."""
    return _RECORDER.get() is not None


def on_behalf_of(node: Node) -> built_at:
    """Nodes made inside point to the line that built `node`, in the table that is being followed."""
    origins = FOLLOWED.get()
    return built_at(BUILT_AT.get() if origins is None else origins.get(node) or origins.of(node))
