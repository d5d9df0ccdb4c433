// Writes one model at a time with the functions of llama.cpp's generator of random models.
//
//   generator                                   lists the models that llama.cpp's would write
//   generator ARCHITECTURE dense|moe LAYERS PATH

#define main generator_main
#include "tests/test-llama-archs.cpp"
#undef main

// The generator fills tensors from a pool of 16M numbers, which takes seconds to make. This one is
// smaller, and a prime, so that no two rows or experts of a tensor are alike.
static const size_t POOL_VALUES = 500009;
static const float DEVIATION = 0.1f;

static void list_models() {
    for (llm_arch arch : llama_arch_all()) {
        bool drafts = arch == LLM_ARCH_EAGLE3 || arch == LLM_ARCH_DFLASH ||
                      arch == LLM_ARCH_GEMMA4_ASSISTANT;
        if (drafts || !arch_supported(arch) || !llama_arch_supports_save(arch)) continue;
        if (!moe_mandatory(arch)) printf("%s-dense\n", llama_arch_name(arch));
        if (moe_implemented(arch)) printf("%s-moe\n", llama_arch_name(arch));
    }
}

// The generator leaves RWKV out, and lacks these settings of it.
static void add_rwkv7_keys(gguf_context * header) {
    gguf_set_val_u32(header, "rwkv7.token_shift_count", 2);
    gguf_set_val_u32(header, "rwkv7.wkv.head_size", 64);
    for (std::string name : {"decay", "iclr", "value_residual_mix", "gate"}) {
        gguf_set_val_u32(header, ("rwkv7.attention." + name + "_lora_rank").c_str(), 32);
    }
}

int main(int count, char ** arguments) {
    if (count != 5) {
        list_models();
        return 0;
    }
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, DEVIATION);
    while (g_normal_pool.size() < POOL_VALUES) g_normal_pool.push_back(normal(random));

    llama_backend_init();
    llm_arch arch = llama_arch_from_string(arguments[1]);
    auto header = get_gguf_ctx(arch, std::string(arguments[2]) == "moe", atoi(arguments[3]));
    // The generator's context is 256, in which a sliding layer would keep a full cache.
    gguf_set_val_u32(header.get(), (std::string(arguments[1]) + ".context_length").c_str(), 4096);
    if (arch == LLM_ARCH_RWKV7) add_rwkv7_keys(header.get());
    try {
        auto model = get_model(header.get(), nullptr, 1, DEVIATION, {});
        llama_model_save_to_file(model.get(), arguments[4]);
    } catch (const std::runtime_error &) {
        return 1;
    }
}
