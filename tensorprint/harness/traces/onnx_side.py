"""An ONNX model as one side of `check_port`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorprint import dtypes
from tensorprint.harness.inputs import materialize_inputs
from tensorprint.harness.onnx_model import OnnxModel
from tensorprint.harness.run import make_feeds
from tensorprint.harness.tensors import to_host
from tensorprint.harness.traces.recorder import Recorder
from tensorprint.harness.traces.trace import ONNX_GRAPH, Step, Trace


class OnnxSide:
    """An ONNX model with its inputs. Each node of its graph is a step."""

    why_unwidened = "it is an ONNX model"

    def __init__(self, model: OnnxModel, inputs: Any) -> None:
        self.dtype = "float32"  # `run_first` sets the narrower dtype, if the model has one.
        self._model = model
        by_keyword = isinstance(inputs, Mapping)
        arrays = {key: to_host(tensor) for key, tensor in materialize_inputs(inputs, 0).items()}
        required = [spec.name for spec in model.inputs if not spec.is_optional]
        float_dtypes = {
            spec.name: spec.dtype for spec in model.inputs if dtypes.info(spec.dtype).format
        }
        for name, key in zip(list(arrays) if by_keyword else required, arrays, strict=False):
            if name in float_dtypes and dtypes.info(arrays[key].dtype).format:
                arrays[key] = dtypes.widen(arrays[key]).astype(float_dtypes[name])
        given = arrays if by_keyword else list(arrays.values())
        self._feeds = make_feeds(model, given, {}, 0).values

    def collect_tensors(self) -> dict[str, Any]:
        """Return no tensors, since an ONNX model's weights cannot be edited as it runs."""
        return {}

    def run_first(self) -> Trace:
        """Run the model as it is, with every node's outputs exposed."""
        results = self._model.with_every_layer()[0].run_backend(self._feeds, optimize=False)
        values = self._feeds | results
        recorder = Recorder()
        root = Step("", ONNX_GRAPH, is_root=True, mask="(root):attention_mask")
        recorder.enter(root, self._feeds)
        # For each value of the graph, the names that its tensors have in the trace.
        stored = {name: list(recorder.store(name, feed)) for name, feed in self._feeds.items()}
        for node in self._model.list_nodes():
            stored |= {name: list(recorder.store(name, values[name])) for name in node.outputs}
            step = Step(
                node.name,
                node.op_type,
                parent=0,
                inputs=[name for value in node.inputs for name in stored.get(value, ())],
                outputs=[name for value in node.outputs for name in stored[value]],
                weights=node.weights,
                weight_noise=node.quantization_error,
            )
            recorder.trace._steps.append(step)
        recorder.leave({name: values[name] for name in self._model.output_names})
        used = {dtypes.info(source.dtype).name for source in recorder.trace._members.values()}
        self.dtype = min(used & {"bfloat16", "float16"}, default="float32")
        return recorder.trace
