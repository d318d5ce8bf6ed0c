//! Turns errors and panics into codes and messages.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use lowbit::{CheckpointErrorKind, Error, Result};

/// How a call ended. `lowbit_last_error` has the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum LowbitStatus {
    /// It succeeded.
    Ok = 0,
    /// An argument was refused, and nothing was launched.
    Invalid = 1,
    /// This device cannot do what was asked.
    Unsupported = 2,
    /// There is no such GPU, or no driver.
    NoGpu = 3,
    /// Host or device memory ran out. The device is still usable.
    OutOfMemory = 4,
    /// The driver is unusable, or a call into it failed.
    Cuda = 5,
    /// A checkpoint could not be read.
    Checkpoint = 6,
    /// A fault in lowbit itself.
    Internal = 7,
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// The message of this thread's latest failed call, in UTF-8, or "" if there was none.
/// It stays valid until another call fails on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn lowbit_last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function.
pub fn guard(work: impl FnOnce() -> Result<()>) -> LowbitStatus {
    let (status, message) = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return LowbitStatus::Ok,
        Ok(Err(error)) => (status_of(&error), error.to_string()),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
            (LowbitStatus::Internal, format!("a fault in lowbit, which is worth reporting: {text}"))
        }
    };
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // A thread that is ending has no place for a message, but still gets the code.
    LAST_ERROR.try_with(|last| last.replace(message)).ok();
    status
}

fn status_of(error: &Error) -> LowbitStatus {
    match error {
        Error::Format(lowbit::formats::Error::OutOfMemory { .. }) => LowbitStatus::OutOfMemory,
        Error::Checkpoint(error) => match error.kind() {
            CheckpointErrorKind::OutOfMemory => LowbitStatus::OutOfMemory,
            _ => LowbitStatus::Checkpoint,
        },
        Error::Invalid(_) | Error::Format(_) => LowbitStatus::Invalid,
        Error::Unsupported(_) => LowbitStatus::Unsupported,
        Error::NoGpu(_) => LowbitStatus::NoGpu,
        Error::OutOfMemory { .. } => LowbitStatus::OutOfMemory,
        Error::Driver(_) | Error::Cuda { .. } => LowbitStatus::Cuda,
        _ => LowbitStatus::Internal,
    }
}

/// The error for an integer that is none of its family's constants.
pub fn unknown(family: &str, value: u32) -> Error {
    Error::Invalid(format!("{value} is not one of the {family}_* constants that this call takes"))
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    #[test]
    fn a_panic_becomes_a_code_and_a_message() {
        assert_eq!(guard(|| panic!("planted\0{}", 7)), LowbitStatus::Internal);
        // SAFETY: the message is a C string until the next failure.
        let message = unsafe { CStr::from_ptr(lowbit_last_error()) };
        assert!(message.to_string_lossy().ends_with("planted\\07"), "{message:?}");
    }
}
