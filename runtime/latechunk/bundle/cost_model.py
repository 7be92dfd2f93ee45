"""The operation count of a forward pass."""

from dataclasses import dataclass
from typing import Annotated

from latechunk.utils.serialization import Key


@dataclass
class CostModel:
    """Operation counts, from which queue times and the roofline are estimated."""

    linear_weight_count: Annotated[int, Key("linear_weights")]
    """The number of weights in the linear layers that process every token."""
    attention_layers: Annotated[list[tuple[int, int | None]], Key("attention")]
    """Each attention layer's size over all heads, and its sliding-window radius or `None`."""

    def count_linear_ops(self, token_count: int) -> int:
        """Return the operations of the linear layers for `token_count` tokens."""
        return 2 * self.linear_weight_count * token_count

    def count_attention_ops(self, token_count: int) -> int:
        """Return the operations of attention over one sequence of `token_count` tokens."""

        def count_pairs(sliding_window: int | None) -> int:
            excess = 0 if sliding_window is None else max(token_count - sliding_window - 1, 0)
            return token_count * token_count - excess * (excess + 1)

        return sum(
            4 * hidden_size * count_pairs(sliding_window)
            for hidden_size, sliding_window in self.attention_layers
        )

    def estimate_ops(self, token_count: int) -> int:
        """Return a count that is roughly proportional to the time for `token_count` tokens.

        Attention is weighted by 3, because it runs at a third of the int8 matmul rate.
        """
        return self.count_linear_ops(token_count) + 3 * self.count_attention_ops(token_count)
