"""The benchmark's workloads and contenders, as data."""

from dataclasses import dataclass

from octavo.cli.bench import configs

# The recipe of octavo-fast, since fast accumulation takes effect only with scales that span a whole axis.
FAST = "fp8_row"
DEFAULT = "fp8_block"
# A contender on lists has this suffix, and is set beside its twin without, which goes by the name PACKED.
LISTED, PACKED = "list", "packed"


def label(recipe: str, form: str = "") -> str:
    """Return the name of the contender that runs a recipe in some form."""
    return "-".join(filter(None, ("octavo", "" if recipe == DEFAULT else recipe, form)))


@dataclass(frozen=True)
class Workload:
    """One problem. Geometric means are taken over the workloads of one `family`."""

    name: str
    sizes: tuple[int, ...]
    family: str
    op: str = ""
    config: str = ""  # of a whole model, as JSON
    tasks: tuple[str, ...] = ()  # that it runs, if not all
    # If any, the model fills the card: only these contenders are timed, and those in BF16 recompute each layer.
    fitting: tuple[str, ...] = ()

    @classmethod
    def of(cls, *sizes: int, family: str = "standard") -> "Workload":
        return cls("x".join(map(str, sizes)), sizes, family)


@dataclass(frozen=True)
class Suite:
    """One subcommand. Each task is a table; `rivals` are the contenders that get a column of ratios.

    `recipes` says what `--recipe` adds, and `beside` are the contenders that then run by default. A `sustained` suite
    is timed by the wall clock over many steps, and the others a call at a time.
    """

    summary: str
    dimensions: str
    workloads: tuple[Workload, ...]
    tasks: dict[str, str]
    contenders: tuple[str, ...]
    rivals: tuple[str, ...]
    metrics: tuple[str, ...]
    beside: tuple[str, ...]
    recipes: str = ""
    rate: str = "tflops"
    on_request: tuple[str, ...] = ()
    repeats: int = 21
    sustained: bool = False


def _model(name: str, sizes: tuple[int, ...], config: str, *tasks: str) -> Workload:
    return Workload(name, sizes, "standard", config=config, tasks=("step", *tasks))


def _whole(name: str, sizes: tuple[int, ...], config: str, task: str, *fitting: str) -> Workload:
    return Workload(name, sizes, "whole models", config=config, tasks=(task,), fitting=fitting)


