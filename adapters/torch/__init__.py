"""The ops for torch, with autograd, their modules under `.nn` and an optimizer under `.optim`.

These are the functions of `corekernels` itself. Importing them from here registers the
`torch.ops.corekernels` operators at once, which `torch.compile` needs done before it traces.
"""

from corekernels import *

from . import _dispatch
from . import nn as nn
from . import optim as optim
