"""`torch.nn.Module`s for the ops."""

from ._activations import *
from ._attention import *
from ._linear_attention import *
from ._local_attention import *
from ._losses import *
from ._mhc import *
from ._moe import *
from ._norms import *
from ._rotary import *
from ._serving import *
