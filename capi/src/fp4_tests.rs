//! MXFP4 and NVFP4 weights from arrays, against their definition: on the CPU, in the emulator and on a GPU.

use std::mem::zeroed;
use std::ptr::null_mut;

use lowbit::{Device, Tensor, bf16};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::device::LowbitDevice;
use crate::layer::{
    LowbitLaunch, lowbit_layer_free, lowbit_layer_launch, lowbit_layer_new, lowbit_layer_workspace_bytes,
};
use crate::moe::{
    LowbitMoeLaunch, lowbit_moe_free, lowbit_moe_launch, lowbit_moe_new, lowbit_moe_workspace_bytes,
};
use crate::moe_weights::{LowbitMoeParts, lowbit_moe_weights_free, lowbit_moe_weights_new};
use crate::operand::{LOWBIT_DTYPE_BF16, LOWBIT_DTYPE_I32, LOWBIT_SCALING_ROW, LowbitMatrix};
use crate::tests::{emulated, ok, real, upload};
use crate::weights::{LowbitWeights, lowbit_weights_free, lowbit_weights_mxfp4, lowbit_weights_nvfp4};

const M: usize = 3;

#[derive(Clone, Copy, Debug)]
enum Format {
    Mx,
    Nv,
}

/// Random weights: the library's handle, and the values that their arrays stand for.
struct Layer {
    handle: *mut LowbitWeights,
    rows: Vec<Vec<f32>>,
    bias: Vec<f32>,
}

/// A normal number of a small float type, without its sign.
fn normal(bits: u8, mantissa_bits: u8, exponent_bias: i32) -> f32 {
    let steps = 1 << mantissa_bits;
    (1.0 + f32::from(bits % steps) / f32::from(steps)) * 2f32.powi(i32::from(bits / steps) - exponent_bias)
}

fn e2m1(code: u8) -> f32 {
    let size = if code % 8 < 2 { f32::from(code % 8) / 2.0 } else { normal(code % 8, 1, 1) };
    if code < 8 { size } else { -size }
}

impl Layer {
    fn random(format: Format, [n, k]: [usize; 2], random: &mut StdRng) -> Self {
        let (block, scale_bytes) = match format {
            Format::Mx => (32, 120..124),
            Format::Nv => (16, 0x30..0x48),
        };
        let (row_bytes, blocks) = (k.div_ceil(2), k.div_ceil(block));
        let codes = Vec::from_iter((0..n * row_bytes).map(|_| random.random::<u8>()));
        let scales =
            Vec::from_iter((0..n * blocks).map(|_| random.random_range::<u8, _>(scale_bytes.clone())));
        let global = Vec::from_iter((0..n).map(|_| random.random_range(0.01..0.03f32)));
        let bias = Vec::from_iter((0..n).map(|_| random.random_range(-1.0..1.0f32)));
        let weight = |row: usize, column: usize| {
            let code = (codes[row * row_bytes + column / 2] >> (4 * (column % 2))) % 16;
            let scale = scales[row * blocks + column / block];
            match format {
                Format::Mx => e2m1(code) * normal(scale, 0, 127),
                Format::Nv => e2m1(code) * normal(scale, 3, 7) * global[row],
            }
        };
        let rows = (0..n).map(|row| (0..k).map(|column| weight(row, column)).collect()).collect();
        let (codes, scales, global, mut handle) =
            (codes.as_ptr(), scales.as_ptr(), global.as_ptr(), null_mut());
        // SAFETY: each array has the size of its description.
        ok(unsafe {
            match format {
                Format::Mx => lowbit_weights_mxfp4(n, k, codes, scales, bias.as_ptr(), &mut handle),
                Format::Nv => lowbit_weights_nvfp4(
                    n,
                    k,
                    codes,
                    scales,
                    LOWBIT_SCALING_ROW,
                    global,
                    bias.as_ptr(),
                    &mut handle,
                ),
            }
        });
        Self { handle, rows, bias }
    }

    fn times(&self, x: &[f32]) -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(x).map(|(w, x)| w * x).sum::<f32>();
        self.rows.iter().zip(&self.bias).map(|(row, bias)| dot(row) + bias).collect()
    }
}

impl Drop for Layer {
    fn drop(&mut self) {
        // SAFETY: the handle is this value's alone.
        unsafe { lowbit_weights_free(self.handle) }
    }
}

/// M tokens, in f32 and on the device.
fn tokens(device: &LowbitDevice, k: usize, random: &mut StdRng) -> (Vec<f32>, Tensor<bf16>) {
    let x = Vec::from_iter((0..M * k).map(|_| bf16::from_f32(random.random_range(-1.0..1.0))));
    (x.iter().map(|value| value.to_f32()).collect(), upload(device, &x))
}

fn matrix(tensor: &Tensor<bf16>, stride: usize) -> LowbitMatrix {
    LowbitMatrix { data: tensor.address() as _, stride, dtype: LOWBIT_DTYPE_BF16 }
}

