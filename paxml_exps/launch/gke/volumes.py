"""The claims that a run's pods mount, and what each kind of volume asks of a pod."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

Object = dict[str, Any]  # a Kubernetes object, or a part of one, as kubectl reads and writes it

GCSFUSE = "gcsfuse"
# GKE adds the container that serves such a volume only to a pod with these. They are XPK's.
ANNOTATIONS = {
    GCSFUSE: {
        "gke-gcsfuse/volumes": "true",
        "gke-gcsfuse/cpu-limit": "0",
        "gke-gcsfuse/memory-limit": "0",
        "gke-gcsfuse/ephemeral-storage-limit": "0",
    },
    "parallelstore": {"gke-parallelstore/volumes": "true"},
}
_OF_GKE = ".csi.storage.gke.io"  # after the kind, in the name of its driver


@dataclasses.dataclass(frozen=True)
class Volume:
    kind: str
    address: str = "gs://BUCKET"  # of what Cloud Storage FUSE shows

    @classmethod
    def of_driver(cls, driver: str) -> "Volume":
        return cls(driver.removesuffix(_OF_GKE))

    @classmethod
    def described_by(cls, spec: Object) -> "Volume":
        """Reads the `spec` of a PersistentVolume."""
        csi = spec.get("csi", {})
        if (volume := cls.of_driver(csi.get("driver", ""))).kind != GCSFUSE:
            return volume
        bucket = csi["volumeHandle"].partition(":")[0]
        options = [
            *spec.get("mountOptions", ()),
            csi.get("volumeAttributes", {}).get("mountOptions", ""),
        ]
        folders = re.findall(r"(?:^|,)\s*only-dir[=:]/*([^,]*)", ",".join(options))
        if bucket == "_":  # which has a folder for each bucket
            return cls(GCSFUSE, "gs:/")
        return cls(GCSFUSE, "/".join([f"gs://{bucket}", *folders[-1:]]).rstrip("/"))


def annotations_for(volumes: Iterable[Volume]) -> dict[str, str]:
    kinds = {volume.kind for volume in volumes}
    return {k: v for kind in ANNOTATIONS if kind in kinds for k, v in ANNOTATIONS[kind].items()}
