"""The messages that ranks send to the writer. They are data, and nothing in them is executed."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeAlias, final

import msgspec

from distlog.job.mesh import Place
from distlog.logger.health.fingerprints import Fingerprints
from distlog.logger.health.stalls import Whereabouts
from distlog.logger.send.partial import ExactAmounts, Heading, Partial, Report, Start
from distlog.media.draft import Files
from distlog.primitives.stats import tables
from distlog.run import codec
from distlog.run.records import Config

MALFORMED = codec.MALFORMED
_SUFFIXES = {"png", "gif", "mp4", "wav", "flac"}


class Hello(msgspec.Struct, array_like=True, tag=True):
    """A rank's first message."""

    host: str
    pid: int
    machine: str  # the same for processes that can see each other's ids
    every: str  # its own schedule, as the caller would write it
    place: Place | None = None
    # With no place: a dimension of model parallelism that the job has, and the first rank along it.
    visible_copies: tuple[str, int] | None = None


class Ask(msgspec.Struct, array_like=True, tag=True, gc=False):
    """A rank's `state_dict()` waits for all rows up to this step."""

    step: int
    ticket: int


class Answer(msgspec.Struct, array_like=True, tag=True, gc=False):
    """To a `Request`. It follows the windows that it speaks of."""

    serial: int
    step: int  # the request's, or the rank's own count if that is lower
    totals: ExactAmounts | None  # this rank's, at that step; None if that was too long ago
    holds_values: bool  # whether values recorded at that count are still on its device


class Parcel(msgspec.Struct, array_like=True, tag=True, gc=False):
    """One rank's partial result. Ranks mostly have equal layouts, and are unpacked together."""

    heading: Heading
    layout: bytes
    numbers: bytes
    report: Report | None
    lone: dict[str, tuple[int, bool]]


@final
class _MediaFiles(msgspec.Struct, array_like=True, tag=True):
    files: Files


@final
class _EventLine(msgspec.Struct, array_like=True, tag=True):
    line: bytes  # as in events.jsonl, since a user's text need not be valid UTF-8


Item: TypeAlias = (
    Hello | Start | Ask | Answer | Whereabouts | Fingerprints | Files | Config | codec.Event
)
Arrival: TypeAlias = tuple[Heading, Partial] | tuple[int, Item | Exception]  # the int is a rank
_decode = msgspec.msgpack.Decoder(
    Parcel | Hello | Start | Ask | Answer | Whereabouts | Fingerprints | _MediaFiles | _EventLine
).decode


def pack(item: Item) -> bytes:
    assert not isinstance(item, Config)  # only the writer's counts
    if isinstance(item, Files):
        return msgspec.msgpack.encode(_MediaFiles(item))
    if isinstance(item, msgspec.Struct):
        return msgspec.msgpack.encode(item)
    return msgspec.msgpack.encode(_EventLine(codec.line(codec.event_fields(item))))


def pack_partial(heading: Heading, partial: Partial) -> bytes:
    """`partial` is one rank's."""
    report = partial.reports[0] if partial.reports else None
    parcel = Parcel(heading, *tables.pack(partial.tables), report, partial.lone)
    return msgspec.msgpack.encode(parcel, enc_hook=float)  # the hook is for NumPy's floats


def unpack(message: bytes) -> Item | Parcel:
    """Raises one of `MALFORMED` for anything that could not have been packed."""
    item: Item | Parcel | _MediaFiles | _EventLine = _decode(message)
    if type(item) is _EventLine:
        return codec.parse_event(codec.parse_line(item.line))
    if type(item) is _MediaFiles:
        kind, files, _ = item.files.encoded
        if kind not in codec.MEDIA_KINDS or not files or not _SUFFIXES.issuperset(files):
            raise ValueError("an unknown type of file")
        return item.files
    return item


def unpack_many(by_rank: Mapping[int, bytes], keeps_ranks_apart: bool) -> list[Arrival]:
    """One message from each rank. Parcels with one heading and layout become one partial result."""
    found: list[Arrival] = []
    alike: dict[tuple[Heading, bytes], dict[int, Parcel]] = defaultdict(dict)
    for rank, message in by_rank.items():
        try:
            item = unpack(message)
        except MALFORMED as error:
            found.append((rank, error))
            continue
        if isinstance(item, Parcel):
            alike[item.heading, item.layout][rank] = item
        else:
            found.append((rank, item))
    groups = [(heading, parcels) for (heading, _), parcels in alike.items()]
    for heading, parcels in groups:
        try:
            found.append((heading, unpack_parcels(parcels, keeps_ranks_apart)))
        except MALFORMED as error:
            if len(parcels) == 1:
                found.append((min(parcels), error))
            else:  # one by one, to find whose it is
                groups += [(heading, {rank: parcel}) for rank, parcel in parcels.items()]
    return found


def unpack_parcels(by_rank: Mapping[int, Parcel], keeps_ranks_apart: bool = False) -> Partial:
    """One parcel from each rank, all with one heading and layout. Raises one of `MALFORMED`."""
    ranks, parcels = list(by_rank), list(by_rank.values())
    shared = tables.unpack(parcels[0].layout, ranks, [parcel.numbers for parcel in parcels])
    reports = []
    for rank, parcel in by_rank.items():
        if parcel.report is not None:
            parcel.report.rank = rank
            reports.append(parcel.report)
    lone = parcels[0].lone
    for other in [parcel.lone for parcel in parcels if parcel.lone != lone]:
        lone = {key: place for key, place in lone.items() if other.get(key, ())[:1] == place[:1]}
    merged = shared if keeps_ranks_apart else tables.merge(shared)
    return Partial(frozenset(ranks), merged, reports, lone)
