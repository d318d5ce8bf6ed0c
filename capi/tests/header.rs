//! The committed header is the generated one, and a C program works through it.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

const CRATE: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_header_is_current() {
    let root = Path::new(CRATE);
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let mut generated = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(root.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut generated);

    let header = root.join("include/lowbit.h");
    if env::var_os("LOWBIT_WRITE_HEADER").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(
        fs::read(header).unwrap() == generated,
        "lowbit.h is stale; run this test with LOWBIT_WRITE_HEADER=1"
    );
}

/// Builds a program against the shared library, which lies beside this test, and gives what it printed.
fn run(compiler: &str, standard: &str, source: &str) -> String {
    let this = env::current_exe().unwrap();
    let libraries = this.parent().unwrap();
    let program =
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{}-{compiler}", source.replace('/', "-")));
    let built = Command::new(compiler)
        .current_dir(CRATE)
        .args([standard, "-Wall", "-Wextra", "-Werror", "-pedantic", "-Iinclude", source, "-llowbit_c", "-L"])
        .args([libraries, Path::new("-o"), &program])
        .status();
    assert!(built.unwrap_or_else(|error| panic!("cannot run {compiler}: {error}")).success());

    let ended = Command::new(program).env("LD_LIBRARY_PATH", libraries).output().unwrap();
    let printed = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    assert!(ended.status.success(), "{source} gave {}: {printed}", ended.status);
    printed
}

#[test]
fn the_example_gives_its_sums_in_c_and_in_cpp() {
    for (compiler, standard) in [("cc", "-std=c99"), ("c++", "-std=c++11")] {
        assert_eq!(run(compiler, standard, "examples/layer.c"), "y = 1.5 -5\n");
    }
}

#[test]
fn bad_calls_give_codes_and_messages() {
    let printed = run("cc", "-std=c99", "tests/bad_calls.c");
    assert!(printed.contains("bitlinear_int8xint2 did not run: M, N and K are 1, 7 and 32"), "{printed}");
}

#[test]
fn a_layer_takes_a_norm() {
    assert_eq!(run("cc", "-std=c99", "tests/norm.c"), "");
}

#[test]
fn fp4_weights_give_their_sums_and_refuse_bad_parts() {
    assert_eq!(run("cc", "-std=c99", "tests/fp4.c"), "");
}

#[test]
fn expert_blocks_give_their_sums_and_refuse_bad_calls() {
    assert_eq!(run("cc", "-std=c99", "tests/moe.c"), "");
}

#[test]
fn a_checkpoint_is_listed_fused_sliced_and_saved() {
    assert_eq!(run("cc", "-std=c99", "tests/checkpoint.c"), "");
}

#[test]
#[cfg(target_os = "linux")]
fn a_lack_of_host_memory_gives_a_code() {
    assert_eq!(run("cc", "-std=c99", "tests/no_memory.c"), "");
}
