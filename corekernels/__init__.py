"""Fused GPU kernels for training and serving language models.

Every op takes CuPy, NumPy, torch or other DLPack arrays and returns the same kind. Arrays on a
GPU run CUDA kernels; arrays in host memory run NumPy. A differentiable op also has
`<name>_forward` and `<name>_backward`, for training without autograd.

The public API is what this module exports, and the modules of `corekernels.adapters` whose
names have no leading underscore.
"""

from .ops.activations import *
from .ops.attention import *
from .ops.linear import *
from .ops.linear_attention import *
from .ops.local_attention import *
from .ops.losses import *
from .ops.mhc import *
from .ops.moe import *
from .ops.norms import *
from .ops.rotary import *
from .ops.serving import *
from .runtime.gradients import Saved
from .runtime.index_errors import OutOfBoundsError, check_errors
from .runtime.toolchain import SetupError
from .warming import warm_up

__version__ = "0.1.0"
