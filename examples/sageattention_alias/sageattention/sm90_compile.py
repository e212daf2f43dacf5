"""SGLang takes SageAttention on Hopper only if it can import this name, which it never calls."""

qk_int8_sv_f8_accum_f32_fuse_v_scale_attn_inst_buf_fake_impl = None
