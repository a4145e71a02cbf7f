"""The names that `corekernels.models` took over from this example."""

from corekernels.models import Decoder
from corekernels.models._checkpoint import rotary_table

__all__ = ["Decoder", "rotary_table"]
