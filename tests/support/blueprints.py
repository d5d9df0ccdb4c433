"""The keys and tensor shapes of each architecture, and of the variants that matter to a cut."""

from functools import partial

WINDOW = 8
EXPERTS = 4
CHOSEN = 2


class Blueprint:
    """A model's keys and tensor shapes. It starts as a Llama, and a variant edits it."""

    def __init__(self, layers, width, heads, kv_heads, head_size, feed_forward):
        self.architecture = "llama"
        self.tied = False
        self.width, self.heads, self.kv_heads = width, heads, kv_heads
        self.head_size, self.feed_forward = head_size, feed_forward
        self.keys = {
            "block_count": layers,
            "embedding_length": width,
            "feed_forward_length": feed_forward,
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": head_size,
            "rope.freq_base": 500.0,
        }
        self.shared = {}
        norms = {"attn_norm.weight": (width,), "ffn_norm.weight": (width,)}
        self.blocks = [
            norms | self.attention(head_size, kv_heads) | self.dense() for _ in range(layers)
        ]

    def attention(self, head_size, kv_heads):
        return {
            "attn_q.weight": (self.width, self.heads * head_size),
            "attn_k.weight": (self.width, kv_heads * head_size),
            "attn_v.weight": (self.width, kv_heads * head_size),
            "attn_output.weight": (self.heads * head_size, self.width),
        }

    def dense(self, suffix="", *count):
        return {
            f"ffn_gate{suffix}.weight": (self.width, self.feed_forward, *count),
            f"ffn_up{suffix}.weight": (self.width, self.feed_forward, *count),
            f"ffn_down{suffix}.weight": (self.feed_forward, self.width, *count),
        }

    def add(self, tensors, first=0):
        for block in self.blocks[first:]:
            block |= tensors

    def remove(self, names, first=0):
        for block in self.blocks[first:]:
            for name in names:
                del block[name]

    def add_norms(self, *names, size=None):
        self.add({f"{name}.weight": (size or self.width,) for name in names})

    def add_head_norms(self):
        self.add_norms("attn_q_norm", "attn_k_norm", size=self.head_size)

    def add_biases(self, *names):
        for block, name in ((block, name) for block in self.blocks for name in names):
            block[f"{name}.bias"] = block[f"{name}.weight"][1:]

    def rename_ffn_norm(self):
        self.remove(["ffn_norm.weight"])
        self.add_norms("post_attention_norm")

    def add_experts(self, first=0, *, shared=False, keep_dense=False):
        self.keys |= {
            "expert_count": EXPERTS,
            "expert_used_count": CHOSEN,
            "expert_feed_forward_length": self.feed_forward,
        }
        if not keep_dense:
            self.remove(self.dense(), first)
        router = {"ffn_gate_inp.weight": (self.width, EXPERTS)}
        self.add(router | self.dense("_exps", EXPERTS), first)
        if shared:
            self.keys["expert_shared_count"] = 1
            self.add(self.dense("_shexp"), first)

    def add_drafting_layer(self, like):
        self.keys |= {"block_count": len(self.blocks) + 1, "nextn_predict_layers": 1}
        drafting = {
            "nextn.eh_proj.weight": (2 * self.width, self.width),
            "nextn.enorm.weight": (self.width,),
            "nextn.hnorm.weight": (self.width,),
        }
        self.blocks.append(like | drafting)

    def add_yarn(self):
        self.keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 8,
        }


