"""Which parts of ROCm hlocc relies on: by chip, type, size and version, each with its reason.

All of it comes from AMD's source, changelogs and bug reports. None of it was measured on a card.
"""

from typing import NamedTuple

from hlocc.targets import Target

HIPBLAS, HIPBLASLT, HIPSOLVER, MIOPEN = "hipBLAS", "hipBLASLt", "hipSOLVER", "MIOpen"


def hip_version(major: int, minor: int) -> int:
    """A version as HIP reports it. The digits below these number the build, and do not tell 7.0.0 from 7.0.2."""
    return major * 10_000_000 + minor * 100_000


# Batched graph launches could hang before 7.2.1, and graphs could lose kernels before 7.14.
FIRST_HIP_WITH_SOUND_GRAPHS = hip_version(7, 14)
# Before 7.0.2 a capture dropped a kernel's last workgroup if it was partial, as MIOpen's may be.
FIRST_HIP_THAT_CAPTURES_MIOPEN = hip_version(7, 1)


class Call(NamedTuple):
    """What a library is asked to compute."""

    library: str
    dtype: str
    bytes: int = 0  # of the largest matrix
    columns: int = 0  # of the result, as a column-major library counts them


class Limit(NamedTuple):
    """Calls that go to generated kernels: those that meet all of the conditions that are given."""

    library: str
    reason: str
    families: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    from_bytes: int = 0
    from_columns: int = 0
    before_hip: int = 0
    is_fatal: bool = False  # it crashes or is wrong, so a saved program may not make the call either


_RDNA = ("rdna1", "rdna2", "rdna3", "rdna4")
_MAX_GRID_Y = 65535

LIMITS = (
    Limit(
        HIPBLASLT,
        "it is not built for this chip, and some versions crash on one that they lack",
        families=("gcn5", "cdna1", "rdna1", "rdna2"),
        is_fatal=True,
    ),
    Limit(
        HIPBLASLT,
        "on RDNA 4 it computes at most 65,535 tiles of 8 columns in f32 and f64, and the rest are wrong",
        families=("rdna4",),
        dtypes=("f32", "f64"),
        from_columns=8 * _MAX_GRID_Y + 1,
        is_fatal=True,
    ),
    Limit(
        HIPBLASLT,
        "on CDNA 4 it drops stores beyond the first 2 GiB of a matrix",
        families=("cdna4",),
        from_bytes=2 << 30,
        is_fatal=True,
    ),
    Limit(HIPBLASLT, "its 32-bit offsets have failed on matrices of 2 GiB", from_bytes=2 << 30),
    Limit(
        HIPBLASLT,
        "on RDNA 4 it computes at most 65,535 tiles of columns, and may choose tiles of 16",
        families=("rdna4",),
        from_columns=16 * _MAX_GRID_Y + 1,
    ),
    Limit(HIPBLASLT, "its f64 kernels are untuned, with tiles of at most 16 x 16", dtypes=("f64",)),
    Limit(
        HIPBLASLT,
        "its f32 kernels for RDNA are untuned, with tiles of 8 x 8 and 16 x 16",
        families=_RDNA,
        dtypes=("f32",),
    ),
    Limit(
        HIPBLASLT,
        "before ROCm 6.3 it crashes if its kernels for the chip are missing",
        before_hip=hip_version(6, 3),
    ),
    Limit(
        MIOPEN,
        "outside CDNA, most of its releases have only a reference kernel for channels-last arrays",
        families=("gcn5", *_RDNA),
    ),
)
# The reference kernels of the forward pass and the two gradients. They sum in f64, tens of times too slowly.
NAIVE_MIOPEN_SOLUTIONS = (85, 86, 87)


def limit_on(call: Call, target: Target, hip: int | None = None) -> Limit | None:
    """The first limit that applies, so a fatal one if there is any. `hip` is None when cross-compiling."""
    for limit in LIMITS if target.vendor == "amd" else ():
        if (
            limit.library == call.library
            and (not limit.families or target.family in limit.families)
            and (not limit.dtypes or call.dtype in limit.dtypes)
            and call.bytes >= limit.from_bytes
            and call.columns >= limit.from_columns
            and (not limit.before_hip or (hip is not None and hip < limit.before_hip))
        ):
            return limit
    return None
