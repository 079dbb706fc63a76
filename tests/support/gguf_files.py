"""Writing GGUF files with the `gguf` package."""

import json

import gguf
import numpy as np
import published

STORED = published.STORED / "gguf"


def expected_of(name):
    return json.loads((STORED / f"{name}.json").read_text())


def read(path):
    """The metadata, and each tensor's data with its type."""
    reader = gguf.GGUFReader(path)
    metadata = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    return metadata, {t.name: (np.array(t.data), t.tensor_type) for t in reader.tensors}


def write(path, metadata, tensors):
    """Whatever is None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (data, kind) in ((name, each) for name, each in tensors.items() if each):
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, num_rows, width, size=0.05):
    """Random bytes, since the package writes no K-quants. Its weights are of about this size."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng(kind.value + num_rows)
    blocks = generator.integers(
        256, size=(num_rows * width // block_size, block_bytes), dtype=np.uint8
    )
    if kind.name == "MXFP4":
        blocks[:, 0] = 120 + blocks[:, 0] % 3
    else:
        places = {"Q2_K": [40, 41], "Q3_K": [54], "Q6_K": [104]}.get(kind.name, [0])
        places += [1] * (kind.name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K"))
        halves = blocks.view(np.float16)
        halves[:, places] = generator.uniform(-1, 1, (len(blocks), len(places)))
        halves[:, places] *= size / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(num_rows, -1), kind