def llama3(plan):
    plan.shared["rope_freqs.weight"] = (plan.head_size // 2,)


def mistral3(plan):
    plan.architecture = "mistral3"
    plan.add_yarn()
    plan.keys["attention.temperature_scale"] = 0.5


def qwen2(plan):
    plan.architecture = "qwen2"
    plan.add_biases("attn_q", "attn_k", "attn_v")
    plan.shared["output.bias"] = (plan.keys["vocab_size"],)


def qwen3(plan, experts=False):
    plan.architecture = "qwen3moe" if experts else "qwen3"
    plan.tied = not experts
    plan.add_head_norms()
    if experts:
        plan.add_experts()


def qwen35(plan, experts=False):
    plan.architecture = "qwen35moe" if experts else "qwen35"
    width, state, groups, value_heads = plan.width, plan.head_size, plan.kv_heads, plan.heads
    inner, channels = state * value_heads, state * (2 * groups + value_heads)
    plan.keys |= {
        "rope.dimension_count": state // 2,
        "rope.dimension_sections": [state // 8, state // 16, state // 16, 0],
        "full_attention_interval": 3,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": value_heads,
        "ssm.group_count": groups,
    }
    plan.rename_ffn_norm()
    plan.add_head_norms()
    plan.add({"attn_q.weight": (width, 2 * inner)})
    if experts:
        plan.add_experts(shared=True)
        plan.add({"ffn_gate_inp_shexp.weight": (width,)})
    attending = dict(plan.blocks[0])
    for block in (block for index, block in enumerate(plan.blocks) if (index + 1) % 3):
        for name in ("q", "k", "v", "output", "q_norm", "k_norm"):
            del block[f"attn_{name}.weight"]
        block |= {
            "attn_qkv.weight": (width, channels),
            "attn_gate.weight": (width, inner),
            "ssm_conv1d.weight": (4, channels),
            "ssm_dt.bias": (value_heads,),
            "ssm_a": (value_heads,),
            "ssm_beta.weight": (width, value_heads),
            "ssm_alpha.weight": (width, value_heads),
            "ssm_norm.weight": (state,),
            "ssm_out.weight": (inner, width),
        }
    plan.add_drafting_layer(attending)


def gemma3(plan):
    plan.architecture = "gemma3"
    plan.tied = True
    plan.keys |= {"attention.sliding_window": WINDOW, "rope.freq_base_swa": 50.0}
    plan.add_head_norms()
    plan.add_norms("post_attention_norm", "post_ffw_norm")


def gemma4(plan, experts=False, shared=0, per_layer=0, period=3):
    """Full layers have wider and fewer heads, and use their keys as values."""
    gemma3(plan)
    plan.architecture = "gemma4"
    count, narrow, wide = len(plan.blocks), plan.head_size, 2 * plan.head_size
    sliding = [(index + 1) % period != 0 for index in range(count)]
    plan.keys |= {
        "attention.sliding_window_pattern": sliding,
        "attention.head_count_kv": [plan.kv_heads if flag else 1 for flag in sliding],
        "attention.shared_kv_layers": shared,
        "embedding_length_per_layer_input": per_layer,
        "final_logit_softcapping": 30.0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        plan.keys |= {key: wide, f"{key}_swa": narrow}
    plan.shared["rope_freqs.weight"] = (wide // 2,)
    plan.add({"layer_output_scale.weight": (1,)})
    for block in (block for block, flag in zip(plan.blocks, sliding, strict=True) if not flag):
        block |= plan.attention(wide, 1)
        block |= {"attn_q_norm.weight": (wide,), "attn_k_norm.weight": (wide,)}
        del block["attn_v.weight"]
    if experts:
        plan.add_experts(keep_dense=True)
        plan.add_norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        plan.add({"ffn_gate_inp.scale": (plan.width,), "ffn_down_exps.scale": (EXPERTS,)})
    if per_layer:
        plan.shared |= {
            "per_layer_token_embd.weight": (per_layer * count, plan.keys["vocab_size"]),
            "per_layer_model_proj.weight": (plan.width, per_layer * count),
            "per_layer_proj_norm.weight": (per_layer,),
        }
        plan.add({"inp_gate.weight": (plan.width, per_layer)})
        plan.add({"proj.weight": (per_layer, plan.width)})
        plan.add_norms("post_norm")


def without_a_cut(plan):
    """Every later layer reads the cache of one of the first two, so no cut is legal."""
    gemma4(plan, shared=len(plan.blocks) - 2, period=2)


def gpt_oss(plan):
    plan.architecture = "gpt-oss"
    plan.keys["attention.sliding_window"] = WINDOW
    plan.add_yarn()
    plan.rename_ffn_norm()
    plan.add_experts()
    plan.add({"attn_sinks.weight": (plan.heads,)})
    plan.add_biases("attn_q", "attn_k", "attn_v", "attn_output")
    plan.add_biases("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


def deepseek2(plan, lite=False, latent=True):
    plan.architecture = "deepseek2"
    width, heads, size = plan.width, plan.heads, plan.head_size
    rope, rank = size // 2, 2 * size
    plan.keys |= {
        "leading_dense_block_count": 2,
        "attention.kv_lora_rank": rank,
        "rope.dimension_count": rope,
        "expert_weights_scale": 2.0,
    }
    plan.add_experts(2, shared=True)
    plan.remove(["attn_q.weight", "attn_k.weight", "attn_v.weight"])
    plan.add({"attn_kv_a_mqa.weight": (width, rank + rope), "attn_kv_a_norm.weight": (rank,)})
    if lite:
        plan.keys["attention.q_lora_rank"] = None if len(plan.blocks) in (26, 27) else 0
        plan.add({"attn_q.weight": (width, heads * (size + rope))})
    else:
        plan.keys["attention.q_lora_rank"] = rank
        plan.add({"attn_q_a.weight": (width, rank), "attn_q_a_norm.weight": (rank,)})
        plan.add({"attn_q_b.weight": (rank, heads * (size + rope))})
    if latent:
        plan.keys |= {
            "attention.head_count_kv": 1,
            "attention.key_length": rank + rope,
            "attention.value_length": rank,
            "attention.key_length_mla": size + rope,
            "attention.value_length_mla": size,
        }
        plan.add({"attn_k_b.weight": (size, rank, heads), "attn_v_b.weight": (rank, size, heads)})
    else:
        plan.keys |= {"attention.head_count_kv": heads, "attention.key_length": size + rope}
        plan.add({"attn_kv_b.weight": (rank, heads * 2 * size)})


def glm4moe(plan):
    plan.architecture = "glm4moe"
    plan.keys |= {"leading_dense_block_count": 1, "rope.dimension_count": plan.head_size // 2}
    plan.rename_ffn_norm()
    plan.add_biases("attn_q", "attn_k", "attn_v")
    plan.add_experts(1, shared=True)
    plan.add({"exp_probs_b.bias": (EXPERTS,)}, 1)
    plan.add_drafting_layer(plan.blocks[-1])


def phi3(plan):
    plan.architecture = "phi3"
    plan.keys |= {
        "attention.sliding_window": WINDOW,
        "rope.scaling.original_context_length": 16,
        "rope.scaling.attn_factor": 1.2,
    }
    plan.shared |= {f"rope_factors_{n}.weight": (plan.head_size // 2,) for n in ("long", "short")}
    plan.remove(["attn_q.weight", "attn_k.weight", "attn_v.weight", "ffn_gate.weight"])
    plan.add({"attn_qkv.weight": (plan.width, (plan.heads + 2 * plan.kv_heads) * plan.head_size)})
    plan.add({"ffn_up.weight": (plan.width, 2 * plan.feed_forward)})


def granite(plan):
    plan.architecture = "granite"
    plan.tied = True
    plan.keys |= {
        "embedding_scale": 12.0,
        "residual_scale": 0.22,
        "attention.scale": 0.3,
        "logit_scale": 8.0,
    }


def smollm3(plan):
    plan.architecture = "smollm3"
    plan.tied = True


def internlm2(plan):
    plan.architecture = "internlm2"


VARIANTS = {
    "llama": lambda plan: None,
    "llama3": llama3,
    "mixtral": Blueprint.add_experts,
    "mistral3": mistral3,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3moe": partial(qwen3, experts=True),
    "qwen35": qwen35,
    "qwen35moe": partial(qwen35, experts=True),
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gemma4-moe": partial(gemma4, experts=True),
    "gemma4-shared": partial(gemma4, shared=3),
    "gemma4-small": partial(gemma4, shared=3, per_layer=16),
    "gpt-oss": gpt_oss,
    "deepseek2": deepseek2,
    "deepseek2-lite": partial(deepseek2, lite=True, latent=False),
    "glm4moe": glm4moe,
    "phi3": phi3,
    "granite": granite,
    "smollm3": smollm3,
    "internlm2": internlm2,
}
