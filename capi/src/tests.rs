//! The two kernels that only this library launches, in the emulator and on a GPU.

use std::ffi::{CStr, c_int};

use lowbit::{Device, Element, Tensor, bf16};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::bitnet::{LowbitBitnet, bitlinear_int8xint2, lowbit_bitnet_launch};
use crate::device::LowbitDevice;
use crate::read_limit::lowbit_bench_read;
use crate::status::{LowbitStatus, lowbit_last_error};

pub fn emulated() -> [LowbitDevice; 2] {
    [Device::emulator().unwrap(), Device::emulated_ampere().unwrap()].map(LowbitDevice)
}

pub fn real() -> [LowbitDevice; 2] {
    [false, true].map(|sm80| LowbitDevice(Device::cuda(0).unwrap().force_sm80(sm80)))
}

pub fn last_error() -> String {
    // SAFETY: the message is a C string until the next failure.
    unsafe { CStr::from_ptr(lowbit_last_error()) }.to_string_lossy().into_owned()
}

#[track_caller]
pub fn ok(status: LowbitStatus) {
    assert_eq!(status, LowbitStatus::Ok, "{}", last_error());
}

pub fn upload<T: Element>(device: &LowbitDevice, values: &[T]) -> Tensor<T> {
    device.0.upload(values, [values.len()]).unwrap()
}

/// Packs by the format's definition, one element at a time.
fn bitnet_bytes(weights: &[i8], k: usize) -> Vec<u8> {
    let mut words = vec![0u32; weights.len() / 16];
    for (index, word) in words.iter_mut().enumerate() {
        let (tile, j) = (index / 32, index % 32);
        let row = tile / (k / 32) * 16 + 8 * (j / 16) + j % 8;
        let column = tile % (k / 32) * 32 + 16 * (j % 16 / 8);
        for e in 0..16 {
            *word |= ((weights[row * k + column + e] + 2) as u32) << (8 * (e % 4) + 2 * (e / 4));
        }
    }
    bytemuck::cast_slice(&words).to_vec()
}

/// Checks what `run` writes to the bit, and that the row after y is untouched. `extreme` makes the largest sums.
fn check_product(
    device: &LowbitDevice,
    (m, part_rows, k): (usize, &[c_int], usize),
    extreme: bool,
    run: impl FnOnce(&LowbitBitnet),
) {
    let n = part_rows.iter().sum::<c_int>() as usize;
    let mut random = StdRng::seed_from_u64((m + n * k) as u64);
    let x: Vec<i8> = (0..m * k).map(|_| if extreme { -128 } else { random.random() }).collect();
    let w: Vec<i8> = (0..n * k).map(|_| if extreme { -2 } else { random.random_range(-2..2) }).collect();
    let scales = |count, size: f32| (0..count).map(|at| bf16::from_f32(size * (1.3 + at as f32))).collect();
    let (s, ws): (Vec<_>, Vec<_>) = (scales(m, 11.0), scales(part_rows.len(), 0.3));
    let row_scales: Vec<_> =
        ws.iter().zip(part_rows).flat_map(|(&ws, &rows)| vec![ws; rows as usize]).collect();

    let mut expected = vec![bf16::MAX; (m + 1) * n];
    let y = upload(device, &expected);
    for (at, y) in expected[..m * n].iter_mut().enumerate() {
        let (token, row) = (at / n, at % n);
        let sum: i32 =
            x[token * k..][..k].iter().zip(&w[row * k..]).map(|(&x, &w)| x as i32 * w as i32).sum();
        *y = bf16::from_f32(sum as f32 / s[token].to_f32() * row_scales[row].to_f32());
    }
    let (x, w, s, ws) =
        (upload(device, &x), upload(device, &bitnet_bytes(&w, k)), upload(device, &s), upload(device, &ws));
    run(&LowbitBitnet {
        x: x.address() as _,
        w: w.address() as _,
        y: y.address() as _,
        s: s.address() as _,
        ws: ws.address() as _,
        m: m as c_int,
        n: n as c_int,
        k: k as c_int,
        parts: part_rows.len(),
        part_rows: part_rows.as_ptr(),
        stream: device.0.stream().raw().as_ptr(),
    });
    let wrong = y.to_vec().unwrap().iter().zip(&expected).position(|(y, expected)| y != expected);
    assert_eq!(wrong, None, "M = {m}, parts {part_rows:?}, K = {k} on {}", device.0);
}

