"""How much of a card's memory each of its virtual GPUs gets. Needs no TensorFlow."""

from collections.abc import Mapping, Sequence

from towers.devices.inventory import Card
from towers.errors import TowersError

# CUDA's context, cuDNN and cuBLAS take memory outside TensorFlow's allocator.
_RESERVED_MB = 1024


def memory_limits(shares: Mapping[int, int], wanted: float | None, cards: Sequence[Card]) -> dict[int, float]:
    """The megabytes of one device on each card, given its number of devices. Empty if whole cards will do."""
    if wanted is None and max(shares.values()) == 1:
        return {}
    free = {card.cuda: card.free_mb for card in cards if card.free_mb is not None}
    limits = {}
    for index, count in shares.items():
        if wanted is None and index not in free:
            raise TowersError(
                f"The free memory of card {index} is unknown, so it cannot be shared. Set memory_limit_mb."
            )
        limits[index] = wanted or (free[index] - _RESERVED_MB) // count
        if index in free and not 0 < limits[index] * count <= free[index]:
            size = f" of {wanted:g} MB" if wanted else ""
            raise TowersError(
                f"Card {index} has {free[index]} MB free, too little for {count} devices{size}. "
                "Lower memory_limit_mb or count, or stop the programs that nvidia-smi lists on it."
            )
    return limits
