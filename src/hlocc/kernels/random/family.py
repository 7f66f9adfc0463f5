"""What the pipeline takes from this family."""

from hlocc.kernels import Family
from hlocc.kernels.random.generators import fresh_bits, rng, rng_bit_generator, threefry
from hlocc.kernels.random.state import lower_random_state

FAMILY = Family(
    lowerings={"rng-get-and-update-state": lower_random_state},
    expansions={
        "rng": lambda inst, _: rng(inst),
        "rng-bit-generator": lambda inst, _: rng_bit_generator(inst),
    },
    custom_calls={
        "GetRngSeed": lambda _: [fresh_bits(())],
        **dict.fromkeys(
            ("cu_threefry2x32_ffi", "hip_threefry2x32_ffi"),
            lambda _, key0, key1, x, y: threefry(key0, key1, x, y),
        ),
    },
)
