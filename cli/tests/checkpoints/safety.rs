//! No command harms a file or a terminal, or dies without a word.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use lowbit_formats::checkpoint::{Dtype, TensorFile, write_tensor};
use serde_json::json;
use tempfile::TempDir;
use walkdir::WalkDir;

use crate::model::{LAYER, Model};
use crate::samples::{WHOLE, bytes};
use crate::{assert_line, finish, lowbit, lowbit_in, program};

/// A folder with the input `x`, and a model in `m` whose weights have an unusual name. They are f32, which only the CPU runs.
fn scratch(layer: &str) -> TempDir {
    let plain = bytes([64, 192], [1, WHOLE]).plain(Dtype::F32);
    let (model, folder) = (Model::default().and(layer, &plain), TempDir::new().unwrap());
    let path = |name: &str| folder.path().join(name);
    fs::create_dir_all(path("m/extra")).unwrap();
    fs::write(path("m/weights.safetensors"), model.file_bytes(|_| true)).unwrap();
    for name in ["m/config.json", "m/tokenizer.model", "m/LICENSE", "m/vocab", "m/extra/head.bin"] {
        fs::write(path(name), "{}").unwrap();
    }
    write_tensor(path("x"), "x", Dtype::F32, &[192], bytemuck::cast_slice(&[1f32; 192])).unwrap();
    folder
}

fn run(model: &str, output: &str) -> String {
    format!("run {model} --layer {LAYER} --input x --output {output} --device cpu")
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
    let paths = WalkDir::new(folder).into_iter().map(|entry| entry.unwrap().into_path());
    paths.map(|path| (path.clone(), fs::read(path).ok())).collect()
}

/// The program, after a line of the shell's that sets its limits.
fn limited(folder: impl AsRef<Path>, limits: &str, arguments: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{limits}; exec \"$@\""), "sh"]).arg(program()).args(arguments.split(' '));
    shell.current_dir(folder).env("HF_HUB_OFFLINE", "1").env("RAYON_NUM_THREADS", "2");
    shell
}

#[test]
fn run_refuses_its_own_files_under_any_name() {
    let folder = scratch(LAYER);
    let path = |name: &str| folder.path().join(name);
    symlink("m/weights.safetensors", path("soft")).unwrap();
    symlink("m", path("alias")).unwrap();
    fs::hard_link(path("m/config.json"), path("hard")).unwrap();
    fs::hard_link(path("x"), path("twin")).unwrap();
    // As in Hugging Face's cache.
    fs::write(path("blob"), "{}").and_then(|()| symlink("../blob", path("m/tokenizer.json"))).unwrap();
    let before = contents(folder.path());
    let own = [
        "m/weights.safetensors",
        "m/config.json",
        "m/tokenizer.model",
        "m/LICENSE",
        "m/vocab",
        "soft",
        "hard",
        "blob",
    ];
    let others = [
        "alias/extra/../weights.safetensors",
        "m/model.safetensors",
        "m/quantize_config.json",
        "m/params.json",
    ];
    for model in ["m", "m/weights.safetensors", "alias"] {
        for output in own.iter().chain(&others) {
            assert_line(&finish(&mut lowbit_in(&folder, &run(model, output)), 1), &["a file of the model"]);
        }
    }
    // With a second file of tensors, the folder would no longer open.
    for output in ["m/extra/head.bin", "m/y.safetensors"] {
        assert_line(&finish(&mut lowbit_in(&folder, &run("m", output)), 1), &["a file of the model"]);
    }
    assert_line(&finish(&mut lowbit_in(&folder, &run("m", "twin")), 1), &["is the input"]);
    assert!(contents(folder.path()) == before);

    // A result may lie beside weights of the usual name, and be replaced.
    fs::rename(path("m/weights.safetensors"), path("m/model.safetensors")).unwrap();
    for _ in 0..2 {
        finish(&mut lowbit_in(&folder, &run("m", "m/y.safetensors")), 0);
    }
}

#[test]
fn run_refuses_a_link_to_its_standard_output() {
    let folder = scratch(LAYER);
    symlink("log", folder.path().join("stdout")).unwrap();
    let log = File::create(folder.path().join("log")).unwrap();
    assert_line(&finish(lowbit_in(&folder, &run("m", "stdout")).stdout(log), 1), &["a standard stream"]);
    assert!(folder.path().join("stdout").is_symlink());
}

#[test]
fn the_output_is_checked_before_the_model_is_opened() {
    let folder = scratch(LAYER);
    assert_line(
        &finish(&mut lowbit_in(&folder, &run("absent", "nowhere/y")), 1),
        &["nowhere/y: cannot write"],
    );
    let text = finish(&mut lowbit_in(&folder, "quantize absent --scheme int4 --output x"), 1);
    assert_line(&text, &["x exists already"]);
}

