"""A kernel as a value: which template it instantiates, and how it is launched."""

from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent / "kernels"


class Kernel(NamedTuple):
    """`type` is a C++ struct, declared in `header`, with `Arguments` and `static void run(const Arguments&)`."""

    name: str
    header: str
    type: str
    threads: int
    ctas_per_sm: int = 1
    cluster: int = 1
    shared_bytes: int = 0

    def source(self) -> str:
        cluster = f"__cluster_dims__({self.cluster}, 1, 1)" if self.cluster > 1 else ""
        fits = f"static_assert(Body::SHARED_BYTES <= {self.shared_bytes});" if self.shared_bytes else ""
        return (
            f'#include "{self.header}"\n'
            f"using Body = {self.type};\n{fits}\n"
            f'extern "C" __global__ void __launch_bounds__({self.threads}, {self.ctas_per_sm}) {cluster}\n'
            f"{self.name}(const __grid_constant__ Body::Arguments arguments) {{ Body::run(arguments); }}\n"
        )


def template(name: str, *parameters: str | int | bool) -> str:
    """Spell a C++ template's instance."""
    return f"{name}<{', '.join(str(p).lower() if isinstance(p, bool) else str(p) for p in parameters)}>"
