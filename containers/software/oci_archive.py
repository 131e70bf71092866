"""Pack a root folder as an OCI image archive of one layer: oci_archive.py ROOT ARCHIVE."""

import hashlib
import json
import platform
import subprocess
import sys
import tempfile
from pathlib import Path


def add_blob(layout: Path, kind: str, content: bytes) -> dict[str, object]:
    digest = hashlib.sha256(content).hexdigest()
    (layout / "blobs/sha256" / digest).write_bytes(content)
    media_type = f"application/vnd.oci.image.{kind}"
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(content)}


def write_layout(layout: Path, root: str) -> None:
    (layout / "blobs/sha256").mkdir(parents=True)
    files = subprocess.check_output(["tar", "-C", root, "-c", "."])
    packed = subprocess.check_output(["gzip", "-1"], input=files)
    config = {
        "os": "linux",
        "architecture": "arm64" if platform.machine() == "aarch64" else "amd64",
        "config": {"Env": ["PATH=/opt/python/bin:/usr/local/bin:/usr/bin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(files).hexdigest()}"]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": add_blob(layout, "config.v1+json", json.dumps(config).encode()),
        "layers": [add_blob(layout, "layer.v1.tar+gzip", packed)],
    }
    entry = add_blob(layout, "manifest.v1+json", json.dumps(manifest).encode())
    (layout / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
    (layout / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))


if __name__ == "__main__":
    root, archive = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        write_layout(Path(folder), root)
        parts = ["oci-layout", "index.json", "blobs"]
        subprocess.check_call(["tar", "-C", folder, "-cf", archive, *parts])
