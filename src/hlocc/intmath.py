"""Integer arithmetic on sizes."""


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def round_down(x: int, multiple: int) -> int:
    return x - x % multiple


def next_power_of_two(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(x - 1, 0).bit_length()


def previous_power_of_two(x: int) -> int:
    """The greatest power of two that is at most `x`, which must be positive."""
    return 1 << x.bit_length() - 1


def log2(x: int) -> int:
    """The base-2 logarithm of a positive number, rounded down."""
    return x.bit_length() - 1


def prime_factors(x: int) -> list[int]:
    """The primes whose product is `x`, smallest first."""
    factors, prime = [], 2
    while prime * prime <= x:
        if x % prime:
            prime += 1
        else:
            factors.append(prime)
            x //= prime
    return [*factors, x] if x > 1 else factors
