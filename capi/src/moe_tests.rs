//! An expert block's C calls where it needs a workspace: in the emulator and on a GPU.

use std::ffi::{CString, c_void};
use std::ptr::{null, null_mut};

use lowbit::formats::op::{Choices, Ids, Matrix, MoeOperation};
use lowbit::formats::reference::MoeReference;
use lowbit::{Checkpoint, DType, Device, bf16};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::device::LowbitDevice;
use crate::moe::{
    LowbitMoeLaunch, lowbit_moe_free, lowbit_moe_launch, lowbit_moe_new, lowbit_moe_prepare,
    lowbit_moe_take_routing_fault, lowbit_moe_workspace_bytes,
};
use crate::moe_weights::{lowbit_moe_weights_free, lowbit_moe_weights_load};
use crate::operand::{LOWBIT_DTYPE_BF16, LOWBIT_DTYPE_I64, LowbitMatrix};
use crate::status::LowbitStatus;
use crate::tests::{ok, upload};

const MODEL: &str = "../formats/testdata/moe/qwen2-ct-w4a16";
const BLOCK: &str = "model.layers.0.mlp";
const M: usize = 3;
const TOP_K: usize = 2;

/// An id that is out of range must add nothing, and be reported.
fn check_block(device: &LowbitDevice) {
    let model = Checkpoint::open(MODEL).unwrap();
    let logical = model.moe(BLOCK).unwrap();
    let (hidden, mut random) = (logical.hidden_size(), StdRng::seed_from_u64(1));
    let x = Vec::from_iter((0..M * hidden).map(|_| bf16::from_f32(random.random_range(-1.0..1.0))));
    let (ids, sound_ids) = ([1, 0, 2, 1 << 32, -1, 2], [1, 0, 2, -1, -1, 2]);
    let shares = [0.5f32, 0.25, 1.0, 1.0, f32::NAN, 2.0];
    let mut operation = MoeOperation::new(&logical, Matrix::new(&x, [M, hidden]).unwrap());
    operation.choices = Some(Choices::new(Ids::I64(&sound_ids), &shares, TOP_K));
    let expected = MoeReference::new(&operation, DType::Bf16).run().unwrap();

    let (x, y) = (upload(device, &x), upload(device, &vec![bf16::NAN; M * hidden]));
    let (ids, shares) = (upload::<i64>(device, &ids), upload(device, &shares));
    let rows = |address: u64| LowbitMatrix { data: address as _, stride: hidden, dtype: LOWBIT_DTYPE_BF16 };
    let [path, name] = [MODEL, BLOCK].map(|text| CString::new(text).unwrap());
    let (mut weights, mut block, mut bytes, mut fault) = (null_mut(), null_mut(), 0, false);
    // SAFETY: each pointer is to a live value of its description, and reading y waits for the launch.
    unsafe {
        ok(lowbit_moe_weights_load(path.as_ptr(), name.as_ptr(), &mut weights));
        ok(lowbit_moe_new(device, weights, &mut block));
        lowbit_moe_weights_free(weights);
        ok(lowbit_moe_prepare(block, M, TOP_K));
        ok(lowbit_moe_workspace_bytes(block, M, TOP_K, &mut bytes));
        let workspace = upload(device, &vec![0xffu8; bytes]);
        let mut launch = LowbitMoeLaunch {
            size: size_of::<LowbitMoeLaunch>(),
            m: M,
            x: rows(x.address()),
            y: rows(y.address()),
            c: LowbitMatrix { data: null(), stride: 0, dtype: 0 },
            ids: ids.address() as *const c_void,
            id_dtype: LOWBIT_DTYPE_I64,
            weights: shares.address() as *const f32,
            top_k: TOP_K,
            workspace: workspace.address() as *mut c_void,
            workspace_bytes: bytes - 1,
            stream: device.0.stream().raw().as_ptr(),
        };
        assert_eq!(lowbit_moe_launch(block, &launch), LowbitStatus::Invalid);
        launch.workspace_bytes = bytes;
        ok(lowbit_moe_launch(block, &launch));
        assert_eq!(expected.check(&y.to_vec().unwrap()).unwrap().elements, M * hidden);
        ok(lowbit_moe_take_routing_fault(block, &mut fault));
        lowbit_moe_free(block);
    }
    assert!(fault);
}

#[test]
fn a_block_runs_in_the_emulator() {
    check_block(&LowbitDevice(Device::emulator().unwrap()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_block_runs_on_a_gpu() {
    check_block(&LowbitDevice(Device::cuda(0).unwrap()));
}