fn check_products(device: &LowbitDevice) {
    let launch = |operands: &LowbitBitnet| {
        // SAFETY: `check_product` keeps the memory until it has read y.
        assert_eq!(unsafe { lowbit_bitnet_launch(device, operands) }, LowbitStatus::Ok, "{}", last_error());
    };
    let shapes: [(usize, &[c_int], usize); 6] = [
        (1, &[16], 32),
        (1, &[40, 4, 4], 2560),
        (3, &[1, 2, 3, 4, 5, 6, 7, 4], 96),
        (8, &[32], 3072),
        (9, &[16, 16], 3104),
        (19, &[16], 10240),
    ];
    shapes.into_iter().for_each(|shape| check_product(device, shape, false, launch));
    check_product(device, (1, &[16], lowbit_kernels::bitnet::MAX_K as usize), true, launch);
}

#[test]
fn bitnet_products_are_exact_in_the_emulator() {
    emulated().iter().for_each(check_products);
}

#[test]
#[ignore = "needs a GPU"]
fn bitnet_products_are_exact_on_a_gpu() {
    real().iter().for_each(check_products);
}

#[test]
#[ignore = "needs a GPU"]
fn bitnets_own_call_cuts_n_evenly() {
    let [device, _] = real();
    for shape in [(1, &[1280; 3][..], 2560), (2, &[800; 6], 3200), (1, &[2560], 6912), (5, &[48], 64)] {
        check_product(&device, shape, false, |&LowbitBitnet { x, w, y, s, ws, m, n, k, stream, .. }| {
            // SAFETY: `check_product` keeps the memory until it has read y.
            unsafe { bitlinear_int8xint2(x as _, w as _, y, s as _, ws as _, m, n, k, stream) }
        });
    }
}

#[test]
fn bad_bitnet_operands_are_refused() {
    let [device, _] = emulated();
    check_product(&device, (1, &[8, 8], 32), false, |good| {
        let refusals = [
            (LowbitBitnet { m: -1, ..*good }, "M from 0"),
            (LowbitBitnet { k: 48, ..*good }, "multiple of 32"),
            (LowbitBitnet { n: 32, ..*good }, "32 in all"),
            (LowbitBitnet { parts: 9, ..*good }, "from 1 to 8"),
            (LowbitBitnet { x: good.x.wrapping_add(1), ..*good }, "`x` must be at a multiple of 16"),
            (LowbitBitnet { ws: std::ptr::null(), ..*good }, "`ws` is null"),
        ];
        // SAFETY: the bad calls launch nothing, and `check_product` keeps the memory.
        unsafe {
            for (bad, reason) in refusals {
                assert_eq!(lowbit_bitnet_launch(&device, &bad), LowbitStatus::Invalid);
                assert!(last_error().contains(reason), "{}", last_error());
            }
            assert_eq!(lowbit_bitnet_launch(&LowbitDevice(Device::cpu()), good), LowbitStatus::Unsupported);
            assert_eq!(lowbit_bitnet_launch(&device, &LowbitBitnet { m: 0, ..*good }), LowbitStatus::Ok);
            assert_eq!(lowbit_bitnet_launch(&device, good), LowbitStatus::Ok);
        }
    });
}

fn check_reads(device: &LowbitDevice) {
    let total = |words: &[i32]| words.iter().fold(0i32, |sum, &word| sum.wrapping_add(word));
    for (words, capacity) in [(4, 8), (4096, 64), (4100, 64), (100_004, 8192), (100_004, 20)] {
        let values: Vec<i32> = StdRng::seed_from_u64(1).random_iter().take(words).collect();
        let data = device.0.gpu().unwrap().upload_immutable(&values).unwrap();
        let (sums, stream, mut written) =
            (upload(device, &vec![-1; capacity]), device.0.stream().raw().as_ptr(), 0);
        // SAFETY: both buffers have these sizes, and outlive the read of the sums.
        let status = unsafe {
            lowbit_bench_read(
                device,
                data.address() as _,
                4 * words,
                sums.address() as _,
                capacity,
                stream,
                &mut written,
            )
        };
        assert_eq!(status, LowbitStatus::Ok, "{}", last_error());
        assert_eq!(total(&sums.to_vec().unwrap()[..written]), total(&values), "{words} words");
    }
}

#[test]
fn the_read_limit_reads_each_word_once_in_the_emulator() {
    emulated().iter().for_each(check_reads);
}

#[test]
#[ignore = "needs a GPU"]
fn the_read_limit_reads_each_word_once_on_a_gpu() {
    real().iter().for_each(check_reads);
}
