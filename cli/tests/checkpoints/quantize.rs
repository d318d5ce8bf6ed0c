//! `lowbit quantize`.

use std::fs;
use std::path::Path;

use lowbit::{Checkpoint, Scheme, Weights};
use lowbit_formats::checkpoint::Dtype;
use serde_json::json;

use crate::model::Model;
use crate::samples::{WHOLE, bytes};
use crate::{assert_line, finish, lowbit, lowbit_in};

fn plain(shape: [usize; 2], seed: u64) -> Model {
    bytes(shape, [1, WHOLE]).reseeded(seed).plain(Dtype::BF16)
}

fn model_of(names: &[&str]) -> Model {
    let model = Model::default().about(&json!({"model_type": "llama"}));
    names.iter().fold(model, |model, name| model.and(name, &plain([64, 192], 0)))
}

/// The names of a model's quantised layers.
fn quantised(folder: &Path) -> Vec<String> {
    let model = Checkpoint::open(folder).unwrap();
    let names = model.layer_names().into_iter();
    names.filter(|name| model.linear(name).unwrap().format_name() != "plain").map(str::to_owned).collect()
}

#[test]
fn it_reports_each_layer_and_never_overwrites() {
    let source = model_of(&["layers.0.up", "lm_head"]).save();
    for scheme in Scheme::ALL.iter().copied().map(Scheme::name) {
        let mut quantize = lowbit_in(&source, &format!("quantize . --scheme {scheme} --output {scheme}"));
        let text = finish(&mut quantize, 0);
        assert_line(&text, &["layers.0.up", "64 x 192", "error"]);
        assert_line(&text, &["lm_head", "left as it is: output head"]);
        assert_line(&text, &[&format!("1 {scheme} layers, 1 left")]);
        assert_eq!(text.contains("groups of 64"), scheme == "int4");
        assert_eq!(text.contains("transformers and vLLM no longer load"), scheme == "sparse-fp8");
        assert_line(&finish(&mut quantize, 1), &["exists already"]);
        let listing = finish(&mut lowbit_in(&source, &format!("inspect {scheme}")), 0);
        assert_line(&listing, &[&format!("{scheme}: 1 of 2 layers")]);
    }
    assert_line(&finish(lowbit("quantize").arg("--help"), 0), &["no longer load sparse-fp8"]);
}

#[test]
fn routers_and_embeddings_stay_and_a_gate_projection_does_not() {
    let routers =
        ["a.mlp.gate", "b.router", "c.router.layer", "d.shared_expert_gate", "e.gate.wg", "f.router.proj"];
    let source = model_of(&[&routers[..], &["embed_tokens", "mlp.gate_proj"]].concat()).save();
    let text = finish(&mut lowbit_in(&source, "quantize . --scheme int8 --output out"), 0);
    assert_eq!(quantised(&source.path().join("out")), ["mlp.gate_proj"]);
    routers.iter().for_each(|router| assert_line(&text, &[router, "left as it is: router"]));
}

#[test]
fn skip_leaves_exactly_the_layers_that_match() {
    let names = ["layers.1.down", "layers.1.up", "layers.10.down", "layers.10.up"];
    for (options, kept) in [
        ("--skip layers.1", &[2, 3][..]),
        ("--skip down --skip layers.10.up.weight", &[1]),
        ("--skip *.1*.up --skip lm_head", &[0, 2]),
        (r"--skip re:.*\.\d\d\.", &[0, 1]),
    ] {
        let source = model_of(&names).save();
        let text =
            finish(&mut lowbit_in(&source, &format!("quantize . --scheme int4 --output out {options}")), 0);
        assert_eq!(quantised(&source.path().join("out")), Vec::from_iter(kept.iter().map(|&at| names[at])));
        assert_line(&text, &["left as it is: a pattern to skip"]);
    }
    let source = model_of(&names).save();
    for (pattern, words) in [("layer.1", "matches no layer"), ("re:(", "is wrong"), ("*", "no linear layer")]
    {
        let mut quantize =
            lowbit_in(&source, &format!("quantize . --scheme int4 --output out --skip {pattern}"));
        assert_line(&finish(&mut quantize, 1), &[words]);
        assert!(!source.path().join("out").exists());
    }
}

