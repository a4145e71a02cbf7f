import torch

from tests.harness import BF16, F16, F32, FLOATS, Case, Input, integers, normal


def log_probs(r, x, weight, target, bias=0, temperature=1, logit_scale=1, softcap=None, **options):
    z = (r(r(x) @ r(weight).T) + bias) * logit_scale
    z = (z if softcap is None else softcap * (z / softcap).tanh()) / temperature
    live, log_p = target != options.get("ignore_index", -100), z.log_softmax(-1)
    chosen = log_p.gather(-1, target.where(live, 0)[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.clamp(min=-1e30)).sum(-1)
    metrics = z.mean(-1), (2 * log_p).logsumexp(-1), (z.argmax(-1) == target).double()
    asked = (True, options.get("return_entropy"), *[options.get("return_metrics")] * 3)
    found = zip((chosen, entropy, *metrics), asked, strict=True)
    return tuple(torch.where(live, each, 0) if wanted else None for each, wanted in found)


def eighths(*shape, dtype=None):
    """Their sums are exact in float32, so the logits round alike everywhere, and some tie."""
    return Input(shape, lambda rng, shape: rng.integers(-6, 7, shape) / 8, dtype)


def case(name, lead, hidden, classes, bias=None, dtypes=(BF16,), arch=90, wrt=None, **options):
    stored = F32 if "compute_dtype" in options else None
    inputs = {"x": eighths(*lead, hidden, dtype=stored)}
    inputs["weight"] = eighths(classes, hidden, dtype=stored)
    inputs["target"] = integers(*lead, below=classes, padding=options.get("ignore_index", -100))
    inputs |= {"bias": bias} if bias else {}
    more = {"dtypes": dtypes, "slack": 2, "arch": arch, "wrt": wrt, "uneven": True}
    return Case("fused_linear_log_probs", name, log_probs, inputs, options, **more)


ALL = {"return_entropy": True, "return_metrics": True}
BENT = {"temperature": 0.7, "logit_scale": 1.5, "softcap": 4.0}
PLAIN = case("plain", (2, 9), 16, 300, dtypes=FLOATS)
CASES = [
    PLAIN,
    case("all", (2, 140), 72, 600, normal(600), (F16, BF16), **ALL, **BENT),
    case("portable", (19,), 16, 300, normal(300), (F32, BF16), 80, **ALL, **BENT),
    case("ties", (200,), 8, 3, ignore_index=1, **ALL),
    case("chunks", (70,), 16, 600, max_scratch_bytes=2400, return_entropy=True),
    case("chunks-portable", (9,), 9, 600, arch=80, max_scratch_bytes=4800, **ALL),
    case("frozen", (20,), 16, 40, wrt=("x",), temperature=2.0),
    case("one-class", (5,), 8, 1, **ALL),
    case("no-tokens", (0,), 8, 5, **ALL),
    case("autocast", (20,), 16, 40, compute_dtype=BF16),
    PLAIN.laid_out("transposed", "x", "weight", "target", dtypes=(BF16,)),
]
