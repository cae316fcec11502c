"""`check_port` and `compare_traces` on ports with planted bugs, and `--by-value` on a Q8_0 GGUF."""

import collections
import itertools
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

import tensorprint as tp
from benchmarks import llama_port
from benchmarks.small_ports import NEWEST, PORTS
from benchmarks.timing import COMMAND, report, seconds
from tensorprint.harness import check_port, compare_traces, record

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Whoever ports a model writes the same script: hooks, a map of names, and a tuned tolerance."


def traced(model, ids, calls=1):
    with torch.no_grad(), record(model) as trace:
        for nth in range(calls):
            model(ids + nth)
    return trace


def write_gguf(path, weights, config):
    """As llama.cpp's converter would, in Q8_0. It returns the names that it changed."""
    writer, kind = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType.Q8_0
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    names = {table.get_name(name, try_suffixes=(".weight",)): name for name in weights}
    for new, old in names.items():
        values = np.asarray(weights[old]).astype(np.float32)
        if heads := {
            "q_proj": config.num_attention_heads,
            "k_proj": config.num_key_value_heads,
        }.get(old.split(".")[-2]):
            values = (
                values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
            )
        if values.ndim == 2:
            writer.add_tensor(new, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(new, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return names


def recorded(port, reference, inputs):
    """Judge a port as `check_port` does, but from one recording of each model."""
    traces = []
    for model in (port, reference):
        weight = next(x for x in model.parameters() if x.is_floating_point())
        with torch.no_grad(), record(model) as trace:
            model(*(x.to(weight if x.is_floating_point() else weight.device) for x in inputs))
        traces.append(trace)
    return compare_traces(*traces)


def score(title, ports):
    """Each bug and each correct port, against its reference in float32."""
    for judge, dtype in itertools.product((check_port, recorded), (torch.float32, torch.bfloat16)):
        counts = collections.Counter()
        for port in ports:
            reference, inputs = port.make_reference(), port.make_inputs()
            counts["correct ports pass"] += judge(
                port.make_port(reference, None).to(dtype), reference, inputs
            ).ok
            for name, bug in port.bugs.items():
                result = judge(port.make_port(reference, name).to(dtype), reference, inputs)
                counts.update(
                    bugs=1, caught=int(not result.ok), located=int(result.culprit == bug.culprit)
                )
        print(f"{title}, {judge.__name__}, {dtype}: {len(ports)} ports, {dict(counts)}")


def main() -> None:
    score("newest", [PORTS[name] for name in NEWEST])
    score("older", [port for name, port in PORTS.items() if name not in NEWEST])
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32
    ).eval()
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    expected = traced(reference, ids)
    judges = {
        "check_port": lambda port: check_port(port, reference, [ids]),
        "recordings": lambda port: compare_traces(traced(port, ids), expected),
    }
    for name, dtype in itertools.product(judges, (torch.float32, torch.bfloat16)):
        results = {
            bug: judges[name](llama_port.build(reference, bug, dtype))
            for bug in (None, *llama_port.BUGS)
        }
        missed = [
            bug
            for bug in llama_port.BUGS
            if results[bug].culprit != llama_port.culprit(bug, reference)
        ]
        print(
            f"SmolLM2, {name}, {dtype}: the correct port is ok: {results[None].ok}; missed {missed}"
        )
    port = llama_port.build(reference, None, torch.bfloat16)
    report(
        "check_port",
        seconds(lambda: check_port(port, reference, [ids])),
        recording_and_comparing=seconds(
            lambda: compare_traces(traced(port, ids), traced(reference, ids))
        ),
    )
    short, long = ([traced(model, ids, calls) for model in (port, reference)] for calls in (1, 10))
    report(
        "compare_traces, one call of each",
        seconds(lambda: compare_traces(*short)),
        ten_calls=seconds(lambda: compare_traces(*long)),
    )
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "q8.gguf")
        names = write_gguf(path, tp.load(folder), reference.config)

        def timed(*flags):
            words = [*COMMAND, "diff", path, folder, *flags]
            print(f"  status {subprocess.run(words, capture_output=True).returncode}")
            return seconds(lambda: subprocess.run(words, capture_output=True))

        renames = [f"--rename={new}={old}" for new, old in names.items()]
        report(
            "diff --by-value",
            timed("--by-value"),
            by_name=timed("--ignore-dtype", "--atol=99", *renames),
        )
