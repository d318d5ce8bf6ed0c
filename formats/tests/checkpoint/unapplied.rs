//! A key or a tensor that could change a layer's result is applied or refused by name. Harmless ones are not refused.

use std::fs;

use lowbit_formats::checkpoint::CheckpointErrorKind::Unsupported;
use lowbit_formats::checkpoint::{Checkpoint, CheckpointError, Dtype};
use lowbit_formats::op::{Matrix, MatrixMut, Operation};
use lowbit_formats::{Weights, cpu, f16};
use serde_json::json;

use crate::model::{LAYER, Model, Tensor, assert_error, load, rows};
use crate::samples::{WEIGHTS, WHOLE, bytes, every_variant, int4};

const SHAPE: [usize; 2] = [8, 64];

fn filled(shape: &[usize], value: f32) -> Tensor {
    Tensor::floats(Dtype::F32, shape, &vec![value; shape.iter().product()])
}

/// Reads the model's layer, having moved it to `name`.
fn read_as(name: &str, model: &Model) -> Result<Weights, CheckpointError> {
    let moved = Model { config: model.config.clone(), ..Model::default() }.and(name, model);
    Checkpoint::open(moved.save().path())?.linear(name)
}

fn quantised() -> impl Iterator<Item = (&'static str, Model)> {
    every_variant(8)
        .into_iter()
        .filter(|(_, format, _)| *format != "plain")
        .map(|(case, _, model)| (case, model))
}

#[test]
fn a_tensor_that_no_reader_takes_is_refused_in_every_format() {
    for (case, _, model) in every_variant(8) {
        for part in [
            "pre_quant_scale",
            "lora_A.weight",
            "rms_norm.weight",
            "weight_global_scale",
            "output_scale",
            "anything",
        ] {
            let error = model
                .clone()
                .with(part, filled(&[1], 2.0))
                .load()
                .err()
                .unwrap_or_else(|| panic!("{case}: {part}"));
            assert_eq!(
                (error.kind(), error.tensor()),
                (Unsupported, Some(&*format!("{LAYER}.{part}"))),
                "{case}"
            );
        }
    }
    let fp8 = || bytes(SHAPE, [1, WHOLE]).float_quantized();
    for (model, part, shape) in [
        (fp8(), "weight_scale_inv", [8]),
        (fp8(), "weight_zero_point", [8]),
        (fp8(), "weight_g_idx", [64]),
        (fp8(), "input_scale", [64]),
        (int4(SHAPE, 32).gptq("gptq"), "input_scale", [1]),
        (int4(SHAPE, 32).awq(), "weight", [512]),
    ] {
        assert_error(
            model.with(part, filled(&shape, 1.5)).load(),
            &[&format!("`{LAYER}.{part}`"), "does not apply"],
        );
    }
    for part in ["pre_quant_scale", "smooth_scale", "weight_offset", "lora_A.weight"] {
        let router = int4(SHAPE, 1).plain(Dtype::BF16).with(part, filled(&[64], 2.0));
        assert_error(read_as("mlp.gate", &router), &[&format!("`mlp.gate.{part}`")]);
    }
    let stack = Model::stack("mlp.experts.down_proj", &[fp8(), fp8()], false);
    let folder = stack.beside("mlp.experts.down_proj_pre_quant_scale", filled(&[2, 64], 2.0)).save();
    assert_error(
        Checkpoint::open(folder.path()).unwrap().linear("mlp.experts.1.down_proj"),
        &["pre_quant_scale"],
    );
}

#[test]
fn tensors_that_leave_the_result_alone_are_passed_over() {
    let (fp8, plain) = (bytes(SHAPE, [1, WHOLE]).float_quantized(), int4(SHAPE, 1).plain(Dtype::BF16));
    for (name, model, part, tensor) in [
        ("self_attn.k_proj", &fp8, "k_scale", filled(&[], 2.0)),
        ("self_attention.query_key_value", &fp8, "v_scale", filled(&[], 2.0)),
        ("self_attn.kv_b_proj", &fp8, "k_scale", filled(&[], 2.0)),
        ("mlp.gate", &plain, "weight_1", filled(&[8, 64], 2.0)),
        ("self_attn.v_proj", &plain, "output_scale", filled(&[], 2.0)),
        (LAYER, &fp8, "input_scale", filled(&[1], 2.0)),
        (LAYER, &fp8, "weight_zero_point", filled(&[8, 1], 0.0)),
        (LAYER, &fp8, "weight_g_idx", Tensor::integers(Dtype::I32, &[64], [-1; 64])),
        (LAYER, &fp8, "input_quantizer._amax", filled(&[], 9.0)),
        (LAYER, &plain, "_extra_state", filled(&[3], 1.0)),
        ("mlp.gate", &plain, "e_score_correction_bias", filled(&[8], 1.0)),
        ("model.embed_tokens", &plain, "norm.weight", filled(&[64], 2.0)),
    ] {
        let weights = read_as(name, &model.clone().with(part, tensor)).unwrap();
        assert!(rows(&weights) == model.expected && weights.bias().is_none(), "{name}.{part}");
    }
}

