//! Mistakes, each of which must be named, with nothing written.

use lowbit::launch::{Launch, ScalesAt};
use lowbit::{
    ActivationScaling, DType, Device, Error, Experts, Gated, Input, Linear, Quantized, StackOrder, bf16, f16,
};

use crate::{download, fp8, int4, sparse, ternary, upload};

const ROWS: &[[i8; 4]] = &[[1, 0, -1, 0]; 3];

#[track_caller]
fn refused<T: std::fmt::Debug>(result: lowbit::Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

fn wrong_shapes(device: Device) {
    refused(device.upload(&[f16::ONE; 5], [2, 3]), "needs 6 values, but 5");
    refused(device.zeros::<f16>([usize::MAX, 2, 0]), "too large");
    let (layer, mut x) = (Linear::new(&device, &int4(ROWS)).unwrap(), device.zeros::<f16>([2, 4]).unwrap());
    refused(x.write(&[f16::ONE; 7]), "needs 8 values");
    refused(
        layer.forward(&device.zeros::<f16>([4, 2]).unwrap()),
        "[4, 2], but its last axis must be this layer's K, 4",
    );
    refused(layer.forward_into(&x, &mut device.zeros::<f16>([3, 2]).unwrap()), "need [2, 3]");
    refused(layer.workspace_bytes(usize::MAX), "M (tokens)");
    refused(Quantized::int8(device.zeros([2, 4]).unwrap(), device.zeros([1]).unwrap()), "scales must be [2]");
    refused(
        Linear::gated_stacked(&device, &int4(ROWS), StackOrder::UpGate),
        "even number of rows, but has 3",
    );
    refused(Linear::gated(&device, Gated { up: &int4(ROWS), gate: &int4(&ROWS[1..]) }), "must match");
}

fn wrong_types(device: Device) {
    let x = upload::<f16, 4>(&device, &[[1.0; 4]]);
    let layer = |weights| Linear::new(&device, &weights).unwrap();
    refused(layer(int4(ROWS)).forward_as::<bf16>(&x), "y is bf16, but int4 gives x's type, f16");
    refused(layer(fp8(ROWS)).forward_as::<f32>(&x), "y is f32, but fp8 needs f16 or bf16 or e4m3");
    refused(layer(fp8(ROWS)).forward_as::<f16>(&x.quantize_int8().unwrap()), "x is i8");
    let by_block = x.quantize_fp8(ActivationScaling::Block).unwrap();
    refused(layer(ternary(ROWS)).forward_as::<f16>(&by_block), "x is e4m3");
    refused(layer(sparse(ROWS)).forward_as::<f16>(&by_block), "no block scales");
}

fn wrong_settings(device: Device) {
    let x = upload::<f16, 4>(&device, &[[1.0; 4]]);
    let layer = |weights| Linear::new(&device, &weights).unwrap();
    refused(layer(int4(ROWS)).alpha(f32::NAN).forward(&x), "alpha is NaN");
    refused(
        layer(int4(ROWS)).activation_scaling(ActivationScaling::Token).forward(&x),
        "leave out the scaling",
    );
    refused(layer(fp8(ROWS)).activation_scaling(ActivationScaling::Static(0.0)).prepare(1), "above zero");
    refused(layer(fp8(ROWS)).beta(1.0).forward(&x), "needs c");
    refused(x.quantize_fp8(ActivationScaling::Static(-1.0)), "above zero");
    let gated = Linear::gated(&device, Gated { up: &fp8(ROWS), gate: &fp8(ROWS) }).unwrap();
    refused(gated.forward_as::<f16>(Input::new(&x).c(&device.zeros::<f16>([1, 3]).unwrap())), "takes no c");
}

fn wrong_routing(device: Device) {
    let (x, two) = (device.zeros::<f16>([3, 4]).unwrap(), device.zeros::<i32>([2]).unwrap());
    let stack = |count| Experts::new(vec![fp8(ROWS); count]).unwrap();
    let layer = Linear::experts(&device, &stack(2)).unwrap();
    refused(layer.forward(&x), "experts need prefix sums or counts");
    refused(layer.forward_as::<f16>(Input::new(&x).prefix_sums(&two)), "2 experts need 3 prefix sums");
    refused(layer.forward_as::<f16>(Input::new(&x).counts(&two)), "3 rows are not P for each of 2");
    refused(
        Linear::new(&device, &fp8(ROWS)).unwrap().forward_as::<f16>(Input::new(&x).counts(&two)),
        "no experts",
    );
    refused(Linear::gated_experts(&device, Gated { up: &stack(2), gate: &stack(3) }), "gate has 3");
}

fn wrong_streams(device: Device) {
    let (layer, x) =
        (Linear::new(&device, &int4(ROWS)).unwrap(), upload::<f16, 4>(&device, &[[3.0, 0.0, 1.0, 0.0]]));
    let mut y = device.new_stream().unwrap().zeros::<f16>([1, 3]).unwrap();
    refused(layer.forward_into(&x, &mut y), "different streams");
    y.move_to(x.stream()).unwrap();
    layer.forward_into(&x, &mut y).unwrap();
    assert_eq!(download(&y), [2.0; 3]);
    if device.gpu().is_some() {
        refused(layer.forward(&Device::cpu().zeros::<f16>([1, 4]).unwrap()), "another device");
        refused(y.move_to(Device::cpu().stream()), "another device");
    }
}

fn wrong_launches(device: Device) {
    let layer = Linear::new(&device, &fp8(ROWS)).unwrap();
    let (x, y) = (upload::<f16, 4>(&device, &[[1.0; 4]; 40]), upload::<f16, 3>(&device, &[[77.0; 3]; 40]));
    let bytes = layer.workspace_bytes(40).unwrap();
    let workspace = device.zeros::<u8>([bytes + 256]).unwrap();
    let try_with = |change: fn(&mut Launch), words| {
        let mut launch = Launch::new(40, x.operand(), y.operand(), device.stream().raw())
            .workspace(workspace.address(), bytes);
        change(&mut launch);
        // SAFETY: each of these is refused before anything is queued.
        refused(unsafe { layer.launch(&launch) }, words);
    };
    try_with(|launch| launch.x.address = 0, "the address of x is null");
    try_with(|launch| launch.y.address += 1, "multiple of 2");
    try_with(|launch| launch.y.address = launch.x.address, "in place");
    try_with(|launch| launch.x.stride = 3, "row stride of 3");
    try_with(|launch| launch.y.stride = usize::MAX, "2^40");
    try_with(|launch| launch.x.dtype = DType::F32, "x is f32");
    try_with(|launch| launch.x_scales = ScalesAt::Token(launch.x.address), "takes no scales");
    if device.gpu().is_some() {
        try_with(|launch| launch.workspace_bytes -= 1, "size it with `workspace_bytes`");
        try_with(|launch| launch.workspace += 16, "multiple of 256");
    }
    assert_eq!(download(&y), [77.0; 120]);
}

fn exhausted_memory_is_survived(device: Device) {
    let error = device.zeros::<u8>([1 << 60]).unwrap_err();
    assert!(matches!(error, Error::OutOfMemory { requested, .. } if requested == 1 << 60), "{error}");
    let y = Linear::new(&device, &int4(ROWS))
        .unwrap()
        .forward(&upload::<f16, 4>(&device, &[[5.0, 0.0, 1.0, 0.0]]));
    assert_eq!(download(&y.unwrap()), [4.0; 3]);
}

crate::on_each_device!(
    wrong_shapes,
    wrong_types,
    wrong_settings,
    wrong_routing,
    wrong_streams,
    wrong_launches,
    exhausted_memory_is_survived,
);

#[cfg(feature = "emulator")]
#[test]
fn a_gpu_refuses_what_it_has_no_kernel_for() {
    let (hopper, ampere) = (Device::emulator().unwrap(), Device::emulated_ampere().unwrap());
    let plain = lowbit::PlainWeights::new([1, 1], vec![1.0]).unwrap().into();
    refused(Linear::new(&hopper, &plain), "not quantised");
    Linear::new(&hopper.force_sm80(true), &fp8(ROWS)).unwrap();
    Linear::new(&ampere, &sparse(ROWS)).unwrap();
    ampere.zeros::<f16>([1, 4]).unwrap().quantize_fp8(ActivationScaling::Token).unwrap();
}
