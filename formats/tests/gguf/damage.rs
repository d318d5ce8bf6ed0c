//! Damaged files get errors that name the cause.

use std::fs;

use lowbit_formats::checkpoint::{Checkpoint, CheckpointErrorKind};
use tempfile::TempDir;

use crate::file::{self, File, array, string};
use crate::model::{assert_error, rows};

fn sound() -> File {
    File::of("llama").tensor("a.weight", &[2, 32], 8, vec![0; 68]).counting("b.weight", &[1, 2], 1.0)
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let bytes = sound().bytes();
    for length in 0..bytes.len() {
        assert_error(file::open(&bytes[..length]), &["model.gguf", "truncated"]);
    }
}

#[test]
fn headers_that_cannot_be_true_are_refused() {
    let patched = |at: usize, new: &[u8]| {
        let mut bytes = sound().bytes();
        bytes[at..at + new.len()].copy_from_slice(new);
        bytes
    };
    let edited = |change: &dyn Fn(&mut File)| {
        let mut file = sound();
        change(&mut file);
        file.bytes()
    };
    let with_key = |kind, value: Vec<u8>| sound().key("odd", kind, value).bytes();
    for (bytes, phrases) in [
        (patched(0, b"GGML"), ["does not start", "GGUF"]),
        (patched(4, &[1]), ["version is 1", "2 and 3"]),
        (patched(4, &[0, 0, 0, 3]), ["version", "big-endian"]),
        (patched(8, &[0xff; 8]), ["number of tensors", "18446744073709551615"]),
        (patched(16, &[0xff; 4]), ["number of keys", "4294967295"]),
        (patched(24, &[0xff; 8]), ["name of key 0", "remain"]),
        (patched(32, &[0xff]), ["name of key 0", "UTF-8"]),
        (with_key(13, vec![0]), ["`odd`", "type 13"]),
        (with_key(9, array(10, 1 << 61)), ["length of `odd`", "remain"]),
        (with_key(9, array(9, 1).repeat(100)), ["`odd`", "deep"]),
        (sound().key(&"x".repeat(300), 0, [0]).bytes(), ["300 bytes", "limit"]),
        (sound().size("general.alignment", 0).bytes(), ["general.alignment", "power of two"]),
        (sound().key("general.alignment", 8, string("32")).bytes(), ["general.alignment", "whole number"]),
        (edited(&|file| file.keys.push(file.keys[0].clone())), ["general.architecture", "twice"]),
        (edited(&|file| file.tensors[1].name = "a.weight".into()), ["`a.weight`", "two tensors"]),
        (edited(&|file| file.tensors[1].offset = Some(1 << 40)), ["`b.weight`", "past the end"]),
        (edited(&|file| file.tensors[1].offset = Some(u64::MAX - 31)), ["`b.weight`", "past the end"]),
        (edited(&|file| file.tensors[1].offset = Some(72)), ["`b.weight`", "alignment"]),
        (edited(&|file| file.tensors[1].offset = Some(64)), ["`b.weight`", "ends at 68"]),
        (edited(&|file| file.tensors[0].shape = vec![1 << 62, 32]), ["`a.weight`", "past the end"]),
        (edited(&|file| file.tensors[0].shape = vec![1; 5]), ["`a.weight`", "5 dimensions"]),
        (edited(&|file| file.tensors[0].shape = vec![2, 31]), ["`a.weight`", "blocks of 32"]),
        (
            sound().tensor("blk.0.ffn_up_exps.weight", &[1 << 40, 0, 1], 0, vec![]).bytes(),
            ["ffn_up_exps", "experts"],
        ),
    ] {
        assert_error(file::open(&bytes), &phrases);
    }
}

#[test]
fn a_layer_that_cannot_be_read_leaves_the_others() {
    for (file, phrases) in [
        (sound().tensor("c.weight", &[1, 256], 16, vec![0; 66]), ["`c.weight`", "IQ2_XXS"]),
        (sound().tensor("c.weight", &[1, 7], 999, vec![0; 3]), ["`c.weight`", "999, which is unknown"]),
        (
            sound().counting("c.weight", &[1, 1], 0.0).counting("c.scale", &[1], 2.0),
            ["`c.scale`", "does not apply"],
        ),
        (sound().counting("c.weight", &[0, 1], 0.0), ["`c.weight`", "N (output channels) is 0"]),
    ] {
        let model = file.open().unwrap();
        assert_eq!(model.layer_names(), ["a", "b", "c"]);
        assert_eq!(model.linear("c").unwrap_err().kind(), CheckpointErrorKind::Unsupported);
        assert_error(model.linear("c"), &phrases);
        assert_eq!(rows(&model.linear("b").unwrap()), [[1.0, 2.0]]);
    }
}

#[test]
fn parts_must_all_be_there_and_agree() {
    let part = |file: File, number: u16, tensors: i32| {
        file.key("split.no", 2, number.to_le_bytes()).key("split.count", 2, [2, 0]).key(
            "split.tensors.count",
            5,
            tensors.to_le_bytes(),
        )
    };
    let open = |parts: &[File]| {
        let folder = TempDir::new().unwrap();
        let path = |number: usize| folder.path().join(format!("m-0000{}-of-00002.gguf", number + 1));
        parts.iter().enumerate().for_each(|(number, part)| fs::write(path(number), part.bytes()).unwrap());
        Checkpoint::open(path(0)).map(|model| model.layer_names().join(" "))
    };
    let first = || part(File::of("llama"), 0, 2);
    assert_eq!(open(&[first(), part(sound(), 1, 2)]).unwrap(), "a b");
    assert_error(open(&[first()]), &["m-00002-of-00002.gguf", "part 2 of 2", "missing"]);
    assert_error(open(&[first(), part(sound(), 0, 2)]), &["m-00002", "`split.no` is 0"]);
    assert_error(open(&[first(), part(sound(), 1, 3)]), &["m-00002", "`split.tensors.count` is 3"]);
    assert_error(open(&[first(), part(sound().without("b.weight"), 1, 2)]), &["hold 1 tensors"]);
    assert_error(open(&[part(sound(), 0, 4), part(sound(), 1, 4)]), &["m-00002", "two tensors"]);
    assert_error(first().open(), &["`split.count` is 2", "name"]);
}
