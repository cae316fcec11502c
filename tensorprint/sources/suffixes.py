"""The file formats by suffix. This is separate from the readers, so that it is cheap to import."""

# suffix -> the module in `readers`, and its function
READERS = {
    ".npy": "npy.read", ".npz": "npz.read", ".safetensors": "safetensors.read",
    ".json": "shards.read_index", ".pt": "torch.read", ".pth": "torch.read",
    ".ckpt": "torch.read", ".gguf": "gguf.read", ".onnx": "onnx.read_model",
    ".pb": "onnx.read_message", ".h5": "hdf5.read", ".hdf5": "hdf5.read", ".zarr": "zarr.read",
}  # fmt: skip
RAW = (".bin", ".raw", ".dat", ".dump")
TEXT = (".txt", ".log", ".csv", ".tsv")  # Other text files are recognised by their contents.
TENSOR_FILES = (*READERS, *RAW, *TEXT)
STANDARD_INPUT = "-"
