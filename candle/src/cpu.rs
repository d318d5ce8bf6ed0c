//! A call on candle's CPU tensors, whose addresses are ordinary pointers.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Error, Result, Storage, Tensor, WithDType, bail};
use lowbit::{RawStream, bf16, f16};

use crate::call::{Addresses, Call, Operands};

pub fn run<const INPUTS: usize>(
    call: &Call<INPUTS>,
    launch: impl FnOnce(Operands<INPUTS>) -> lowbit::Result<()>,
) -> Result<Tensor> {
    match call.dtype {
        DType::F16 => run_into::<f16, INPUTS>(call, launch),
        DType::BF16 => run_into::<bf16, INPUTS>(call, launch),
        _ => run_into::<f32, INPUTS>(call, launch),
    }
}

fn run_into<Y: WithDType, const INPUTS: usize>(
    call: &Call<INPUTS>,
    launch: impl FnOnce(Operands<INPUTS>) -> lowbit::Result<()>,
) -> Result<Tensor> {
    // These locks keep writers out until the launch has returned.
    let storages = call.inputs.map(|rows| rows.map(|rows| rows.tensor.storage_and_layout().0));
    let mut inputs = [0; INPUTS];
    for (address, storage) in inputs.iter_mut().zip(&storages) {
        if let Some(storage) = storage {
            *address = bytes_of(storage)?.as_ptr().expose_provenance() as u64;
        }
    }
    let mut y = Vec::new();
    y.try_reserve_exact(call.elements())
        .map_err(|_| Error::msg(format_args!("there is no memory for a result of {:?}", call.shape)))?;
    y.resize(call.elements(), Y::zero());

    let y_address = y.as_mut_ptr().expose_provenance() as u64;
    debug_assert_eq!(call.workspace_bytes, 0, "the CPU's layers need no workspace");
    call.launch_at(Addresses { inputs, y: y_address, workspace: 0, stream: RawStream::DEFAULT }, launch)?;
    Ok(call.output(Storage::Cpu(Y::to_cpu_storage_owned(y))))
}

pub fn bytes_of(storage: &Storage) -> Result<&[u8]> {
    let Storage::Cpu(storage) = storage else { bail!("a tensor of this call is not on the CPU") };
    Ok(match storage {
        CpuStorage::F16(values) => bytemuck::cast_slice(values),
        CpuStorage::BF16(values) => bytemuck::cast_slice(values),
        CpuStorage::F32(values) => bytemuck::cast_slice(values),
        CpuStorage::I32(values) => bytemuck::cast_slice(values),
        CpuStorage::U32(values) => bytemuck::cast_slice(values),
        CpuStorage::I64(values) => bytemuck::cast_slice(values),
        other => bail!("lowbit takes no tensors of {}", other.dtype().as_str()),
    })
}
