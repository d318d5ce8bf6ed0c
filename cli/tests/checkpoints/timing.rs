//! `lowbit bench MODEL` and `lowbit tune MODEL`.

use std::collections::BTreeSet;
use std::fs;

use lowbit_formats::checkpoint::Dtype;
use serde_json::{Value, json};

use crate::model::{LAYER, Model};
use crate::samples::{WHOLE, bytes, int4};
use crate::{assert_line, finish, lowbit_in, testdata};

fn bench(model: &Model, options: &str) -> Value {
    serde_json::from_str(&finish(&mut lowbit_in(&model.save(), &format!("bench . --json {options}")), 0))
        .unwrap()
}

/// Each result, in a few words.
fn cases(report: &Value) -> Vec<String> {
    let case = |result: &Value| {
        let layers: Vec<_> = result["layers"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
        format!("{} {}x{} {}", result["op"].as_str().unwrap(), result["n"], result["k"], layers.join(" "))
    };
    report["results"].as_array().unwrap().iter().map(case).collect()
}

/// Two blocks and a plain head.
fn dense(write: impl Fn([usize; 2]) -> Model) -> Model {
    let mut model = Model { config: write([8, 64]).config, ..Model::default() };
    for block in 0..2 {
        for (name, n) in [("q_proj", 32), ("k_proj", 8), ("v_proj", 8), ("gate_proj", 40), ("up_proj", 40)] {
            model = model.and(&format!("l.{block}.{name}"), &write([n, 64]));
        }
    }
    model.and("lm_head", &int4([8, 64], 1).plain(Dtype::F16))
}

#[test]
fn each_shape_is_timed_once_alone_and_once_joined() {
    let quantised = (dense(|shape| int4(shape, 32).awq()), "", "int4, groups of 32, zero points");
    let plain = (dense(|shape| int4(shape, 1).plain(Dtype::F16)), " --quantize int4", "int4, ");
    for (model, options, description) in [quantised, plain] {
        let report = bench(&model, &format!("--device cpu --m 2{options}"));
        let expected = [
            "int4 48x64 l.{0-1}.q_proj+k_proj+v_proj",
            "int4 32x64 l.{0-1}.q_proj",
            "int4 8x64 l.{0-1}.k_proj l.{0-1}.v_proj",
            "int4 40x64 l.{0-1}.gate_proj+up_proj",
            "int4 40x64 l.{0-1}.gate_proj l.{0-1}.up_proj",
        ];
        assert_eq!(cases(&report), expected);
        assert!(report["results"][1]["description"].as_str().unwrap().starts_with(description), "{report}");
        assert_eq!(report["left_out"][0]["layers"], "lm_head");
    }
}

#[test]
fn fp8_experts_are_timed_in_one_launch_too() {
    let experts: Vec<_> =
        (0..4).map(|seed| bytes([32, 128], [WHOLE; 2]).reseeded(seed).block_fp8()).collect();
    let model = Model::stack("experts.gate_up_proj", &experts, false);
    for device in ["cpu", "emulator"] {
        let report = bench(&model, &format!("--device {device} --m 2,9 --op swiglu"));
        let results = report["results"].as_array().unwrap();
        let stacks: Value = results.iter().map(|result| json!([result["experts"], result["m"]])).collect();
        assert_eq!(stacks, json!([[4, 2], [4, 9], [null, 2], [null, 9]]));
        assert_eq!(cases(&report)[0], "swiglu 16x128 experts.{0-3}.gate_proj+up_proj");
    }
}

#[test]
fn every_written_format_is_timed_as_it_is_stored() {
    let mut ops = BTreeSet::new();
    for folder in fs::read_dir(testdata()).unwrap().map(|entry| entry.unwrap().path()) {
        let json = |arguments| serde_json::from_str::<Value>(&finish(&mut lowbit_in(&folder, arguments), 0));
        let layer = &json("inspect . --json").unwrap()["layers"][0];
        for options in
            ["bench . --json --m 1 --device cpu", "bench . --json --m 3 --device cpu --quantized-input"]
        {
            let result = &json(options).unwrap()["results"][0];
            ["n", "k", "description"]
                .iter()
                .for_each(|key| assert_eq!(result[key], layer[key], "{folder:?}"));
            ops.insert(result["op"].as_str().unwrap().to_owned());
        }
    }
    assert_eq!(Vec::from_iter(ops), ["fp8", "int4", "int8", "sparse", "ternary"]);
}

#[test]
fn bench_runs_what_tune_stored_for_the_model() {
    let (folder, tuning) = (int4([72, 256], 64).awq().save(), tempfile::tempdir().unwrap());
    let run = |arguments| finish(lowbit_in(&folder, arguments).env("LOWBIT_TUNING_DIR", tuning.path()), 0);
    let report = run("tune . --device emulator --max-m 1");
    assert_line(&report, &["down_proj: int4, groups of 64, zero points"]);
    let row = report.lines().find(|line| line.starts_with("int4")).unwrap();
    assert_eq!(row.split_whitespace().take(4).collect::<Vec<_>>(), ["int4", "1", "72", "256"]);
    assert_line(
        &run("bench . --device emulator --m 1"),
        &[&format!("{}:", row.rsplit("  ").next().unwrap())],
    );
    assert!(fs::read_dir(tuning.path()).unwrap().next().is_some());
}

#[test]
fn sixteen_bit_layers_are_timed_on_request() {
    let model = int4([8, 64], 1).plain(Dtype::F16);
    let timed = cases(&bench(&model, "--device emulator --m 1 --op plain"));
    assert_eq!(timed, [format!("plain 8x64 {LAYER}")]);
}

#[test]
fn a_model_has_its_own_shapes() {
    assert_line(&finish(&mut lowbit_in(".", "bench model --n 64"), 2), &["cannot be used with"]);
}
