//! Runs a test in a process of its own, whose `libcuda.so.1` is the mock.

use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;

use crate::compiled::FOLDER;

const FAULT: &str = "MOCK_CUDA";
/// The mock's green context, its stream, and its SMs.
pub const GREEN_CONTEXT: usize = 0x9e;
pub const GREEN_STREAM: usize = 0x6000;
pub const GREEN_SMS: usize = 24;

/// Runs `test` against a driver with this fault; "none" is a sound H100.
pub fn with_driver(fault: &str, test: impl FnOnce()) {
    if let Ok(ours) = std::env::var(FAULT) {
        if ours == fault {
            test();
        }
        return;
    }
    let name = std::thread::current().name().unwrap().to_owned();
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", &name, "--nocapture"])
        .env(FAULT, fault)
        .env("LD_LIBRARY_PATH", if fault == "corrupt" { FOLDER.join("corrupt") } else { FOLDER.clone() })
        .env_remove("LOWBIT_FORCE_SM80")
        .output()
        .unwrap();
    let log = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && log.contains("1 passed"), "with the fault {fault}:\n{log}");
    print!("{log}");
}

/// A function of the mock that lowbit has open.
fn function<F: Copy>(name: &str) -> F {
    // SAFETY: the mock has no initialisers.
    static MOCK: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    // SAFETY: the callers below give each symbol's type.
    unsafe { *MOCK.get(name.as_bytes()).unwrap() }
}

/// How many calls there were to driver functions whose names start so.
pub fn calls(prefix: &CStr) -> usize {
    function::<extern "C" fn(*const c_char) -> usize>("mock_calls")(prefix.as_ptr())
}

/// Grid, block, shared bytes, cluster, dependent, stream, and the first eight bytes of the parameters.
pub fn last_launch() -> [usize; 7] {
    let mut launch = [0; 7];
    function::<extern "C" fn(&mut [usize; 7])>("mock_last_launch")(&mut launch);
    launch
}

/// Acts as if another thread were capturing in global mode, or stops that.
pub fn capture_globally(capturing: bool) {
    function::<extern "C" fn(bool)>("mock_capture_globally")(capturing);
}

pub fn push_context(context: usize) {
    assert_eq!(function::<extern "C" fn(usize) -> i32>("cuCtxPushCurrent_v2")(context), 0);
}

pub fn current_context() -> usize {
    let mut context = 0;
    assert_eq!(function::<extern "C" fn(&mut usize) -> i32>("cuCtxGetCurrent")(&mut context), 0);
    context
}
