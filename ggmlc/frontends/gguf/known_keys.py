"""The keys of a model that llama.cpp or its converter knows, without their architecture's prefix.

ggmlc reads, for each of its architectures, all that llama.cpp reads for it. Any other of these keys belongs to another
architecture, and changes nothing.
"""

_BY_SECTION = {
    "": """
        activation_sparsity_scale has_confidence_head sample_from_anchor
        attn_logit_softcapping block_count block_size classifier_free_guidance context_length conv_group_size
        conv_kernel_size decoder_block_count decoder_start_token_id deepstack_mapping dense_2_feat_in dense_2_feat_out
        dense_3_feat_in dense_3_feat_out embedding_length embedding_length_out embedding_length_per_layer_input
        embedding_scale expert_chunk_feed_forward_length expert_count expert_feed_forward_length expert_gating_func
        expert_group_count expert_group_scale expert_group_used_count expert_latent_length expert_shared_count
        expert_shared_feed_forward_length expert_used_count expert_weights_norm expert_weights_scale experts_per_group
        features_length feed_forward_length final_logit_sigmoid_capping final_logit_softcapping full_attention_interval
        hash_layer_count hidden_activation interleave_moe_layer_step leading_dense_block_count logit_scale
        moe_every_n_layers moe_latent_size n_deepstack_layers nextn_predict_layers norm_before_fc norm_before_residual
        num_loops pooling_type post_norm_epsilon realtime_delay_tokens rescale_every_n_layers residual_scale
        router_hidden_size router_logit_softcapping selector_rank selector_top_k skip_loop_final_norm swiglu_clamp
        swiglu_clamp_exp swiglu_clamp_shexp swin_norm target_hidden_size target_layers tensor_data_layout
        time_decay_extra_dim time_mix_extra_dim token_shift_count use_parallel_residual vocab_size vocab_size_unpadded
    """,
    "activation.": "situ_beta situ_linear_beta",
    "adapters.": "count lora_rank router_gain token_ids_activate token_ids_substitute",
    "altup.": "active_idx num_inputs",
    "attention.": """
        causal clamp_kqv compress_ratios compress_rope_freq_base decay_lora_rank gate_lora_rank group_norm_epsilon
        group_norm_groups head_count head_count_kv iclr_lora_rank key_length key_length_mla key_length_mla_swa
        key_length_swa kv_lora_rank kv_lora_rank_swa kv_source_layers kv_source_map layer_norm_epsilon
        layer_norm_rms_epsilon log_scale_alpha log_scale_floor max_alibi_bias output_group_count output_lora_rank
        output_scale pass_lora_rank q_lora_rank qk_clip recurrent_layers relative_buckets_count relative_clip
        relative_extent relative_length rope_pattern scale shared_kv_layers sliding_window sliding_window_pattern
        temperature_length temperature_scale value_expert_count value_expert_used_count value_length value_length_mla
        value_length_mla_swa value_length_swa value_residual_mix_lora_rank value_scale xsa_epsilon
    """,
    "attention.indexer.": """
        block_size candidate_block_size candidate_source_layer candidate_top_k_blocks head_count key_length kpool
        kpool_select_tail local_blocks source_layers top_k types
    """,
    "attn_res.": "block_size",
    "classifier.": "activation output_labels pooling_type",
    "convnext.": "block_count embedding_length",
    "decision.": "block_count head_count labels max_head_tokens routing_block_count type",
    "engram.": "pad_token_id token_map",
    "hrm.": "h_cycles l_cycles layers_per_stack prefix_lm",
    "hyper_connection.": "count epsilon low_rank magnitude single_pass sinkhorn_iterations",
    "kda.": "gate_lower_bound head_dim safe_gate",
    "loop.": "count end gate_rank start varying",
    "metis.": "continuation_logit_limit memory_length pass_count route_length",
    "mudd.": "feed_forward_length tap_count tap_indices",
    "ple.": """
        conv_kernel eos_token_id head_offsets head_vocab_sizes heads_per_ngram image_token_id layer_multipliers layers
        ngram_size
    """,
    "posnet.": "block_count embedding_length",
    "rope.": """
        dimension_count dimension_count_swa dimension_sections freq_base freq_base_spatial freq_base_swa scale_linear
        section_order
    """,
    "rope.scaling.": """
        alpha attn_factor factor finetuned original_context_length type yarn_attn_factor yarn_beta_fast yarn_beta_slow
        yarn_ext_factor yarn_log_multiplier yarn_truncate
    """,
    "shortconv.": "l_cache",
    "ssm.": "conv_kernel dt_b_c_rms group_count inner_size norm_epsilon state_size time_step_rank",
    "wkv.": "head_size",
}
KNOWN_KEYS = frozenset(section + name for section, names in _BY_SECTION.items() for name in names.split())