#[test]
fn a_closed_standard_output_loses_no_result() {
    let folder = scratch(LAYER);
    for arguments in [&run("m", "y"), "quantize m --scheme int8 --output out"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert_eq!(finish(lowbit_in(&folder, arguments).stdout(writer), 0), "");
    }
    finish(&mut lowbit_in(&folder, &run("m", "expected")), 0);
    let read = |name| fs::read(folder.path().join(name)).unwrap();
    assert_eq!(read("y"), read("expected"));
    assert!(TensorFile::open(folder.path().join("out/model.safetensors")).is_ok());
}

#[test]
fn no_name_reaches_the_terminal_raw() {
    const RAW: [char; 5] = ['\u{1b}', '\u{9b}', '\r', '\u{202e}', '\u{2066}'];
    let odd: String = ['a'].iter().chain(&RAW).collect();
    let folder = scratch(&odd);
    fs::write(folder.path().join(format!("m/{odd}.txt")), "").unwrap();
    fs::write(folder.path().join(format!("m/{odd}.onnx")), "").unwrap();
    for (arguments, status) in [
        ("inspect m".to_owned(), 0),
        (format!("inspect {odd}"), 1),
        (format!("inspect m --{odd}"), 2),
        (format!("run m --layer {odd} --input x --output {odd}.y --device cpu"), 0),
        (format!("run m --layer {odd} --input x --output y --device emulator"), 1),
        (run("m", "y"), 1),
        (format!("quantize m --scheme int8 --output {odd}.out"), 0),
        ("quantize m --scheme int8 --output out --skip b".to_owned(), 1),
        ("bench m --quantize int8 --m 1 --device cpu".to_owned(), 0),
        ("tune m --quantize int8 --max-m 1 --device emulator".to_owned(), 0),
    ] {
        let text =
            finish(lowbit_in(&folder, &arguments).env("LOWBIT_TUNING_DIR", folder.path().join(&odd)), status);
        assert!(!text.contains(RAW) && text.contains(r"\u{202e}"), "{arguments:?}: {text:?}");
    }
}

#[test]
fn advice_names_only_options_that_the_command_has() {
    let folder = scratch(LAYER);
    finish(&mut lowbit_in(&folder, "quantize m --scheme int8 --output q"), 0);
    let run = format!("run --layer {LAYER} --input x --output");
    for arguments in [
        &format!("{run} y m --device emulator"),
        &format!("{run} y q --quantize int4"),
        &format!("{run} x m"),
        "quantize m --scheme int8 --output q",
        "bench m --device cpu",
        "bench q --quantize int4 --device cpu",
        "tune m --device emulator",
        "tune q --op fp8 --device emulator",
    ] {
        let text = finish(lowbit_in(&folder, arguments).env("LOWBIT_TUNING_DIR", folder.path()), 1);
        let help = finish(lowbit(arguments.split(' ').next().unwrap()).arg("--help"), 0);
        let options: Vec<_> = text.split_whitespace().filter(|word| word.starts_with("--")).collect();
        assert!(
            !options.is_empty() && options.iter().all(|option| help.contains(option)),
            "{arguments}: {text}"
        );
    }
}

#[test]
fn a_layer_too_large_for_memory_is_an_error() {
    const BYTES: u64 = 1 << 31;
    let folder = scratch(LAYER);
    let layout = json!({"dtype": "BF16", "shape": [1 << 15, 1 << 15], "data_offsets": [0, BYTES]});
    let header = json!({format!("{LAYER}.weight"): layout}).to_string();
    // Its zeros take no room on the disk.
    let mut file = File::create(folder.path().join("m/weights.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + BYTES).unwrap();
    for arguments in [
        &run("m", "y"),
        "inspect m",
        "quantize m --scheme int4 --output y",
        "bench m --quantize int4 --device cpu",
    ] {
        assert_line(
            &finish(&mut limited(&folder, "ulimit -d 500000", arguments), 1),
            &["error:", LAYER, "memory"],
        );
        assert!(!folder.path().join("y").exists());
    }
}

/// A limit on file size stands in for both: it kills the process mid-write, or with its signal ignored, fails
/// the write as a full disk does.
#[test]
fn quantize_leaves_nothing_when_it_is_killed_or_cannot_write() {
    let folder = scratch(LAYER);
    let before = contents(folder.path());
    for (signal, status) in [("trap '' XFSZ", Some(1)), ("ulimit -c 0", None)] {
        let limits = format!("{signal}; ulimit -f 16");
        let output = limited(&folder, &limits, "quantize m --scheme int8 --output out").output().unwrap();
        assert_eq!(output.status.code(), status);
        assert_eq!(String::from_utf8_lossy(&output.stderr).contains("nothing was written"), status.is_some());
        assert!(contents(folder.path()) == before);
    }
}
