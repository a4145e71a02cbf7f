"""Liger Kernel's functions, autograd classes and modules, on our kernels.

Names, argument order and defaults are Liger's. docs/migrating/liger.md lists what differs.
"""

from ._activations import *
from ._cross_entropy_modules import *
from ._divergences import *
from ._local_attention import *
from ._losses import *
from ._mhc import *
from ._mlp import *
from ._norm_modules import *
from ._norms import *
from ._patching import *
from ._rotary import *
