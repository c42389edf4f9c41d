"""The settings that say where a run happens. Beyond rounding, none changes what it computes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(kw_only=True)
class Machine:
    device: str = "auto"  # or "cpu", "mps", "cuda", "cuda:1"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the matrix products
    compile: bool = False  # use torch.compile
    cuda_graph: bool = False  # replay the forward and backward passes as CUDA graphs
    # more devices and less memory: see docs/scaling.md
    zero_stage: Literal[0, 1, 2, 3] = 0  # under torchrun, shard state (1), gradients, weights (3)
    master_weights: bool = False  # bf16 weights, with fp32 copies for the optimizer
    first_moment_dtype: Literal["float32", "bfloat16", "float8"] = "float32"  # of the momentum
    second_moment_dtype: Literal["float32", "bfloat16"] = "float32"  # of AdamW's squares
    offload: Literal["none", "first", "second", "both"] = "none"  # moments kept in host memory
    activation_checkpointing: bool = False  # run each block again instead of keeping its results
