"""Keeping the samples of one job prepared alike."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec

from dsink.errors import InputError
from dsink.samples.annotations import Annotation, Preparation
from dsink.samples.clouds import CloudCollection


def require_alike(preparations: Iterable[Preparation], owners: str) -> None:
    """Refuse samples whose coordinates are on different scales."""
    distinct = {*preparations}
    if len(cofactors := {each.asinh for each in distinct}) > 1:
        raise InputError(
            f"the samples of {owners} were read with asinh={' and asinh='.join(sorted(map(str, cofactors)))}, so their "
            "scales differ; give the same asinh (--asinh) for all"
        )
    if {each.compensated for each in distinct} >= {True, False}:
        raise InputError(
            f"some samples of {owners} are compensated, and others were read without compensation; give the same "
            "compensate (--no-compensate) for all"
        )


def shared_preparation(annotations: Sequence[Annotation]) -> Preparation:
    """How a later sample is to be prepared: like the first, apart from whatever the samples do not all share."""
    distinct = {annotation.preparation for annotation in annotations}
    shared = annotations[0].preparation
    if len({(each.max_points, each.seed) for each in distinct}) > 1:
        shared = msgspec.structs.replace(shared, max_points=None, seed=0)
    if len({each.weights for each in distinct}) > 1:
        shared = msgspec.structs.replace(shared, weights=None)
    compensated = next((state for state in (True, False) if any(each.compensated is state for each in distinct)), None)
    return msgspec.structs.replace(shared, compensated=compensated)


def prepared_like(rows: CloudCollection, kept: Sequence[Annotation], owner: str) -> CloudCollection:
    """New samples, prepared as those that `owner` keeps, and with no columns but theirs.

    A step that the new samples lack is taken now, and one that was taken in another way is refused.
    """
    wanted = shared_preparation(kept)
    carried = {name for annotation in kept for name in annotation.columns}
    clouds = []
    annotations = []
    for cloud, (given, columns, *_) in zip(rows.clouds, map(msgspec.structs.astuple, rows.annotations), strict=True):
        if given.max_points is None:
            cloud = cloud.subsample(wanted.max_points, wanted.seed)
            given = msgspec.structs.replace(given, max_points=wanted.max_points, seed=wanted.seed)
        elif wanted.max_points and (given.max_points, given.seed) != (wanted.max_points, wanted.seed):
            raise InputError(
                f"{owner} keeps max_points={wanted.max_points} points of a sample, drawn with seed={wanted.seed}, and "
                f"{rows.name} has {given.max_points} and {given.seed}; leave out max_points and seed (--max-points)"
            )
        if given.asinh is None:
            cloud = cloud.under_asinh(wanted.asinh)
            given = msgspec.structs.replace(given, asinh=wanted.asinh)
        if wanted.weights and cloud.masses is None:
            raise InputError(
                f'the points of {owner} are weighed by their "{wanted.weights}", and those of {rows.name} are not; '
                "give them weights (--weights) too"
            )
        clouds.append(cloud)
        annotations.append(Annotation(given, {name: value for name, value in columns.items() if name in carried}))
    require_alike([wanted, *(annotation.preparation for annotation in annotations)], f"{owner} and {rows.name}")
    return replace(rows, clouds=clouds, annotations=annotations)
