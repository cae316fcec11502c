"""The file formats by suffix. Kept apart from the readers, so that it costs no import."""

# suffix -> the module in `readers`, and its function
READERS = {
    ".npy": "npy.read", ".npz": "npz.read", ".safetensors": "safetensors.read",
    ".json": "shards.read_index", ".pt": "torch.read", ".pth": "torch.read",
    ".ckpt": "torch.read", ".gguf": "gguf.read", ".onnx": "onnx.read_model",
    ".pb": "onnx.read_message", ".h5": "hdf5.read", ".hdf5": "hdf5.read", ".zarr": "zarr.read",
}  # fmt: skip
RAW = (".bin", ".raw", ".dat", ".dump")
TEXT = (".txt", ".log", ".csv", ".tsv")  # Text under any other name is told by what it holds.
TENSOR_FILES = (*READERS, *RAW, *TEXT)
STANDARD_INPUT = "-"
