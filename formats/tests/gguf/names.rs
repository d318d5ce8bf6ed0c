//! Finding a model's files and its layers.

use std::fs;

use lowbit_formats::checkpoint::{Checkpoint, Export};
use lowbit_formats::quantize::Scheme;
use tempfile::TempDir;

use crate::file::{self, File, array, string};
use crate::model::{assert_error, check_slices, rows};
use crate::testdata;

#[test]
fn any_part_or_the_folder_opens_a_split_model() {
    let whole = Checkpoint::open(testdata("gguf/llama-split")).unwrap();
    assert_eq!((whole.layer_names().len(), whole.files().len()), (9, 3));
    assert_eq!(whole.tensor("output_norm.weight").unwrap().to_f32().unwrap().len(), 256);
    for part in whole.files() {
        assert_eq!(Checkpoint::open(part).unwrap().layer_names(), whole.layer_names());
    }
    assert_error(Export::plan(&whole, Scheme::Int4, None).map(drop), &["GGUF", "safetensors"]);
}

#[test]
fn a_file_is_known_by_its_contents_and_a_folder_must_have_one_model() {
    let (folder, bytes) =
        (TempDir::new().unwrap(), File::default().counting("a.weight", &[1, 1], 0.0).bytes());
    ["blob", "one.gguf", "two.gguf"]
        .iter()
        .for_each(|name| fs::write(folder.path().join(name), &bytes).unwrap());
    assert_eq!(Checkpoint::open(folder.path().join("blob")).unwrap().layer_names(), ["a"]);
    assert_error(Checkpoint::open(&folder), &["several", "one.gguf, two.gguf"]);
}

#[test]
fn version_2_any_alignment_and_every_type_of_key_are_read() {
    let nested = [array(9, 2), array(8, 1), string("token"), array(2, 3), vec![0; 6]].concat();
    let mut file = File::default().size("general.alignment", 128).key("nested", 9, nested).key(
        "long",
        8,
        string(&"x".repeat(999)),
    );
    for (kind, bytes) in
        [(0, 1), (1, 1), (2, 2), (3, 2), (4, 4), (5, 4), (6, 4), (7, 1), (10, 8), (11, 8), (12, 8)]
    {
        file = file.key(&format!("type {kind}"), kind, vec![1; bytes]);
    }
    let mut bytes = file.counting("a.weight", &[1, 3], 0.0).counting("b.weight", &[1, 2], 7.0).bytes();
    bytes[4] = 2;
    assert_eq!(rows(&file::open(&bytes).unwrap().linear("b.weight").unwrap()), [[7.0, 8.0]]);
}

#[test]
fn a_missing_head_is_the_embeddings() {
    let tied = File::default().counting("token_embd.weight", &[1, 1], 5.0).counting("output.bias", &[1], 2.0);
    for (file, weight) in [(tied.clone(), 5.0), (tied.counting("output.weight", &[1, 1], 9.0), 9.0)] {
        for name in ["output", "lm_head"] {
            let head = file.open().unwrap().linear(name).unwrap();
            assert_eq!((rows(&head).concat(), head.bias()), (vec![weight], Some(&[2.0][..])));
        }
    }
}

#[test]
fn hugging_faces_names_give_its_order_of_rows_and_biases() {
    let attention = |architecture| {
        let file = File::of(architecture)
            .size("llama.attention.head_count", 2)
            .size("llama.attention.head_count_kv", 1);
        ["q", "k", "v"].iter().fold(file, |file, part| {
            file.counting(&format!("blk.0.attn_{part}.weight"), &[8, 1], 0.0).counting(
                &format!("blk.0.attn_{part}.bias"),
                &[8],
                0.0,
            )
        })
    };
    let order = |file: &File, name: &str| {
        file.open().unwrap().linear(name).map(|weights| {
            assert!(
                rows(&weights).concat().into_iter().eq(weights
                    .bias()
                    .unwrap()
                    .iter()
                    .map(|&bias| f64::from(bias)))
            );
            String::from_iter(weights.bias().unwrap().iter().map(f32::to_string))
        })
    };
    let [q, k, v] = ["q", "k", "v"].map(|part| format!("model.layers.0.self_attn.{part}_proj"));
    let llama = attention("llama");
    assert_eq!(
        [&q, &k, &v, "blk.0.attn_q"].map(|name| order(&llama, name).unwrap()),
        ["02134657", "02461357", "01234567", "01234567"]
    );
    check_slices(&llama.open().unwrap(), &q, "rows in another order");
    assert_eq!(order(&attention("qwen3"), &q).unwrap(), "01234567");
    assert_error(order(&attention("granite"), &q), &["`granite`", "ask for `blk.0.attn_q`"]);
    for heads in [0, 3, 8] {
        assert_error(
            order(&llama.clone().size("llama.attention.head_count", heads), &q),
            &["head_count", "8 rows"],
        );
    }
    assert_error(order(&llama, "blk.0.atn_q"), &["no layer", "`blk.0.attn_q`"]);
}