/// The bound leaves room for a few roundings to bf16.
#[track_caller]
fn assert_close(y: &Tensor<bf16>, expected: &[f32], format: Format, device: &LowbitDevice) {
    let bound = expected.iter().fold(0f32, |largest, value| largest.max(value.abs())) / 100.0;
    for (at, (y, expected)) in y.to_vec().unwrap().iter().zip(expected).enumerate() {
        assert!(
            (y.to_f32() - expected).abs() < bound,
            "{format:?} on {}: {y} at {at}, not {expected}",
            device.0
        );
    }
}

fn check_layer(device: &LowbitDevice, format: Format) {
    // K ends inside a byte, and inside a block.
    let ([n, k], mut random) = ([24, 77], StdRng::seed_from_u64(1));
    let weights = Layer::random(format, [n, k], &mut random);
    let ((host_x, x), y) = (tokens(device, k, &mut random), upload(device, &vec![bf16::NAN; M * n]));
    let expected = Vec::from_iter(host_x.chunks(k).flat_map(|token| weights.times(token)));
    let (mut layer, mut bytes) = (null_mut(), 0);
    // SAFETY: each pointer is to a live value of its description, and reading y waits for the launch.
    unsafe {
        ok(lowbit_layer_new(device, weights.handle, null_mut(), &mut layer));
        ok(lowbit_layer_workspace_bytes(layer, M, &mut bytes));
        let workspace = upload(device, &vec![0u8; bytes]);
        let launch = LowbitLaunch {
            m: M,
            x: matrix(&x, k),
            y: matrix(&y, n),
            workspace: workspace.address() as _,
            workspace_bytes: bytes,
            stream: device.0.stream().raw().as_ptr(),
            ..zeroed()
        };
        ok(lowbit_layer_launch(layer, &launch));
        assert_close(&y, &expected, format, device);
        lowbit_layer_free(layer);
    }
}

fn check_experts(device: &LowbitDevice, format: Format) {
    let (hidden, width, mut random) = (64, 96, StdRng::seed_from_u64(2));
    let [gates, ups, downs] = [[width, hidden], [width, hidden], [hidden, width]]
        .map(|shape| [(); 2].map(|()| Layer::random(format, shape, &mut random)));
    let ((host_x, x), y) =
        (tokens(device, hidden, &mut random), upload(device, &vec![bf16::NAN; M * hidden]));
    let (ids, shares): ([i32; M], [f32; M]) = ([1, 0, 1], [0.5, 1.0, 0.75]);
    let expected = Vec::from_iter(host_x.chunks(hidden).enumerate().flat_map(|(at, token)| {
        let expert = ids[at] as usize;
        let pairs = gates[expert].times(token).into_iter().zip(ups[expert].times(token));
        let inner = Vec::from_iter(pairs.map(|(gate, up)| up * gate / (1.0 + (-gate).exp())));
        downs[expert].times(&inner).into_iter().map(move |value| value * shares[at])
    }));

    let handles =
        [&gates, &ups, &downs].map(|layers| layers.each_ref().map(|layer| layer.handle.cast_const()));
    let (ids, shares) = (upload(device, &ids), upload(device, &shares));
    let (mut weights, mut block, mut bytes) = (null_mut(), null_mut(), 0);
    // SAFETY: each pointer is to a live value of its description, and reading y waits for the launch.
    unsafe {
        let parts = LowbitMoeParts {
            size: size_of::<LowbitMoeParts>(),
            experts: gates.len(),
            gates: handles[0].as_ptr(),
            ups: handles[1].as_ptr(),
            downs: handles[2].as_ptr(),
            ..zeroed()
        };
        ok(lowbit_moe_weights_new(&parts, &mut weights));
        ok(lowbit_moe_new(device, weights, &mut block));
        lowbit_moe_weights_free(weights);
        ok(lowbit_moe_workspace_bytes(block, M, 1, &mut bytes));
        let workspace = upload(device, &vec![0u8; bytes]);
        let launch = LowbitMoeLaunch {
            size: size_of::<LowbitMoeLaunch>(),
            m: M,
            x: matrix(&x, hidden),
            y: matrix(&y, hidden),
            ids: ids.address() as _,
            id_dtype: LOWBIT_DTYPE_I32,
            weights: shares.address() as _,
            top_k: 1,
            workspace: workspace.address() as _,
            workspace_bytes: bytes,
            stream: device.0.stream().raw().as_ptr(),
            ..zeroed()
        };
        ok(lowbit_moe_launch(block, &launch));
        assert_close(&y, &expected, format, device);
        lowbit_moe_free(block);
    }
}

fn check(device: &LowbitDevice) {
    for format in [Format::Mx, Format::Nv] {
        check_layer(device, format);
        check_experts(device, format);
    }
}

#[test]
fn layers_and_experts_follow_the_definition_on_the_cpu() {
    check(&LowbitDevice(Device::cpu()));
}

#[test]
fn layers_and_experts_follow_the_definition_in_the_emulator() {
    emulated().iter().for_each(check);
}

#[test]
#[ignore = "needs a GPU"]
fn layers_and_experts_follow_the_definition_on_a_gpu() {
    real().iter().for_each(check);
}
