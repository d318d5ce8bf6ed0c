use crate::{exits, lowbit};

#[test]
fn every_format_passes_on_the_cpu() {
    let text = exits(&mut lowbit("verify --device cpu --only blocks --seed 3"), 0, "ok: 350 cases");
    for format in ["int4", "int8", "ternary", "fp8", "sparse"] {
        let passed = |line: &str| line.starts_with(&format!("{format} experts")) && line.contains("25 of 25");
        assert!(text.lines().any(passed), "{text}");
    }
}

#[test]
fn blocks_run_unless_they_are_left_out() {
    exits(&mut lowbit("verify --device cpu --op int8"), 0, "ok: 79 cases");
    exits(&mut lowbit("verify --device cpu --op int8 --only layers"), 0, "ok: 54 cases");
}

#[test]
fn one_shape_shows_each_family_under_each_traffic_on_the_emulator() {
    let text =
        exits(&mut lowbit("verify --op int4 --m 3 --n 40 --k 64 --experts 4 --top-k 2"), 0, "on emulator");
    assert_eq!(text.matches(" 3x64x40 ").count(), 25, "{text}");
    for family in ["mixtral", "qwen2", "qwen3next", "deepseekv3", "gptoss"] {
        for traffic in ["router", "even", "skewed", "same", "awkward"] {
            assert!(text.contains(&format!("2-of-4 {family} {traffic}")), "{family} {traffic}:\n{text}");
        }
    }
}

#[test]
fn a_card_without_fp8_instructions_runs_every_format_of_experts() {
    let mut command = lowbit("verify --m 2 --n 32 --k 64 --experts 3 --top-k 2");
    exits(command.env("LOWBIT_FORCE_SM80", "1"), 0, "ok: 350 cases");
}

#[test]
fn sizes_that_make_no_block_are_refused() {
    let sized = |options: &str| lowbit(&format!("verify --device cpu --m 1 --n 8 --k 8 {options}"));
    exits(&mut sized("--experts 0 --top-k 1"), 1, "the number of experts is 0");
    exits(&mut sized("--experts 2 --top-k 3"), 1, "top_k");
    exits(&mut sized("--experts 2"), 2, "--top-k");
    exits(&mut sized("--only blocks"), 2, "cannot be used with");
    exits(&mut lowbit("verify --experts 2 --top-k 1"), 2, "--m");
}
