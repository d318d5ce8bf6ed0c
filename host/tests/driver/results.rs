//! The memory of the safe API's results.

use lowbit::formats::cases::{Case, Data, Grouping, MoeCase, MoeSpec, Op, Spec};
use lowbit::harness::{layer_for, moe_for};
use lowbit::{ActivationScaling, Device, Input, Linear, Tensor, bf16};

use crate::layers::case;
use crate::mock::{self, with_driver};

/// The calls that allocate, free or wait.
fn slow_calls() -> [usize; 4] {
    [c"cuMemAlloc", c"cuMemFree", c"cuStreamSynchronize", c"cuEventSynchronize"].map(mock::calls)
}

fn layer_and_x(device: &Device, m: usize) -> (Linear, Tensor<bf16>) {
    (layer_for(device, &case(Op::Fp8, 1)).unwrap(), device.zeros([m, 512]).unwrap())
}

#[test]
fn a_steady_loop_neither_allocates_nor_waits() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        let (layer, x) = layer_and_x(&device, 9);
        let block = MoeCase::generate(&MoeSpec::new(Op::Int4, [1, 200, 64], [4, 2], 1)).unwrap();
        let block = moe_for(&device, &block).unwrap();
        let mut grouped = Spec::new(Op::Fp8, [9, 512, 200], Data::Real, 1);
        grouped.grouping = Some(Grouping::PrefixSums(2));
        let experts = layer_for(&device, &Case::generate(&grouped).unwrap()).unwrap();
        let sums = device.upload(&[0, 3, 8], [3]).unwrap();
        let mut state = layer.forward(&x).unwrap();
        let mut step = || {
            let routed = experts.forward_as::<bf16>(Input::new(&state).prefix_sums(&sums)).unwrap();
            let quantized = routed.quantize_fp8(ActivationScaling::Token).unwrap();
            state = block.forward(&layer.forward_as(&quantized).unwrap()).unwrap();
            layer.dequantize::<bf16>(device.stream()).unwrap();
        };
        step();
        let before = slow_calls();
        (0..5).for_each(|_| step());
        assert_eq!(slow_calls(), before);
    });
}

#[test]
fn rows_of_no_expert_are_zero_in_memory_that_is_used_again() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        let mut spec = case(Op::Fp8, 3).spec;
        spec.grouping = Some(Grouping::PrefixSums(1));
        let experts = layer_for(&device, &Case::generate(&spec).unwrap()).unwrap();
        let (x, sums) = (device.zeros::<bf16>([3, 512]).unwrap(), device.upload(&[0, 0], [2]).unwrap());
        let run = || experts.forward_as::<bf16>(Input::new(&x).prefix_sums(&sums)).unwrap();
        run().write(&[bf16::ONE; 600]).unwrap();
        let allocations = mock::calls(c"cuMemAlloc");
        assert_eq!(run().to_vec().unwrap(), [bf16::ZERO; 600]);
        assert_eq!(mock::calls(c"cuMemAlloc"), allocations);
    });
}

#[test]
fn a_stream_never_gets_memory_that_another_may_be_using() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        let ((layer, x), other) = (layer_and_x(&device, 2), device.new_stream().unwrap());
        let frees = |last_use: &dyn Fn(Tensor<bf16>)| {
            let (y, before) = (layer.forward(&x).unwrap(), mock::calls(c"cuMemFree"));
            last_use(y);
            mock::calls(c"cuMemFree") - before
        };
        assert_eq!(frees(&|y| _ = y.address()), 1);
        assert_eq!(frees(&|y| _ = y.operand()), 1);
        assert_eq!(frees(&|mut y| y.move_to(&other).unwrap()), 1);
        assert_eq!(frees(&drop), 0);

        let theirs = layer.forward(&other.zeros::<bf16>([2, 512]).unwrap()).unwrap();
        let allocations = mock::calls(c"cuMemAlloc");
        let ours = layer.forward(&x).unwrap();
        assert_eq!(mock::calls(c"cuMemAlloc"), allocations, "the first stream's block was still there");
        drop((theirs, ours));
        assert_eq!(mock::calls(c"early free"), 0);
    });
}

#[test]
fn kept_memory_is_given_up_when_it_is_needed() {
    with_driver("none", || {
        let device = Device::best().unwrap();
        let (layer, x) = layer_and_x(&device, 1000);
        let leave_spares = |x: &Tensor<bf16>| drop([(); 80].map(|()| layer.forward(x).unwrap()));
        drop(layer.forward(&x).unwrap());
        let at_first = device.free_bytes().unwrap();

        leave_spares(&x);
        device.zeros::<u8>([40 << 20]).unwrap();
        leave_spares(&x);
        assert_eq!(device.free_bytes().unwrap(), at_first);
        leave_spares(&device.new_stream().unwrap().zeros([1000, 512]).unwrap());
        assert_eq!(device.gpu().unwrap().free_bytes().unwrap(), at_first, "a stream takes its own with it");
        assert_eq!(mock::calls(c"early free"), 0);
    });
}
