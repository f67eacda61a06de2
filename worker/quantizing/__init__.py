"""Post-training quantization that looks at a model's activations.

For `--quantize int4`, `importance.py` measures the inputs of each projection on `calibration_text.py`.

For `tokenmill quantize`, `texts.py` gets the calibration text, `layers.py` takes it through the model one layer at a
time, and `gptq.py` rounds each matrix. This package may import `worker.engine` and the packages below it.
"""
