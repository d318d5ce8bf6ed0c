//! A call on the emulator, which shows a GPU's kernels the offsets, strides and workspace that they get from candle.

use candle_core::{Device, Error, Result, Tensor};

use crate::call::{Addresses, Call, Operands};
use crate::cpu::bytes_of;

/// NaN in every type, as memory that was never written may be.
const POISON: u8 = 0xff;

pub fn run<const INPUTS: usize>(
    card: &lowbit::Device,
    call: &Call<INPUTS>,
    launch: impl FnOnce(Operands<INPUTS>) -> lowbit::Result<()>,
) -> Result<Tensor> {
    let upload = |bytes: &[u8]| card.upload(bytes, [bytes.len()]).unwrap();
    let storages = call
        .inputs
        .map(|rows| rows.map(|rows| upload(bytes_of(&rows.tensor.storage_and_layout().0).unwrap())));
    let y = upload(&vec![POISON; call.elements() * call.dtype.size_in_bytes()]);
    let workspace = (call.workspace_bytes > 0).then(|| upload(&vec![POISON; call.workspace_bytes]));

    let address = |memory: &Option<lowbit::Tensor<u8>>| memory.as_ref().map_or(0, lowbit::Tensor::address);
    let addresses = Addresses {
        inputs: storages.each_ref().map(address),
        y: y.address(),
        workspace: address(&workspace),
        stream: card.stream().raw(),
    };
    call.launch_at(addresses, launch)?;
    Tensor::from_raw_buffer(&y.to_vec().map_err(Error::wrap)?, call.dtype, call.shape, &Device::Cpu)
}
