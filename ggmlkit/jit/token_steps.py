"""The kernels of the ops that treat each token by itself."""

from ..graph import ops
from .compiler.routines import Emitter
from .kernels import experts, routing, runs, steps

# Each op's step, and the fields of the node that follow the buffers among its arguments.
TOKEN_STEPS: dict[type[ops.Node], tuple[Emitter, tuple[str, ...]]] = {
    ops.AddPositions: (steps.add_positions, ("table",)),
    ops.Bias: (steps.add_bias, ("bias",)),
    ops.Gain: (steps.multiply_by_gain, ("gain",)),
    ops.Slice: (steps.columns, ("start", "count")),
    ops.RmsNorm: (steps.rms_norm, ("gains", "eps")),
    ops.ClipLength: (steps.clip_length, ("size", "limit")),
    ops.LayerNorm: (steps.layer_norm, ("gain", "bias", "eps")),
    ops.Rope: (steps.rope, ("head_size", "halves")),
    ops.Scale: (steps.scale, ("factor",)),
    ops.Temperature: (steps.temperature, ("strength", "period", "lead")),
    ops.SmoothTemperature: (steps.smooth_temperature, ("strength", "floor")),
    ops.Times: (steps.times, ()),
    ops.Constant: (steps.constant, ("row",)),
    ops.Clamp: (steps.clamp, ("low", "high")),
    ops.Gelu: (steps.gelu, ("exact",)),
    ops.GeGlu: (steps.geglu, ("exact",)),
    ops.Mix: (steps.mix, ("x_share", "y_share")),
    ops.SwiGlu: (steps.swiglu, ()),
    ops.ClampedSwiGlu: (steps.clamped_swiglu, ("slope", "limit")),
    ops.Gate: (steps.sigmoid_gate, ("shared",)),
    ops.Route: (
        routing.route,
        ("normalised", "gains", "sigmoid", "biases", "groups", "used_groups"),
    ),
    ops.Deal: (experts.deal, ()),
    ops.ExpertBias: (experts.add_biases, ("biases",)),
    ops.ExpertGain: (experts.multiply_by_gains, ("gains",)),
    ops.Combine: (experts.combine, ()),
    ops.ReluSquared: (steps.relu_squared, ()),
    ops.GatedAdd: (steps.gated_add, ("gates", "gain")),
    ops.SoftCap: (steps.soft_cap, ("cap",)),
    ops.Join: (runs.join, ("runs",)),
    ops.Repeat: (runs.repeat, ("runs",)),
    ops.SumOfRuns: (runs.sum_of_runs, ("runs",)),
    ops.GatedCopies: (runs.gated_copies, ()),
    ops.Agreement: (runs.agreement, ("runs",)),
    ops.Pool: (runs.pool, ("query",)),
    ops.Outputs: (steps.outputs, ()),
}
