// Prints the draft tokens that llama.cpp's own driver proposes at each position of a fixed text.
//
//   draft_driver MODEL DRAFTER DEPTH PROMPT_LENGTH TOKEN...
//
// DRAFTER is the same as MODEL for a model's own MTP layer.

#include "common/common.cpp"
#include "common/json.cpp"
#include "common/log.cpp"
#include "common/ngram-cache.cpp"
#include "common/ngram-map.cpp"
#include "common/ngram-mod.cpp"
#include "common/reasoning-budget.cpp"
#include "common/sampling.cpp"
#include "common/speculative.cpp"
#include "common/trie.cpp"
#include "common/unicode.cpp"

int main(int count, char ** arguments) {
    llama_tokens text;
    for (int index = 5; index < count; index++) text.push_back(atoi(arguments[index]));
    const int prompt_length = atoi(arguments[4]);

    llama_backend_init();
    ggml_backend_dev_t no_gpus[] = {nullptr};
    auto model_params = llama_model_default_params();
    model_params.devices = no_gpus;
    model_params.load_mtp = true;
    llama_model * model = llama_model_load_from_file(arguments[1], model_params);
    llama_model * drafter = llama_model_load_from_file(arguments[2], model_params);
    auto context_params = llama_context_default_params();
    context_params.n_threads = context_params.n_threads_batch = 1;

    common_params_speculative params;
    params.types = common_speculative_types_from_gguf(arguments[2]);
    if (params.types.empty()) params.types = {COMMON_SPECULATIVE_TYPE_DRAFT_EAGLE3};
    params.draft.n_max = atoi(arguments[3]);
    params.draft.backend_sampling = false;
    params.draft.ctx_tgt = context_params.ctx_other = llama_init_from_model(model, context_params);
    if (params.types[0] == COMMON_SPECULATIVE_TYPE_DRAFT_MTP) {
        context_params.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    }
    params.draft.ctx_dft = llama_init_from_model(drafter, context_params);
    common_speculative * driver = common_speculative_init(params, 1);

    common_batch batch(params.draft.ctx_tgt);
    for (int start = 0, end = prompt_length; end < (int) text.size(); start = end++) {
        batch.clear();
        for (int at = start; at < end; at++) batch.add(text[at], at, 0, at == end - 1);
        if (llama_process(params.draft.ctx_tgt, LLAMA_PROCESS_TYPE_DECODE, batch.get())) return 1;
        if (!common_speculative_process(driver, batch)) return 1;

        llama_tokens known(text.begin(), text.begin() + end), drafts;
        common_speculative_get_draft_params(driver, 0) = {true, -1, end, text[end], &known, &drafts};
        common_speculative_draft(driver);
        llama_memory_seq_rm(llama_get_memory(params.draft.ctx_dft), 0, end, -1);
        for (llama_token token : drafts) printf("%d ", token);
        printf("\n");
    }
}
