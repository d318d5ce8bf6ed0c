//! Finds a card and reads its facts, through cust.
//!
//! Once the driver has started, these queries return only codes that cust knows.

use cust::device::{Device, DeviceAttribute};
use cust::error::CudaError;
use cust::sys::{CUdevice, CUdevice_attribute};
use lowbit_kernels::target::Target;

use super::driver::{Driver, call};
use crate::error::{Error, Result};
use crate::gpu::card::CardFacts;

/// The card with this ordinal, if lowbit has kernels for it.
pub fn discover(driver: &Driver, ordinal: usize) -> Result<(CUdevice, CardFacts)> {
    super::forward::link();
    // `Debug`, because cust's `Display` calls the driver.
    let failed = |error: CudaError| {
        Error::Driver(format!("asking about GPU {ordinal} gave {error:?}; check `nvidia-smi`"))
    };

    let count = Device::num_devices().map_err(failed)?;
    if ordinal >= count as usize {
        return Err(Error::NoGpu(format!(
            "there is no GPU {ordinal}, as the driver sees {count}; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        )));
    }
    let device = Device::get_device(ordinal as u32).map_err(failed)?;
    let attribute = |which| device.get_attribute(which).map(|value| value as u32).map_err(failed);

    let name = device.name().map_err(failed)?;
    let major = attribute(DeviceAttribute::ComputeCapabilityMajor)?;
    let minor = attribute(DeviceAttribute::ComputeCapabilityMinor)?;
    if Target::of_card((major, minor)).is_none() {
        return Err(Error::Unsupported(format!(
            "{name} has compute capability {major}.{minor}, and lowbit needs 8.0 (Ampere) or newer; \
             choose another GPU"
        )));
    }

    let mut shared_bytes_per_block = 0;
    let opt_in = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN;
    // SAFETY: it writes one integer.
    unsafe { call!(driver, cuDeviceGetAttribute(&mut shared_bytes_per_block, opt_in, device.as_raw())) }?;
    let facts = CardFacts {
        name,
        emulated: false,
        sm_count: attribute(DeviceAttribute::MultiprocessorCount)?,
        compute_capability: (major, minor),
        shared_bytes_per_block: shared_bytes_per_block as u32,
        shared_bytes_per_sm: attribute(DeviceAttribute::MaxSharedMemoryPerMultiprocessor)?,
    };
    Ok((device.as_raw(), facts))
}
