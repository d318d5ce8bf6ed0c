//! What the writer stores reads back as what the quantiser made.

use std::fs;

use lowbit_formats::Weights;
use lowbit_formats::checkpoint::{Checkpoint, CheckpointErrorKind, Dtype, Export};
use lowbit_formats::quantize::{Scheme, quantize, relative_error};

use crate::model::{LAYER, Model, Tensor, assert_error};
use crate::samples::{WHOLE, bytes, int4};

fn source(dtype: Dtype) -> Model {
    let layer = |shape| bytes(shape, [1, WHOLE]).plain(dtype).with_bias();
    layer([128, 256])
        .and("k_192", &layer([12, 192]))
        .and("odd", &layer([7, 51]))
        .and("model.embed_tokens", &layer([8, 64]))
        .and("mlp.gate", &layer([4, 64]))
}

#[test]
fn every_scheme_reads_back_whole_and_sharded() {
    let overrides = [(Scheme::Int4, Some(32)), (Scheme::Int8, Some(128)), (Scheme::Fp8, Some(128))];
    let requests = Scheme::ALL.iter().copied().map(|scheme| (scheme, None)).chain(overrides);
    for (index, (scheme, group_size)) in requests.flat_map(|request| [request; 3]).enumerate() {
        let folder = source([Dtype::F16, Dtype::BF16, Dtype::F32][index % 3]).save();
        fs::write(folder.path().join("tokenizer.json"), "{}").unwrap();
        let (original, output) = (Checkpoint::open(folder.path()).unwrap(), folder.path().join("new/model"));
        let mut export = Export::plan(&original, scheme, group_size).unwrap();
        export.shard_bytes = [usize::MAX, 1000][index % 2];
        let mut reports = Vec::new();
        export.write(&output, |report| reports.push(report)).unwrap();
        assert_eq!(output.join("model.safetensors.index.json").exists(), index % 2 == 1);
        assert_eq!(fs::read(output.join("tokenizer.json")).unwrap(), b"{}");

        let written = Checkpoint::open(&output).unwrap();
        assert_eq!(reports.len() + export.skipped().len(), 5);
        for report in reports {
            let (Ok(Weights::Plain(plain)), stored) =
                (original.linear(report.name), written.linear(report.name))
            else {
                panic!("the source is plain")
            };
            let stored = stored.unwrap();
            let group_size = report.group_size.or((scheme == Scheme::Int4).then_some(plain.shape()[1]));
            let expected = quantize(&plain, scheme, group_size).unwrap();
            match (&stored, &expected) {
                // The file holds the scale's reciprocal.
                (Weights::Ternary(stored), Weights::Ternary(expected)) => {
                    assert_eq!((stored.codes(), stored.bias()), (expected.codes(), expected.bias()));
                    assert_eq!(stored.scales()[0], expected.scales()[0].recip().recip());
                }
                _ => assert!(stored == expected, "{scheme} {}", report.name),
            }
            assert_eq!(report.error, relative_error(&plain, &expected));
        }
        for name in export.skipped().iter().map(|(name, _)| *name).chain(["model.embed_tokens", "mlp.gate"]) {
            assert!(written.linear(name).unwrap() == original.linear(name).unwrap(), "{scheme} {name}");
        }
    }
}

#[test]
fn pythons_non_finite_numbers_are_read_and_kept() {
    let folder = source(Dtype::BF16).save();
    let config = r#"{"limits": [NaN, -Infinity, Infinity], "note": "a \" NaN"}"#;
    fs::write(folder.path().join("config.json"), config).unwrap();
    let (model, output) = (Checkpoint::open(folder.path()).unwrap(), folder.path().join("out"));
    Export::plan(&model, Scheme::Int8, None).unwrap().write(&output, |_| ()).unwrap();
    let written: String =
        fs::read_to_string(output.join("config.json")).unwrap().split_whitespace().collect();
    assert!(written.starts_with(r#"{"limits":[NaN,-Infinity,Infinity],"note":"a\"NaN","#), "{written}");
    assert_eq!(Checkpoint::open(output).unwrap().linear(LAYER).unwrap().format_name(), "int8");
}

#[test]
fn groups_shrink_to_divide_k() {
    let folder = source(Dtype::BF16).save();
    let (model, mut sizes) = (Checkpoint::open(folder.path()).unwrap(), Vec::new());
    let export = Export::plan(&model, Scheme::Int4, None).unwrap();
    export.write(&folder.path().join("out"), |layer| sizes.push((layer.name, layer.group_size))).unwrap();
    assert_eq!(sizes, [("k_192", Some(64)), (LAYER, Some(128)), ("odd", None)]);
}

#[test]
fn nothing_is_overwritten_and_a_failure_leaves_nothing() {
    let spoiled = Model::default().with("weight", Tensor::floats(Dtype::F32, &[1, 2], &[1.0, f32::NAN]));
    let (folder, outputs) = (source(Dtype::F32).and("z", &spoiled).save(), tempfile::tempdir().unwrap());
    let model = Checkpoint::open(folder.path()).unwrap();
    let export = Export::plan(&model, Scheme::Int8, None).unwrap();
    assert_eq!(export.write(folder.path(), |_| ()).unwrap_err().kind(), CheckpointErrorKind::AlreadyExists);

    let entries = || fs::read_dir(outputs.path()).unwrap().count();
    let output = outputs.path().join("out");
    assert_error(export.write(&output, |_| assert!(!output.exists())), &["`z.weight`", "column 1 is NaN"]);
    assert_eq!(entries(), 0);
}

#[test]
fn a_folder_that_appears_meanwhile_is_kept() {
    let folder = source(Dtype::F32).save();
    let (model, output) = (Checkpoint::open(folder.path()).unwrap(), folder.path().join("out"));
    let intrude = |_| fs::create_dir_all(output.join("theirs")).unwrap();
    assert!(Export::plan(&model, Scheme::Int8, None).unwrap().write(&output, intrude).is_err());
    assert_eq!(fs::read_dir(&output).unwrap().count(), 1);
}

#[test]
fn impossible_requests_are_refused() {
    let plan = |model: Model, scheme, group_size| {
        Export::plan(&Checkpoint::open(model.save().path()).unwrap(), scheme, group_size).map(|_| ())
    };
    assert_error(plan(int4([8, 64], 32).awq(), Scheme::Int8, None), &["quantised already"]);
    let clash = source(Dtype::F16).with("weight_zero_point", Tensor::floats(Dtype::F16, &[1], &[0.0]));
    assert_error(plan(clash, Scheme::Int4, None), &["weight_zero_point", "has it already"]);
    assert_error(plan(source(Dtype::F16), Scheme::Ternary, Some(64)), &["no groups"]);
    assert_error(plan(source(Dtype::F16), Scheme::Int4, Some(0)), &["group size"]);
    assert_error(plan(int4([7, 64], 1).plain(Dtype::F16), Scheme::Ternary, None), &["multiple of 4"]);
}
