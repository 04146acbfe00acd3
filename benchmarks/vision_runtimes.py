"""One layer of SmolVLM's vision tower, on one tile and one thread: torch, our kernels, ONNX Runtime and OpenVINO.

    python -m benchmarks.vision_runtimes

It needs the packages onnx and openvino. The tower has twelve such layers.
"""

import io
import time
from statistics import median

import onnxruntime
import openvino
import torch
from PIL import Image

from benchmarks.stock import StockBaseline
from benchmarks.tokens import IMAGE_PATH
from counterlens.decoders.kernels.cpu import apply_cpu_kernels

MODEL_NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"  # its tower has the shape of the default model's
NUM_ROUNDS = 5


class UnmaskedLayer(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden_states):
        return self.layer(hidden_states, None)


def get_first_layer(baseline):
    return UnmaskedLayer(baseline.model.requires_grad_(False).model.vision_model.encoder.layers[0]).eval()


def main():
    torch.set_num_threads(1)
    baseline = StockBaseline(MODEL_NAME, size={"longest_edge": 512})
    layer = get_first_layer(baseline)
    pixel_values = baseline.create_inputs((Image.open(IMAGE_PATH), "?"))["pixel_values"][0, :1]
    inputs = baseline.model.model.vision_model.embeddings(pixel_values, torch.ones(1, 32, 32, dtype=torch.bool))
    inputs = inputs.contiguous()
    onnx_file = io.BytesIO()
    torch.onnx.export(layer, (inputs,), onnx_file, input_names=["inputs"], dynamo=False)
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_file.getvalue(), session_options)
    core = openvino.Core()
    openvino_model = core.compile_model(core.read_model(onnx_file.getvalue()), "CPU", {"INFERENCE_NUM_THREADS": 1})
    optimized = StockBaseline(MODEL_NAME)
    optimized_layer = get_first_layer(optimized)
    kernel = apply_cpu_kernels(optimized.model, optimized.processor.tokenizer)
    runtimes = {
        "torch fp32": lambda: layer(inputs),
        f"counterlens ({kernel})": lambda: optimized_layer(inputs),
        "ONNX Runtime": lambda: session.run(None, {"inputs": inputs.numpy()})[0],
        "OpenVINO": lambda: openvino_model(inputs.numpy())[0],
    }
    durations = {name: [] for name in runtimes}
    for _ in range(NUM_ROUNDS):
        for name, run_layer in runtimes.items():
            start_time = time.process_time()
            run_layer()
            durations[name].append(time.process_time() - start_time)
    expected = layer(inputs)
    for name, run_layer in runtimes.items():
        error = (torch.as_tensor(run_layer()) - expected).norm() / expected.norm()
        print(f"{name:<48}{1000 * median(durations[name]):>5.0f} ms of CPU time, relative error {error:.0e}")


if __name__ == "__main__":
    main()
