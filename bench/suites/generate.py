"""Batch-1 decoding at the sizes of Llama 3.2 1B, with random weights."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from bench.benchmark import OURS, WITHOUT_FP8, Benchmark, Result
from bench.jobs.workloads import LLAMA_3_2_1B
from corekernels.models import Config, Decoder

from .linear import copy_bandwidth

_PROMPT, _NEW = list(range(1000, 1128)), 128
_PEER, _QUANTITY = "transformers, static cache and torch.compile", "ms a token"
_TOLERANCE = 0.1  # relative error of the logits between two bfloat16 runs of 16 layers
_FP8_TOLERANCE = 0.5  # random layers amplify each weight's 2.6%; unrelated logits are 1.4 apart


def _ms_a_token(generate: Callable[[], Iterator[int]]) -> float:
    """By the host's clock, which gets every token, from the third on."""
    runs = [[time.perf_counter() for _ in generate()] for _ in range(3)]
    return statistics.median(1e3 * (run[-1] - run[1]) / (_NEW - 2) for run in runs)


@dataclass(kw_only=True)
class _Decoding(Benchmark):
    @functools.cached_property
    def model(self) -> Any:
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        with torch.device("cuda"):
            config = AutoConfig.for_model("llama", **LLAMA_3_2_1B)
            return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    @functools.cached_property
    def decoder(self) -> Decoder:
        return self._decoder()

    def _decoder(self, fp8: bool = False) -> Decoder:
        import cupy

        weights = {
            name: cupy.from_dlpack(weight.detach().view(torch.int16)).view("bfloat16")
            for name, weight in self.model.named_parameters()
        }
        config = Config.parse(self.model.config.to_dict())
        return Decoder(config, weights, cupy, "bfloat16", len(_PROMPT) + _NEW, fp8=fp8)

    @functools.cached_property
    def _compiled(self) -> tuple[Any, Callable[..., torch.Tensor]]:
        from transformers import StaticCache

        model = self.model
        cache = StaticCache(model.config, max_cache_len=len(_PROMPT) + _NEW)

        def step(token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
            logits = model(token, position_ids=position, past_key_values=cache).logits
            return logits[:, -1:].argmax(-1)

        return cache, torch.compile(step, mode="reduce-overhead", fullgraph=True)

    def ours(self, count: int = _NEW) -> Iterator[int]:
        return self.decoder.generate(_PROMPT, count)

    @torch.no_grad()
    def peer(self, count: int = _NEW) -> Iterator[int]:
        """A bare loop over the compiled step, which spares it the host time of `generate`."""
        cache, step = self._compiled
        cache.reset()
        prompt = torch.tensor([_PROMPT], device="cuda")
        token = self.model(prompt, past_key_values=cache).logits[:, -1:].argmax(-1)
        for position in torch.arange(count, device="cuda").view(-1, 1, 1) + len(_PROMPT):
            yield int(token)
            token = step(token, position.clone()).clone()

    def prepare(self) -> None:
        list(self.ours(3))
        del self.decoder
        with contextlib.suppress(Exception):  # `measure` meets it again and reports it
            list(self.peer(4))
        self.model.cpu()  # leave the card to the other benchmarks

    def measure(self) -> Result:
        self.model.cuda()
        result, tokens = Result(), list(self.ours(8))
        with torch.no_grad():
            sequence = torch.tensor([_PROMPT + tokens[:-1]], device="cuda")
            expected = self.model(sequence).logits[0, -1].float().cpu()
        found = torch.from_numpy(self.decoder.logits.get().astype("float32"))
        error = result.details["relative error"] = float(
            (found - expected).norm() / expected.norm()
        )
        if not error <= _TOLERANCE:
            raise ArithmeticError(f"relative error {error:.2g}")

        times = result.figures[_QUANTITY] = {OURS: _ms_a_token(self.ours)}
        try:
            times[_PEER] = _ms_a_token(self.peer)
        except Exception as failure:
            result.fail(_PEER, failure)
        times["copy"] = 1e3 * sum(p.nbytes for p in self.model.parameters()) / copy_bandwidth()
        result.against(_QUANTITY, "copy", 1 / 0.8)
        return result


class _Fp8Decoding(_Decoding):
    def prepare(self) -> None:
        for fp8 in (True, False):
            list(self._decoder(fp8).generate(_PROMPT, 3))
        del self.model

    def measure(self) -> Result:
        result, logits = Result({_QUANTITY: {}}), []
        for name, decoder in {OURS: self._decoder(True), WITHOUT_FP8: self._decoder()}.items():
            list(decoder.generate(_PROMPT, 1))
            logits.append(torch.from_numpy(decoder.logits.get().astype("float32")))
            generate = functools.partial(decoder.generate, _PROMPT, _NEW)
            result.figures[_QUANTITY][name] = _ms_a_token(generate)
        error = result.details["relative error"] = float(
            (logits[0] - logits[1]).norm() / logits[1].norm()
        )
        if not error <= _FP8_TOLERANCE:
            raise ArithmeticError(f"relative error {error:.2g}")
        result.against(_QUANTITY, WITHOUT_FP8, 1 / 1.5)
        return result


BENCHMARKS = [
    _Decoding(
        name="generate",
        shape=f"Llama 3.2 1B, batch 1, {len(_PROMPT)} + {_NEW} tokens",
        section="Generating text",
    ),
    _Fp8Decoding(
        name="generate_fp8", shape="The same, with FP8 weights", section="Generating text"
    ),
]
