"""What `convert` reports, and the rules that it has in every framework."""

from typing import NamedTuple

# The least in * out / (in + out) that gains: a GEMM's work over what must be quantised for it, for each token.
# On an H100, layers of 512 lose at any token count, and those of 1,024 gain.
LEAST_WIDTH = 768
# The same for attention's output in a fused block. On an H200, a step gains 1.5% from those of 683.
LEAST_OUTPUT_WIDTH = 640
# The share of a model's weights that `convert` does not pass over in silence.
NOTABLE = 0.1
# Parameters of one name and one class of module count as large if together they are this share of the weights.
LARGE = 0.01
HEADS = {"lm_head", "head", "output", "output_layer", "embed_out", "classifier", "score", "qa_outputs"}
GATES = {"gate", "wg", "shared_gate", "shared_expert_gate"}
ROLES = ROUTER, HEAD, ADAPTER = "it is a router", "it is the output head", "it is an adapter"
REFUSED = "the filter refuses it"


class Decision(NamedTuple):
    """What `convert` does with one module, and why."""

    name: str
    converted: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.name or '(the model)'}: {'converted' if self.converted else 'left alone'}, {self.reason}"


class Note(Decision):
    """A decision about a module that is no layer. It follows no recipe itself, so `converted` is false."""

    def __str__(self) -> str:
        return f"{self.name or '(the model)'}: {self.reason}"
