"""GGUF files for tests, from the gguf package's writer."""

import gguf


def written(path, tensors, metadata=None, architecture="llama", **options):
    """A tensor is an array, or the bytes of blocks and the name of their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
