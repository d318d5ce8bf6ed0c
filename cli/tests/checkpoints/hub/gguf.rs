//! Repositories of GGUF files.

use std::fs;

use super::{NAME, Site};
use crate::{assert_line, finish, testdata};

#[test]
fn only_the_chosen_model_is_fetched_with_all_its_parts() {
    let stored = |name: &str| fs::read(testdata().with_file_name("gguf").join(name)).unwrap();
    let site = Site::serving(&tempfile::tempdir().unwrap());
    let inspect = |variant: &str| site.lowbit(&format!("inspect {NAME}{variant}"));
    for part in 1..=3 {
        let ending = format!("0000{part}-of-00003.gguf");
        let bytes = stored(&format!("llama-split/model-{ending}"));
        site.hub.state().files.insert(format!("big/tiny-Q4_K_M-{ending}"), bytes);
    }
    site.hub.state().files.insert("mmproj-F16.gguf".into(), Vec::new());
    let split = finish(&mut inspect(""), 0);
    assert_line(&split, &["blk.0.attn_q"]);

    site.hub.state().files.insert("tiny.BF16.gguf".into(), stored("types/model.gguf"));
    assert_line(&finish(&mut inspect(""), 1), &["several GGUF models", "tiny-Q4_K_M, tiny.BF16"]);
    assert_line(&finish(&mut inspect(":F16"), 1), &["`F16`", "tiny.BF16"]);
    assert_eq!(finish(&mut inspect(":q4_k_m"), 0), split);
    assert!(!site.hub.requests().iter().any(|request| request.contains("F16")));
    assert_line(&finish(&mut inspect(":BF16"), 0), &["TQ2_0"]);
    for variant in [":Q4_K_M", ":Q4_K_M@main"] {
        assert_eq!(finish(inspect(variant).env("HF_HUB_OFFLINE", "1"), 0), split);
    }
}
