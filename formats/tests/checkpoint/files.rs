//! The ways in which a model's files reach a disk.

use std::fs;

use lowbit_formats::checkpoint::{Checkpoint, Dtype};
use serde_json::json;

use crate::model::{LAYER, Model};
use crate::samples::int4;

fn sample() -> Model {
    int4([16, 128], 64).awq().with_bias()
}

#[test]
fn a_config_reads_the_same_however_it_was_saved() {
    let model =
        sample().set("quant_method", "AWQ").set("version", "Gemm").set("comment", json!({"by": ["é"]}));
    let folder = model.save();
    let text = format!("\u{feff}{:#}", model.config).replace('\n', "\r\n");
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(folder.path().join("config.json"), bytes).unwrap();
        model.check_at(folder.path(), "byte-order mark");
    }
}

#[test]
fn one_file_takes_the_config_beside_it_and_may_have_any_name() {
    let (model, folder) = (sample(), sample().save());
    let renamed = folder.path().join("awq_model-4bit-64g.safetensors");
    fs::rename(folder.path().join("model.safetensors"), &renamed).unwrap();
    model.check_at(&renamed, "file");
    model.check_at(folder.path(), "folder");
}

#[cfg(unix)]
#[test]
fn hugging_faces_cache_of_links_works() {
    let (model, cache) = (sample(), tempfile::tempdir().unwrap());
    let (blobs, snapshot) = (cache.path().join("blobs"), cache.path().join("snapshots/main"));
    fs::create_dir_all(&blobs).and_then(|()| fs::create_dir_all(&snapshot)).unwrap();
    let original = model.save_sharded();
    for (blob, entry) in fs::read_dir(original.path()).unwrap().map(Result::unwrap).enumerate() {
        fs::copy(entry.path(), blobs.join(blob.to_string())).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), snapshot.join(entry.file_name())).unwrap();
    }
    model.check_at(&snapshot, "snapshot");
    crate::model::assert_error(Checkpoint::open(cache.path()), &["under `snapshots`"]);
}

#[test]
fn tensors_need_not_be_aligned() {
    let (model, folder) = (sample(), sample().save());
    let mut bytes = model.file_bytes(|_| true);
    let header = u64::from_le_bytes(bytes[..8].try_into().unwrap());
    bytes.insert(8 + header as usize, b' ');
    bytes[..8].copy_from_slice(&(header + 1).to_le_bytes());
    fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
    model.check_at(folder.path(), "odd header");
}

#[test]
fn layers_are_listed_in_numerical_order() {
    let layer = int4([8, 8], 8).plain(Dtype::F16).with_bias();
    let folder = sample().and("l.10.up", &layer).and("l.9.up", &sample()).and("l.9.gate", &layer).save();
    assert_eq!(
        Checkpoint::open(folder.path()).unwrap().layer_names(),
        ["l.9.gate", "l.9.up", "l.10.up", LAYER]
    );
}

#[test]
fn a_models_files_are_known_even_from_one_shard() {
    let folder = sample().save_sharded();
    for other in ["tokenizer.model", "y.safetensors", "notes.txt"] {
        fs::write(folder.path().join(other), "").unwrap();
    }
    let shards = (0..4).map(|number| format!("{number}.safetensors"));
    let others = ["config.json", "model.safetensors.index.json", "tokenizer.model"].map(str::to_owned);
    let expected: Vec<_> = shards.chain(others).map(|name| folder.path().join(name)).collect();
    for path in [folder.path(), &expected[2]] {
        assert_eq!(Checkpoint::open(path).unwrap().files(), expected);
    }
}
