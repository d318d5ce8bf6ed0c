//! `lowbit inspect`.

use lowbit_formats::checkpoint::Dtype;
use serde_json::{Value, json};

use crate::model::{LAYER, Model, Tensor};
use crate::samples::int4;
use crate::{assert_line, finish, lowbit, lowbit_in, testdata};

#[test]
fn it_shows_format_shape_size_and_kernel() {
    for (case, phrases) in [
        (
            "gptq-int4-asym-actorder",
            [LAYER, "256 x 512", "70.14 kB", "4 act-order groups, zero points", "int4 weight-only"],
        ),
        (
            "ct-sparse24-fp8",
            [LAYER, "256 x 512", "82.45 kB", "x per token", "2:4 sparse fp8 (sm_80 and later)"],
        ),
    ] {
        assert_line(&finish(lowbit("inspect").arg(testdata().join(case)), 0), &phrases);
    }
}

#[test]
fn it_says_why_no_kernel_can_and_goes_on() {
    let head = int4([8, 64], 1).plain(Dtype::F16);
    let folder = int4([8, 64], 32).awq().without("scales").and("\u{1b}[2J", &head).save();
    let text = finish(lowbit("inspect").arg(folder.path()), 1);
    assert_line(&text, &[LAYER, "none:", "scales", "missing"]);
    assert_line(&text, &["\\u{1b}[2J", "8 x 64", "f16", "16-bit"]);
    assert!(!text.contains('\u{1b}'));
}

/// Four blocks, of which the third has another shape; a stack of experts; and a convolution.
fn repeating() -> Model {
    let mut model = int4([8, 64], 32).awq();
    for (block, n) in [(1, 8), (2, 16), (3, 8)] {
        model = model.and(&format!("model.layers.{block}.mlp.down_proj"), &int4([n, 64], 32).awq());
    }
    let experts = vec![int4([6, 4], 1).plain(Dtype::F16); 3];
    model.tensors.extend(Model::stack("moe.experts.gate_up_proj", &experts, false).tensors);
    model.beside("conv.weight", Tensor::floats(Dtype::F16, &[2, 1, 2], &[1.0; 4]))
}

#[test]
fn layers_that_repeat_share_a_row() {
    let text = finish(&mut lowbit_in(&repeating().save(), "inspect ."), 0);
    let rows = text.lines().skip(1).take_while(|line| !line.is_empty());
    let rows: Vec<_> = rows.map(|row| row.split_whitespace().take(5).collect::<Vec<_>>().join(" ")).collect();
    let expected = [
        "model.layers.{0-1,3}.mlp.down_proj 3 8 x 64",
        "model.layers.2.mlp.down_proj 1 16 x 64",
        "moe.experts.{0-2}.gate_proj 3 3 x 4",
        "moe.experts.{0-2}.up_proj 3 3 x 4",
    ];
    assert_eq!(rows, expected);
    assert_line(&text, &["conv.weight", "[2, 1, 2]"]);
    assert_line(&text, &["int4: 4 of 10 layers"]);
}

#[test]
fn json_has_every_layer() {
    let text = finish(&mut lowbit_in(&repeating().save(), "inspect . --json"), 0);
    let report: Value = serde_json::from_str(&text).unwrap();
    assert_eq!((&report["method"], report["layers"].as_array().unwrap().len()), (&json!("awq"), 10));
    let expected = json!({
        "name": "model.layers.2.mlp.down_proj", "n": 16, "k": 64, "bytes": 512 + 16 + 64, "format": "int4",
        "description": "int4, groups of 32, zero points", "kernel": "int4 weight-only (sm_80 and later)",
        "error": null,
    });
    assert_eq!(report["layers"][2], expected);
    assert_eq!(report["other_matrices"], json!([{"name": "conv.weight", "shape": [2, 1, 2]}]));
    assert_eq!(report["totals"]["plain"], json!({"layers": 6, "bytes": 144}));
}

#[test]
fn json_stays_whole_with_an_unreadable_layer_and_keeps_any_name() {
    let name = "é\"\\\n\u{7f}\u{9b}\u{202e}😀";
    let model = int4([8, 64], 32).awq().without("scales").and(name, &int4([8, 64], 1).plain(Dtype::F16));
    let output = lowbit_in(&model.save(), "inspect . --json").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.code() == Some(1) && !text.contains(['\u{7f}', '\u{9b}', '\u{202e}']), "{text}");
    let layers = &serde_json::from_str::<Value>(&text).unwrap()["layers"];
    assert!(layers[0]["error"].as_str().unwrap().contains("scales") && layers[0]["n"].is_null());
    assert_eq!(layers[1]["name"], name);
}
