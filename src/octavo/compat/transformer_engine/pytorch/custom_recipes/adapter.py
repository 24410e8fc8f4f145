"""A `CustomRecipe`'s quantisers, as one `octavo.torch.Quantizer`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from octavo.compat.transformer_engine._unsupported import refuse
from octavo.compat.transformer_engine.pytorch.quantization import QuantizerRole


class Adapter:
    """Asks the factory once for each of a layer's three tensors, and hands each quantiser its own results back."""

    def __init__(self, factory: Callable[..., Any], module_type: str, name: str) -> None:
        self.factory = factory
        self.quantizers = {
            role: factory(QuantizerRole(module_type, role, name)) for role in ("input", "weight", "grad_output")
        }
        for role, quantizer in self.quantizers.items():
            if not (hasattr(quantizer, "quantize") and hasattr(quantizer, "qgemm")):
                what = f"a {type(quantizer).__name__} from qfactory for {role!r}, without quantize and qgemm,"
                refuse(what, "mix built-in formats in an octavo.Recipe, and give that to autocast")

    def quantize(self, x: Tensor, *, role: Any, transposed: bool) -> tuple[Any, ...]:
        q = self.quantizers[role].quantize((x.mT if transposed else x).contiguous())
        return (q.data_t, q.scale_t, q, role) if transposed else (q.data, q.scale, q, role)

    def qgemm(self, *operands: Any, gemm_type: Any, qresult_x: Any, qresult_w: Any) -> Any:
        (x, role), (weight, _) = qresult_x.extras, qresult_w.extras
        return self.quantizers[role].qgemm(*operands, None, gemm_type=gemm_type, qresult_x=x, qresult_w=weight)
