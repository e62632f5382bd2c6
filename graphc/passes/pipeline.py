"""The order of the passes, from a traced graph to one of primitives."""

from __future__ import annotations

from collections.abc import Callable, Collection

from graphc.ir import dtypes
from graphc.ir.elementwise import STOP_GRADIENT, Elementwise
from graphc.ir.graph import Graph, postorder
from graphc.ir.node import Node
from graphc.ir.sources import CONSTANT, FORMULA, IOTA
from graphc.ir.structured import MAX, MIN, SCATTER, Composite
from graphc.ir.views import View
from graphc.passes import algebra, less_work, recognise, views
from graphc.passes.engine import Firing, rewrite, rule
from graphc.symbolic import at_most, nominal, product
from graphc.tensors.attention import ATTENTION, ATTENTION_STATISTIC, SIDE_RESULT
from graphc.tensors.cumulative import RUNNING, as_scan
from graphc.tensors.operands import apply, cast, wrap
from graphc.tensors.scattering import SCATTER_EXTREME, add_wide_to_few_rows

_FEW_TERMS, _SMALL_TABLE = 256, 1 << 20
_TERM_COST, _ROW_COST = 3, 16  # of widening only the rows that are touched, in elements of the whole table
SIMPLIFIERS = [*views.RULES, *algebra.RULES, *less_work.RULES]
RULES = [*recognise.RULES, *SIMPLIFIERS]


def _is_spread_evenly(scatter: Node) -> bool:
    """As the gradient of resizing is: by a formula, over about as many places as it has terms."""
    table, _, *indices = scatter.inputs
    steps = postorder(indices, lambda x: x.inputs if isinstance(x.op, Elementwise | View) else ())
    sources = {x.op for x in steps if not isinstance(x.op, Elementwise | View)}
    places = product(table.shape[scatter["axis"] :][: len(indices)])
    return sources - {CONSTANT, FORMULA} == {IOTA} and nominal(indices[0].size) <= 8 * nominal(places)


def _accumulated_wide(scatter: Node, has_float64: bool) -> Node | None:
    """A scatter's kernel adds term by term in its buffer, so the buffer's type decides how accurate that is.

    A small table that takes many terms, such as a histogram, adds up in float64. A large one would double.
    """
    if not scatter["add"] or not dtypes.is_float(scatter.dtype):
        return None
    table, values, *indices = map(wrap, scatter.inputs)
    terms = product([indices[0].shape[at] for at in SCATTER.colliding_axes(scatter)])
    has_few_terms = at_most(terms, _FEW_TERMS) or _is_spread_evenly(scatter)
    is_crowded = not has_few_terms and nominal(table.size) <= _SMALL_TABLE
    wide = dtypes.float64 if is_crowded and has_float64 else dtypes.working(scatter.dtype)
    takes_rows = len(indices) == 1 and scatter["axis"] == 0 and wide == dtypes.float64 != scatter.dtype
    cost = nominal(_TERM_COST * values.size + _ROW_COST * indices[0].size)
    if takes_rows and nominal(values.size) and cost <= nominal(table.size):
        return add_wide_to_few_rows(table, indices[0], values).node
    return cast(
        apply(SCATTER, cast(table, wide), cast(values, wide), *indices, **scatter.attributes), scatter.dtype
    ).node


def _describes_its_first_input(statistic: Node) -> bool:
    """Whether the attention that it was made for is still one op, with the same scores."""
    result, *inputs = statistic.inputs
    same_scores = [*result.inputs[:2], *result.inputs[3:]] == inputs
    return (
        result.op is ATTENTION and same_scores and result.attributes.items() <= statistic.attributes.items()
    )


def simplify(graph: Graph, disabled: Collection[str], log: list[Firing]) -> Graph:
    """Recognise composites, and simplify around them.

    Interning has already merged common subexpressions, and dead code is never reached from a root.
    """
    # Attention over one key is still attention, so thin products wait until it has been recognised.
    late = algebra.sum_thin_product, less_work.SELECTION  # the second depends on the target
    early = [rule for rule in RULES if rule.name not in disabled and rule not in late]
    return graph.with_roots(rewrite(graph.roots, early, log))


def to_primitives(
    graph: Graph,
    disabled: Collection[str],
    has_kernel: Callable[[Node], bool],
    has_float64: bool,
    log: list[Firing],
    only_adds: bool = False,
    longest_selected: int = 0,
) -> Graph:
    """Open up the composites that the target has no kernel for, and simplify what that shows.

    With `only_adds`, the target's scans and scatters cannot multiply or keep an extreme.
    """

    @rule(Composite, STOP_GRADIENT, SCATTER)
    def expand(node: Node) -> Node | None:
        if node.op is ATTENTION_STATISTIC and _describes_its_first_input(node):
            return SIDE_RESULT(node.inputs[0], name=node["name"])
        if node.op is RUNNING and not only_adds:
            return as_scan(node)
        if node.op is SCATTER_EXTREME and not only_adds:
            return SCATTER(*node.inputs, axis=0, add=False, reduce=MAX if node["reduction"] == "max" else MIN)
        if isinstance(node.op, Composite):
            return None if has_kernel(node) else node.op.body(node)
        return _accumulated_wide(node, has_float64) if node.op is SCATTER else node.inputs[0]

    roots = rewrite(graph.roots, [expand], [])
    rules = [less_work.selection(longest_selected) if x is less_work.SELECTION else x for x in SIMPLIFIERS]
    return graph.with_roots(rewrite(roots, [rule for rule in rules if rule.name not in disabled], log))