#[test]
fn symmetric_writes_no_zero_points() {
    for (options, has_zero_points) in [("", true), (" --symmetric", false)] {
        let source = model_of(&["up"]).save();
        finish(&mut lowbit_in(&source, &format!("quantize . --scheme int4 --output out{options}")), 0);
        let written = Checkpoint::open(source.path().join("out")).unwrap();
        assert_eq!(written.tensor("up.weight_zero_point").is_ok(), has_zero_points);
        assert_eq!(written.linear("up").unwrap().format_name(), "int4");
    }
}

/// Three experts with biases, whose matrices are square, and one other layer.
fn stacked(model_type: &str, transposed: bool) -> Model {
    let mut model = model_of(&["o_proj"]).about(&json!({"model_type": model_type}));
    for (name, first) in [("gate_up_proj", 0), ("down_proj", 3)] {
        let experts: Vec<_> = (first..first + 3).map(|seed| plain([64, 64], seed).with_bias()).collect();
        model.tensors.extend(Model::stack(&format!("mlp.experts.{name}"), &experts, transposed).tensors);
    }
    model
}

#[test]
fn each_stacked_expert_is_quantised_as_if_it_were_alone() {
    for (model_type, transposed, options) in [
        ("qwen3_moe", false, ""),
        ("llama4_text", true, ""),
        ("unknown", false, ""),
        ("gpt_oss", true, " --lowbit-only"),
    ] {
        for scheme in [Scheme::Int8, Scheme::Fp8] {
            let source = stacked(model_type, transposed).save();
            finish(
                &mut lowbit_in(&source, &format!("quantize . --scheme {scheme} --output out{options}")),
                0,
            );
            let [original, written] =
                [".", "out"].map(|name| Checkpoint::open(source.path().join(name)).unwrap());
            assert_eq!((written.layer_names(), original.layer_names().len()), (original.layer_names(), 10));
            for name in original.layer_names() {
                let Weights::Plain(plain) = original.linear(name).unwrap() else {
                    panic!("{name} is not plain")
                };
                let expected = lowbit::quantize(&plain, scheme, None).unwrap();
                assert!(written.linear(name).unwrap() == expected, "{model_type}, {scheme}: {name}");
            }
        }
    }
}

#[test]
fn experts_that_transformers_could_not_load_are_left_with_a_word() {
    let mut model = stacked("granitemoe", false);
    let source = model.save();
    let text = finish(&mut lowbit_in(&source, "quantize . --scheme int4 --output out"), 0);
    assert_eq!(quantised(&source.path().join("out")), ["o_proj"]);
    assert_line(&text, &["mlp.experts.{0-2}.down_proj", "left as it is: transformers loads"]);
    assert_line(&text, &["--lowbit-only would quantise 9 more layers"]);

    model.tensors.remove("o_proj.weight");
    let text = finish(&mut lowbit_in(&model.save(), "quantize . --scheme int4 --output out"), 1);
    assert_line(&text, &["only unquantised", "--lowbit-only"]);
}

#[test]
fn the_models_other_files_are_copied_and_the_rest_are_named() {
    let copied =
        ["1_Pooling/config.json", "2_Dense/model.safetensors", "LICENSE", "a/b/c é.jinja", "model_head.bin"];
    let left_out = [
        ".git/HEAD",
        "checkpoint-5/x",
        "onnx/model.onnx",
        "original/consolidated.00.pth",
        "pytorch_model.bin",
    ];
    let source = model_of(&["up"]).save_sharded();
    // More than are kept open at once.
    let many: Vec<_> = (0..150).map(|number| format!("voices/{number}.txt")).collect();
    let many: Vec<_> = many.iter().map(String::as_str).collect();
    for name in [&copied[..], &left_out, &many].concat() {
        let path = source.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, name)).unwrap();
    }
    finish(&mut lowbit_in(&source, "quantize . --scheme fp8 --output earlier"), 0);
    let text = finish(&mut lowbit_in(&source, "quantize . --scheme int8 --output out"), 0);

    let output = source.path().join("out");
    for name in [&copied[..], &many].concat() {
        assert_eq!(fs::read_to_string(output.join(name)).unwrap(), name);
    }
    let files =
        walkdir::WalkDir::new(&output).into_iter().filter(|entry| entry.as_ref().unwrap().path().is_file());
    assert_eq!(files.count(), copied.len() + many.len() + 2);
    for name in [".git", "checkpoint-5", "onnx", left_out[3], left_out[4], "earlier"] {
        assert_line(&text, &["not copied", name]);
    }
}
