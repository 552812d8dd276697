"""Turning a float32 model into an int8 one, and measuring what that costs."""

from tinynet.quantization.convert import quantize_model
from tinynet.quantization.linear import int8_linear
from tinynet.quantization.report import QuantizationReport, quantization_report

__all__ = ["QuantizationReport", "int8_linear", "quantization_report", "quantize_model"]
