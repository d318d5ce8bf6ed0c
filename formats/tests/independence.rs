//! A fault in code that a reference shares with a back end would cancel out, so the references may use none.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use regex_lite::Regex;

/// What the references may use, none of which computes a value.
const HARMLESS: [&[&str]; 4] = [
    &["error", "limits", "moe", "op", "threads"],
    &["new", "run", "shape", "dtype", "n", "bias", "expert"],
    &["validate", "check_block_input", "check_length", "check_matrix", "check_shape", "check_tokens"],
    // The standard library has these names too.
    &["copied", "default", "from", "from_bits", "to_bits", "is_nan", "fmt"],
];

fn source() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

/// A file's code, or a folder's, without comments and unit tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return entries(path).map(|path| code(&path)).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let shipped = text.split("#[cfg(test)]").next().unwrap();
    Regex::new("//.*").unwrap().replace_all(shipped, "").into_owned()
}

fn captures(pattern: &str, text: &str) -> BTreeSet<String> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found[1].to_owned()).collect()
}

/// The modules and functions of the rest of the crate that `text` imports or calls.
fn shared(text: &str) -> Vec<String> {
    let mut theirs = BTreeSet::from(["lowbit_kernels".to_owned()]);
    for path in entries(&source()).filter(|path| !path.ends_with("reference")) {
        theirs.insert(path.file_stem().unwrap().to_str().unwrap().to_owned());
        // These two add no methods to weights or matrices, so only their paths lead to them.
        if !path.ends_with("checkpoint") && !path.ends_with("cases") {
            theirs.extend(captures(r"\bfn (\w+)", &code(&path)));
        }
    }
    let text = &Regex::new(r"\b(self|super)::\w+").unwrap().replace_all(text, "own");
    let imports = Vec::from_iter(captures(r"\buse (crate::[^;]*);", text)).join(" ");
    let mut used = captures(r"(\w+)", &imports);
    for pattern in [r"\.(\w+)(?:\(|::<)", r"::(\w+)", r"\b(lowbit_kernels)\b"] {
        used.extend(captures(pattern, text));
    }
    used.intersection(&theirs).filter(|name| !HARMLESS.concat().contains(&name.as_str())).cloned().collect()
}

#[test]
fn the_references_use_no_other_code_that_computes() {
    let shared = shared(&code(&source().join("reference")));
    assert!(
        shared.is_empty(),
        "the references use {shared:?}; read the stored fields instead, or rename one side if only the name is shared"
    );
}

#[test]
fn each_way_of_sharing_is_found() {
    assert_eq!(shared("let scale = weights.scale(row, block);"), ["scale"]);
    assert_eq!(shared("values.map(E4m3::to_f32)"), ["to_f32"]);
    assert_eq!(shared("use crate::{\n    Weights, cpu,\n};"), ["cpu"]);
    assert_eq!(
        shared("crate::quantize::activations::int8_scale(x)"),
        ["activations", "int8_scale", "quantize"]
    );
    assert_eq!(shared("use lowbit_kernels::layout::swizzle;"), ["lowbit_kernels"]);
}
