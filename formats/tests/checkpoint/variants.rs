//! Each format's variants read as their definitions say.

use std::fs;

use lowbit_formats::checkpoint::{Checkpoint, Dtype};
use lowbit_formats::{ActivationScaling, Weights};
use serde_json::{Value, json};

use crate::model::{LAYER, Model, Tensor, assert_error, rows};
use crate::samples::{INPUT, WEIGHTS, WHOLE, bytes, every_variant, int4, static_input};

const SHAPE: [usize; 2] = [16, 256];

#[test]
fn every_variant_reads_exactly_whole_and_sharded() {
    for (case, format, model) in every_variant(40) {
        assert_eq!(model.check(case).format_name(), format, "{case}");
        model.check_at(model.save_sharded().path(), case);
    }
}

#[test]
fn symmetric_gptq_survives_a_wrong_label() {
    for sample in [int4(SHAPE, 128).symmetric(), bytes(SHAPE, [1, 128]).symmetric()] {
        for (written, label) in [("gptq", "gptq_v2"), ("gptq_v2", "gptq")] {
            sample.gptq(written).set("checkpoint_format", label).check(label);
        }
    }
}

#[test]
fn gptq_takes_its_version_from_either_key_and_defaults_to_the_first() {
    let unlabelled = |format| int4(SHAPE, 128).gptq(format).set("checkpoint_format", Value::Null);
    unlabelled("gptq_v2").set("format", "GPTQ_V2").check("format");
    unlabelled("gptq").check("no label");
}

#[test]
fn gptq_layers_may_override_the_models_bits_and_groups() {
    let model = bytes(SHAPE, [1, 32]).gptq("gptq").set("bits", 4).set("group_size", 128);
    model.set("dynamic", json!({"+:.*down_proj": {"bits": 8, "group_size": 32}})).check("dynamic");
}

#[test]
fn settings_may_be_only_in_the_quantisers_own_file() {
    let gptq = int4(SHAPE, 64).act_order().gptq("gptq_v2");
    let gptq_settings = json!({"bits": 4, "group_size": 64, "sym": false, "checkpoint_format": "gptq_v2"});
    let awq_settings = json!({"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": true});
    for (model, config, file, settings) in [
        (gptq.clone(), json!({}), "quantize_config.json", &gptq_settings),
        (
            gptq,
            json!({"quantization_config": {"quant_method": "gptq"}}),
            "quantize_config.json",
            &gptq_settings,
        ),
        (int4(SHAPE, 64).awq(), json!({}), "quant_config.json", &awq_settings),
    ] {
        let model = Model { config, ..model };
        let folder = model.save();
        fs::write(folder.path().join(file), settings.to_string()).unwrap();
        model.check_at(folder.path(), file);
    }
}

#[test]
fn settings_may_be_under_older_or_nested_keys() {
    let model = int4(SHAPE, 64).pack_quantized();
    let settings = &model.config["quantization_config"];
    for config in
        [json!({"compression_config": settings}), json!({"text_config": {"quantization_config": settings}})]
    {
        Model { config, ..model.clone() }.check("moved");
    }
    let placeholder = Tensor::integers(Dtype::I32, &[256], [-1; 256]);
    model
        .set(&format!("{WEIGHTS}/strategy"), Value::Null)
        .with("weight_g_idx", placeholder)
        .check("old release");
    let blocks = bytes(SHAPE, [8, 128]).float_quantized();
    blocks.set(&format!("{WEIGHTS}/block_structure"), "8x128").check("block as text");
}

