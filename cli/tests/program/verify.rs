use crate::{exits, lowbit};

#[test]
fn every_operation_passes_on_the_cpu() {
    let text = exits(&mut lowbit("verify --device cpu --seed 7"), 0, "match the reference on cpu");
    assert_eq!(text.matches("54 of 54 cases passed").count(), 15, "{text}");
}

#[test]
fn with_no_gpu_the_emulator_runs_and_each_case_of_one_shape_is_shown() {
    let text = exits(&mut lowbit("verify --op int4 --m 3 --n 70 --k 200"), 0, "device: emulator");
    assert_eq!(text.matches("passed   int4 3x70x200").count(), 6, "{text}");
    assert!(text.contains("|difference| 0.000e0") && text.contains("sm_90a"), "{text}");
}

#[test]
fn the_sm_80_kernels_can_be_forced() {
    let forced = |arguments: &str, value: &str| {
        let mut command = lowbit(&format!("verify --m 2 --n 20 --k 64 {arguments}"));
        command.env("LOWBIT_FORCE_SM80", value);
        command
    };
    let text = exits(&mut forced("", "1"), 0, "sm_80 kernels");
    assert!(text.contains("fp8") && !text.contains("skipped"), "{text}");
    exits(forced("--op fp8", "0").env("LOWBIT_FORCE_SM89", "1"), 0, "sm_89 kernels");
    exits(&mut forced("", "yes"), 1, "set it to 1");
}

#[test]
fn shapes_past_the_limits_are_refused() {
    exits(&mut lowbit("verify --m 1 --n 0 --k 8"), 1, "N (output channels) is 0");
    exits(&mut lowbit("verify --m 18446744073709551615 --n 8 --k 8"), 1, "M (tokens)");
    exits(&mut lowbit("verify --m 1000000 --n 1000000 --k 8"), 1, "largest tensor");
}
