"""The *forms* in which the solvers for samples' own points compute a cost: what each sums over the features.

They first centre a pair's points on the source's mean, so that rounding is in proportion to the pair's own costs, which
the stopping rule allows for.
"""

from dsink.costs import Points

SQUARES = 0  # Squared differences.
ROOT_OF_SQUARES = 1
ABSOLUTES = 2
PRODUCTS = 3  # |x|^2 + |y|^2 - 2 x.y, in half the instructions. The squared lengths are two more terms.

MIN_PRODUCT_FEATURES = 6


def form_of(cost: Points) -> int:
    """A root would magnify the rounding of a product near 0, so only squared distances are taken from products."""
    if cost.is_metric:
        return ROOT_OF_SQUARES if cost.metric == "euclidean" else ABSOLUTES
    return PRODUCTS if cost.coordinates.shape[1] >= MIN_PRODUCT_FEATURES else SQUARES


def term_count(cost: Points) -> int:
    """How many terms are summed for one cost."""
    return cost.coordinates.shape[1] + 2 * (form_of(cost) == PRODUCTS)
