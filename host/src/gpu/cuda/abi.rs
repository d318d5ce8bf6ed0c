//! The parts of `cuda.h` 12 that are newer than cust's bindings.

use cust::sys::CUstream;

use crate::gpu::card::{LaunchConfig, RawStream};

pub const ERROR_OUT_OF_MEMORY: i32 = 2;
pub const ERROR_STUB_LIBRARY: i32 = 34;
pub const ERROR_NO_DEVICE: i32 = 100;
pub const ERROR_NOT_READY: i32 = 600;
pub const STREAM_NON_BLOCKING: u32 = 1;
/// The null stream, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` are the handles up to this.
pub const LAST_DEFAULT_STREAM: usize = 2;
pub const EVENT_DISABLE_TIMING: u32 = 2;
pub const RESOURCE_SM: u32 = 1;
pub const CARVEOUT_MAX_SHARED: i32 = 100;

const ATTRIBUTE_CLUSTER_DIMENSION: u32 = 4;
const ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: u32 = 6;

/// `CUtensorMap`.
#[repr(C, align(64))]
pub struct TensorMap(pub [u8; 128]);

/// `CUdevResource`, as it is when it describes SMs.
#[derive(Default)]
#[repr(C, align(8))]
pub struct Resource {
    private: [u32; 24],
    pub sm_count: u32,
    rest: [u32; 11],
}

/// `CUlaunchAttribute`. Its value is a union of 64 bytes, of which we set only leading integers.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
struct Attribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// `CUlaunchConfig`.
#[repr(C)]
pub struct Config {
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    stream: CUstream,
    attributes: *const Attribute,
    attribute_count: u32,
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Resource>() == 144 && offset_of!(Resource, sm_count) == 96);
    assert!(size_of::<Attribute>() == 72 && offset_of!(Attribute, value) == 8);
    assert!(size_of::<Config>() == 56 && offset_of!(Config, stream) == 32);
    assert!(offset_of!(Config, attributes) == 40 && offset_of!(Config, attribute_count) == 48);
};

pub fn stream_of(stream: RawStream) -> CUstream {
    stream.as_ptr().cast()
}

/// Lends `config` in the driver's form, built on the stack.
pub fn with_config<T>(config: &LaunchConfig, stream: RawStream, call: impl FnOnce(&Config) -> T) -> T {
    let mut attributes = [Attribute::default(); 2];
    let mut count = 0;
    let mut add = |id, value: &[u32]| {
        attributes[count].id = id;
        attributes[count].value[..value.len()].copy_from_slice(value);
        count += 1;
    };
    if config.cluster > 1 {
        add(ATTRIBUTE_CLUSTER_DIMENSION, &[config.cluster, 1, 1]);
    }
    if config.dependent {
        add(ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]);
    }
    call(&Config {
        grid: config.grid,
        block: [config.block, 1, 1],
        shared_bytes: config.shared_bytes,
        stream: stream_of(stream),
        attributes: attributes.as_ptr(),
        attribute_count: count as u32,
    })
}