#[test]
fn each_layer_takes_the_config_group_that_targets_it_most_closely() {
    let models = [int4(SHAPE, 64).pack_quantized(), bytes(SHAPE, [1, WHOLE]).pack_quantized(), {
        bytes(SHAPE, [1, WHOLE]).float_quantized()
    }];
    let names = ["a.up_proj", "a.q_proj", "b.q_proj"];
    let mut mixed =
        Model::default().set("quant_method", "compressed-tensors").set("format", "mixed-precision");
    for (index, target) in ["Linear", "re:.*[qk]_proj$", "b.q_proj"].into_iter().enumerate() {
        let mut group = models[index].config["quantization_config"]["config_groups"]["group_0"].clone();
        group["targets"] = json!([target]);
        mixed = mixed.set(&format!("config_groups/group_{index}"), group).and(names[index], &models[index]);
    }
    let folder = mixed.save();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    for (name, model) in names.iter().zip(&models) {
        assert!(rows(&checkpoint.linear(name).unwrap()) == model.expected, "{name}");
    }
}

#[test]
fn fp8_layers_scale_x_as_their_config_says() {
    let scaling = |model: Model| model.load().unwrap().activations().unwrap();
    let float = || bytes(SHAPE, [1, WHOLE]).float_quantized();
    let strategy = format!("{INPUT}/strategy");
    assert_eq!(scaling(float()), ActivationScaling::Token);
    assert_eq!(scaling(float().set(INPUT, Value::Null)), ActivationScaling::Token);
    assert_eq!(scaling(float().set(&strategy, "tensor")), ActivationScaling::Tensor);
    let by_group = float().set(&strategy, "group").set(&format!("{INPUT}/group_size"), 128);
    assert_eq!(scaling(by_group), ActivationScaling::Block);
    assert_eq!(scaling(static_input(float(), 0.5)), ActivationScaling::Static(0.5));
    assert_eq!(scaling(static_input(bytes(SHAPE, [1, WHOLE]).sparse(), 2.0)), ActivationScaling::Static(2.0));
    assert_eq!(scaling(bytes(SHAPE, [128, 128]).block_fp8()), ActivationScaling::Block);
    let calibrated =
        static_input(bytes(SHAPE, [WHOLE; 2]).block_fp8(), 0.25).set("activation_scheme", "static");
    assert_eq!(scaling(calibrated), ActivationScaling::Static(0.25));
}

#[test]
fn online_bitnet_ternarises_all_but_the_exempt_layers() {
    let settings = json!({
        "quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online",
        "modules_to_not_convert": ["lm_head", "o_proj"],
    });
    // The mean magnitude is 1.5.
    let master = Tensor::floats(Dtype::BF16, &[1, 4], &[4.0, -1.0, 0.5, -0.5]);
    let model = Model::new(settings, [1, 4], |_, column| [1.5, -1.5, 0.0, 0.0][column])
        .with("weight", master)
        .with_bias();
    assert_eq!(model.check("online").format_name(), "ternary");
    let exempt = ["lm_head", "model.embed_tokens", "model.o_proj"];
    let folder = exempt.iter().fold(model.clone(), |all, name| all.and(name, &model)).save();
    for name in exempt {
        assert_eq!(Checkpoint::open(folder.path()).unwrap().linear(name).unwrap().format_name(), "plain");
    }
}

#[test]
fn unquantised_layers_of_any_model_are_plain() {
    let head = int4(SHAPE, 1).plain(Dtype::BF16);
    let unsupported = ("unsupported", "", int4(SHAPE, 64).awq().set("quant_method", "hqq"));
    for (case, _, model) in every_variant(8).into_iter().chain([unsupported]) {
        let folder = model.and("lm_head", &head).save();
        let weights = Checkpoint::open(folder.path()).unwrap().linear("lm_head").unwrap();
        assert!(matches!(weights, Weights::Plain(_)) && rows(&weights) == head.expected, "{case}");
    }
}

