import torch
import torch.nn.functional as F

from tests.cases.softmax import sparsemax
from tests.harness import BF16, F16, F32, FLOATS, Case, normal


def neighborhood(r, query, key, value, kernel_size=7, dilation=1, scale=None):
    tokens, dim = query.shape[2:]
    at = torch.arange(tokens, device=query.device)
    distance = (at[:, None] - at).abs()
    seen = (distance % dilation == 0) & (distance // dilation <= kernel_size // 2)
    scores = query @ key.mT * (dim**-0.5 if scale is None else scale)
    return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ value


def multi_token(r, scores, weight, bias=None, sparse=False, **options):
    future = torch.ones(scores.shape[2:], dtype=torch.bool, device=scores.device).triu(1)
    z = scores.masked_fill(future, -1e9)
    p = r(sparsemax(r, z - z.amax(-1, keepdim=True).detach()) if sparse else z.softmax(-1))
    return F.conv2d(p, weight, bias, **options).tril()


def window(name, *shape, dtypes=(BF16,), arch=90, wrt=None, **options):
    inputs = {n: normal(*shape) for n in ("query", "key", "value")}
    op = "fused_neighborhood_attention"
    return Case(op, name, neighborhood, inputs, options, dtypes, 2, arch, wrt)


def mixed(name, batch, tokens, *weight, dtypes=(F32,), bias=True, wrt=None, **options):
    inputs = {
        "scores": normal(batch, weight[1] * options.get("groups", 1), tokens, tokens),
        "weight": normal(*weight),
    } | ({"bias": normal(weight[0], std=0.1)} if bias else {})
    # The gradient of p is rounded too, and is several times a typical gradient of a score.
    return Case("multi_token_attention", name, multi_token, inputs, options, dtypes, 4, wrt=wrt)


NARROW = window("narrow", 2, 2, 70, 32, dtypes=FLOATS)
SAME = mixed("same-size", 2, 24, 2, 2, 3, 3, padding=1, dtypes=FLOATS)
CASES = [
    NARROW,
    NARROW.laid_out("transposed", "query", dtypes=(BF16,)),
    NARROW.laid_out("broadcast", "key", "value", dtypes=(BF16,)),
    window("no-rows", 0, 2, 9, 32),
    window("no-tokens", 1, 2, 0, 32),
    window("widest-narrow", 1, 1, 150, 32, kernel_size=17),
    window("dilated", 1, 2, 200, 32, kernel_size=4, dilation=3, scale=-0.3),
    window("odd-head", 1, 2, 33, 13),
    window("wide", 1, 1, 270, 32, kernel_size=131, dtypes=(F32, BF16)),
    window("wider-than-the-sequence", 1, 1, 70, 32, kernel_size=2**40, dilation=2),
    window("largest-head", 1, 1, 40, 256, kernel_size=19, dtypes=(F32,), arch=80),
    window("frozen-query", 1, 1, 20, 32, wrt=("value",)),
    SAME,
    SAME.laid_out("transposed", "scores", "weight", dtypes=(F32,)),
    SAME.but(
        "wide-weight",
        inputs=SAME.inputs | {"weight": normal(2, 2, 3, 3, dtype=F32)},
        dtypes=(BF16,),
    ),
    mixed("no-rows", 0, 24, 2, 2, 3, 3, padding=1),
    mixed("eight-channels", 1, 136, 8, 8, 3, 3, padding=1),
    mixed("shrinking-sparse", 1, 83, 3, 2, 3, 3, sparse=True, bias=False, dtypes=(F16,)),
    mixed("depthwise", 1, 72, 2, 1, 6, 11, groups=2, padding=(5, 5)),
    mixed("strided", 1, 150, 4, 3, 3, 2, stride=(2, 3), padding=(2, 0), groups=2),
    mixed("dilated", 1, 72, 9, 9, 4, 2, dilation=(7, 20), padding=(3, 30)),
    mixed("frozen-scores", 2, 24, 2, 2, 3, 3, padding=1, wrt=("bias",)),
]
