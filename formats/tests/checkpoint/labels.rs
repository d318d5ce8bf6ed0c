//! Other writers' labels, names and scales on the layouts of GPTQ, AWQ and FP8.

use std::fs;

use lowbit_formats::ActivationScaling::{self, Block, CappedToken, Static, Token};
use lowbit_formats::checkpoint::Checkpoint;
use lowbit_formats::checkpoint::Dtype::{BF16, F8_E8M0, F32, I8, U8};
use serde_json::{Value, json};

use crate::model::{LAYER, Model, Tensor, assert_error, rows};
use crate::samples::{Sample, WHOLE, bytes, int4};

const SHAPE: [usize; 2] = [200, 384];

fn scalar(value: f32) -> Tensor {
    Tensor::floats(F32, &[], &[value])
}

#[track_caller]
fn check_fp8(model: &Model, scaling: ActivationScaling) {
    assert_eq!(model.check(&model.config.to_string()).activations(), Some(scaling));
}

#[test]
fn auto_round_has_the_layout_of_its_packing_format() {
    let formats = [
        "auto_round:auto_gptq",
        "auto_round:gptq",
        "auto_round",
        "auto_round:gptqmodel",
        "auto_round:auto_awq",
    ];
    for format in formats.map(Some).into_iter().chain([None]) {
        for sample in [int4(SHAPE, 64), int4(SHAPE, WHOLE).symmetric()] {
            sample.auto_round(format).check(&format!("{format:?}"));
        }
    }
    let model = || int4(SHAPE, 64).auto_round(None);
    assert_error(
        model().set("packing_format", "auto_round:llm_compressor").load(),
        &["packing_format", "llm_compressor"],
    );
    assert_error(model().set("data_type", "mx_fp").load(), &["data_type", "mx_fp"]);
    assert_error(model().set("act_bits", 8).load(), &["act_bits", "`8`"]);
}

#[test]
fn a_method_changed_by_hand_reads_unless_the_zero_points_are_in_doubt() {
    let relabelled =
        |sample: Sample, format, method: &str| sample.auto_round(Some(format)).set("quant_method", method);
    let sample = || int4(SHAPE, 64);
    relabelled(sample(), "auto_round:auto_gptq", "gptq").check("the same layout");
    relabelled(sample(), "auto_round:auto_awq", "awq").check("the same layout");
    relabelled(sample().symmetric(), "auto_round", "gptq").check("symmetric");
    assert_error(relabelled(sample(), "auto_round", "gptq").load(), &["packing_format"]);
    assert_error(relabelled(sample().symmetric(), "auto_round:auto_awq", "gptq").load(), &["packing_format"]);
}

#[test]
fn awq_needs_its_zero_points_whatever_sym_says() {
    assert_error(int4(SHAPE, 64).awq().set("sym", true).without("qzeros").load(), &["qzeros", "missing"]);
}

#[test]
fn a_layer_may_have_settings_of_its_own() {
    let own = json!({"bits": 8, "group_size": 32, "sym": false, "act_bits": 16});
    let model =
        || bytes(SHAPE, [1, 32]).auto_round(None).set("bits", 2).set("group_size", 128).set("sym", true);
    for key in [LAYER, "down_proj", r".*layers\.\d+\.mlp.*", "its.name.once.loaded"] {
        model()
            .set("extra_config", json!({key: own, "lm_head": {"bits": 16, "data_type": "float"}}))
            .check(key);
    }
    // Groups of 96 and of 128 give this K the same shapes, so only the name tells.
    let by_name = |key, entries| int4([8, 192], 96).auto_round(None).set("group_size", 128).set(key, entries);
    by_name("extra_config", json!({"down": {"group_size": 100}, LAYER: {"group_size": 96}})).check("name");
    by_name("dynamic", json!({"+:.*up_proj": {"group_size": 100}, "+:model.*down": {"group_size": 96}}))
        .check("pattern");
    let others = json!({"model.layers.0.mlp.down": {"bits": 16}, "up_proj": {"act_bits": 4}, "q_proj": {"bits": 3},
        "k_proj": {"group_size": [128, 128]}});
    int4(SHAPE, 64).auto_round(None).set("extra_config", others).check("others' settings");
    int4(SHAPE, 32)
        .awq()
        .set("group_size", 128)
        .set("dynamic", json!({".*": {"group_size": 32}}))
        .check("awq");
    for (key, value) in [
        ("act_bits", json!(8)),
        ("group_size", json!(0)),
        ("data_type", json!("nv_fp")),
        ("rotation_config", json!({"size": 32})),
    ] {
        let model = int4(SHAPE, 64).auto_round(None).set("extra_config", json!({LAYER: {key: value}}));
        assert_error(model.load(), &[&format!("extra_config.{LAYER}.{key}")]);
    }
}

