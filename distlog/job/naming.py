"""Naming ranks, their hosts and their places in a mesh, in the same words everywhere. No torch."""

from collections.abc import Iterable, Mapping, Sequence

# What trainers call the dimension of a mesh that holds the pipeline's stages, in lower case.
PIPELINE_DIMS = frozenset({"pp", "pipeline_parallel", "pipeline", "pipe", "stage"})
_MOST_SPANS = 12
_MOST_HOSTS = 4


def name_ranks(ranks: Iterable[int]) -> str:
    """Ranks as a person would list them.

    >>> name_ranks([3]), name_ranks([5, 0, 1, 2])
    ('rank 3', 'ranks 0-2, 5')
    """
    ordered = sorted(set(ranks))
    spans: list[list[int]] = []
    for number in ordered:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    text = ", ".join(
        str(low) if low == high else f"{low}-{high}" for low, high in spans[:_MOST_SPANS]
    )
    if hidden := sum(high - low + 1 for low, high in spans[_MOST_SPANS:]):
        text += f" and {hidden} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def name_coordinates(places: Sequence[Mapping[str, int]]) -> str:
    """The coordinates that all of these ranks share.

    >>> name_coordinates([{"dp": 1, "pp": 0, "tp": 0}, {"dp": 1, "pp": 0, "tp": 1}])
    'dp=1, pp=0'
    """
    first = places[0].items() if places else ()
    shared = [(dim, at) for dim, at in first if all(one.get(dim) == at for one in places)]
    return ", ".join(f"{dim}={at}" for dim, at in shared)


def name_culprits(ranks: Iterable[int], hosts: Iterable[str], coordinates: str = "") -> str:
    """
    >>> name_culprits([4, 5], ["node1", "node1"], "dp=1")
    'ranks 4-5 on node1 (dp=1)'
    """
    text = name_ranks(ranks)
    names = list(dict.fromkeys(hosts))
    if names:
        text += f" on {', '.join(names[:_MOST_HOSTS])}"
    if len(names) > _MOST_HOSTS:
        text += f" and {len(names) - _MOST_HOSTS} more hosts"
    return f"{text} ({coordinates})" if coordinates else text
