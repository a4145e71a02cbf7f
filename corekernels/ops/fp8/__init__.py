"""To and from FP8."""

from .quantize import dequantize_fp8, quantize_fp8, rms_norm_fp8, silu_and_mul_fp8

__all__ = ["dequantize_fp8", "quantize_fp8", "rms_norm_fp8", "silu_and_mul_fp8"]
