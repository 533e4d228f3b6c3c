"""Change the files of a checkpoint or a bundle in place."""

import json
from contextlib import contextmanager

from safetensors.torch import load_file, save_file

from kiln.core.bundle.manifest import read_manifest
from kiln.core.disk.files import file_sha256


def all_tensors(folder):
    return {name: tensor.clone() for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


@contextmanager
def editing_tensors(folder):
    tensors = all_tensors(folder)
    yield tensors
    for stale in [*folder.glob("*.safetensors"), *folder.glob("*.index.json")]:
        stale.unlink()
    save_file(
        {name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


@contextmanager
def editing_json(path):
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


def reseal(bundle):
    """Make the manifest's hashes match the files again, as if Kiln had written them so."""
    manifest = read_manifest(bundle)
    manifest.model_copy(update={"files": {name: file_sha256(bundle / name) for name in manifest.files}}).write(bundle)