#[test]
fn bitnets_exclusions_are_patterns_or_suffixes() {
    let format = |exclusion: &str, layer: &str| {
        let model = Model::default()
            .set("quant_method", "bitnet")
            .set("quantization_mode", "online")
            .set("modules_to_not_convert", json!([exclusion]))
            .and(layer, &int4([4, 8], 1).plain(Dtype::BF16));
        Checkpoint::open(model.save().path()).unwrap().linear(layer).map(|weights| weights.format_name())
    };
    let (down, wrapped) = ("model.layers.10.mlp.down_proj", "language_model.model.layers.0.mlp.up_proj");
    for exclusion in [
        down,
        "down_proj",
        "n_proj",
        "model.layers.10",
        "model.layers.",
        r"model\.layers\.\d+\.mlp",
        ".*mlp.*",
        "model.layers.*.down_proj",
        "x|model",
    ] {
        assert_eq!(format(exclusion, down).unwrap(), "plain", "{exclusion}");
    }
    for exclusion in ["model.layers.1", "mlp", "layers.10", ".*down", "up_proj", ".*mlp$", "visual(?!x)"] {
        assert_eq!(format(exclusion, down).unwrap(), "ternary", "{exclusion}");
    }
    assert_eq!(format("model.language_model.layers.0", wrapped).unwrap(), "plain");
    assert_error(format("model(?!x)", down), &["modules_to_not_convert", "model(?!x)", down]);
}

#[test]
fn bitnets_own_list_of_exclusions_decides_for_the_head() {
    for stored in ["lm_head", "language_model.lm_head", "model.embed_tokens"] {
        for (list, format) in
            [(Value::Null, "plain"), (json!(["lm_head"]), "plain"), (json!(["down_proj"]), "ternary")]
        {
            let model = Model::default()
                .about(&json!({"tie_word_embeddings": true}))
                .labelled(json!({"quant_method": "bitnet", "quantization_mode": "online"}))
                .set("modules_to_not_convert", list.clone());
            let matrix = int4([4, 8], 1).plain(Dtype::BF16);
            let folder = model.and("model.embed_tokens", &matrix).and(stored, &matrix).save();
            let read = |name| Checkpoint::open(folder.path()).unwrap().linear(name).unwrap().format_name();
            assert_eq!(["lm_head", "model.embed_tokens"].map(read), [format, "plain"], "{stored}, {list}");
        }
    }
}

#[test]
fn a_placeholder_group_index_means_the_natural_order() {
    for fill in [0, -1] {
        let placeholder = || Tensor::integers(Dtype::I32, &[256], [fill; 256]);
        let gptq = || int4(SHAPE, 64).gptq("gptq").with("g_idx", placeholder());
        gptq().check("gptq");
        gptq().set("desc_act", true).check("act-order");
        gptq()
            .set("group_size", 128)
            .set("dynamic", json!({".*down_proj": {"group_size": 64}}))
            .check("dynamic");
        int4(SHAPE, 64).awq().with("g_idx", placeholder()).check("awq");
        int4(SHAPE, 64).pack_quantized().with("weight_g_idx", placeholder()).check("compressed-tensors");
    }
    int4(SHAPE, 64).gptq("gptq").with("g_idx", Tensor::integers(Dtype::I32, &[0], [])).check("empty");
    int4(SHAPE, 64).act_order().gptq("gptq").set("desc_act", false).check("an order that the config denies");
}

#[test]
fn gpt2_layers_are_stored_transposed() {
    let stored =
        Model::default().with("weight", Tensor::floats(Dtype::F32, &[2, 3], &[1., 2., 3., 4., 5., 6.]));
    let folder =
        Model { config: json!({"model_type": "gpt2"}), ..Model::default() }.and("h.0.c_fc", &stored).save();
    let weights = Checkpoint::open(folder.path()).unwrap().linear("h.0.c_fc").unwrap();
    assert_eq!(rows(&weights), [[1., 4.], [2., 5.], [3., 6.]]);
}

#[test]
fn a_layer_may_be_named_by_its_matrix() {
    let model = int4(SHAPE, 64).awq().with_bias();
    let folder = model.save();
    let by_matrix = Checkpoint::open(folder.path()).unwrap().linear(&format!("{LAYER}.qweight")).unwrap();
    assert_eq!(by_matrix, model.check("by module"));
}