#[test]
fn modelopt_goes_by_its_algorithm_wherever_that_is_written() {
    for (model, scaling) in [
        (bytes(SHAPE, [WHOLE; 2]).modelopt("FP8").with("input_scale", scalar(0.5)), Static(0.5)),
        (bytes(SHAPE, [1, WHOLE]).modelopt("FP8_PER_CHANNEL_PER_TOKEN"), Token),
        (bytes(SHAPE, [128, 128]).modelopt("FP8_PB_WO"), Block),
    ] {
        check_fp8(&model, scaling);
        let own = json!({"quant_algo": model.config["quantization_config"]["quant_algo"]});
        let legacy = json!({"producer": {"name": "modelopt"}, "quantization": own});
        check_fp8(&model.clone().labelled(legacy.clone()), scaling);
        let mixed = json!({LAYER: own, "lm_head": {"quant_algo": "NVFP4"}});
        check_fp8(
            &model.clone().set("quant_algo", "MIXED_PRECISION").set("quantized_layers", mixed),
            scaling,
        );
        for settings in [Value::Null, json!({"quant_method": "modelopt"})] {
            let folder = model.clone().labelled(settings).save();
            fs::write(folder.path().join("hf_quant_config.json"), legacy.to_string()).unwrap();
            assert_eq!(model.check_at(folder.path(), "legacy").activations(), Some(scaling));
        }
        assert_error(model.set("quant_algo", "W4A8_AWQ").load(), &["quant_algo", "W4A8_AWQ"]);
    }
}

#[test]
fn fbgemm_caps_the_scale_of_x() {
    let model = || bytes(SHAPE, [1, WHOLE]).fbgemm();
    check_fp8(&model(), CappedToken(1200.0));
    check_fp8(&model().set("activation_scale_ub", 30), CappedToken(30.0));
    let stored = || model().with("input_scale_ub", scalar(7.0));
    check_fp8(&stored(), CappedToken(7.0));
    check_fp8(&stored().set("activation_scale_ub", 7.0), CappedToken(7.0));
    assert_error(stored().set("activation_scale_ub", 30).load(), &["input_scale_ub", "activation_scale_ub"]);
    assert_error(model().set("activation_scale_ub", -1).load(), &["activation_scale_ub", "above zero"]);
}

#[test]
fn fp8_scales_may_be_exponents_or_have_other_names() {
    let model = |dtype| bytes(SHAPE, [128, 128]).block_fp8_with_exponents(dtype);
    for name in ["weight_scale_inv", "weight_scale", "scale", "qscale_weight"] {
        for model in [model(F8_E8M0), model(U8), model(F8_E8M0).set("scale_fmt", Value::Null)] {
            check_fp8(&model.renamed("weight_scale_inv", name), Block);
        }
    }
    assert_error(model(U8).set("scale_fmt", "float").load(), &["weight_scale_inv", "U8"]);
    let with_first = |byte| model(F8_E8M0).edit("weight_scale_inv", |scales| scales.bytes[0] = byte).load();
    assert_error(with_first(255), &["weight_scale_inv", "not finite"]);
    for byte in [0, 1, 254] {
        let scale = 2f64.powi(i32::from(byte) - 127);
        assert_eq!(rows(&with_first(byte).unwrap())[0][1], model(U8).expected[0][1] * 8.0 * scale);
    }
    assert_error(model(F8_E8M0).edit("weight", |weight| weight.dtype = I8).load(), &["I8", "4-bit floats"]);
    for name in ["input_scale", "activation_scale", "act_scale"] {
        check_fp8(&model(U8).set("activation_scheme", "static").with(name, scalar(0.5)), Static(0.5));
    }
    check_fp8(&bytes(SHAPE, [WHOLE; 2]).block_fp8().set("act_per_tensor", true), ActivationScaling::Tensor);
}

#[test]
fn mistrals_own_format_has_its_settings_in_params_json() {
    let model = bytes(SHAPE, [WHOLE; 2]).block_fp8().renamed("weight_scale_inv", "qscale_weight");
    let folder = model.clone().with("qscale_act", Tensor::floats(BF16, &[], &[0.25])).save();
    fs::remove_file(folder.path().join("config.json")).unwrap();
    let params = json!({"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}});
    fs::write(folder.path().join("params.json"), params.to_string()).unwrap();
    assert_eq!(model.check_at(folder.path(), "params.json").activations(), Some(Static(0.25)));
}

#[test]
fn mimos_fused_qkv_has_scales_by_shard() {
    const QKV: &str = "model.layers.0.self_attn.qkv_proj";
    let read = |layer: &Model, model_type, heads: usize| {
        let config = json!({"model_type": model_type, "num_key_value_heads": heads});
        let model = Model { config: layer.config.clone(), ..Model::default() }.about(&config).and(QKV, layer);
        Checkpoint::open(model.save().path()).unwrap().linear(QKV).map(|weights| rows(&weights))
    };
    let sharded = |heads: u64, n| {
        Model::joined(&Vec::from_iter(
            (0..heads).map(|seed| bytes([n, 256], [128, 128]).reseeded(seed).block_fp8()),
        ))
    };
    // Two shards of 200 rows have as many scales as a plain grid over 400.
    for (heads, n) in [(2, 176), (4, 40), (2, 200), (2, 128)] {
        let layer = sharded(heads, n);
        assert!(read(&layer, "mimo_v2", heads as usize).unwrap() == layer.expected, "{heads} of {n}");
    }
    for (n, model_type) in [(352, "mimo_v2"), (400, "phi3")] {
        let plain_grid = bytes([n, 256], [128, 128]).block_fp8();
        assert!(read(&plain_grid, model_type, 2).unwrap() == plain_grid.expected, "{model_type}");
    }
    assert_error(read(&sharded(2, 176), "phi3", 2), &["weight_scale_inv", "[3, 2]"]);
}