#[test]
fn a_key_that_speaks_of_arithmetic_is_refused_in_every_format() {
    let keys = json!({
        "rotation": "hadamard", "online_hadamard": true, "rotation_config": {"block_size": 32}, "act_bits": 4,
        "spinquant_config": {"r4": true}, "adapter": {"name": "lora", "rank": 32}, "activation": "w4afp8",
        "weight_scale_factor": 2.0, "weight_layout": "swizzled", "pre_quant_scale": true,
    });
    for (_, model) in quantised() {
        for (key, value) in keys.as_object().unwrap() {
            assert_error(
                model.clone().set(key, value.clone()).load(),
                &["config.json", &format!("quantization_config.{key}"), LAYER],
            );
        }
    }
    let packed = || int4(SHAPE, 32).pack_quantized();
    for (model, key) in [
        (
            packed().set("config_groups/group_0/output_activations", json!({"num_bits": 8})),
            "output_activations",
        ),
        (packed().set(&format!("{WEIGHTS}/codebook"), "nf4"), "weights.codebook"),
        (int4(SHAPE, 32).gptq("gptq").set("pack_dtype", "int16"), "pack_dtype"),
        (int4(SHAPE, 32).gptq("gptq").set("packing_format", "auto_round"), "packing_format"),
        (int4(SHAPE, 32).awq().set("pack_method", "order"), "pack_method"),
        (int4(SHAPE, 32).gptq("gptq").set("meta/rotation", "hadamard"), "meta.rotation"),
        (int4(SHAPE, 1).bitnet(None).set("use_rms_norm", true), "use_rms_norm"),
        (bytes(SHAPE, [128, 128]).block_fp8().set("weight_scale_semantics", "log"), "weight_scale_semantics"),
        (bytes(SHAPE, [128, 128]).block_fp8().set("activation_scale_ub", 9), "activation_scale_ub"),
    ] {
        assert_error(model.load(), &["config.json", key]);
    }
    let folder = int4(SHAPE, 32).gptq("gptq").set("rotation", ()).save();
    fs::write(folder.path().join("quantize_config.json"), r#"{"rotation": "random"}"#).unwrap();
    assert_error(load(folder.path()), &["quantize_config.json", "`rotation` is `random`"]);
}

#[test]
fn the_keys_of_real_configs_are_not_refused() {
    let keys = json!({
        "rotation": null, "adapter": {}, "transform_config": {}, "online_hadamard": false, "act_bits": 16,
        "act_data_type": "float", "act_dynamic": true, "act_group_size": 128, "act_sym": true, "act_group_aware": true,
        "enable_quanted_input": true, "enable_norm_bias_tuning": true, "enable_minmax_tuning": true, "minmax_lr": 0.005,
        "scale_dtype": "torch.float16", "max_input_length": 2048, "cache_block_outputs": true, "damp_percent": 0.1,
        "static_groups": true, "true_sequential": true, "model_name_or_path": "/models/a", "output_dir": "out",
        "kv_cache_scheme": {"num_bits": 8}, "kv_cache_quant_algo": "FP8", "static_kv_dtype": "fp8", "lm_head": true,
        "attention_input_activations": {"num_bits": 8}, "exllama_config": {"version": 2}, "do_fuse": true,
        "meta": {"fallback": {"smooth": "mad"}}, "duo_scaling": true, "weight_per_tensor": false, "act_per_tensor": false,
        "transformers_version": "4.40.0", "modules_to_not_convert": ["lm_head"], "ignored_layers": ["lm_head"],
        "store_dtype": "mxfp4", "expert_dtype": "fp4", "dynamic": {"-:.*gate$": {}}, "a_key_of_the_future": 3,
    });
    for (case, model) in quantised() {
        keys.as_object()
            .unwrap()
            .iter()
            .fold(model, |model, (key, value)| model.set(key, value.clone()))
            .check(case);
    }
    for key in ["use_quant_input", "hyb_act", "parallel_packing"] {
        int4(SHAPE, 32).gptq("gptq").set(key, true).check(key);
    }
    int4(SHAPE, 32).awq().set("pack_method", "reorder").check("Quark's AWQ");
    let model = int4(SHAPE, 32).pack_quantized();
    let folder = model.save();
    fs::write(folder.path().join("quantize_config.json"), r#"{"rotation": "random"}"#).unwrap();
    model.check_at(folder.path(), "another method's file");
}

#[test]
fn a_rotation_refuses_the_layers_that_it_reaches() {
    let gptq = int4(SHAPE, 32).gptq("gptq");
    let plain = Model { config: gptq.config.clone(), ..int4(SHAPE, 1).plain(Dtype::F16) };
    for model in [&gptq, &plain] {
        let folded = model.clone().set("rotation", "hadamard");
        assert_error(folded.load(), &["rotation", LAYER]);
        assert!(rows(&read_as("mlp.up_proj", &folded).unwrap()) == model.expected);
        assert_error(read_as("mlp.up_proj", &model.clone().set("rotation", "learned")), &["`learned`"]);
    }
    assert!(rows(&read_as("lm_head", &plain.clone().set("rotation", "learned")).unwrap()) == plain.expected);
}

#[test]
fn awqs_activation_scales_divide_the_input_of_the_second_layer() {
    let awq = int4(SHAPE, 32).awq();
    let divisors: Vec<f32> = (0..64).map(|column| [0.5, 1.0, 4.0][column % 3]).collect();
    let read = |model: &Model, layer: &str, activation: &str, divisors: &[f32]| {
        let model = model.clone().and(&format!("mlp.{layer}"), model);
        let stored = Tensor::floats(Dtype::F16, &[divisors.len()], divisors);
        let folder = model.beside(&format!("mlp.{activation}.scales"), stored).save();
        Checkpoint::open(folder.path()).unwrap().linear(&format!("mlp.{layer}"))
    };
    let times_ones = |weights: Weights| {
        let (x, mut y) = ([f16::ONE; 64], [0f32; 8]);
        let operation = Operation::new(&weights, Matrix::new(&x, [1, 64]).unwrap());
        cpu::run(&operation, MatrixMut::new(&mut y, [1, 8]).unwrap()).map(|()| y.to_vec()).unwrap()
    };
    let expected = |divisors: &[f32]| {
        let sum =
            |row: &Vec<f64>| row.iter().zip(divisors).map(|(&weight, divisor)| weight as f32 / divisor).sum();
        awq.expected.iter().map(sum).collect::<Vec<f32>>()
    };
    for (first, activation, second) in [
        ("dense_h_to_4h", "act", "dense_4h_to_h"),
        ("dense_h_to_4h", "gelu_impl", "dense_4h_to_h"),
        ("up_proj", "act", "down_proj"),
        ("fc_in", "act", "fc_out"),
        ("c_fc", "act", "c_proj"),
    ] {
        assert_eq!(
            times_ones(read(&awq, second, activation, &divisors).unwrap()),
            expected(&divisors),
            "{second}"
        );
        assert_eq!(
            times_ones(read(&awq, first, activation, &divisors).unwrap()),
            expected(&[1.0; 64]),
            "{first}"
        );
    }
    let plain = int4(SHAPE, 1).plain(Dtype::F16);
    assert!(rows(&read(&plain, "c_proj", "act", &[1.0; 64]).unwrap()) == plain.expected);
    assert_error(read(&plain, "c_proj", "act", &divisors), &["mlp.act.scales", "mlp.c_proj"]);
    assert_error(read(&awq, "unheard_of", "act", &divisors), &["mlp.act.scales", "mlp.unheard_of"]);
    assert_error(read(&awq, "c_proj", "act", &divisors[1..]), &["mlp.act.scales", "[64]"]);
    assert_error(read(&awq, "c_proj", "act", &[0.0; 64]), &["mlp.act.scales", "divided"]);
}