SUITES = {
    "gemm": Suite(
        summary="dense GEMM on operands already quantised",
        dimensions="M,N,K",
        workloads=(
            Workload.of(8192, 8192, 8192, family="large"),
            Workload.of(16384, 4096, 4096, family="large"),
            Workload.of(4096, 7168, 2048, family="large"),
            Workload.of(4096, 4096, 7168, family="large"),
            Workload.of(8192, 28672, 4096, family="large"),
            Workload.of(32768, 2048, 768, family="short K"),
            Workload.of(128, 7168, 7168, family="few rows"),
            Workload.of(16, 7168, 7168, family="few rows"),
        ),
        tasks={"forward": "Dense GEMM, BF16 out"},
        contenders=("cublas-bf16", "cublas-fp8", "deepgemm", "octavo"),
        on_request=("octavo-fast",),
        rivals=("cublas-bf16", "cublas-fp8", "deepgemm"),
        beside=("cublas-bf16",),
        recipes="octavo-NAME multiplies ready operands, octavo-NAME-fold first folds MX operands into fp8_block, and "
        "with few rows octavo-NAME-bf16 leaves the activations in BF16",
        metrics=("accumulation_error",),
    ),
    "grouped": Suite(
        summary="grouped GEMM and its weight gradient, on operands already quantised",
        dimensions="GROUPS,MEAN_ROWS,N,K",
        workloads=(
            Workload.of(8, 4096, 4096, 7168),
            Workload.of(8, 4096, 7168, 2048),
            Workload.of(128, 1024, 1536, 2048),
            Workload.of(128, 1024, 2048, 768),
            Workload.of(64, 256, 2048, 2048),
        ),
        tasks={
            "forward": "Grouped GEMM, forward",
            "wgrad": "Grouped weight gradient, BF16 out",
            "wgrad-fp32": "Grouped weight gradient, added into fp32; torch-bf16 can only write BF16",
        },
        contenders=("torch-bf16", "deepgemm", "octavo"),
        on_request=("octavo-fast",),
        rivals=("torch-bf16", "deepgemm"),
        beside=("torch-bf16",),
        recipes="octavo-NAME is packed, and octavo-NAME-list has a list of weights or of weight gradients",
        metrics=("accumulation_error",),
    ),
    "linear": Suite(
        summary="a linear layer's forward and backward, not compiled",
        dimensions="TOKENS,IN,OUT",
        workloads=(
            Workload.of(16384, 4096, 4096),
            Workload.of(8192, 4096, 28672),
            Workload.of(4096, 2048, 2048),
            Workload.of(256, 256, 256, family="host time"),
        ),
        tasks={"step": "Linear layer, forward and backward, device time"},
        contenders=("torch-bf16", "octavo", "octavo-changing"),
        on_request=("octavo-fast",),
        rivals=("torch-bf16",),
        beside=("torch-bf16",),
        recipes="octavo-NAME is ot.Linear in that recipe",
        metrics=("host_us", "host_ratio", "held_mib", "peak_mib"),
    ),
    "moe": Suite(
        summary="a layer of SwiGLU experts, forward and backward, against compiled BF16 PyTorch",
        dimensions="TOKENS,HIDDEN,WIDTH,EXPERTS,TOP_K",
        workloads=(
            Workload("qwen3-30b", (16384, 2048, 768, 128, 8), "standard"),
            Workload("deepseek-v3", (16384, 7168, 2048, 16, 2), "standard"),
            Workload("mixtral", (8192, 4096, 14336, 8, 2), "standard"),
            Workload("gpt-oss-20b", (16384, 2880, 2880, 32, 4), "standard"),
            Workload.of(256, 256, 128, 8, 2, family="host time"),
        ),
        tasks={"step": "MoE experts, forward and backward, sustained wall clock"},
        contenders=("baseline", "octavo", "octavo-cached", "octavo-skewed", "octavo-changing"),
        on_request=("octavo-fast", "octavo-parallel"),
        rivals=("baseline", "octavo"),
        beside=("baseline", "octavo"),
        recipes="octavo-NAME is ot.Experts in that recipe",
        metrics=("host_us", "held_mib", "held_ratio", "peak_mib", "peak_excess"),
        repeats=5,
        sustained=True,
    ),
    "layer": Suite(
        summary="a transformer block, forward and backward, against compiled BF16 PyTorch; one expert means dense",
        dimensions="BATCH,LENGTH,HIDDEN,HEADS,KV_HEADS,HEAD_SIZE,WIDTH,EXPERTS,TOP_K",
        workloads=(
            Workload("llama3-8b", (4, 4096, 4096, 32, 8, 128, 14336, 1, 1), "dense"),
            Workload("qwen3-30b", (4, 4096, 2048, 32, 4, 128, 768, 128, 8), "experts"),
        ),
        tasks={"step": "Transformer block, forward and backward, sustained wall clock"},
        contenders=("baseline", "octavo", "octavo-cached"),
        rivals=("baseline",),
        beside=("baseline", "octavo"),
        recipes="octavo-NAME is ot.TransformerLayer in that recipe",
        metrics=("host_us", "held_mib", "held_ratio", "peak_mib"),
        repeats=5,
        sustained=True,
    ),
    "step": Suite(
        summary="whole training steps of transformers models: eager, compiled in BF16, and after convert",
        dimensions="BATCH,LENGTH,LAYERS",
        workloads=(
            _model("qwen3-30b/12", (4, 4096, 4), configs.QWEN3_30B_TWELFTH, "lora", "decode"),
            _model("llama3-8b/4", (4, 4096, 8), configs.LLAMA3_8B_QUARTER, "lora", "packed", "decode", "fsdp"),
            _model("qwen3-1.7b", (2, 4096, 28), configs.QWEN3_1_7B, "packed", "short"),
            _model("qwen3-0.6b", (2, 4096, 28), configs.QWEN3_0_6B),
            _whole("llama3-8b", (2, 4096, 32), configs.LLAMA3_8B, "step", "baseline", "octavo-8bit"),
            _whole("qwen3-30b", (1, 4096, 48), configs.QWEN3_30B, "lora", "octavo-packed"),
        ),
        tasks={
            "step": "Forward, backward, clipping and AdamW: PyTorch's fused one, or Octavo's with 8-bit state",
            "lora": "The same for PEFT's adapters of rank 16 on all layers; octavo-packed holds the rest in FP8",
            "packed": "The same tokens as one row of documents, told apart by position_ids",
            "short": "Steps on sequences of about 420 tokens, a new length each time",
            "decode": "Generating 16 tokens for each of 8 prompts",
            "fsdp": "The first step again, with each layer under FSDP2 on one rank",
        },
        contenders=("eager", "baseline", "octavo", "octavo-8bit", "octavo-packed"),
        rivals=("eager", "baseline"),
        beside=("baseline", "octavo"),
        recipes="octavo-NAME is converted to that recipe",
        rate="tokens_per_s",
        metrics=("loss_error", "peak_gib", "peak_ratio"),
        repeats=3,
        sustained=True,
    ),
    "attention": Suite(
        summary="causal attention on Octavo's Hopper kernels, against cuDNN and PyTorch's flash",
        dimensions="BATCH,LENGTH,HEADS,KV_HEADS,HEAD_SIZE",
        workloads=(Workload.of(4, 4096, 32, 8, 128), Workload.of(2, 4096, 16, 8, 128)),
        tasks={
            "step": "Attention, forward and backward, sustained wall clock",
            "forward": "Forward alone",
            "packed": "Forward and backward on the same tokens as documents of 100 to 3,000",
        },
        contenders=("cudnn", "flash", "octavo", "octavo-ordered", "octavo-8bit", "octavo-fp8-out", "octavo-then-fp8"),
        rivals=("cudnn", "flash"),
        beside=("flash",),
        metrics=("host_us", "held_mib", "peak_mib"),
        repeats=5,
        sustained=True,
    ),
    "quantize": Suite(
        summary="quantising a BF16 matrix, against a copy of it",
        dimensions="ROWS,COLUMNS",
        workloads=(Workload.of(16384, 4096),),
        tasks={"rows": "Quantise along each row", "columns": "Quantise along each column"},
        contenders=("copy",),
        rivals=(),
        beside=("copy",),
        rate="tbps",
        metrics=("copy_share", "copy_share_with_amax"),
    ),
    "ops": Suite(
        summary="the memory-bound ops, against a copy and against their references under torch.compile",
        dimensions="TOKENS,WIDTH",
        workloads=(Workload.of(16384, 4096),),
        tasks={"forward": "Forward, saving what backward needs", "backward": "Backward"},
        contenders=("compiled", "octavo"),
        on_request=("eager",),
        rivals=("compiled", "eager"),
        beside=("compiled",),
        rate="tbps",
        metrics=("copy_share",),
    ),
}
