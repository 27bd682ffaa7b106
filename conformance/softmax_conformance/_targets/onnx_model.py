"""An ONNX model with one input and one output, run by ONNX Runtime."""

from pathlib import Path

import numpy as np

from .._case import UNARY_OPS
from .._errors import UsageError, require_choice
from .arrays import require_module
from .spec import Spec
from .target import Target

TENSOR_TYPES = {"tensor(float)": "float32", "tensor(double)": "float64", "tensor(float16)": "float16"}


def load(spec: Spec, path: Path) -> Target:
    spec.refuse_calling_options(because="a model fixes how it is called")
    require_choice("the op of a model", spec.op or "softmax", UNARY_OPS)
    session = require_module("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs, outputs = session.get_inputs(), session.get_outputs()
    if (len(inputs), len(outputs)) != (1, 1):
        raise UsageError(f"a model needs one input and one output; it has {len(inputs)} and {len(outputs)}")
    (logits,) = inputs
    require_choice("the model's input type", logits.type, TENSOR_TYPES)
    if len(logits.shape) not in (0, 2) or any(isinstance(size, int) for size in logits.shape):
        raise UsageError(f"the input has shape {logits.shape}; export the model with two dynamic axes")

    def call(x: np.ndarray) -> np.ndarray:
        (y,) = session.run(None, {logits.name: x})
        # ONNX reductions keep the reduced axis by default.
        return y[:, 0] if spec.op == "logsumexp" and y.shape == (len(x), 1) else y

    dtypes = [TENSOR_TYPES[logits.type]]
    return spec.function_target(call, dtypes=dtypes, unbreakable=["input-unchanged", "output-written"])
