//! Checked reads and writes through the caller's pointers. Each relies on the crate's safety rule.

use std::ffi::{CStr, c_char};

use bytemuck::Pod;
use lowbit::formats::buffer;
use lowbit::{Error, Result};

use crate::status::{LowbitStatus, guard};

/// A larger `size` is one that the caller left unset.
const MAX_STRUCT_BYTES: usize = 4096;

fn check<T>(name: &str, pointer: *const T) -> Result<()> {
    checked_address(name, pointer, align_of::<T>() as u64).map(drop)
}

/// The address of a pointer that is aligned and not null.
pub fn checked_address<T>(name: &str, pointer: *const T, alignment: u64) -> Result<u64> {
    match pointer as u64 {
        0 => Err(Error::Invalid(format!("`{name}` is null"))),
        address if address.is_multiple_of(alignment) => Ok(address),
        _ => Err(Error::Invalid(format!("`{name}` must be at a multiple of {alignment} bytes"))),
    }
}

pub unsafe fn borrow<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    check(name, pointer)?;
    // SAFETY: not null, so valid by the crate's rule.
    Ok(unsafe { &*pointer })
}

pub unsafe fn borrow_mut<'a, T>(name: &str, pointer: *mut T) -> Result<&'a mut T> {
    check(name, pointer)?;
    // SAFETY: not null, so valid by the crate's rule, and the call's description asks that nothing else uses it.
    Ok(unsafe { &mut *pointer })
}

/// A struct whose first field is its own size, as the caller's header has it. That of a newer header is taken if the
/// fields that this library does not know are zero.
pub unsafe fn sized<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    check(name, pointer)?;
    // SAFETY: not null, so by the crate's rule it has that first field.
    let (size, known) = (unsafe { pointer.cast::<usize>().read() }, size_of::<T>());
    if !(known..=MAX_STRUCT_BYTES).contains(&size) {
        return Err(Error::Invalid(format!(
            "`{name}->size` is {size}; set it to the struct's `sizeof`, which is {known} in this library"
        )));
    }
    // SAFETY: the struct has `size` bytes by the crate's rule.
    let newer = unsafe { std::slice::from_raw_parts(pointer.cast::<u8>().add(known), size - known) };
    if newer.iter().any(|&byte| byte != 0) {
        return Err(Error::Unsupported(format!("`{name}` sets fields that are newer than this library")));
    }
    // SAFETY: as above, and `size` covers a `T`.
    Ok(unsafe { &*pointer })
}

pub unsafe fn array<'a, T>(name: &str, pointer: *const T, length: usize) -> Result<&'a [T]> {
    check(name, pointer)?;
    if length > isize::MAX as usize / size_of::<T>() {
        return Err(Error::Invalid(format!("`{name}` cannot have {length} elements")));
    }
    // SAFETY: not null, so valid by the crate's rule.
    Ok(unsafe { std::slice::from_raw_parts(pointer, length) })
}

/// A copy of an array.
pub unsafe fn copied<T: Pod + Send + Sync>(name: &str, pointer: *const T, length: usize) -> Result<Vec<T>> {
    // SAFETY: the crate's rule.
    Ok(buffer::try_copied(unsafe { array(name, pointer, length) }?)?)
}

/// A copy of an array that may be null.
pub unsafe fn optional<T: Pod + Send + Sync>(
    name: &str,
    pointer: *const T,
    length: usize,
) -> Result<Option<Vec<T>>> {
    // SAFETY: the crate's rule.
    (!pointer.is_null()).then(|| unsafe { copied(name, pointer, length) }).transpose()
}

pub unsafe fn text<'a>(name: &str, pointer: *const c_char) -> Result<&'a str> {
    check(name, pointer)?;
    // SAFETY: not null, so a C string by the crate's rule.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| Error::Invalid(format!("`{name}` is not UTF-8")))
}

/// Runs an exported function that has a result. `out` is unchanged if it fails.
pub unsafe fn answer<T>(out: *mut T, work: impl FnOnce() -> Result<T>) -> LowbitStatus {
    guard(|| {
        check("out", out)?;
        let value = work()?;
        // SAFETY: not null, so valid by the crate's rule.
        unsafe { out.write(value) };
        Ok(())
    })
}

/// As [`answer`], for a [`sized`] struct. `work` is given the caller's size, to keep.
pub unsafe fn answer_sized<T>(out: *mut T, work: impl FnOnce(usize) -> Result<T>) -> LowbitStatus {
    // SAFETY: the crate's rule, and `sized` has checked that there is room for a `T`.
    unsafe { answer(out, || sized("out", out).map(drop).and_then(|()| work(out.cast::<usize>().read()))) }
}

/// Runs an exported function that makes a handle.
pub unsafe fn create<T>(out: *mut *mut T, work: impl FnOnce() -> Result<T>) -> LowbitStatus {
    // SAFETY: the crate's rule.
    unsafe { answer(out, || Ok(Box::into_raw(Box::new(work()?)))) }
}

pub unsafe fn destroy<T>(handle: *mut T) {
    if !handle.is_null() {
        guard(|| {
            // SAFETY: by the crate's rule it came from `create`, and is not used again.
            drop(unsafe { Box::from_raw(handle) });
            Ok(())
        });
    }
}

/// Runs an exported function that gives text, which is cut at a character to fit.
pub unsafe fn describe(
    out: *mut c_char,
    capacity: usize,
    work: impl FnOnce() -> Result<String>,
) -> LowbitStatus {
    guard(|| {
        check("out", out)?;
        let room = capacity.checked_sub(1).ok_or_else(|| Error::Invalid("`capacity` is 0".into()))?;
        let text = work()?;
        let length = text.floor_char_boundary(room);
        // SAFETY: `out` has `capacity` bytes by the crate's rule, and `length` is less.
        unsafe {
            out.copy_from_nonoverlapping(text.as_ptr().cast(), length);
            out.add(length).write(0);
        }
        Ok(())
    })
}
