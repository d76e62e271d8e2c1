"""The released wheels that `paxml-exps setup` ports, pinned by hash."""

import dataclasses

LOCAL_LABEL = "exps1"


@dataclasses.dataclass(frozen=True)
class Upstream:
    name: str
    version: str
    sha256: tuple[str, ...]
    # True where the released wheel is one of our own dependencies, and so ours to replace.
    is_dependency: bool = False

    @property
    def ported_version(self) -> str:
        return f"{self.version}+{LOCAL_LABEL}"

    @property
    def requirement(self) -> str:
        hashes = " ".join(f"--hash=sha256:{digest}" for digest in self.sha256)
        return f"{self.name}=={self.version} {hashes}"


WHEELS = (
    Upstream(
        "paxml", "1.4.0", ("1ed1d84a13a35fa7547f9ba6100f036361f379e54e16bc28e40bb854ca01cb78",)
    ),
    Upstream(
        "praxis", "1.4.0", ("787bbc11d65e4a60a2240cc7ae78e56b81cbd99f88fd27da474c730fc8b3b2f3",)
    ),
    Upstream("t5", "0.9.4", ("53e40efdfc4d8f614cd8d38301e39d5c146f9d5fd66b6823d9c181b60370b2b5",)),
    Upstream(
        "lingvo",
        "0.14.2",
        (  # CPython 3.11, 3.12 and 3.13
            "b68550dbe15a72f6acdb6ec5633d0a24ed4e92f57435a7ddc208142906875b97",
            "e535339222308e62a8d677ac2d087c9028c77898e9dfc2157a0cf50db118ef59",
            "e00b1d84300f8e7a051ef84c06c76f70b595f82059642b99e5380b7afefd4247",
        ),
    ),
    Upstream(
        "optax-shampoo",
        "0.0.6",
        ("935bf236149365e6afbaef5de2384008c78cb5a7d2ac74b0c75181fadf14c6aa",),
    ),
    # Pax subclasses Orbax's internals, so the version cannot move.
    Upstream(
        "orbax-checkpoint",
        "0.5.9",
        ("75ccc929122a0511c3e1b5233233f26f2c7fbd1d0734459cf6cf9972447cf2cf",),
        is_dependency=True,
    ),
    Upstream(
        "psgd-jax",
        "0.2.9",
        ("6dc90c10818dd3b681baa9d790a89ec823c4c2f5ababc4dea6c2d1e4af515448",),
        is_dependency=True,
    ),
)
