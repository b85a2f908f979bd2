"""Save and load a small public model with `write_tree` and `read_tree`, and with safetensors."""

import shutil
import tempfile
from pathlib import Path

import ml_dtypes
import safetensors.numpy
from huggingface_hub import hf_hub_download

import codecjar as cj

from harness import parse_options, print_row, time_interleaved

CODEC_LISTS = {
    "codecjar, no compressor": [],
    "codecjar, Blosc zstd 1 + CRC32C": [cj.Blosc("zstd", clevel=1), cj.CRC32C()],
}


def measure(folder, weights, rounds):
    """Yield each contestant's name, its stored megabytes, and its milliseconds to save and to load."""
    file = folder / "safetensors" / "model.safetensors"
    saves = {"safetensors": lambda: safetensors.numpy.save_file(weights, file)}
    loads = {"safetensors": lambda: safetensors.numpy.load_file(file)}
    for name, codecs in CODEC_LISTS.items():
        path = folder / name
        saves[name] = lambda path=path, codecs=codecs: cj.write_tree(cj.open_group(path), weights, codecs)
        loads[name] = lambda path=path: cj.read_tree(cj.open_group(path, mode="r"))

    def empty_folder(name):
        shutil.rmtree(folder / name, ignore_errors=True)
        (folder / name).mkdir()

    save_times = time_interleaved(saves, rounds, min_seconds=0, before=empty_folder)
    load_times = time_interleaved(loads, rounds, min_seconds=0)
    for name, load in loads.items():
        loaded = load()
        assert all(loaded[key].tobytes() == values.tobytes() for key, values in weights.items())
        size = sum(path.stat().st_size for path in (folder / name).rglob("*") if path.is_file())
        yield name, f"{size / 1e6:.1f}", f"{1000 * save_times[name]:.0f}", f"{1000 * load_times[name]:.0f}"


def main():
    args = parse_options(__doc__, model={"default": "sentence-transformers/all-MiniLM-L6-v2"})
    published = safetensors.numpy.load_file(hf_hub_download(args.model, "model.safetensors"))
    print_row("Weights", "Stored by", "MB", "Save, ms", "Load, ms", header=True)
    for name, dtype in ("float32", "float32"), ("bfloat16", ml_dtypes.bfloat16):
        weights = {
            key: values.astype(dtype) if values.dtype.kind == "f" else values
            for key, values in published.items()
        }
        with tempfile.TemporaryDirectory() as folder:
            for row in measure(Path(folder), weights, args.rounds):
                print_row(name, *row)


if __name__ == "__main__":
    main()
