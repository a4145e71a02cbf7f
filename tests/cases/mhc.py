import torch

from tests.harness import BF16, F16, F32, FLOATS, Case, normal


def mhc_coeffs(r, x, phi, b, alpha_pre, alpha_post, alpha_res, **options):
    n, u, e = x.shape[-2], x.flatten(-2), options.get("sinkhorn_eps", 1e-6)
    m = u @ phi / (u.square().mean(-1, keepdim=True) + options.get("rms_eps", 1e-6)).sqrt()
    (m1, m2, m3), (b1, b2, b3) = (v.split([n, n, n * n], -1) for v in (m, b))
    h_res = (alpha_res * m3 + b3).unflatten(-1, (n, n)).softmax(-1) + e
    for step in range(1, 2 * options.get("tmax", 20)):
        h_res = h_res / (h_res.sum(-2 if step % 2 else -1, keepdim=True) + e)
    h_pre = torch.sigmoid(alpha_pre * m1 + b1) + options.get("pre_eps", 0)
    return h_pre, torch.sigmoid(alpha_post * m2 + b2) * options.get("post_mult", 2), h_res


def mhc_pre(r, x, h_pre):
    return torch.einsum("...i,...ic->...c", h_pre, x)


def mhc_post_res(r, x, f_out, h_post, h_res):
    return torch.einsum("...oi,...ic->...oc", h_res, x) + h_post[..., None] * f_out[..., None, :]


def coeffs(name, *shape, phi=None, alpha=(), **more):
    *_, n, hidden = shape
    inputs = {
        "x": normal(*shape),
        "phi": normal(n * hidden, n * (n + 2), std=(n * hidden) ** -0.5, dtype=phi),
        "b": normal(n * (n + 2), dtype=F32),
    }
    for part in ("pre", "post", "res"):
        inputs["alpha_" + part] = normal(*alpha, mean=1, std=0.2, dtype=F32)
    return Case("mhc_coeffs", name, mhc_coeffs, inputs, **more)


def pre(name, *shape, h=F32, **more):
    inputs = {"x": normal(*shape), "h_pre": normal(*shape[:-1], dtype=h)}
    return Case("mhc_pre", name, mhc_pre, inputs, **more)


def post(name, *shape, f=None, **more):
    *lead, n, hidden = shape
    inputs = {"x": normal(*shape), "f_out": normal(*lead, hidden, dtype=f)}
    inputs |= {"h_post": normal(*lead, n, dtype=F32), "h_res": normal(*lead, n, n, dtype=F32)}
    return Case("mhc_post_res", name, mhc_post_res, inputs, **more)


OPTIONS = {"tmax": 3, "rms_eps": 0.1, "pre_eps": 0.2, "sinkhorn_eps": 0.05, "post_mult": 1.5}
CASES = [
    coeffs("four-streams", 2, 37, 4, 24, dtypes=FLOATS),
    coeffs("no-rows", 0, 4, 24),
    coeffs("sliced", 5, 4, 600, phi=F16, options=OPTIONS),
    coeffs("three-odd-streams", 9, 3, 7, alpha=(1,), options={"tmax": 1}).laid_out("padded", "x"),
    coeffs("most-streams", 5, 16, 4),
    pre("four-streams", 2, 9, 4, 64, dtypes=FLOATS),
    pre("no-rows", 0, 4, 64),
    pre("three-odd-streams", 2, 3, 1101, h=BF16).laid_out("flipped", "h_pre"),
    post("four-streams", 2, 9, 4, 64, dtypes=FLOATS),
    post("no-columns", 3, 4, 0),
    post("wide", 2, 4, 1200, f=F32, wrt=("x", "h_res")),
    post("seven-streams", 3, 7, 20).laid_out("transposed", "x", "h_res"),
]
