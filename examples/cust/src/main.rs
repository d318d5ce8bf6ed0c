//! Runs a rust-cuda kernel and then a lowbit layer, on cust's buffers and stream, and checks the result.

use cust::context::CurrentContext;
use cust::prelude::*;
use lowbit::formats::op::{Matrix, Operation};
use lowbit::formats::reference::Reference;
use lowbit::launch::{Launch, Operand};
use lowbit::{DType, Linear, PlainWeights, RawStream, Scheme, Weights, bf16};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const PTX: &str = include_str!("../kernel/kernel.ptx");
const M: usize = 20;
const N: usize = 576;
const K: usize = 1536;
const THREADS: u32 = 256;

fn main() -> Result<()> {
    // The program's side. cust's context is the card's primary one, as lowbit's is.
    cust::init(CudaFlags::empty())?;
    let _context = Context::new(Device::get_device(0)?)?;
    let stream = Stream::new(StreamFlags::NON_BLOCKING, None)?;
    let module = Module::from_ptx(PTX, &[])?;
    let values = Vec::from_iter((0..M * K).map(|at| (at as f32).cos()));
    let input = DeviceBuffer::from_slice(&values)?;
    // cust's buffers hold no bf16, so these have its bits.
    let (x, y) = (DeviceBuffer::from_slice(&vec![0u16; M * K])?, DeviceBuffer::from_slice(&[0u16; M * N])?);

    // lowbit's side.
    let device = lowbit::Device::cuda(0)?;
    let plain = PlainWeights::new([N, K], Vec::from_iter((0..N * K).map(|at| (at as f32).sin())))?;
    let weights = lowbit::quantize(&plain, Scheme::Int4, None)?;
    let layer = Linear::new(&device, &weights)?;
    let workspace = DeviceBuffer::from_slice(&vec![0u8; layer.workspace_bytes(M)?.max(1)])?;

    let operand = |buffer: &DeviceBuffer<u16>, stride| Operand {
        address: buffer.as_device_ptr().as_raw(),
        dtype: DType::Bf16,
        stride,
    };
    let product =
        Launch::new(M, operand(&x, K), operand(&y, N), RawStream::from_ptr(stream.as_inner().cast()))
            .workspace(workspace.as_device_ptr().as_raw(), workspace.len());
    let blocks = (input.len() as u32).div_ceil(THREADS);
    // This stream does not wait for the default one, which made the copies.
    CurrentContext::synchronize()?;
    // SAFETY: the buffers have these sizes, only this stream uses them, and they outlive the wait below.
    unsafe {
        launch!(module.relu_squared<<<blocks, THREADS, 0, stream>>>(input.as_device_ptr(), input.len(), x.as_device_ptr()))?;
        layer.launch(&product)?;
    }
    stream.synchronize()?;

    check(&weights, &values, &Vec::from_iter(y.as_host_vec()?.into_iter().map(bf16::from_bits)))?;
    println!("{device}: the kernel and the layer match the reference");
    Ok(())
}

/// Holds y against lowbit's own reference, for the x that the kernel should have made.
fn check(weights: &Weights, values: &[f32], y: &[bf16]) -> Result<()> {
    let x = Vec::from_iter(values.iter().map(|value| bf16::from_f32(value.max(0.0).powi(2))));
    let operation = Operation::new(weights, Matrix::new(&x, [M, K])?);
    Reference::new(&operation, DType::Bf16).run()?.check(y)?;
    Ok(())
}
