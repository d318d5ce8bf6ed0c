//! A call on candle's CUDA tensors, queued on their stream.

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop};
use candle_core::cuda::{CudaDType, CudaStorageSlice};
use candle_core::{CudaDevice, DType, Result, Storage, Tensor, bail};
use lowbit::{RawStream, bf16, f16};

use crate::call::{Addresses, Call, Operands};

/// `home` is the layer's own device, whose stream serves a call with no inputs.
pub fn run<const INPUTS: usize>(
    home: &CudaDevice,
    call: &Call<INPUTS>,
    launch: impl FnOnce(Operands<INPUTS>) -> lowbit::Result<()>,
) -> Result<Tensor> {
    let device = match call.inputs.iter().flatten().next() {
        Some(first) => first.tensor.device().as_cuda_device()?,
        None => home,
    };
    match call.dtype {
        DType::F16 => run_into::<f16, INPUTS>(device, call, launch),
        DType::BF16 => run_into::<bf16, INPUTS>(device, call, launch),
        _ => run_into::<f32, INPUTS>(device, call, launch),
    }
}

fn run_into<Y: CudaDType + DeviceRepr, const INPUTS: usize>(
    device: &CudaDevice,
    call: &Call<INPUTS>,
    launch: impl FnOnce(Operands<INPUTS>) -> lowbit::Result<()>,
) -> Result<Tensor> {
    let stream = device.cuda_stream();
    // SAFETY: the launch writes every element, and y is dropped unread if that fails.
    let mut y = unsafe { device.alloc::<Y>(call.elements()) }?;
    // Each call has its own, allocated and freed in stream order. None could be kept by the stream's handle, since
    // one handle names every thread's default stream.
    // SAFETY: a workspace may hold anything.
    let workspace = (call.workspace_bytes > 0).then(|| unsafe { device.alloc::<u8>(call.workspace_bytes) });
    let mut workspace = workspace.transpose()?;

    let storages = call.inputs.map(|rows| rows.map(|rows| rows.tensor.storage_and_layout().0));
    {
        // Dropping a guard tells cudarc that the use has been queued, so they all outlive the launch.
        let mut input_guards = [const { None }; INPUTS];
        let mut inputs = [0; INPUTS];
        for (at, storage) in storages.iter().enumerate() {
            let Some(storage) = storage else { continue };
            let (address, guard) = address_of(storage, &stream)?;
            inputs[at] = address;
            input_guards[at] = Some(guard);
        }
        let (y, _y_guard) = y.device_ptr_mut(&stream);
        let workspace = workspace.as_mut().map(|workspace| workspace.device_ptr_mut(&stream));
        let addresses = Addresses {
            inputs,
            y,
            workspace: workspace.as_ref().map_or(0, |(address, _guard)| *address),
            stream: RawStream::from_ptr(stream.cu_stream().cast()),
        };
        call.launch_at(addresses, launch)?;
    }
    Ok(call.output(Storage::Cuda(Y::wrap_cuda_slice(y, device.clone()))))
}

fn address_of<'a>(storage: &'a Storage, stream: &'a CudaStream) -> Result<(u64, SyncOnDrop<'a>)> {
    let Storage::Cuda(storage) = storage else { bail!("a tensor of this call is not on a GPU") };
    // cudarc orders two streams only while it tracks events, which a program may turn off.
    if storage.device.cuda_stream().cu_stream() != stream.cu_stream() {
        bail!(
            "the tensors of this call belong to different streams; move them to x's device with `to_device`"
        )
    }
    Ok(match &storage.slice {
        CudaStorageSlice::F16(values) => values.device_ptr(stream),
        CudaStorageSlice::BF16(values) => values.device_ptr(stream),
        CudaStorageSlice::F32(values) => values.device_ptr(stream),
        CudaStorageSlice::I32(values) => values.device_ptr(stream),
        CudaStorageSlice::U32(values) => values.device_ptr(stream),
        CudaStorageSlice::I64(values) => values.device_ptr(stream),
        _ => bail!("lowbit takes no tensors of {}", storage.dtype().as_str()),
    })
}
