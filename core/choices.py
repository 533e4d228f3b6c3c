"""The names a user chooses among. Free of heavy imports, so that `kiln --help` can list them."""

from typing import Literal

Target = Literal["gaudi2", "gaudi3"]
Effort = Literal["standard", "thorough"]
WeightFormatName = Literal["fp8", "int4"]
KvCache = Literal["fp8", "bf16"]
ServingBackend = Literal["hpu", "emulated", "cpu"]
Backend = Literal[ServingBackend, "simulated"]
ExportBackend = Literal["hpu", "emulated"]
BackendChoice = Literal["auto", Backend]
ServingChoice = Literal["auto", ServingBackend]
DeviceChoice = Literal["auto", "hpu", "cuda", "cpu"]
Until = Literal["plan", "measure", "prepare", "gate"]
Precision = Literal["auto", "bf16", "float32"]
Profile = Literal["auto", "full", "quick"]
LogprobsChoice = Literal["auto", "safe", "none"]
Route = Literal["prepared", "inc"]
Verdict = Literal["pass", "fail", "inconclusive"]
NewModel = Literal["wait", "promote"]
IncOption = Literal["const_scales", "use_qdq", "recalc_scales", "ignore_modules_wo_measures"]
# What each puts into a QUANT_CONFIG.
INC_OPTIONS: dict[IncOption, tuple[str, str | bool]] = {
    "const_scales": ("scale_format", "CONST"),
    "use_qdq": ("use_qdq", True),
    "recalc_scales": ("recalc_scales", True),
    "ignore_modules_wo_measures": ("ignore_modules_wo_measures", True),
}
ScaleMethodName = Literal[
    "unit_scale",
    "hw_aligned_single_scale",
    "maxabs_hw",
    "maxabs_pow2",
    "maxabs_arbitrary",
    "maxabs_hw_opt_weight",
    "maxabs_pow2_opt_weight",
    "act_maxabs_hw_weights_pcs_maxabs_pow2",
    "act_maxabs_pow2_weights_pcs_maxabs_pow2",
    "act_maxabs_hw_weights_pcs_opt_pow2",
    "act_maxabs_pow2_weights_pcs_opt_pow2",
    "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw",
    "maxabs_pcs_pow2",
]
