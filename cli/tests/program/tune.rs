//! `lowbit tune`.

use std::fs;

use crate::{exits, lowbit};

const VARIABLE: &str = "LOWBIT_TUNING_DIR";
const SMALL: &str = "--device emulator --n 72 --k 272";

#[test]
fn it_reports_each_m_of_each_operation_and_bench_runs_the_winner() {
    let folder = tempfile::tempdir().unwrap();
    let report = exits(lowbit(&format!("tune {SMALL}")).env(VARIABLE, folder.path()), 0, "stored in");
    for op in ["int4", "int8", "ternary", "fp8", "swiglu", "sparse"] {
        let rows: Vec<&str> = report.lines().filter(|line| line.split(' ').next() == Some(op)).collect();
        let tokens: Vec<&str> = rows.iter().filter_map(|row| row.split_whitespace().nth(1)).collect();
        assert_eq!(tokens, ["1", "2"], "{report}");
        let winner = format!("{}:", rows[1].rsplit("  ").next().unwrap());
        exits(lowbit(&format!("bench {SMALL} --op {op} --m 2")).env(VARIABLE, folder.path()), 0, &winner);
    }
}

#[test]
fn a_norm_adds_winners_of_its_own() {
    let folder = tempfile::tempdir().unwrap();
    let entries_after = |flags: &str| {
        exits(
            lowbit(&format!("tune {SMALL} --op int4 {flags}")).env(VARIABLE, folder.path()),
            0,
            "stored in",
        );
        let files = fs::read_dir(folder.path()).unwrap().map(|file| fs::read_to_string(file.unwrap().path()));
        files.map(|text| text.unwrap().matches("\"choice\"").count()).sum::<usize>()
    };
    assert_eq!([entries_after(""), entries_after("--norm")], [2, 4]);
}

#[test]
fn it_needs_a_gpu_and_a_folder_that_it_can_write() {
    assert!(!exits(&mut lowbit("tune"), 1, "no CUDA device").contains("CPU"), "the CPU cannot be tuned");
    exits(&mut lowbit("tune --device cpu"), 1, "tune on an NVIDIA GPU");
    exits(&mut lowbit("tune --max-m 0"), 2, "--max-m");
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "mine").unwrap();
    exits(lowbit(&format!("tune {SMALL}")).env(VARIABLE, file.path()), 1, VARIABLE);
    assert_eq!(fs::read(&file).unwrap(), b"mine");
}
