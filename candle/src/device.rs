//! Where a layer's weights are, in candle's terms and in lowbit's.

use candle_core::{Device, DeviceLocation, Result, Tensor, bail};

use crate::call::{Call, Operands};

#[derive(Clone, Debug)]
pub struct Home {
    pub device: Device,
    /// Takes the CPU's tensors through a card that has memory of its own.
    #[cfg(all(test, feature = "emulator"))]
    pub emulator: Option<lowbit::Device>,
}

impl Home {
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            #[cfg(all(test, feature = "emulator"))]
            emulator: None,
        }
    }

    /// lowbit's device for the same memory.
    pub fn open(&self) -> Result<lowbit::Device> {
        #[cfg(all(test, feature = "emulator"))]
        if let Some(emulator) = &self.emulator {
            return Ok(emulator.clone());
        }
        match self.device.location() {
            DeviceLocation::Cpu => Ok(lowbit::Device::cpu()),
            #[cfg(feature = "cuda")]
            DeviceLocation::Cuda { gpu_id } => lowbit::Device::cuda(gpu_id).map_err(candle_core::Error::wrap),
            #[cfg(not(feature = "cuda"))]
            DeviceLocation::Cuda { .. } => bail!("a layer on a GPU needs lowbit-candle's feature `cuda`"),
            DeviceLocation::Metal { .. } => {
                bail!("lowbit runs on the CPU and on NVIDIA GPUs, but not on Metal")
            }
        }
    }

    /// Any of candle's devices for the same GPU will do, so that each thread can have its own stream.
    pub fn check(&self, name: &str, tensor: &Tensor) -> Result<()> {
        check_location(name, tensor.device().location(), self.device.location())
    }

    /// Lends `launch` the call's memory, and gives y. The inputs have passed [`Self::check`].
    pub fn run<const INPUTS: usize>(
        &self,
        call: &Call<INPUTS>,
        launch: impl FnOnce(Operands<INPUTS>) -> lowbit::Result<()>,
    ) -> Result<Tensor> {
        #[cfg(all(test, feature = "emulator"))]
        if let Some(emulator) = &self.emulator {
            return crate::tests::emulated::run(emulator, call, launch);
        }
        #[cfg(feature = "cuda")]
        if let Device::Cuda(device) = &self.device {
            return crate::cuda::run(device, call, launch);
        }
        crate::cpu::run(call, launch)
    }
}

fn check_location(name: &str, tensor: DeviceLocation, layer: DeviceLocation) -> Result<()> {
    if tensor != layer {
        bail!("{name} is on {tensor:?}, but the layer is on {layer:?}; move it with `to_device`")
    }
    Ok(())
}

#[test]
fn another_device_is_refused() {
    let gpu = |gpu_id| DeviceLocation::Cuda { gpu_id };
    assert!(check_location("x", gpu(1), gpu(1)).is_ok());
    for (tensor, layer) in [(DeviceLocation::Cpu, gpu(0)), (gpu(0), DeviceLocation::Cpu), (gpu(0), gpu(1))] {
        let message = check_location("x", tensor, layer).unwrap_err().to_string();
        assert!(message.contains(&format!("x is on {tensor:?}, but the layer is on {layer:?}")), "{message}");
    }
}
