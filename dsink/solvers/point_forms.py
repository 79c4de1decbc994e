"""The *forms* in which the solvers for samples' own points compute a cost: what each sums over the features.

They first centre a pair's points on the source's mean, so that rounding is in proportion to the pair's own costs, which
the stopping rule allows for.
"""

from dsink.costs import Cost, Points, SamplePoints

SQUARES = 0  # Squared differences.
ROOT_OF_SQUARES = 1
ABSOLUTES = 2
PRODUCTS = 3  # |x|^2 + |y|^2 - 2 x.y, in half the instructions. The squared lengths are two more terms.
FORMS: dict[str | None, int] = {"sqeuclidean": SQUARES, "euclidean": ROOT_OF_SQUARES, "cityblock": ABSOLUTES}

MIN_PRODUCT_FEATURES = 6


def has_form(cost: Cost) -> bool:
    """Whether the cost is between samples' own points, under a metric that compiled code knows."""
    return isinstance(cost, SamplePoints) and cost.definition.compiled_as in FORMS


def form_of(cost: Points) -> int:
    """A root would magnify the rounding of a product near 0, so only squared distances are taken from products."""
    form = FORMS[cost.definition.compiled_as]
    return PRODUCTS if form == SQUARES and cost.dimensions >= MIN_PRODUCT_FEATURES else form


def scale_for(cost: Points, reg: float) -> float:
    """The factor on the cost's `embedded` points after which their form gives the costs over reg."""
    reg = reg / cost.definition.factor
    return reg**-0.5 if form_of(cost) in (SQUARES, PRODUCTS) else 1 / reg


def term_count(cost: Points) -> int:
    """How many terms are summed for one cost."""
    return cost.dimensions + 2 * (form_of(cost) == PRODUCTS)
