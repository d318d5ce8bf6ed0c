//! The layers against candle's own. Each check runs on the CPU, and when asked for in the emulator or on a GPU.

/// Makes a test for each device of each function that takes a [`Home`].
macro_rules! on_each_device {
    ($($check:ident),* $(,)?) => {$(
        mod $check {
            use candle_core::{Device, Result};

            use crate::device::Home;

            #[test]
            fn cpu() -> Result<()> {
                super::$check(&Home::new(&Device::Cpu))
            }

            #[test]
            #[cfg(feature = "emulator")]
            fn in_the_emulator() -> Result<()> {
                super::$check(&Home { device: Device::Cpu, emulator: Some(lowbit::Device::emulator().unwrap()) })
            }

            #[test]
            #[ignore = "needs a GPU, and the feature `cuda`"]
            fn gpu() -> Result<()> {
                super::$check(&Home::new(&Device::new_cuda(0)?))
            }
        }
    )*};
}

#[cfg(feature = "emulator")]
pub mod emulated;
mod linear;
mod moe;
mod sources;
mod streams;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Result, Shape, Tensor};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

const REALS: [DType; 3] = [DType::F16, DType::BF16, DType::F32];

/// One rounding to bf16 adds about 1.7e-3 to a relative error. A product has up to three: x, a weight and y.
const ONE_PRODUCT: f32 = 4e-3;
/// With a norm, a gate or a second product, whose errors add.
const SEVERAL_STEPS: f32 = 1e-2;

fn testdata(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../formats/testdata").join(name)
}

/// f32 values from -1 to 1.
fn noise(seed: u64, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    let (shape, mut rng) = (shape.into(), StdRng::seed_from_u64(seed));
    let values = Vec::from_iter((0..shape.elem_count()).map(|_| rng.random_range(-1f32..1.0)));
    Tensor::from_vec(values, shape, device)
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_dtype(DType::F32).and_then(|tensor| tensor.flatten_all()?.to_vec1()).unwrap()
}

/// The worst element counts too, since a norm would hide one bad row.
#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor, tolerance: f32) {
    assert_eq!(actual.dims(), expected.dims());
    let expected = values(expected);
    let errors =
        Vec::from_iter(values(actual).iter().zip(&expected).map(|(actual, expected)| actual - expected));
    let norm = |values: &[f32]| values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let largest = |values: &[f32]| values.iter().fold(0f32, |most, value| most.max(value.abs()));
    let (relative, worst) = (norm(&errors) / norm(&expected), largest(&errors) / largest(&expected));
    assert!(
        relative <= tolerance.into() && worst <= 2.0 * tolerance,
        "{actual:?} has an error of {relative:e}, and {worst:e} at worst"
    );
}

#[track_caller]
fn assert_refused<T: Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "`{message}` does not say `{cause}`");
}

/// Tensors whose last axis is `columns`, in each kind of layout.
fn layouts(columns: usize, dtype: DType, device: &Device) -> Result<Vec<Tensor>> {
    let random = |shape: &[usize]| noise(columns as u64, shape, device)?.to_dtype(dtype);
    Ok(vec![
        random(&[columns])?,
        random(&[2, 1, 3, 2, columns])?,
        random(&[5, columns])?.narrow(0, 2, 3)?,
        // Rows with gaps, whose address and stride are odd.
        random(&[2, 2, columns + 7])?.narrow(2, 3, columns)?,
        // Each sequence's last token.
        random(&[3, 4, columns])?.narrow(1, 3, 1)?,
        random(&[2, 4, columns])?.narrow(1, 1, 2)?,
        random(&[2, 3, columns])?.transpose(0, 1)?,
        random(&[columns, 3])?.t()?,
        random(&[1, columns])?.broadcast_as((3, columns))?,
    ])
}

/// Applies one of candle's layers to x's rows, in f32.
fn by_rows(x: &Tensor, layer: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let (columns, leading) = x.dims().split_last().unwrap();
    let y = layer(&x.to_dtype(DType::F32)?.contiguous()?.reshape(((), *columns))?)?;
    y.reshape([leading, &[y.dim(1)?]].concat())
}
